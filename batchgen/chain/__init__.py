"""Runs a list of jobs, each of which may read the ones before it."""
