import torch
from torch import nn

from minitrain.profiler import MemProfiler
from minitrain.profiler.analysis.modules import module_figures
from minitrain.profiler.analysis.peak import find_peak
from minitrain.profiler.run.records import Block, Span, Trace
from tests.helpers import MIB


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 1024)
        self.h = nn.ModuleList(nn.Tanh() for _ in range(4))

    def forward(self, x):
        x = first = self.first(x)
        for layer in self.h:
            x = layer(x)
        return (x + first).exp().sum()


def test_a_module_list_rises_from_its_first_item_to_its_last(device):
    model = Stack().to(device)
    with MemProfiler(model) as profiler:
        for _ in range(2):  # the second micro-batch must not extend the first one's stretch
            model(torch.ones(256, 8, device=device)).backward()
        profiler.step()
    figures = profiler.ophook.state_dict()
    assert figures["h.2"]["forward_peak_bytes"] == MIB
    assert figures["h"]["forward_peak_bytes"] == figures["h"]["kept_bytes"] == 4 * MIB


def test_gradients_in_a_shared_buffer_are_not_zero():
    blocks = [Block(0, None, 8, "parameters", name) for name in ("h.a", "h.b", "frozen")]
    blocks.append(Block(1, None, 16, "gradients", "h"))
    trace = Trace(0, "train", blocks, [(0, "backward")], [Span(1, "h", "backward")])
    sizes = {name: own.gradients_bytes for name, own in module_figures(find_peak(trace)).items()}
    assert sizes == {"": 16, "h": 16, "h.a": None, "h.b": None, "frozen": 0}
