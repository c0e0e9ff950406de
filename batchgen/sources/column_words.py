"""Tells a column's name from a record, in a file of one column whose name the job does not give."""

import re

_WORDS = frozenset(
    """
    abstract address answer article body caption category chat city claim client code column
    comment company complaint content context conversation country customer data description
    detail dialogue doc document email english entry example feedback field file full headline idea
    image input instruction issue item keyword label line link message name note original paragraph
    passage path phrase post problem product prompt queries query question quote raw remark reply
    request response review sample search sentence snippet source statement story string subject
    summary support survey task term text theme ticket title topic transcript tweet url user
    utterance value word
    """.split()  # noqa: SIM905
)
_IDENTIFIER = re.compile(r"[^\W\d]\w*_\w+|[a-z]+([A-Z][a-z]+)+")
_MIN_SENTENCE_WORDS = 3


def looks_like_name(line: str, below: list[str]) -> bool:
    """A name is made of words that columns are usually called, or is unlike all the lines below."""
    line = line.strip()
    if _has_usual_words(line):
        return 2 * sum(map(_has_usual_words, below)) <= len(below)
    if not below:
        return False
    if _IDENTIFIER.fullmatch(line):
        return all(len(text.split()) > 1 for text in below)
    return line.isalpha() and all(len(text.split()) >= _MIN_SENTENCE_WORDS for text in below)


def _has_usual_words(line: str) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", line.strip())
    words = re.split(r"[\s_-]+", spaced.lower())
    return all(word in _WORDS or word.removesuffix("s") in _WORDS for word in words)
