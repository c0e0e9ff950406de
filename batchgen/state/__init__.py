"""Keeps a job's state in its output folder: the ledger, the journal, parts and the lease."""
