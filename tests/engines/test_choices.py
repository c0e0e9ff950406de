"""When an answer's tokens decide its label."""

import pytest

from batchgen.engines.vllm.direct.choices import Choices, ChoiceWatcher, Vocabulary

PIECES = [b"", b"</s>", b"yes", b"no", b"ye", b"not", b"maybe", b"no"]
PIECES += [bytes([byte]) for byte in range(256)]


def choices(*labels):
    return Choices(labels, Vocabulary(PIECES))


def test_every_token_that_begins_a_label_may_come_first():
    found = [PIECES[token] for token in choices("yes", "no", "é").first_tokens]
    assert sorted(found) == [b"n", b"no", b"no", b"y", b"ye", b"yes", b"\xc3"]


@pytest.mark.parametrize(
    ("written", "max_tokens", "label"),
    [
        (b"y", 4, "yes"),
        (b"y", 3, None),  # "y", "e", "s" would be cut before its end
        (b"yes", 2, "yes"),
        (b"yes", 1, None),
        (b"no", 9, None),
        (b"not", 9, "not yet"),
        (b"maybe", 9, None),
    ],
)
def test_a_label_is_decided_if_no_other_fits_and_it_cannot_be_cut(written, max_tokens, label):
    assert choices("yes", "no", "not yet", "yes").label(written, 1, max_tokens) == label


@pytest.mark.parametrize(
    ("labels", "max_tokens", "usually", "always"),
    [
        (["yes", "no"], 4, True, True),
        (["yes", "no"], 2, True, False),
        (["yes", "no"], 1, False, False),
        (["yes", "no", "not", "maybe"], 9, True, False),
        (["card a", "card b", "yes"], 9, False, False),
    ],
)
def test_one_step_is_tried_where_it_is_likely_to_do(labels, max_tokens, usually, always):
    assert choices(*labels).first_token_usually_decides(max_tokens) == usually
    assert choices(*labels).first_token_always_decides(max_tokens) == always


@pytest.mark.parametrize(("count", "is_tried"), [(1024, True), (1025, False)])
def test_no_more_tokens_are_allowed_than_the_gpu_runner_takes(count, is_tried):
    labels = [f"{number:04}" for number in range(count)]
    many = Choices(labels, Vocabulary([label.encode() for label in labels]))
    assert many.first_token_usually_decides(9) == is_tried


def test_a_watcher_waits_until_a_shorter_label_is_passed():
    no, t, end = (PIECES.index(piece) for piece in (b"no", b"t", b"</s>"))
    longer, shorter = (ChoiceWatcher(choices("no", "not yet"), 9) for _ in range(2))
    assert [longer.update([no], False), longer.update([t], False)] == [None, "not yet"]
    assert [shorter.update([no], False), shorter.update([end], True)] == [None, None]
