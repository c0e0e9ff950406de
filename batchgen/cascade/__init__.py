"""Lets a cheap model label the records that it is sure of, and proves how often it is right."""
