"""Leads a job's files to stored tasks: snapshots, and the steps that read them."""
