"""A schedule in your own file. Run: minitrain train examples/custom_schedule.yaml"""

import torch

from minitrain.engine import BaseSchedule
from minitrain.registry import SCHEDULES


@SCHEDULES.register_module
class TokenDropout(BaseSchedule):
    """Blanks a share of the input tokens while training."""

    def __init__(self, share):
        self.share = share

    def initialize(self, engine):
        print(f"Blanking {self.share:.0%} of the tokens on {engine.device}.")

    def forward_backward_step(self, engine, batch):
        tokens, labels = batch
        if engine.training:
            tokens = tokens.masked_fill(
                torch.rand(tokens.shape, device=engine.device) < self.share, 0
            )
        output, labels, loss = engine.forward((tokens, labels))
        engine.backward(loss)
        return output, labels, loss

    def optimizer_step(self, engine):
        engine.optimizer.step()
