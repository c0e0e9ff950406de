"""Bounds the memory and the time that a template may take on one record."""

import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from batchgen.records import ErrorCode, InvalidRecord
from batchgen.render.cells import value_of

MAX_PROMPT_CHARS = 32 << 20
# These count all that is made on the way, whether or not it reaches the prompt.
_MAX_TOTAL_CHARS = 6 * MAX_PROMPT_CHARS
_MAX_VALUE_CHARS = 2 * MAX_PROMPT_CHARS
_MAX_INTEGER_BITS = 1 << 16
_MAX_ITERATIONS = 1_000_000
_MAX_S = 5.0

_ITERATIONS_PER_CLOCK_CHECK = 64
_ITERATIONS_PER_MACRO_CALL = 10
_CHARS_PER_ITEM = 32
_CHARS_PER_POINTER = 8  # a list that is repeated with `*` shares its items
_MAX_WIDTH_DIGITS = 12  # a longer width is over the limit anyway

# These filters and methods make a result as large as their numeric argument, times this factor.
_WIDENING = {
    "center": 1,
    "ljust": 1,
    "rjust": 1,
    "zfill": 1,
    "to_bytes": 1,
    "batch": 8,
    "slice": 128,
    "round": 4096,
}
# These insert their argument, or that many spaces, at many places in their subject.
_INSERTING = frozenset({"indent", "wordwrap", "expandtabs", "tojson", "translate", "urlize"})
_INSERTS_AT = {"indent": "\n", "expandtabs": "\t"}  # the others may insert at any character
# These look at a few items, or pass them on, and so cost nothing for a long list.
_FREE = frozenset({"length", "count", "first", "last", "default", "d", "attr", "random",
                   "map", "select", "reject", "selectattr", "rejectattr", "items"})  # fmt: skip
# Matches `%10s` or `{name:10}`. It has one group for the format spec of each style.
_PLACEHOLDER = re.compile(
    r"%(?:\([^)]*\))?([-#0 +*.\d]*)"
    r"|\{[^{}:]*(?::((?:[^{}]|\{[^{}]*\})*))?\}"
)


class Runaway(InvalidRecord):
    """A template has passed one of these limits on a record."""


def too_long() -> Runaway:
    message = f"The rendered prompt is over the limit of {MAX_PROMPT_CHARS:,} characters."
    return Runaway(message, ErrorCode.CONTEXT_LENGTH)


def subject_index(jinja_filter: Callable[..., Any]) -> int:
    """Returns which argument is the filtered value. Jinja passes some filters a context first."""
    return 1 if hasattr(jinja_filter, "jinja_pass_arg") else 0


class Allowance:
    """Holds the characters, iterations and time that are left for the record being rendered."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._chars_left = _MAX_TOTAL_CHARS
        self._iterations_left = _MAX_ITERATIONS
        self._deadline: float | None = None  # set when the clock is first checked

    def charge_chars(self, chars: int) -> None:
        self._chars_left -= chars
        if self._chars_left < 0 or chars > _MAX_VALUE_CHARS:
            raise too_long()

    def charge_iterations(self, count: int = 1) -> None:
        self._iterations_left -= count
        if self._iterations_left < 0:
            raise Runaway(f"The template loops over {_MAX_ITERATIONS:,} times on this record.")
        if self._iterations_left % _ITERATIONS_PER_CLOCK_CHECK < count:
            if self._deadline is None:
                self._deadline = time.thread_time() + _MAX_S
            if time.thread_time() > self._deadline:
                raise Runaway(f"The template takes over {_MAX_S:g} s on this record.")

    def size(self, value: Any) -> int:
        """Returns about how long the value is as text."""
        if isinstance(value, str):
            return str.__len__(value)  # a cell's own length may be that of its list
        if isinstance(value, bytes):
            return len(value)
        if isinstance(value, int):
            return value.bit_length()
        if not isinstance(value, list | tuple | dict):
            return 0
        # Measuring is charged too, since a list may hold another one many times over.
        self.charge_chars(len(value) * _CHARS_PER_ITEM)
        items = (*value, *value.values()) if isinstance(value, dict) else value
        return len(value) + sum(map(self.size, items))

    def charged(self, value: Any) -> Any:
        """Charges the value's size, and returns the value."""
        self.charge_chars(self.size(value))
        return value

    def charged_items(self, items: Iterable[Any], chars_per_item: int) -> Iterator[Any]:
        for item in items:
            self.charge_iterations()
            self.charge_chars(chars_per_item)
            yield item

    def before_operator(self, operator: str, left: Any, right: Any) -> None:
        """Charges what an operator may make, before it makes it."""
        if isinstance(left, int) and isinstance(right, int):
            left_bits = left.bit_length()
            if operator == "**":
                left_bits *= right
            if left_bits + right.bit_length() > _MAX_INTEGER_BITS:
                raise too_long()
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(times, int) and isinstance(repeated, str | bytes | list | tuple):
                    size = self.size(repeated)
                    if isinstance(repeated, list | tuple):
                        size += len(repeated) * _CHARS_PER_POINTER
                    self.charge_chars(max(0, size * times))
        elif operator == "%":
            arguments = list(right) if isinstance(right, tuple) else [right]
            self.before_call("format", left, arguments)
        else:
            self.charge_chars(self.size(left) + self.size(right))

    def before_call(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Charges what a filter or a method may make, before it makes it."""
        self.charge_iterations()
        if name in _FREE:
            return
        numbers = [abs(value) for value in map(value_of, arguments) if isinstance(value, int)]
        if name in _WIDENING:
            self.charge_chars(max(numbers, default=0) * _WIDENING[name])
        elif name in _INSERTING:
            widths = list(map(self.size, arguments))
            if name != "wordwrap":  # whose number is a line's length, and is not inserted
                widths += numbers
            self.charge_chars(self._insertions(name, subject) * max(widths, default=0))
        elif name == "replace" and len(arguments) > 1:
            text = str(self.charged(subject))
            old = str(self.charged(arguments[0]))
            self.charge_chars(text.count(old) * self.size(arguments[1]))
        elif name == "join" and isinstance(subject, str) and arguments:
            items = arguments[0]
            self.charge_chars(len(subject) * len(items) + self.size(items))
        elif name in ("format", "format_map") and isinstance(subject, str):
            self._before_format(subject, arguments)
        elif not isinstance(subject, str):
            self.charged(subject)

    def _insertions(self, name: str, subject: Any) -> int:
        if name in _INSERTS_AT and isinstance(subject, str):
            return subject.count(_INSERTS_AT[name]) + 1
        return self.size(subject)

    def _before_format(self, pattern: str, arguments: list[Any]) -> None:
        values: list[Any] = []
        for argument in arguments:
            if isinstance(argument, dict):
                values += argument.values()
            else:
                values.append(argument)
        longest = max(map(self.size, values), default=0)

        # A placeholder such as `%*s` or `{:{width}}` takes its width from one of the values.
        value_widths = 0
        for value in values:
            if isinstance(value, int | str) and str(value).isdecimal():
                value_widths += int(str(value)[:_MAX_WIDTH_DIGITS])

        for percent_spec, braces_spec in _PLACEHOLDER.findall(pattern):
            chars = longest
            for digits in re.findall(r"\d+", percent_spec or braces_spec):
                chars += int(digits[:_MAX_WIDTH_DIGITS])
            if "*" in percent_spec or "{" in braces_spec:
                chars += value_widths
            self.charge_chars(chars)

    def after_call(self, name: str, result: Any) -> Any:
        """Charges what a filter or a method has made, and returns it."""
        if name in _FREE:
            return result
        if isinstance(result, str):
            self.charge_chars(len(result))
        elif isinstance(result, list):
            self.charge_chars(len(result) * _CHARS_PER_ITEM)
        return result

    def before_macro(self) -> None:
        self.charge_iterations(_ITERATIONS_PER_MACRO_CALL)

    def charged_filter(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a filter, so that each call of it is charged."""
        index = subject_index(function)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            arguments = [*args[index + 1 :], *kwargs.values()]
            self.before_call(name, args[index], arguments)
            return self.after_call(name, function(*args, **kwargs))

        return wrapper


class Counting(NodeTransformer):
    """Rewrites a template so that its loops and macros go through the sandbox's `allowance`."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        chars = _literal_chars(node)
        self.generic_visit(node)
        node.iter = _allowance_call("charged_items", node.iter, nodes.Const(chars))
        return node

    def visit_Macro(self, node: nodes.Macro) -> nodes.Node:
        chars = _literal_chars(node)
        self.generic_visit(node)
        charge = _allowance_call("charge_chars", nodes.Const(chars))
        node.body.insert(0, nodes.ExprStmt(charge))
        return node


def _literal_chars(node: nodes.Node) -> int:
    """Returns the length of the template's own text inside the node."""
    return sum(len(text.data) for text in node.find_all(nodes.TemplateData))


def _allowance_call(method: str, *arguments: nodes.Node) -> nodes.Expr:
    target = nodes.EnvironmentAttribute(f"allowance.{method}")
    return nodes.Call(target, list(arguments), [], None, None)
