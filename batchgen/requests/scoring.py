"""Defines requests to a reranker: how well a text suits a query."""

from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import Result
from batchgen.requests.base import (
    PROBE_TEXT,
    Kind,
    UnusableAnswer,
    VllmHandler,
    count_of,
    finite,
    in_order,
    prompt_count,
    require_text,
)

_PROTOCOL = "vllm.entrypoints.pooling.scoring.protocol"
_PARAMETERS = frozenset({"instruction", "max_tokens_per_query", "max_tokens_per_doc"})


class Score(Kind):
    """Its prompt is a pair. In a batch line, either side may be a list."""

    name = "score"
    endpoint = "/score"
    query_key = "text_1"
    prompt_key = "text_2"
    parameters = _PARAMETERS
    vllm = VllmHandler(f"{_PROTOCOL}:ScoreTextRequest", "serving_scores", "__call__")
    # The names that a batch line may give the two sides.
    line_keys: tuple[tuple[str, str], ...] = (
        ("text_1", "text_2"),
        ("queries", "documents"),
        ("queries", "items"),
        ("data_1", "data_2"),
    )

    def prompt_of_field(self, value: Any) -> str:
        return jsontext.as_text(value)

    def prompt_of_line(self, body: JsonObject) -> Any:
        for query_key, text_key in self.line_keys:
            if query_key in body and text_key in body:
                return body.pop(query_key), body.pop(text_key)
        return None

    def build(
        self, prompt: Any, params: JsonObject, system: str | None, images: list[JsonObject]
    ) -> JsonObject:
        query, text = prompt
        require_text(query)
        require_text(text)
        return {self.query_key: query, self.prompt_key: text} | params

    def probes(self, params: JsonObject) -> list[JsonObject]:
        return [{self.query_key: PROBE_TEXT, self.prompt_key: PROBE_TEXT}]

    def pairs(self, body: JsonObject) -> list[tuple[Any, Any]]:
        """Returns each query with its text, or no pairs if the two sides do not go together."""
        queries = body[self.query_key]
        texts = body[self.prompt_key]
        if not isinstance(queries, list):
            queries = [queries]
        elif self.name == "rerank":  # which takes only one query
            return []
        if not isinstance(texts, list):
            texts = [texts]
        if len(queries) == 1:
            queries = queries * len(texts)
        if len(queries) != len(texts):
            return []
        return list(zip(queries, texts, strict=True))

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        count = max(prompt_count(body[self.query_key]), prompt_count(body[self.prompt_key]))
        response = in_order(response, "data", count)
        first, *others = finite(item["score"] for item in response["data"])
        result.score = None if others else first
        result.response = jsontext.dumps(response)
        return result


class Rerank(Score):
    name = "rerank"
    endpoint = "/rerank"
    query_key = "query"
    prompt_key = "documents"
    is_task = False
    parameters = _PARAMETERS | {"top_n"}
    vllm = VllmHandler(f"{_PROTOCOL}:RerankRequest", "serving_scores", "__call__")
    line_keys = (("query", "documents"),)

    def probes(self, params: JsonObject) -> list[JsonObject]:
        return [{self.query_key: PROBE_TEXT, self.prompt_key: [PROBE_TEXT]}]

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        scores = finite(item["relevance_score"] for item in response["results"])
        given = prompt_count(body[self.prompt_key])
        wanted = min(given, count_of(body.get("top_n"), given))
        if len(scores) < wanted:
            raise UnusableAnswer(f"The reply ranks {len(scores)} documents, and not {wanted}.")
        result.score = max(scores)
        result.response = jsontext.dumps(response)
        return result
