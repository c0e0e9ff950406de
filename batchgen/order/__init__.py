"""Orders requests for the prefix cache, and cuts them into tasks."""
