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
