"""Turns a job file and `--set` options into a Job, or into an error that gives the line."""

import os
import re
import typing
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from batchgen.errors import UsageError, suggest
from batchgen.spec import params, paths, yamltext
from batchgen.spec.job import Job, Section
from batchgen.spec.yamltext import KeyPath

Overrides = Mapping[str, Any] | Iterable[str]

_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_SHORT_KEYS = {"input": "path", "model": "name", "output": "path"}
# Values that are text whatever they look like.
_TEXT_KEYS = {"request.prompt", "request.system", "request.regex", "model.revision"}
_SWITCHES = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


class JobFileWarning(UserWarning):
    """Something in a job file is allowed, but is probably not meant."""


def load_job(path: str | os.PathLike[str], overrides: Overrides = ()) -> Job:
    """Read a job file. `overrides` are `key.path=value` strings, or a mapping of the same."""
    file = Path(path)
    data, lines = yamltext.read_file(file)
    if not isinstance(data, dict):
        raise UsageError(f"{file} is not a job file: it needs the keys input, model and output.")
    draft = _Draft(file, data, lines)
    pairs = overrides if isinstance(overrides, Mapping) else parse_pairs(overrides, "--set")
    for key, value in pairs.items():
        draft.override(key, value)
    job = draft.finish()
    job.remember_secrets()
    return job


def parse_pairs(pairs: Iterable[str], option: str) -> dict[str, Any]:
    values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not all(key.split(".")):
            raise UsageError(f"{option} takes key=value, but got `{key}`.")
        values[key] = text if key in _TEXT_KEYS else yamltext.read_value(text)
    return values


class _Draft:
    """Holds a job's values before validation, and where each came from."""

    def __init__(self, file: Path, data: dict[str, Any], lines: dict[KeyPath, int]) -> None:
        self._file = file
        self._data: dict[str, Any] = {"name": file.stem} | data
        self._lines = lines
        self._overridden: list[KeyPath] = []
        for section, key in _SHORT_KEYS.items():
            if isinstance(data.get(section), str | list):
                self._data[section] = {key: data[section]}

    def override(self, key: str, value: Any) -> None:
        if key in _SHORT_KEYS and not isinstance(value, dict):
            key = f"{key}.{_SHORT_KEYS[key]}"
        *parents, last = key.split(".")
        section = yamltext.section_at(self._data, parents)
        section[last] = os.fspath(value) if isinstance(value, os.PathLike) else value
        self._overridden.append((*parents, last))

    def finish(self) -> Job:
        self._data = self._expand(self._data, ())
        self._change(("input", "path"), paths.resolve)
        self._change(("input", "media_paths"), paths.resolve_media)
        self._change(("output", "path"), paths.resolve)
        self._change(("request", "json_schema"), _read_schema)
        self._read_params()
        engine = self._data.get("engine")
        if not isinstance(engine, dict) or engine.get("type", "vllm") == "vllm":
            self._change(("model", "name"), paths.resolve_model)
            self._change(("model", "adapters", "*"), paths.resolve_model)
            self._change(("engine", "args", "chat_template"), _read_chat_template)
            self._change(("engine", "args", "*"), _read_switch)
            for key in ("tool_parser_plugin", "reasoning_parser_plugin"):
                self._change(("engine", "args", key), _find_plugin)
        try:
            job = Job.model_validate(self._data)
        except ValidationError as error:
            # A misspelt key is also reported as a missing one; the misspelling is the cause.
            problems = error.errors()
            unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
            raise UsageError("\n".join(map(self._explain, (unknown or problems)[:10]))) from None
        if "{{" in (job.request.system or ""):
            self._warn(("request", "system"), "is plain text; only request.prompt is a template")
        return job

    def _read_params(self) -> None:
        request = self._data.get("request")
        given = request.get("params") if isinstance(request, dict) else None
        if not isinstance(given, dict):
            return
        for name, value in given.items():
            here = ("request", "params", name)
            try:
                given[name] = params.read_param(name, value)
            except UsageError as error:
                raise UsageError(f"{self._place(here)}: {error}") from None
            if problem := params.misspelling(str(name)):
                self._warn(here, problem)

    def _expand(self, value: Any, path: KeyPath) -> Any:
        if isinstance(value, dict):
            return {key: self._expand(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expand(item, (*path, n)) for n, item in enumerate(value)]
        if not isinstance(value, str) or not (found := _VARIABLE.search(value)):
            return value
        if path[0] == "request":
            self._warn(path, f"keeps {found[0]} as text: variables are not expanded under request")
            return value
        text = _VARIABLE.sub(lambda match: self._variable(match, path), value)
        # Engine arguments have no declared types to turn "8192" back into a number.
        return yamltext.read_value(text) if path[:2] == ("engine", "args") else text

    def _variable(self, match: re.Match[str], path: KeyPath) -> str:
        escape, name, default = match.groups()
        if escape:
            return match[0][1:]
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise UsageError(
                f"{self._place(path)} needs the variable {name}, which is not set. "
                f"Set it, or give a default: ${{{name}:-value}}"
            )
        return os.environ[name]

    def _change(self, path: tuple[str, ...], change: Callable[[str, Path], Any]) -> None:
        """Apply `change` to the text at `path`, with the folder that it is relative to."""
        section: Any = self._data
        for key in path[:-1]:
            section = section.get(key) if isinstance(section, dict) else None
        if not isinstance(section, dict):
            return
        for key in section.keys() if path[-1] == "*" else section.keys() & {path[-1]}:
            here = (*path[:-1], key)
            folder = Path.cwd() if self._is_overridden(here) else self._file.absolute().parent
            value = section[key]
            try:
                changed = [
                    change(item, folder) if item and isinstance(item, str) else item
                    for item in (value if isinstance(value, list) else [value])
                ]
            except UsageError as error:
                raise UsageError(f"{self._place(here)}: {error}") from None
            section[key] = changed if isinstance(value, list) else changed[0]

    def _explain(self, problem: ErrorDetails) -> str:
        path = problem["loc"]
        if problem["type"] == "extra_forbidden":
            return f"{self._place(path)} is not a known key.{_nearest_key(path)}"
        if problem["type"] == "missing":
            return f"{self._place(path)} is missing; add it."
        if problem["input"] is None:
            return f"{self._place(path)} has no value; give it one, or remove it."
        if problem["type"] in ("model_type", "dict_type"):
            return f"{self._place(path)} should hold `key: value` pairs."
        message = re.sub(r"^(Value error,|Input|String|List|Value) ", "", problem["msg"])
        return f"{self._place(path)} {message}{'' if message[-1] in '.?' else '.'}"

    def _is_overridden(self, path: KeyPath) -> bool:
        return any(path[: len(key)] == key for key in self._overridden)

    def _place(self, path: KeyPath) -> str:
        key = ".".join(map(str, path))
        only_set = path not in self._lines and any(k[: len(path)] == path for k in self._overridden)
        if self._is_overridden(path) or only_set:
            return f"--set {key}"
        while path and path not in self._lines:
            path = path[:-1]
        return f"{self._file}:{self._lines.get(path, 1)}: {key}"

    def _warn(self, path: KeyPath, problem: str) -> None:
        warnings.warn(f"{self._place(path)} {problem}.", JobFileWarning, stacklevel=2)


def sections(model: type[Section] = Job, path: KeyPath = ()) -> dict[KeyPath, type[Section]]:
    """Returns every section of a job file, by its key path."""
    found = {path: model}
    for name, field in model.model_fields.items():
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                found |= sections(kind, (*path, name))
    return found


def _nearest_key(path: KeyPath) -> str:
    key, all_sections = str(path[-1]), sections()
    siblings = all_sections[path[:-1]].model_fields
    if path[0] == "limits":
        return suggest(key.lower(), siblings) or f" Known here: {', '.join(siblings)}."
    if key in ("temperature", "max_tokens", "top_p", "top_k", "stop", "seed", "n"):
        return f" Did you mean `request.params.{key}`?"
    if key in ("max_model_len", "gpu_memory_utilization", "dtype", "quantization"):
        return f" Did you mean `engine.args.{key}`?"
    homes = [home for home, section in all_sections.items() if key in section.model_fields]
    elsewhere = f" Did you mean `{'.'.join(map(str, (*homes[0], key)))}`?" if homes else ""
    return suggest(key.lower(), siblings) or elsewhere or f" Known here: {', '.join(siblings)}."


def _read_switch(text: str, _folder: Path) -> Any:
    """As text, `no` would count as true."""
    return _SWITCHES.get(text.lower(), text)


def _find_plugin(name: str, folder: Path) -> str:
    """A name that is no file here may be one on the nodes."""
    return paths.resolve(name, folder) if (folder / name).is_file() else name


def _read_schema(location: str, folder: Path) -> Any:
    return yamltext.read_file(Path(paths.resolve(location, folder)))[0]


def _read_chat_template(template: str, folder: Path) -> str:
    """Returns a file's text, so that it travels with the job and a change to it is noticed."""
    if "{" in template:
        return template
    try:
        return (folder / template).read_text()
    except OSError as error:
        raise UsageError(f"Cannot read {folder / template}: {error.strerror}.") from None
