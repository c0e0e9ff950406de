"""Splits a cell's number format, such as `"$"#,##0.00;[Red]-0.00`, into its parts."""

import re

_TOKEN = re.compile(
    r'"[^"]*"|\\.|\[[^]]*\]|[_*].|general|am/pm|a/p|上午/下午|y+|m+|d+|h+|s+|.', re.I | re.S
)


def sections(number_format: str) -> list[list[str]]:
    """Returns the tokens for positive numbers, and then any for negative ones, zero and text."""
    token_lists: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            token_lists.append([])
        else:
            token_lists[-1].append(token)
    return token_lists


def literal(token: str) -> str:
    """Returns the text that a token prints. Colours and padding print none."""
    if token.startswith("[$"):  # a currency sign and a locale, as in [$€-407]
        return token[2:-1].partition("-")[0]
    if token.startswith(("[", "_", "*", "@")):
        return ""
    if token.startswith('"'):
        return token[1:-1]
    return token.removeprefix("\\")
