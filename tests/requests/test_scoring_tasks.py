"""What the scoring tasks do before and after the engine."""

import json

import pytest

from batchgen.engines import Engine, models
from batchgen.errors import UsageError
from batchgen.preflight.abilities import check_task
from batchgen.state.tables import SCORE_COLUMNS
from batchgen.survey.survey import Survey, survey_input
from tests.support.in_process import retry, submit
from tests.support.jobs import make_job, rows_of
from tests.support.offline import CHAT_MODEL, EMBEDDING_MODEL, RERANKER, SPEECH_MODEL

RECORD = {"prompt": "a", "query": "b", "continuation": "c", "audio": "data:,"}
ABLE = {
    CHAT_MODEL: {"chat", "completion", "likelihood", "embedding"},
    EMBEDDING_MODEL: {"embedding", "score"},
    RERANKER: {"score", "classify"},
    SPEECH_MODEL: {"transcription"},
}


@pytest.mark.parametrize("model", ABLE)
def test_a_model_that_cannot_do_the_task_is_refused(tmp_path, model):
    for task in set().union(*ABLE.values()):
        job = make_job(tmp_path, [RECORD], model=model, request={"task": task})
        # A later step of a chain has no files yet.
        for survey in (survey_input(job), Survey(job, [])):
            if task in ABLE[model]:
                check_task(survey, models.look_up(job))
            elif survey.files or task != "chat":
                with pytest.raises(UsageError, match=f"cannot do the {task} task"):
                    check_task(survey, models.look_up(job))


@pytest.mark.parametrize(
    ("sections", "says"),
    [
        ({"request": {"query": "a"}}, "`task: score`"),
        ({"request": {"probabilities": True}}, "needs `choices`"),
        ({"request": {"task": "score", "query": "{{ qury }}"}}, "request.query uses the field"),
        ({"request": {"task": "likelihood", "continuation": "{{"}}, "request.continuation is not"),
        ({"request": {"task": "transcription", "audio_field": "a"}}, "request.audio_field uses"),
        (
            {
                "request": {"task": "likelihood"},
                "engine": {"type": "sagemaker", "endpoint_name": "e"},
            },
            "no route",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, sections, says):
    with pytest.raises(UsageError, match=says):
        submit(make_job(tmp_path, [RECORD], **sections))


def test_pairs_are_merged_and_retried_as_other_requests_are(tmp_path):
    sent, broken = [], {"c"}

    class Scoring(Engine):
        async def send(self, request):
            sent.append(text := request.body["text_2"])
            return {} if text in broken else {"data": [{"score": len(request.body["text_1"])}]}

    records = [
        {"query": q, "text": t} for q, t in [("a", "b"), ("aa", "b"), ("a", "b"), ("a", "c")]
    ]
    job = make_job(tmp_path, records, request={"task": "score"}, retry={"max_attempts": 1})
    submit(job, Scoring)
    broken.clear()
    retry(job, Scoring)
    assert [(row["score"], row["round"]) for row in rows_of(job)] == [
        (1, 0),
        (2, 0),
        (1, 0),
        (1, 1),
    ]
    assert sent.count("b") == 2 and set(SCORE_COLUMNS) < rows_of(job)[0].keys()


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("audio/transcriptions", {"file_url": "/etc/passwd"}),
        ("responses", {"input": [{"content": [{"image_url": "/etc/passwd"}]}]}),
        ("responses", {"input": [{"output": [{"file_url": "http://127.0.0.1:9/"}]}]}),
        ("score", {"text_1": "a", "text_2": {"content": [{"image_url": {"url": "/etc/a"}}]}}),
        ("rerank", {"query": "a", "documents": [[{"content": [{"video_url": {"url": "/a"}}]}]]}),
    ],
)
def test_no_kind_of_line_reaches_a_file_that_is_not_allowed(tmp_path, url, body):
    submit(job := make_job(tmp_path, [{"url": f"/v1/{url}", "body": body}]))
    assert "input.media_paths" in rows_of(job)[0]["error_message"]


def test_a_response_goes_to_a_server_under_openais_names(tmp_path, server):
    said = [{"type": "message", "content": [{"type": "output_text", "text": '{"a": 1}'}]}]
    reply = {
        "status": "completed",
        "output": said,
        "usage": {"input_tokens": 5, "output_tokens": 3},
    }
    server.script = lambda body, tries: reply
    held = {"type": "json_schema", "name": "a", "schema": {"required": ["b"]}, "strict": True}
    bodies = [{"input": "one", "max_output_tokens": 20}, {"input": "two", "text": {"format": held}}]
    job = make_job(
        tmp_path,
        [{"url": "/v1/responses", "body": body} for body in bodies],
        engine={"type": "openai", "base_url": server.url},
        request={"params": {"max_tokens": 99, "temperature": 0}, "system": "Be brief."},
    )
    summary = submit(job, None)
    usual = {"model": "m", "instructions": "Be brief.", "max_output_tokens": 99, "temperature": 0}
    assert sorted(server.bodies, key=lambda body: body["input"]) == [usual | b for b in bodies]
    first, second = rows_of(job)
    assert (first["text"], json.loads(first["response"])) == ('{"a": 1}', reply)
    assert (second["error_code"], summary.tokens.completion) == ("bad_output", 6)
