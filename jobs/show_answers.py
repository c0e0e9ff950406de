"""Prints a job's first answers: python jobs/show_answers.py WHERE"""

import sys

import batchgen

for row in batchgen.read_results(sys.argv[1]).head(6).to_pylist():
    print(f"\n{row['input']}\n  {row['text'] or row['error_message']}")
