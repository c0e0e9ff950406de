"""Makes the dry run of `plan`."""
