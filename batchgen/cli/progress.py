"""Shows progress as one live line on a terminal, and as a line now and then anywhere else."""

import re
import sys
import time
from contextlib import ExitStack, suppress
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from batchgen.chain.status import Step, wait_for
from batchgen.cli.text import plain, progress_line, summary_text
from batchgen.results.summary import Summary

_BAR_WIDTH = 20


class ProgressDisplay(ExitStack):
    def __init__(
        self,
        stream: TextIO,
        first_words: str,
        *,
        whole: bool = False,
        log: TextIO | None = None,
        names_jobs: bool = False,
    ) -> None:
        """With `whole`, a terminal shows all of the summary. A `log` gets the lines too."""
        super().__init__()
        self._files = [*filter(None, [log]), *[stream] * (not stream.isatty())]
        self._console: Console | None = None
        self._warned: set[str] = set()
        self._whole, self._names_jobs, self._output = whole, names_jobs, ""
        self._began = time.monotonic()
        self._printed_at = 0.0
        self._printed_activity: object = None
        self._spinner: Spinner | None = None
        if stream.isatty():
            self._spinner = Spinner("dots", first_words)
            keep = {"redirect_stdout": False, "redirect_stderr": False}
            self._console = console = Console(file=stream, force_terminal=True)
            self.enter_context(Live(self._spinner, console=console, transient=True, **keep))  # type: ignore[arg-type]

    def show(self, summary: Summary) -> None:
        if summary.state != "running":
            return
        now = time.monotonic()
        if self._names_jobs and summary.output != self._output:
            self._output, self._began, self._warned = summary.output, now, set()
            self._printed_activity = None
            self._announce(f"Running {plain(summary.name)}")
        if self._spinner:
            self._spinner.update(
                text=Text(summary_text(summary)) if self._whole else _live(summary)
            )
        for warning in summary.warnings:
            if not self._whole and (kind := re.sub(r"[\d,]+ ", "", warning)) not in self._warned:
                self._warned.add(kind)  # one whose count grows is still one warning
                self._announce(f"Warning: {plain(warning)}")
        interval = min(60, max(5, (now - self._began) / 10))
        stage = summary.ordering and summary.ordering.stage
        activity = summary.activity, stage.name if stage else None, bool(summary.trouble)
        if activity != self._printed_activity or now - self._printed_at > interval:
            self._printed_at, self._printed_activity = now, activity
            self._print(f"{time.strftime('%H:%M:%S')} {progress_line(summary)}")

    def _announce(self, line: str) -> None:
        self._print(line)
        if self._console:
            self._console.print(Text(line))

    def _print(self, line: str) -> None:
        for file in self._files:
            with suppress(OSError):  # a closed log is no reason to stop the job
                print(line, file=file)


def watch(steps: list[Step]) -> Summary:
    words, is_chain = "reading the summary", len(steps) > 1
    with ProgressDisplay(sys.stderr, words, whole=True, names_jobs=is_chain) as display:
        return wait_for(steps, display.show)


def _live(summary: Summary) -> Text:
    records = summary.records
    filled = _BAR_WIDTH * (records.total - records.pending) // max(1, records.total)
    bar = [("━" * filled, "green"), ("━" * (_BAR_WIDTH - filled), "bright_black")]
    return Text.assemble(*bar, " ", progress_line(summary))
