"""Hands tasks to replicas from one queue. Nothing here imports Ray."""
