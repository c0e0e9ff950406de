"""Words the scores of `compare --gold` for a person."""

from batchgen.cli.text import confusion_table, money, one_line, plain, table
from batchgen.results.scoring import JobScore, Scores

_MAX_CONFUSION_LABELS = 12


def scores_text(scores: Scores) -> str:
    ranked = sorted(scores.gold, key=lambda score: -score.accuracy)
    names = _names(ranked)
    lines = [*_ranking_table(names, ranked), ""]
    for name, score in zip(names, ranked, strict=True):
        difference = score.against_best
        if difference and difference.shared:
            verdict = "within chance" if difference.within_chance else "more than chance"
            lines.append(
                f"The difference between {names[0]} and {name} is {verdict} "
                f"(p = {difference.p_value:.2g}). Only {names[0]} is right on "
                f"{difference.only_best_right:,} of the records, and only {name} on "
                f"{difference.only_this_right:,}."
            )
    for name, score in zip(names, ranked, strict=True):
        lines += ["", f"== {name}", *_details(score)]
    lines += [f"Warning: {warning}" for warning in scores.warnings]
    # An empty section leaves two blank lines in a row.
    return plain("\n".join(lines).replace("\n\n\n", "\n\n"))


def _names(scores: list[JobScore]) -> list[str]:
    """Trials of one job file have the same name, and are told apart by their folders."""
    jobs = [score.job for score in scores]
    folders = [score.output.rpartition("/")[2] for score in scores]
    for names in (jobs, folders):
        if len(set(names)) == len(names):
            return names
    return [score.output for score in scores]


def _ranking_table(names: list[str], scores: list[JobScore]) -> list[str]:
    """Leaves out the columns in which no job has a value."""
    rows = [["job", "accuracy", "95% interval", "right", "not ok", "tokens", "GPU hours", "cost"]]
    for name, score in zip(names, scores, strict=True):
        rows.append([name, *_figures(score)])
    columns = []
    for header, *cells in zip(*rows, strict=True):
        if any(cell != "-" for cell in cells):
            columns.append([header, *cells])
    return table(list(zip(*columns, strict=True)), str.rjust)


def _figures(score: JobScore) -> list[str]:
    return [
        f"{score.accuracy:.1%}",
        f"{score.low:.1%} to {score.high:.1%}",
        f"{score.right:,} of {score.records:,}",
        f"{score.not_ok:,}" if score.not_ok else "-",
        f"{score.tokens.prompt + score.tokens.completion:,}",
        f"{score.gpu_hours:,.3f}" if score.gpu_hours else "-",
        "-" if score.cost is None else money(score.cost),
    ]


def _details(score: JobScore) -> list[str]:
    lines = []
    if score.unlabelled:
        lines.append(f"Left out, with no right answer given: {score.unlabelled:,}")
    if score.lost:
        lines.append(f"Lost in an earlier step, and counted as wrong: {score.lost:,}")
    if score.labels:
        rows = [["label", "records", "precision", "recall"]]
        for label in score.labels:
            precision = "-" if label.precision is None else f"{label.precision:.1%}"
            rows.append([label.label, f"{label.records:,}", precision, f"{label.recall:.1%}"])
        lines += table(rows, str.rjust)
    if score.confusion and len(score.confusion) <= _MAX_CONFUSION_LABELS:
        lines += ["", *confusion_table("right \\ answer", score.confusion)]
    if score.mistakes:
        lines += ["", "Mistakes, such as:"]
    for mistake in score.mistakes:
        answers = f"answered `{mistake.answer}`, expected `{mistake.gold}`"
        lines.append(one_line(f"  {mistake.id}: {answers}"))
        if mistake.input:
            lines.append(one_line(f"    {mistake.input}"))
    return lines
