"""What the configs of the checkpoint and multi-process tests import."""

import json
import os
import random
import signal
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from minitrain.engine import parallel
from minitrain.trainer.hooks import BaseHook

CONFIG = """\
model: {type: tests.trainer.parts.Net}
criterion: {type: CrossEntropyLoss}
optimizer: {type: AdamW, lr: 1e-2}
lr_scheduler: {type: StepLR, step_size: 3, gamma: 0.8}
data:
  train: {type: tests.trainer.parts.Points, size: 37}
  batch_size: 8
trainer:
  max_steps: 20
  hooks: [{type: CheckpointHook, every: 3, keep: 2}, {type: tests.trainer.parts.Ledger}]
"""


class Net(nn.Module):
    def __init__(self, dropout=0.0, width=32, spare=False):
        super().__init__()
        self.first = nn.Linear(8, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout)) for _ in range(3)
        )
        self.last = nn.Linear(width, 2)
        self.spare = nn.Linear(2, 2) if spare else None

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


class Points(torch.utils.data.Dataset):
    """A point's first coordinate is its index, over 100. Every seventh label is ignored."""

    def __init__(self, size, noise=0.0):
        self.points, self.noise = numpy.random.default_rng(0).normal(size=(size, 8)), noise
        self.points[:, 0] = numpy.arange(size) / 100

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = torch.tensor(self.points[index], dtype=torch.float32)
        label = -100 if index % 7 == 6 else int(point.sum() > 0)
        noise = torch.randn(8) + random.random() + numpy.random.rand()
        return point + self.noise * noise, label


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.points = Points(size)

    def __iter__(self):
        return (self.points[int(index)] for index in torch.randperm(len(self.points)))


class Drawn(Stream):
    """Draws each sample as it is needed, as a shuffle buffer does."""

    def __iter__(self):
        left = list(range(len(self.points)))
        while left:
            yield self.points[left.pop(torch.randint(len(left), ()))]


class OwnPart(Stream):
    """Splits itself, and unevenly: rank 1 has a third."""

    def __iter__(self):
        indices = (n for n in range(len(self.points)) if (n % 3 == 0) == parallel.rank())
        return (self.points[index] for index in indices)


class ByEpoch(Stream):
    """Shuffles as Hugging Face's streams do."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = numpy.random.default_rng(self.epoch).permutation(len(self.points))
        return (self.points[index] for index in order)


class Masked(nn.Module):
    """A mean over the labels that count, which is 0/0 when none does."""

    def forward(self, scores, labels):
        return ((scores[:, 0] - labels).square() * (labels >= 0)).sum() / (labels >= 0).sum()


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU(inplace=True)
        self.first = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))
        self.last = nn.Linear(8, 2)

    def forward(self, x):
        x = self.first(x.view(-1, 2, 4))  # with rows of rows, a Linear's output is a view
        self.act(x)
        return self.last(x.flatten(1))


class Heads(nn.Module):
    """Odd and even samples have a head each, so that ranks use different parameters."""

    def __init__(self):
        super().__init__()
        self.odd, self.even = nn.Linear(8, 2), nn.Linear(8, 2)

    def forward(self, x):
        return torch.stack(
            [(self.odd if round(100 * float(r[0])) % 2 else self.even)(r) for r in x]
        )


class Normed(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return super().forward(self.norm(x))


class Reentrant(Net):
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=True)
        return self.last(x)


class Ledger(BaseHook):
    """Has state, and writes down what its rank saw."""

    def __init__(self):
        self.steps, self.syncs, self.seen = 0, 0, {"train": {}, "test": {}}

    def before_train(self, trainer):
        def note(_module, args):
            epoch = self.seen[trainer.states["mode"]].setdefault(trainer.states["epoch"], [])
            epoch += (args[0][:, 0] * 100).round().int().tolist()

        def count(state, bucket):
            self.syncs += 1
            return allreduce_hook(state, bucket)

        if os.environ.get("LEDGER_LOOKS"):
            trainer.engine.model.register_forward_pre_hook(note)
            if isinstance(trainer.engine._runner, nn.parallel.DistributedDataParallel):
                trainer.engine._runner.register_comm_hook(None, count)

    def after_train_iter(self, trainer, output, label, loss):
        self.steps += 1

    def after_train(self, trainer):
        facts = {**vars(self), "metrics": trainer.states["metrics"]}
        Path(trainer.log_dir, f"ledger-{parallel.rank()}.json").write_text(json.dumps(facts))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Shrinks(BaseHook):
    def before_train_epoch(self, trainer):
        getattr(trainer.engine.model, "reshard", lambda: None)()
        with torch.no_grad():
            for weight in trainer.engine.model.parameters():
                weight.mul_(0.5)


class Trouble(BaseHook):
    def __init__(self, step, sends=None, rank=0):
        self.step, self.sends, self.rank = step, sends, rank

    def before_train_iter(self, trainer):
        if (trainer.states["step"], parallel.rank()) == (self.step, self.rank):
            if self.sends:
                os.kill(os.getpid(), getattr(signal, self.sends))
            else:
                torch.empty(2**31, device=trainer.engine.device)


def ledger(run, rank=0):
    return json.loads(Path(run, f"ledger-{rank}.json").read_text())


def three_rows_each(samples):
    """As with graphs, the first dimension is not the number of samples."""
    return [part.repeat_interleave(3, 0) for part in torch.utils.data.default_collate(samples)]


def unlabelled_pair():
    return [Points(7)[index] for index in (0, 1, 6, 6, 2, 3)]
