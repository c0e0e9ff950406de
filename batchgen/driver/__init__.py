"""One run of a job, from the lease to the summary."""
