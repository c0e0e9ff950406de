"""Refuses a new job whose `request` would send what its author cannot have meant.

A job that has begun is not asked: its settings may not change, and it must still resume.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from batchgen.errors import UsageError
from batchgen.requests.kinds import KINDS
from batchgen.requests.known_parameters import meant_by
from batchgen.sources.names import normal
from batchgen.spec.job import Job
from batchgen.spec.literal import unmarked
from batchgen.spec.loading import VARIABLE
from batchgen.survey.survey import Survey

_MAX_FILES = 16
_MAX_RECORDS = 1000
_MAX_BYTES = 1 << 20
_TEMPLATES = ("prompt", "query", "continuation")
_JINJA = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}", re.DOTALL)
# A field as `str.format`, an f-string or a shell takes one.
_BRACED = re.compile(
    r"""\$?\{\s*+(?P<name>[^{}\[\].:!'"\n]{1,100}+)
        (?P<path>(?:\.\w++|\[[^][{}\n]{1,100}+\])*+)
        (?:![rsa])?(?::[<>^+]?[\d,.]*+[a-z%]?)?\s*+\}""",
    re.VERBOSE,
)
_NAME_IN_JINJA = re.compile(r"""record\[['"]([^]]*)['"]\]|(?<![\w.|'"])([^\W\d]\w*)""")


class Braces(NamedTuple):
    key: str
    written: str
    name: str  # which may be a field's
    path: str = ""  # into it


def check_settings(job: Job) -> None:
    request = job.request
    vllm_kind = KINDS[request.task] if job.engine.traits.speaks_vllm else None
    for name in request.params:
        if meant := meant_by(name, vllm_kind):
            raise UsageError(
                f"request.params.{name} is not a parameter{' of vLLM' * bool(vllm_kind)}, and "
                f"would be ignored. Did you mean `{meant}`?\n"
                "If the engine does know that name, put it under request.params.extra_body."
            )
    texts = {key: getattr(request, key) for key in ("system", *_TEMPLATES, "regex")}
    for key, value in (texts | {f"params.{k}": v for k, v in request.params.items()}).items():
        found = isinstance(value, str) and VARIABLE.fullmatch(value.strip())
        if found and (key not in ("system", *_TEMPLATES) or found[2].isupper()):
            raise UsageError(
                f"request.{key} is only {found[0]}, and variables are not expanded under request."
                f'\nLeave it out of the file, and pass --set request.{key}="${found[2]}".'
            )


def check_braces(survey: Survey) -> None:
    """Refuses braces that would be sent as they stand, around the name of a field."""
    found = list(_braces(survey.job))
    fields = _spellings(survey) if found else {}
    for one in found:
        if (spelling := fields.get(normal(one.name))) is None:
            continue
        path = re.sub(r"\[([^\W\d]\w*)\]", r".\1", one.path)
        fix = f"write {{{{ {spelling}{path} }}}}"
        if one.key == "request.system":
            fix += " in request.prompt: request.system is plain text"
        raise UsageError(
            f"{one.key} has {one.written}, which would be sent as it stands for every record.\n"
            f"To send the field's value, {fix}.\n"
            f"To send the braces, write {{% raw %}}{one.written}{{% endraw %}}."
        )


def _spellings(survey: Survey) -> dict[str, str]:
    """Returns the normal form of each field's name, with the way that a template writes it."""
    found = {name: name for name in survey.renderer.made_fields}
    for file in survey.spread(_MAX_FILES):
        names: set[str] = set()
        kept: set[str] = set()  # by an earlier job, under `input`
        for record in survey.head(file, _MAX_RECORDS, _MAX_BYTES):
            if record.raw.problem:
                continue
            fields = record.fields
            if record.raw.is_result:
                names.update(name for name in fields if fields[name] is not None)
                kept.update(fields["input"])
            else:
                names.update(fields)
        found = {normal(name): f"input.{name}" for name in kept} | found
        found |= {normal(name): _spelling_of(name) for name in names}
    return found


def _spelling_of(name: str) -> str:
    if name.isidentifier():
        return name
    return normal(name) if normal(name).isidentifier() else f"record[{name!r}]"


def _braces(job: Job) -> Iterator[Braces]:
    texts = [(name, getattr(job.request, name)) for name in ("system", *_TEMPLATES)]
    turns = (turn for turn in job.request.messages or () if isinstance(turn, dict))
    for name, written in [*texts, *(("messages", turn.get("content")) for turn in turns)]:
        key, text = f"request.{name}", unmarked(written or "")
        for tag in _JINJA.findall(text) if name == "system" else ():
            yield from (Braces(key, tag, "".join(one)) for one in _NAME_IN_JINJA.findall(tag))
            yield Braces(key, tag, tag[2:-2])
        for found in _BRACED.finditer(_JINJA.sub("\0", text)):
            yield Braces(key, found[0], found["name"], found["path"])
