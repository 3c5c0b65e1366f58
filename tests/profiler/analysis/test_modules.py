import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from minitrain.engine import Engine
from minitrain.profiler import MemProfiler
from minitrain.profiler.analysis.modules import module_figures
from minitrain.profiler.analysis.peak import find_peak
from minitrain.profiler.run.records import Block, Span, Trace
from tests.helpers import MIB
from tests.profiler.views.dashboard import runs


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


class Wide(nn.Module):
    """With 256 rows, each of `up` and `act` makes 1 MiB."""

    def __init__(self, act=None, reentrant=None):
        super().__init__()
        self.up, self.act = nn.Linear(4, 1024), act or nn.GELU()
        self.down, self.reentrant = nn.Linear(1024, 4), reentrant

    def forward(self, x):
        def run(x):
            return self.down(self.act(self.up(x)))

        return (
            run(x) if self.reentrant is None else checkpoint(run, x, use_reentrant=self.reentrant)
        )


def profile(blocks, trains=True, **settings):
    model = nn.Sequential()
    model.h = nn.Sequential(*blocks)
    engine = Engine(model, torch.optim.SGD(model.parameters()), **settings)
    with MemProfiler(engine, trace=[0]) as profiler, torch.set_grad_enabled(trains):
        loss = model(torch.ones(256, 4, requires_grad=True)).sum()
        if trains:
            loss.backward()
        profiler.step()
    return profiler


@pytest.mark.parametrize("how", ["none", "engine", False, True])
def test_the_module_that_sets_off_recomputation_has_its_backward_peak(how):
    blocks = [Wide(reentrant=how if type(how) is bool else None) for _ in range(2)]
    profiler = profile(blocks, activation_checkpointing=["Wide"] * (how == "engine"))
    figures = profiler.ophook.state_dict()
    assert figures["h.1.down"]["backward_peak_bytes"] == pytest.approx(MIB, rel=0.05)


def test_blocks_that_share_a_module_each_have_their_own_figures():
    act = nn.GELU()
    figures = profile([Wide(act) for _ in range(3)]).ophook.state_dict()
    for name in ("h.0", "h.1", "h.2"):
        sizes = [figures[name][key] for key in ("kept_bytes", "forward_peak_bytes")]
        assert sizes == pytest.approx([2 * MIB] * 2, rel=0.01)


@pytest.mark.parametrize(("trains", "kept"), [(True, "4.0"), (False, "1.0")])
def test_a_row_has_all_its_blocks_and_what_they_kept_at_once(trains, kept, capsys):
    profile([Wide() for _ in range(4)], trains).show()
    assert re.search(rf"h\.\*\.act \(4\) +\S+ MiB +{kept} MiB", capsys.readouterr().out)


def test_a_wrapper_inside_the_model_adds_no_level_to_names():
    figures = profile([checkpoint_wrapper(Wide()) for _ in range(2)]).ophook.state_dict()
    assert {name for name in figures if name.startswith("h.1")} == {
        f"h.1{part}" for part in ("", ".up", ".act", ".down")
    }


def test_a_module_has_its_childrens_bytes_and_what_it_recomputed_was_not_kept():
    figures = module_figures(find_peak(runs.trace(0, 8, name="net.b")))
    sizes = {name: (own.at_peak_bytes / MIB, own.kept_bytes / MIB) for name, own in figures.items()}
    assert sizes == {"": (14, 8), "net": (14, 8), "net.a": (11, 8), "net.b": (3, 0)}


def test_a_module_that_runs_twice_has_its_higher_rise_in_each_direction():
    blocks = [Block(n, n + 1, size, "temporaries", "a") for n, size in ((1, 64), (3, 8), (5, 32))]
    spans = [Span(1, "a", "forward"), Span(2, None, "forward"), Span(3, "a", "forward")]
    trace = Trace(0, "train", blocks, [(0, "forward")], [*spans, Span(5, "a", "backward")])
    own = module_figures(find_peak(trace))["a"]
    assert (own.forward_peak_bytes, own.backward_peak_bytes) == (64, 32)
