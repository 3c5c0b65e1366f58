import torch

from minitrain.registry import HOOKS
from minitrain.trainer.hooks import BaseHook


@HOOKS.register_module
class Keep(BaseHook):
    def __init__(self):
        self.seen = []

    def after_train_iter(self, trainer, output, label, loss):
        self.seen.append(torch.ones(2**15)[:1])
