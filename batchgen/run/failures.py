"""Says which records have failed when a job stops for that, though they are in no part yet."""

from batchgen.errors import LimitError, listed
from batchgen.state import journal, parts
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.tally import Tally


def journalled_failures(output: Output, ledger: Ledger) -> Tally:
    found = Tally()
    for name in set(journal.tasks_in(output)) & ledger.pending.keys() - ledger.parts.keys():
        rows = journal.rows_in(output, ledger.pending[name])
        found.add(parts.tally_of(rows.filter(rows["error_code"].is_valid())))
    return found


def name_causes(error: LimitError, tally: Tally) -> None:
    causes = (
        f"{count:,} {code}, such as: {' '.join(tally.examples[code].message.split())}"
        for code, count in sorted(tally.errors.items(), key=lambda pair: -pair[1])
    )
    reached, _, advice = str(error).partition("\n")
    error.args = ("\n".join(filter(None, [reached, listed(causes), advice])),)
