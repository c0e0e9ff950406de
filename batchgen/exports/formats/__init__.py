"""Holds one file for each format of an export."""
