"""Makes the key under which a result of `model.run` is saved.

Two calls have the same key only if they have the same function, and arguments with the same
content. The key must be the same in every process, so nothing in it comes from an address.
Keys are stored in journals: after a change to what is hashed, a resumed job runs its calls again.
"""

import asyncio
import copyreg
import hashlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from batchgen.programs.model import Model

_PICKLE_PROTOCOL = 4
_KEY_CHARS = 24
_TYPES_WITH_EXACT_REPR = (type(None), bool, float, complex)
# A function may hold one of these. It decides when the function runs, and not what it returns.
_LOCKS = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Semaphore,
    asyncio.Lock,
    asyncio.Semaphore,
)


class UnreadableValue(Exception):
    """The content of a value cannot be read. The message is the name of its type."""


class GlobalNames:
    """Knows the objects that the program's modules held once they were imported."""

    def __init__(self, modules: Iterable[ModuleType]) -> None:
        self._modules = {module.__name__: module for module in modules}
        self._names: dict[int, str] = {}  # by the object's id
        self._objects: list[Any] = []  # each is kept alive, so that no later one can take its id
        for module_name, module in sorted(self._modules.items()):
            for name, value in sorted(vars(module).items()):
                self._names.setdefault(id(value), f"{module_name}.{name}")
                self._objects.append(value)

    def of(self, value: Any) -> str | None:
        """Returns `module.name` if the value is one of those objects."""
        return self._names.get(id(value))

    def of_owner(self, owner: Any) -> str | None:
        """Names a method's object. It may be a library's global, as that of `random.choice` is."""
        if name := self.of(owner):
            return name
        library = sys.modules.get(type(owner).__module__)
        if library is None or library.__name__ in self._modules:
            return None
        for name, value in list(vars(library).items()):
            if value is owner:
                return f"{library.__name__}.{name}"
        return None


def run_key(function: Callable[..., Any], args: tuple[Any, ...], names: GlobalNames) -> str:
    """Raises TypeError if the call cannot be told from other calls."""
    parts = [_checked_digest("its function", function, _Hasher(names, is_function=True))]
    for number, argument in enumerate(args, 1):
        hasher = _Hasher(names, is_function=False)
        parts.append(_checked_digest(f"its argument {number}", argument, hasher))
    return _hash("call", *parts).hex()[:_KEY_CHARS]


def _checked_digest(what: str, value: Any, hasher: "_Hasher") -> bytes:
    try:
        return hasher.digest(value)
    except RecursionError:
        cause = "is nested too deeply"
    except UnreadableValue as error:
        cause = f"is or holds a `{error}`, whose content cannot be read"
    raise TypeError(
        f"model.run cannot make a key for this call, which it needs to save the result: {what} "
        f"{cause}. Pass plain data. Keep a connection or a lock in a global of your module, and "
        "let the function use it from there."
    )


class _Hasher:
    def __init__(self, names: GlobalNames, *, is_function: bool) -> None:
        """With `is_function`, a global that the value holds counts by its name, not its content.

        The same is true of a global that the function's body uses.
        """
        self._names = names
        self._is_function = is_function
        # The depth of each value that is being read, by its id. Meeting one again is a cycle.
        self._depths: dict[int, int] = {}

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind is str:
            return _hash("str", value.encode(errors="surrogatepass"))
        if kind in (bytes, bytearray):
            return _hash(kind.__name__, value)
        if kind is int:
            return _hash("int", hex(value).encode())
        if kind in _TYPES_WITH_EXACT_REPR:
            return _hash(kind.__name__, repr(value).encode())
        if id(value) in self._depths:
            return self._combine("cycle", self._depths[id(value)])
        with self._inside(value):
            return self._compound(value)

    @contextmanager
    def _inside(self, value: Any) -> Iterator[None]:
        self._depths[id(value)] = len(self._depths)
        try:
            yield
        finally:
            del self._depths[id(value)]

    def _combine(self, label: str, *values: Any) -> bytes:
        return _hash(label, *map(self.digest, values))

    def _compound(self, value: Any) -> bytes:
        kind = type(value)
        global_name = self._names.of(value)
        if self._is_function and global_name:
            return self._combine("global", global_name)
        if kind in (list, tuple):
            return self._combine(kind.__name__, *value)
        if kind is dict:
            return self._combine("dict", *value.keys(), *value.values())
        if kind in (set, frozenset):
            return _hash(kind.__name__, *sorted(map(self.digest, value)))
        if isinstance(value, Model):
            return _hash("model")
        if isinstance(value, ModuleType):
            return self._combine("module", value.__name__)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType | BuiltinMethodType):
            return self._method(value)
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, property):
            return self._combine("property", value.fget)
        if isinstance(value, staticmethod | classmethod):
            return self._combine(kind.__name__, value.__func__)
        if isinstance(value, _LOCKS):
            if not self._is_function:
                raise UnreadableValue(kind.__name__)
            return _hash("lock")
        return self._object(value)

    def _function(self, function: FunctionType) -> bytes:
        name = f"{function.__module__}.{function.__qualname__}"
        if _is_importable(function):
            return self._combine("global", name)
        cells = []
        for cell in function.__closure__ or ():
            try:
                cells.append([cell.cell_contents])
            except ValueError:  # it is not set yet
                cells.append([])
        defaults = (function.__defaults__, function.__kwdefaults__)
        return self._combine("function", name, function.__code__, defaults, cells, vars(function))

    def _code(self, code: CodeType) -> bytes:
        """Two lambdas may share a name and a line, so the bytecode counts too."""
        names = (code.co_names, code.co_varnames, code.co_freevars)
        return self._combine("code", code.co_firstlineno, code.co_code, code.co_consts, names)

    def _method(self, method: MethodType | BuiltinMethodType) -> bytes:
        function = getattr(method, "__func__", None) or method.__qualname__
        if name := self._names.of_owner(method.__self__):
            return self._combine("method of a global", function, name)
        return self._combine("method", function, method.__self__)

    def _class(self, cls: type) -> bytes:
        name = f"{cls.__module__}.{cls.__qualname__}"
        if _is_importable(cls):
            return self._combine("global", name)
        # Each call of a function that defines a class makes another class of that name.
        members = {
            key: value
            for key, value in vars(cls).items()
            if not key.startswith("_") or inspect.isfunction(value)
        }
        return self._combine("class", name, cls.__bases__, members)

    def _object(self, value: Any) -> bytes:
        """Hashes the parts that `pickle` would store. A pickle's bytes differ for equal values."""
        kind = type(value)
        name = self._names.of(value)
        if kind is object and name is None:  # it has nothing but its address
            raise UnreadableValue("object")
        reducer = copyreg.dispatch_table.get(kind)
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
        except Exception:
            raise UnreadableValue(kind.__name__) from None
        if isinstance(reduced, str):  # a name, as that of a function behind `functools.cache`
            return self._combine("named", kind, reduced, getattr(value, "__wrapped__", None))
        # The parts are a constructor, its arguments, a state, and iterators over the items of a
        # list and of a dictionary. All but the first two may be None or missing.
        construction = reduced[:3]
        items = [list(iterator or ()) for iterator in reduced[3:5]]
        return self._combine("object", name, *construction, *items)


def _is_importable(value: FunctionType | type) -> bool:
    imported: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        imported = getattr(imported, name, None)
    return imported is value or getattr(imported, "__func__", None) is value


def _hash(label: str, *parts: bytes) -> bytes:
    hashed = hashlib.sha256(label.encode() + b"\0")
    for part in parts:
        hashed.update(part)
    return hashed.digest()
