"""Defines and reads the job file."""
