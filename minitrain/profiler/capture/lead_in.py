"""What an untraced step made before it called the model, told from the counters alone."""

from minitrain.engine import autograd
from minitrain.profiler.capture.open_step import OpenStep

_LARGER = 1.25


class LeadIn:
    def __init__(self, live_bytes: int) -> None:
        self._began_with, self._first_node = live_bytes, autograd.next_node_number()
        self._usual: tuple[int, int] | None = None  # the latest train step's gain, and its batch

    def next_step(self, ended: OpenStep, live_bytes: int) -> None:
        if ended.live_at_call is not None:
            self._usual = ended.live_at_call - self._began_with, ended.batch("train")[0]
        self._began_with, self._first_node = live_bytes, autograd.next_node_number()

    def split(self, step: OpenStep, batch: int) -> tuple[int, int]:
        """Its inputs, and how much more it made than the train step before."""
        if step.live_at_call is None:
            return batch, 0
        gained = step.live_at_call - self._began_with
        inputs = max(batch, min(step.loaded_bytes, gained))
        usual, usual_batch = self._usual or (gained, 0)
        if batch > _LARGER * usual_batch or step.first_nodes[:1] != [self._first_node]:
            return inputs, 0  # it may be a teacher's larger output, or another network's graph
        return inputs, max(0, gained - usual)
