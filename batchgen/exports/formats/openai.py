"""Writes the output lines of OpenAI's Batch API."""

import hashlib
from collections.abc import Iterable

import pyarrow as pa

from batchgen import jsontext
from batchgen.exports.formats.jsonl import JsonLines
from batchgen.jsontext import JsonObject


class BatchLines(JsonLines):
    needs_columns = False  # so it works even when the fields are too many for columns
    has_columns = False

    def lines(self, rows: pa.Table) -> Iterable[JsonObject]:
        return map(batch_line, rows.to_pylist())


def batch_line(row: JsonObject) -> JsonObject:
    identity = hashlib.sha256(f"{row['source']}:{row['row']}".encode()).hexdigest()[:24]
    line = {"id": f"batch_req_{identity}", "custom_id": row["id"], "response": None, "error": None}
    if row["status"] != "ok":
        line["error"] = {"code": row["error_code"], "message": row["error_message"]}
        return line
    body = jsontext.parse(row["response"])
    if row["embedding"] is not None:  # the stored response has no copy of it
        body["data"][0]["embedding"] = row["embedding"]
    line["response"] = {"status_code": 200, "request_id": f"req_{identity}", "body": body}
    return line
