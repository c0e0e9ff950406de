"""Defines the job file's keys.

Each key's docstring goes into `schemas/job.json`, and is a row of a table in `docs/job-file.md`, so
it must be one line. Run `make schemas` after changing one.
"""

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
Share = Annotated[float, Field(gt=0, lt=1)]
Recall = Annotated[float, Field(ge=0, lt=1)]  # 0 asks for no test

DEFAULT_RECALL = 0.8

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
    """The character between cells, or `tab`. Default: detected from the file."""
    encoding: str | None = None
    """The encoding, such as `cp1252`. Applies to every text format. Default: UTF-8."""
    header_row: Annotated[int, Field(ge=0)] | None = None
    """The header's line, from 1. With 0 there is none: fields are `column_1`, `column_2`..."""
    quote: Annotated[str, Field(pattern=r"^([^\r\n]|none)$")] = '"'
    """The character that quotes a cell, or `none` if the file quotes nothing."""
    escape: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The character that escapes a quote inside a cell, such as Spark's backslash."""

    @field_validator("quote", mode="before")
    @classmethod
    def _spell_none(cls, value: Any) -> Any:
        return "none" if str(value).lower() in ("none", "false", "") else value

    @model_validator(mode="after")
    def _delimiter_is_distinct(self) -> Self:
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
    """The field whose text is cut into chunks."""
    tokens: Count
    """The most tokens in a chunk, counted with the model's tokenizer."""
    overlap: Annotated[int, Field(ge=0)] = 0
    """Roughly how many tokens at the end of each chunk are repeated in the next one."""

    @model_validator(mode="after")
    def _overlap_is_below_tokens(self) -> Self:
        if self.overlap >= self.tokens:
            raise ValueError("has an overlap that is not below its tokens")
        return self


class SampleSpec(Section):
    count: Count | None = None
    """Run this many records, drawn from all the input. Set either this or `fraction`."""
    fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """Run about this share of the records, such as `0.01` for 1%."""
    seed: int = 0
    """Change this to draw a different sample."""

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
    """The files' format, such as `csv`. `auto` goes by each file's name, then by its content."""
    id_column: str | None = None
    """The field with each record's id. Default: `custom_id`, else `id`, else `<source>:<row>`."""
    keep: list[str] | None = None
    """The fields to copy to each result's `input` column. Default: all."""
    where: Text | None = None
    """Run only the records for which this Jinja2 expression is true, such as `stars < 3`."""
    each: Text | None = None
    """A list field. Each of its items becomes a record, with `item` and `item_index` added."""
    chunk: ChunkSpec | None = None
    """Cut a text into chunks. Each is a record, with `chunk`, `chunk_index` and `chunk_start`."""
    sample: SampleSpec | None = None
    """Run only a random sample. It is drawn after `where`, `each` and `chunk` are applied."""
    sheet: Text | None = None
    """The name of a workbook's sheet. Default: the only sheet with the fields the job uses."""
    csv: CsvSpec = CsvSpec()
    allow_cut: bool = False
    """When the input is another job's output, also read its truncated answers."""
    allow_scanned_pages: bool = False
    """Accept a PDF with some scanned pages. The model does not see what is on those pages."""
    allow_removed: bool = False
    """Allow input files to be moved or deleted once they have been read. Their results stay."""
    media_paths: list[Text] = []
    """The folders, buckets and URL prefixes from which records may take images and audio."""
    storage_options: dict[str, Any] = Field(default={}, repr=False)
    """Options for fsspec when it reads the input, such as credentials or an endpoint."""

    @field_validator("path", "keep", "media_paths", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def takes_cut(self) -> bool:
        """Tells whether truncated answers are read. A `where` on `finish_reason` asks for them."""
        return self.allow_cut or bool(re.search(r"\bfinish_reason\b", self.where or ""))

    def read_as(
        self, format_: str, csv: dict[str, Any], allow_scanned_pages: bool | None = None
    ) -> Self:
        """Returns a copy with other reading settings, such as those that a snapshot has stored."""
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
    """A Hugging Face id, a folder (local, `s3://` or `gs://`), or a server's model name."""
    revision: str | None = None
    """A Hugging Face branch, tag or commit. Later runs use the same commit as the first run."""
    adapters: dict[str, Text] = {}
    """LoRA adapters, as `{name: path}`. A record picks one by naming it in its `model` field."""


class ProgramSource(BaseModel):
    """Holds a program's code as it was when the job was loaded. No job file has this."""

    name: str
    digest: str
    root: str | None  # the folder that its modules are in, unless it is installed
    modules: dict[str, tuple[str, str]]  # by a module's name, its path and its text


class RequestSpec(Section):
    task: KindName = "chat"
    """The kind of request, such as `embedding`. An OpenAI batch line's `url` overrides it."""
    system: str | None = None
    """A system message for chats that have none. Not a template: put `{{` inside `{% raw %}`."""
    prompt: Text | None = None
    """A sandboxed Jinja2 template over the record's fields, such as `Summarise: {{ body }}`."""
    messages: Annotated[list[dict[str, Any] | str], Field(min_length=1)] | None = None
    """Replaces `system` and `prompt`: each item is a turn, or an expression that gives turns."""
    program: str | None = None
    """An async function to run for each record in place of a prompt, as `module:function`."""
    program_timeout_s: Amount = 600
    """Seconds that the program may run for one record. Waiting for the model does not count."""
    program_max_requests: Count = 1000
    """The most requests that the program may make for one record."""
    program_source: SkipJsonSchema[ProgramSource | None] = Field(default=None, repr=False)
    query: Text | None = None
    """For `score`: a template for the pair's first text. Default: the field `query`."""
    continuation: Text | None = None
    """For `likelihood`: a template for the text after `prompt`. Default: field `continuation`."""
    params: dict[str, Any] = {}
    """OpenAI or vLLM request fields, such as `max_tokens`. A record's own values override them."""
    json_schema: dict[str, Any] | None = None
    """A JSON Schema that answers must meet: inline, or the path of a JSON or YAML file."""
    regex: Text | None = None
    """A regular expression that answers must match."""
    choices: Annotated[list[Text], Field(min_length=1)] | None = None
    """A list of the only answers allowed, such as `[yes, no]`."""
    probabilities: bool = False
    """With `choices`: work out how likely each one is, and answer with the likeliest."""
    audio_field: str | None = None
    """For `transcription`: the field that holds a recording or its path. Default: `audio`."""
    image_field: str | None = None
    """The field that holds an image or its path, or a list of them."""
    on_overflow: Literal["invalid", "truncate"] = "invalid"
    """If a prompt is too long for the model: mark its record `invalid`, or `truncate` it."""

    @field_validator("messages", mode="before")
    @classmethod
    def _are_turns(cls, turns: Any) -> Any:
        if isinstance(turns, str):
            return [turns]
        if not isinstance(turns, list):  # Pydantic reports that
            return turns
        for number, turn in enumerate(turns, 1):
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
        self._check_exclusive_keys()
        self._check_keys_suit_task()
        self._check_probabilities()
        return self

    def _check_exclusive_keys(self) -> None:
        for key, replaced_keys in _IN_PLACE_OF.items():
            for other in replaced_keys:
                if getattr(self, key) and getattr(self, other):
                    raise ValueError(f"has `{key}`, which takes the place of `{other}`. Remove one")
        forms = [form for form in (self.json_schema, self.regex, self.choices) if form is not None]
        if len(forms) > 1:
            raise ValueError("takes only one of json_schema, regex and choices")

    def _check_keys_suit_task(self) -> None:
        if self.image_field and not KINDS[self.task].takes_images:
            raise ValueError("needs `task: chat` to use image_field")
        for key, task in _TASK_KEYS.items():
            if getattr(self, key) and self.task != task:
                raise ValueError(f"needs `task: {task}` to use {key}")

    def _check_probabilities(self) -> None:
        if not self.probabilities:
            return
        has_labels = self.choices and self.task in ("chat", "completion")
        if not has_labels and self.task != "classify":
            raise ValueError("needs `choices`, and a chat or a completion, to give probabilities")
        if self.image_field:
            raise ValueError("gives probabilities only for text, and not with image_field")

    @property
    def program_digest(self) -> str | None:
        return self.program_source.digest if self.program_source else None

    @property
    def makes_requests(self) -> bool:
        """Tells whether the job says what to ask. If not, each record holds its own request."""
        return bool(self.prompt or self.messages or self.program)

    @property
    def kind(self) -> str:
        """Returns the kind of the requests that the job makes, unless a record asks otherwise."""
        if self.probabilities and self.task != "classify":
            return f"{self.task}_labels"
        return self.task

    @cached_property
    def credentials(self) -> dict[str, Any]:
        """Returns the parameters that are added to a request as it is sent, and never stored."""
        _, credentials = _split_credentials(self.params)
        return credentials

    @property
    def plain_params(self) -> dict[str, Any]:
        """Returns the parameters that are not credentials."""
        plain, _ = _split_credentials(self.params)
        return plain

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
    """Returns the plain parameters, and then the credentials."""
    credentials = {name: value for name, value in params.items() if secrets.is_credential(name)}
    plain = {name: value for name, value in params.items() if name not in credentials}
    if isinstance(plain.get("extra_body"), dict):  # its fields are sent as parameters too
        plain["extra_body"], extra_credentials = _split_credentials(plain["extra_body"])
        credentials |= extra_credentials
    return plain, credentials


def _is_turn(turn: Any) -> bool:
    if not (isinstance(turn, dict) and turn.get("role") in ROLES):
        return False
    content = turn.get("content")
    return isinstance(content, str) or (content is None and "tool_calls" in turn)


# Each of these keys needs that `task`.
_TASK_KEYS = {
    "query": "score",
    "continuation": "likelihood",
    "audio_field": "transcription",
    "messages": "chat",
    "program": "chat",
}
# Each of these keys takes the place of those others.
_IN_PLACE_OF = {
    "messages": ("system", "prompt"),
    "program": ("system", "prompt", "messages", "image_field", "probabilities"),
}


class ReplicaRange(Section):
    min: Count = 1
    """Warn if the cluster cannot hold this many replicas."""
    max: Count
    """The most replicas. The job grows to this many as nodes join."""

    @model_validator(mode="after")
    def _min_is_not_above_max(self) -> Self:
        if self.min > self.max:
            raise ValueError("has a min above its max")
        return self


class TokenPrices(Section):
    prompt: Quantity = 0
    """The price of a million prompt tokens, cached or not."""
    completion: Quantity = 0
    """The price of a million answer tokens, reasoning included."""


class EngineSpec(Section):
    type: str = DEFAULT_ENGINE_TYPE
    """`vllm`, `openai`, `sagemaker`, or your own engine as `package.module:Class`."""
    replicas: ReplicaRange | None = None
    """A number, or `{min, max}`. Default: as many as the GPUs can hold, or 1 with no GPU."""
    replicas_per_gpu: Annotated[int, Field(ge=1, le=64)] | Literal["auto"] = "auto"
    """For `vllm`: replicas on each GPU. `auto` picks several for a small model and a long job."""
    tensor_parallel_size: Count = 1
    """Split each layer of the model over this many GPUs, all on one node."""
    pipeline_parallel_size: Count = 1
    """Split the model's layers into this many stages, which may be on different nodes."""
    accelerator_type: str | None = None
    """Ray's name for the GPU to run on, such as `H100`."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """Where vLLM runs: `gpu`, `cpu` or `auto`, which takes the CPU only if there is no GPU."""
    wait_for_nodes: bool = False
    """If no replica fits the cluster, wait for new nodes even though Ray has no autoscaler."""
    args: dict[str, Any] = Field(default={}, repr=False)
    """Arguments for vLLM, such as `{max_model_len: 8192}`, or your engine. A server gets none."""
    base_url: str | None = None
    """For `openai`: the server's address, such as `http://127.0.0.1:8000/v1`."""
    command: Annotated[list[str], Field(min_length=1)] | None = Field(default=None, repr=False)
    """For `openai`: a command that starts a server for each replica. `{port}` is filled in."""
    start_timeout_s: Amount = 3600
    """Seconds that an engine may take to start, including the model's download."""
    keep_warm_s: Quantity = 0
    """Seconds to keep the engines running for the next job. Does not work with `--address`."""
    resources: dict[str, Amount] = {}
    """Ray resources for each replica, such as `{GPU: 2}` or `{neuron_cores: 2}`."""
    api_key_env: VariableName | None = None
    """For `openai`: the name of the environment variable that holds the API key."""
    headers_env: dict[str, VariableName] = {}
    """For `openai`: headers to send, as `{api-key: MY_KEY}`. Each value names a variable."""
    endpoint_name: str | None = None
    """For `sagemaker`: the endpoint's name."""
    region: str | None = None
    """For `sagemaker`: the endpoint's region. Default: the one in your AWS settings."""
    max_concurrency: Count | None = None
    """The most requests in flight per replica. Default: what vLLM can hold; 64 for others."""
    request_timeout_s: Amount | None = None
    """Seconds that a server may take over one request. Default: 3600, or 70 for `sagemaker`."""
    requests_per_minute: Amount | None = None
    """The most requests to send in a minute, over all replicas together."""
    tokens_per_minute: Amount | None = None
    """The most tokens to use in a minute, over all replicas together."""
    price_per_gpu_hour: Annotated[float, Field(ge=0)] | None = None
    """The price of one GPU for an hour. The summary then shows the cost."""
    price_per_million_tokens: TokenPrices | None = None
    """Prices, as `{prompt: 0.1, completion: 0.4}`. The summary and `plan` then show the cost."""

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
        """Turns `--max-model-len` into `max_model_len`."""
        return {name.lstrip("-").replace("-", "_"): value for name, value in args.items()}

    @model_validator(mode="after")
    def _suits_type(self) -> Self:
        if not self.is_custom:
            self._check_own_keys()
        for name in ("data_parallel_size", "prefill_context_parallel_size"):
            self._vllm_size(name)  # raises if it is not a count
        if self.sharers > 1:
            self._check_sharing()
        for name, key in _MOVED_ARGS.items():
            if self.traits.speaks_vllm and name in self.args:
                raise ValueError(f"has args.{name}; set {key} instead")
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
    def unused_args(self) -> list[str]:
        """Returns the names under `args` that have no effect with this type of engine."""
        return [name for name in self.args if not self.traits.uses_arg(name)]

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
        reserves_resources = bool(self.resources or self.accelerator_type)
        return self.only_calls_server and is_single and not reserves_resources

    @property
    def has_price(self) -> bool:
        return self.price_per_gpu_hour is not None or self.price_per_million_tokens is not None

    @property
    def parallel_size(self) -> int:
        """Returns how many GPUs one engine uses."""
        return (
            self.tensor_parallel_size
            * self.pipeline_parallel_size
            * self.data_parallel_size
            * self._vllm_size("prefill_context_parallel_size")
        )

    @property
    def data_parallel_size(self) -> int:
        return self._vllm_size("data_parallel_size")

    def _vllm_size(self, name: str) -> int:
        """Returns a parallel size from `args`, or 1 if it is not set."""
        size = self.args.get(name) if self.traits.speaks_vllm else None
        if size is None:
            return 1
        if not str(size).isdigit() or int(size) < 1:
            raise ValueError(f"has args.{name}, which must be a whole number from 1")
        return int(size)


# These arguments of vLLM's are set by a key of the job file, and not under `engine.args`.
_MOVED_ARGS = {
    "model": "model.name",
    "revision": "model.revision",
    "lora_modules": "model.adapters",
    "tensor_parallel_size": "engine.tensor_parallel_size",
    "pipeline_parallel_size": "engine.pipeline_parallel_size",
    "allowed_local_media_path": "input.media_paths",
}


class CascadeSpec(Section):
    short_key = "model"

    model: Text
    """The cheap model, named as `model.name` is: an embedding model, or a small chat model."""
    task: Literal["embedding", "chat"] | None = None
    """`embedding` or `chat`. Default: what the cheap model can do."""
    engine: EngineSpec = EngineSpec()
    """The cheap model's engine. It has the keys of `engine`, and is not taken from it."""
    text: Text | None = None
    """A template for what an embedding model reads. Default: the fields that the prompt prints."""
    agreement: Share = 0.95
    """The least share of the labels that equal the main model's."""
    confidence: Share = 0.95
    """How sure the audit must be of that."""
    recall: Recall | dict[str, Recall] = DEFAULT_RECALL
    """The least recall of each label that can be tested. `{fraud: 0.95}` must be tested."""

    @field_validator("agreement", "confidence", "recall", mode="wrap")
    @classmethod
    def _is_share(
        cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        try:
            return validate(value)
        except ValidationError:
            example = "0.8 or {fraud: 0.95}" if info.field_name == "recall" else "0.95"
            raise ValueError(
                f"must be a share between 0 and 1, such as {example}. No audit can prove 1"
            ) from None

    @model_validator(mode="after")
    def _text_suits_task(self) -> Self:
        if self.text and self.task == "chat":
            raise ValueError("has `text`, which only an embedding model reads. Remove it")
        return self

    @property
    def named_recalls(self) -> dict[str, float]:
        """Returns the labels that the audit must test, each with its recall."""
        return self.recall if isinstance(self.recall, dict) else {}

    def recall_of(self, label: str) -> float:
        if isinstance(self.recall, dict):
            return self.recall.get(label, DEFAULT_RECALL)
        return self.recall

    def check_suits(self, request: RequestSpec) -> None:
        """Raises ValueError unless each of the job's records gets one label."""
        if not request.choices or request.task not in ("chat", "completion"):
            raise ValueError("needs request.choices, the labels that a chat or a completion gives")
        if request.program:
            raise ValueError("gives each record one label, and cannot run request.program")
        if request.params.get("n", 1) != 1:
            raise ValueError("gives each record one label. Remove request.params.n")
        for label in self.named_recalls:
            if label not in request.choices:
                raise ValueError(
                    f"has a recall for `{label}`, which is not one of request.choices."
                    + suggest(label, request.choices)
                )


class RetrySpec(Section):
    max_attempts: Count = 3
    """The most tries for each record, including the first."""
    stall_timeout_s: Amount = 300
    """Seconds to wait for a stuck engine before restarting it, or for a server that is down."""


class OptimizeSpec(Section):
    order: bool | Literal["job", "window"] = True
    """Group requests by prefix: in the whole `job`, per `window`, or `false`. `true` chooses."""
    deduplicate: bool = True
    """Send identical requests only once, if they are deterministic (as with `temperature: 0`)."""
    direct: bool = True
    """For `vllm`: skip its slower serving code where possible. Set `false` to always use it."""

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
    """Stop at this many prompt and completion tokens. Each limit counts all runs and retries."""
    max_cost: Quantity | None = None
    """Stop at this cost. Needs `engine.price_per_gpu_hour` or `price_per_million_tokens`."""
    max_gpu_hours: Quantity | None = None
    """Stop at this many GPU hours. The time to load the model counts."""
    max_failed_records: Annotated[int, Field(ge=0)] | None = None
    """Stop when this many records were sent and did not end `ok`. With 0, stop at the first."""

    @property
    def is_set(self) -> bool:
        return any(value is not None for _, value in self)


class NotifySpec(Section):
    url_env: VariableName
    """The environment variable that holds a webhook's URL. It gets a POST when a run ends."""


class OutputSpec(Section):
    short_key = "path"

    path: Text
    """The folder for results: local, `s3://` or `gs://`. It must be new or empty at first."""
    max_failed_fraction: Annotated[float, Field(ge=0, le=1)] = 0.01
    """Exit with code 3 if more than this share of the records are not `ok`."""
    single_writer: bool = False
    """Accept a store that ignores conditional writes. You must then never start two runs on it."""
    storage_options: dict[str, Any] = Field(default={}, repr=False)
    """Options for fsspec when it opens the output, such as credentials or an endpoint."""


def _plain(value: Any) -> Any:
    """Returns a copy, with sections as dictionaries."""
    if isinstance(value, Section):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value


def make_input_optional(values: dict[str, Any]) -> None:
    """Puts NO_INPUT into a job's values, if they name no input."""
    section = values.setdefault("input", {})
    if isinstance(section, dict):
        section.setdefault("path", NO_INPUT)


class Tenant(NamedTuple):
    """Says which team a job belongs to, when a service runs several teams' jobs on one pool."""

    team: str
    deadline: float
    cache_salt: str | None  # keeps the team's prefixes apart in the engine's cache


class Job(Section):
    """Describes a batchgen job."""

    name: Text = "job"
    """Shown in the summary and in Ray. Default: the job file's name, without its extension."""
    input: InputSpec
    model: ModelSpec
    request: RequestSpec = RequestSpec()
    engine: EngineSpec = EngineSpec()
    cascade: CascadeSpec | None = None
    """A cheap model that labels the records it is sure of. Needs `request.choices`."""
    retry: RetrySpec = RetrySpec()
    optimize: OptimizeSpec = OptimizeSpec()
    limits: LimitsSpec = LimitsSpec()
    notify: NotifySpec | None = None
    output: OutputSpec
    _tenant: Tenant | None = None
    _main_job: "Job | None" = None  # only the job that `cheap_job` makes has one

    @model_validator(mode="before")
    @classmethod
    def _resolve(cls, value: Any, info: ValidationInfo) -> Any:
        """Resolves a job that is made in Python as if it were a job file in the current folder."""
        if info.context == RESOLVED or not isinstance(value, dict):
            return value
        values = _plain(value)
        make_input_optional(values)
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

    @field_validator("cascade")
    @classmethod
    def _suits_the_job(cls, spec: CascadeSpec | None, info: ValidationInfo) -> CascadeSpec | None:
        if spec is None:
            return None
        if request := info.data.get("request"):
            spec.check_suits(request)
        model = info.data.get("model")
        if model and spec.model in (model.name, *model.adapters):
            raise ValueError("names the job's own model. Give it a cheaper one")
        return spec

    @field_validator("engine")
    @classmethod
    def _has_the_route(cls, engine: EngineSpec, info: ValidationInfo) -> EngineSpec:
        request = info.data.get("request")
        if request is None:  # it has an error of its own
            return engine
        needs_rare_route = request.kind.endswith(("labels", "likelihood", "transcription"))
        if needs_rare_route and not engine.traits.has_every_route:
            raise ValueError(
                f"of type {engine.type} has no route for likelihoods, probabilities or "
                "transcriptions"
            )
        return engine

    @property
    def secret_variables(self) -> list[str]:
        """Returns the names of the environment variables that the job file names for secrets."""
        names = []
        if self.engine.api_key_env:
            names.append(self.engine.api_key_env)
        if self.notify:
            names.append(self.notify.url_env)
        names.extend(self.engine.headers_env.values())
        return names

    def cheap_job(self, task: str | None = None, revision: str | None = None) -> "Job":
        """Returns the job as its cascade's cheap model runs it. `task` is as `cascade.task`."""
        assert self.cascade
        request = self.request
        if (task or self.cascade.task) == "chat":
            cheap_request = RequestSpec(
                task=request.task,
                prompt=request.prompt,
                params=request.plain_params,  # the credentials are for the main model's server
                choices=request.choices,
                probabilities=True,
                on_overflow=request.on_overflow,
            )
        else:
            prompt = self.cascade.text or request.prompt
            cheap_request = RequestSpec(task="embedding", prompt=prompt, on_overflow="truncate")
        sections = {
            # Chunks are cut once, by the main model's tokenizer.
            "input": self.input.model_copy(update={"chunk": None}),
            "model": ModelSpec(name=self.cascade.model, revision=revision),
            "request": cheap_request,
            "engine": self.cascade.engine,
            "cascade": None,
        }
        job = self.model_copy(update=sections)
        job._main_job = self
        return job

    @property
    def with_cheap_job(self) -> list["Job"]:
        """Returns a job for each engine that this one uses."""
        return [self, self.cheap_job()] if self.cascade else [self]

    @property
    def is_cheap_job(self) -> bool:
        return self._main_job is not None

    @property
    def main_job(self) -> "Job":
        """Returns the job as the user wrote it, with the prices of both its models."""
        return self._main_job or self

    @property
    def tenant(self) -> Tenant | None:
        return self._tenant

    def for_tenant(self, tenant: Tenant) -> Self:
        job = self.model_copy()
        job._tenant = tenant
        return job

    def at_commit(self, commit: str | None) -> Self:
        """Returns the job with its model pinned. Only a model on the hub has a commit."""
        if not commit:
            return self
        model = self.model.model_copy(update={"revision": commit})
        return self.model_copy(update={"model": model})

    def remember_secrets(self) -> None:
        """Each process that may print or store a message about this job calls this once."""
        secrets.remember([self.input.storage_options, self.output.storage_options])
        secrets.remember([self.engine.args, self.engine.command])
        secrets.remember(self.request.credentials, secret=True)
        # Some servers take their key in the address. An `api-version` there is no secret.
        query = parse_qsl(urlsplit(self.engine.base_url or "").query)
        secrets.remember([value for name, value in query if "version" not in name], secret=True)
        secrets.remember_environment(*self.secret_variables)
        if self.cascade:
            self.cheap_job().remember_secrets()
