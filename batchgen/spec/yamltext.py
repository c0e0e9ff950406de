"""Reads YAML into plain values, noting the line of every key.

It uses PyYAML with rules of its own, since ruamel.yaml reads `007` and some commits as numbers.
"""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import yaml

from batchgen import jsontext
from batchgen.errors import UsageError

KeyPath = tuple[str | int, ...]

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # counted with aliases expanded


class _Loader(yaml.SafeLoader):
    """Follows YAML 1.2: `no`, `007`, `12:30` and dates are text, and `1e-5` is a number."""

    yaml_implicit_resolvers = {}  # noqa: RUF012


_PLAIN_VALUES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9][eE][-+]?[0-9]{1,2})",
    "merge": r"<<",
}
for _tag, _pattern in _PLAIN_VALUES.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def read_file(path: Path) -> tuple[Any, dict[KeyPath, int]]:
    """Returns the file's value, and the line of each key."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is over 1 MiB. Is it an input file, and not a job file?")
    try:
        text = data.decode(json.detect_encoding(data))  # by a byte-order mark, else UTF-8
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text)
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    return read_text(text, str(path))


def read_text(text: str, name: str) -> tuple[Any, dict[KeyPath, int]]:
    try:
        return _Reader(text, name).read()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, name) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = "nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise UsageError(f"{name}: not valid YAML: {cause.splitlines()[0]}.") from None


def read_value(text: str) -> Any:
    """Reads a value from the command line. It is YAML if it is a number, list or the like."""
    try:
        value, _ = read_text(text, "value")
    except UsageError:
        return text
    # Without brackets or quotes, what YAML takes for a mapping or a list, as `a: b`, is text.
    has_brackets_or_quotes = text.lstrip().startswith(("{", "[", '"', "'"))
    if isinstance(value, str | dict | list) and not has_brackets_or_quotes:
        return text
    return value


def section_at(data: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    """Returns the mapping that `keys` lead to, and makes it where there is none."""
    for key in keys:
        if not isinstance(data.get(key), dict):
            data[key] = {}
        data = data[key]
    return data


def _syntax_error(error: yaml.MarkedYAMLError, text: str, name: str) -> UsageError:
    line = 1
    nearby = ""
    if mark := error.problem_mark:
        line = mark.line + 1
        # The cause is often on the line before the one where the parser gives up.
        first = max(0, mark.line - 1)
        nearby = "".join(text.split("\n")[first : mark.line + 1])
    return UsageError(f"{name}:{line}: not valid YAML: {error.problem}.{_hint(nearby)}")


def _hint(text: str) -> str:
    if "\xa0" in text:
        return " There is a no-break space here or just above; type an ordinary one."
    if "```" in text:
        return " Remove the ``` lines."
    if "\t" in text:
        return " Indent with spaces, not tabs."
    return " Check the indentation, and put quotes around text that holds `: ` or starts with `{`."


class _Reader:
    def __init__(self, text: str, name: str) -> None:
        self._loader = _Loader(text)
        self._name = name
        self._lines: dict[KeyPath, int] = {}
        self._values = 0

    def read(self) -> tuple[Any, dict[KeyPath, int]]:
        root = self._loader.get_single_node()
        value = None if root is None else self._value(root, ())
        return value, self._lines

    def _value(self, node: yaml.Node, path: KeyPath) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(path) > jsontext.MAX_DEPTH:
            raise self._error(node, "holds too many or too deeply nested values; check its aliases")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*path, n)) for n, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        value = self._loader.construct_object(node)
        if isinstance(value, str):  # JSON writes an emoji as two escapes, which YAML leaves apart
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}  # from `<<`; of several, the first wins
        written: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "put quotes around text that starts with `{{`")
            if key.tag.endswith(":merge"):
                bases = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for base in bases:
                    if not isinstance(base, yaml.MappingNode):
                        raise self._error(key, "`<<` needs a mapping")
                    merged = self._value(base, path) | merged
            elif key.value in written:
                raise self._error(key, f"`{key.value}` is set twice; remove one")
            else:
                self._lines[*path, key.value] = key.start_mark.line + 1
                written[key.value] = self._value(value, (*path, key.value))
        return merged | written

    def _error(self, node: yaml.Node, problem: str) -> UsageError:
        return UsageError(f"{self._name}:{node.start_mark.line + 1}: {problem}.")
