"""Sends token ids to vLLM's core and back, and gives the rows that its server would."""
