"""Hands tasks to replicas from one queue. It is the only scheduler, and it imports no Ray."""
