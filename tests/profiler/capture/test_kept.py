"""Plain loops in which the true holder has a likely-looking rival."""

import collections
import copy
import functools
import gc
import random
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn

from minitrain.profiler import MemProfiler
from minitrain.profiler.capture.tracing.held import contents
from minitrain.profiler.run.records import gc_paused
from tests.helpers import kinds, line_of, loop, mlp, python, report
from tests.isolation import isolated

ROW = 64 * 4  # bytes


@pytest.mark.parametrize("layer", range(3))
def test_the_holder_is_found_when_one_of_a_lines_results_is_kept(layer, device):
    model, history, latest = mlp().to(device), {}, []

    def loss_of(model):
        output = model(torch.ones(512, 64, device=device))
        latest[:] = [output * scale for scale in range(3)]
        history[len(history)] = latest[layer].detach()[0]
        return output.sum()

    (finding,) = loop(model, torch.optim.SGD(model.parameters()), loss_of, steps=12)["findings"]
    assert "the dict history" in finding["message"] and ".clone()" in finding["message"]


class Script:
    """A user's loop, which smooths its losses over a window that is still filling."""

    def __init__(self, after, rows=lambda step: 64, steps=20):
        gc.collect()
        self.model, self.recent = mlp(), collections.deque(maxlen=1000)
        self.total, self.all, self.kept, self.window = 0, torch.ones(0, 64), [], []
        with MemProfiler(self.model) as profiler:
            for self.step in range(steps):
                self.output = self.model(torch.ones(rows(self.step), 64))
                loss = self.output.sum()
                loss.backward()
                self.recent.append(loss)
                after(self)
                profiler.step()
        self.findings = report(profiler)["findings"]


def adds_a_metric(script):
    script.total = script.total + (script.output - 1).abs().mean()


def adds_a_metric_in_place(script):
    script.total += (script.output - 1).abs().mean()


def adds_a_metric_that_saves_the_output(script):
    script.total = script.total + script.output.square().mean()


def gathers(script):
    script.all = torch.cat([script.all, script.output.detach()])


def stacks(script):
    script.all = torch.vstack([script.all, script.output.detach()])


def keeps_beside_a_window(script):
    script.window = [*script.window[-2:], torch.ones(1024, 64)]
    script.kept.append(torch.ones(64, 64))


def hooks_a_layer(script):
    target = torch.ones(64, 64)
    script.model[0].register_forward_hook(lambda *io: io[2] + 0 * target)


def hooks_a_weight(script):
    target = torch.ones(64, 64)
    script.model[0].weight.register_hook(lambda gradient: gradient + 0 * target)


def hooks_a_gradient(script):
    output = script.output.detach()
    script.model[0].weight.register_post_accumulate_grad_hook(lambda _, output=output: None)


def keeps_an_error(script):
    def check(values):
        raise ValueError

    try:
        check(torch.ones(64, 64))
    except ValueError as error:
        script.kept.append(error)


def keys_a_dict(script):
    vars(script).setdefault("seen", {})[torch.ones(64, 64)] = script.step


def fills_a_cache(script):
    def mask(length):
        return torch.ones(64, 64)

    vars(script).setdefault("mask", functools.cache(mask))(script.step)


def fills_a_default_argument(script):
    def log(value, seen=[], scale=1):  # noqa: B006
        seen.append(value * scale)

    vars(script).setdefault("log", log)(torch.ones(64, 64))


def fills_a_closure(script):
    def log(value):
        seen.append(value)

    seen = []
    vars(script).setdefault("log", log)(torch.ones(64, 64))


def fills_a_table(script):
    table = vars(script).setdefault("table", {"loss in train": {"all": []}})
    table["loss in train"]["all"].append(torch.ones(64, 64))


class Slotted:
    __slots__ = "__seen"

    def __init__(self):
        self.__seen = []

    def log(self, value):
        self.__seen.append(value)


def fills_a_slot(script):
    vars(script).setdefault("slotted", Slotted()).log(torch.ones(64, 64))


def replaces_a_buffer(script):
    if not script.step:
        script.model.register_buffer("count", torch.ones(1))
        script.model.register_buffer("bank", torch.ones(64, 64))
    script.model.bank = script.model.bank * 0.9


def grows_a_buffer(script):
    replaces_a_buffer(script)
    script.model.bank = torch.cat([script.model.bank, torch.ones(64, 64)])


def keeps_beside_a_buffer(script):
    replaces_a_buffer(script)
    script.kept.append(torch.ones(64, 64))


@pytest.mark.parametrize(
    ("after", "words"),
    [
        (adds_a_metric, "held by Script.total. It keeps each step's autograd graph"),
        (adds_a_metric_in_place, "held by Script.total. It keeps each step's autograd graph"),
        (adds_a_metric_that_saves_the_output, "held by Script.total, through the result of"),
        (gathers, "held by Script.all"),
        (stacks, "held by Script.all"),
        (keeps_beside_a_window, "held by the list Script.kept"),
        (hooks_a_layer, "held by the OrderedDict Linear._forward_hooks."),
        (hooks_a_weight, "held by the OrderedDict Parameter._backward_hooks."),
        (hooks_a_gradient, "held by the OrderedDict Parameter._post_accumulate_grad_hooks."),
        (keeps_an_error, "held by the list Script.kept."),
        (keys_a_dict, "held by the dict Script.seen."),
        (fills_a_cache, "held by the dict @lru_cache in mask()."),
        (fills_a_default_argument, "held by the list seen in log()."),
        (fills_a_closure, "held by the list seen in log()."),
        (fills_a_table, "held by the list Script.table['loss in train']['all']."),
        (fills_a_slot, "held by the list Slotted._Slotted__seen."),
        (grows_a_buffer, "held by Sequential.bank."),
        (keeps_beside_a_buffer, "held by the list Script.kept."),
    ],
)
def test_the_holder_that_grows_is_named(after, words):
    (finding,) = Script(after).findings
    assert words in finding["message"] and finding["bytes"] == 64 * ROW + 4


@pytest.mark.parametrize("weight", [None, 64])
@pytest.mark.parametrize("most", [None, 1000])
def test_a_sum_of_used_losses_is_not_blamed_for_other_graphs(weight, most):
    outputs = collections.deque(maxlen=most)

    def sums_and_keeps(script):
        script.total += script.recent[-1] * weight if weight else script.recent[-1]
        outputs.append(script.model(torch.ones(64, 64)))

    found = ["the deque outputs" in f["message"] for f in Script(sums_and_keeps).findings]
    assert found == [True] * (most is None)


def regression(after, shortest):
    """Findings of a loop whose inputs, targets and outputs are variables of one size."""
    gc.collect()
    model, draw = mlp(), random.Random(0)
    with MemProfiler(model) as profiler:
        for _ in range(24):
            inputs = torch.ones(draw.randint(shortest, 64), 64)
            targets, outputs = inputs * 2, model(inputs)
            loss = outputs.sum()
            loss.backward()
            after(nn.functional.mse_loss(outputs, targets), loss)
            profiler.step()
    return report(profiler)["findings"]


@pytest.mark.parametrize("shortest", [64, 24])
def test_a_summed_metric_is_named_and_not_the_variables_that_it_saves(shortest):
    meter = types.SimpleNamespace(error=0)

    def after(error, loss):
        meter.error = meter.error + error

    (finding,) = regression(after, shortest)
    assert "held by SimpleNamespace.error" in finding["message"] and "graph" in finding["message"]


@pytest.mark.parametrize("shortest", [64, 24])
def test_a_list_of_metrics_is_named_and_not_a_weighted_sum_of_losses(shortest):
    meter = types.SimpleNamespace(loss=0, errors=[])

    def after(error, loss):
        meter.errors.append(error)
        meter.loss = meter.loss + loss * 64

    (finding,) = regression(after, shortest)
    assert "held by the list SimpleNamespace.errors" in finding["message"]


def test_a_window_of_metrics_that_save_variables_is_no_leak():
    window = collections.deque(maxlen=1000)
    assert regression(lambda error, loss: window.append(error), 64) == []


def test_retained_losses_are_named_and_not_a_metric():
    gc.collect()
    model, losses = mlp(), []
    with MemProfiler(model) as profiler:
        for _ in range(12):
            output = model(torch.ones(64, 64))
            losses.append(output.sum())
            losses[-1].backward(retain_graph=True)
            _confidence = output.softmax(-1).max()
            profiler.step()
    assert "held by the list losses" in report(profiler)["findings"][0]["message"]


ARRAYS = {
    "array": lambda kept, output: kept.append(output.numpy()),
    "rows": lambda kept, output: kept.extend(output.numpy()),
    "pair": lambda kept, output: kept.append((len(kept), output.numpy())),
    "record": lambda kept, output: kept.append({"scores": output.numpy()}),
    "masked": lambda kept, output: kept.append(numpy.ma.masked_array(output.numpy())),
    "seeded": lambda kept, output: kept.extend([output.numpy()] if kept else numpy.zeros((4, 1))),
}


@pytest.mark.parametrize("keep", ARRAYS)
@pytest.mark.parametrize("shortest", [64, 16])
def test_a_list_of_numpy_arrays_is_named_and_not_the_variable_they_came_from(keep, shortest):
    draw = random.Random(0)

    def after(script):
        ARRAYS[keep](script.kept, script.output.detach())

    (finding,) = Script(after, lambda _: draw.randint(shortest, 64)).findings
    assert "held by the list Script.kept" in finding["message"]
    assert "graph" not in finding["message"]


def test_a_dict_of_nothing_but_arrays_is_named():
    scores = {}
    script = Script(lambda script: scores.setdefault(script.step, script.output.detach().numpy()))
    assert "held by the dict scores" in script.findings[0]["message"]


@pytest.mark.parametrize("keep", ARRAYS)
def test_a_bounded_deque_of_numpy_arrays_is_no_leak(keep):
    window = collections.deque(maxlen=10_000)
    assert Script(lambda script: ARRAYS[keep](window, script.output.detach())).findings == []


def keeps_a_storage(script):
    script.kept.append(script.output.argmax(1).untyped_storage())


def keeps_an_activation(script):
    if not script.step:
        script.model[1].register_forward_hook(
            lambda *io: script.kept.append(io[2].untyped_storage())
        )


def keeps_the_outputs_storage(script):
    script.kept.append(script.output.untyped_storage())


@pytest.mark.parametrize("after", [keeps_a_storage, keeps_an_activation, keeps_the_outputs_storage])
@pytest.mark.parametrize("shortest", [64, 8])
def test_what_no_tensor_holds_is_not_charged_to_a_graph(after, shortest):
    draw = random.Random(0)
    (finding,) = Script(after, lambda step: draw.randint(shortest, 64)).findings
    assert finding["source"] and "held by" not in finding["message"]


@pytest.mark.parametrize("shortest", [64, 16])
def test_a_variable_is_not_blamed_for_a_storage_of_its_size(shortest):
    model, storages, draw = mlp(), [], random.Random(0)

    def loss_of(model):
        model.output = model(torch.ones(draw.randint(shortest, 64), 64))
        storages.append((model.output.detach() * 2).untyped_storage())
        return model.output.sum()

    (finding,) = loop(model, torch.optim.SGD(model.parameters()), loss_of, steps=12)["findings"]
    assert finding["kind"] == "leak" and "held by" not in finding["message"]


def test_a_trace_of_a_short_batch_still_names_the_list():
    def keeps_beside_a_pair(script):
        script.kept.append(script.output.detach().clone())
        script.all = torch.cat([script.output, script.output]).detach()

    script = Script(keeps_beside_a_pair, lambda step: 20 if step % 10 == 9 else 64, steps=45)
    assert "the list Script.kept" in script.findings[0]["message"]


def test_the_result_of_a_short_batch_is_no_leak():
    gc.collect()
    model, window = nn.Linear(64, 4096), collections.deque(maxlen=1000)
    with MemProfiler(model, trace=[5]) as profiler:
        for step in range(200):
            output = model(torch.ones(4 if step == 5 else 64, 64))
            output.sum().backward()
            window.append(output[:, :256].detach().clone())
            profiler.step()
    assert "leak" not in kinds(report(profiler))  # the heap may well fragment and grow


def test_a_short_last_batch_does_not_hide_a_concatenation():
    (finding,) = Script(gathers, lambda step: 24 if step % 10 == 9 else 64, steps=45).findings
    assert "held by Script.all" in finding["message"]
    assert finding["bytes"] == pytest.approx((9 * 64 + 24) / 10 * ROW, rel=0.05)


@pytest.mark.parametrize(("every", "most", "leaks"), [(10, None, 1), (10, 99, 0), (50, None, 0)])
def test_snapshots_between_small_rises_are_traced_and_judged(every, most, leaks, capsys):
    snapshots = collections.deque(maxlen=most)
    script = Script(lambda s: s.step % every == 9 and snapshots.append(torch.ones(2**16)), steps=55)
    found = [(f["bytes"], "the deque snapshots" in f["message"]) for f in script.findings]
    assert found == [(pytest.approx(4 * 2**16 / 10, rel=0.01), True)] * leaks
    assert leaks or "Leak" not in capsys.readouterr().err


def test_a_kept_view_whose_base_has_changed_is_still_named():
    def keeps_a_stale_view(script):
        script.kept.append(script.output.split(4)[0])
        script.output.detach().mul_(2)

    assert "the list Script.kept" in Script(keeps_a_stale_view).findings[0]["message"]


def replaces_a_metric(script):
    script.total = (script.output - 1).abs().mean()


def samples_a_replay_buffer(script):
    script.replay = getattr(script, "replay", collections.deque(maxlen=1000))
    script.replay.append((torch.ones(64), torch.ones(64)))
    script.window = list(script.replay)[-2:]


@pytest.mark.parametrize("after", [replaces_a_metric, samples_a_replay_buffer])
@pytest.mark.parametrize("seed", range(3))
def test_what_is_replaced_or_bounded_is_no_leak(after, seed):
    draw = random.Random(seed)
    assert Script(after, lambda step: draw.randint(48, 64), steps=30).findings == []


def test_an_undetached_hidden_state_is_named_and_not_its_loss():
    gc.collect()
    model, hidden = nn.GRUCell(64, 64), None
    with MemProfiler(model) as profiler:
        for _ in range(10):
            hidden = model(torch.ones(64, 64), hidden)
            loss = hidden.sum()
            loss.backward(retain_graph=True)
            profiler.step()
    assert "held by hidden in" in report(profiler)["findings"][0]["message"]


@pytest.mark.parametrize("momentum", [0.9, 0])
def test_sparse_momentum_grows_without_end(momentum):
    model = nn.Embedding(1000, 64, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), momentum=momentum)
    result = loop(model, optimizer, lambda m: m(torch.randint(1000, (8,))).sum(), steps=12)
    assert kinds(result) == ["leak"] * bool(momentum)
    assert all("SparseAdam" in finding["message"] for finding in result["findings"])


@pytest.mark.parametrize("zeroed", ["never", "first", "last", "every fourth step"])
def test_a_sparse_gradient_is_blamed_only_if_it_is_never_zeroed(zeroed):
    model, history = nn.ModuleDict({"table": nn.Embedding(1000, 64, sparse=True)}), []
    optimizer = torch.optim.SGD(model.parameters())
    with MemProfiler(model, optimizer) as profiler:
        for step in range(40):
            if zeroed == "first":
                optimizer.zero_grad()
            model["table"](torch.randint(1000, (512,))).sum().backward()
            if zeroed != "every fourth step" or step % 4 == 3:
                optimizer.step()
                if zeroed in ("last", "every fourth step"):
                    optimizer.zero_grad()
            if zeroed != "never":
                history.append(torch.ones(64, 64))
            profiler.step()
    (finding,) = (own for own in report(profiler)["findings"] if own["kind"] == "leak")
    if zeroed == "never":
        assert finding["bytes"] == 512 * (ROW + 8)  # with each row's index
        assert "the sparse gradient of table" in finding["message"]
        assert "zero_grad()" in finding["message"]
    else:
        assert finding["bytes"] == 64 * ROW and "the list history" in finding["message"]


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.heads = nn.Parameter(torch.ones(64, 64)), nn.ParameterList()

    def gains_rows(self):
        self.table = nn.Parameter(torch.cat([self.table.detach(), torch.ones(8, 64)]))

    def gains_a_head(self):
        self.heads.append(torch.ones(8, 64))

    def is_replaced(self):
        self.table.data = self.table.data * 0.9

    def forward(self, change):
        change(self)
        return self.table[:8].sum()


@pytest.mark.parametrize("change", [Growing.gains_rows, Growing.gains_a_head])
def test_weights_that_grow_are_named(change):
    model = Growing()
    with MemProfiler(model) as profiler:
        for _ in range(12):
            model(change).backward()
            model.zero_grad()
            profiler.step()
    (leak,) = report(profiler)["findings"]
    assert leak["bytes"] == 8 * ROW and leak["source"].endswith(line_of(change, "torch.ones"))
    assert "held by the model's parameters" in leak["message"]


@pytest.mark.parametrize("keep", [lambda table: table.data, lambda table: torch.ones(64, 64)])
def test_weights_that_are_only_replaced_do_not_take_a_lists_blame(keep):
    model, seen = Growing(), []

    def loss_of(model):
        seen.append(keep(model.table))
        return model(Growing.is_replaced)

    (leak,) = loop(model, torch.optim.SGD(model.parameters()), loss_of, 12)["findings"]
    assert leak["bytes"] == 64 * ROW and "the model's parameters" not in leak["message"]


@pytest.mark.parametrize(("rows", "holder"), [(32, "the list seen"), (4, "parameters")])
def test_growing_weights_are_weighed_by_what_they_gain(rows, holder):
    model, seen = Growing(), []
    with MemProfiler(model) as profiler:
        for _ in range(12):
            seen.append(torch.ones(64 * rows))
            model(Growing.gains_rows).backward()
            model.zero_grad()
            profiler.step()
    (leak,) = report(profiler)["findings"]
    assert leak["bytes"] == (8 + rows) * ROW and holder in leak["message"]


@pytest.mark.parametrize("copied", [False, True])
def test_a_cycle_is_found_at_its_own_line_among_batches_of_its_size(copied):
    def train():
        for batch in data[:12]:
            output = model(batch)
            output.sum().backward()
            record = types.SimpleNamespace(own=output.data.clone() if copied else output.data)
            record.me = record
            profiler.step()

    gc.collect()
    model, data = nn.Linear(256, 256), [torch.ones(128, 256) for _ in range(200)]
    with gc_paused(), MemProfiler(model) as profiler:
        train()
    (cycle,) = report(profiler)["findings"]
    assert (cycle["kind"], cycle["bytes"]) == ("reference_cycle", 128 * 256 * 4)
    assert cycle["source"].endswith(line_of(train, "clone" if copied else "model(batch)"))
    assert "held by SimpleNamespace.own" in cycle["message"]


class Tower(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(64, 64) for _ in range(20)))

    def forward(self, rows):
        states = [torch.ones(rows, 64)]
        for layer in self:
            states.append(layer(states[-1]))
        return states[1:]


def tower_findings(after, steps=12, spread=0, **options):
    """`after` gets a state that outlives the loop, and that has the step's outputs."""
    gc.collect()
    state, draw = types.SimpleNamespace(model=Tower(), kept=[], others=[]), random.Random(0)
    with gc_paused(), MemProfiler(state.model, **options) as profiler:
        for state.step in range(steps):
            state.outputs = state.model(draw.randint(512 - spread, 512 + spread))
            state.outputs[-1].sum().backward()
            state.model.zero_grad()
            after(state)
            profiler.step()
    return report(profiler)["findings"]


@pytest.mark.parametrize("layers", [slice(-1, None), slice(15, 17), slice(None)])
@pytest.mark.parametrize("kind", ["leak", "reference_cycle"])
@pytest.mark.parametrize("spread", [0, 64])
def test_only_the_layers_whose_outputs_are_kept_are_counted(layers, kind, spread):
    def after(state):
        record = types.SimpleNamespace(own=[output.detach() for output in state.outputs[layers]])
        record.me, state.record = record, record
        if kind == "leak":
            state.kept.append(record)

    (finding,) = tower_findings(after, spread=spread)
    assert finding["kind"] == kind and finding["source"].endswith(line_of(Tower, "append"))
    assert finding["bytes"] == pytest.approx(len(range(20)[layers]) * 512 * ROW, rel=spread / 512)


def test_a_caught_exception_is_a_cycle_of_its_functions_variables():
    def check(scores):
        try:
            raise ValueError
        except ValueError as error:
            _reason = error

    (cycle,) = tower_findings(lambda state: check(state.outputs[3].detach()))
    assert (cycle["kind"], cycle["bytes"]) == ("reference_cycle", 512 * ROW)
    assert "held by scores in check()" in cycle["message"]


def in_a_tree(tensor):
    root = types.SimpleNamespace(own=tensor)
    root.children = [types.SimpleNamespace(parent=root) for _ in range(200)]
    return root


def in_a_ring(tensor):
    ring = [types.SimpleNamespace(own=None if index else tensor) for index in range(50)]
    for index, link in enumerate(ring):
        link.before = ring[index - 1]
    return ring[25]


def in_a_generator(tensor):
    def rows(owner, own):
        yield from own

    owner = types.SimpleNamespace()
    owner.rows = rows(owner, tensor)
    return owner


def in_a_model(tensor):
    model = nn.Sequential(nn.Module())
    model[0].weight = nn.Parameter(tensor.clone())
    model.run = model.forward
    return model


@pytest.mark.parametrize("tie", [in_a_tree, in_a_ring, in_a_generator, in_a_model])
@pytest.mark.parametrize("held", ["never", "latest", "all"])
def test_a_cycle_of_any_form_is_what_the_collector_frees(tie, held):
    def after(state):
        knot = tie(state.outputs[3].detach())
        state.kept = {"never": [], "latest": [knot], "all": [*state.kept, knot]}[held]

    (finding,) = tower_findings(after)
    assert finding["kind"] == ("leak" if held == "all" else "reference_cycle")
    assert finding["bytes"] == 512 * ROW


def test_a_list_in_a_generator_is_named():
    def stream():
        shown = []
        while True:
            shown.append(torch.ones(512, 64))
            passing = torch.ones(8)
            seen.append(weakref.ref(passing))
            yield
            del passing
            assert seen[-1]() is None

    seen, batches = [], stream()
    (leak,) = tower_findings(lambda state: next(batches))
    assert leak["bytes"] == 512 * ROW and "the list shown in stream()" in leak["message"]


def test_a_generator_that_only_reads_a_list_does_not_name_it():
    def draws(pool):
        while True:
            yield len(pool)

    def after(state):
        if not state.others:
            state.others = draws(memory := [])
            state.agent = types.SimpleNamespace(memory=memory)
        state.agent.memory.append(torch.ones(512, 64))
        next(state.others)

    (leak,) = tower_findings(after)
    assert "the list SimpleNamespace.memory" in leak["message"]


def test_a_list_that_a_generator_shares_with_a_closure_is_named():
    def stream():
        shown = []
        while True:
            (lambda: shown.append(torch.ones(512, 64)))()
            yield

    batches = stream()
    (leak,) = tower_findings(lambda state: next(batches))
    assert "the list shown in stream()" in leak["message"]


def test_a_key_that_is_a_module_or_a_weight_is_not_printed():
    def after(state):
        state.others = state.others or {state.model: {next(state.model.parameters()): []}}
        (inner,) = state.others[state.model].values()
        inner.append(torch.ones(512, 64))

    (leak,) = tower_findings(after)
    assert "the list SimpleNamespace.others[...][...]." in leak["message"]


def test_a_stale_view_with_a_hook_does_not_hide_a_leak():
    weight = nn.Parameter(torch.ones(4))

    def after(state):
        if not state.others:
            state.others = weight.chunk(2)
            state.others[0].register_hook(lambda gradient: None)
        weight.detach().add_(1)
        state.kept.append(torch.ones(512, 64))

    (leak,) = tower_findings(after)
    assert "the list SimpleNamespace.kept" in leak["message"]


def test_a_leak_of_stale_views_that_are_kept_a_step_late_has_a_holder():
    def after(state):
        state.kept += state.others
        scores = state.model[0].bias + torch.ones(512, 64)
        state.others = [scores.chunk(2)[0]]
        scores.detach().add_(1)

    (leak,) = tower_findings(after, trace=[7, 8])
    assert leak["bytes"] == 512 * ROW and " held by " in leak["message"]


def test_a_cycle_may_have_its_tensor_at_the_end_of_a_long_dict():
    def after(state):
        record = types.SimpleNamespace(own=dict.fromkeys(range(3000)))
        record.me, record.own[-1] = record, torch.ones(512, 64)

    (cycle,) = tower_findings(after)
    assert (cycle["kind"], cycle["bytes"]) == ("reference_cycle", 512 * ROW)


@pytest.mark.parametrize(("nodes", "kind"), [(5_000, "reference_cycle"), (11_000, "leak")])
def test_two_steps_cycles_share_a_walk_of_20000_objects(nodes, kind):
    def after(state):
        ring = last = [state.outputs[3].detach().clone()]
        for _ in range(nodes):
            last = [last]
        ring.append(last)

    assert [finding["kind"] for finding in tower_findings(after)] == [kind]


def test_what_a_growing_graph_saved_is_a_leak_though_it_is_in_a_cycle():
    weight = nn.Parameter(torch.ones(64))

    def after(state):
        batch = in_a_tree(torch.ones(512, 64))
        state.total = getattr(state, "total", 0) + (batch.own @ weight).sum()

    (leak,) = tower_findings(after)
    assert leak["kind"] == "leak" and "SimpleNamespace.total" in leak["message"]
    assert leak["bytes"] == 512 * ROW


def test_a_cycle_is_not_charged_for_what_its_lasting_owner_holds():
    class Note:
        def __init__(self, state):
            self.me, self.owner, self.own = self, state, state.outputs[3].detach()
            state.note = self

    (cycle,) = tower_findings(Note)
    assert (cycle["kind"], cycle["bytes"]) == ("reference_cycle", 512 * ROW)


def test_a_cycle_may_run_through_the_tensor_itself():
    def after(state):
        state.last = state.outputs[3].detach()
        state.last.note = types.SimpleNamespace(tensor=state.last)

    (cycle,) = tower_findings(after)
    assert (cycle["kind"], cycle["bytes"]) == ("reference_cycle", 512 * ROW)


def test_small_cycles_do_not_vouch_for_a_lasting_object_of_their_class():
    class Job:
        def __init__(self, own):
            self.me, self.own = self, own

    def after(state):
        current.own, state.last = state.outputs[3].detach(), Job(torch.ones(4))

    current = Job(None)
    assert tower_findings(after) == []


@pytest.mark.parametrize("detached", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_a_hook_that_refers_to_its_tensor_is_a_lasting_leak(detached, named):
    def after(state):
        scores = state.model[0].bias + torch.ones(512, 64)
        mask = scores.detach() if detached else scores
        handles.append(scores.register_hook(lambda gradient: gradient * mask))
        state.last = scores if named else None
        seen.append(weakref.ref(scores))

    handles, seen = [], []
    findings = tower_findings(after)
    gc.collect()
    assert (seen[0]() is None) == detached
    for handle in handles:
        handle.remove()
    assert seen[0]() is None
    found = [(f["kind"], f["bytes"], "remove the hook" in f["message"]) for f in findings]
    assert found == [("leak", 512 * ROW, True)] * (not detached)


@pytest.mark.parametrize("rows", [8, 512])
def test_a_window_among_batches_of_varying_size_is_no_part_of_a_leak(rows):
    def after(state):
        state.kept.append(torch.ones(rows, 64))
        state.others = [*state.others[-1:], state.outputs[3][:, :32].detach().clone()]

    (leak,) = tower_findings(after, spread=256)
    assert leak["bytes"] == rows * ROW and "the list SimpleNamespace.kept" in leak["message"]


def test_a_list_of_placeholders_is_named_as_it_fills():
    def after(state):
        state.kept = state.kept or [None] * 100
        state.kept[state.step] = torch.ones(8, 64)

    (leak,) = tower_findings(after, spread=256)
    assert leak["bytes"] == 8 * ROW and "the list SimpleNamespace.kept" in leak["message"]


def logging_loop(entry, width=64, every=5, losses=False, **options):
    """`entry` picks what to keep of the loop's variables, which live on into the next step."""
    gc.collect()
    model, logged, history = nn.Linear(64, width), [], []
    with MemProfiler(model, **options) as profiler:
        for step in range(every * 8):
            inputs = torch.ones(512, 64)
            scores = model(inputs)
            scores.sum().backward()
            history += [scores.detach().sum()] * losses
            if step % every == 0:
                logged.append(entry(inputs, scores))
            profiler.step()
    (leak,) = report(profiler)["findings"]
    return leak


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        (lambda inputs, scores: scores.detach(), "Store .item() or a summary"),
        (lambda inputs, scores: scores.detach()[:2], "store a .clone()"),
        (lambda inputs, scores: scores, "keeps its autograd graph"),
    ],
)
def test_a_list_that_takes_a_variables_value_now_and_then_is_named(entry, advice, width):
    leak = logging_loop(entry, width)
    assert leak["bytes"] == round(512 * width * 4 / 5)
    assert "the list logged" in leak["message"] and advice in leak["message"]


def test_one_entry_may_take_the_values_of_two_variables():
    leak = logging_loop(lambda inputs, scores: {"inputs": inputs, "scores": scores.detach()})
    assert leak["bytes"] == round(2 * 512 * ROW / 5) and " logged" in leak["message"]


def test_the_rerun_that_a_leak_asks_for_names_its_list():
    options = {"entry": lambda inputs, scores: scores.detach(), "every": 10, "losses": True}
    assert "rerun with profiler.trace=[70,71]." in logging_loop(**options, trace=[])["message"]
    assert "the list logged" in logging_loop(**options, trace=[70, 71])["message"]


def test_a_list_of_early_results_is_not_blamed_for_a_later_leak():
    def after(state):
        state.last = state.outputs[3].detach().clone()
        state.kept += [state.last] * (state.step < 2)
        state.others.append(torch.ones(512, 64).untyped_storage())

    (leak,) = tower_findings(after, steps=20)
    assert leak["bytes"] == 512 * ROW and "SimpleNamespace.kept" not in leak["message"]


def test_a_lines_last_results_do_not_stand_for_those_that_a_list_keeps():
    def after(state):
        made = [torch.ones(len(state.outputs[0]) + 1, 64) for _ in range(32)]
        state.kept += made[:30]
        state.others = made[30:]
        sizes.append(30 * made[0].nbytes)

    sizes = []
    (leak,) = tower_findings(after, spread=256, trace=[8])
    assert leak["bytes"] == pytest.approx(sizes[8], rel=0.2)


def test_a_cycle_that_no_trace_saw_has_the_rate_between_its_collections():
    def after(state):
        if state.step >= 10:
            record = [torch.ones(512, 64)]
            record.append(record)
        if state.step % 5 == 4:
            gc.collect()

    cycle = tower_findings(after, steps=22, trace=[])[0]
    assert (cycle["kind"], cycle["bytes"]) == ("reference_cycle", 512 * ROW)


@pytest.mark.parametrize("entry", [lambda model: model, lambda model: {"model": model, "loss": 1}])
@pytest.mark.parametrize("most", [None, 3])
def test_copies_of_the_model_are_named_by_their_list(entry, most):
    def after(state):
        state.kept = [*state.kept[-most:]] if most else state.kept
        state.kept.append(entry(copy.deepcopy(state.model)))

    bystander = nn.Module()
    bystander.parameters = bystander.children = "no method"
    found = [
        (f["bytes"], "the list SimpleNamespace.kept" in f["message"]) for f in tower_findings(after)
    ]
    assert found == [(20 * 65 * ROW, True)] * (most is None)


def test_a_traced_batch_that_is_far_larger_does_not_set_a_leaks_rate():
    model, kept = nn.Linear(1024, 64), []
    with MemProfiler(model, trace=[4, 7, 10]) as profiler:
        for step in range(12):
            batch = torch.ones(2048 if step == 10 else 128 + 64 * (step % 3 - 1), 1024)
            output = model(batch)
            output.sum().backward()
            kept.append(output.detach())
            profiler.step()
    leak = report(profiler)["findings"][0]
    assert leak["bytes"] == 128 * 64 * 4 and leak["message"].startswith("Leak: about 32.0 KiB")


def test_two_lists_have_their_total_rate_among_batches_of_varying_size():
    def after(state):
        state.kept.append(torch.ones(64, 64))
        state.others.append(torch.ones(32, 64))

    (leak,) = tower_findings(after, spread=256)
    assert leak["bytes"] == 96 * ROW and "the list SimpleNamespace.kept" in leak["message"]


@pytest.mark.parametrize("leaks", [False, True])
def test_a_cycle_that_is_collected_does_not_hide_a_growing_graph(leaks):
    gc.collect()
    model, total = mlp(256), 0
    with gc_paused(), MemProfiler(model) as profiler:
        for step in range(24):
            output = model(torch.ones(128, 256))
            output.sum().backward()
            record = types.SimpleNamespace(own=output.detach())
            record.me = record
            if leaks:
                total = total + model(torch.ones(128, 256)).sum()
            if step % 6 == 5:
                gc.collect()
            profiler.step()
    result = report(profiler)
    assert kinds(result) == ["reference_cycle", *["leak"] * leaks]
    assert ("held by total" in result["findings"][-1]["message"]) == leaks


def test_a_bounded_cache_of_outputs_size_is_not_blamed_on_the_output():
    @functools.lru_cache(1000)
    def table(_step):
        return torch.zeros(128, 256)

    model = nn.Linear(256, 256)
    with MemProfiler(model) as profiler:
        for step in range(12):
            output = model(torch.ones(128, 256))
            output.sum().backward()
            table(step)
            profiler.step()
    (leak,) = report(profiler)["findings"]
    assert leak["source"].endswith(line_of(table.__wrapped__, "zeros"))


def test_entries_that_point_to_their_owner_are_not_a_filling_list():
    owner, draw = types.SimpleNamespace(weights=torch.ones(64)), random.Random(0)

    def gathers_beside_two_metrics(script):
        gathers(script)
        lasts = (script.output.detach() * owner.weights for _ in range(2))
        owner.metrics = [types.SimpleNamespace(owner=owner, last=last) for last in lasts]

    (finding,) = Script(gathers_beside_two_metrics, lambda _: draw.randint(32, 64), 60).findings
    assert "held by Script.all" in finding["message"]


def test_a_table_that_is_rebuilt_for_each_length_is_not_blamed_for_storages():
    model, storages, draw = mlp(), [], random.Random(0)
    model.register_buffer("table", None)

    def loss_of(model):
        rows = torch.ones(draw.randint(32, 64), 64)
        model.table = torch.cat([rows, rows], 1)
        storages.append((rows * 2).untyped_storage())
        return model(rows).sum()

    (finding,) = loop(model, torch.optim.SGD(model.parameters()), loss_of, steps=12)["findings"]
    assert finding["kind"] == "leak" and "held by" not in finding["message"]


@pytest.mark.parametrize("most", [2, 20])
def test_a_window_that_is_full_does_not_excuse_a_concatenation(most, capsys):
    window = collections.deque(maxlen=most)

    def gathers_beside_a_window(script):
        script.recent.clear()
        window.append(torch.ones(64, 64))
        gathers(script)

    (finding,) = Script(gathers_beside_a_window, steps=100).findings
    assert "held by Script.all" in finding["message"] and "Leak" in capsys.readouterr().err


@pytest.mark.parametrize("every", [1, 4])
def test_a_replay_buffer_behind_a_full_window_is_no_leak(every, capsys):
    frames, replay = collections.deque(maxlen=4), collections.deque(maxlen=1000)

    def plays(script):
        script.recent.clear()
        frames.append(script.output.detach() * 2)
        if not script.step % every:
            replay.append((frames[-1], script.step))

    assert Script(plays, steps=100).findings == [] and "Leak" not in capsys.readouterr().err


@pytest.mark.parametrize(("every", "steps"), [(1, 14), (1, 60), (5, 66)])
@pytest.mark.parametrize("seed", range(4))
def test_a_window_that_fills_and_stops_is_never_announced(every, steps, seed, capsys):
    window, draw = collections.deque(maxlen=12), random.Random(seed)

    def fills_a_window(script):
        script.recent.clear()
        if not script.step % every:
            window.append(script.output.detach() * 2)

    assert Script(fills_a_window, lambda _: draw.randint(16, 128), steps).findings == []
    assert "Leak" not in capsys.readouterr().err


def test_a_window_for_each_class_is_no_leak():
    bank, draw = {label: collections.deque(maxlen=16) for label in range(100)}, random.Random(0)

    def files_rows(script):
        script.recent.clear()
        for row in script.output.detach()[:8]:
            bank[draw.randrange(100)].append(row.clone())

    assert Script(files_rows, steps=40).findings == []


@pytest.mark.parametrize("zeroes_first", [True, False])
@pytest.mark.parametrize("most", [None, 1])
def test_kept_gradients_are_named_by_their_list(zeroes_first, most):
    gc.collect()
    model, history = mlp(256), collections.deque(maxlen=most)
    with MemProfiler(model) as profiler:
        for _ in range(12):
            if zeroes_first:
                model.zero_grad()
            model(torch.ones(8, 256)).sum().backward()
            history.append(model[2].weight.grad.detach())
            if not zeroes_first:
                model.zero_grad()
            profiler.step()
    found = [(f["bytes"], "deque history" in f["message"]) for f in report(profiler)["findings"]]
    assert found == [(256 * 256 * 4, True)] * (most is None)


def test_an_average_that_chains_its_graph_is_not_charged_with_the_tensor_that_it_replaces():
    gc.collect()
    model, state = nn.Linear(512, 512, bias=False), {"average": torch.zeros(512, 512)}
    with MemProfiler(model) as profiler:
        for step in range(100):
            model(torch.ones(512)).sum().backward()
            state["average"] = 0.99 * state["average"] + 0.01 * model.weight
            if step == 19:
                state["sample"] = torch.ones(64, 64)
            profiler.step()
    (finding,) = report(profiler)["findings"]
    assert finding["bytes"] == 2 * 8  # each product saves its Python number


def test_a_loss_that_is_a_view_is_named_after_an_evaluation_of_one_step():
    gc.collect()
    model, losses = mlp(), []
    with MemProfiler(model) as profiler:
        for step in range(40):
            model.train()(torch.ones(8, 64)).sum().backward()
            profiler.step()
            if step % 5 == 4:
                output = model.eval()(torch.ones(256, 64))[:, 0]
                losses.append(nn.functional.mse_loss(output, torch.ones(256)))
                del output
                profiler.step()
    assert "held by the list losses" in report(profiler)["findings"][0]["message"]


def test_a_list_of_losses_is_named_for_the_inputs_gradients_that_it_keeps():
    def loss_of(model):
        points = torch.ones(256, 64, requires_grad=True)
        (slope,) = torch.autograd.grad(model(points).tanh().sum(), points, create_graph=True)
        penalties.append(slope.square().mean())
        return penalties[-1]

    model, penalties = mlp(), []
    (finding,) = loop(model, torch.optim.SGD(model.parameters()), loss_of, steps=12)["findings"]
    assert "the list penalties" in finding["message"] and ".item()" in finding["message"]
    assert finding["bytes"] == 2 * 256 * ROW + 4


def test_a_loss_that_is_a_view_is_to_be_kept_as_a_number():
    def loss_of(model):
        losses.append(nn.functional.mse_loss(model(torch.ones(256, 64)), torch.ones(256, 64)))
        return losses[-1]

    model, losses = mlp(), []
    (finding,) = loop(model, torch.optim.SGD(model.parameters()), loss_of, steps=12)["findings"]
    assert "the list losses" in finding["message"] and ".item()" in finding["message"]


def test_a_tuple_that_another_thread_is_building_is_left_alone():
    """Any second reference to it makes `tuple()` raise SystemError."""
    begun, go_on = threading.Event(), threading.Event()

    def parts():
        yield torch.ones(4)
        begun.set()
        go_on.wait()

    with ThreadPoolExecutor() as pool:
        built = pool.submit(tuple, parts())
        begun.wait()
        held = contents([])
        go_on.set()
        assert len(built.result()) == 1
    assert not any(own is built.result()[0] for own in held)


WITH_WORKER = """
import gc, psutil, torch
from minitrain.profiler import MemProfiler

records = [{"boxes": [float(number)], "file": f"{number:0200}"} for number in range(400_000)]
gc.disable()  # a full collection writes to them too
model, losses = torch.nn.Linear(4, 1), []
batches = iter(torch.utils.data.DataLoader(torch.ones(64, 4), num_workers=1))
with MemProfiler(model, trace=[8], log_dir="run") as profiler:
    for step in range(12):
        loss = model(next(batches)).sum()
        loss.backward()
        losses.append(loss.detach())
        profiler.step()
        if step in (7, 8):
            print(psutil.Process().memory_full_info().uss)
"""


def test_the_search_for_a_holder_copies_no_data_set_that_a_worker_shares():
    before, after = map(int, python("-c", WITH_WORKER).stdout.split())
    assert after - before < 400_000 * 100  # a record takes over 500 bytes
    assert "the list losses" in report("run")["findings"][0]["message"]


def test_the_list_of_losses_is_named_under_saved_tensor_hooks():
    model, losses = mlp(), []
    with MemProfiler(model) as profiler:
        for _ in range(12):
            with torch.autograd.graph.save_on_cpu():
                losses.append(model(torch.ones(256, 64)).square().sum())
            profiler.step()
    sum(losses).backward()  # an output that is packed as it is would keep its graph for good
    assert "held by the list losses" in report(profiler)["findings"][0]["message"]


@pytest.mark.parametrize("bounded", [False, True])
def test_a_record_with_a_slice_of_the_data_is_not_the_collection_that_grows(bounded):
    labels = torch.ones(100, 8)

    def after(state):
        if not state.step:
            state.kept = collections.deque(maxlen=100) if bounded else []
        state.kept.append({"scores": torch.ones(64, 64), "labels": labels[state.step]})

    named = [own["message"] for own in tower_findings(after)]
    assert ["the list SimpleNamespace.kept." in text for text in named] == [True] * (not bounded)


@pytest.mark.parametrize("outer", [list, functools.partial(collections.deque, maxlen=200)])
def test_a_list_among_many_that_stand_still_is_the_holder(outer):
    def after(state):
        if not state.step:
            state.kept = outer([torch.ones(1)] for _ in range(99))
        state.kept[-1].append(torch.ones(64, 64))

    (leak,) = tower_findings(after)
    assert "the list SimpleNamespace.kept[...]" in leak["message"]


def test_a_small_leak_is_named_among_many_larger_variables():
    def after(state):
        state.latest = [torch.ones(100 + number, 64) for number in range(20)]
        state.kept.append(torch.ones(4))

    (leak,) = tower_findings(after)
    assert leak["source"].endswith(line_of(after, "append")) and ".kept" in leak["message"]


def test_a_weights_earlier_data_that_is_kept_has_its_line_and_holder():
    model, path = nn.Linear(64, 64), []

    def update(step):
        model.weight.data = model.weight.data * 0.5
        path.append(model.weight.data)

    optimizer = torch.optim.SGD(model.parameters(), 0)
    (leak,) = loop(model, optimizer, lambda m: m(torch.ones(64)).sum(), 12, update)["findings"]
    assert leak["source"].endswith(line_of(update, "0.5")) and "the list path" in leak["message"]


CURVE = """
import torch
from tests.helpers import loop, mlp

model = mlp()
curve = [torch.ones((), requires_grad=True)]
for _ in range(100_000):
    curve.append(curve[-1] + 1)
optimizer = torch.optim.SGD(model.parameters(), 0)
more = lambda step: curve.append(curve[-1] + 1)
loop(model, optimizer, lambda m: m(torch.ones(64)).sum(), 3, more, trace=[2])
curve.clear()
print("freed")
"""


def test_a_list_of_every_sum_in_a_long_chain_can_still_be_freed():
    assert isolated("-c", CURVE).stdout == "freed\n"
