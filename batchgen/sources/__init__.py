"""Lists a job's input and reads its records."""
