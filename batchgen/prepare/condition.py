"""Evaluates `input.where`. Beside a number, text counts as one, since a CSV has only text."""

import functools
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import jinja2
from jinja2 import meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from batchgen.errors import UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.prepare.template import (
    WHOLE_RECORD,
    MissingField,
    Sandbox,
    is_none,
    paths_in,
    subscripts,
)
from batchgen.prepare.template_limits import Counting
from batchgen.records import InvalidRecord
from batchgen.spec.job import InputSpec

_ORDERS: dict[str, Callable[[Any, Any], Any]] = {
    "gt": operator.gt,
    "gteq": operator.ge,
    "lt": operator.lt,
    "lteq": operator.le,
}
_TRUTHS = {"true": True, "false": False}


class Condition:
    def __init__(self, source: str, key: str = "input.where") -> None:
        self.key = key
        self._sandbox = sandbox = Sandbox()
        sandbox.tests["_compare"] = _compare
        try:
            parser = Parser(sandbox, source, state="variable")
            expression = _Comparing().visit(Counting().visit(parser.parse_expression()))
            if not parser.stream.eos:
                parser.fail(f"`{parser.stream.current.value}` was not expected here")
            kept = nodes.Output([nodes.TemplateData("yes")])
            tree = nodes.Template([nodes.If(expression, [kept], [], [])]).set_lineno(1)
            self._template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"{key} is not a valid expression: {error.message}\n"
                "Write it with no braces, as in: lang == 'de' and score > 3"
            ) from None
        names = meta.find_undeclared_variables(tree) | set(subscripts(tree))  # type: ignore[arg-type]
        self.fields = names - {WHOLE_RECORD}
        self.paths = paths_in(tree, names)  # type: ignore[arg-type]
        self.sees_any_field = WHOLE_RECORD in names

    def holds(self, fields: JsonObject) -> bool:
        """Raises InvalidRecord if it cannot be told. A null field fails any test of it."""
        present = {name: value for name, value in fields.items() if value is not None}
        self._sandbox.allowance.renew()
        try:
            return bool(self._template.render({WHOLE_RECORD: fields} | present))
        except MissingField:
            return False
        except SecurityError as error:
            raise UsageError(f"{self.key} does what an expression may not: {error}") from None
        except Exception as error:
            raise InvalidRecord(f"{self.key} failed on this record: {describe(error)}") from None


def takes_failed(spec: InputSpec) -> bool:
    """A filter that asks how an earlier job's rows ended is also shown those that are not `ok`."""
    return bool(spec.where and Condition(spec.where).fields & {"status", "error_code"})


class _Comparing(NodeTransformer):
    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        left, tests = node.expr, []
        for one in node.ops:
            tests.append(
                nodes.Test(left, "_compare", [nodes.Const(one.op), one.expr], [], None, None)
            )
            left = one.expr
        return functools.reduce(nodes.And, tests[1:], cast(nodes.Expr, tests[0]))


def _compare(left: Any, name: str, right: Any) -> bool:
    if name in ("in", "notin"):
        if is_none(right) or (is_none(left) and isinstance(right, str)):
            found = False
        elif isinstance(right, list | tuple):
            found = any(_compare(left, "eq", item) for item in right)
        else:
            found = left in right
        return found == (name == "in")
    left, right = _like(left, right), _like(right, left)
    if name in _ORDERS:
        return not (is_none(left) or is_none(right)) and bool(_ORDERS[name](left, right))
    is_equal = is_none(left) == is_none(right) and (is_none(left) or left == right)
    return is_equal == (name == "eq")


def _like(value: Any, other: Any) -> Any:
    if not isinstance(value, str) or not isinstance(other, int | float):
        return value
    if isinstance(other, bool):
        return _TRUTHS.get(value.strip().lower(), value)
    for read in (int, float):
        with suppress(ValueError):
            return read(value)
    return value if value.strip() else None
