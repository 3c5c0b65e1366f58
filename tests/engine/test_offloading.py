"""Ophooks that release weights and gather them again, as ZeRO's do."""

import json
import warnings
from functools import partialmethod

import pytest
import torch
from torch import nn

from minitrain.cli import main
from minitrain.engine import BaseOpHook, Engine, NonPipelineSchedule
from minitrain.profiler import MemProfiler
from minitrain.trainer import Trainer, load_weights
from minitrain.trainer.hooks import BaseHook, CheckpointHook, MemTraceHook
from tests.helpers import TOY, loop, mlp, nbytes, report, same_weights, write

HERE = "tests.engine.test_offloading"


class Offloads(BaseOpHook):
    """The values wait in NumPy's memory, which stands for the host's."""

    def __init__(self, swaps):
        self.swaps, self.waiting = swaps, {}

    def gather(self, module, *_, recurse=False):
        for weight in module.parameters(recurse):
            if weight in self.waiting:
                values = torch.tensor(self.waiting.pop(weight))
                if self.swaps:
                    weight.data = values
                else:
                    weight.untyped_storage().resize_(values.nbytes)
                    weight.data.copy_(values)

    def release(self, module, *_, recurse=False):
        for weight in module.parameters(recurse):
            self.waiting[weight] = weight.detach().clone().numpy().copy()
            if self.swaps:
                weight.data = torch.empty(0)
            else:
                weight.untyped_storage().resize_(0)

    pre_fwd_exec = gather


class AroundEachPass(Offloads):
    pre_bwd_exec, post_fwd_exec, post_bwd_exec = Offloads.gather, *[Offloads.release] * 2


class ReleasesAfterUpdates(NonPipelineSchedule):
    def optimizer_step(self, engine):
        engine.ophooks[0].gather(engine.model, recurse=True)
        engine.optimizer.step()
        engine.ophooks[0].release(engine.model, recurse=True)


def fit(model, ophook, hooks, rows=1):
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"schedule": ReleasesAfterUpdates(), "ophooks": [ophook]}
    engine = Engine(model, optimizer, nn.MSELoss(), **parts)
    Trainer(engine, hooks, "run").fit([(torch.ones(rows, 128),) * 2] * 3)


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize(("ophook", "rows"), [(Offloads, 1), (Offloads, 999), (AroundEachPass, 1)])
def test_weights_that_were_gathered_in_a_step_are_parameters(ophook, rows, swaps):
    model = mlp(128, 4)
    size = nbytes(model.parameters())
    fit(model, ophook(swaps), [MemTraceHook(trace=[0, 2])], rows)
    for step in (0, 2):
        assert report("run", step=step)["trace"]["categories"]["parameters"] == size


def test_weights_that_are_gathered_for_a_backward_alone_are_temporaries():
    model = nn.Linear(128, 128, bias=False)
    engine = Engine(model, torch.optim.SGD(model.parameters()), ophooks=[AroundEachPass(False)])
    with MemProfiler(engine, trace=[1]) as profiler:
        for _ in range(2):
            model(torch.ones(1, 128)).sum().backward()
            profiler.step()
    trace = report(profiler)["trace"]
    large = [own["category"] for own in trace["tensors"] if own["bytes"] == 128 * 128 * 4]
    # The first step's gradient, the one that will be added to it, and the weight.
    assert sorted(large) == ["gradients", "temporaries", "temporaries"]
    assert (trace["phase"], trace["categories"]["parameters"]) == ("backward", 0)


def test_a_gathered_child_that_is_never_called_is_parameters():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList([torch.ones(128, 128)])

        def forward(self, x):
            return (x @ self.weights[0]).expand(64, -1, -1).exp().mean(0)

    class ByBlock(Offloads):
        pre_fwd_exec = partialmethod(Offloads.gather, recurse=True)
        post_fwd_exec = partialmethod(Offloads.release, recurse=True)

    model = Block()
    with MemProfiler(model, trace=[1]) as profiler, torch.no_grad():
        engine = Engine(model, torch.optim.SGD(model.parameters()), ophooks=[ByBlock(False)])
        for _ in range(2):
            engine.model(torch.ones(16, 128))
            profiler.step()
    assert report(profiler)["trace"]["categories"]["parameters"] == 128 * 128 * 4


def test_a_lent_teacher_is_not_taken_for_gathered_weights():
    model, teacher, batch = mlp(128), mlp(128), torch.ones(64, 128)
    model.anchor = nn.Parameter(torch.empty(0))

    def loss_of(own):
        target = torch.func.functional_call(own, dict(teacher.named_parameters()), batch).detach()
        return (own(batch) - target).sum()

    trace = loop(model, torch.optim.SGD(model.parameters()), loss_of)["trace"]
    assert trace["categories"]["parameters"] == nbytes(model.parameters())


def test_a_released_storage_is_refused_at_a_save():
    with pytest.raises(ValueError, match=r"model/0\.weight, whose storage was released"):
        fit(mlp(128), Offloads(swaps=False), [CheckpointHook()])


def test_an_emptied_weight_is_warned_of_at_a_save():
    with pytest.warns(UserWarning, match=r"0\.weight is saved empty"):
        fit(mlp(128), Offloads(swaps=True), [CheckpointHook()])


@pytest.mark.parametrize("swaps", [False, True])
def test_weights_that_a_hook_gathers_are_saved(swaps):
    class Gathers(BaseHook):
        def between_steps(self, trainer):
            trainer.engine.ophooks[0].gather(trainer.engine.model, recurse=True)

    model = mlp(128)
    model.anchor = nn.Parameter(torch.empty(0))  # as some models keep, to tell their device
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="minitrain")
        fit(model, Offloads(swaps), [Gathers(), CheckpointHook()])
    same_weights(load_weights("run"), model)


class ForgetsUntilBackward(BaseOpHook):
    def post_fwd_exec(self, module, *_):
        for weight in module.parameters(recurse=False):
            weight.untyped_storage().resize_(0)

    def pre_bwd_exec(self, module, *_):
        for weight in module.parameters(recurse=False):
            weight.untyped_storage().resize_(weight.nbytes)


def test_an_estimate_follows_a_storage_that_is_resized(capsys):
    config = [write("toy.yaml", TOY), "device=cpu", "data.train.size=4096", "data.batch_size=2048"]
    config += ["engine.gradient_accumulation=1", "--json", "--no-what-if"]
    traces = []
    for ophooks in ("[]", f"[{HERE}.ForgetsUntilBackward]"):
        assert main(["estimate", *config, f"engine.ophooks={ophooks}"]) == 0
        traces.append(json.loads(capsys.readouterr().out)["trace"])
    # The peak is in the loss's backward, before the layer's.
    assert [own["categories"]["parameters"] for own in traces] == [(16 + 2) * 4, 0]
    assert traces[0]["peak_bytes"] - traces[1]["peak_bytes"] == (16 + 2) * 4
