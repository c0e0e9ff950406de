"""From records to stored tasks."""
