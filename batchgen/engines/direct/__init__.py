"""The direct path: token ids to vLLM's core and back, with the rows that its server would give."""
