"""Writes a job's rows in other formats."""
