"""Holds one object for each kind of request."""
