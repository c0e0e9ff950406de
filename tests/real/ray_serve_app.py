"""Serves the tests' chat model with Ray Serve LLM, on a Ray of its own, until it is killed.

Usage: python -m tests.real.ray_serve_app PORT
"""

import sys
import tempfile
import threading

from batchgen.processes import guard_descendants
from tests.support.offline import CHAT_MODEL, go_offline

MODEL_ID = "llama-70b"  # as in jobs/ray-serve-llm.yaml
CONTEXT = 256
MAX_ONGOING_REQUESTS = 4
MAX_QUEUED_REQUESTS = 4


def serve_model(port):
    import ray
    from ray import serve
    from ray.serve.llm import LLMConfig, build_openai_app

    folder = tempfile.mkdtemp(prefix="bgs", dir="/tmp")
    _watcher = guard_descendants(folder)
    ray.init(
        address="local",
        num_cpus=8,
        include_dashboard=False,
        object_store_memory=200 << 20,
        _temp_dir=folder,
    )
    model = LLMConfig(
        model_loading_config={"model_id": MODEL_ID, "model_source": CHAT_MODEL},
        engine_kwargs={
            "dtype": "float32",
            "enforce_eager": True,
            "max_model_len": CONTEXT,
            "kv_cache_memory_bytes": 1 << 28,
            "distributed_executor_backend": "mp",
        },
        placement_group_config={"bundles": [{"CPU": 1, "GPU": 0}]},
        log_engine_metrics=False,
    )
    ingress = {
        "autoscaling_config": {"min_replicas": 1, "initial_replicas": 1, "max_replicas": 1},
        "max_ongoing_requests": MAX_ONGOING_REQUESTS,
        "max_queued_requests": MAX_QUEUED_REQUESTS,
    }
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(build_openai_app({"llm_configs": [model], "ingress_deployment_config": ingress}))
    threading.Event().wait()


if __name__ == "__main__":
    go_offline()
    serve_model(int(sys.argv[1]))
