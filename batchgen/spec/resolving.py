"""Turns a job's values as they were written into what they mean: absolute paths and read files."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchgen.errors import UsageError
from batchgen.spec import params, paths, yamltext
from batchgen.spec.engine_types import DEFAULT_ENGINE_TYPE, engine_type
from batchgen.spec.program_source import read_program
from batchgen.spec.yamltext import KeyPath

SHORT_KEYS = {"input": "path", "model": "name", "output": "path"}
# Pydantic's context for values that have been through here, perhaps on another machine.
RESOLVED = {"resolved": True}
_SWITCHES = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


class JobFileWarning(UserWarning):
    """Something in a job file is allowed, but is probably not meant."""


class Resolver:
    """Changes the values in place. A job file knows more of where each came from."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        for section, key in SHORT_KEYS.items():
            if isinstance(data.get(section), str | list | os.PathLike):
                data[section] = {key: data[section]}

    def resolve(self) -> dict[str, Any]:
        self._change(("input", "path"), paths.resolve_input)
        self._change(("input", "media_paths"), paths.resolve_media)
        self._change(("output", "path"), paths.resolve)
        self._change(("request", "json_schema"), _read_schema)
        self._read_params()
        self._read_program()
        engine = self.data.get("engine")
        section = engine if isinstance(engine, dict) else {}
        if engine_type(str(section.get("type", DEFAULT_ENGINE_TYPE))).loads_model:
            self._change(("model", "name"), paths.resolve_model)
            self._change(("model", "adapters", "*"), paths.resolve_model)
            self._change(("engine", "args", "chat_template"), _read_chat_template)
            self._change(("engine", "args", "*"), _read_switch)
            for key in ("tool_parser_plugin", "reasoning_parser_plugin"):
                self._change(("engine", "args", key), _find_plugin)
        return self.data

    def folder_of(self, path: KeyPath) -> Path:
        """Returns the folder that the value at `path` is relative to."""
        return Path.cwd()

    def place(self, path: KeyPath) -> str:
        return ".".join(map(str, path))

    def warn(self, path: KeyPath, problem: str) -> None:
        warnings.warn(f"{self.place(path)} {problem}.", JobFileWarning, stacklevel=2)

    def _read_params(self) -> None:
        request = self.data.get("request")
        given = request.get("params") if isinstance(request, dict) else None
        if not isinstance(given, dict):
            return
        for name, value in given.items():
            here = ("request", "params", name)
            try:
                given[name] = params.read_param(name, value)
            except UsageError as error:
                raise UsageError(f"{self.place(here)}: {error}") from None

    def _read_program(self) -> None:
        """A job that was made from another keeps that one's source."""
        request, here = self.data.get("request"), ("request", "program")
        if isinstance(request, dict):
            name, known = request.get("program"), request.pop("program_source", None)
            if isinstance(name, str):
                is_known = isinstance(known, dict) and known.get("name") == name
                source = known if is_known else read_program(name, self.folder_of(here))
                request["program_source"] = source

    def _change(self, path: tuple[str, ...], change: Callable[[str, Path], Any]) -> None:
        """Applies `change` to the text at `path`, with the folder that it is relative to."""
        section: Any = self.data
        for key in path[:-1]:
            section = section.get(key) if isinstance(section, dict) else None
        if not isinstance(section, dict):
            return
        for key in section.keys() if path[-1] == "*" else section.keys() & {path[-1]}:
            here, value = (*path[:-1], key), section[key]
            try:
                changed = [
                    change(os.fspath(item), self.folder_of(here))
                    if item and isinstance(item, str | os.PathLike)
                    else item
                    for item in (value if isinstance(value, list) else [value])
                ]
            except UsageError as error:
                raise UsageError(f"{self.place(here)}: {error}") from None
            section[key] = changed if isinstance(value, list) else changed[0]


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
        return (folder / template).read_text(encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot read {folder / template}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{folder / template} is not UTF-8. Save it as that.") from None
