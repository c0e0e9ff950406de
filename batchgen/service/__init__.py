"""Serves OpenAI's Files and Batches API. Each batch is an ordinary job on a warm pool."""
