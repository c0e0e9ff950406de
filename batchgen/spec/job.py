"""Defines the job file's keys. Their descriptions become the schema and the reference page."""

import re
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from batchgen import secrets
from batchgen.errors import suggest
from batchgen.requests.answer_schema import inner_schema
from batchgen.requests.chat import ROLES
from batchgen.requests.kinds import KINDS, TASKS
from batchgen.spec.engine_types import DEFAULT_ENGINE_TYPE, ENGINE_TYPES, EngineType, engine_type
from batchgen.spec.resolving import RESOLVED, Resolver

# Each value of `input.format`, and the source that reads it.
SOURCES = {
    "auto": "batchgen.sources.auto:Auto",
    "jsonl": "batchgen.sources.json_files:JsonLines",
    "json": "batchgen.sources.json_files:Json",
    "csv": "batchgen.sources.csv_files:Csv",
    "tsv": "batchgen.sources.csv_files:Tsv",
    "xlsx": "batchgen.sources.xlsx_files:Xlsx",
    "parquet": "batchgen.sources.parquet_files:Parquet",
    "delta": "batchgen.sources.auto:Auto",
    "iceberg": "batchgen.sources.auto:Auto",
    "document": "batchgen.sources.documents:Documents",
    "arrow": "batchgen.sources.arrow_files:Arrow",
    "txt": "batchgen.sources.text_files:PlainText",
}

if TYPE_CHECKING:  # mypy cannot follow a Literal that is made from a table
    Format = str
    KindName = str
else:
    Format = Literal[tuple(SOURCES)]
    KindName = Literal[TASKS]
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(gt=0)]
Quantity = Annotated[float, Field(ge=0, allow_inf_nan=False)]

# This stands for the input of a job that is given its records in Python.
NO_INPUT = "/(data)"
_IMPORT_PATH = re.compile(r"[\w.]+:\w+")


def _variable_name(value: str) -> str:
    if not value.isidentifier():
        raise ValueError("takes the name of a variable, such as MY_KEY, and not its value")
    return value


VariableName = Annotated[str, AfterValidator(_variable_name)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )
    # The key that a plain string in place of this section stands for.
    short_key: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        if cls.short_key and isinstance(value, str | list):
            return {cls.short_key: value}
        return {} if value is None else value


class CsvSpec(Section):
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The character between cells. Default: told from the file."""
    encoding: str | None = None
    """A Python codec name, such as `cp1252`, for every text format. Default: UTF-8."""
    header_row: Annotated[int, Field(ge=0)] | None = None
    """The line that holds the field names, from 1. With 0 they are `column_1`, `column_2`..."""
    quote: Annotated[str, Field(pattern=r"^([^\r\n]|none)$")] = '"'
    """The character around a cell, or `none` for a file that quotes nothing."""
    escape: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The character before a quote inside a cell, such as Spark's backslash."""

    @field_validator("quote", mode="before")
    @classmethod
    def _spell_none(cls, value: Any) -> Any:
        return "none" if str(value).lower() in ("none", "false", "") else value

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if self.delimiter and self.delimiter in (self.quote, self.escape):
            raise ValueError("has a delimiter that is also its quote or escape")
        return self

    @field_validator("delimiter", mode="before")
    @classmethod
    def _spell_tab(cls, value: Any) -> Any:
        return "\t" if value in ("tab", "\\t") else value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise ValueError("is not a known encoding; try utf-8, cp1252 or shift_jis") from None
        return value


class ChunkSpec(Section):
    field: Text = "text"
    """The field whose text is cut into pieces."""
    tokens: Count
    """The most tokens in a piece, by the model's tokenizer."""
    overlap: Annotated[int, Field(ge=0)] = 0
    """About so many tokens of each piece are repeated in the next."""

    @model_validator(mode="after")
    def _moves_on(self) -> Self:
        if self.overlap >= self.tokens:
            raise ValueError("has an overlap that is not below its tokens")
        return self


class SampleSpec(Section):
    count: Count | None = None
    """Run so many records, drawn from all the input."""
    fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """Or run each record with this chance."""
    seed: int = 0
    """Another seed draws other records."""

    @model_validator(mode="after")
    def _has_one_size(self) -> Self:
        if (self.count is None) == (self.fraction is None):
            raise ValueError("needs either count or fraction")
        return self


class InputSpec(Section):
    short_key = "path"

    path: Annotated[list[Text], Field(min_length=1)]
    """A file, folder or glob, or a list of them: local, `s3://`, `gs://` or `hf://datasets/`."""
    format: Format = "auto"
    """`auto` goes by each file's name, then by its content."""
    id_column: str | None = None
    """The field that holds the id. Default: `custom_id`, else `id`, else `<source>:<row>`."""
    keep: list[str] | None = None
    """Fields copied to the result's `input`. Default: all."""
    where: Text | None = None
    """Run only the records for which this sandboxed Jinja2 expression is true."""
    each: Text | None = None
    """Make a record of each item of this list field, with `item` and `item_index`."""
    chunk: ChunkSpec | None = None
    """Make a record of each piece of a text, with `chunk`, `chunk_index` and `chunk_start`."""
    sample: SampleSpec | None = None
    """Run a random sample, drawn after `where`, `each` and `chunk`."""
    sheet: Text | None = None
    """The sheet of a workbook. Default: the only one that has the fields which the job uses."""
    csv: CsvSpec = CsvSpec()
    allow_cut: bool = False
    """In a chain: also take answers that were cut short."""
    allow_scanned_pages: bool = False
    """Run a PDF that has some scanned pages. The model does not get what those pages show."""
    allow_removed: bool = False
    """Files may be moved away once they have been read."""
    media_paths: list[Text] = []
    """Folders, buckets and URL prefixes that records may take images and audio from."""
    storage_options: dict[str, Any] = Field(default={}, repr=False)
    """Passed to fsspec."""

    @field_validator("path", "keep", "media_paths", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def takes_cut(self) -> bool:
        """A filter that asks how an earlier job's answers ended is also shown the cut ones."""
        return self.allow_cut or bool(re.search(r"\bfinish_reason\b", self.where or ""))

    def read_as(
        self, format_: str, csv: dict[str, Any], allow_scanned_pages: bool | None = None
    ) -> Self:
        reading: dict[str, Any] = {"format": format_, "csv": CsvSpec(**csv)}
        if allow_scanned_pages is not None:
            reading["allow_scanned_pages"] = allow_scanned_pages
        return self.model_copy(update=reading)

    @property
    def splits_records(self) -> bool:
        """Tells whether one record may become several, which share its id."""
        return bool(self.each or self.chunk)


class ModelSpec(Section):
    short_key = "name"

    name: Text
    """A hub id, a folder, an `s3://` or `gs://` folder, or the name that a server knows."""
    revision: str | None = None
    """A hub branch, tag or commit. The job keeps the commit that it first resolves to."""
    adapters: dict[str, Text] = {}
    """LoRA adapters, name to path. A record picks one with its `model` field."""


class ProgramSource(BaseModel):
    """Holds a program's code as it was when the job was loaded. No job file has this."""

    name: str
    digest: str
    root: str | None  # the folder that its modules are in, unless it is installed
    modules: dict[str, tuple[str, str]]  # each with its path and its text


class RequestSpec(Section):
    task: KindName = "chat"
    """What to ask for. An OpenAI batch line's `url` wins."""
    system: str | None = None
    """A system message for chats that have none. Plain text; `{% raw %}` marks braces."""
    prompt: Text | None = None
    """A sandboxed Jinja2 template over the record's fields."""
    messages: Annotated[list[dict[str, Any] | str], Field(min_length=1)] | None = None
    """In place of `system` and `prompt`: turns with templates, or expressions for stored turns."""
    program: str | None = None
    """In place of all those: an async Python function for each record, as `module:function`."""
    program_timeout_s: Amount = 600
    """For a record's own Python time. Waiting for the model does not count."""
    program_max_requests: Count = 1000
    """The most requests that the program may make for one record."""
    program_source: SkipJsonSchema[ProgramSource | None] = Field(default=None, repr=False)
    query: Text | None = None
    """`score`: a template for the first of the pair. Default: the field `query`."""
    continuation: Text | None = None
    """`likelihood`: a template for the text after `prompt`. Default: the field `continuation`."""
    params: dict[str, Any] = {}
    """Any OpenAI request field, and vLLM's extra ones. A record's own win."""
    json_schema: dict[str, Any] | None = None
    """A schema that answers must meet: inline, or the path of a JSON or YAML file."""
    regex: Text | None = None
    """A regular expression that answers must match."""
    choices: Annotated[list[Text], Field(min_length=1)] | None = None
    """The only answers allowed."""
    probabilities: bool = False
    """With `choices`: work out how likely each one is, and answer with the likeliest."""
    audio_field: str | None = None
    """`transcription`: the field that holds a recording or its path. Default: `audio`."""
    image_field: str | None = None
    """The field that holds an image or its path, or a list of them."""
    on_overflow: Literal["invalid", "truncate"] = "invalid"
    """What to do with a prompt that is too long for the model."""

    @field_validator("messages", mode="before")
    @classmethod
    def _are_turns(cls, turns: Any) -> Any:
        turns = [turns] if isinstance(turns, str) else turns
        for number, turn in enumerate(turns if isinstance(turns, list) else (), 1):
            if not (isinstance(turn, str) or _is_turn(turn)):
                raise ValueError(
                    f"has an item, number {number}, that is neither an expression nor a turn such "
                    'as {role: user, content: "{{ question }}"}. Put a template in quotes'
                )
        return turns

    @field_validator("program")
    @classmethod
    def _names_a_function(cls, value: str | None) -> str | None:
        if value is not None and (not _IMPORT_PATH.fullmatch(value) or ".py:" in value):
            raise ValueError("must be module:function, as solve:attempt is for solve.py")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, replaced in _IN_PLACE_OF.items():
            if getattr(self, key) and (others := [one for one in replaced if getattr(self, one)]):
                raise ValueError(f"has `{key}`, which takes the place of `{others[0]}`. Remove one")
        if sum(form is not None for form in (self.json_schema, self.regex, self.choices)) > 1:
            raise ValueError("takes only one of json_schema, regex and choices")
        if self.image_field and not KINDS[self.task].takes_images:
            raise ValueError("needs `task: chat` to use image_field")
        for key, task in _TASK_KEYS.items():
            if getattr(self, key) and self.task != task:
                raise ValueError(f"needs `task: {task}` to use {key}")
        writes = self.task in ("chat", "completion")
        if self.probabilities and self.task != "classify" and not (self.choices and writes):
            raise ValueError("needs `choices`, and a chat or a completion, to give probabilities")
        if self.probabilities and self.image_field:
            raise ValueError("gives probabilities only for text, and not with image_field")
        return self

    @property
    def makes_requests(self) -> bool:
        """Tells whether the job says what to ask. If not, each record holds its own request."""
        return bool(self.prompt or self.messages or self.program)

    @property
    def kind(self) -> str:
        """Returns the kind of the requests that the job makes, unless a record asks otherwise."""
        return (
            f"{self.task}_labels" if self.probabilities and self.task != "classify" else self.task
        )

    @cached_property
    def credentials(self) -> dict[str, Any]:
        """Returns the parameters that are added to a request as it is sent, and never stored."""
        return _split_credentials(self.params)[1]

    @property
    def plain_params(self) -> dict[str, Any]:
        return _split_credentials(self.params)[0]

    def fields(self) -> dict[str, Any]:
        """Returns the request fields that this section sets for every record."""
        fields = self.plain_params
        if self.json_schema is not None:
            schema = {"name": "answer", "schema": inner_schema(self.json_schema)}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        if self.regex:
            fields["structured_outputs"] = {"regex": self.regex}
        if self.choices:
            fields["structured_outputs"] = {"choice": self.choices}
        return fields


def _split_credentials(params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    hidden = {name: value for name, value in params.items() if secrets.is_credential(name)}
    plain = {name: value for name, value in params.items() if name not in hidden}
    if isinstance(plain.get("extra_body"), dict):  # which is unwrapped
        plain["extra_body"], inner = _split_credentials(plain["extra_body"])
        hidden |= inner
    return plain, hidden


def _is_turn(turn: Any) -> bool:
    if not (isinstance(turn, dict) and turn.get("role") in ROLES):
        return False
    content = turn.get("content")
    return isinstance(content, str) or (content is None and "tool_calls" in turn)


_TASK_KEYS = {
    "query": "score",
    "continuation": "likelihood",
    "audio_field": "transcription",
    "messages": "chat",
    "program": "chat",
}
_IN_PLACE_OF = {
    "messages": ("system", "prompt"),
    "program": ("system", "prompt", "messages", "image_field", "probabilities"),
}


class ReplicaRange(Section):
    min: Count = 1
    """Warn when the cluster cannot hold this many."""
    max: Count
    """Grow to this many as nodes join."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("has a min above its max")
        return self


class TokenPrices(Section):
    prompt: Quantity = 0
    """For a million prompt tokens, cached or not."""
    completion: Quantity = 0
    """For a million tokens of answers, reasoning included."""


class EngineSpec(Section):
    type: str = DEFAULT_ENGINE_TYPE
    """`vllm`, `openai`, `sagemaker`, or your own as `package.module:Class`."""
    replicas: ReplicaRange | None = None
    """A number, or `{min, max}`. Default: as many as the GPUs hold, 1 with none."""
    replicas_per_gpu: Annotated[int, Field(ge=1, le=64)] | Literal["auto"] = "auto"
    """`vllm`: replicas that share one GPU. `auto` shares it for a small model and a long job."""
    tensor_parallel_size: Count = 1
    """GPUs that share each layer, inside one node."""
    pipeline_parallel_size: Count = 1
    """Stages of layers, which may sit on different nodes."""
    accelerator_type: str | None = None
    """Ray's name for the GPU to run on, such as `H100`."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """Where vLLM runs. `auto` takes the CPU only where there is no GPU."""
    wait_for_nodes: bool = False
    """Wait for room for a replica even if Ray reports no autoscaler."""
    args: dict[str, Any] = Field(default={}, repr=False)
    """vLLM's arguments by vLLM's names, or your own engine's."""
    base_url: str | None = None
    """`openai`: the server's address, such as `http://127.0.0.1:8000/v1`."""
    command: Annotated[list[str], Field(min_length=1)] | None = Field(default=None, repr=False)
    """`openai`: starts a server for each replica. `{port}` stands for its port."""
    start_timeout_s: Amount = 3600
    """How long an engine may take to start, with its download. Then its replica gives up."""
    keep_warm_s: Quantity = 0
    """Keep the engines this long after the job, for the next one. Not with `--address`."""
    resources: dict[str, Amount] = {}
    """Ray resources for each replica, such as `{GPU: 2}` or `{neuron_cores: 2}`."""
    api_key_env: VariableName | None = None
    """`openai`: the name of the variable that holds the key."""
    headers_env: dict[str, VariableName] = {}
    """`openai`: headers to send, each with the name of the variable that holds its value."""
    endpoint_name: str | None = None
    """`sagemaker`: the endpoint."""
    region: str | None = None
    """`sagemaker`: its region. Default: boto's."""
    max_concurrency: Count | None = None
    """Most requests in flight for each replica. Default: vLLM's own capacity, or 64."""
    request_timeout_s: Amount | None = None
    """How long a server may take over one request. Default: an hour."""
    requests_per_minute: Amount | None = None
    """For the whole job."""
    tokens_per_minute: Amount | None = None
    """For the whole job."""
    price_per_gpu_hour: Annotated[float, Field(ge=0)] | None = None
    """Adds a cost to the summary."""
    price_per_million_tokens: TokenPrices | None = None
    """Adds a cost to the summary and to `plan`, as `{prompt: 0.1, completion: 0.4}`."""

    @field_validator("replicas", mode="before")
    @classmethod
    def _exact_count(cls, value: Any) -> Any:
        if value is None or isinstance(value, dict | ReplicaRange):
            return value
        if not str(value).isdigit() or int(value) < 1:
            raise ValueError("must be a whole number from 1, or {min: 1, max: 8}")
        return {"min": value, "max": value}

    @field_validator("replicas_per_gpu", mode="wrap")
    @classmethod
    def _count_or_auto(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value.strip().lower() if isinstance(value, str) else value)
        except ValidationError:
            raise ValueError("must be auto, or a whole number from 1 to 64") from None

    @field_validator("type")
    @classmethod
    def _known_type(cls, value: str) -> str:
        if value not in ENGINE_TYPES and not _IMPORT_PATH.fullmatch(value):
            raise ValueError(
                f"must be {', '.join(ENGINE_TYPES)} or package.module:Class."
                + suggest(value, ENGINE_TYPES)
            )
        return value

    @field_validator("base_url")
    @classmethod
    def _is_url(cls, value: str | None) -> str | None:
        if value is not None and not re.match(r"https?://[^/]", value):
            raise ValueError("must be an address such as http://127.0.0.1:8000/v1")
        return value

    @field_validator("headers_env")
    @classmethod
    def _are_header_names(cls, headers: dict[str, str]) -> dict[str, str]:
        if not all(re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) for name in headers):
            raise ValueError("takes header names, as in {api-key: MY_KEY}")
        return headers

    @field_validator("args")
    @classmethod
    def _python_names(cls, args: dict[str, Any]) -> dict[str, Any]:
        return {name.lstrip("-").replace("-", "_"): value for name, value in args.items()}

    @model_validator(mode="after")
    def _suits_type(self) -> Self:
        if not self.is_custom:
            self._check_own_keys()
        for name in ("data_parallel_size", "prefill_context_parallel_size"):
            self._vllm_size(name)
        if self.sharers > 1:
            self._check_sharing()
        for name, home in _MOVED_ARGS.items():
            if self.traits.speaks_vllm and name in self.args:
                raise ValueError(f"has args.{name}; set {home} instead")
        return self

    def _check_own_keys(self) -> None:
        needed = self.traits.needs_one_of
        given = [key for key in needed if getattr(self, key)]
        if needed and len(given) != 1:
            choice = f"either {' or '.join(needed)}" if len(needed) > 1 else needed[0]
            raise ValueError(f"of type {self.type} needs {choice}")
        for name, other in ENGINE_TYPES.items():
            for key in other.own_keys:
                if getattr(self, key) and key not in self.traits.own_keys:
                    raise ValueError(f"has `{key}`, which needs `type: {name}`")

    def _check_sharing(self) -> None:
        if not self.traits.manages_gpus:
            raise ValueError(
                "has `replicas_per_gpu`, which needs `type: vllm`; "
                "other engines share a GPU through `resources`, such as {GPU: 0.25}"
            )
        if self.parallel_size > 1 or "GPU" in self.resources:
            raise ValueError(
                "has `replicas_per_gpu`, which gives a replica part of one GPU; remove it, or "
                "remove tensor_parallel_size, pipeline_parallel_size and resources.GPU"
            )

    @property
    def sharers(self) -> int:
        """Returns `replicas_per_gpu`. Until the checks before a run have chosen, `auto` is 1."""
        return 1 if self.replicas_per_gpu == "auto" else self.replicas_per_gpu

    @property
    def traits(self) -> EngineType:
        return engine_type(self.type)

    @property
    def only_calls_server(self) -> bool:
        """Tells whether the model runs somewhere else, so that a replica needs no device."""
        return self.traits.calls_server and not self.command

    @property
    def is_custom(self) -> bool:
        return self.type not in ENGINE_TYPES

    @property
    def is_one_client(self) -> bool:
        """Tells whether it is a single replica that only calls a server, and reserves nothing."""
        is_single = self.replicas is None or self.replicas.max == 1
        return (
            self.only_calls_server and is_single and not (self.resources or self.accelerator_type)
        )

    @property
    def has_price(self) -> bool:
        return self.price_per_gpu_hour is not None or self.price_per_million_tokens is not None

    @property
    def parallel_size(self) -> int:
        """Returns how many GPUs one engine uses."""
        own = self.tensor_parallel_size * self.pipeline_parallel_size
        return own * self.data_parallel_size * self._vllm_size("prefill_context_parallel_size")

    @property
    def data_parallel_size(self) -> int:
        return self._vllm_size("data_parallel_size")

    def _vllm_size(self, name: str) -> int:
        size = self.args.get(name) if self.traits.speaks_vllm else None
        if size is not None and (not str(size).isdigit() or int(size) < 1):
            raise ValueError(f"has args.{name}, which must be a whole number from 1")
        return int(size or 1)


_MOVED_ARGS = {
    "model": "model.name",
    "revision": "model.revision",
    "lora_modules": "model.adapters",
    "tensor_parallel_size": "engine.tensor_parallel_size",
    "pipeline_parallel_size": "engine.pipeline_parallel_size",
    "allowed_local_media_path": "input.media_paths",
}


class RetrySpec(Section):
    max_attempts: Count = 3
    """For each record, the first try included."""
    stall_timeout_s: Amount = 300
    """An engine that processes no token this long is restarted. Also bounds a server's outage."""


class OptimizeSpec(Section):
    order: bool | Literal["job", "window"] = True
    """Send shared prefixes together: across the `job`, or in each `window`. `true` chooses."""
    deduplicate: bool = True
    """Run identical deterministic requests once."""
    direct: bool = True
    """`vllm`: feed the engine token ids. With `false`, everything takes vLLM's serving code."""

    @field_validator("order", mode="wrap")
    @classmethod
    def _known_order(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value.strip().lower() if isinstance(value, str) else value)
        except ValidationError:
            hint = suggest(str(value).lower(), ("job", "window"))
            raise ValueError(f"must be true, false, job or window.{hint}") from None


class LimitsSpec(Section):
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    """Prompt and completion tokens. Each limit counts all of the job's runs, rounds and tries."""
    max_cost: Quantity | None = None
    """By `engine.price_per_gpu_hour` and `engine.price_per_million_tokens`."""
    max_gpu_hours: Quantity | None = None
    """Hours that replicas hold GPUs, loading included."""
    max_failed_records: Annotated[int, Field(ge=0)] | None = None
    """Records that were sent and did not end `ok`. With 0, the first one stops the job."""

    @property
    def is_set(self) -> bool:
        return any(value is not None for _, value in self)


class NotifySpec(Section):
    url_env: VariableName
    """The name of the variable that holds a webhook's address. It gets a POST when a run ends."""


class OutputSpec(Section):
    short_key = "path"

    path: Text
    """A new or empty folder: local, `s3://` or `gs://`."""
    max_failed_fraction: Annotated[float, Field(ge=0, le=1)] = 0.01
    """Above this share of records not `ok`, the exit code is 3."""
    single_writer: bool = False
    """Accept a store that ignores conditional writes. Only one run at a time may then use it."""
    storage_options: dict[str, Any] = Field(default={}, repr=False)
    """Passed to fsspec."""


def _plain(value: Any) -> Any:
    """Returns a copy, with sections as dictionaries."""
    if isinstance(value, Section):
        return value.model_dump(exclude_unset=True)
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, dict) else value


class Tenant(NamedTuple):
    """Says whose a job is, among those that a service runs on one pool."""

    team: str
    deadline: float
    cache_salt: str | None  # keeps the team's prefixes apart in the engine's cache


class Job(Section):
    """Describes a batchgen job."""

    name: Text = "job"
    """Shown in the summary and in Ray. Default: the job file's stem."""
    input: InputSpec
    model: ModelSpec
    request: RequestSpec = RequestSpec()
    engine: EngineSpec = EngineSpec()
    retry: RetrySpec = RetrySpec()
    optimize: OptimizeSpec = OptimizeSpec()
    limits: LimitsSpec = LimitsSpec()
    notify: NotifySpec | None = None
    output: OutputSpec
    _tenant: Tenant | None = None

    @model_validator(mode="before")
    @classmethod
    def _resolve(cls, value: Any, info: ValidationInfo) -> Any:
        """A job that is made in Python means what the same file would, in the current folder."""
        if info.context == RESOLVED or not isinstance(value, dict):
            return value
        values = _plain(value)
        if isinstance(source := values.setdefault("input", {}), dict):
            source.setdefault("path", NO_INPUT)
        return Resolver(values).resolve()

    @field_validator("limits")
    @classmethod
    def _cost_has_a_price(cls, limits: LimitsSpec, info: ValidationInfo) -> LimitsSpec:
        engine = info.data.get("engine")
        if limits.max_cost is not None and engine and not engine.has_price:
            raise ValueError(
                "has max_cost, which needs engine.price_per_gpu_hour or "
                "engine.price_per_million_tokens"
            )
        return limits

    @field_validator("engine")
    @classmethod
    def _has_the_route(cls, engine: EngineSpec, info: ValidationInfo) -> EngineSpec:
        kind = request.kind if (request := info.data.get("request")) else ""
        is_unusual = kind.endswith(("labels", "likelihood", "transcription"))
        if is_unusual and not engine.traits.has_every_route:
            raise ValueError(
                f"of type {engine.type} has no route for likelihoods, probabilities or "
                "transcriptions"
            )
        return engine

    @property
    def secret_variables(self) -> list[str]:
        """Returns the names of the variables in which the job file says that its secrets are."""
        names = self.engine.api_key_env, self.notify.url_env if self.notify else None
        return [*filter(None, names), *self.engine.headers_env.values()]

    @property
    def tenant(self) -> Tenant | None:
        return self._tenant

    def for_tenant(self, tenant: Tenant) -> Self:
        job = self.model_copy()
        job._tenant = tenant
        return job

    def at_commit(self, commit: str | None) -> Self:
        """Returns the job with its model pinned, if it is on the hub."""
        model = self.model.model_copy(update={"revision": commit})
        return self.model_copy(update={"model": model}) if commit else self

    def remember_secrets(self) -> None:
        """Each process that may print or store a message about this job calls this once."""
        secrets.remember([self.input.storage_options, self.output.storage_options])
        secrets.remember([self.engine.args, self.engine.command])
        secrets.remember(self.request.credentials, secret=True)
        query = parse_qsl(urlsplit(self.engine.base_url or "").query)
        secrets.remember([value for name, value in query if "version" not in name], secret=True)
        secrets.remember_environment(*self.secret_variables)
