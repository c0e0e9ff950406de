"""One replica's work: sending requests, retrying, isolating and publishing."""
