"""Tells from a model's configuration which kinds of request it cannot answer."""

import re
from typing import NamedTuple

from batchgen.engines.models import ModelFacts, labels_in
from batchgen.errors import UsageError
from batchgen.requests.kinds import KINDS
from batchgen.survey.sampling import first_records
from batchgen.survey.survey import Survey

_SAMPLE_RECORDS = 1000
_SCORES = {"score", "rerank"}
# With these, vLLM may make another kind of model of the same weights.
_CONVERTING_ARGS = {"convert", "hf_overrides", "runner"}
_WRITES_TEXT = re.compile("ForCausalLM|LMHeadModel|ForConditionalGeneration")
_TAKES_AUDIO = re.compile("audio|speech|asr|omni", re.I)


class _Ability(NamedTuple):
    kinds: set[str]  # of the requests that the model may be able to answer
    description: str
    advice: str


def check_task(survey: Survey, model: ModelFacts) -> None:
    """Raises if the model can answer none of the job's first requests."""
    job = survey.job
    if job.engine.args.keys() & _CONVERTING_ARGS:
        return
    ability = _ability(model)
    if ability is None or job.request.kind in ability.kinds:
        return
    # Batch lines name their own kind, whatever the job's is.
    kinds = {record.kind for record in first_records(survey, _SAMPLE_RECORDS) if record.body}
    if kinds & ability.kinds:
        return
    records_may_name_kinds = not job.request.makes_requests and job.request.task == "chat"
    if not kinds and records_may_name_kinds:  # and there is no record to go by
        return
    task: str = job.request.task
    if kinds and job.request.kind not in kinds:
        task = min(kinds)
    raise UsageError(
        f"{job.model.name} is {ability.description}, and cannot do the {task} task. "
        f"{ability.advice}, or choose another model."
    )


def _ability(model: ModelFacts) -> _Ability | None:
    """Returns None if only vLLM can tell what the model can do."""
    config = model.config
    if model.only_scores:
        label_count = len(labels_in(config))
        if label_count > 1:
            description = f"a classifier with {label_count} labels"
            return _Ability({"classify"}, description, "Set request.task: classify")
        advice = "Set request.task: score or classify"
        return _Ability({"classify", *_SCORES}, "a reranker or a classifier", advice)
    if model.only_embeds:
        advice = "Set request.task: embedding"
        return _Ability({"embedding", *_SCORES}, "an embedding model", advice)
    if config.get("model_type") == "whisper":
        return _Ability({"transcription"}, "a speech model", "Set request.task: transcription")
    architectures = " ".join(config.get("architectures") or ())
    may_take_audio = _TAKES_AUDIO.search(" ".join([architectures, *config.keys()]))
    if _WRITES_TEXT.search(architectures) and not may_take_audio:
        impossible = {"transcription"}
        if not model.has_modules:
            impossible |= {"classify", *_SCORES}
        advice = "Use a chat with `choices` and `probabilities`, or request.task: likelihood"
        return _Ability(KINDS.keys() - impossible, "a model that writes text", advice)
    return None
