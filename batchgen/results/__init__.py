"""Reads a job's results: the summary, comparisons and the report."""
