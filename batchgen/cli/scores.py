"""Words the scores of `compare --gold` for a person."""

from batchgen.cli.text import money, one_line, plain, table
from batchgen.results.scoring import JobScore, Scores

_WIDEST_CONFUSION = 12


def scores_text(scores: Scores) -> str:
    ranked = sorted(scores.gold, key=lambda one: -one.accuracy)
    names = _names(ranked)
    rows = [["job", "accuracy", "95% interval", "right", "not ok", "tokens", "GPU hours", "cost"]]
    rows += [[name, *_figures(one)] for name, one in zip(names, ranked, strict=True)]
    used = [at for at in range(len(rows[0])) if any(row[at] != "-" for row in rows[1:])]
    lines = [*table([[row[at] for at in used] for row in rows], str.rjust), ""]
    for name, one in zip(names, ranked, strict=True):
        if (found := one.against_best) and found.shared:
            verdict = "within chance" if found.within_chance else "more than chance"
            lines.append(
                f"The difference between {names[0]} and {name} is {verdict} "
                f"(p = {found.p_value:.2g}). Right in only one: "
                f"{found.only_best_right:,} against {found.only_this_right:,}."
            )
    for name, one in zip(names, ranked, strict=True):
        lines += ["", f"== {name}", *_details(one)]
    lines += [f"Warning: {warning}" for warning in scores.warnings]
    return plain("\n".join(lines).replace("\n\n\n", "\n\n"))


def _names(scores: list[JobScore]) -> list[str]:
    """Trials of one job file are told apart by their folders."""
    ways = (
        [one.job for one in scores],
        [one.output.rpartition("/")[2] for one in scores],
        [one.output for one in scores],
    )
    return next((names for names in ways if len(set(names)) == len(names)), ways[-1])


def _figures(one: JobScore) -> list[str]:
    return [
        f"{one.accuracy:.1%}",
        f"{one.low:.1%} to {one.high:.1%}",
        f"{one.right:,} of {one.records:,}",
        f"{one.not_ok:,}" if one.not_ok else "-",
        f"{one.tokens.prompt + one.tokens.completion:,}",
        f"{one.gpu_hours:,.3f}" if one.gpu_hours else "-",
        "-" if one.cost is None else money(one.cost),
    ]


def _details(one: JobScore) -> list[str]:
    lines = [f"Left out, with no right answer given: {one.unlabelled:,}"] * bool(one.unlabelled)
    if one.lost:
        lines.append(f"Lost in an earlier step, and counted as wrong: {one.lost:,}")
    if one.labels:
        rows = [
            [
                x.label,
                f"{x.records:,}",
                "-" if x.precision is None else f"{x.precision:.1%}",
                f"{x.recall:.1%}",
            ]
            for x in one.labels
        ]
        lines += table([["label", "records", "precision", "recall"], *rows], str.rjust)
    if one.confusion and len(one.confusion) <= _WIDEST_CONFUSION:
        counts = [[gold, *(f"{n:,}" for n in row.values())] for gold, row in one.confusion.items()]
        lines += [
            "",
            *table([["right \\ answer", *one.confusion[counts[0][0]]], *counts], str.rjust),
        ]
    lines += ["", "Mistakes, such as:"] * bool(one.mistakes)
    for wrong in one.mistakes:
        lines.append(one_line(f"  {wrong.id}: `{wrong.answer}`, and not `{wrong.gold}`"))
        lines += [one_line(f"    {wrong.input}")] * bool(wrong.input)
    return lines
