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

    It holds the module, and the user's own modules that it imports. An installed module is only
    hashed.
    """
    module = name.partition(":")[0]
    root = _root_of(module, folder)
    if root is None:
        return None
    is_installed = root.name.endswith("-packages")
    modules = _read_modules(module, root, with_imports=not is_installed)
    # Jobs store this digest, so the method cannot change.
    texts = sorted((module_name, text) for module_name, (_, text) in modules.items())
    return {
        "name": name,
        "digest": hashlib.sha256(repr(texts).encode()).hexdigest()[:16],
        "root": None if is_installed else str(root),
        "modules": {} if is_installed else modules,
    }


def _root_of(module: str, folder: Path) -> Path | None:
    """Returns the first folder that has the module: `folder`, the current one, or `sys.path`'s."""
    import_roots = [Path(path).absolute() for path in sys.path]
    for root in (folder, Path.cwd(), *import_roots):
        if _file_of(module, root):
            return root
    return None


def _read_modules(first: str, root: Path, *, with_imports: bool) -> dict[str, tuple[str, str]]:
    """Returns the path and the text of each module, by its name. All of them are under `root`."""
    modules: dict[str, tuple[str, str]] = {}
    to_read = list(_with_parents(first)) if with_imports else [first]
    while to_read:
        module = to_read.pop()
        if module in modules:
            continue
        file = _file_of(module, root)
        if file is None:  # it is a library's, or the name of something inside a module
            continue
        text = _text_of(file)
        modules[module] = str(file), text
        if with_imports:
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            to_read.extend(_imports_in(text, package))
    return modules


def _file_of(module: str, root: Path) -> Path | None:
    base = root.joinpath(*module.split("."))
    for file in (base / "__init__.py", Path(f"{base}.py")):
        if os.path.isfile(file):
            return file
    return None


def _text_of(file: Path) -> str:
    try:
        return importlib.util.decode_source(file.read_bytes())
    except (OSError, SyntaxError, UnicodeError) as error:
        raise UsageError(f"Cannot read {file} as Python: {error}") from None


def _imports_in(text: str, package: str) -> Iterator[str]:
    """Yields each name that may be a module which the text imports, except for batchgen's."""
    # A module that does not parse is reported later, when it is imported.
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(text)):
            for name in _names_imported_by(node, package):
                if name.partition(".")[0] != "batchgen":
                    yield from _with_parents(name)


def _names_imported_by(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        relative_name = "." * node.level + (node.module or "")
        base = importlib.util.resolve_name(relative_name, package)
        return [f"{base}.{alias.name}" for alias in node.names]
    return []


def _with_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]
