import collections
import contextlib
import copy
import gc
import json
import pickle
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch._dynamo.utils import counters
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

from minitrain.engine import Engine
from minitrain.profiler import MemProfiler, MemTracerOpHook
from minitrain.profiler.capture.tracing import tracer
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import MemTraceHook
from tests import models
from tests.helpers import (
    MIB,
    TOY,
    environment,
    kinds,
    line_of,
    loop,
    mlp,
    nbytes,
    needs_torchscript,
    python,
    report,
    same_weights,
    write,
)
from tests.isolation import isolated

ORACLE = Path(__file__).with_name("allocation_events.py")


def adam(model):
    return torch.optim.AdamW(model.parameters())


def small(device="cpu"):
    model, inputs = mlp().to(device), torch.randn(8, 64, device=device)
    return model, adam(model), lambda model: model(inputs).sum()


def test_peaks_equal_torch_profilers_to_the_byte():
    ours, torchs = (
        json.loads(isolated(ORACLE, by, "gpt", "conv", "lstm").stdout)
        for by in ("by_minitrain", "by_torch")
    )
    assert ours == torchs and len(ours["lstm"]) == 4


@pytest.mark.cuda
@pytest.mark.parametrize("build", [models.gpt, models.conv, models.lstm])
def test_cuda_peaks_equal_max_memory_allocated(build):
    model, loss_of = build("cuda")
    optimizer = adam(model)
    ours = loop(model, optimizer, loss_of)["steps"][-1]["peak_bytes"]
    torch.cuda.reset_peak_memory_stats()
    loss_of(model).backward()
    optimizer.step()
    assert ours == torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("build", [models.gpt, models.resnet])
def test_weights_are_identical_with_the_profiler_on_and_off(build):
    trained = []
    for enabled in (True, False):
        torch.manual_seed(0)
        model, loss_of = build()
        optimizer = adam(model)
        with MemProfiler(model, optimizer, enabled=enabled) as profiler:
            for _ in range(4):
                loss_of(model).backward()
                optimizer.step()
                profiler.step()
        trained.append(model)
    same_weights(*trained)


def test_no_tensor_is_kept_alive_and_nothing_is_left_behind():
    model, optimizer, _ = small()
    before = (torch.autograd.backward, list(gc.callbacks), [dict(vars(m)) for m in model.modules()])
    gc.disable()
    try:
        with MemProfiler(model, optimizer, trace=range(6)) as profiler:
            kept = []
            for _ in range(6):
                inputs = torch.randn(8, 64)
                output = model(inputs)
                output.sum().backward()
                kept.append(torch.ones(9))  # so that the holders are searched for
                storages = [weakref.ref(t.untyped_storage()) for t in (inputs, output)]
                profiler.step()
                del inputs, output
                assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()
    assert before == (torch.autograd.backward, gc.callbacks, [vars(m) for m in model.modules()])
    assert not _global_optimizer_pre_hooks and not _global_optimizer_post_hooks


def test_a_profiled_model_dies_without_the_garbage_collector():
    model, optimizer, _ = small()
    weight, hook = weakref.ref(model[0].weight), MemTraceHook()
    gc.disable()
    try:
        Trainer(Engine(model, optimizer, nn.MSELoss())).fit([(torch.ones(64),) * 2], hooks=[hook])
        del model, optimizer, hook
        assert weight() is None
    finally:
        gc.enable()


def test_a_report_keeps_none_of_its_callers_variables():
    def train():
        model, optimizer, loss_of = small()
        with MemProfiler(model, optimizer) as profiler:
            loss_of(model).backward()
            profiler.step()
        (profiler.log_dir / "rank-0/heartbeat.json").unlink(missing_ok=True)  # as in a short run
        profiler.show()
        return weakref.ref(model)

    train()  # a first import may leave cycles of its own
    gc.disable()
    try:
        assert train()() is None
    finally:
        gc.enable()


def test_a_plain_loops_phases_regions_and_test_steps(device):
    model, optimizer, loss_of = small(device)
    with MemProfiler(model, optimizer) as profiler:
        loss_of(model).backward()
        optimizer.step()
        with profiler.region("logging"):
            torch.empty(MIB // 4, device=device)
        profiler.step()
        with torch.no_grad():
            loss_of(model.eval())
        profiler.step()
    result = report(profiler)
    train, test = result["steps"]
    assert list(train["phases"]) == ["data", "forward", "backward", "other", "optimizer", "logging"]
    assert train["phases"]["logging"]["peak_bytes"] == train["end_bytes"] + MIB
    assert (test["mode"], test["step"], list(test["phases"])) == ("test", 0, ["data", "forward"])
    assert result["traced"] == [{"step": 0, "mode": "train"}, {"step": 0, "mode": "test"}]


@pytest.mark.parametrize("trains_in_eval_mode", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_an_evaluation_before_a_step_that_is_due_a_trace_is_traced_once(
    trains_in_eval_mode, gradients
):
    model, optimizer, loss_of = small()
    with MemProfiler(model, optimizer, trace=[0]) as profiler:
        for _ in range(20):
            with torch.set_grad_enabled(gradients):
                loss_of(model.eval())
            profiler.step()
        for _ in range(2):
            with torch.no_grad():  # as for pseudo-labels
                loss_of(model.eval())
            loss_of(model.train(not trains_in_eval_mode)).backward()
            profiler.step()
    result = report(profiler)
    alike = trains_in_eval_mode and gradients  # nothing tells the two kinds of step apart in time
    assert result["traced"] == [{"step": 0, "mode": "test"}, {"step": int(alike), "mode": "train"}]
    assert result["trace"]["peak_bytes"] == result["steps"][20 + alike]["peak_bytes"]
    assert any("the next one is traced" in note for note in result["notes"]) == alike


def test_the_step_after_an_evaluation_of_the_usual_length_is_traced_from_its_start():
    model, optimizer, loss_of = small()
    with MemProfiler(model, optimizer, trace=[2]) as profiler:
        for _ in range(3):
            torch.empty(64 * MIB, dtype=torch.uint8)
            loss_of(model.train()).backward()
            profiler.step()
            for _ in range(5):
                with torch.no_grad():
                    loss_of(model.eval())
                profiler.step()
    result = report(profiler, step=2)
    assert len(result["traced"]) == 2 and result["trace"]["phase"] == "data"


def test_storages_from_before_and_from_numpy_count_until_they_die():
    gc.collect()
    model, optimizer, _ = small()
    old = [torch.from_numpy(numpy.zeros(MIB, numpy.uint8))]
    view = torch.from_numpy(old[0].numpy()[10:])
    with MemProfiler(model, optimizer, trace=[1]) as profiler:
        profiler.step()
        del view
        old.clear()
        with torch.no_grad():
            model(torch.from_numpy(numpy.zeros((8192, 64), numpy.float32)))
        profiler.step()
    result = report(profiler)
    first, second = result["steps"]
    assert first["end_bytes"] - second["end_bytes"] == MIB
    assert second["peak_bytes"] - second["end_bytes"] == 3 * 2 * MIB
    assert result["trace"]["peak_bytes"] == second["peak_bytes"]


def test_deep_copies_and_unpickled_tensors_are_counted():
    gc.collect()
    model = nn.Linear(512, 512, bias=False)
    with MemProfiler(model, trace=[]) as profiler:
        profiler.step()
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        profiler.step()
    before, after = report(profiler)["steps"]
    assert after["end_bytes"] - before["end_bytes"] == len(copies) * MIB


def test_batches_from_loader_workers_are_counted():
    gc.collect()
    model, peaks = nn.Linear(64, 64), []
    data = TensorDataset(torch.randn(1024, 64), torch.randn(1024, 64))
    for workers in (0, 1):
        with MemProfiler(model) as profiler:
            for inputs, labels in DataLoader(data, 256, num_workers=workers):
                nn.functional.mse_loss(model(inputs), labels).backward()
                profiler.step()
        del inputs, labels
        peaks.append(report(profiler)["steps"][-1]["phases"]["backward"]["peak_bytes"])
    assert peaks[0] == peaks[1]


def test_the_second_of_four_micro_batches_sets_the_peak(device):
    model, peaks = mlp().to(device), []
    engine = Engine(
        model, torch.optim.SGD(model.parameters()), nn.MSELoss(), gradient_accumulation=4
    )
    batches = [(torch.randn(n, 64),) * 2 for n in (4, 2048, 4, 4)]
    for group in (batches, batches[:2], batches[2:]):
        hook = MemTraceHook()
        Trainer(engine).fit(group, hooks=[hook])
        peaks.append(report(hook.profiler)["peak_bytes"])
    assert peaks[0] == peaks[1] > peaks[2] + MIB


def test_a_model_that_holds_its_profiler_can_be_copied_and_saved():
    model, optimizer, loss_of = small()
    model.profiler = MemProfiler(model, optimizer)
    with model.profiler:
        for _ in range(4):
            loss_of(model).backward()
            for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                same_weights(model, other)
                with other.profiler:
                    other.profiler.step()
            model.profiler.step()
    same_weights(model, pickle.loads(pickle.dumps(model)))
    assert [step["step"] for step in report(model.profiler)["steps"]] == [0, 1, 2, 3]
    figures = model.profiler.ophook.state_dict()
    assert figures and copy.deepcopy(model).profiler.ophook.state_dict() == figures


def test_deep_copies_and_pickles_are_not_profiled():
    model, optimizer, loss_of = small()
    with MemProfiler(model, optimizer) as profiler:
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            loss_of(other)
        profiler.step()
    assert list(report(profiler)["steps"][0]["phases"]) == ["data"]


def test_three_outputs_while_training_and_afterwards(capsys):
    model, optimizer, loss_of = small()
    with MemProfiler(model, optimizer, log_dir="run", refreshrate=2) as profiler:
        for _ in range(5):
            loss_of(model).backward()
            profiler.step()
        live = json.loads(profiler.to_file("out/live.json").read_text())
        flushed = EventAccumulator("run").Reload().Scalars("memory/peak_MiB")
        profiler.show()
    assert (live["status"], len(live["steps"]), len(flushed)) == ("running", 5, 4)
    assert "run: running, 5 steps" in capsys.readouterr().out
    with SummaryWriter("board") as writer:
        profiler.to_tensorboard(writer)
    values = [e.value for e in EventAccumulator("board").Reload().Scalars("memory/peak_MiB")]
    assert values == pytest.approx([step["peak_bytes"] / MIB for step in live["steps"]])


def test_enabling_again_goes_on_with_the_same_run():
    model, optimizer, loss_of = small()
    profiler = MemProfiler(model, optimizer)
    for _ in range(2):
        with profiler:
            loss_of(model).backward()
            profiler.step()
        profiler.step()
    assert [step["step"] for step in report(profiler)["steps"]] == [0, 1]


def test_enabling_again_does_not_recompile_an_optimizers_step():
    model, optimizer, loss_of = small()
    profiler, step = MemProfiler(model, optimizer), torch.compile(optimizer.step, backend="eager")
    compiled = []
    for _ in range(4):
        with profiler:
            loss_of(model).backward()
            step()
            profiler.step()
        compiled.append(counters["frames"]["total"])
    assert 0 < compiled[1] == compiled[3]


def test_a_peak_after_the_last_step_is_kept_when_enabling_again(capsys):
    gc.collect()
    model, optimizer, loss_of = small()
    profiler = MemProfiler(model, optimizer)
    for size in (64 * MIB, 0):
        with profiler:
            loss_of(model).backward()
            profiler.step()
            torch.empty(size, dtype=torch.uint8)
    result = report(profiler)
    assert result["peak_bytes"] == result["steps"][0]["end_bytes"] + 64 * MIB
    profiler.show()
    assert "in data before the profiler was paused" in capsys.readouterr().out


def test_the_ophook_gives_each_modules_figures():
    gc.collect()
    model, hook = (
        nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64)),
        MemTracerOpHook(),
    )
    engine = Engine(model, adam(model), nn.MSELoss(), ophooks=[hook])
    with MemProfiler(engine) as profiler:
        engine.step((torch.randn(32, 64), torch.randn(32, 64)))
        profiler.step()
    hidden, figures = 32 * 256 * 4, hook.state_dict()
    assert figures["1"] == dict.fromkeys(figures["1"], hidden)
    assert (figures["0"]["kept_bytes"], figures["0"]["forward_peak_bytes"]) == (0, hidden)
    assert figures["2"]["backward_peak_bytes"] == hidden + 256 * 64 * 4 + 64 * 4
    assert figures[""]["forward_peak_bytes"] == 2 * hidden


def test_parameters_on_another_device_get_a_notice():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, device="meta"))
    with pytest.warns(UserWarning, match="parameters on meta"), MemProfiler(model) as profiler:
        profiler.step()
    assert report(profiler)["trace"]["categories"]["parameters"] == (16 + 4) * 4


def test_a_bug_in_the_profiler_does_not_stop_training(monkeypatch):
    monkeypatch.setattr(tracer, "Replay", None)
    with pytest.warns(UserWarning, match="Training goes on") as caught:
        result = loop(*small())
    assert (len(caught), len(result["steps"]), result["trace"]) == (1, 4, None)


FULL_DISK = """
import os, resource, signal, torch
from minitrain.profiler import MemProfiler
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
model = torch.nn.Linear(4, 4)
with MemProfiler(model, log_dir="run", trace=[7], refreshrate=1) as profiler:
    for step in range(10):
        if step == 5:
            size = os.path.getsize("run/rank-0/steps.jsonl") + 20
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        model(torch.ones(4)).sum().backward()
        profiler.step()
print("trained")
"""


def test_a_disk_that_fails_at_step_5_gives_one_warning():
    printed = python("-c", FULL_DISK)
    result = report("run")
    assert printed.stdout == "trained\n" and printed.stderr.count("Cannot write") == 1
    assert (result["incomplete"], len(result["steps"])) == (True, 5)


def test_with_no_compiler_there_are_traces_and_a_line_on_what_is_missing(tmp_path):
    train = ("-m", "minitrain", "train", write("toy.yaml", TOY), "device=cpu")
    printed = python(*train, "log_dir=bare", PATH="", CXX="", XDG_CACHE_HOME=str(tmp_path))
    isolated(*train, "log_dir=full")
    bare, full = report("bare"), report("full")
    assert printed.stderr.count("no C++ compiler") == 1 and "Peak " in printed.stdout
    assert bare["peak_bytes"] is None and kinds(bare) == []
    assert all(s["peak_bytes"] is None and s["process_bytes"] > 0 for s in bare["steps"])
    assert bare["trace"]["categories"] == full["trace"]["categories"]


def test_a_loop_that_calls_only_the_models_parts_still_has_a_forward_phase():
    model = nn.ModuleDict({"encode": mlp(), "decode": mlp()})
    result = loop(model, adam(model), lambda m: m["decode"](m["encode"](torch.ones(512, 64))).sum())
    assert "forward" in result["steps"][2]["phases"]
    assert result["trace"]["categories"]["activations"] >= 3 * 512 * 64 * 4  # one is used up


def test_a_trace_lets_go_of_what_torch_func_wraps():
    model, ends = mlp(), []

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).sum()

    for trace in ([], [0, 1]):
        gc.collect()
        with MemProfiler(model, trace=trace) as profiler:
            for _ in range(4):
                weights = {name: p.detach() for name, p in model.named_parameters()}
                torch.vmap(torch.func.grad(loss), (None, 0))(weights, torch.ones(8, 64))
                profiler.step()
        ends.append([step["peak_bytes"] for step in report(profiler)["steps"][1:]])
    assert ends[0] == ends[1]
    assert "Under torch.func" in report(profiler, step=0)["trace"]["notes"][-1]


def test_only_the_first_trace_holds_what_a_loss_maps_over_its_rows():
    def loss_of(model):
        return torch.vmap(lambda row: (row + 1).mul(2).add(3).sum())(model(inputs)).sum()

    model, inputs = nn.Linear(4, 512), torch.ones(512, 4)
    untraced, traced = (
        loop(model, torch.optim.SGD(model.parameters()), loss_of, trace=trace)
        for trace in ([], "auto")
    )
    peaks = [[step["peak_bytes"] for step in run["steps"][1:]] for run in (untraced, traced)]
    assert peaks[0] == peaks[1] and kinds(traced) == []
    assert traced["trace"]["notes"][-1].startswith("4.0 MiB was freed")  # four results of 1 MiB


def convolve(adjacency_of, device, rows=256, **options):
    """Backward transposes the adjacency once for each layer."""
    model, nodes = nn.Linear(4, 4).to(device), torch.ones(rows, 4, device=device)

    def loss_of(model):
        adjacency, x = adjacency_of(), nodes
        for _ in range(8):
            x = adjacency @ model(x)
        return x.sum()

    result = loop(model, torch.optim.SGD(model.parameters()), loss_of, **options)
    return [step["peak_bytes"] for step in result["steps"]], result["trace"]


def test_a_trace_holds_no_copy_of_a_csr_tensor_that_was_there_before(device):
    rows = 1024  # so that it is notable beside cuBLAS's workspaces
    adjacency = torch.ones(rows, rows, device=device).to_sparse_csr()
    runs = [convolve(lambda: adjacency, device, rows, trace=own)[0] for own in ([], [], "auto")]
    assert runs[1] == runs[2]


def test_a_small_csr_tensor_costs_a_trace_nothing():
    unused, model = torch.eye(64).to_sparse_csr(), mlp()
    result = loop(model, torch.optim.SGD(model.parameters()), lambda m: m(torch.ones(64)).sum())
    assert result["trace"]["notes"] == [] and unused.layout is torch.sparse_csr


def test_a_trace_says_what_it_held_of_csr_tensors_that_the_step_makes():
    def adjacency_of():
        return torch.ones(256, 256).to_sparse_csr()

    untraced, _ = convolve(adjacency_of, "cpu", trace=[])
    traced, trace = convolve(adjacency_of, "cpu")
    assert traced[1:] == untraced[1:] and "compressed sparse" in trace["notes"][-1]
    with pytest.raises(torch.OutOfMemoryError), pytest.warns(UserWarning, match=r"trace=\[\]"):
        convolve(adjacency_of, "cpu", limit=max(untraced) + MIB, log_dir="run")
    assert all(tensor["category"] for tensor in report("run")["failure"]["tensors"])


@pytest.mark.parametrize(("swaps", "traced"), [([0], [1, 2]), ([1], [0, 2]), (range(4), [2])])
def test_parameters_can_be_swapped_while_profiled(swaps, traced):
    model = nn.Linear(4, 4)
    with MemProfiler(model) as profiler:
        for step in range(4):
            model(torch.ones(4)).sum().backward()
            if step in swaps:  # as `to` does for a tensor subclass
                torch.utils.swap_tensors(model.weight, nn.Parameter(torch.full((4, 4), 2.0)))
            profiler.step()
    assert model.weight.sum() == 32
    assert [trace["step"] for trace in report(profiler)["traced"]] == traced


def test_a_swap_on_another_thread_leaves_the_trace_running():
    with MemProfiler(nn.Identity()) as profiler, ThreadPoolExecutor() as pool:
        pool.submit(lambda: torch.utils.swap_tensors(torch.ones(1), torch.ones(1))).result()
        profiler.step()
    assert report(profiler)["trace"]["step"] == 0 and not torch.autograd._profiler_enabled()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))])
def test_a_copy_of_an_idle_profiler_follows_the_copy_of_its_model(copied):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    model.profiler = MemProfiler(model, optimizer)
    model, optimizer = copied((model, optimizer))
    with model.profiler as profiler:
        model(torch.ones(64)).sum().backward()
        optimizer.step()
        profiler.step()
    assert {"forward", "optimizer"} <= report(profiler)["steps"][0]["phases"].keys()


def test_an_optimizer_that_adapts_a_new_layer_in_an_evaluation_makes_no_train_step():
    model = mlp().eval()
    with MemProfiler(model, trace=[]) as profiler:
        model[0] = nn.Linear(64, 64)
        (model[0].bias.grad,) = torch.autograd.grad(model(torch.ones(64)).sum(), model[0].bias)
        torch.optim.SGD([model[0].bias]).step()
        profiler.step()
    (step,) = report(profiler)["steps"]
    assert step["mode"] == "test" and "optimizer" in step["phases"]


def test_a_workers_batch_that_is_kept_has_the_line_where_it_arrived():
    def train():
        model, kept = nn.Linear(256, 1), []
        with MemProfiler(model) as profiler:
            for inputs in DataLoader(torch.ones(96, 256), 8, num_workers=1):
                kept.append(inputs)
                model(inputs).sum().backward()
                profiler.step()
        return report(profiler)["findings"]

    assert train()[0]["source"].endswith(line_of(train, "DataLoader"))


class Wrapper(torch.optim.Optimizer):
    """As Accelerate's, it leaves out Optimizer.__init__."""

    def __init__(self, step, zero_grad, inner=None):
        self.step, self.zero_grad, self.inner = step, zero_grad, inner


@pytest.mark.parametrize("shows_inner", [True, False])
def test_a_wrapped_optimizer_is_profiled(shows_inner, recwarn):
    model = mlp()
    inner = torch.optim.SGD(model.parameters(), momentum=0.9)
    wrapper = Wrapper(inner.step, inner.zero_grad, inner if shows_inner else None)
    result = loop(model, wrapper, lambda own: own(torch.ones(8, 64)).sum(), trace=[2])
    assert result["trace"]["categories"]["optimizer_state"] == nbytes(model.parameters())
    assert "optimizer" in result["steps"][2]["phases"] and not recwarn


class Delegate(torch.optim.Optimizer):
    """As Lightning Fabric's, it answers with the attributes of the one inside."""

    def __init__(self, inner):
        self.inner, self.step = inner, inner.step

    def __getattr__(self, name):
        return getattr(self.inner, name)


def test_a_wrapped_optimizers_step_alone_makes_a_train_step():
    model = nn.Linear(8, 2).eval()
    optimizer = Delegate(adam(model))
    with MemProfiler(model, optimizer) as profiler:
        (model.weight.grad,) = torch.autograd.grad(model(torch.ones(8)).sum(), model.weight)
        optimizer.step()
        profiler.step()
    assert report(profiler)["steps"][0]["mode"] == "train"


@pytest.mark.parametrize("in_backward", [False, True])
def test_every_optimizer_of_the_models_weights_is_followed_and_no_other(in_backward, device):
    model, other = mlp().to(device), mlp().to(device)
    own = {weight: torch.optim.SGD([weight], momentum=0.9) for weight in model.parameters()}
    foreign = torch.optim.SGD(other.parameters(), momentum=0.9)
    for weight in own if in_backward else ():
        weight.register_post_accumulate_grad_hook(lambda weight: own[weight].step())
    with MemProfiler(model, own[model[2].weight], trace=[2]) as profiler:
        for _ in range(3):
            other(model(torch.ones(512, 64, device=device))).sum().backward()
            for optimizer in (foreign,) if in_backward else (foreign, *own.values()):
                optimizer.step()
            profiler.step()
    result = report(profiler)
    assert result["trace"]["categories"]["optimizer_state"] == nbytes(model.parameters())
    assert ("optimizer" in result["steps"][2]["phases"]) != in_backward


def test_optimizers_that_pile_up_are_a_leak():
    model, kept = mlp(256), []
    with MemProfiler(model) as profiler:
        for _ in range(12):
            model(torch.ones(256)).sum().backward()
            kept.append(torch.optim.SGD(model.parameters(), momentum=0.9))
            kept[-1].step()
            profiler.step()
    (leak,) = report(profiler)["findings"]
    assert leak["bytes"] == nbytes(model.parameters()) and "optimizers of the" in leak["message"]


@pytest.mark.parametrize("called", [True, False], ids=["the model", "its parts"])
def test_what_the_loop_lets_go_is_freed_while_the_profiler_lives(called):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with MemProfiler(model, optimizer, trace=[2]) as profiler:
        for _ in range(2):
            (model if called else model[0])(torch.ones(64)).sum().backward()
            optimizer.step()
            profiler.step()
        old = weakref.ref(model[0].weight), weakref.ref(optimizer)
        model[0], optimizer = nn.Linear(64, 64), None
        assert [own() for own in old] == [None, None]
    weight = weakref.ref(model[2].weight)
    del model
    assert weight() is None and profiler.log_dir.exists()


def test_a_wrapper_that_only_the_profiler_has_is_followed_each_time():
    halves = mlp(), mlp()
    profiler = MemProfiler(nn.ModuleList([nn.Sequential(*halves)]), trace=[0, 1])
    for _ in range(2):
        with profiler:
            halves[1](halves[0](torch.ones(64))).sum().backward()
            profiler.step()
    for trace in (report(profiler, step=step)["trace"] for step in (0, 1)):
        assert trace["categories"]["parameters"] == 4 * (64 * 64 + 64) * 4
        assert "0.1.2" in [module["name"] for module in trace["modules"]]


def test_mapped_tensors_that_a_trace_sees_being_loaded_count_once():
    torch.save([torch.ones(MIB // 4), torch.ones(MIB // 4)], "weights.pt")
    model = nn.Identity()
    gc.collect()
    with MemProfiler(model, trace=[1]) as profiler:
        profiler.step()
        model(torch.load("weights.pt", mmap=True))
        profiler.step()
    result = report(profiler)
    assert result["trace"]["peak_bytes"] == result["steps"][0]["end_bytes"] + 2 * MIB


def test_a_model_with_no_forward_is_followed_from_its_first_step():
    model = nn.ModuleDict({"net": mlp()}).eval()
    with MemProfiler(model) as profiler:
        with torch.no_grad():
            model["net"](torch.ones(8, 64))
        profiler.step()
        model.train()["net"](torch.ones(8, 64)).sum().backward()
        profiler.step()
    steps = report(profiler)["steps"]
    assert [(s["mode"], "forward" in s["phases"]) for s in steps] == [
        ("test", True),
        ("train", True),
    ]


def test_a_part_that_is_put_in_after_enable_is_followed_and_the_old_one_freed():
    model = nn.ModuleDict({"net": mlp()})
    old = weakref.ref(model["net"][0].weight)
    with MemProfiler(model, trace=[]) as profiler:
        model["net"] = mlp()
        for _ in range(2):
            model["net"](torch.ones(8, 64)).sum().backward()
            profiler.step()
        assert old() is None
    assert "forward" in report(profiler)["steps"][1]["phases"]


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_frozen_script_module_makes_test_steps():
    model = torch.jit.freeze(torch.jit.script(mlp().eval()))
    with MemProfiler(model) as profiler, torch.no_grad():
        model(torch.ones(8, 64))
        profiler.step()
    result = report(profiler)
    assert (result["steps"][0]["mode"], result["notes"]) == ("test", [])


def test_a_weight_that_refuses_to_tell_its_size_is_counted():
    class Packed(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.numel:
                raise NotImplementedError
            return super().__torch_function__(function, types, args, kwargs)

    model = nn.Linear(4, 4)
    model.packed = nn.Parameter(torch.ones(100).as_subclass(Packed), requires_grad=False)
    with MemProfiler(model) as profiler:
        model(torch.ones(2, 4)).sum().backward()
        profiler.step()
    assert report(profiler)["trace"]["categories"]["parameters"] == (16 + 4 + 100) * 4


class Exported(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x).relu()


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("trace", [[], [0]])
def test_the_model_can_be_scripted_while_it_is_profiled(trace):
    model, inputs = Exported(), torch.randn(8, 4)
    with MemProfiler(model, trace=trace) as profiler:
        torch.jit.script(model).save("model.pt")
        expected = model(inputs)
        profiler.step()
    assert torch.equal(torch.jit.load("model.pt")(inputs), expected)
    assert report(profiler)["notes"] == []


SESSION = """
import torch
from minitrain.profiler import MemProfiler
{}
model = torch.nn.Linear(8, 8)
profiler = MemProfiler(model, log_dir="run", trace=[]); profiler.enable()
model(torch.ones(8)).sum().backward(); profiler.step()
{}
"""


@pytest.mark.parametrize("lines", [("raise torch.OutOfMemoryError()", ""), ("", "mistyped")])
def test_an_unrelated_error_at_a_prompt_does_not_fail_the_run(lines):
    options = {"input": SESSION.format(*lines), "text": True, "capture_output": True}
    session = subprocess.run([sys.executable, "-i"], env=environment(), check=True, **options)
    assert "Traceback" in session.stderr and report("run")["status"] == "finished"


@pytest.mark.cuda
def test_an_allocator_that_reports_nothing_gives_null_and_no_trace():
    train = ("-m", "minitrain", "train", write("toy.yaml", TOY), "log_dir=run")
    printed = python(*train, PYTORCH_ALLOC_CONF="backend:cudaMallocAsync").stdout
    result = report("run")
    assert (result["status"], result["peak_bytes"], result["trace"]) == ("finished", None, None)
    assert "cudaMallocAsync" in printed and "trace=auto" not in printed


def test_a_model_whose_parameters_come_in_groups_is_profiled():
    class Grouped(nn.Linear):
        def parameters(self):
            return [{"params": [self.weight], "lr": 0.01}, {"params": [self.bias]}]

    model = Grouped(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    result = loop(model, optimizer, lambda model: model(torch.ones(8)).sum())
    assert result["trace"]["categories"]["parameters"] == (8 * 2 + 2) * 4


def test_a_validation_before_any_training_makes_test_steps_without_a_call_of_the_model():
    """As Lightning's sanity check does, if `validation_step` calls a layer and not `self`."""
    model = mlp()
    with MemProfiler(model) as profiler:
        for training in (False, False, True, True):
            with torch.set_grad_enabled(training):
                output = model.train(training)[0](torch.ones(64))
                if training:
                    output.sum().backward()
                profiler.step()
    steps = [(step["mode"], step["step"]) for step in report(profiler)["steps"]]
    assert steps == [("test", 0), ("test", 1), ("train", 0), ("train", 1)]


def test_disable_in_a_finally_records_running_out_of_memory():
    model = mlp()
    profiler = MemProfiler(model, limit="1GiB")
    with pytest.raises(torch.OutOfMemoryError):
        profiler.enable()
        try:
            torch.empty(2**30)
        finally:
            profiler.disable()
    result = report(profiler)
    assert result["failure"]["requested_bytes"] == 2**32 and result["notes"] == []


def test_a_retry_inside_except_is_not_failed_by_the_first_error():
    model = mlp()
    try:
        with MemProfiler(model, limit="1GiB"):
            torch.empty(2**30)
    except torch.OutOfMemoryError:
        profiler = MemProfiler(model, limit="1GiB")
        with warnings.catch_warnings(record=True), profiler, contextlib.suppress(RuntimeError):
            torch.empty(2**29)
    result = report(profiler)
    assert result["status"] == "finished" and "2.00 GiB in data of step 0" in result["notes"][-1]


def test_a_profiler_of_a_model_that_was_made_again_says_so():
    old, model = mlp(), mlp()
    optimizer, notes = torch.optim.SGD(model.parameters()), []
    for given in (old, model):
        with MemProfiler(given) as profiler:
            model(torch.ones(64)).sum().backward()
            optimizer.step()
            profiler.step()
        notes.append(report(profiler)["notes"])
    assert "Another model is training" in notes[0][0] and notes[1] == []


def test_the_steps_to_trace_are_any_sequence_but_text():
    model, optimizer, loss_of = small()
    steps = collections.UserList([1])  # like Hydra's, it is no subclass of list
    assert loop(model, optimizer, loss_of, trace=steps)["trace"]["step"] == 1
    with pytest.raises(ValueError, match="list of steps"):
        MemProfiler(model, trace="")


def test_a_copy_that_outlives_its_temporary_run_says_so():
    with MemProfiler(mlp()) as profiler:
        profiler.step()
    returned = pickle.loads(pickle.dumps(profiler))  # as from a joblib worker
    del profiler
    gc.collect()
    with pytest.raises(ValueError, match="Give that one a log_dir"):
        returned.show()


@pytest.mark.filterwarnings("error:The profiler hit")
def test_a_model_can_be_exported_with_dynamic_shapes_in_a_traced_step():
    model, inputs = mlp(), torch.randn(4, 64)
    with MemProfiler(model) as profiler:
        shapes = ({0: torch.export.Dim("batch")},)
        program = torch.export.export(model, (inputs,), dynamic_shapes=shapes)
        profiler.step()
    torch.testing.assert_close(program.module()(inputs[:3]), model(inputs[:3]))


def test_a_container_is_in_eval_mode_if_its_halves_are():
    halves, average = [nn.Linear(4, 4), nn.Linear(4, 1)], nn.Linear(4, 4)
    with MemProfiler(nn.ModuleList(halves)) as profiler:
        halves[1](halves[0](torch.ones(4))).sum().backward()
        profiler.step()
        for half in halves:
            half.eval()
        average(torch.ones(4))
        profiler.step()
    assert [step["mode"] for step in report(profiler)["steps"]] == ["train", "test"]


def test_a_profiler_that_is_turned_off_keeps_no_model():
    model = nn.Linear(1, 1)
    with MemProfiler(model, enabled=False) as profiler:
        weight = weakref.ref(model.weight)
    del model
    assert weight() is None and profiler.log_dir is None


def test_the_batch_is_what_the_trained_part_is_given_beside_a_frozen_parts_result():
    model = nn.ModuleList([nn.Linear(256, 2).eval(), nn.Bilinear(16, 2, 1)])
    with MemProfiler(model) as profiler:
        with torch.no_grad():
            features = model[0](torch.ones(8, 256))
        model[1](torch.ones(8, 16), features).sum().backward()
        profiler.step()
    assert report(profiler)["steps"][0]["batch_shape"] == [8, 16]
