"""Finds mistakes before a job runs: the preflight, `doctor`, `plan` and `preview`."""
