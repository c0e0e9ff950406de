"""Turns records into ordered, stored tasks."""
