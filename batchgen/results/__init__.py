"""Reading a job's results: the summary, exports and the report."""
