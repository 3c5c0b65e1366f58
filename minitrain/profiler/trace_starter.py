"""Start each planned trace at the right moment.

A plain loop does not say which kind of step is next, so its past evaluations have to tell.
"""

from torch import is_grad_enabled

from minitrain.profiler.capture.phases import PhaseLog
from minitrain.profiler.run.records import Step
from minitrain.profiler.run.writer import RunWriter
from minitrain.profiler.traces import Traces
from minitrain.profiler.watch import Watch

_FREE_GUESSES = 2
_LONG_ROLLOUT = "What a step runs in eval mode is too long to trace, so traces start after it."


class TraceStarter:
    def __init__(
        self,
        traces: Traces,
        phases: PhaseLog,
        watch: Watch,
        writer: RunWriter,
        counts: dict[str, int],
    ) -> None:
        self._traces, self._phases, self._watch = traces, phases, watch
        self._writer, self._counts = writer, counts
        self._told = False  # which kind of step is open
        self.test_steps = 0  # of the evaluation that is running, or has just ended
        self._previous_test_steps = self._guesses = 0
        self._wasted_graph = False  # in the latest step, so gradients are no sign of training
        self.rolls_out = False  # the latest step began in eval mode, and then trained
        self._too_long = False  # a trace has been cut short in a rollout

    def if_planned(self, mode: str) -> None:
        if self._watch.wants(mode, self._counts[mode]):
            self._traces.start()

    def _skips_rollout(self) -> bool:
        return self.rolls_out and self._too_long

    def at_step(self, mode: str | None) -> None:
        self._told = mode is not None
        if mode:
            self.if_planned(mode)
        elif self.test_steps not in (0, self._previous_test_steps):
            # The evaluation most likely goes on, and what it gathers may be made before the
            # model's call. A train step's trace waits for its calls to tell.
            self.if_planned("test")
        elif not self._skips_rollout():
            self.if_planned("train")

    def at_call(self, training: bool) -> None:
        """A plain loop's step that begins in eval mode may yet turn out to train."""
        if self._traces.waiting:
            self._traces.start()
        if self._told or self._phases.tracer is not None:
            return
        skipped = self._skips_rollout()
        if self.test_steps or skipped:
            trains = training or (is_grad_enabled() and not self._wasted_graph)
            if trains and self._watch.wants("train", self._counts["train"]):
                if skipped:
                    self._writer.note(_LONG_ROLLOUT)
                return self._traces.start()
        # A loop may always train in eval mode, so only a few such calls are taken for tests.
        likely = self.test_steps or not (self.rolls_out or self._guesses >= _FREE_GUESSES)
        if not training and likely and self._watch.wants("test", self._counts["test"]):
            self._guesses += 1
            self._traces.start()

    def after_step(self, step: Step, began_in_eval: bool) -> None:
        """Call it before the step's trace is finished."""
        self._traces.waiting, self._wasted_graph = False, step.eval_graph is not None
        # A loop that has never been in train mode has no rollouts: it trains in eval mode.
        self.rolls_out = began_in_eval and step.mode == "train" and self._phases.has_trained
        if step.mode == "test":
            self.test_steps += 1
        elif self.test_steps:
            self._previous_test_steps, self.test_steps = self.test_steps, 0
            if self._phases.tracer is None and self._watch.postpone(step.step):
                self._writer.note(
                    f"Step {step.step} began like a test step, so the next one is traced."
                )

    def after_cut(self) -> None:
        """A trace was cut short before its backward."""
        self._too_long |= self.rolls_out
