"""Defines the commands, and what they draw."""
