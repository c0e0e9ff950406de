"""Renders the prompt in sandboxed Jinja2, where printing a null or absent field is an error."""

from collections.abc import Callable, Iterable
from typing import Any

import jinja2
import msgspec
from jinja2 import filters, meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchgen import jsontext
from batchgen.errors import UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.prepare.template_limits import MAX_PROMPT_CHARS, Allowance, Counting, too_long
from batchgen.records import ErrorCode, InvalidRecord

# The name under which a template reaches fields that are not identifiers.
WHOLE_RECORD = "record"


class MissingField(InvalidRecord):
    def __init__(self, name: str) -> None:
        super().__init__(f"The field `{name}` is null or absent.", ErrorCode.MISSING_FIELD)
        self.name = name


class _Missing(jinja2.Undefined):
    """It is false in a test, so that `{% if note %}` works."""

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
    intercepted_binops = frozenset({"*", "**", "+", "%"})

    def __init__(self) -> None:
        self.allowance = allowance = Allowance()
        super().__init__(
            undefined=_Missing,
            finalize=lambda value: _printed(allowance.counted(value)),
            keep_trailing_newline=True,
        )
        self.globals = {"range": self.globals["range"]}
        self.tests["none"] = is_none
        known: dict[str, Any] = self.filters | {"tojson": _to_json, "join": _joined}
        self.filters = {name: allowance.watching(name, one) for name, one in known.items()}

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        owner, name = getattr(method, "__self__", None), getattr(method, "__name__", "")
        if owner is self.allowance:
            return function(*given)
        if not isinstance(owner, str | bytes | int):
            self.allowance.before_macro()
            return super().call(context, function, *given, **named)
        if name == "join" and given:
            given = (list(self.allowance.looping(given[0], 0)),)
        own = [value for key, value in named.items() if key not in ("_loop_vars", "_block_vars")]
        self.allowance.before_call(name, owner, [*given, *own])
        return self.allowance.after_call(name, super().call(context, function, *given, **named))

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A field named `items` or `values` wins over the dictionary's method.
        if isinstance(obj, dict) and attribute in obj:
            return self.getitem(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        value = super().getitem(obj, argument)
        return self.undefined(name=str(argument)) if value is None else value

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        self.allowance.before_operator(operator, left, right)
        return super().call_binop(context, operator, left, right)


def _printed(value: Any) -> str:
    if value is None:
        raise InvalidRecord("The template printed a null.", ErrorCode.MISSING_FIELD)
    return value if isinstance(value, str) else jsontext.as_text(value)


def _to_json(value: Any, indent: int = 0) -> str:
    return msgspec.json.format(jsontext.dumps(value), indent=indent)


@jinja2.pass_environment
def _joined(
    sandbox: Sandbox, items: Iterable[Any], d: str = "", attribute: str | None = None
) -> str:
    """Jinja's own would print a null as `None`."""
    if attribute is not None:
        items = map(filters.make_attrgetter(sandbox, attribute), items)
    allowance = sandbox.allowance
    return d.join(_printed(allowance.counted(item)) for item in allowance.looping(items, len(d)))


def is_none(value: Any) -> bool:
    return value is None or isinstance(value, _Missing)


class Template:
    def __init__(self, source: str, key: str = "request.prompt") -> None:
        """Errors name the `key` that it was given under."""
        self.key = key
        self._sandbox = sandbox = Sandbox()
        try:
            tree = sandbox.parse(source)
            counting = Counting().visit(sandbox.parse(source))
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
        self.sees_any_field = _uses_whole_record(tree)
        self.render: Callable[[JsonObject], str] = self._render
        # Most templates only print fields, and that needs no interpreter.
        self._pieces = _plain_pieces(tree)
        if self._pieces and WHOLE_RECORD not in self.fields:
            self.render = self._join

    def _join(self, fields: JsonObject) -> str:
        texts = []
        for is_field, text in self._pieces:
            if is_field:
                if (value := fields.get(text)) is None:
                    raise MissingField(text)
                text = _printed(value)
            texts.append(text)
        if sum(map(len, texts)) > MAX_PROMPT_CHARS:
            raise too_long()
        return "".join(texts)

    def _render(self, fields: JsonObject) -> str:
        present = {name: value for name, value in fields.items() if value is not None}
        texts, size = [], 0
        self._sandbox.allowance.renew()
        try:
            for text in self._template.generate({WHOLE_RECORD: fields} | present):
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
