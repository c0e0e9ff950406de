"""Defines the errors that end a command. Each says what failed, what is safe and what to do."""

import difflib
import traceback
from collections.abc import Iterable
from dataclasses import dataclass

from batchgen.secrets import redact

_SIGINT_EXIT_CODE = 130


class BatchgenError(Exception):
    """The job could not finish. Running it again resumes it."""

    exit_code = 1

    def __str__(self) -> str:
        return redact(super().__str__())


class UsageError(BatchgenError):
    """The command, the job file or the input location is wrong."""

    exit_code = 2


class NoInputError(UsageError):
    """The input location holds no files to read."""


class JobCancelled(BatchgenError):
    """Somebody ran `batchgen cancel`."""


class OutputBusyError(BatchgenError):
    """Another live run holds the output."""

    exit_code = 4


class StorageError(BatchgenError):
    """Storage refused, or kept failing."""


class AccessDeniedError(StorageError):
    """Storage refused these credentials."""


class NoSpaceError(StorageError):
    """A disk is full."""


class UnreadableFileError(BatchgenError):
    """An input file cannot be read to its end."""


class DoubtfulFileError(UnreadableFileError):
    """A file could be read in several ways. `likely` holds the settings that a guess would take."""

    def __init__(self, message: str, **likely: object) -> None:
        super().__init__(message)
        self.likely = likely  # as keys under `input.csv`


class Misconfigured(BatchgenError):
    """No record could succeed, as with a wrong key. The job stops, and its records stay pending."""


class PoisonRecordsError(BatchgenError):
    """The job's records keep killing an engine that other jobs share."""


class LimitError(BatchgenError):
    """The job has spent what a key under `limits` allows."""

    def __init__(self, message: str, limits: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.limits = tuple(limits)  # the keys that it has reached


_ERROR_TYPES = {
    kind.__name__: kind
    for kind in (
        UsageError,
        NoInputError,
        JobCancelled,
        OutputBusyError,
        StorageError,
        AccessDeniedError,
        NoSpaceError,
        UnreadableFileError,
        DoubtfulFileError,
        Misconfigured,
        PoisonRecordsError,
        LimitError,
    )
}


class Stopped(KeyboardInterrupt):
    """The process received a signal to stop. With a `reason`, it has sent that itself."""

    def __init__(self, signal_number: int, reason: str | None = None) -> None:
        super().__init__(signal_number)
        self.reason = reason
        self.exit_code = 1 if reason else 128 + signal_number  # as a shell reports a signal


@dataclass(frozen=True)
class Failure:
    """Holds an exception as plain data, so that any error can cross to another process."""

    message: str
    exit_code: int = 1
    error_type: str = "BatchgenError"  # the name of one of the classes above
    limits: tuple[str, ...] = ()  # of a LimitError

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, BatchgenError):
            # A subclass from another module crosses as its nearest base in this one.
            nearest = next(kind for kind in type(error).__mro__ if kind.__module__ == __name__)
            limits = error.limits if isinstance(error, LimitError) else ()
            return cls(str(error), error.exit_code, nearest.__name__, limits)
        if isinstance(error, KeyboardInterrupt):
            message = "Stopped, with finished records saved. Run the same command to resume."
            if isinstance(error, Stopped) and error.reason:
                message = f"{error.reason}\n{message}"
            return cls(message, getattr(error, "exit_code", _SIGINT_EXIT_CODE))
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls(redact(f"{describe(error)}\n{trace}"))

    def error(self) -> BatchgenError:
        error_class = _ERROR_TYPES.get(self.error_type, BatchgenError)
        error = error_class(self.message)
        error.exit_code = self.exit_code
        if isinstance(error, LimitError):
            error.limits = self.limits
        return error


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(": ")


def missing_extra(need: str, extra: str) -> UsageError:
    return UsageError(
        f"{need} needs batchgen's `{extra}` extra, which is not installed.\n"
        f"In batchgen's folder, run: pip install '.[{extra}]'"
    )


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that names the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def listed(items: Iterable[str], max_items: int = 10) -> str:
    """Returns the first items as indented lines, and then how many more there are."""
    all_items = list(items)
    lines = all_items[:max_items]
    if len(all_items) > max_items:
        lines.append(f"and {len(all_items) - max_items:,} more")
    return "\n".join(f"  {line}" for line in lines)
