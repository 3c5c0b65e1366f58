"""Prints each step's peak as torch.profiler's own events give it. minitrain takes no part."""

import json
import sys

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from tests import models


def train(name, each_step):
    torch.manual_seed(0)
    model, loss_of = getattr(models, name)()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in each_step(model, optimizer):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def by_torch(name):
    def each_step(*_):
        for _ in range(4):
            with record_function("step"):
                yield

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        train(name, each_step)
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    live, curve = 0, []
    for event in events:
        if event.name() == "[memory]":
            live += event.nbytes()
            curve.append((event.start_ns(), live))
    steps = [event for event in events if event.name() == "step"]
    return [max(b for t, b in curve if s.start_ns() <= t <= s.end_ns()) for s in steps]


def by_minitrain(name):
    from minitrain.profiler import MemProfiler
    from tests.helpers import report

    peaks = []

    def each_step(model, optimizer):
        with MemProfiler(model, optimizer) as profiler:
            for _ in range(4):
                yield
                profiler.step()
        peaks.extend(step["peak_bytes"] for step in report(profiler)["steps"])

    train(name, each_step)
    return peaks


if __name__ == "__main__":
    print(json.dumps({name: globals()[sys.argv[1]](name) for name in sys.argv[2:]}))
