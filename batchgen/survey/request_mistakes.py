"""Refuses a new job whose settings would not do what their author must have meant.

A job that has begun is not checked: its settings may not change, and it must still resume.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from batchgen.errors import UsageError
from batchgen.requests.kinds import KINDS
from batchgen.requests.known_parameters import meant_by
from batchgen.sources.names import normal
from batchgen.spec.job import EngineSpec, Job
from batchgen.spec.literal import unmarked
from batchgen.spec.loading import VARIABLE
from batchgen.survey.survey import Survey

_MAX_FILES = 16
_MAX_RECORDS = 1000
_MAX_BYTES = 1 << 20
_PROMPT_KEYS = ("system", "prompt", "query", "continuation")  # under `request`
_JINJA = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}", re.DOTALL)
# A field as `str.format`, an f-string or a shell takes one.
_BRACED = re.compile(
    r"""\$?\{\s*+(?P<name>[^{}\[\].:!'"\n]{1,100}+)
        (?P<path>(?:\.\w++|\[[^][{}\n]{1,100}+\])*+)
        (?:![rsa])?(?::[<>^+]?[\d,.]*+[a-z%]?)?\s*+\}""",
    re.VERBOSE,
)
# It has one group for `record["name"]`, and one for a bare name.
_NAME_IN_JINJA = re.compile(r"""record\[['"]([^]]*)['"]\]|(?<![\w.|'"])([^\W\d]\w*)""")


class Braces(NamedTuple):
    """Holds braces that would be sent as they stand, such as `{order.total}`."""

    key: str  # the job key that has them
    written: str
    name: str  # `order`, which may be a field
    path: str = ""  # `.total`


def check_settings(job: Job) -> None:
    _check_parameter_names(job)
    _check_variables(job)
    _check_engine_args(job.engine, "engine")
    if job.cascade:
        _check_engine_args(job.cascade.engine, "cascade.engine")


def _check_engine_args(engine: EngineSpec, section: str) -> None:
    if not engine.unused_args:
        return
    unused = ", ".join(f"{section}.args.{name}" for name in engine.unused_args)
    used = ", ".join(engine.traits.used_args or ())
    where = f"in {section}.command" if engine.command else "where the server is started"
    raise UsageError(
        f"{unused} would do nothing: a server is not given {section}.args.\n"
        f"Remove that, and set it {where}. A request's parameters go in request.params.\n"
        f"With type: {engine.type}, batchgen reads only these, to count tokens: {used}."
    )


def _check_parameter_names(job: Job) -> None:
    vllm_kind = KINDS[job.request.task] if job.engine.traits.speaks_vllm else None
    of_engine = " of vLLM" if vllm_kind else ""
    for name in job.request.params:
        if meant := meant_by(name, vllm_kind):
            raise UsageError(
                f"request.params.{name} is not a parameter{of_engine}, and "
                f"would be ignored. Did you mean `{meant}`?\n"
                "If the engine does know that name, put it under request.params.extra_body."
            )


def _check_variables(job: Job) -> None:
    """Refuses a value that is only an environment variable, such as `${PROMPT}`."""
    values = {key: getattr(job.request, key) for key in (*_PROMPT_KEYS, "regex")}
    for name, value in job.request.params.items():
        values[f"params.{name}"] = value
    for key, value in values.items():
        if not isinstance(value, str):
            continue
        match = VARIABLE.fullmatch(value.strip())
        if not match:
            continue
        variable = match[2]
        if key in _PROMPT_KEYS and not variable.isupper():
            continue  # more likely a field, which `check_braces` looks for
        raise UsageError(
            f"request.{key} is only {match[0]}, and variables are not expanded under request."
            f'\nLeave it out of the file, and pass --set request.{key}="${variable}".'
        )


def check_braces(survey: Survey) -> None:
    """Refuses braces that would be sent as they stand, around the name of a field."""
    all_braces = list(_braces(survey.job))
    if not all_braces:
        return
    spellings = _spellings(survey)
    for braces in all_braces:
        spelling = spellings.get(normal(braces.name))
        if spelling is None:
            continue
        path = re.sub(r"\[([^\W\d]\w*)\]", r".\1", braces.path)  # `[total]` becomes `.total`
        fix = "write {{ " + spelling + path + " }}"
        if braces.key == "request.system":
            fix += " in request.prompt: request.system is plain text"
        raise UsageError(
            f"{braces.key} has {braces.written}, which would be sent as it stands for every record."
            f"\nTo send the field's value, {fix}.\n"
            f"To send the braces, write {{% raw %}}{braces.written}{{% endraw %}}."
        )


def _spellings(survey: Survey) -> dict[str, str]:
    """Maps the normal form of each field's name to the way that a template writes it."""
    spellings = {name: name for name in survey.renderer.made_fields}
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
        # A record's own field wins over a kept one of the same name.
        spellings = {normal(name): f"input.{name}" for name in kept} | spellings
        spellings |= {normal(name): _spelling_of(name) for name in names}
    return spellings


def _spelling_of(name: str) -> str:
    if name.isidentifier():
        return name
    if normal(name).isidentifier():
        return normal(name)
    return f"record[{name!r}]"


def _braces(job: Job) -> Iterator[Braces]:
    texts = [(f"request.{name}", getattr(job.request, name)) for name in _PROMPT_KEYS]
    for turn in job.request.messages or ():
        if isinstance(turn, dict):
            texts.append(("request.messages", turn.get("content")))
    for key, written in texts:
        text = unmarked(written or "")
        if key == "request.system":  # it is no template, so even Jinja's tags would be sent
            for tag in _JINJA.findall(text):
                for subscript, bare_name in _NAME_IN_JINJA.findall(tag):
                    yield Braces(key, tag, subscript or bare_name)
                yield Braces(key, tag, tag[2:-2])  # all that is inside, as in `{{ first name }}`
        outside_jinja = _JINJA.sub("\0", text)
        for match in _BRACED.finditer(outside_jinja):
            yield Braces(key, match[0], match["name"], match["path"])
