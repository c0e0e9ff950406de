import pytest

from batchgen.errors import UsageError
from tests.programs.support import Engines
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of

MESSAGES = [
    {"role": "system", "content": "Answer in {{ lang }}."},
    "history",
    {"role": "user", "content": "{{ question }}"},
]
EARLIER = [{"role": "user", "content": "{{ lang }}"}, {"role": "assistant", "content": "Ja"}]


def test_turns_are_templates_and_a_history_is_not(tmp_path):
    histories = [EARLIER, [], None, ["Hallo"]]
    records = [{"Lang": "German", "question": "Why?", "history": one} for one in histories]
    job = make_job(tmp_path, records, request={"messages": MESSAGES}, optimize={"order": False})
    submit(job, engines := Engines())
    system, asked = (
        {"role": "system", "content": "Answer in German."},
        {"role": "user", "content": "Why?"},
    )
    assert [body["messages"] for body in engines.bodies] == [
        [system, *EARLIER, asked],
        [system, asked],
    ]
    assert [row["error_code"] for row in rows_of(job)] == [
        None,
        None,
        "missing_field",
        "bad_request",
    ]


def test_a_history_in_a_cell(tmp_path):
    (tmp_path / "in.csv").write_text(f'lang,question,history\nde,a,"{EARLIER}"\nde,b,\n')
    job = make_job(tmp_path, input="in.csv", request={"messages": MESSAGES})
    submit(job, engines := Engines())
    assert sorted(len(body["messages"]) for body in engines.bodies) == [2, 4]


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        ({"messages": MESSAGES, "system": "x"}, "takes the place of `system`"),
        ({"messages": [{"role": "human", "content": "x"}]}, "neither an expression nor a turn"),
        ({"messages": ["{{ history }}"]}, "with no braces"),
        ({"messages": [{"role": "user", "content": "{{ qestion }}"}]}, "Did you mean `question`"),
        ({"messages": [{"role": "user", "content": "{question}"}]}, "would be sent as it stands"),
    ],
)
def test_mistakes_are_named(tmp_path, request_, said):
    with pytest.raises(UsageError, match=said):
        submit(make_job(tmp_path, [{"question": "Why?"}], request=request_), pytest.fail)
