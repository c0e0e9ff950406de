"""The fork server imports this, so that each core it forks has vLLM loaded already."""

import gc
import importlib

# Garbage collection in the middle of an import finds little, and only costs time.
gc.disable()
try:
    for name in ("vllm.v1.engine.core", "batchgen.engines.vllm.launch"):
        importlib.import_module(name)
finally:
    gc.freeze()
    gc.enable()
