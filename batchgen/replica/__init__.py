"""Does one engine's work: sending requests, retrying, isolating and publishing."""
