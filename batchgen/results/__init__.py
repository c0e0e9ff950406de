"""Reads a job's results: its rows in order, the summary, comparisons and the report."""
