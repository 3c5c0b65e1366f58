import copy
import dataclasses
import gc
import pickle
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from minitrain.engine import BaseOpHook, Engine
from minitrain.profiler import MemProfiler
from tests import models
from tests.helpers import loop, mlp, report, same_weights


class Log(BaseOpHook):
    def __init__(self):
        self.events, self.recomputed, self.iterations = [], [], 0

    def pre_fwd_exec(self, module, *args):
        self.events.append(("pre", "fwd", module))
        if self.recomputing:
            self.recomputed.append(module)

    def post_fwd_exec(self, module, *args):
        self.events.append(("post", "fwd", module))

    def pre_bwd_exec(self, module, *args):
        self.events.append(("pre", "bwd", module))

    def post_bwd_exec(self, module, *args):
        self.events.append(("post", "bwd", module))

    def post_iter(self):
        self.iterations += 1

    def calls(self, direction):
        """Calls by module, having checked that all pairs nest like brackets."""
        stack = []
        for edge, *call in self.events:
            if edge == "pre":
                stack.append(call)
            else:
                assert stack.pop() == call
        assert not stack
        return Counter(m for edge, own, m in self.events if (edge, own) == ("pre", direction))


def engine_of(model, *hooks):
    return Engine(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.MSELoss(), ophooks=hooks)


def logged(model):
    log = Log()
    engine_of(model, log)
    return log


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("build", [models.gpt2, models.resnet, models.lstm, models.llama])
def test_real_models_run_unchanged_with_balanced_events(build, device):
    model, loss_of = build(device)
    twin, by_torch = copy.deepcopy(model), Counter()
    for name, module in twin.named_modules():
        module.register_forward_hook(lambda *_, name=name: by_torch.update([name]))
    log = logged(model)
    for own in (model, twin):
        torch.manual_seed(1)
        loss_of(own).backward()
    torch.testing.assert_close(gradients(model), gradients(twin))
    names = {module: name for name, module in model.named_modules()}
    assert {names[m]: count for m, count in log.calls("fwd").items()} == by_torch
    backward = log.calls("bwd")
    assert all(backward[m] == n for m, n in log.calls("fwd").items() if list(m.parameters()))


@pytest.mark.parametrize("build", [models.gpt2, models.resnet, models.lstm])
def test_hooks_change_neither_weights_nor_peaks(build, device):
    results = []
    gc.disable()
    try:
        for hooks in ([], [BaseOpHook()], [Log()]):
            torch.manual_seed(0)
            model, loss_of = build(device)
            engine = engine_of(model, *hooks)
            steps = loop(model, engine.optimizer, loss_of, steps=2, trace=[])["steps"]
            weights = [p.tolist() for p in model.parameters()] if device.type == "cpu" else None
            results.append(([step["peak_bytes"] for step in steps], weights))
            del model, loss_of, engine
            hooks.clear()
            gc.collect()
    finally:
        gc.enable()
    assert results[0] == results[1] == results[2]


def test_a_forward_with_no_backward_releases_everything():
    model, saved = mlp(), []
    logged(model)
    model[1].register_forward_hook(
        lambda m, i, out: saved.append(weakref.ref(out.untyped_storage()))
    )
    gc.disable()
    try:
        model(torch.randn(2, 64))
        assert saved[0]() is None
    finally:
        gc.enable()


def test_three_hooks_fire_once_each_and_leave_nothing_behind():
    model = mlp(4, layers=1)
    before = [dict(vars(module)) for module in model.modules()]
    engine, hooks = engine_of(model), [type(f"Log{n}", (Log,), {})() for n in range(3)]
    for hook in hooks:
        engine.add_hook(hook)
    with pytest.warns(UserWarning, match="Log0 already"):
        engine.add_hook(type(hooks[0])())
    assert engine.ophooks == hooks
    batch = (torch.randn(2, 4), torch.randn(2, 4))
    engine.step(batch)
    for hook in hooks:
        engine.remove_hook(hook)
    engine.step(batch)
    for hook in hooks:
        assert hook.calls("fwd") == hook.calls("bwd") == Counter(model.modules())
        assert hook.iterations == 1
    assert [vars(module) for module in model.modules()] == before


def test_adding_something_else_is_refused():
    with pytest.raises(TypeError, match="instance of a BaseOpHook"):
        engine_of(mlp()).add_hook(Log)


class Function(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def test_in_place_changes_to_outputs_and_views():
    def forward(self, x):
        y = self.view(x)
        y += x.flatten()
        return self.relu(y)

    view = Function(lambda self, x: self.linear(x).view(-1), linear=nn.Linear(4, 4))
    model = Function(forward, view=view, relu=nn.ReLU(inplace=True))
    log = logged(model)
    model(torch.randn(2, 4)).sum().backward()
    assert log.calls("bwd") == Counter(model.modules())


@dataclasses.dataclass
class Box:
    value: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda y: {"a": [None, y]}, lambda out: out["a"][1]),
        (lambda y: [y, 3], lambda out: out[0]),
        (Box, lambda out: out.value),
    ],
)
def test_any_output_and_keyword_inputs_get_a_backward_pair(pack, unpack):
    inner, silent = Function(lambda self, *, x: pack(x.sin())), Function(lambda self, x: None)

    def forward(self, x):
        self.silent(x)
        return unpack(self.inner(x=self.linear(x)))

    model = Function(forward, inner=inner, silent=silent, linear=nn.Linear(4, 4))
    log = logged(model)
    model(torch.randn(2, 4)).sum().backward()
    assert log.calls("fwd") == Counter(model.modules())
    assert log.calls("bwd") == Counter([model, inner, model.linear])


def test_frozen_blocks_unfreezing_and_the_embeddings_gradient():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    has_gradient = {}

    class Check(Log):
        def pre_bwd_exec(self, module, *args):
            super().pre_bwd_exec(module)
            has_gradient[module] = [model[0].weight.grad is not None]

        def post_bwd_exec(self, module, *args):
            super().post_bwd_exec(module)
            has_gradient[module].append(model[0].weight.grad is not None)

    log = Check()
    engine = engine_of(model, log)
    for step in range(5):
        model[:2].requires_grad_(step >= 3)
        engine.step((torch.randint(10, (2,)), torch.randn(2, 4)))
    assert [log.calls("bwd")[layer] for layer in model] == [2, 2, 5]
    assert (has_gradient[model[1]], has_gradient[model[0]]) == ([False, False], [False, True])


def test_a_module_called_twice_gets_two_pairs():
    model = Function(lambda self, x: self.a(self.a(x).tanh()), a=nn.Linear(4, 4))
    log = logged(model)
    (model(torch.randn(2, 4)).sum() + model(torch.randn(2, 4)).sum()).backward()
    assert log.calls("bwd") == {model: 2, model.a: 4}


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_balanced_and_labelled(reentrant, device):
    def forward(self, x):
        return self.last(checkpoint(self.block, self.first(x), use_reentrant=reentrant))

    model = Function(forward, first=nn.Linear(4, 4), block=mlp(4), last=nn.Linear(4, 4)).to(device)
    log = logged(model)
    model(torch.randn(2, 4, device=device)).sum().backward()
    assert log.recomputed == list(model.block.modules())
    assert log.calls("bwd") == Counter(model.modules())


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_forward_closes_every_pair(error):
    def fail(self, x):
        raise error

    model = nn.Sequential(nn.Linear(4, 4), Function(fail))
    log = logged(model)
    with pytest.raises(error):
        model(torch.randn(2, 4))
    assert log.calls("fwd") == Counter(model.modules())


def test_an_exception_in_backward_closes_every_pair():
    model, log = mlp(4), Log()
    model[0].weight.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine_of(model, log).step((torch.randn(2, 4), torch.randn(2, 4)))
    assert log.calls("bwd") == Counter(model.modules())


def test_copies_pickles_and_replicas_are_not_hooked():
    model = models.Recurrent(8)
    log = logged(model)
    pickled = pickle.dumps(model)
    assert b"minitrain" not in pickled
    for other in (copy.deepcopy(model), pickle.loads(pickled)):
        other(torch.randint(100, (2, 3)))
        same_weights(other, model)
    replica = model.head._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(100, 8), None
    assert not replica(torch.ones(8)).any()
    assert log.events == []


def test_the_fused_path_of_a_transformer_layer_stays_on():
    model = nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
    log = logged(model)
    with torch.no_grad():
        model(torch.randn(2, 3, 16))
    assert log.calls("fwd") == {model: 1}


def test_a_misnamed_event_gets_a_warning():
    class Ported(BaseOpHook):
        def pre_forward_exec(self, module, *args): ...

    model = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="Did you mean pre_fwd_exec"):
        Engine(model, torch.optim.SGD(model.parameters()), ophooks=[Ported()])


def test_a_module_that_writes_to_a_slice_of_its_output_has_a_backward_pair():
    class Masks(nn.Linear):
        def forward(self, inputs):
            output = super().forward(inputs)  # with rows of rows, a view
            output[..., 0] = 0
            return output

    log = logged(model := nn.Sequential(nn.Linear(4, 4), Masks(4, 4)))
    model(torch.ones(2, 3, 4)).sum().backward()
    assert log.calls("bwd") == dict.fromkeys(model.modules(), 1)


class RaisesOnce(BaseOpHook):
    def __init__(self, event, module):
        def fail(called, *args):
            if called is module:
                delattr(self, event)
                raise KeyError(event)

        setattr(self, event, fail)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("event", ["pre_fwd", "post_fwd", "pre_bwd", "post_bwd"])
def test_an_ophook_that_raises_leaves_the_others_balanced(event, first):
    model, log = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), Log()
    hooks = [RaisesOnce(f"{event}_exec", model[1]), log]
    engine_of(model, *(hooks if first else hooks[::-1]))
    with pytest.raises(KeyError, match=event):
        model(torch.ones(4)).sum().backward()
    model(torch.ones(4)).sum().backward()
    assert log.calls("fwd")[model] == 2


def test_the_profiler_still_sees_forward_after_a_later_ophook_has_raised():
    model = nn.Linear(4, 4)
    engine = engine_of(model)
    with MemProfiler(engine, trace=[]) as profiler:
        engine.add_hook(RaisesOnce("post_fwd_exec", model))
        with pytest.raises(KeyError):
            model(torch.ones(4))
        profiler.step()
        model(torch.ones(4)).sum().backward()
        profiler.step()
    assert list(report(profiler)["steps"][1]["phases"])[:3] == ["data", "forward", "backward"]
