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
from batchgen.cli.text import forecast_text, plain, progress_line, summary_text
from batchgen.results.summary import Summary

_BAR_WIDTH = 20
# Lines of progress come at a tenth of the job's age, within these bounds.
_MIN_INTERVAL_S = 5
_MAX_INTERVAL_S = 60
_COUNT = re.compile(r"[\d,]+ ")


class ProgressDisplay(ExitStack):
    def __init__(
        self,
        stream: TextIO,
        first_activity: str,
        *,
        shows_whole_summary: bool = False,
        log: TextIO | None = None,
        names_jobs: bool = False,
    ) -> None:
        """A terminal shows `first_activity` until there is a summary. A `log` gets lines too."""
        super().__init__()
        self._shows_whole_summary = shows_whole_summary
        self._names_jobs = names_jobs
        self._current_output = ""
        self._began = time.monotonic()
        self._printed_at = 0.0
        self._printed_activity: object = None
        self._warning_kinds: set[str] = set()
        self.announced: list[str] = []  # the lines that stay on the screen, such as warnings
        self._files: list[TextIO] = []
        self._console: Console | None = None
        self._spinner: Spinner | None = None
        if log:
            self._files.append(log)
        if stream.isatty():
            self._start_live_line(stream, first_activity)
        else:
            self._files.append(stream)

    def show(self, summary: Summary) -> None:
        if summary.state != "running":
            return
        now = time.monotonic()
        if self._names_jobs and summary.output != self._current_output:
            self._begin_job(summary, now)
        if self._shows_whole_summary:
            if self._spinner:
                self._spinner.update(text=Text(summary_text(summary)))
        else:
            if self._spinner:
                self._spinner.update(text=_progress_bar(summary))
            self._announce_warnings(summary)
        self._print_progress_if_due(summary, now)

    def _start_live_line(self, stream: TextIO, first_activity: str) -> None:
        self._spinner = Spinner("dots", first_activity)
        self._console = Console(file=stream, force_terminal=True)
        live = Live(
            self._spinner,
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self.enter_context(live)

    def _begin_job(self, summary: Summary, now: float) -> None:
        self._current_output = summary.output
        self._began = now
        self._warning_kinds = set()
        self._printed_activity = None
        self._announce(f"Running {plain(summary.name)}")

    def _announce_warnings(self, summary: Summary) -> None:
        for warning in summary.warnings:
            kind = _COUNT.sub("", warning)  # a warning whose count grows is still the same one
            if kind not in self._warning_kinds:
                self._warning_kinds.add(kind)
                self._announce(f"Warning: {plain(warning)}")
        for forecast in summary.limit_forecasts:
            if forecast.key not in self._warning_kinds:
                self._warning_kinds.add(forecast.key)
                self._announce(forecast_text(summary, forecast))

    def _print_progress_if_due(self, summary: Summary, now: float) -> None:
        """A line is due at intervals, and whenever the job begins to do something else."""
        interval_s = min(_MAX_INTERVAL_S, max(_MIN_INTERVAL_S, (now - self._began) / 10))
        stage = summary.ordering.stage if summary.ordering else None
        stage_name = stage.name if stage else None
        side = summary.side_progress
        side_name = side.name if side else None
        activity = (summary.activity, stage_name, side_name, bool(summary.trouble))
        if activity != self._printed_activity or now - self._printed_at > interval_s:
            self._printed_at = now
            self._printed_activity = activity
            self._print_to_files(f"{time.strftime('%H:%M:%S')} {progress_line(summary)}")

    def _announce(self, line: str) -> None:
        """Prints a line that stays, on a terminal too."""
        self.announced.append(line)
        self._print_to_files(line)
        if self._console:
            self._console.print(Text(line))

    def _print_to_files(self, line: str) -> None:
        for file in self._files:
            with suppress(OSError):  # a closed log is no reason to stop the job
                print(line, file=file)


def watch(steps: list[Step]) -> Summary:
    with ProgressDisplay(
        sys.stderr, "reading the summary", shows_whole_summary=True, names_jobs=len(steps) > 1
    ) as display:
        return wait_for(steps, display.show)


def _progress_bar(summary: Summary) -> Text:
    records = summary.records
    filled = _BAR_WIDTH * (records.total - records.pending) // max(1, records.total)
    bar = [("━" * filled, "green"), ("━" * (_BAR_WIDTH - filled), "bright_black")]
    return Text.assemble(*bar, " ", progress_line(summary))
