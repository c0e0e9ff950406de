"""Tells a request's real parameters from typos, which most servers ignore without a word."""

import difflib
import functools
import re

from batchgen.requests.base import Kind
from batchgen.requests.kinds import KINDS
from batchgen.requests.vllm_parameters import VLLM_PARAMETERS

# These are OpenAI's, and those of SGLang, llama.cpp, TGI, Ollama, Mistral and the large hosts.
_ELSEWHERE = """
audio best_of cache_prompt custom_params do_sample dry_allowed_length dry_base dry_multiplier
dry_penalty_last_n dry_sequence_breakers dynatemp_exponent dynatemp_range ebnf enable_thinking
extra_body function_call functions grammar guided_choice guided_decoding_backend guided_grammar
guided_json guided_regex guided_whitespace_pattern id_slot input_type inputs json_schema keep_alive
logits_processors lora_path max_tool_calls metadata min_keep min_new_tokens mirostat mirostat_eta
mirostat_tau modalities models n_keep n_predict n_probs no_repeat_ngram_size no_stop_trim normalize
num_ctx num_predict options output_dimension output_dtype prediction prompt_cache_key
prompt_cache_retention provider random_seed reasoning_budget reasoning_format regex repeat_last_n
repeat_penalty return_documents return_hidden_states safe_prompt safety_identifier samplers
sampling_seed separate_reasoning service_tier stop_regex stop_sequences store stream_reasoning texts
tfs_z think thinking thinking_budget top_a top_logprobs_num top_n top_n_sigma transforms truncate
typical_p verbosity web_search_options xtc_probability xtc_threshold
"""
KNOWN_PARAMETERS = VLLM_PARAMETERS.union(
    _ELSEWHERE.split(), *(kind.parameters for kind in KINDS.values())
)
# vLLM's name for a thing, and what other servers and libraries call it.
_OTHER_NAMES = {
    "max_tokens": "max_new_tokens max_output_tokens max_gen_len max_length max_len n_predict "
    "num_predict max_tokens_to_sample",
    "min_tokens": "min_new_tokens",
    "n": "num_return_sequences candidate_count",
    "repetition_penalty": "repeat_penalty",
    "seed": "random_seed sampling_seed",
    "stop": "stop_sequences stop_sequence stop_strings stop_words",
    "structured_outputs": "json_schema regex grammar ebnf",
    "temperature": "temp do_sample",
    "tool_choice": "function_call",
    "tools": "functions",
    "chat_template_kwargs": "enable_thinking",
}
_MIN_SIMILARITY = 0.85
_MAX_EXTRA_LETTERS = 2
_MIN_LETTERS_FOR_TYPO = 4


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _vllm_names() -> dict[str, str]:
    """Maps the letters of each other name to vLLM's name."""
    by_letters = {}
    for vllm_name, other_names in _OTHER_NAMES.items():
        for name in other_names.split():
            by_letters[_letters(name)] = vllm_name
    return by_letters


_VLLM_NAMES = _vllm_names()
_SPELLINGS = {_letters(name): name for name in sorted(KNOWN_PARAMETERS)}


@functools.lru_cache(maxsize=1024)
def meant_by(name: str, vllm_kind: Kind | None = None) -> str | None:
    """Returns the parameter that `name` was probably meant to be, or None if it seems right.

    Give `vllm_kind` for a request that goes to vLLM. Another server's name for one of vLLM's
    parameters, such as `n_predict`, is then a mistake too.
    """
    letters = _letters(name[:100])
    if name in KNOWN_PARAMETERS:
        is_ignored = vllm_kind is not None and name not in VLLM_PARAMETERS | vllm_kind.parameters
        return _VLLM_NAMES.get(letters) if is_ignored else None
    if meant := _VLLM_NAMES.get(letters) or _SPELLINGS.get(letters):
        return meant
    # With a whole word more, as in `repetition_penalty_range`, it is a parameter of its own.
    candidates = [known for known in _SPELLINGS if len(letters) <= len(known) + _MAX_EXTRA_LETTERS]
    near = difflib.get_close_matches(letters, candidates, n=1, cutoff=_MIN_SIMILARITY)
    near += [known for known in _SPELLINGS if _is_one_typo(letters, known)]
    return _SPELLINGS[near[0]] if near else None


def _is_one_typo(typed: str, known: str) -> bool:
    """Finds a wrong letter or two swapped ones, which `difflib` misses in a short name."""
    if len(typed) != len(known) or len(known) < _MIN_LETTERS_FOR_TYPO:
        return False
    wrong_letters = sum(a != b for a, b in zip(typed, known, strict=True))
    is_swap = wrong_letters == 2 and sorted(typed) == sorted(known)
    return wrong_letters == 1 or is_swap
