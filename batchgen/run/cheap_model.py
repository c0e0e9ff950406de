"""Checks a cascade's cheap model, and finds out whether it embeds or chats."""

import asyncio
from typing import NamedTuple

from batchgen.engines import models
from batchgen.errors import BatchgenError, UsageError
from batchgen.run.engine_identity import TRANSIENT_ERRORS, at_first_contact
from batchgen.run.runner import Readiness, Runner
from batchgen.spec.job import Job
from batchgen.state.cascade import CheapTask
from batchgen.state.documents import InputFile
from batchgen.survey.survey import Survey


class CheapModel(NamedTuple):
    task: CheapTask
    readiness: Readiness


def check_cheap_model(
    job: Job,
    files: list[InputFile],
    runner: Runner,
    task: CheapTask | None = None,
    revision: str | None = None,
) -> CheapModel:
    """Raises if it cannot run here. An audit that has begun knows its `task` and `revision`."""
    try:
        task = task or cheap_task(job)
        cheap_job = job.cheap_job(task)
        if task == "chat" and not cheap_job.engine.traits.has_every_route:
            raise UsageError(
                f"An engine of type {cheap_job.engine.type} has no route for probabilities, by "
                "which a chat model says how sure it is. Use an embedding model."
            )
        return CheapModel(task, runner.check(cheap_job, Survey(cheap_job, files), revision))
    except BatchgenError as error:
        raise about_cheap_model(error) from None


def about_cheap_model(error: BatchgenError) -> BatchgenError:
    """Checks and engines speak of the job's own keys, so this says which ones they mean here."""
    advice = "For that model, the keys to check are cascade.model, cascade.task and cascade.engine."
    error.args = (f"The cascade's cheap model: {error}\n{advice}",)
    return error


def cheap_task(job: Job) -> CheapTask:
    assert job.cascade
    if job.cascade.task:
        return job.cascade.task
    if job.cascade.text:
        return "embedding"
    cheap_job = job.cheap_job("embedding")
    if cheap_job.engine.traits.loads_model:
        facts = models.look_up(cheap_job)
        return "embedding" if facts.only_embeds or facts.has_modules else "chat"
    if cheap_job.engine.base_url:
        return _task_of_server(job.cheap_job("chat"))
    raise UsageError(
        "What it can do is not known before its engine starts. "
        "Set cascade.task to embedding or chat."
    )


def _task_of_server(cheap_job: Job) -> CheapTask:
    from batchgen.engines.served_model import embeds_or_chats

    try:
        return at_first_contact(cheap_job)(lambda: asyncio.run(embeds_or_chats(cheap_job)))
    except TRANSIENT_ERRORS as error:
        raise BatchgenError(f"Its server has not answered. {error}") from None
