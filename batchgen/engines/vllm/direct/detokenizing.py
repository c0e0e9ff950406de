"""Turns an answer's tokens into the text that vLLM would have built one token at a time."""

from typing import Any

import msgspec
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

# A token's text may depend on those before it, as a word's leading space does.
_CONTEXT_TOKENS = 8
_BROKEN_CHARACTER = "\ufffd"


class Detokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._decode = tokenizer.backend_tokenizer.decode

    def text(self, request: Any, tokens: list[int], ends_in_stop_token: bool) -> str:
        """Decodes the answer in one call where that is exact, and otherwise token by token."""
        params = request.sampling_params
        context, context_text = self._context(request)
        if context_text and (params.skip_special_tokens or params.spaces_between_special_tokens):
            hides_last = ends_in_stop_token and not params.include_stop_str_in_output
            shown = tokens[:-1] if hides_last else tokens
            whole: str = self._decode(context + shown, params.skip_special_tokens)
            if _BROKEN_CHARACTER not in whole and whole.startswith(context_text):
                return whole[len(context_text) :]
        stream = self.stream(request)
        stream.update(tokens, ends_in_stop_token)
        return str(stream.output_text)

    def stream(self, request: Any) -> Any:
        """Returns vLLM's own detokenizer, which has read no more of the prompt than it needs."""
        context, _ = self._context(request)
        shortened = msgspec.structs.replace(request, prompt_token_ids=context)
        return IncrementalDetokenizer.from_new_request(self._tokenizer, shortened)

    def _context(self, request: Any) -> tuple[list[int], str]:
        """Returns the prompt's last tokens and their text.

        If those give no text, or a broken character, it returns all of the tokens and no text.
        """
        last_tokens = request.prompt_token_ids[-_CONTEXT_TOKENS:]
        text = self._decode(last_tokens, request.sampling_params.skip_special_tokens)
        if text and _BROKEN_CHARACTER not in text:
            return last_tokens, text
        return request.prompt_token_ids, ""
