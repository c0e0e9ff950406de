"""Turns a job's files into stored tasks: takes snapshots, and runs their readers and merges."""
