"""A hook that leaks, and its fix. Run: python examples/leak.py"""

import os

import torch
from torch.utils.data import DataLoader

from minitrain.cli import main
from minitrain.engine import Engine
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import BaseHook, MemTraceHook
from minitrain.zoo import GPT, TextDataset


class KeepOutputs(BaseHook):
    """Means to keep one prediction a step, but each is a view of the whole batch's."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def after_train_iter(self, trainer, output, label, loss):
        probabilities = output.softmax(1)
        self.seen.append(probabilities[0, :, -1])


class KeepCopies(KeepOutputs):
    def after_train_iter(self, trainer, output, label, loss):
        self.seen.append(output.softmax(1)[0, :, -1].tolist())


def train(hook):
    torch.manual_seed(0)
    model = GPT(layers=1, width=32, context=64)
    engine = Engine(model, torch.optim.AdamW(model.parameters()), torch.nn.CrossEntropyLoss())
    memory = MemTraceHook(log_dir=f"runs/{type(hook).__name__}")
    Trainer(engine).fit(DataLoader(TextDataset(length=64), 16), max_steps=30, hooks=[hook, memory])
    return os.path.relpath(memory.profiler.log_dir)


if __name__ == "__main__":
    before, after = train(KeepOutputs()), train(KeepCopies())
    main(["show", before])
    print("\nWith the corrected hook:")
    main(["diff", before, after])
