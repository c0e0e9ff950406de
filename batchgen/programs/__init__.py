"""Runs users' Python functions, each record in a thread of a process beside the replica."""
