"""What an untraced step made before it called the model, told from the counters alone."""

from minitrain.engine import autograd
from minitrain.profiler.capture.phases import OpenStep


class LeadIn:
    def __init__(self, live_bytes: int) -> None:
        self._began_with, self._first_node = live_bytes, autograd.next_node_number()
        self._usual: tuple[int, int] | None = None  # the latest train step's gain, and its batch

    def next_step(self, ended: OpenStep, live_bytes: int) -> None:
        if ended.live_at_call is not None:
            self._usual = ended.live_at_call - self._began_with, ended.batch("train")[0]
        self._began_with, self._first_node = live_bytes, autograd.next_node_number()

    def split(self, step: OpenStep, batch: int) -> tuple[int, int]:
        """Its inputs, and what it has beyond the usual, such as a copy of the best weights."""
        if step.live_at_call is None:
            return batch, 0
        gained = step.live_at_call - self._began_with
        inputs = max(batch, min(step.loaded_bytes, gained))
        if self._usual is None or step.first_nodes[:1] != [self._first_node]:
            return inputs, 0  # it may be another network's graph
        usual, usual_batch = self._usual
        if batch > usual_batch > 0:  # a teacher's output grows with it
            usual = usual * batch // usual_batch
        return inputs, max(0, gained - max(usual, inputs))
