"""A logging hook that sets the peak, and its fix. Run: python examples/upcast.py"""

import os

import torch
from torch.utils.data import DataLoader

from minitrain.cli import main
from minitrain.engine import Engine, total_norm
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import BaseHook, MemTraceHook
from minitrain.zoo import GPT, TextDataset


class WeightNorm(BaseHook):
    def after_train_iter(self, trainer, output, label, loss):
        weights = [p.detach().float().flatten() for p in trainer.engine.model.parameters()]
        trainer.states["metrics"]["train"]["weight_norm"] = torch.cat(weights).norm().item()


class LeanWeightNorm(BaseHook):
    def after_train_iter(self, trainer, output, label, loss):
        norm = total_norm(trainer.engine.model.parameters())
        trainer.states["metrics"]["train"]["weight_norm"] = norm.item()


def train(hook):
    torch.manual_seed(0)
    model = GPT(layers=4, width=192, context=8).to(torch.bfloat16)
    engine = Engine(model, torch.optim.AdamW(model.parameters()), torch.nn.CrossEntropyLoss())
    memory = MemTraceHook(log_dir=f"runs/{type(hook).__name__}")
    Trainer(engine).fit(DataLoader(TextDataset(length=8)), max_steps=4, hooks=[hook, memory])
    return os.path.relpath(memory.profiler.log_dir)


if __name__ == "__main__":
    before, after = train(WeightNorm()), train(LeanWeightNorm())
    main(["show", before])
    print("\nWith the corrected hook:")
    main(["diff", before, after])
