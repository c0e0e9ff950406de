"""Evaluates `input.where`. Beside a number, text counts as one."""

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import jinja2
from jinja2 import meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from batchgen.errors import UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.cells import Cell, EmptyCell, read_like
from batchgen.render.sandbox import MissingField, Rewriting, Sandbox, is_none, refusing_depth
from batchgen.render.template import WHOLE_RECORD, paths_in, subscripts, variables_of
from batchgen.spec.job import InputSpec

_ORDERS: dict[str, Callable[[Any, Any], Any]] = {
    "gt": operator.gt,
    "gteq": operator.ge,
    "lt": operator.lt,
    "lteq": operator.le,
}


class Condition:
    def __init__(self, source: str, key: str = "input.where") -> None:
        self.key = key
        with refusing_depth(key):
            self._compile(source, key)

    def _compile(self, source: str, key: str) -> None:
        self._sandbox = sandbox = Sandbox()
        sandbox.tests["_compare"] = _compare
        try:
            parser = Parser(sandbox, source, state="variable")
            expression = _Comparing().visit(Rewriting().visit(parser.parse_expression()))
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
        variables = variables_of(fields, None if self.sees_any_field else self.fields)
        self._sandbox.allowance.renew()
        try:
            return bool(self._template.render(variables))
        except (MissingField, EmptyCell):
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
        right = right.contents if isinstance(right, Cell) and not is_none(right) else right
        if is_none(right) or (is_none(left) and isinstance(right, str)):
            found = False
        elif isinstance(right, list | tuple):
            found = any(_compare(left, "eq", item) for item in right)
        else:
            found = left in right
        return found == (name == "in")
    left, right = read_like(left, right), read_like(right, left)
    if name in _ORDERS:
        return not (is_none(left) or is_none(right)) and bool(_ORDERS[name](left, right))
    # An empty cell is both null and empty text.
    is_equal = (is_none(left) and is_none(right)) or bool(left == right)
    return is_equal == (name == "eq")
