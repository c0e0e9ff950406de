"""Lists the built-in engines, and what each can do. Other code asks these, and tests no name.

The driver reads them without importing an engine, which may not even be installed on its machine.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineType:
    """The defaults describe a user's own engine, of which nothing is known."""

    # These three are import paths, as `module:name`.
    engine_class: str
    check_settings: str | None = None  # takes the `engine` section, on the engine's machine
    before_import: str | None = None  # takes the `EngineConfig`, before the class is imported

    own_keys: tuple[str, ...] = ()  # keys under `engine` that other built-in engines refuse
    needs_one_of: tuple[str, ...] = ()  # exactly one of these keys must be set

    # The only `engine.args` that have an effect. None means that the engine itself takes them all.
    used_args: tuple[str, ...] | None = None

    # batchgen finds the model's files, checks them and loads them in the replica.
    loads_model: bool = False
    # It runs large batches on GPUs that batchgen reserves for it, and may share.
    manages_gpus: bool = False
    # It takes vLLM's `engine.args` and request parameters, and no others.
    speaks_vllm: bool = False
    # Its requests can go by the direct path.
    has_direct_path: bool = False
    # It sends each request to a server.
    calls_server: bool = False
    # It signs its requests with AWS credentials.
    uses_aws: bool = False
    # It has routes for likelihoods, probabilities and transcriptions.
    has_every_route: bool = True

    def uses_arg(self, name: str) -> bool:
        return self.used_args is None or name in self.used_args


# A server never sees `engine.args`. batchgen reads these to count tokens, for `plan` and chunks.
_ARGS_FOR_COUNTING = (
    "max_model_len",
    "tokenizer",
    "tokenizer_mode",
    "tokenizer_revision",
    "chat_template",
    "default_chat_template_kwargs",
    "trust_remote_code",
    "hf_token",
)

ENGINE_TYPES = {
    "vllm": EngineType(
        "batchgen.engines.vllm.engine:VllmEngine",
        before_import="batchgen.engines.vllm.launch:begin_import",
        loads_model=True,
        manages_gpus=True,
        speaks_vllm=True,
        has_direct_path=True,
    ),
    "openai": EngineType(
        "batchgen.engines.openai:OpenAIEngine",
        check_settings="batchgen.engines.openai:check_settings",
        own_keys=("base_url", "command", "headers_env"),
        needs_one_of=("base_url", "command"),
        used_args=_ARGS_FOR_COUNTING,
        calls_server=True,
    ),
    "sagemaker": EngineType(
        "batchgen.engines.sagemaker:SageMakerEngine",
        own_keys=("endpoint_name",),
        needs_one_of=("endpoint_name",),
        used_args=_ARGS_FOR_COUNTING,
        calls_server=True,
        uses_aws=True,
        has_every_route=False,
    ),
}
DEFAULT_ENGINE_TYPE = "vllm"


def engine_type(name: str) -> EngineType:
    """A name that is not built in is the import path of a user's class."""
    return ENGINE_TYPES.get(name) or EngineType(name)
