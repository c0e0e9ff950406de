"""Seeded texts whose shared prefixes end where a tokenizer is most likely to be fooled."""

import os
import random

_PIECES = [
    *("the", " parcel", " internationalization", " don't", " I'll", "Refund", " snake_case"),
    *("1", " 2026", "31415926", " 3.50", ",000", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t"),
    *(".", "...", "?!", " --", "://", '"', " <", "|>", "\u00a0", "\u200b", "\u3000"),
    *(" café", "e\u0301", " Straße", " İ", " ΟΔΟΣ", " Привет", " مرحبا", " नमस्ते", "สวัสดี"),
    *("東京都", "。", " 한국어", "ﬁ", "½", "👩\u200d👩\u200d👧", "🙂"),
]
# Each pair is one word, number, run of spaces or character, which the prefix ends inside.
_SEAMS = [
    *((" inter", "national"), (" 1234", "5678"), ("a  ", "  b"), ("a\n", "\nb"), (" don", "'t")),
    *((" cafe", "\u0301"), ("東京", "都"), (" При", "вет"), ("a.", ".."), ("👩\u200d", "👧")),
]


def text(dice, pieces, specials=()):
    return "".join(dice.choices([*_PIECES, *specials], k=pieces))


def families(seed, specials, members=4):
    """Returns lists of texts. Those in a list share a long prefix, and go on in different ways."""
    dice = random.Random(seed)
    inside_specials = [(token[:cut], token[cut:]) for token in specials for cut in (1, -1, 99)]
    found = []
    for end, rest in _SEAMS + inside_specials:
        prefix = text(dice, dice.randint(60, 80), specials) + end
        endings = [rest, "", *(text(dice, 1, specials) for _ in range(members - 2))]
        found.append([prefix + one + text(dice, 3 * bool(one)) for one in endings])
        assert os.path.commonprefix(found[-1]) == prefix  # noqa: RUF071
    return found
