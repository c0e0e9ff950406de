"""Input in which each document is asked several questions, and ways to save it."""

import csv
import gzip
import itertools
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq


def text(seed, length):
    return random.Random(seed).randbytes(length // 2).hex()


def questions_by_file(documents, questions, length=600):
    """Returns a list of records for each question. A prompt starts with its document's number."""
    return [
        [
            {"id": f"{q}-{d}", "prompt": f"{d} {text(d, length)} question {q}"}
            for d in range(documents)
        ]
        for q in range(questions)
    ]


def times_computed(prompts):
    """Returns how often a document is computed, on average, by a cache that holds just one."""
    documents = [prompt.split()[0] for prompt in prompts if prompt != "Hi"]
    return len(list(itertools.groupby(documents))) / len(set(documents))


def save_files(folder, files, suffix="jsonl"):
    """Returns all the records, in input order."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, records in enumerate(files):
        path = folder / f"{number:03}.{suffix}"
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(records), path, row_group_size=500)
        elif suffix == "csv":
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, list(records[0]))
                writer.writeheader()
                writer.writerows(records)
        else:
            data = "".join(json.dumps(record) + "\n" for record in records).encode()
            path.write_bytes(gzip.compress(data, 1) if suffix.endswith("gz") else data)
    return [record for records in files for record in records]
