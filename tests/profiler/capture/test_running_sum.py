"""A sum of losses keeps each step's graph nodes, so only the process grows."""

import json

import pytest
import torch

from minitrain.profiler import MemProfiler
from minitrain.profiler.run.reader import read_run
from tests.helpers import line_of, mlp, python, write


class Meter:
    def __init__(self):
        self.value = 0

    def in_place(self, loss):
        self.value += loss

    def rebound(self, loss):
        self.earlier_mean = self.value / 100
        self.value = self.value + loss * 8

    def smoothed(self, loss):
        self.value = (9 * self.value + loss) / 10

    def detached(self, loss):
        self.value += loss.detach()

    def without_gradients(self, loss):
        with torch.no_grad():
            self.value = self.value + loss

    def of_one_step(self, loss):
        self.value = loss + loss


@pytest.mark.parametrize("before_backward", [False, True])
@pytest.mark.parametrize("update", [own for name, own in vars(Meter).items() if name[0] != "_"])
def test_a_trace_has_the_line_of_a_sum_that_chains_the_steps(update, before_backward, device):
    model, meter = mlp().to(device), Meter()
    with MemProfiler(model) as profiler:
        for _ in range(3):
            loss = model(torch.ones(64, device=device)).sum() + 1
            if before_backward:
                update(meter, loss)
            loss.backward()
            if not before_backward:
                update(meter, loss)
            profiler.step()
    first, later = (trace.running_sum for trace in read_run(profiler.log_dir)[0].traces)
    assert first is None
    if update in (Meter.in_place, Meter.rebound, Meter.smoothed):
        assert later.endswith(line_of(update, "+"))
    else:
        assert later is None


SUMS = """\
import json, torch
from minitrain.profiler import MemProfiler
from tests.helpers import mlp, report
model, total = mlp(), 0
with MemProfiler(model) as profiler:
    for step in range(300):
        loss = model(torch.ones(64)).sum()
        for _ in range(400):
            loss = -loss
        loss.backward()
        total += loss
        profiler.step()
print(json.dumps(report(profiler)["findings"]))
"""


def test_process_growth_names_the_sum():
    (finding,) = json.loads(python(write("sums.py", SUMS)).stdout)
    assert finding["kind"] == "process_growth" and finding["source"].endswith("sums.py:11")
    assert "the running sum at sums.py:11" in finding["message"]
