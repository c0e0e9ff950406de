"""Reads what any release has stored, and returns it in today's form.

No other file knows the earlier formats. Where old data must behave differently, the document gets
a plain field that says how, and the rest of the code goes by that field.

Each format, and how it differs from the next:

1. Parts and journals have no score columns. Another job's output is read as Parquet files. A
   Python job's paths are stored as they were written, relative ones too.
2. Blank chunks are records, and each item or chunk with no id gets one of its own. A doubtful
   encoding or header is guessed. Credentials are stored among the parameters. A run's engine
   settings are stored with their variables expanded. `clean` removes whole tasks.
3. Other libraries turn PDF and Word files into text. Fewer engine arguments are recorded. A
   program's replies are not kept, and tasks have no `cheap_text`.

A job keeps its data when its version is raised, so one folder may hold several formats.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import msgspec
from msgspec import Struct, structs

from batchgen import secrets
from batchgen.errors import UsageError
from batchgen.spec.fingerprint import digest_of_text, fingerprint
from batchgen.spec.job import Job
from batchgen.spec.paths import is_local, resolve_model
from batchgen.state.documents import (
    FORMAT_VERSION,
    Cursor,
    InputFile,
    JobState,
    Manifest,
    ReadingRules,
    RunRecord,
    Snapshot,
)
from batchgen.storage.base import Storage

if TYPE_CHECKING:  # the commands that read only documents start without Arrow
    import pyarrow as pa

Document = TypeVar("Document")

_ENGINE_KEYS_OF_FORMAT_2 = ["engine.type", "engine.command", "engine.endpoint_name", "engine.args"]
_ARGS_ADDED_IN_FORMAT_4 = (
    "cohere_format",
    "cohere_is_reasoning_model",
    "config_format",
    "default_mm_loras",
    "diffusion_config",
    "enable_tower_connector_lora",
    "exclude_tools_when_tool_choice_none",
    "interleave_mm_strings",
    "io_processor_plugin",
    "kv_cache_dtype_skip_layers",
    "lora_dtype",
    "lora_target_modules",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "model_class_overrides",
    "model_weights",
    "reasoning_config",
    "response_role",
    "return_tokens_as_token_ids",
    "tool_strict_level",
    "video_pruning_method",
    "video_pruning_rate",
)


class _Stamp(Struct):
    """Holds the keys that tell a document's format. Each default is what a missing key means."""

    # Snapshots have this key since format 3, and manifests since format 4.
    format_version: int = 2
    # Up to format 3, job.json says with this whether the job began in format 1.
    is_first_release: bool = True


def decode(data: bytes, kind: type[Document]) -> Document:
    """Returns today's document, whichever release stored it. Raises msgspec.DecodeError."""
    document: object = msgspec.json.decode(data, type=kind)
    match document:
        case JobState():
            document = _job(document, _stamp(data))
        case Snapshot():
            document = _snapshot(document, _stamp(data))
        case Manifest():
            document = _manifest(document, _stamp(data))
        case RunRecord():
            document = _run_record(document)
    return cast(Document, document)


def refuse_newer(output_url: str, job_data: bytes) -> None:
    """Call this before `decode`, since a newer job.json may have any shape."""
    version = _stamp(job_data).format_version
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{output_url} was written by a newer batchgen (format version {version}; this one "
            f"knows {FORMAT_VERSION}).\nNothing was changed. Upgrade batchgen."
        )


def _stamp(data: bytes) -> _Stamp:
    return msgspec.json.decode(data, type=_Stamp)


def _job(state: JobState, stamp: _Stamp) -> JobState:
    if stamp.format_version >= 4:
        return state
    return replace(
        state,
        format_version=FORMAT_VERSION,
        settings={key: value for key, value in state.settings.items() if not _is_credential(key)},
        has_scores=not stamp.is_first_release,
        follows_jobs=not stamp.is_first_release,
        has_unresolved_settings=True,
        unrecorded=[f"engine.args.{name}" for name in _ARGS_ADDED_IN_FORMAT_4],
    )


def _is_credential(key: str) -> bool:
    prefix = "request.params."
    return key.startswith(prefix) and secrets.is_credential(key.removeprefix(prefix))


def _snapshot(snapshot: Snapshot, stamp: _Stamp) -> Snapshot:
    snapshot = replace(snapshot, format_version=FORMAT_VERSION)
    if stamp.format_version >= 3:
        return snapshot
    rules = ReadingRules(keeps_blank_chunks=True, gives_pieces_own_ids=True, may_have_guessed=True)
    return replace(snapshot, rules=rules, sets_reading_for_all=False)


def _manifest(manifest: Manifest, stamp: _Stamp) -> Manifest:
    if stamp.format_version < 4 and manifest.next and manifest.next.pieces:
        cursor = replace(manifest.next, has_other_converter=True)
        return structs.replace(manifest, next=cursor)
    return manifest


def _run_record(record: RunRecord) -> RunRecord:
    """Format 2 stored the engine's settings expanded, and no digests of them."""
    if record.digests or not record.engine:
        return record
    return structs.replace(
        record,
        engine=secrets.without_secrets(secrets.as_written(record.engine)),
        digests={key: digest_of_text(text) for key, text in record.engine.items()},
        only_keys=_ENGINE_KEYS_OF_FORMAT_2,
    )


def resolved_settings(state: JobState, job: Job) -> dict[str, Any]:
    """Returns the stored settings. One that means the same as `job`'s is spelt as `job`'s is."""
    settings = dict(state.settings)
    if not state.has_unresolved_settings:
        return settings
    current = fingerprint(job)
    params = {f"request.params.{name}": value for name, value in job.request.params.items()}
    for key in settings.keys() & current.keys():
        stored = settings[key]
        if key.startswith("model."):
            is_same = current[key] == resolve_model(str(stored), Path.cwd())
        else:
            is_same = key in params and params[key] == stored
        if is_same:
            settings[key] = current[key]
    return settings


def listed_url(stored_url: str) -> str:
    """Returns the URL that a listing gives for a stored file. Its rows keep the stored URL."""
    return os.path.abspath(stored_url) if is_local(stored_url) else stored_url


def is_place_lost(file: InputFile, cursor: Cursor) -> bool:
    """Tells whether a cursor in `file` counts the chunks of a text that cannot be made again."""
    return cursor.has_other_converter and file.url.lower().endswith((".pdf", ".docx"))


def last_snapshot_without_tasks(storage: Storage, output_url: str) -> int:
    """Returns the last snapshot whose tasks format 2's `clean` removed, or 0. It left marks."""
    marks = storage.files(f"{output_url}/_state/cleanings")
    names = (mark.url.rpartition("/")[2] for mark in marks)
    return max((int(name) for name in names if name.isdigit()), default=0)


def result_rows(rows: "pa.Table", columns: Sequence[str] | None = None) -> "pa.Table":
    """Returns a part's or a journal entry's `columns`, or all. Missing score columns are null."""
    import pyarrow as pa

    from batchgen.state.tables import RESULT_SCHEMA, SCORE_COLUMNS

    for name in SCORE_COLUMNS:
        if name not in rows.column_names:
            field = RESULT_SCHEMA.field(name)
            rows = rows.append_column(field, pa.nulls(rows.num_rows, field.type))
    return rows.select(columns) if columns else rows


def dropped_replies(answers: "pa.Table") -> list[bytes]:
    """Returns the programs' replies of dropped answers, which an earlier sync may not have kept."""
    if "replies" not in answers.column_names:
        return [b""] * answers.num_rows
    return list(answers["replies"].to_pylist())


def task_records(records: "pa.Table") -> "pa.Table":
    """Format 2 gave one `unit` number to equal bodies of different kinds. This separates them."""
    import pyarrow.compute as pc

    kinds = pc.unique(records["kind"])
    if len(kinds) < 2:
        return records
    kind_numbers = pc.index_in(records["kind"], value_set=kinds)
    units = pc.add(pc.multiply(records["unit"], len(kinds)), kind_numbers)
    return records.set_column(records.schema.get_field_index("unit"), "unit", units)
