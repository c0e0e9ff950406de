"""Turns PDF and Office files into text, in a process of its own."""
