"""Words a comparison of two jobs for a person."""

from batchgen.cli.text import confusion_table, money, one_line, plain, table
from batchgen.results.comparing import Comparison, Side


def comparison_text(comparison: Comparison) -> str:
    lines = [*_side_by_side(comparison), "", *_agreement_lines(comparison)]
    for name, side in (("A", comparison.a), ("B", comparison.b)):
        if side.only:
            examples = ", ".join(side.only_examples)
            lines.append(f"Records only in {name}: {side.only:,}, such as {examples}")
        if side.state in ("running", "interrupted"):
            lines.append(f"Warning: {name} is not finished; only its published rows are compared.")
    if comparison.confusion:
        lines += ["", *confusion_table("A \\ B", comparison.confusion)]
    if comparison.examples:
        lines += ["", "Examples that differ:"]
    for example in comparison.examples:
        lines.append(f"  {example.id}")
        lines.append(f"    A: {one_line(example.a)}")
        lines.append(f"    B: {one_line(example.b)}")
    return plain("\n".join(lines))


def _side_by_side(comparison: Comparison) -> list[str]:
    a = _facts(comparison.a)
    b = _facts(comparison.b)
    rows = [["", "A", "B"]]
    for label in a:
        if a[label] != "-" or b[label] != "-":
            rows.append([label, a[label], b[label]])
    return table(rows, str.ljust)


def _agreement_lines(comparison: Comparison) -> list[str]:
    lines = []
    if comparison.agreement is not None:
        agree = f"{comparison.agree:,} of the {comparison.compared:,} records that are ok in both"
        lines.append(f"The answers agree on {agree} ({comparison.agreement:.1%}).")
    elif not comparison.shared:
        lines.append("No id is in both jobs. Records with no id match only if they share a file.")
    if not_ok := comparison.shared - comparison.compared:
        lines.append(f"Records that are not ok in one job or both: {not_ok:,}")
    if comparison.mean_score_difference is not None:
        lines.append(f"Scores differ by {comparison.mean_score_difference:.4g} on average.")
    if comparison.mean_cosine is not None:
        lines.append(f"The vectors' cosine is {comparison.mean_cosine:.4f} on average.")
    return lines


def _facts(side: Side) -> dict[str, str]:
    return {
        "job": side.name,
        "model": side.model,
        "records": f"{side.records.ok:,} of {side.records.total:,} ok",
        "prompt tokens": f"{side.tokens.prompt:,}",
        "completion tokens": f"{side.tokens.completion:,}",
        "GPU hours": f"{side.gpu_hours:,.3f}" if side.gpu_hours else "-",
        "cost": "-" if side.cost is None else money(side.cost),
    }
