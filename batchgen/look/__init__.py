"""Looks at the start of the input, for mistakes that would spoil every record."""
