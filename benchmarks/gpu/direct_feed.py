"""A yardstick: about the least that a runner can cost.

It hands token ids straight to the engine's core. It stores nothing, survives nothing, and takes
for granted that a chat can be split before its last turn, or at a question about a document.
Such questions are sorted in memory first.
"""

import json
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.gpu.peers import Answers, Line, sampling_fields, sampling_params, vector_digest

_IN_FLIGHT, _BURST = 2048, 256
_QUESTION = "\n\nQuestion"


def run(lines: list[Line], settings: dict[str, Any]) -> Answers:
    from transformers import AutoTokenizer
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core_client import EngineCoreClient
    from vllm.v1.executor import Executor

    config = EngineArgs(**settings).create_engine_config(UsageContext.LLM_CLASS)
    core = EngineCoreClient.make_client(True, False, config, Executor.get_class(config), False)
    tokenizer = AutoTokenizer.from_pretrained(settings["model"])
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    embeds = "input" in lines[0]["body"]
    requests = _embeddings(lines, backend) if embeds else _chats(lines, tokenizer, config)
    tokens: dict[str, list[int]] = {}
    answers: Answers = {}
    while len(answers) < len(lines):
        room = min(len(lines) - len(answers) - len(tokens), _IN_FLIGHT - len(tokens), _BURST)
        for _ in range(room):
            id_, ids, *params = next(requests)
            tokens[id_] = []
            core.add_request(
                EngineCoreRequest(id_, ids, None, *params, time.time(), None, None, None)
            )
        must_wait = not room
        while must_wait or not core.outputs_queue.empty():
            must_wait = False
            for output in core.get_output().outputs:
                tokens[output.request_id] += output.new_token_ids
                if output.finish_reason is not None:
                    ids, vector = tokens.pop(output.request_id), output.pooling_output
                    answers[output.request_id] = vector.numpy() if embeds else _text(ids, backend)
    core.shutdown()
    return {id_: vector_digest(found) for id_, found in answers.items()} if embeds else answers


def _text(ids: list[int], backend: Any) -> str:
    """Like vLLM, it leaves out the last tokens if they end inside a character."""
    while (text := backend.decode(ids)).endswith("\ufffd"):
        ids.pop()
    return text


def _embeddings(lines: list[Line], backend: Any) -> Iterator[tuple[Any, ...]]:
    from vllm import PoolingParams

    params = PoolingParams(task="embed", use_activation=True)
    for start in range(0, len(lines), _BURST):
        burst = lines[start : start + _BURST]
        encoded = backend.encode_batch_fast([line["body"]["input"] for line in burst])
        for line, found in zip(burst, encoded, strict=True):
            yield line["custom_id"], found.ids, None, params


def _chats(lines: list[Line], tokenizer: Any, config: Any) -> Iterator[tuple[Any, ...]]:
    import jinja2

    template, backend = jinja2.Template(tokenizer.chat_template), tokenizer.backend_tokenizer
    specials = [token.content for token in backend.get_added_tokens_decoder().values()]
    head, head_ids, known = "\0", [], {}
    if _QUESTION in lines[0]["body"]["messages"][-1]["content"]:
        lines = sorted(lines, key=lambda line: line["body"]["messages"][-1]["content"])
    for line in lines:
        body = line["body"]
        text = template.render(messages=body["messages"], add_generation_prompt=True)
        if _QUESTION in text:
            if (document := text[: text.rindex(_QUESTION) + len(_QUESTION)]) != head:
                head, head_ids = document, backend.encode(document, add_special_tokens=False).ids
        elif not text.startswith(head):
            last_turn = text.rindex(body["messages"][-1]["content"])
            head = text[: max(0, *(text.rfind(token, 0, last_turn) for token in specials))]
            head_ids = backend.encode(head, add_special_tokens=False).ids
        if (params := known.get(key := json.dumps(sampling_fields(body)))) is None:
            params = known[key] = sampling_params(body)
            params.verify(config.model_config, None, config.structured_outputs_config, tokenizer)
            params.update_from_generation_config(
                config.model_config.try_get_generation_config(), tokenizer.eos_token_id
            )
        rest = backend.encode(text[len(head) :], add_special_tokens=False).ids
        yield line["custom_id"], head_ids + rest, params, None
