"""Turns a record into a request: selection, templates and providers' lines."""
