"""Sets up the Jinja2 that templates and conditions run in."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jinja2
from jinja2 import filters, nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchgen.errors import UsageError
from batchgen.records import ErrorCode, InvalidRecord
from batchgen.render import cells
from batchgen.render.blanks import find_visible
from batchgen.render.cells import Cell
from batchgen.render.printing import printed, to_json
from batchgen.render.template_limits import Allowance, Counting, subject_index

# These take a cell as its text, whatever it spells.
_TEXT_FILTERS = frozenset({"capitalize", "center", "e", "escape", "forceescape", "format",
                           "indent", "lower", "replace", "safe", "string", "striptags", "title",
                           "trim", "truncate", "upper", "urlize", "wordcount",
                           "wordwrap"})  # fmt: skip
_NUMBER_FILTERS = frozenset({"abs", "filesizeformat", "float", "int", "round"})
# These tests take the value that a cell spells.
_TYPE_TESTS = ("boolean", "defined", "divisibleby", "even", "false", "float", "integer",
               "iterable", "mapping", "number", "odd", "sameas", "sequence", "string", "true",
               "undefined")  # fmt: skip
# Jinja adds these to the arguments of a call that is inside a loop or a block.
_JINJAS_KEYWORDS = ("_loop_vars", "_block_vars")


class MissingField(InvalidRecord):
    def __init__(self, name: str) -> None:
        super().__init__(f"The field `{name}` is null or absent.", ErrorCode.MISSING_FIELD)
        self.name = name


class _Missing(jinja2.Undefined):
    """Stands for a null or absent field. It is false in `{% if note %}`, and most uses raise."""

    def _fail(self, *args: Any, **kwargs: Any) -> Any:
        if self._undefined_exception is SecurityError:
            raise SecurityError(self._undefined_hint)
        raise MissingField(str(self._undefined_name))

    __str__ = __iter__ = __len__ = __getitem__ = __int__ = __float__ = _fail
    _fail_with_undefined_error = __call__ = __lt__ = __le__ = __gt__ = __ge__ = _fail
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _fail
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _fail

    def __eq__(self, other: object) -> bool:
        return other is None

    def __hash__(self) -> int:
        return hash(None)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)
    intercepted_unops = frozenset(ImmutableSandboxedEnvironment.default_unop_table)

    def __init__(self) -> None:
        self.allowance = Allowance()
        self.has_printed = False  # whether a value that is not blank has been printed
        super().__init__(undefined=_Missing, finalize=self._output, keep_trailing_newline=True)
        self.globals = {"range": self.globals["range"]}
        tests: dict[str, Any] = self.tests
        for name in _TYPE_TESTS:
            tests[name] = _test_for_cells(tests[name])
        tests["none"] = is_none

        functions: dict[str, Any] = self.filters | {"tojson": to_json, "join": _joined}
        for name, function in functions.items():
            charged = self.allowance.charged_filter(name, function)
            functions[name] = _filter_for_cells(name, charged)
        self.filters = functions

    def text_of(self, value: Any) -> str:
        if isinstance(value, Iterator) and not callable(value):  # Jinja's `loop` is both
            value = list(self.allowance.charged_items(value, 0))
        return printed(self.allowance.charged(value))

    def _output(self, value: Any) -> str:
        text = self.text_of(value)
        if not self.has_printed and find_visible(text):
            self.has_printed = True
        return text

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        owner = getattr(method, "__self__", None)
        name = getattr(method, "__name__", "")
        if owner is self.allowance or owner is self:  # `Rewriting` has put this call in
            return function(*args)
        if not isinstance(owner, str | bytes | int):
            self.allowance.before_macro()
            return super().call(context, function, *args, **kwargs)

        if name == "join" and args:
            items = list(self.allowance.charged_items(args[0], 0))
            args = (items,)
        keyword_values = [value for key, value in kwargs.items() if key not in _JINJAS_KEYWORDS]
        self.allowance.before_call(name, owner, [*args, *keyword_values])
        result = super().call(context, function, *args, **kwargs)
        return self.allowance.after_call(name, result)

    def method(self, obj: Any, name: str) -> Any:
        """Looks up a method that is being called. With no call, `order.items` is a field."""
        if isinstance(obj, Cell):
            obj = obj.contents if hasattr(obj.contents, name) else str(obj)
        return super().getattr(obj, name)

    def getattr(self, obj: Any, attribute: str) -> Any:
        return self.getitem(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, Cell):
            obj = _value_or_missing(obj) if obj.value is None else obj.contents
        if isinstance(argument, Cell):
            is_key = isinstance(obj, dict) and str(argument) in obj
            argument = str(argument) if is_key else argument.value
        try:
            value = obj[argument]
        except (TypeError, LookupError):
            value = self._attribute(obj, argument) if isinstance(argument, str) else None
        return self.undefined(name=str(argument)) if value is None else value

    def _attribute(self, obj: Any, name: str) -> Any:
        """Returns an attribute such as `loop.index`, or None. A record's values have none."""
        if isinstance(obj, dict | list | str | bytes | int | float) and not name.startswith("__"):
            return None
        value = super().getattr(obj, name)
        is_method = callable(value) and not isinstance(value, _Missing)
        return None if is_method else value

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, Cell) or isinstance(right, Cell):
            left, right = cells.operands(operator, left, right)
        self.allowance.before_operator(operator, left, right)
        return super().call_binop(context, operator, left, right)

    def call_unop(self, context: Context, operator: str, arg: Any) -> Any:
        return super().call_unop(context, operator, cells.operand_of(arg))


class Rewriting(Counting):
    """Also leads `~` and the calls of methods through the sandbox."""

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_sandbox_call("text_of", part) for part in node.nodes]
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        called = node.node
        if isinstance(called, nodes.Getattr):
            node.node = _sandbox_call("method", called.node, nodes.Const(called.attr))
        return node


@contextmanager
def refusing_depth(key: str) -> Iterator[None]:
    """Explains a source that is too much for Jinja's recursive parser, or for Python's compiler."""
    try:
        yield
    except (RecursionError, SyntaxError, MemoryError, ValueError):
        raise UsageError(
            f"{key} is too long or nested too deeply. Use fewer brackets, and in place of many "
            "`or` terms a list, as in: lang in ['de', 'fr']"
        ) from None


def is_none(value: Any) -> bool:
    return cells.value_of(value) is None or isinstance(value, _Missing)


def _sandbox_call(method: str, *arguments: nodes.Node) -> nodes.Expr:
    return nodes.Call(nodes.EnvironmentAttribute(method), list(arguments), [], None, None)


def _value_or_missing(cell: Cell) -> Any:
    return _Missing(name=cell.name) if cell.value is None else cell.value


def _test_for_cells(test: Callable[..., bool]) -> Callable[..., bool]:
    """Wraps a test such as `is number`, so that it sees the value that a cell spells."""

    def wrapper(*args: Any, **kwargs: Any) -> bool:
        values = [_value_or_missing(arg) if isinstance(arg, Cell) else arg for arg in args]
        return test(*values, **kwargs)

    return wrapper


def _filter_for_cells(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a filter, so that it gets a cell in the form that suits it."""
    index = subject_index(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        cell = args[index]
        if isinstance(cell, Cell):
            arguments = args[index + 1 :]
            has_default = name in ("int", "float") and bool(arguments or kwargs)  # as `int(0)` has
            subject = _cell_for_filter(name, cell, has_default)
            args = (*args[:index], subject, *arguments)
        return function(*args, **kwargs)

    return wrapper


def _cell_for_filter(filter_name: str, cell: Cell, has_default: bool) -> Any:
    if filter_name in _TEXT_FILTERS or has_default:
        return str(cell)
    if filter_name in _NUMBER_FILTERS:
        return cell.operand()
    if filter_name in ("default", "d"):
        return _value_or_missing(cell) if cell.value is None else cell
    return cell.value if isinstance(cell.value, list | dict) else cell


@jinja2.pass_environment
def _joined(
    sandbox: Sandbox, items: Iterable[Any], d: str = "", attribute: str | None = None
) -> str:
    """Replaces Jinja's `join`, which would print a null as `None`. `d` is the delimiter."""
    if attribute is not None:
        items = map(filters.make_attrgetter(sandbox, attribute), items)
    return d.join(map(sandbox.text_of, sandbox.allowance.charged_items(items, len(d))))
