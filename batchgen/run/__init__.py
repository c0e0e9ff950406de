"""Carries out one run of a job, from the lease to the summary."""
