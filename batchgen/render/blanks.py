"""Tells when a template has printed nothing of a record, as `Summarise: {{ body }}` can."""

import re
from collections.abc import Iterator
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, InvalidRecord

Path = tuple[str, ...]

# Finds a character that is neither white space nor one of no width.
find_visible = re.compile(r"[^\s\u200b-\u200d\u2060\ufeff]").search


def nothing_printed(key: str, paths: list[Path]) -> InvalidRecord:
    names = ", ".join(dict.fromkeys(f"`{'.'.join(path)}`" for path in paths))
    return InvalidRecord(
        f"{key} prints nothing of this record: it found no text in {names}. "
        'To run such a record, print something in its place, as in {{ field or "(no text)" }}.',
        ErrorCode.EMPTY_PROMPT,
    )


def printed_paths(node: nodes.Node, fields: set[str]) -> Iterator[Path]:
    """Yields the ways to the values that may be printed. One that is only tested is left out."""
    if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        children = [node.node.node, *node.iter_child_nodes(exclude=("node",))]  # it is a method
    elif (path := _path_of(node)) and path[0] in fields:
        yield path
        return
    else:
        children = list(node.iter_child_nodes(exclude=("test",)))
    for child in children:
        yield from printed_paths(child, fields)


def is_blank_at(fields: JsonObject, path: Path) -> bool:
    value: Any = fields
    for key in path:
        if isinstance(value, dict):
            value = value.get(key)
    return value is None or (isinstance(value, str) and not find_visible(value))


def has_stand_in(tree: nodes.Template, fields: set[str]) -> bool:
    """Tells whether the template may print a text of its own in place of a field."""
    for choice in tree.find_all((nodes.Or, nodes.CondExpr, nodes.Filter)):
        if isinstance(choice, nodes.Filter) and choice.name not in ("default", "d"):
            continue
        if any(printed_paths(choice, fields)):
            return True
    choices: list[nodes.If | nodes.For] = [*tree.find_all(nodes.If), *tree.find_all(nodes.For)]
    return any(any(_stand_ins(choice)) for choice in choices)


class StandInsAsValues(NodeTransformer):
    """Makes the `none` of `{% if a %}{{ a }}{% else %}none{% endif %}` count as a printed value."""

    def visit_If(self, node: nodes.If | nodes.For) -> nodes.Node:
        for output in list(_stand_ins(node)):
            output.nodes = [_as_value(text) for text in output.nodes]
        return self.generic_visit(node)

    visit_For = visit_If


def prints_values(node: nodes.Node) -> bool:
    outputs = [node] if isinstance(node, nodes.Output) else node.find_all(nodes.Output)
    parts = (part for output in outputs for part in output.nodes)
    return any(not isinstance(part, nodes.TemplateData) for part in parts)


def _stand_ins(choice: nodes.If | nodes.For) -> Iterator[nodes.Output]:
    """Yields the plain texts of the branches that print no value, if another branch prints one."""
    if not prints_values(choice):
        return
    branches = [choice.body, choice.else_]
    if isinstance(choice, nodes.If):
        branches += [other.body for other in choice.elif_]
    for branch in branches:
        if not any(map(prints_values, branch)):
            yield from (part for part in branch if isinstance(part, nodes.Output))


def _as_value(text: Any) -> nodes.Expr:
    """It is a call, since Jinja would print a constant once and for all as it compiles."""
    method = nodes.EnvironmentAttribute("text_of")
    return nodes.Call(method, [nodes.Const(text.data)], [], None, None)


def _path_of(node: nodes.Node) -> Path:
    if isinstance(node, nodes.Name):
        return (node.name,)
    if isinstance(node, nodes.Getattr):
        key = node.attr
    elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        key = node.arg.value
    else:
        return ()
    before = _path_of(node.node)
    return (*before, key) if before and isinstance(key, str) else ()
