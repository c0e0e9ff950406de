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
        """Errors name the `key` that it was given under."""
        self.key = key
        with refusing_depth(key):
            self._compile(source, key)

    def _compile(self, source: str, key: str) -> None:
        self._sandbox = sandbox = Sandbox()
        try:
            tree = sandbox.parse(source)
            counting = Rewriting().visit(blanks.StandInsAsValues().visit(sandbox.parse(source)))
            counting.set_environment(sandbox)
            self._template = sandbox.from_string(counting.set_lineno(1))
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"{key} is not a valid template (its line {error.lineno}): {error.message}"
                "\nTo print braces, put them between {% raw %} and {% endraw %}."
            ) from None
        if any(tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends))):
            raise UsageError(f"{key} cannot read other files. Put their text in it.")
        self.fields = meta.find_undeclared_variables(tree) | set(subscripts(tree))
        self.paths = paths_in(tree, self.fields)
        printed = (
            name.name for out in tree.find_all(nodes.Output) for name in out.find_all(nodes.Name)
        )
        self.printed_fields = [
            n for n in dict.fromkeys(printed) if n in self.fields - {WHOLE_RECORD}
        ]
        found = blanks.printed_paths(tree, self.fields) if blanks.prints_values(tree) else ()
        self.printed_paths = list(dict.fromkeys(map(_within_record, found)))
        self._has_stand_in = blanks.has_stand_in(tree, self.fields)
        self.sees_any_field = _uses_whole_record(tree)
        self.render: Callable[[JsonObject], str] = self._render
        # Most templates only print fields, and that needs no interpreter.
        self._pieces = _plain_pieces(tree)
        self.is_plain = bool(self._pieces) and WHOLE_RECORD not in self.fields
        if self.is_plain:
            self.render = self._join

    def printed_any_of(self, fields: JsonObject) -> bool:
        """Tells whether anything of the record is in the text that `render` has just made of it."""
        if not self.is_plain:
            if not (self._sandbox.has_printed and self.printed_paths):
                return False
            if self._has_stand_in or self.sees_any_field:
                return True
        # A printed value can be more than its field, as in `{{ "Text: " ~ body }}`.
        for path in self.printed_paths:  # noqa: SIM110 - a generator costs twice as much
            if not blanks.is_blank_at(fields, path):
                return True
        return False

    def _join(self, fields: JsonObject) -> str:
        texts = []
        for is_field, text in self._pieces:
            if is_field:
                if (value := fields.get(text)) is None:
                    raise MissingField(text)
                text = value if isinstance(value, str) else jsontext.as_text(value)
            texts.append(text)
        if sum(map(len, texts)) > MAX_PROMPT_CHARS:
            raise too_long()
        return "".join(texts)

    def _render(self, fields: JsonObject) -> str:
        variables = variables_of(fields, None if self.sees_any_field else self.fields)
        texts, size = [], 0
        self._sandbox.allowance.renew()
        self._sandbox.has_printed = False
        try:
            for text in self._template.generate(variables):
                texts.append(text)
                if (size := size + len(text)) > MAX_PROMPT_CHARS:
                    raise too_long()
        except InvalidRecord:
            raise
        except SecurityError as error:
            raise UsageError(f"{self.key} does what a template may not: {error}") from None
        except Exception as error:
            raise InvalidRecord(f"The template failed on this record: {describe(error)}") from None
        return "".join(texts)


def variables_of(fields: JsonObject, used: Collection[str] | None) -> JsonObject:
    fields = with_cells(fields, used)
    return {WHOLE_RECORD: fields} | {k: value for k, value in fields.items() if value is not None}


def subscripts(tree: nodes.Template) -> list[str]:
    """Returns the names in `record["..."]`."""
    return [
        str(node.arg.value)
        for node in tree.find_all(nodes.Getitem)
        if isinstance(node.node, nodes.Name)
        and node.node.name == WHOLE_RECORD
        and isinstance(node.arg, nodes.Const)
    ]


def paths_in(tree: nodes.Template, fields: set[str]) -> set[tuple[str, ...]]:
    """Returns each field that is used, and each way into one, as in `order.total`."""
    methods = {id(call.node) for call in tree.find_all(nodes.Call)}

    def path_of(node: nodes.Node) -> tuple[str, ...]:
        if isinstance(node, nodes.Name):
            return (node.name,) if node.name in fields else ()
        key = node.attr if isinstance(node, nodes.Getattr) and id(node) not in methods else None
        if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
            key = node.arg.value
        before = path_of(node.node) if isinstance(key, str) else ()  # type: ignore[attr-defined]
        return (*before, str(key)) if before else ()

    found = map(path_of, tree.find_all((nodes.Name, nodes.Getattr, nodes.Getitem)))
    return {path[1:] if path[:1] == (WHOLE_RECORD,) else path for path in found} - {()}


def _within_record(path: blanks.Path) -> blanks.Path:
    return path[1:] if path[0] == WHOLE_RECORD and len(path) > 1 else path


def _uses_whole_record(tree: nodes.Template) -> bool:
    """Tells whether `record` stands anywhere but before a constant subscript."""
    uses = sum(node.name == WHOLE_RECORD for node in tree.find_all(nodes.Name))
    return uses > len(subscripts(tree))


def _plain_pieces(tree: nodes.Template) -> list[tuple[bool, str]]:
    if len(tree.body) != 1 or not isinstance(output := tree.body[0], nodes.Output):
        return []
    pieces = []
    for node in output.nodes:
        if isinstance(node, nodes.Name):
            pieces.append((True, node.name))
        elif isinstance(node, nodes.TemplateData):
            pieces.append((False, node.data))
        else:
            return []
    return pieces
