"""The commands, and what they draw."""
