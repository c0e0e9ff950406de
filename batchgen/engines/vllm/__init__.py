"""Runs vLLM in a replica's own process."""
