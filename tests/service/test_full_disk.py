"""The service on a small disk. The stories run in a process that alone sees their disks."""

import logging
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import pytest

from batchgen.errors import NoSpaceError
from batchgen.state.lease import Lease
from tests.service.support import CHAT, as_file, client, line, lines, serving, shorten_pauses
from tests.support.jobs import ROOT, finish, on_small_disk, wait_for

DISK_BYTES = 32 << 20


def upload(team, size):
    return team.files.create(file=b"x" * size, purpose="batch")


def is_refused(team, size):
    try:
        upload(team, size)
    except openai.APIStatusError as error:
        assert error.status_code == 507
        return True
    return False


def fill(disk):
    """Takes every last byte, as another program might."""
    with open(disk / "filler", "ab", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(b"x" * 4096)


def uploads_stop_at_the_reserve(folder, disk):
    with serving(folder, state=str(disk / "state")) as port:
        mine = client(port)
        early = mine.until(mine.create(lines(3)))
        assert is_refused(mine, DISK_BYTES * 9 // 10)
        head = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
        of_unknown_length = httpx.post(
            f"http://127.0.0.1:{port}/v1/files",
            content=iter([head, b"x" * (DISK_BYTES * 9 // 10), b"\r\n--b--\r\n"]),
            headers=mine.auth_headers | {"Content-Type": "multipart/form-data; boundary=b"},
        )
        assert of_unknown_length.status_code == 507
        large = upload(mine, 8 << 20)
        for size in (1 << 20, 64 << 10):
            while not is_refused(mine, size):
                pass
        again = mine.batches.create(
            input_file_id=early.input_file_id, endpoint=CHAT, completion_window="24h"
        )
        assert mine.until(again).request_counts.completed == 3
        mine.files.delete(large.id)
        assert not is_refused(mine, 1 << 20)


def it_lives_and_restarts_on_a_disk_that_something_else_fills(folder, disk):
    failed_beats, beat = [], Lease.beat

    def noted_beat(lease, **options):
        fill(disk)
        try:
            beat(lease, **options)
        except NoSpaceError:
            failed_beats.append(lease)
            raise

    with serving(folder, state=str(disk / "state")) as port:
        mine = client(port)
        first, second = upload(mine, 8 << 20), upload(mine, 1 << 20)
        with pytest.MonkeyPatch.context() as full:
            full.setattr(Lease, "beat", noted_beat)
            wait_for(lambda: len(failed_beats) > 2, 60)
        assert is_refused(mine, 10)
        mine.files.delete(first.id)
        assert mine.until(mine.create(lines(3))).status == "completed"
    fill(disk)
    with serving(folder, state=str(disk / "state")) as port:
        assert client(port).files.delete(second.id).deleted


def a_batch_with_no_room_waits_while_others_run(folder, disk):
    waits = []
    logging.getLogger("batchgen.service.batch_driver").addFilter(waits.append)
    requests = [line(f"p{n}", user=os.urandom(1 << 18).hex()) for n in range(12)]
    with serving(folder, state=str(disk / "state")) as port:
        mine = client(port)
        file = mine.files.create(file=as_file(requests), purpose="batch")
        (disk / "filler").write_bytes(b"x" * (shutil.disk_usage(disk).free - (4 << 20)))
        large = mine.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
        wait_for(lambda: len(waits) > 7, 60)
        assert mine.until(mine.create(lines(3))).status == "completed"
        (disk / "filler").unlink()
        assert mine.until(large).request_counts.completed == 12


def it_restarts_after_a_kill_while_its_own_file_filled_the_disk(folder, disk):
    with serving(folder, state=str(disk / "state")) as port:
        file = upload(client(port), 10)
        wait_for((disk / "state/_state/spare").exists, 60)
    (disk / "state/_state/spare").unlink()
    fill(disk / "state/_state/tmp/files")
    with serving(folder, state=str(disk / "state")) as port:
        assert client(port).files.delete(file.id).deleted


STORIES = [
    it_restarts_after_a_kill_while_its_own_file_filled_the_disk,
    uploads_stop_at_the_reserve,
    it_lives_and_restarts_on_a_disk_that_something_else_fills,
    a_batch_with_no_room_waits_while_others_run,
]


@pytest.mark.slow
def test_on_small_disks(tmp_path):
    prefix = []
    for story in STORIES:
        (tmp_path / story.__name__).mkdir()
        prefix += on_small_disk(tmp_path / story.__name__ / "disk", DISK_BYTES)
    command = [*prefix, sys.executable, "-m", __name__, str(tmp_path)]
    finish(subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True))


if __name__ == "__main__":
    shorten_pauses(pytest.MonkeyPatch())
    for story in STORIES:
        folder = Path(sys.argv[1], story.__name__)
        story(folder, folder / "disk")
