"""Renders the prompt in sandboxed Jinja2, where printing a null or absent field is an error."""

from collections.abc import Callable, Collection

import jinja2
from jinja2 import meta, nodes
from jinja2.exceptions import SecurityError

from batchgen import jsontext
from batchgen.errors import UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render import blanks
from batchgen.render.cells import with_cells
from batchgen.render.sandbox import MissingField, Rewriting, Sandbox, refusing_depth
from batchgen.render.template_limits import MAX_PROMPT_CHARS, too_long

# The name under which a template reaches fields that are not identifiers.
WHOLE_RECORD = "record"


class Template:
    def __init__(self, source: str, key: str = "request.prompt") -> None:
        """`key` is the job key that holds the template, for error messages."""
        self.key = key
        with refusing_depth(key):
            self._compile(source, key)

    def _compile(self, source: str, key: str) -> None:
        sandbox = Sandbox()
        self._sandbox = sandbox
        try:
            tree = sandbox.parse(source)
            # The visitors change a tree in place, so they get one of their own.
            rewritten = blanks.FallbacksAsValues().visit(sandbox.parse(source))
            rewritten = Rewriting().visit(rewritten)
            rewritten.set_environment(sandbox)
            self._template = sandbox.from_string(rewritten.set_lineno(1))
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"{key} is not a valid template (its line {error.lineno}): {error.message}"
                "\nTo print braces, put them between {% raw %} and {% endraw %}."
            ) from None
        if any(tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends))):
            raise UsageError(f"{key} cannot read other files. Put their text in it.")
        self.fields = meta.find_undeclared_variables(tree) | set(subscripts(tree))
        self.paths = paths_in(tree, self.fields)
        self.printed_fields = _printed_fields(tree, self.fields)
        self.printed_paths = _printed_paths(tree, self.fields)
        self._has_fallback = blanks.has_fallback(tree, self.fields)
        self.sees_any_field = _uses_whole_record(tree)
        # Most templates are plain: they only print fields, and that needs no Jinja.
        self._plain_parts = _plain_parts(tree)
        self.is_plain = bool(self._plain_parts) and WHOLE_RECORD not in self.fields
        self.render: Callable[[JsonObject], str]
        self.render = self._render_plain if self.is_plain else self._render_with_jinja

    def printed_any_of(self, fields: JsonObject) -> bool:
        """Tells whether anything of the record is in the text that `render` has just made of it."""
        if not self.is_plain:
            if not (self._sandbox.has_printed and self.printed_paths):
                return False
            if self._has_fallback or self.sees_any_field:
                return True
        # Look at the fields, since a value may print more than them, as in `{{ "Text: " ~ body }}`.
        for path in self.printed_paths:  # noqa: SIM110 - a generator costs twice as much
            if not blanks.is_blank_at(fields, path):
                return True
        return False

    def _render_plain(self, fields: JsonObject) -> str:
        texts = []
        for is_field, text in self._plain_parts:
            if not is_field:
                texts.append(text)
                continue
            value = fields.get(text)
            if value is None:
                raise MissingField(text)
            texts.append(value if isinstance(value, str) else jsontext.as_text(value))
        if sum(map(len, texts)) > MAX_PROMPT_CHARS:
            raise too_long()
        return "".join(texts)

    def _render_with_jinja(self, fields: JsonObject) -> str:
        variables = variables_of(fields, None if self.sees_any_field else self.fields)
        texts = []
        size = 0
        self._sandbox.allowance.reset()
        self._sandbox.has_printed = False
        try:
            for text in self._template.generate(variables):
                texts.append(text)
                size += len(text)
                if size > MAX_PROMPT_CHARS:
                    raise too_long()
        except InvalidRecord:
            raise
        except SecurityError as error:
            raise UsageError(f"{self.key} does what a template may not: {error}") from None
        except Exception as error:
            raise InvalidRecord(f"The template failed on this record: {describe(error)}") from None
        return "".join(texts)


def variables_of(fields: JsonObject, used: Collection[str] | None) -> JsonObject:
    """Returns a template's variables. A null field is left out, and so acts as an absent one."""
    fields = with_cells(fields, used)
    present = {name: value for name, value in fields.items() if value is not None}
    return {WHOLE_RECORD: fields} | present


def subscripts(tree: nodes.Template) -> list[str]:
    """Returns the names in `record["..."]`."""
    return [
        str(node.arg.value)
        for node in tree.find_all(nodes.Getitem)
        if isinstance(node.node, nodes.Name)
        and node.node.name == WHOLE_RECORD
        and isinstance(node.arg, nodes.Const)
    ]


def paths_in(tree: nodes.Template, fields: set[str]) -> set[blanks.Path]:
    """Returns each field that is used, and each path into one, such as `order.total`."""
    methods = {id(call.node) for call in tree.find_all(nodes.Call)}

    def path_of(node: nodes.Node) -> blanks.Path:
        if isinstance(node, nodes.Name):
            return (node.name,) if node.name in fields else ()
        if isinstance(node, nodes.Getattr) and id(node) not in methods:
            key = node.attr
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
            key = node.arg.value
        else:
            return ()
        parent = path_of(node.node)
        if parent and isinstance(key, str):
            return (*parent, key)
        return ()

    paths = set()
    for node in tree.find_all((nodes.Name, nodes.Getattr, nodes.Getitem)):
        path = path_of(node)
        if path and path[0] == WHOLE_RECORD:
            path = path[1:]
        if path:
            paths.add(path)
    return paths


def _printed_fields(tree: nodes.Template, fields: set[str]) -> list[str]:
    """Returns the fields that stand in a `{{ ... }}`, in the template's order."""
    names: list[str] = []
    for output in tree.find_all(nodes.Output):
        names += [node.name for node in output.find_all(nodes.Name)]
    return [name for name in dict.fromkeys(names) if name in fields and name != WHOLE_RECORD]


def _printed_paths(tree: nodes.Template, fields: set[str]) -> list[blanks.Path]:
    if not blanks.prints_values(tree):
        return []
    paths = []
    for path in blanks.printed_paths(tree, fields):
        if path[0] == WHOLE_RECORD and len(path) > 1:
            path = path[1:]
        if path not in paths:
            paths.append(path)
    return paths


def _uses_whole_record(tree: nodes.Template) -> bool:
    """Tells whether `record` stands anywhere but before a constant subscript."""
    uses = sum(node.name == WHOLE_RECORD for node in tree.find_all(nodes.Name))
    return uses > len(subscripts(tree))


def _plain_parts(tree: nodes.Template) -> list[tuple[bool, str]]:
    """Returns (True, name) for each field and (False, text) for each text between fields.

    Returns no parts if the template has anything else.
    """
    if len(tree.body) != 1:
        return []
    output = tree.body[0]
    if not isinstance(output, nodes.Output):
        return []
    parts = []
    for node in output.nodes:
        if isinstance(node, nodes.Name):
            parts.append((True, node.name))
        elif isinstance(node, nodes.TemplateData):
            parts.append((False, node.data))
        else:
            return []
    return parts
