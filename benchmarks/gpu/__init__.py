"""Real vLLM at a GPU's rate, on a simulated accelerator or on a real one."""
