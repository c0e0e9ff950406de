"""Evaluates `input.where`. Text that is compared with a number is read as a number."""

import operator
from collections.abc import Callable
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from batchgen.errors import UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.cells import Cell, EmptyCell, coerce_like
from batchgen.render.sandbox import MissingField, Rewriting, Sandbox, is_none, refusing_depth
from batchgen.render.template import WHOLE_RECORD, paths_in, subscripts, variables_of
from batchgen.spec.job import InputSpec

_ORDERINGS: dict[str, Callable[[Any, Any], Any]] = {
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
        sandbox = Sandbox()
        self._sandbox = sandbox
        sandbox.tests["_compare"] = _compare
        try:
            parser = Parser(sandbox, source, state="variable")
            expression = parser.parse_expression()
            expression = Rewriting().visit(expression)
            expression = _Comparing().visit(expression)
            if not parser.stream.eos:
                parser.fail(f"`{parser.stream.current.value}` was not expected here")
            # This builds `{% if expression %}yes{% endif %}`.
            print_yes = nodes.Output([nodes.TemplateData("yes")])
            if_block = nodes.If(expression, [print_yes], [], [])
            tree = nodes.Template([if_block]).set_lineno(1)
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
        """Raises InvalidRecord if the expression fails. Computing with a null field gives False."""
        variables = variables_of(fields, None if self.sees_any_field else self.fields)
        self._sandbox.allowance.reset()
        try:
            return bool(self._template.render(variables))
        except (MissingField, EmptyCell):
            return False
        except SecurityError as error:
            raise UsageError(f"{self.key} does what an expression may not: {error}") from None
        except Exception as error:
            raise InvalidRecord(f"{self.key} failed on this record: {describe(error)}") from None


def takes_failed(spec: InputSpec) -> bool:
    """Tells whether the job also reads an earlier job's rows that are not `ok`.

    It does if `input.where` uses `status` or `error_code`.
    """
    if not spec.where:
        return False
    return not Condition(spec.where).fields.isdisjoint({"status", "error_code"})


class _Comparing(NodeTransformer):
    """Sends every comparison through `_compare`. `a < b < c` becomes `a < b and b < c`."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        tests: list[nodes.Expr] = []
        left = node.expr
        for operand in node.ops:
            arguments = [nodes.Const(operand.op), operand.expr]
            tests.append(nodes.Test(left, "_compare", arguments, [], None, None))
            left = operand.expr
        combined = tests[0]
        for test in tests[1:]:
            combined = nodes.And(combined, test)
        return combined


def _compare(left: Any, op: str, right: Any) -> bool:
    """`op` is Jinja's name for the operator, such as `gteq` or `notin`."""
    if op in ("in", "notin"):
        if isinstance(right, Cell) and not is_none(right):
            right = right.contents
        if is_none(right) or (is_none(left) and isinstance(right, str)):
            is_in = False
        elif isinstance(right, list | tuple):
            is_in = any(_compare(left, "eq", item) for item in right)
        else:
            is_in = left in right
        return is_in if op == "in" else not is_in

    left_value = coerce_like(left, right)
    right_value = coerce_like(right, left)
    if op in _ORDERINGS:
        if is_none(left_value) or is_none(right_value):
            return False
        return bool(_ORDERINGS[op](left_value, right_value))
    # An empty cell equals both null and empty text.
    are_null = is_none(left_value) and is_none(right_value)
    is_equal = are_null or bool(left_value == right_value)
    return is_equal if op == "eq" else not is_equal
