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
_CONVERTING = {"convert", "hf_overrides", "runner"}


class _Ability(NamedTuple):
    kinds: set[str]
    what: str
    advice: str


def check_task(survey: Survey, model: ModelFacts) -> None:
    job = survey.job
    ability = None if job.engine.args.keys() & _CONVERTING else _ability(model)
    if ability is None or job.request.kind in ability.kinds:
        return
    # Batch lines name their own task.
    kinds = {record.kind for record in first_records(survey, _SAMPLE_RECORDS) if record.body}
    has_own = not job.request.makes_requests and job.request.task == "chat"
    if not kinds & ability.kinds and (kinds or not has_own):
        asked = job.request.task if job.request.kind in kinds or not kinds else min(kinds)
        raise UsageError(
            f"{job.model.name} is {ability.what}, and cannot do the {asked} task. "
            f"{ability.advice}, or choose another model."
        )


def _ability(model: ModelFacts) -> _Ability | None:
    """Returns None for a model of which only vLLM can tell."""
    config = model.config
    if model.only_scores and (labels := len(labels_in(config))) > 1:
        what = f"a classifier with {labels} labels"
        return _Ability({"classify"}, what, "Set request.task: classify")
    if model.only_scores:
        advice = "Set request.task: score or classify"
        return _Ability({"classify", *_SCORES}, "a reranker or a classifier", advice)
    if model.only_embeds:
        advice = "Set request.task: embedding"
        return _Ability({"embedding", *_SCORES}, "an embedding model", advice)
    if config.get("model_type") == "whisper":
        return _Ability({"transcription"}, "a speech model", "Set request.task: transcription")
    names = " ".join(config.get("architectures") or ())
    hears = re.search("audio|speech|asr|omni", " ".join([names, *config]), re.I)
    if re.search("ForCausalLM|LMHeadModel|ForConditionalGeneration", names) and not hears:
        others = {"transcription"} | (set() if model.has_modules else {"classify", *_SCORES})
        advice = "Use a chat with `choices` and `probabilities`, or request.task: likelihood"
        return _Ability(KINDS.keys() - others, "a model that writes text", advice)
    return None
