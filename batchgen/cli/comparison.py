"""Words a comparison of two jobs for a person."""

from batchgen.cli.text import money, one_line, plain, table
from batchgen.results.comparing import Comparison, Side


def comparison_text(found: Comparison) -> str:
    a, b = _facts(found.a), _facts(found.b)
    rows = [[label, a[label], b[label]] for label in a if (a[label], b[label]) != ("-", "-")]
    lines = [*table([["", "A", "B"], *rows], str.ljust), ""]
    if found.agreement is not None:
        agree = f"{found.agree:,} of the {found.compared:,} records that are ok in both"
        lines.append(f"The answers agree on {agree} ({found.agreement:.1%}).")
    elif not found.shared:
        lines.append("No id is in both jobs. Records with no id match only if they share a file.")
    if others := found.shared - found.compared:
        lines.append(f"Records that are not ok in one job or both: {others:,}")
    if found.mean_score_difference is not None:
        lines.append(f"Scores differ by {found.mean_score_difference:.4g} on average.")
    if found.mean_cosine is not None:
        lines.append(f"The vectors' cosine is {found.mean_cosine:.4f} on average.")
    for name, side in (("A", found.a), ("B", found.b)):
        if side.only:
            examples = ", ".join(side.only_examples)
            lines.append(f"Records only in {name}: {side.only:,}, such as {examples}")
        if side.state in ("running", "interrupted"):
            lines.append(f"Warning: {name} is not finished; only its published rows are compared.")
    if found.confusion:
        counts = [[a, *(f"{n:,}" for n in row.values())] for a, row in found.confusion.items()]
        lines += ["", *table([["A \\ B", *found.confusion], *counts], str.rjust)]
    if found.examples:
        lines += ["", "Examples that differ:"]
    for one in found.examples:
        lines += [f"  {one.id}", f"    A: {one_line(one.a)}", f"    B: {one_line(one.b)}"]
    return plain("\n".join(lines))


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
