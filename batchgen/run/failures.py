"""Says which records have failed when a job stops for that, though they are in no part yet."""

from collections import Counter

from batchgen.errors import LimitError, listed
from batchgen.state import journal, parts
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.tally import Tally


def journalled_failures(output: Output, ledger: Ledger) -> Tally:
    failures = Tally()
    unpublished = ledger.pending.keys() - ledger.parts.keys()
    for name in unpublished.intersection(journal.tasks_in(output)):
        rows = journal.rows_in(output, ledger.pending[name])
        failed_rows = rows.filter(rows["error_code"].is_valid())
        failures.add(parts.tally_of(failed_rows))
    return failures


def name_causes(error: LimitError, tally: Tally) -> None:
    """Lists the error codes under the first line of the message, the commonest first."""
    causes = []
    for code, count in Counter(tally.errors).most_common():
        example = " ".join(tally.examples[code].message.split())
        causes.append(f"{count:,} {code}, such as: {example}")
    first_line, _, advice = str(error).partition("\n")
    sections = [first_line, listed(causes), advice]
    error.args = ("\n".join(section for section in sections if section),)
