"""Reads the start of the input once, and checks it for mistakes that would spoil every record."""
