"""Writes one line of a batch's output file or error file."""

from batchgen.exports.formats.jsonl import as_line
from batchgen.exports.formats.openai import batch_line
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode
from batchgen.service.vectors import Encoding

# A request that ended in any other way got no reply, and its line has an `error` instead.
_HTTP_STATUSES = {
    ErrorCode.PARSE_ERROR: 400,
    ErrorCode.MISSING_FIELD: 400,
    ErrorCode.EMPTY_PROMPT: 400,
    ErrorCode.CONTEXT_LENGTH: 400,
    ErrorCode.BAD_REQUEST: 400,
    ErrorCode.BAD_OUTPUT: 422,
    ErrorCode.RATE_LIMITED: 429,
    ErrorCode.SERVER_ERROR: 500,
}


def answer_line(row: JsonObject, encoding: Encoding | None) -> bytes:
    line = batch_line(row)
    if encoding:
        for item in line["response"]["body"]["data"]:
            if isinstance(item["embedding"], list):
                item["embedding"] = encoding.encode(item["embedding"])
    return as_line(line)


def failure_line(row: JsonObject) -> bytes:
    if row["error_code"] == ErrorCode.ENGINE_CRASH:
        # The stored message has the engine's last output, which may quote another team's request.
        row = row | {"error_message": "The engine died or hung each time it ran this request."}
    status = _HTTP_STATUSES.get(row["error_code"])
    if status is None:
        return unanswered_line(row)
    line = batch_line(row)
    response = {
        "status_code": status,
        "request_id": line["id"].removeprefix("batch_"),
        "body": error_body(status, row["error_message"], None, row["error_code"]),
    }
    return as_line(line | {"response": response, "error": None})


def unanswered_line(row: JsonObject) -> bytes:
    return as_line(batch_line(row))


def error_body(status: int, message: str, param: str | None, code: str | None) -> JsonObject:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
