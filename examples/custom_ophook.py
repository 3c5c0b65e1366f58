"""An ophook in your own file. Run: minitrain train examples/custom_ophook.yaml"""

import torch

from minitrain.engine import BaseOpHook
from minitrain.registry import OPHOOKS


@OPHOOKS.register_module
class LargestOutput(BaseOpHook):
    """Says which kind of module gave the largest value: the first to overflow in fp16."""

    def __init__(self):
        self.largest = {}

    def post_fwd_exec(self, module, *args):
        if isinstance(args[0], torch.Tensor) and not self.recomputing:
            kind, value = type(module).__name__, args[0].detach().abs().max().item()
            self.largest[kind] = max(value, self.largest.get(kind, 0))

    def post_iter(self):
        kind = max(self.largest, key=self.largest.get)
        print(f"Largest output: {self.largest[kind]:.2f}, from a {kind}")
        self.largest.clear()
