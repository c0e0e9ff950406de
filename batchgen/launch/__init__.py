"""Starts a command on a private Ray, on a cluster, or through the Jobs API."""
