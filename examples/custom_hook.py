"""A trainer hook in your own file. Run: minitrain train examples/custom_hook.yaml"""

from minitrain.registry import HOOKS
from minitrain.trainer.hooks import BaseHook


@HOOKS.register_module
class StopBelow(BaseHook):
    """Ends training once a step's loss is low enough."""

    def __init__(self, loss):
        super().__init__()
        self.target = loss

    def after_train_iter(self, trainer, output, label, loss):
        if 0 < loss < self.target:  # it is 0 if every label was ignored
            print(f"Step {trainer.states['step']} reached a loss of {loss:.3f}: stopping.")
            trainer.should_stop = True
