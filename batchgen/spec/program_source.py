"""Reads a program's source without running it, so that it travels with the job."""

import ast
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from batchgen.errors import UsageError


def read_program(name: str, folder: Path) -> dict[str, Any] | None:
    """Returns a `ProgramSource`'s values, or None if the module is not on this machine.

    It takes the module, and those of the user's that it imports. An installed one is only hashed.
    """
    module = name.partition(":")[0]
    roots = [folder, Path.cwd(), *(Path(path).absolute() for path in sys.path)]
    if (root := next((root for root in roots if _file_of(module, root)), None)) is None:
        return None
    is_installed = root.name.endswith("-packages")
    modules: dict[str, tuple[str, str]] = {}
    todo = [module] if is_installed else [*_with_parents(module)]
    while todo:
        if (one := todo.pop()) not in modules and (file := _file_of(one, root)):
            modules[one] = str(file), (text := _text_of(file))
            package = one if file.stem == "__init__" else one.rpartition(".")[0]
            todo += [] if is_installed else _imports_in(text, package)
    texts = repr(sorted((one, text) for one, (_, text) in modules.items()))
    return {
        "name": name,
        "digest": hashlib.sha256(texts.encode()).hexdigest()[:16],
        "root": None if is_installed else str(root),
        "modules": {} if is_installed else modules,
    }


def _file_of(module: str, root: Path) -> Path | None:
    base = root.joinpath(*module.split("."))
    return next((f for f in (base / "__init__.py", Path(f"{base}.py")) if os.path.isfile(f)), None)


def _text_of(file: Path) -> str:
    try:
        return importlib.util.decode_source(file.read_bytes())
    except (OSError, SyntaxError, UnicodeError) as error:
        raise UsageError(f"Cannot read {file} as Python: {error}") from None


def _imports_in(text: str, package: str) -> Iterator[str]:
    """A module that does not parse is reported when it is imported."""
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(text)):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{base}.{alias.name}" for alias in node.names]
            for name in (name for name in names if name.partition(".")[0] != "batchgen"):
                yield from _with_parents(name)


def _with_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]
