"""Runs a command on all the nodes of a Slurm allocation."""
