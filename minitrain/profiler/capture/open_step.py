"""What has been seen of the step that is running."""

from minitrain.engine import autograd
from minitrain.profiler.capture.eval_graphs import EvalGraphs
from minitrain.profiler.run.records import Phases


class OpenStep:
    def __init__(self, index: int = 0) -> None:
        self.phases: Phases = {}
        self.batches: dict[str, tuple[int, list[int]]] = {}  # the largest, by mode
        self.collected_bytes = 0
        self.trained = self.evaluated = False
        self.began_in_eval = False  # the whole model, and not only a frozen part
        self.called = False  # as a whole, and not only the part that generates
        self.first_nodes: list[int] = []  # of each call of the model
        self.callees: list[int] = []  # the id of the model, or of its part, in each of those
        self.began_backward = False
        self.after_backward: int | None = None  # the next node's number, when the latest ended
        self.graphs = EvalGraphs(index)
        self.live_at_call: int | None = None  # bytes, at the first call that trains
        self.first_batch = 0  # the bytes that it was given
        self.loaded_bytes = 0  # of all micro-batches, if they are loaded together

    def has_no_graph(self) -> bool:
        """As in a frozen encoder that runs first, or in sampling after the update."""
        start = self.after_backward or next(iter(self.first_nodes), None)
        return start == autograd.next_node_number()

    def batch(self, mode: str) -> tuple[int, list[int] | None]:
        """Bytes and shape. A validation pass inside a train step is not that step's batch."""
        return self.batches.get(mode) or next(iter(self.batches.values()), (0, None))
