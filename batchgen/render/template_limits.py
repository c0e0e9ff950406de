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
_MAX_MADE_CHARS = 6 * MAX_PROMPT_CHARS
MAX_STEPS = 1_000_000
_MAX_S = 5.0
_CHARS_PER_ITEM = 32
_STEPS_PER_CALL = 10

# These filters and methods make something as large as a number that they are given, times this.
_WIDENING = dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), 1)
_WIDENING |= {"batch": 8, "slice": 128, "round": 4096}
# These insert their argument, or that many spaces, at many places in their subject.
_INSERTING = frozenset({"indent", "wordwrap", "expandtabs", "tojson", "translate", "urlize"})
# These look at a few items, or pass them on, and so cost nothing for a long list.
_PASSING = frozenset({"length", "count", "first", "last", "default", "d", "attr", "random",
                      "map", "select", "reject", "selectattr", "rejectattr", "items"})  # fmt: skip
_FIELD = re.compile(r"%(?:\([^)]*\))?([-#0 +*.\d]*)|\{[^{}:]*(?::((?:[^{}]|\{[^{}]*\})*))?\}")


class Runaway(InvalidRecord):
    pass


def too_long() -> Runaway:
    message = f"The rendered prompt is over the limit of {MAX_PROMPT_CHARS:,} characters."
    return Runaway(message, ErrorCode.CONTEXT_LENGTH)


class Allowance:
    """Holds what is left for the record that is being rendered."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self._chars, self._steps, self._deadline = _MAX_MADE_CHARS, MAX_STEPS, 0.0

    def make(self, chars: int) -> None:
        self._chars -= chars
        if self._chars < 0 or chars > 2 * MAX_PROMPT_CHARS:
            raise too_long()

    def step(self, count: int = 1) -> None:
        self._steps -= count
        if self._steps < 0:
            raise Runaway(f"The template loops over {MAX_STEPS:,} times on this record.")
        if self._steps % 64 < count:
            self._deadline = self._deadline or time.thread_time() + _MAX_S
            if time.thread_time() > self._deadline:
                raise Runaway(f"The template takes over {_MAX_S:g} s on this record.")

    def size(self, value: Any) -> int:
        """Returns about how long the value is as text. A list may hold another many times over."""
        if isinstance(value, str):
            return str.__len__(value)  # a cell's own length may be that of its list
        if isinstance(value, bytes):
            return len(value)
        if isinstance(value, int):
            return value.bit_length()
        if not isinstance(value, list | tuple | dict):
            return 0
        self.make(len(value) * _CHARS_PER_ITEM)
        items = (*value, *value.values()) if isinstance(value, dict) else value
        return len(value) + sum(map(self.size, items))

    def counted(self, value: Any) -> Any:
        self.make(self.size(value))
        return value

    def looping(self, items: Iterable[Any], chars: int) -> Iterator[Any]:
        """Each turn prints so many `chars` of the template's own text."""
        for item in items:
            self.step()
            self.make(chars)
            yield item

    def before_operator(self, operator: str, left: Any, right: Any) -> None:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * (right if operator == "**" else 1) + right.bit_length()
            if bits > 1 << 16:
                raise too_long()
        elif operator == "*":
            for many, times in ((left, right), (right, left)):
                if isinstance(times, int) and isinstance(many, str | bytes | list | tuple):
                    each = self.size(many) + len(many) * 8 * isinstance(many, list | tuple)
                    self.make(max(0, each * times))
        elif operator == "%":
            self.before_call("format", left, list(right) if isinstance(right, tuple) else [right])
        else:
            self.make(self.size(left) + self.size(right))

    def before_call(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Charges what a filter or a method may make, before it makes it."""
        self.step()
        if name in _PASSING:
            return
        numbers = [abs(n) for n in map(value_of, arguments) if isinstance(n, int)]
        if name in _WIDENING:
            self.make(max(numbers, default=0) * _WIDENING[name])
        elif name in _INSERTING:
            widest = max([*numbers * (name != "wordwrap"), *map(self.size, arguments)], default=0)
            self.make(self._places(name, subject) * widest)
        elif name == "replace" and len(arguments) > 1:
            text, old = str(self.counted(subject)), str(self.counted(arguments[0]))
            self.make(text.count(old) * self.size(arguments[1]))
        elif name == "join" and isinstance(subject, str) and arguments:
            self.make(len(subject) * len(arguments[0]) + self.size(arguments[0]))
        elif name in ("format", "format_map") and isinstance(subject, str):
            self._before_format(subject, arguments)
        elif not isinstance(subject, str):
            self.counted(subject)

    def _places(self, name: str, subject: Any) -> int:
        mark = {"indent": "\n", "expandtabs": "\t"}.get(name)
        return subject.count(mark) + 1 if mark and isinstance(subject, str) else self.size(subject)

    def _before_format(self, pattern: str, arguments: list[Any]) -> None:
        values = [
            v for one in arguments for v in (one.values() if isinstance(one, dict) else [one])
        ]
        longest = max(map(self.size, values), default=0)
        given = [
            int(str(v)[:12]) for v in values if isinstance(v, int | str) and str(v).isdecimal()
        ]
        for percent, braces in _FIELD.findall(pattern):
            widths = [int(digits[:12]) for digits in re.findall(r"\d+", percent or braces)]
            widths += given * ("*" in percent or "{" in braces)
            self.make(longest + sum(widths))

    def watching(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a filter."""
        first = hasattr(function, "jinja_pass_arg")

        @functools.wraps(function)
        def watched(*given: Any, **named: Any) -> Any:
            self.before_call(name, given[first], [*given[first + 1 :], *named.values()])
            return self.after_call(name, function(*given, **named))

        return watched

    def after_call(self, name: str, made: Any) -> Any:
        if name not in _PASSING and isinstance(made, str | list):
            self.make(len(made) * (1 if isinstance(made, str) else _CHARS_PER_ITEM))
        return made

    def before_macro(self) -> None:
        self.step(_STEPS_PER_CALL)


class Counting(NodeTransformer):
    """Rewrites a template so that its loops and macros go through the sandbox's `allowance`."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        own = sum(len(text.data) for text in node.find_all(nodes.TemplateData))
        self.generic_visit(node)
        node.iter = _call("looping", node.iter, nodes.Const(own))
        return node

    def visit_Macro(self, node: nodes.Macro) -> nodes.Node:
        own = sum(len(text.data) for text in node.find_all(nodes.TemplateData))
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_call("make", nodes.Const(own))))
        return node


def _call(method: str, *arguments: nodes.Node) -> nodes.Expr:
    target = nodes.EnvironmentAttribute(f"allowance.{method}")
    return nodes.Call(target, list(arguments), [], None, None)
