"""Decides whether an output folder is this job's, and makes it so."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from batchgen.errors import UsageError, listed
from batchgen.render.condition import takes_failed
from batchgen.secrets import is_credential
from batchgen.spec.fingerprint import PROGRAM_KEYS, as_written, difference, digest_of, fingerprint
from batchgen.spec.job import NO_INPUT, InputSpec, Job
from batchgen.spec.paths import resolve_model
from batchgen.state import lease
from batchgen.state.documents import FORMAT_VERSION, JobState
from batchgen.state.output import Output
from batchgen.storage.base import file_at


def existing_job(job: Job, output: Output, *, takes_program: bool = False) -> JobState | None:
    """Returns the job in the folder, or None if the folder is free for this one.

    With `takes_program`, a job that had a program may now have another.
    """
    state = output.read_job()
    if state is None:
        _refuse_others_files(output)
        return None
    changed = _changed_keys(state, job)
    if job.model.revision and job.model.revision == state.model_revision:
        changed.discard("model.revision")
    if takes_program and job.request.program and "request.program" in state.settings:
        changed -= set(PROGRAM_KEYS)
    if not changed:
        return state
    holder = lease.latest_holder(output)
    if holder and holder.released and has_no_results(output):
        return None
    raise _other_settings(output, state, job, changed)


def adopt_program(job: Job, output: Output) -> None:
    """Makes the program that a retry runs the job's own, so that later commands go on with it."""
    if job.request.program and (state := output.read_job()):
        now = {key: value for key, value in fingerprint(job).items() if key in PROGRAM_KEYS}
        others = {key: value for key, value in state.settings.items() if key not in PROGRAM_KEYS}
        if others | now != state.settings:
            output.storage.put(
                output.job, msgspec.json.encode(replace(state, settings=others | now))
            )


def has_no_results(output: Output) -> bool:
    """A job with no result, as after a misspelt model, may be replaced by its correction."""
    return not output.storage.children(output.results) and not output.storage.children(
        output.journal
    )


def establish(job: Job, output: Output, revision: str | None, held: lease.Lease) -> JobState:
    """Record a job that `existing_job` found the folder free for."""
    state = _new_state(job, revision)
    stored = output.create_once(output.job, state)
    if changed := _changed_keys(stored, job):
        if not (held.follows_clean_end and has_no_results(output)):
            raise _other_settings(output, stored, job, changed)
        # Last first, so that what remains at any moment is still a valid job.
        for folder in (output.merges, output.exchanges, output.manifests, output.snapshots):
            for entry in reversed(output.storage.files(folder)):
                output.storage.delete(entry.url)
        output.clear(output.tasks)
        output.clear(output.segments)
        output.clear(output.reuses)
        output.clear(output.dropped)
        output.storage.delete(output.summary)
        output.storage.put(output.job, msgspec.json.encode(state))
        return state
    return stored


def require_conditional_writes(job: Job, held: lease.Lease) -> None:
    if not (job.output.single_writer or held.store_honours_conditions()):
        raise UsageError(
            f"The store of {job.output.path} ignores conditional writes, so two runs at once could "
            "lose or double rows.\nNothing was changed. Use another store, or set "
            "output.single_writer: true if only one run at a time will ever write there."
        )


def stored_takes_failed(state: JobState) -> bool:
    """Tells whether the stored job is shown an earlier job's failed rows."""
    if state.takes_failed is not None:
        return state.takes_failed
    return takes_failed(InputSpec(path=[NO_INPUT], where=state.settings.get("input.where")))


def _new_state(job: Job, revision: str | None) -> JobState:
    settings = fingerprint(job)
    written = as_written(settings)
    return JobState(
        FORMAT_VERSION,
        written,
        revision,
        created_at=datetime.now(UTC).isoformat(),
        is_first_release=False,
        digests={key: digest_of(value) for key, value in settings.items() if written[key] != value},
        takes_failed=takes_failed(job.input),
    )


def _changed_keys(state: JobState, job: Job) -> set[str]:
    then = _as_resolved(state.settings, job)
    now = fingerprint(job)
    changed = then.keys() ^ now.keys()
    for key in then.keys() & now.keys():
        if key in state.digests:
            is_same = state.digests[key] == digest_of(now[key])
        else:
            is_same = then[key] == now[key]
        if not is_same:
            changed.add(key)
    return changed


def _other_settings(output: Output, state: JobState, job: Job, keys: set[str]) -> UsageError:
    now = as_written(fingerprint(job))
    changes = [difference(key, state.settings, now) for key in sorted(keys)]
    advice = "Restore the setting, or choose a new output.path."
    if keys <= set(PROGRAM_KEYS):
        advice += " To run the failed rows with a mended program, use `batchgen retry`."
    return UsageError(
        f"{output.url} holds results made with other settings.\n{listed(changes)}\n"
        f"Nothing was changed. {advice}"
    )


def _as_resolved(settings: dict[str, Any], job: Job) -> dict[str, Any]:
    """Format 1 stored a Python job's paths as they were written, relative ones too."""
    now = fingerprint(job)
    given = {f"request.params.{name}": value for name, value in job.request.params.items()}
    # Formats 1 and 2 also stored the parameters that are credentials.
    settings = {
        key: now[key] if key in now and given.get(key) == then else then
        for key, then in settings.items()
        if not (key.startswith("request.params.") and is_credential(key.split(".", 2)[2]))
    }
    return settings | {
        key: now[key]
        for key, then in settings.items()
        if key.startswith("model.") and now.get(key) == resolve_model(str(then), Path.cwd())
    }


def _refuse_others_files(output: Output) -> None:
    if file_at(output.storage, output.url):
        raise UsageError(f"The output {output.url} is a file. output.path takes a folder.")
    names = output.storage.children(output.url)
    others = sorted(n for n in names if n not in ("_state", "lost+found") and not n.startswith("."))
    if others and output.read_job() is None:  # it may have been started this instant
        raise UsageError(
            f"{output.url} already holds other files.\n{listed(others, 5)}\n"
            "Nothing was changed. Choose a new or empty folder as output.path."
        )
