"""Shows progress as one live line on a terminal, and as a line now and then anywhere else."""

import sys
import time
from contextlib import ExitStack, suppress
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from batchgen.cli.text import progress_line, summary_text
from batchgen.results.status import read_status
from batchgen.results.summary import Summary
from batchgen.state.output import Output

_BAR_WIDTH = 20


class ProgressDisplay(ExitStack):
    def __init__(self, stream: TextIO, first_words: str, *, whole: bool = False) -> None:
        """With `whole`, a terminal shows all of the summary."""
        super().__init__()
        self._stream, self._whole = stream, whole
        self._began = time.monotonic()
        self._printed_at = 0.0
        self._printed_activity: tuple[str | None, str | None] | None = None
        self._spinner: Spinner | None = None
        if stream.isatty():
            self._spinner = Spinner("dots", first_words)
            keep = {"redirect_stdout": False, "redirect_stderr": False}
            console = Console(file=stream, force_terminal=True)
            self.enter_context(Live(self._spinner, console=console, transient=True, **keep))  # type: ignore[arg-type]

    def show(self, summary: Summary) -> None:
        if summary.state != "running":
            return
        now = time.monotonic()
        if self._spinner:
            self._spinner.update(
                text=Text(summary_text(summary)) if self._whole else _live(summary)
            )
            return
        interval = min(60, max(5, (now - self._began) / 10))
        stage = summary.ordering and summary.ordering.stage
        activity = summary.activity, stage.name if stage else None
        if activity != self._printed_activity or now - self._printed_at > interval:
            self._printed_at, self._printed_activity = now, activity
            with suppress(OSError):  # a closed log is no reason to stop the job
                print(f"{time.strftime('%H:%M:%S')} {progress_line(summary)}", file=self._stream)


def watch_job(output: Output) -> Summary:
    with ProgressDisplay(sys.stderr, "reading the summary", whole=True) as display:
        while (summary := read_status(output)).state == "running":
            display.show(summary)
            time.sleep(1)
    return summary


def _live(summary: Summary) -> Text:
    records = summary.records
    filled = _BAR_WIDTH * (records.total - records.pending) // max(1, records.total)
    bar = [("━" * filled, "green"), ("━" * (_BAR_WIDTH - filled), "bright_black")]
    return Text.assemble(*bar, " ", progress_line(summary))
