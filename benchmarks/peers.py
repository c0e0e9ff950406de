"""The other contestants, each as a program: `python -m benchmarks.peers NAME IN OUT [SETTINGS]`."""

import json
import sys
import time
from pathlib import Path


def bare_chat(lines, settings):
    from vllm import LLM, SamplingParams

    llm = LLM(**settings)
    bodies = [line["body"] for line in lines]
    params = [SamplingParams(temperature=0, max_tokens=body["max_tokens"]) for body in bodies]
    began = time.time()
    outputs = llm.chat([body["messages"] for body in bodies], params, use_tqdm=False)
    texts = {
        line["custom_id"]: out.outputs[0].text for line, out in zip(lines, outputs, strict=True)
    }
    return time.time() - began, texts


def ray_data_llm(lines, settings):
    import ray
    from ray.data.llm import build_processor, vLLMEngineProcessorConfig

    ray.init(address="local", num_cpus=8, include_dashboard=False)
    placement = {}
    if not ray.cluster_resources().get("GPU"):
        placement = {"placement_group_config": {"bundles": [{"CPU": 1, "GPU": 0}]}}
        settings["distributed_executor_backend"] = "mp"
    # Leaving tokens to the engine spares it two pools of actors.
    config = vLLMEngineProcessorConfig(
        model_source=settings.pop("model"),
        engine_kwargs=settings,
        tokenize_stage=False,
        detokenize_stage=False,
        **placement,
    )
    processor = build_processor(
        config,
        preprocess=lambda row: {
            "messages": row["body"]["messages"],
            "sampling_params": {"temperature": 0, "max_tokens": row["body"]["max_tokens"]},
        },
        postprocess=lambda row: {
            "id": row["custom_id"],
            "text": row["generated_text"],
            "sent": time.time() - row["time_taken_llm"],
            "answered": time.time(),
        },
    )
    rows = processor(ray.data.from_items(lines)).take_all()
    span = max(row["answered"] for row in rows) - min(row["sent"] for row in rows)
    return span, {row["id"]: row["text"] for row in rows}


def bare_ray_data(source, destination):
    import ray

    class Answer:
        def __call__(self, batch):
            return batch.append_column("text", batch["prompt"])

    ray.init(address="local", include_dashboard=False)
    pool = ray.data.ActorPoolStrategy(size=1)
    answers = ray.data.read_json(source).map_batches(
        Answer, compute=pool, batch_format="pyarrow", num_cpus=0
    )
    answers.write_parquet(destination)


def bare_sort(source, destination):
    """Notes the time from Ray's being ready until the sorted prompts are in its object store."""
    import ray

    ray.init(address="local", include_dashboard=False)
    began = time.time()
    ray.data.read_json(source).sort("prompt").materialize()
    Path(destination).write_text(json.dumps(time.time() - began))


if __name__ == "__main__":
    name, source, destination, *rest = sys.argv[1:]
    if name == "ray.data":
        bare_ray_data(source, destination)
    elif name == "ray.data sort":
        bare_sort(source, destination)
    else:
        batch = [json.loads(line) for line in Path(source).open()]  # noqa: SIM115
        contestant = {"LLM.chat": bare_chat, "ray.data.llm": ray_data_llm}[name]
        Path(destination).write_text(json.dumps(contestant(batch, json.loads(rest[0]))))
