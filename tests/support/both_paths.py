"""Records for holding the direct path against vLLM's serving code, and the means to compare."""

import itertools
import json
from unittest import mock

import batchgen
from tests.support import awkward

_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_PARAMS = [
    {"temperature": 0},
    {"temperature": 0, "max_tokens": 60, "skip_special_tokens": False},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "seed": 7},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "seed": 8},
    {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.1},
    {"logit_bias": {"500": 5}, "bad_words": ["parcel"], "add_special_tokens": True},
    # The first tokens of a vocabulary are special, or are parts of characters.
    {"allowed_token_ids": list(range(280)), "add_special_tokens": False, "max_tokens": 40},
    {"stop": ["in", "s "], "max_tokens": 40},
    {"stop": "er", "include_stop_str_in_output": True, "min_tokens": 6, "max_tokens": 40},
    {"allowed_token_ids": [500, 600, 700, 800], "stop_token_ids": [600]},
    {"n": 3, "seed": 1},
    {
        "allowed_token_ids": [500],
        "repetition_detection": {"max_pattern_size": 2, "min_count": 3},
        "max_tokens": 60,
    },
    {"structured_outputs": {"regex": "Zürich 東京都 🙂|Привет, мир|no"}, "max_tokens": 60},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}},
    {"model": "support"},
]
_OWN_PARAMS = {
    "chat": [{"logprobs": True, "top_logprobs": 2}, {"chat_template_kwargs": {"persona": "Terse"}}],
    "completion": [{"logprobs": 2}, {"max_tokens": None, "stop": "e"}],
}
# The serving code must refuse or serve each of these.
_LEFT_TO_SERVING = [
    {"prompt": "word " * 3000},
    {"prompt": "Rhine", "params": {"temperature": -1}},
    {"prompt": "Rhine", "params": {"max_tokens": 5000}},
    {"prompt": "Rhine", "params": {"max_tokens": 2, "min_tokens": 3}},
    {"prompt": "Rhine", "params": {"structured_outputs": {"regex": "(unclosed"}}},
    {"prompt": "Rhine", "params": {"truncate_prompt_tokens": 2}},
]
LEFT_TO_SERVING = len(_LEFT_TO_SERVING)


def texts(specials):
    return [text for family in awkward.families(1, specials) for text in family]


def records(task, specials, grammars=True):
    """Each text gets plain parameters, and one other set."""
    params = [
        one
        for one in _PARAMS + _OWN_PARAMS[task]
        if grammars or not one.keys() & {"structured_outputs", "response_format"}
    ]
    found = []
    for number, text in enumerate(texts(specials)):
        for own in ({}, params[number % len(params)]):
            own = {"max_tokens": 12, "temperature": 0.5} | own
            model = {"model": own.pop("model")} if "model" in own else {}
            found.append({"prompt": text, "params": own} | model)
    if task == "chat":
        turns = zip(("system", "user", "assistant", "user"), texts(specials), strict=False)
        messages = [{"role": role, "content": text} for role, text in turns]
        found += [{"messages": messages[:end], "params": {"max_tokens": 4}} for end in (2, 4)]
    # Its answer meets the end of the context.
    found.append({"prompt": " ".join(["the"] * 2020), "params": {"max_tokens": 99}})
    return found + _LEFT_TO_SERVING


def weighed(specials):
    """Returns requests that are made of log-probabilities, each with its records."""
    some = [text[-200:] for text in texts(specials)[::4]]
    plain = [{"prompt": f"So: {text}"} for text in some]
    labels = {"choices": ["yes", "yes, but", "東京"], "probabilities": True}
    return [
        ({"task": "likelihood", "continuation": " Zürich 🙂"}, plain),
        (labels, plain),
        (labels | {"task": "completion"}, [{"prompt": f"{text} So:"} for text in some]),
    ]


def chosen(count):
    """Returns records with choices: some decided by the first token, some later, and some cut."""
    sets = [
        ["billing", "delivery", "account", "other"],
        ["positive", "negative", "neutral"],
        ["yes", "yes, but", "no"],
        ["card_arrival", "card_linking", "card_lost", "cash"],
        ["Zürich 東京都 🙂", "Привет, мир", " no"],
    ]
    samplings = [
        {"temperature": 0, "max_tokens": 40},
        {"temperature": 2, "max_tokens": 40},
        {"temperature": 2, "max_tokens": 3, "presence_penalty": 0.5},
    ]
    found = []
    for labels, sampling, number in itertools.product(sets, samplings, range(count)):
        params = sampling | {"structured_outputs": {"choice": labels}}
        if params["temperature"]:
            params["seed"] = len(found)
        found.append({"prompt": f"Parcel {number} is late. Label it:", "params": params})
    return found


def check_choices(engine, folder, count, task):
    """The rows are the same but for their count of tokens. Returns those of the direct path."""
    records = chosen(count)
    direct, served, left = answer(engine, folder, records, task=task)
    assert left == 0
    for record, ours, theirs in zip(records, direct, served, strict=True):
        assert _less_counts(ours) == _less_counts(theirs), (record, ours, theirs)
        assert ours["completion_tokens"] <= theirs["completion_tokens"]
    assert [row["completion_tokens"] for row in direct[: 2 * count]] == [1] * 2 * count
    assert min(row["completion_tokens"] for row in served) > 1
    return direct


def _less_counts(row):
    return row | {"completion_tokens": None, "response": row["response"] | {"usage": None}}


def pairs():
    some = [text[-150:] for text in texts(["[SEP]"]) if text[-150:].strip()]
    found = [{"query": first, "prompt": second} for first, second in itertools.pairwise(some)]
    lists = {"query": some[0], "documents": some[:9], "top_n": 4}
    return [*found, {"url": "/v1/rerank", "body": lists}, {"query": "a", "prompt": "word " * 600}]


def comparable(row):
    """Leaves out what differs between any two runs: times, ids, and what was in the cache."""
    response = json.loads(row["response"] or "{}")
    for key in response.keys() & {"id", "created"}:
        response[key] = len(str(response[key]).partition("-")[0])
    details = response.get("usage", {}).get("prompt_tokens_details") or {}
    details |= {key: type(count) for key, count in details.items()}
    unsteady = dict.fromkeys(["id", "source", "finished_at"])  # an id is the place in a source
    unsteady["cached_tokens"] = type(row["cached_tokens"])
    return row | unsteady | {"response": response}


def answer(engine, folder, records, **request):
    """Returns the rows of each path, and how many records the direct path left to the other."""
    direct = engine.answer(folder / "direct", records, **request)
    with mock.patch.object(engine.engine, "_direct", None):
        served = engine.answer(folder / "served", records, **request)
    assert batchgen.status(folder / "served" / "out").paths.direct == 0
    left = batchgen.status(folder / "direct" / "out").paths.serving
    return [*map(comparable, direct)], [*map(comparable, served)], left
