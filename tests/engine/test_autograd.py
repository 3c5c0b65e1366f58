import pytest

from tests.helpers import kinds, report
from tests.isolation import isolated

DEEP = """
import torch
from minitrain.engine.gradients import muted
from minitrain.profiler import MemProfiler
from minitrain.profiler.capture.tracing.graphs import StepGraphs

model = torch.nn.Linear(1, 1)

def deep():
    x = model.train()(torch.ones(1))
    for _ in range(100_000):
        x = x.neg()
    return x

with MemProfiler(model, trace=[]):
    model.eval()(torch.ones(1))  # makes the profiler ask what the loss is made from
    deep().backward()
StepGraphs(0, ()).of(deep())
with muted(loss := deep() / 0):
    loss.backward()
del loss
print(model.bias.grad.item())
"""


def test_a_graph_too_deep_to_free_by_recursion_can_be_profiled_and_muted():
    assert float(isolated("-c", DEEP).stdout) == 1  # from the first backward alone


FED_BACK = """
import sys, torch
from minitrain.profiler import MemProfiler

cell = torch.nn.Tanh().train(sys.argv[1] == "train")
with MemProfiler(cell, log_dir="run", trace=[]) as profiler:
    state = torch.ones(1, requires_grad=True) * 1
    for _ in range(60_000):
        state = cell(state)
    del state
    profiler.step()
"""


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_cell_may_be_given_its_own_output_over_a_long_series(mode):
    isolated("-c", FED_BACK, mode)
    assert kinds(report("run")) == ["eval_with_grad"] * (mode == "eval")
