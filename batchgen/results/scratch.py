"""Opens a temporary SQLite database, for work over all of a job's rows in bounded memory."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager

from batchgen.storage.space import explaining_full_scratch


@contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    with (
        explaining_full_scratch(),
        tempfile.TemporaryDirectory(prefix="batchgen-") as folder,
        closing(sqlite3.connect(f"{folder}/scratch")) as database,
    ):
        # It is thrown away afterwards, so it need not survive a crash.
        database.executescript("PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF")
        database.execute("PRAGMA cache_size=-65536")  # 64 MiB; a negative size is in KiB
        yield database
