"""vLLM's `LLM` and `ray.data.llm`, each as its own documentation would have it for throughput."""

import math
import zlib
from typing import Any

import numpy as np

Line = dict[str, Any]
Answers = dict[str, Any]  # by id: a text, or a vector's digest


def vector_digest(vector: Any) -> str:
    """Begins with a few rounded values, which is all that real weights repeat from run to run."""
    values = np.asarray(vector, np.float32)
    return "".join(f"{value:+5.2f}" for value in values[:4]) + f" {zlib.crc32(values.tobytes())}"


def sampling_fields(body: Line) -> dict[str, Any]:
    fields = {"temperature": body["temperature"], "max_tokens": body["max_tokens"]}
    if "response_format" in body:
        fields["structured_outputs"] = {"json": body["response_format"]["json_schema"]["schema"]}
    elif "structured_outputs" in body:
        fields["structured_outputs"] = body["structured_outputs"]
    return fields


def sampling_params(body: Line) -> Any:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    fields = sampling_fields(body)
    if "structured_outputs" in fields:
        fields["structured_outputs"] = StructuredOutputsParams(**fields["structured_outputs"])
    return SamplingParams(**fields)


def bare_llm(lines: list[Line], settings: dict[str, Any]) -> Answers:
    from vllm import LLM

    llm, bodies = LLM(**settings), [line["body"] for line in lines]
    if "input" in bodies[0]:
        outputs = llm.embed([body["input"] for body in bodies], use_tqdm=False)
        found = [vector_digest(output.outputs.embedding) for output in outputs]
    elif "text_1" in bodies[0]:
        sides = ([body[key] for body in bodies] for key in ("text_1", "text_2"))
        found = [vector_digest([one.outputs.score]) for one in llm.score(*sides, use_tqdm=False)]
    elif "weighed_labels" in bodies[0]:
        found = _likeliest_labels(llm, bodies)
    else:
        params = [sampling_params(body) for body in bodies]
        outputs = llm.chat([body["messages"] for body in bodies], params, use_tqdm=False)
        found = [output.outputs[0].text for output in outputs]
    return dict(zip((line["custom_id"] for line in lines), found, strict=True))


def _likeliest_labels(llm: Any, bodies: list[Line]) -> list[str]:
    """Weighs each label and its capitalised spelling, with a request for each distinct prefix."""
    from vllm.sampling_params import SamplingParams

    tokenizer = llm.get_tokenizer()
    label_of = {
        (*tokenizer.encode(spelling, add_special_tokens=False), tokenizer.eos_token_id): label
        for label in bodies[0]["weighed_labels"]
        for spelling in (label, label.capitalize())
    }
    following: dict[tuple[int, ...], set[int]] = {}
    for path in label_of:
        for length, token in enumerate(path):
            following.setdefault(path[:length], set()).add(token)
    params = [
        SamplingParams(temperature=0, max_tokens=1, logprob_token_ids=sorted(tokens))
        for tokens in following.values()
    ]
    chats = [body["messages"] for body in bodies]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    asked = [{"prompt_token_ids": [*ids, *prefix]} for ids in prompts for prefix in following]
    outputs = iter(llm.generate(asked, params * len(bodies), use_tqdm=False))
    found = []
    for _ in bodies:
        after = {prefix: next(outputs).outputs[0].logprobs[0] for prefix in following}
        weights = dict.fromkeys(label_of.values(), 0.0)
        for path, label in label_of.items():
            steps = (after[path[:length]][token].logprob for length, token in enumerate(path))
            weights[label] += math.exp(sum(steps))
        found.append(max(weights, key=weights.__getitem__))
    return found


def ray_data_llm(lines: list[Line], settings: dict[str, Any]) -> Answers:
    """Its batches are sized to hold twice what the engine can run at once."""
    import ray
    from ray.data.llm import build_processor, vLLMEngineProcessorConfig

    ray.init(address="local", num_cpus=8, include_dashboard=False)
    placement = {}
    if not ray.cluster_resources().get("GPU"):
        placement = {"placement_group_config": {"bundles": [{"CPU": 1, "GPU": 0}]}}
    embeds = "input" in lines[0]["body"]
    # Leaving tokens to the engine spares it two pools of actors.
    config = vLLMEngineProcessorConfig(
        model_source=settings.pop("model"),
        engine_kwargs=settings,
        task_type="embed" if embeds else "generate",
        batch_size=256,
        max_concurrent_batches=8,
        log_engine_metrics=False,
        chat_template_stage=not embeds,
        tokenize_stage=False,
        detokenize_stage=False,
        **placement,
    )

    def request(row: Line) -> Line:
        body = row["body"]
        if embeds:
            return {"prompt": body["input"]}
        return {"messages": body["messages"], "sampling_params": sampling_fields(body)}

    def answer(row: Line) -> Line:
        found = vector_digest(row["embeddings"]) if embeds else row["generated_text"]
        return {"id": row["custom_id"], "answer": found}

    processor = build_processor(config, preprocess=request, postprocess=answer)
    rows = processor(ray.data.from_items(lines, override_num_blocks=len(lines) // 256 + 1))
    return {row["id"]: row["answer"] for row in rows.take_all()}
