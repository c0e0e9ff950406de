"""Imports a program from the source that came with its job, and finds lines in that code."""

import importlib
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Any, NamedTuple

from batchgen.errors import describe, suggest
from batchgen.programs.run_keys import GlobalNames


class Unusable(Exception):
    """The program cannot run on any record."""


class _SourceFile(NamedTuple):
    path: str
    text: str


class _JobModules(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """Imports the modules that came with the job. Each keeps its path on the user's machine."""

    def __init__(self, files: dict[str, _SourceFile]) -> None:
        self._files = files  # by the module's name
        self._texts = {file.path: file.text for file in files.values()}
        # So tracebacks show the lines, though the file may not be on this node. An entry with
        # None for its time is never compared with the disk.
        for path, text in self._texts.items():
            linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name in self._files:
            return spec_from_file_location(name, self._files[name].path, loader=self)
        if any(other.startswith(f"{name}.") for other in self._files):  # a plain folder
            return ModuleSpec(name, None, is_package=True)
        return None

    def get_filename(self, name: str) -> str:
        return self._files[name].path

    def get_data(self, path: str) -> bytes:
        return self._texts[path].encode()

    def get_code(self, name: str) -> Any:
        file = self._files[name]
        return compile(file.text, file.path, "exec", dont_inherit=True)


class Program:
    """Holds the user's function, once it is imported. A location is a `file:line` of theirs."""

    def __init__(self, name: str, root: str | None, modules: dict[str, list[str]]) -> None:
        """Takes the fields of a `ProgramSource`. Raises Unusable."""
        module_name, _, function_name = name.partition(":")
        sources = {key: _SourceFile(path, text) for key, (path, text) in modules.items()}
        self.files = {source.path for source in sources.values()}
        sys.meta_path.insert(0, _JobModules(sources))
        if root:
            sys.path.append(root)

        if module_name in sys.modules and module_name in modules:
            raise Unusable(f"Python has a module `{module_name}` of its own. Rename yours.")
        try:
            module = importlib.import_module(module_name)
        except BaseException as error:
            raise Unusable(self._import_problem(module_name, error)) from None
        self.files.add(str(module.__file__))

        function = getattr(module, function_name, None)
        if function is None:
            hint = suggest(function_name, vars(module))
            raise Unusable(f"{module.__file__} has no `{function_name}`.{hint}")
        self.function: Callable[..., Any] = function
        imported = [sys.modules[key] for key in modules if key in sys.modules]
        self.global_names = GlobalNames([module, *imported])
        self.location = _first_line_of(function) or str(module.__file__)
        if not _has_right_shape(function):
            shape = f"async def {function_name}(record, model)"
            raise Unusable(f"{self.location}: it must be `{shape}`.")

    def location_in(self, frames: Iterable[traceback.FrameSummary]) -> str | None:
        """Returns the user's innermost line, if any. The frames begin with the outermost."""
        for frame in reversed(list(frames)):
            if frame.filename in self.files:
                return f"{frame.filename}:{frame.lineno}"
        return None

    def _import_problem(self, module: str, error: BaseException) -> str:
        if isinstance(error, SyntaxError):
            return f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}"
        if location := self.location_in(traceback.extract_tb(error.__traceback__)):
            return f"{location}: {describe(error)}"
        # What is missing is the module itself, or a package that it is in.
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            file = module.replace(".", os.sep)
            return (
                f"There is no module `{module}`. Put {file}.py beside the job file, or install it."
            )
        return describe(error)


def _first_line_of(function: Any) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else None


def _has_right_shape(function: Any) -> bool:
    """It must take two arguments, and be async: itself, under its decorators or as `__call__`."""
    try:
        inspect.signature(function).bind("record", "model")
    except (TypeError, ValueError):
        return False
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(inspect.iscoroutinefunction(candidate) for candidate in candidates)
