"""Tells when a template prints nothing of a record: `Summarise: {{ body }}` with a blank body."""

import re
from collections.abc import Iterator
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, InvalidRecord

Path = tuple[str, ...]  # `order.total` is ("order", "total")

# Finds a character that is neither white space nor of zero width.
find_visible = re.compile(r"[^\s\u200b-\u200d\u2060\ufeff]").search


def nothing_printed(key: str, paths: list[Path]) -> InvalidRecord:
    dotted_paths = dict.fromkeys(".".join(path) for path in paths)
    names = ", ".join(f"`{path}`" for path in dotted_paths)
    return InvalidRecord(
        f"{key} prints nothing of this record: it found no text in {names}. "
        'To run such a record, print something in its place, as in {{ field or "(no text)" }}.',
        ErrorCode.EMPTY_PROMPT,
    )


def printed_paths(node: nodes.Node, fields: set[str]) -> Iterator[Path]:
    """Yields the paths of the values that may be printed. One that is only tested is left out."""
    path = _path_of(node)
    if path and path[0] in fields:
        yield path
        return
    if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        # In `body.strip()`, the path is `body`, and `strip` is a method.
        receiver = node.node.node
        children = [receiver, *node.iter_child_nodes(exclude=("node",))]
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


def has_fallback(tree: nodes.Template, fields: set[str]) -> bool:
    """Tells whether the template may print a text of its own in place of a field."""
    for expression in tree.find_all((nodes.Or, nodes.CondExpr, nodes.Filter)):
        if isinstance(expression, nodes.Filter) and expression.name not in ("default", "d"):
            continue
        if any(printed_paths(expression, fields)):
            return True
    blocks: list[nodes.If | nodes.For] = [*tree.find_all(nodes.If), *tree.find_all(nodes.For)]
    return any(_fallbacks(block) for block in blocks)


class FallbacksAsValues(NodeTransformer):
    """Makes the `none` of `{% if a %}{{ a }}{% else %}none{% endif %}` count as a printed value."""

    def visit_If(self, node: nodes.If | nodes.For) -> nodes.Node:
        for output in _fallbacks(node):
            output.nodes = [_as_value(text) for text in output.nodes]
        return self.generic_visit(node)

    visit_For = visit_If


def prints_values(node: nodes.Node) -> bool:
    """Tells whether there is a `{{ ... }}` in the node, and not only the template's own text."""
    outputs = [node] if isinstance(node, nodes.Output) else node.find_all(nodes.Output)
    for output in outputs:
        if not all(isinstance(part, nodes.TemplateData) for part in output.nodes):
            return True
    return False


def _fallbacks(block: nodes.If | nodes.For) -> list[nodes.Output]:
    """Returns the plain texts of the branches that print no value, if another branch prints one."""
    if not prints_values(block):
        return []
    branches = [block.body, block.else_]
    if isinstance(block, nodes.If):
        branches += [other.body for other in block.elif_]
    texts: list[nodes.Output] = []
    for branch in branches:
        if not any(map(prints_values, branch)):
            texts += [part for part in branch if isinstance(part, nodes.Output)]
    return texts


def _as_value(text: Any) -> nodes.Expr:
    """Wraps the text in a call, since Jinja turns a constant back into plain text."""
    method = nodes.EnvironmentAttribute("text_of")
    return nodes.Call(method, [nodes.Const(text.data)], [], None, None)


def _path_of(node: nodes.Node) -> Path:
    """Returns the path that `a.b` or `a["b"]` spells, or `()` for any other expression."""
    if isinstance(node, nodes.Name):
        return (node.name,)
    if isinstance(node, nodes.Getattr):
        key = node.attr
    elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        key = node.arg.value
    else:
        return ()
    parent = _path_of(node.node)
    if parent and isinstance(key, str):
        return (*parent, key)
    return ()
