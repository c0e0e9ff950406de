"""Runs the readers and the pool of replicas on Ray Data."""
