"""Writes raised and lowered text so that it cannot join the number before it."""

_PLAIN = "0123456789+-\u2212()"
_RAISED = str.maketrans(_PLAIN, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁽⁾")
_LOWERED = str.maketrans(_PLAIN, "₀₁₂₃₄₅₆₇₈₉₊₋₋₍₎")


def superscript(text: str) -> str:
    is_numbers = set(text) <= {*_PLAIN, " ", ","}
    if is_numbers:
        return text.translate(_RAISED)
    if text.strip() in ("st", "nd", "rd", "th", "®", "™", "*"):  # these are clear as they are
        return text
    return f"^({text})"


def subscript(text: str) -> str:
    return text.translate(_LOWERED)
