"""Defines the commands, and what they print."""
