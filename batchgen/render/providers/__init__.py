"""Turns other providers' batch lines into OpenAI request bodies."""
