"""From input files to records."""
