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

# A plain string in place of one of these sections stands for that key of it.
SHORT_KEYS = {"input": "path", "model": "name", "cascade": "model", "output": "path"}
# Pydantic's context for values that are resolved already, perhaps on another machine.
RESOLVED = {"resolved": True}
_SWITCHES = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}

_Change = Callable[[str, Path], Any]  # takes a text, and the folder that it is relative to


class JobFileWarning(UserWarning):
    """Something in a job file is allowed, but is probably not meant."""


class Resolver:
    """Resolves a job's values in place. The subclass for job files knows each value's origin."""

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
        if self._loads_model("engine"):
            self._change(("model", "name"), paths.resolve_model)
            self._change(("model", "adapters", "*"), paths.resolve_model)
            self._read_vllm_args("engine")
        if self._loads_model("cascade", "engine"):
            self._change(("cascade", "model"), paths.resolve_model)
            self._read_vllm_args("cascade", "engine")
        return self.data

    def folder_of(self, path: KeyPath) -> Path:
        """Returns the folder that the value at `path` is relative to."""
        return Path.cwd()

    def place(self, path: KeyPath) -> str:
        """Returns how a message names the value at `path`."""
        return ".".join(map(str, path))

    def warn(self, path: KeyPath, problem: str) -> None:
        warnings.warn(f"{self.place(path)} {problem}.", JobFileWarning, stacklevel=2)

    def _section(self, *keys: str) -> dict[str, Any]:
        """Returns the mapping that the keys lead to, or a throwaway empty one if there is none."""
        section = self.data
        for key in keys:
            value = section.get(key)
            if not isinstance(value, dict):
                return {}
            section = value
        return section

    def _loads_model(self, *engine_path: str) -> bool:
        type_name = self._section(*engine_path).get("type", DEFAULT_ENGINE_TYPE)
        return engine_type(str(type_name)).loads_model

    def _read_vllm_args(self, *engine_path: str) -> None:
        args = (*engine_path, "args")
        self._change((*args, "chat_template"), _read_chat_template)
        self._change((*args, "*"), _read_switch)
        for key in ("tool_parser_plugin", "reasoning_parser_plugin"):
            self._change((*args, key), _find_plugin)

    def _read_params(self) -> None:
        given = self._section("request", "params")
        for name, value in given.items():
            try:
                given[name] = params.read_param(name, value)
            except UsageError as error:
                place = self.place(("request", "params", name))
                raise UsageError(f"{place}: {error}") from None

    def _read_program(self) -> None:
        """A job that was copied from another keeps that one's source, if the name is the same."""
        request = self._section("request")
        name = request.get("program")
        source = request.pop("program_source", None)
        if not isinstance(name, str):
            return
        is_same_program = isinstance(source, dict) and source.get("name") == name
        if not is_same_program:
            source = read_program(name, self.folder_of(("request", "program")))
        request["program_source"] = source

    def _change(self, path: tuple[str, ...], change: _Change) -> None:
        """Applies `change` to the value at `path`, or to each item if that is a list.

        A last key of `*` stands for every key of its section.
        """
        *parents, last = path
        section = self._section(*parents)
        for key, value in section.items():
            if last not in (key, "*"):
                continue
            here = (*parents, key)
            if isinstance(value, list):
                section[key] = [self._changed(item, here, change) for item in value]
            else:
                section[key] = self._changed(value, here, change)

    def _changed(self, value: Any, path: KeyPath, change: _Change) -> Any:
        """Anything but a text or a path is left as it is, for validation to judge."""
        if not (value and isinstance(value, str | os.PathLike)):
            return value
        try:
            return change(os.fspath(value), self.folder_of(path))
        except UsageError as error:
            raise UsageError(f"{self.place(path)}: {error}") from None


def _read_switch(text: str, _folder: Path) -> Any:
    """Turns `yes`, `no` and the like into booleans. As text, `no` would count as true."""
    return _SWITCHES.get(text.lower(), text)


def _find_plugin(name: str, folder: Path) -> str:
    """A name that is not a file here is left as it is, since it may be one on the nodes."""
    return paths.resolve(name, folder) if (folder / name).is_file() else name


def _read_schema(location: str, folder: Path) -> Any:
    schema, _ = yamltext.read_file(Path(paths.resolve(location, folder)))
    return schema


def _read_chat_template(template: str, folder: Path) -> str:
    """Returns a file's text, so that it travels with the job and a change to it is noticed."""
    if "{" in template:  # it is the template itself, and not a path
        return template
    try:
        return (folder / template).read_text(encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot read {folder / template}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{folder / template} is not UTF-8. Save it as that.") from None
