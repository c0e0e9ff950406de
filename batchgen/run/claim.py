"""Decides whether an output folder is this job's, and makes it so."""

from dataclasses import replace
from datetime import UTC, datetime

import msgspec

from batchgen.errors import UsageError, listed
from batchgen.render.condition import takes_failed
from batchgen.spec.fingerprint import PROGRAM_KEYS, as_written, difference, digest_of, fingerprint
from batchgen.spec.job import NO_INPUT, InputSpec, Job
from batchgen.state import cascade, lease, upgrade
from batchgen.state.documents import FORMAT_VERSION, JobState
from batchgen.state.output import Output
from batchgen.storage.base import file_at

_ARGS_PREFIX = "engine.args."


def existing_job(job: Job, output: Output, *, allows_new_program: bool = False) -> JobState | None:
    """Returns the job in the folder, or None if the folder is free for this one.

    With `allows_new_program`, a job that had a program may now have another.
    """
    state = output.read_job()
    if state is None:
        _refuse_others_files(output)
        return None
    changed = _changed_keys(state, job)
    if job.model.revision and job.model.revision == state.model_revision:
        changed.discard("model.revision")
    if allows_new_program and job.request.program and "request.program" in state.settings:
        changed -= set(PROGRAM_KEYS)
    if not changed:
        return state
    holder = lease.latest_holder(output)
    if holder and holder.released and has_no_results(output):
        return None
    raise _other_settings_error(output, state, job, changed)


def adopt_settings(job: Job, output: Output) -> None:
    """Stores the job's settings where the folder has none, and the program that a retry runs.

    Later commands are held to them. The job is in today's format from here on, so no release
    that would misread this run's work takes it up.
    """
    state = output.require_job()
    current = _new_state(job, state.model_revision)
    keys = set(state.unrecorded)
    if job.request.program:
        keys.update(PROGRAM_KEYS)
    settings = dict(state.settings)
    digests = dict(state.digests)
    for key in keys:
        if key in current.settings:
            settings[key] = current.settings[key]
        if key in current.digests:
            digests[key] = current.digests[key]
    adopted = replace(state, settings=settings, digests=digests, unrecorded=[])
    if any(settings.get(key) != state.settings.get(key) for key in PROGRAM_KEYS):
        adopted = replace(adopted, code_changed_at=datetime.now(UTC).isoformat())
    output.update_job(adopted)


def has_no_results(output: Output) -> bool:
    """A job with no result, as after a misspelt model, may be replaced by its correction."""
    storage = output.storage
    if storage.children(output.results) or storage.children(output.journal):
        return False
    return not cascade.has_main_answers(output)


def establish(job: Job, output: Output, revision: str | None, held: lease.Lease) -> JobState:
    """Records a job that `existing_job` found the folder free for."""
    state = _new_state(job, revision)
    stored = output.create_once(output.job, state)
    changed = _changed_keys(stored, job)
    if not changed:
        return stored
    if not (held.follows_clean_end and has_no_results(output)):
        raise _other_settings_error(output, stored, job, changed)
    _erase_work(output)
    output.storage.put(output.job, msgspec.json.encode(state))
    return state


def _erase_work(output: Output) -> None:
    # The latest documents go first, so that what remains at any moment is still a valid job.
    for folder in (output.labellings, output.cuts, output.cascade_work, output.audits):
        output.clear(folder)
    for folder in (output.merges, output.exchanges, output.manifests, output.snapshots):
        for entry in reversed(output.storage.files(folder)):
            output.storage.delete(entry.url)
    for folder in (output.tasks, output.segments, output.reuses, output.dropped):
        output.clear(folder)
    output.storage.delete(output.summary)


def require_conditional_writes(job: Job, held: lease.Lease) -> None:
    if not (job.output.single_writer or held.store_honours_conditions()):
        raise UsageError(
            f"The store of {job.output.path} ignores conditional writes, so two runs at once could "
            "lose or double rows.\nNothing was changed. Use another store, or set "
            "output.single_writer: true if only one run at a time will ever write there."
        )


def stored_takes_failed(state: JobState) -> bool:
    """Tells whether the stored job is shown an earlier job's failed rows."""
    if "input.where" in state.digests:
        return state.takes_failed
    return takes_failed(InputSpec(path=[NO_INPUT], where=state.settings.get("input.where")))


def _new_state(job: Job, revision: str | None) -> JobState:
    settings = fingerprint(job)
    written = as_written(settings)
    # A value with a variable or a secret in it is stored as written, and compared by its digest.
    digests = {key: digest_of(value) for key, value in settings.items() if written[key] != value}
    return JobState(
        format_version=FORMAT_VERSION,
        settings=written,
        model_revision=revision,
        created_at=datetime.now(UTC).isoformat(),
        digests=digests,
        takes_failed=takes_failed(job.input),
    )


def _changed_keys(state: JobState, job: Job) -> set[str]:
    stored = upgrade.resolved_settings(state, job)
    current = fingerprint(job)
    added_or_removed = stored.keys() ^ current.keys()
    changed = added_or_removed - set(state.unrecorded)
    for key in stored.keys() & current.keys():
        if key in state.digests:
            is_same = state.digests[key] == digest_of(current[key])
        else:
            is_same = stored[key] == current[key]
        if not is_same:
            changed.add(key)
    return {key for key in changed if _has_effect(key, job)}


def _has_effect(key: str, job: Job) -> bool:
    """A begun job may drop an engine argument that its server was never given."""
    if not key.startswith(_ARGS_PREFIX):
        return True
    return job.engine.traits.uses_arg(key.removeprefix(_ARGS_PREFIX))


def _other_settings_error(output: Output, state: JobState, job: Job, keys: set[str]) -> UsageError:
    now = as_written(fingerprint(job))
    changes = [difference(key, state.settings, now) for key in sorted(keys)]
    advice = "Restore the setting, or choose a new output.path."
    if keys <= set(PROGRAM_KEYS):
        advice += (
            " To run the failed rows with a mended program, use `batchgen retry`. "
            "Its --where chooses other rows."
        )
    return UsageError(
        f"{output.url} holds results made with other settings.\n{listed(changes)}\n"
        f"Nothing was changed. {advice}"
    )


def _refuse_others_files(output: Output) -> None:
    if file_at(output.storage, output.url):
        raise UsageError(f"The output {output.url} is a file. output.path takes a folder.")
    others = []
    for name in sorted(output.storage.children(output.url)):
        if name not in ("_state", "lost+found") and not name.startswith("."):
            others.append(name)
    if others and output.read_job() is None:  # another run may have begun the job just now
        raise UsageError(
            f"{output.url} already holds other files.\n{listed(others, 5)}\n"
            "Nothing was changed. Choose a new or empty folder as output.path."
        )
