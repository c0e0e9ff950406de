"""Turns a job file and `--set` options into a Job, or into an error that gives the line."""

import os
import re
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from batchgen import secrets
from batchgen.errors import UsageError, suggest
from batchgen.spec import yamltext
from batchgen.spec.job import Job, Section, make_input_optional
from batchgen.spec.literal import unmarked
from batchgen.spec.resolving import RESOLVED, SHORT_KEYS, Resolver
from batchgen.spec.yamltext import KeyPath

Overrides = Mapping[str, Any] | Iterable[str]

# Matches `${NAME}`, `${NAME:-default}`, and either with a second `$`, which escapes it.
VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
# With `--set`, the values of these keys are text, whatever they look like.
_TEXT_KEYS = {
    "cascade.text",
    "input.where",
    "request.prompt",
    "request.query",
    "request.continuation",
    "request.system",
    "request.regex",
    "model.revision",
}
_DATA_FILE = re.compile(r"\.(jsonl|ndjson|csv|tsv|xlsx|parquet|pq|gz|zst|bz2|xz)$", re.I)
_REQUIRED_KEYS = ("input", "model", "output")
_MAX_PROBLEMS_SHOWN = 10
# People often put these keys in the wrong section.
_COMMON_PARAMS = ("temperature", "max_tokens", "top_p", "top_k", "stop", "seed", "n")
_COMMON_ENGINE_ARGS = ("max_model_len", "gpu_memory_utilization", "dtype", "quantization")


def load_job(
    path: str | os.PathLike[str], overrides: Overrides = (), *, needs_input: bool = True
) -> Job:
    """Reads a job file. `overrides` are `key.path=value` strings, or a mapping of the same.

    A job that will be given its records with `data=` need not name an input.
    """
    file = Path(path)
    data, lines = _read_job_file(file)
    draft = _Draft(file, data, lines)
    pairs = overrides if isinstance(overrides, Mapping) else parse_pairs(overrides, "--set")
    for key, value in pairs.items():
        draft.override(key, value)
    if not needs_input:
        make_input_optional(draft.data)
    job = draft.finish()
    job.remember_secrets()
    return job


def _read_job_file(file: Path) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    """Returns its values, and the line of each key."""
    has_data_suffix = bool(_DATA_FILE.search(file.name)) and file.is_file()
    try:
        data, lines = yamltext.read_file(file)
    except UsageError:
        if not has_data_suffix:
            raise
        data = None
    has_job_keys = isinstance(data, dict) and all(key in data for key in _REQUIRED_KEYS)
    if has_data_suffix and not has_job_keys:
        raise UsageError(
            f"{file} holds records, and is not a job file. Write a job.yaml that names it:\n"
            f"  input: {file}\n  model: MODEL\n  output: answers/"
        )
    if not isinstance(data, dict):
        raise UsageError(f"{file} is not a job file: it needs the keys input, model and output.")
    return data, lines


def parse_pairs(pairs: Iterable[str], option: str) -> dict[str, Any]:
    """Reads the `key.path=value` strings that were given with the command's `option`."""
    values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or "" in key.split("."):
            raise UsageError(f"{option} takes key=value, but got `{key}`.")
        values[key] = text if key in _TEXT_KEYS else yamltext.read_value(text)
    return values


class _Draft(Resolver):
    """Holds a job's values before validation, and where each came from."""

    def __init__(self, file: Path, data: dict[str, Any], lines: dict[KeyPath, int]) -> None:
        self._file = file
        super().__init__({"name": file.stem} | data)
        self._lines = lines
        self._overridden: list[KeyPath] = []

    def override(self, key: str, value: Any) -> None:
        removes_section = value is None and key not in _REQUIRED_KEYS
        if key in SHORT_KEYS and not isinstance(value, dict) and not removes_section:
            key = f"{key}.{SHORT_KEYS[key]}"
        *parents, last = key.split(".")
        section = yamltext.section_at(self.data, parents)
        section[last] = os.fspath(value) if isinstance(value, os.PathLike) else value
        self._overridden.append((*parents, last))

    def finish(self) -> Job:
        self.data = self._expand(self.data, ())
        try:
            job = Job.model_validate(self.resolve(), context=RESOLVED)
        except ValidationError as error:
            raise UsageError(self._explain_all(error.errors())) from None
        if "{{" in unmarked(job.request.system or ""):
            self.warn(
                ("request", "system"),
                "is plain text; request.prompt and request.messages take templates",
            )
        return job

    def _expand(self, value: Any, path: KeyPath) -> Any:
        """Returns a copy of the value at `path`, with its variables filled in."""
        if isinstance(value, dict):
            return {key: self._expand(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expand(item, (*path, n)) for n, item in enumerate(value)]
        if not isinstance(value, str) or not VARIABLE.search(value):
            return value
        if path == ("cascade", "text"):  # a template, as those under `request` are
            return value
        if path[0] == "request":
            if variable := VARIABLE.search(unmarked(value)):
                self.warn(path, f"keeps {variable[0]} as text: nothing is expanded under request")
            return value
        text = VARIABLE.sub(lambda match: self._variable(match, path), value)
        if _starts_with(_within_cascade(path), ("engine", "args")):
            # Engine arguments have no declared types to turn "8192" back into a number.
            return yamltext.read_value(text)
        return text

    def _variable(self, match: re.Match[str], path: KeyPath) -> str:
        escape, name, default = match.groups()
        if escape:
            return match[0].removeprefix("$")
        # These settings are stored, and the variable's name must then stand in for its value.
        is_stored = _starts_with(_within_cascade(path), ("engine",)) or path == ("input", "where")
        if is_stored and os.environ.get(name):
            secrets.remember_expansion(name, os.environ[name])
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise UsageError(
                f"{self.place(path)} needs the variable {name}, which is not set. "
                f"Set it, or give a default: ${{{name}:-value}}"
            )
        return os.environ[name]

    def folder_of(self, path: KeyPath) -> Path:
        return Path.cwd() if self._is_overridden(path) else self._file.absolute().parent

    def _read_program(self) -> None:
        """A module is looked for beside the job file first, even if `--set` names it."""
        self._overridden = [key for key in self._overridden if key != ("request", "program")]
        super()._read_program()

    def _explain_all(self, problems: list[ErrorDetails]) -> str:
        # A misspelt key is also reported as a missing one; the misspelling is the cause.
        unknown_keys = [problem for problem in problems if problem["type"] == "extra_forbidden"]
        if unknown_keys:
            problems = unknown_keys
        return "\n".join(self._explain(problem) for problem in problems[:_MAX_PROBLEMS_SHOWN])

    def _explain(self, problem: ErrorDetails) -> str:
        path = problem["loc"]
        if problem["type"] == "extra_forbidden":
            return f"{self.place(path)} is not a known key.{_nearest_key(path)}"
        if problem["type"] == "missing":
            return f"{self.place(path)} is missing; add it."
        if problem["input"] is None:
            return f"{self.place(path)} has no value; give it one, or remove it."
        if problem["type"] in ("model_type", "dict_type"):
            return f"{self.place(path)} should hold `key: value` pairs."
        # The key takes the place of the subject of Pydantic's sentence.
        message = re.sub(r"^(Value error,|Input|String|List|Value) ", "", problem["msg"])
        if not message.endswith((".", "?")):
            message += "."
        return f"{self.place(path)} {message}"

    def _is_overridden(self, path: KeyPath) -> bool:
        return any(_starts_with(path, key) for key in self._overridden)

    def place(self, path: KeyPath) -> str:
        name = ".".join(map(str, path))
        holds_override = any(_starts_with(key, path) for key in self._overridden)
        is_made_by_override = holds_override and path not in self._lines
        if self._is_overridden(path) or is_made_by_override:
            return f"--set {name}"
        return f"{self._file}:{self._line_of(path)}: {name}"

    def _line_of(self, path: KeyPath) -> int:
        """A key that the file lacks gets the line of the nearest section around it."""
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path, 1)


def _starts_with(path: KeyPath, prefix: KeyPath) -> bool:
    return path[: len(prefix)] == prefix


def _within_cascade(path: KeyPath) -> KeyPath:
    """The keys of `cascade.engine` mean what those of `engine` do."""
    return path[1:] if path[0] == "cascade" else path


def sections(model: type[Section] = Job, path: KeyPath = ()) -> dict[KeyPath, type[Section]]:
    """Returns every section of a job file, by its key path."""
    by_path = {path: model}
    for name, field in model.model_fields.items():
        for type_ in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(type_, type) and issubclass(type_, Section):
                by_path |= sections(type_, (*path, name))
    return by_path


def _nearest_key(path: KeyPath) -> str:
    """Returns a sentence that says what an unknown key may have been meant to be."""
    key = str(path[-1])
    all_sections = sections()
    siblings = [name for name in all_sections[path[:-1]].model_fields if name != "program_source"]
    near_miss = suggest(key.lower(), siblings)
    known_here = f" Known here: {', '.join(siblings)}."
    if path[0] == "limits":  # a key here is meant as a limit, whatever it means elsewhere
        return near_miss or known_here
    if key in _COMMON_PARAMS:
        return f" Did you mean `request.params.{key}`?"
    if key in _COMMON_ENGINE_ARGS:
        engine = "cascade.engine" if path[0] == "cascade" else "engine"
        return f" Did you mean `{engine}.args.{key}`?"
    if near_miss:
        return near_miss
    for section_path, section in all_sections.items():
        if key in section.model_fields:
            full_name = ".".join(map(str, (*section_path, key)))
            return f" Did you mean `{full_name}`?"
    return known_here
