"""Holds the replies of a task's programs, from earlier rounds and for later ones."""

from collections.abc import Collection

import msgspec

from batchgen.programs.saved_calls import RUN_PREFIX, Outcome
from batchgen.state import replies
from batchgen.state.documents import Round
from batchgen.state.output import Output
from batchgen.state.replies import RecordReplies, TaskReplies

_decode_outcome = msgspec.json.Decoder(Outcome).decode


class KeptReplies:
    """They are held packed, since all of a task's may take far more memory than its rows."""

    def __init__(self, output: Output, task: str) -> None:
        self._output = output
        self._task = task
        self._earlier: TaskReplies = {}
        self._asks_again_if_cut = False
        self._new: TaskReplies = {}
        self.size = 0  # in bytes

    def load_for(self, retry: Round, positions: Collection[int]) -> None:
        if retry.selection.fresh:
            return
        self._earlier = replies.load(self._output, self._task, retry.number, positions)
        self._asks_again_if_cut = retry.selection.truncated
        self.size += sum(map(len, self._earlier.values()))

    def of_earlier_rounds(self, position: int) -> RecordReplies:
        if position not in self._earlier:
            return {}
        earlier = replies.unpacked(self._earlier[position])
        if self._asks_again_if_cut:
            return {key: text for key, text in earlier.items() if not _decode_outcome(text).is_cut}
        return earlier

    def add(self, position: int, calls: dict[str, str]) -> None:
        """Takes a finished record's calls. A retry makes failed requests and `model.run` anew."""
        earlier = self.of_earlier_rounds(position)
        new = {}
        for key, text in calls.items():
            is_new_outcome = key not in earlier and not key.startswith(RUN_PREFIX)
            if is_new_outcome and _is_answer(text):
                new[key] = text
        if new:
            self._new[position] = replies.packed(new)
            self.size += len(self._new[position])

    def of_this_round(self) -> TaskReplies:
        return self._new


def _is_answer(text: str) -> bool:
    try:
        return _decode_outcome(text).answer is not None
    except msgspec.ValidationError:  # a result of `model.run` with no prefix, which is never used
        return False
