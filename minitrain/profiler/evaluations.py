"""A plain loop does not say which kind of step is next, so its past evaluations have to tell."""

_FREE_GUESSES = 2


class Evaluations:
    def __init__(self) -> None:
        self.steps = 0  # of the one that is running, or has just ended
        self.rolls_out = False  # the latest step began in eval mode, and then trained
        self.too_long = False  # a trace has been cut short in a rollout
        self._previous = self._guesses = 0

    def add(self, mode: str, began_in_eval: bool) -> bool:
        """Count a finished step. True if it is the first train step after an evaluation."""
        self.rolls_out = began_in_eval and mode == "train"
        if mode == "test":
            self.steps += 1
            return False
        ended, self.steps = self.steps, 0
        self._previous = ended or self._previous
        return ended > 0

    def expects_training(self) -> bool:
        """None is running, or it is as long by now as the one before it was."""
        return self.steps in (0, self._previous) and not self.skips_rollout()

    def skips_rollout(self) -> bool:
        return self.rolls_out and self.too_long

    def takes_for_test(self) -> bool:
        """Whether to trace a call in eval mode as a test. A loop may always train in that mode."""
        if (self.rolls_out or self._guesses >= _FREE_GUESSES) and not self.steps:
            return False
        self._guesses += 1
        return True
