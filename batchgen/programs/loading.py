"""Imports a program from the source that came with its job, and finds places in that code."""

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
from typing import Any

from batchgen.errors import describe, suggest
from batchgen.programs.run_keys import GlobalNames

_SHAPE = "async def {}(record, model)"


class Unusable(Exception):
    """The program cannot run on any record."""


class _Carried(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """Gives each module the path that it has on the user's machine."""

    def __init__(self, modules: dict[str, list[str]]) -> None:
        self._modules, self._texts = modules, {file[0]: file[1] for file in modules.values()}
        for path, text in self._texts.items():
            linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name in self._modules:
            return spec_from_file_location(name, self._modules[name][0], loader=self)
        if any(other.startswith(f"{name}.") for other in self._modules):  # a plain folder
            return ModuleSpec(name, None, is_package=True)
        return None

    def get_filename(self, name: str) -> str:
        return self._modules[name][0]

    def get_data(self, path: str) -> bytes:
        return self._texts[path].encode()

    def get_code(self, name: str) -> Any:
        path, text = self._modules[name]
        return compile(text, path, "exec", dont_inherit=True)


class Program:
    def __init__(self, name: str, root: str | None, modules: dict[str, list[str]]) -> None:
        """Raises Unusable."""
        module_name, _, function_name = name.partition(":")
        self.files = {path for path, _ in modules.values()}
        sys.meta_path.insert(0, _Carried(modules))
        sys.path += [root] if root else []
        if module_name in sys.modules and module_name in modules:
            raise Unusable(f"Python has a module `{module_name}` of its own. Rename yours.")
        try:
            module = importlib.import_module(module_name)
        except BaseException as error:
            raise Unusable(self._import_problem(module_name, error)) from None
        if (function := getattr(module, function_name, None)) is None:
            hint = suggest(function_name, vars(module))
            raise Unusable(f"{module.__file__} has no `{function_name}`.{hint}")
        self.function: Callable[..., Any] = function
        self.files.add(str(module.__file__))
        imported = [sys.modules[one] for one in modules if one in sys.modules]
        self.global_names = GlobalNames([module, *imported])
        code = getattr(inspect.unwrap(function), "__code__", None)
        self.place = f"{code.co_filename}:{code.co_firstlineno}" if code else str(module.__file__)
        if not _has_shape(function):
            raise Unusable(f"{self.place}: it must be `{_SHAPE.format(function_name)}`.")

    def place_in(self, frames: Iterable[traceback.FrameSummary]) -> str | None:
        """Returns the innermost line of the user's. The frames begin with the outermost."""
        own = [frame for frame in frames if frame.filename in self.files]
        return f"{own[-1].filename}:{own[-1].lineno}" if own else None

    def _import_problem(self, module: str, error: BaseException) -> str:
        if isinstance(error, SyntaxError):
            return f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}"
        if place := self.place_in(traceback.extract_tb(error.__traceback__)):
            return f"{place}: {describe(error)}"
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            file = module.replace(".", os.sep)
            return (
                f"There is no module `{module}`. Put {file}.py beside the job file, or install it."
            )
        return describe(error)


def _has_shape(function: Any) -> bool:
    try:
        inspect.signature(function).bind("record", "model")
    except (TypeError, ValueError):
        return False
    ways = function, inspect.unwrap(function), type(function).__call__
    return any(map(inspect.iscoroutinefunction, ways))
