import contextlib
import gc
import itertools
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from minitrain.cli import main
from minitrain.engine import Engine
from minitrain.profiler import MemProfiler
from minitrain.profiler.capture.meters import meter_for
from minitrain.profiler.capture.tracing import tracer
from minitrain.profiler.run.records import Block, Failure, Rank, Start, Trace
from minitrain.profiler.views.advice import failure_advice
from minitrain.profiler.views.dashboard.data import RunData
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import MemTraceHook
from tests import models
from tests.helpers import MIB, ROOT, environment, line_of, loop, mlp, python, report, write

RANK = Rank(0, Start("cpu", 1, "", 0, 0), "out_of_memory", [])


@pytest.mark.parametrize("name", ["gpt", "conv", "lstm"])
def test_a_limit_at_the_peak_passes_and_one_byte_less_fails(name):
    def run(limit):
        model, loss_of = getattr(models, name)()
        return loop(model, torch.optim.AdamW(model.parameters()), loss_of, limit=limit)

    peak = run(None)["peak_bytes"]
    assert run(peak)["status"] == "finished"
    with pytest.raises(torch.OutOfMemoryError):
        run(peak - 1)
    assert torch.empty(2 * peak, dtype=torch.uint8).nbytes > peak  # the limit is lifted


class Greedy(nn.Module):
    def __init__(self, phase, size):
        super().__init__()
        self.weight, self.phase, self.size, self.greedy = (
            nn.Parameter(torch.ones(1)),
            phase,
            size,
            False,
        )

    def forward(self, x):
        size = self.size // 4 if self.greedy else 4
        if self.phase == "forward":
            return x + x.new_empty(size)[:4]
        return x + self.weight.expand(size)[:4]


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("trace", [[0], [3], []])
def test_out_of_memory_is_reported_traced_or_not(phase, trace, device, capsys):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(Greedy(phase, 2**31))).to(device)
    kept = torch.ones(5, MIB, device=device)
    profiler = MemProfiler(model, trace=trace, limit="1GiB")
    with pytest.raises(torch.OutOfMemoryError), profiler:
        for step in range(5):
            model[1][0].greedy = step == 3
            model(torch.ones(4, device=device)).sum().backward()
            profiler.step()
    result, printed = report(profiler), " ".join(capsys.readouterr().err.split())
    failure = result["failure"]
    assert (result["status"], len(result["steps"])) == ("out_of_memory", 3)
    assert (failure["step"], failure["phase"], failure["module"]) == (3, phase, "1.0")
    assert failure["requested_bytes"] == 2**31
    assert sum(failure["categories"].values()) == failure["live_bytes"]
    assert failure["categories"]["retained"] >= 0.99 * kept.nbytes
    assert [5, MIB] in [tensor["shape"] for tensor in failure["tensors"]]
    assert f"Out of memory in {phase} of step 3, in module 1.0" in printed and "2.00 GiB" in printed
    if trace or phase == "forward":
        text = "new_empty" if phase == "forward" else "expand"
        assert failure["source"].endswith(line_of(Greedy.forward, text))


def test_a_real_refusal_by_the_system_is_out_of_memory_too():
    model = nn.Sequential(Greedy("forward", 2**60))
    model[0].greedy, profiler = True, MemProfiler(model)
    with pytest.raises(RuntimeError, match="allocate"), profiler:
        model(torch.ones(4))
    failure = report(profiler)["failure"]
    assert (failure["out_of_memory"], failure["requested_bytes"]) == (True, 2**60)


def test_a_refusal_in_the_words_of_windows_and_mimalloc_is_out_of_memory():
    words = "DefaultCPUAllocator: not enough memory: you tried to allocate 4096 bytes."
    with pytest.raises(RuntimeError), MemProfiler(mlp()) as profiler:
        raise RuntimeError(f"[enforce fail at alloc_cpu.cpp:121] data. {words}")
    assert report(profiler)["failure"]["out_of_memory"]


KILLED = """
import time, torch
from minitrain.profiler import MemProfiler
model, kept = torch.nn.Linear(4, 4), []
with MemProfiler(model, log_dir="run") as profiler:
    for step in range(8):
        kept.append(torch.ones(2**18))
        profiler.step()
    with profiler.region("stuck"):
        swollen = b"x" * 200 * 2**20
        time.sleep(2.5)
        print(flush=True)
        time.sleep(60)
"""


def test_after_kill_9_every_finished_step_is_there(capsys):
    command = [sys.executable, "-c", KILLED]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as process:
        process.stdout.readline()
        running = report("run")["status"]
        process.send_signal(signal.SIGKILL)
    result = report("run")
    assert (running, result["status"], len(result["steps"])) == ("running", "cut_off", 8)
    main(["show", "run"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "Last seen after step 7, in stuck of step 8" in printed
    assert "tensors went from 3.0 MiB to 8.0 MiB" in printed
    sizes = re.findall(r"(?:with the process at|took up to) ([\d.]+) (.)iB", printed)
    swollen = result["steps"][-1]["process_bytes"] / 2**20 + 200
    mib = [float(size) * (1024 if unit == "G" else 1) for size, unit in sizes]
    assert mib == pytest.approx([swollen] * 2, rel=0.1) and "tensors are not known" in printed
    (on_page,) = RunData(Path("run")).overview(None)["ranks"]
    assert on_page["process_bytes"] / MIB == pytest.approx(swollen, rel=0.1)


def fails(model, optimizer, run, **options):
    """The failure of `run(step)`, which asks for 4 GiB at some step."""
    gc.collect()
    profiler = MemProfiler(model, optimizer, limit="1GiB", **options)
    with pytest.raises(torch.OutOfMemoryError), profiler:
        for step in range(9):
            run(step)
            profiler.step()
    result = report(profiler)
    return result["failure"], result["steps"][-1]["end_bytes"] if result["steps"] else None


def test_a_traced_failure_lists_what_its_op_let_go_of_as_it_failed():
    model, inputs = nn.Linear(4, 4), torch.ones(4)
    # A chain of products, in one op: 2 MiB for the first pair, and then 2 GiB.
    chain = torch.ones(2**19, 2), torch.ones(2, 1), torch.ones(1, 2**10)

    def run(step):
        model(inputs)
        with torch.backends.opt_einsum.flags(enabled=False):
            torch.einsum("ab,bc,cd->ad", *chain)

    failure, _ = fails(model, None, run, trace=[0])
    assert [t["category"] for t in failure["tensors"] if t["bytes"] == 2 * MIB] == ["activations"]


@pytest.mark.parametrize("unused", [0, 1])
def test_only_the_gradients_that_there_were_are_taken_from_retained(unused):
    model = nn.ModuleList(nn.Linear(512, 512, bias=False) for _ in range(2))  # 1 MiB each

    def run(step):
        model.zero_grad()
        model[1 - unused](torch.ones(512)).sum().backward()
        torch.empty(2**30 * (step == 3))

    failure, before = fails(model, None, run)
    assert failure["categories"]["retained"] == before - 3 * MIB


def test_state_that_is_made_in_the_failing_step_is_not_taken_from_retained():
    model, kept = nn.Linear(512, 512, bias=False), torch.ones(MIB)
    optimizer = torch.optim.Adam(model.parameters())

    def run(step):
        model(torch.ones(512)).sum().backward()
        if step == 3:
            optimizer.step()
            torch.empty(2**30)

    failure, before = fails(model, optimizer, run)
    assert failure["categories"]["retained"] == before - 2 * MIB >= kept.nbytes


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = Greedy("backward", 2**32), Greedy("backward", 2**32)

    def forward(self, name):
        return getattr(self, name)(torch.ones(4))


@pytest.mark.parametrize(
    "calls", [lambda step: [("image", "text")[step % 2]], lambda _: ["text", "image"]]
)
def test_a_failure_in_backward_is_not_given_to_a_branch_that_did_not_run(calls):
    model = Branches()

    def run(step):
        model.text.greedy = step == 3
        for name in calls(step):
            model(name).sum().backward()

    assert fails(model, None, run)[0]["module"] == "text"


@pytest.mark.parametrize("trace", [[3], []])
def test_a_trace_is_advised_only_if_the_step_has_none(trace, capsys):
    model = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 4))

    def run(step):
        scores = model(torch.ones(8192, 512))
        torch.empty(2**30 * (step == 3))
        scores.sum().backward()

    failure, _ = fails(model, None, run, trace=trace)
    named = [(t["module"], t["category"]) for t in failure["tensors"] if t["bytes"] == 16 * MIB]
    assert (("1", "activations") in named) == bool(trace)
    assert ("profiler.trace=[3]" in capsys.readouterr().err) != bool(trace)


@pytest.mark.parametrize(
    ("mode", "phase", "request_", "words", "absent"),
    [
        ("train", "forward", 1, "activation_checkpointing", "fused"),
        ("test", "forward", 1, "evaluate in smaller batches", "checkpointing"),
        ("train", "optimizer", 1, "fused=True", "outweighs"),
        ("train", "MyHook", 9, "smaller pieces", "batch"),
    ],
)
def test_the_advice_fits_where_it_failed(mode, phase, request_, words, absent):
    sizes = {"requested_bytes": request_, "categories": {"activations": 5}}
    advice = failure_advice(Failure(0, mode, phase, "", True, **sizes), RANK)
    assert words in advice and absent not in advice


@pytest.mark.parametrize(
    ("settings", "advised"),
    [
        ([], (True, True)),
        (["engine.precision=bf16"], (True, False)),
        (["engine.precision=bf16", "engine.activation_checkpointing=[MLP]"], (False, False)),
    ],
)
def test_settings_that_are_on_are_not_advised(settings, advised, capsys):
    train = ["train", str(ROOT / "configs/gpt.yaml"), "device=cpu", "data.test=null", *settings]
    with pytest.raises(torch.OutOfMemoryError):
        main([*train, "data.batch_size=64", "profiler.limit=40MiB"])
    capsys.readouterr()
    main(["show", "runs/gpt"])
    advice = " ".join(capsys.readouterr().out.split()).partition("part is activations")[2]
    assert "data.batch_size" in advice
    assert ("activation_checkpointing" in advice, "precision" in advice) == advised


@pytest.mark.parametrize("trace", [[], [1]])
@pytest.mark.parametrize("when", ["before", "beside", "beside the second", "after"])
def test_a_pass_with_no_graph_is_not_advised_to_checkpoint(when, trace, capsys):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())

    @torch.no_grad()
    def sample(step, now):
        return [model(torch.ones(2**10, 64)) for _ in range(999 * step * (now == when))]

    def run(step):
        sample(step, "before")
        for moment in ("beside", "beside the second"):  # whose graph may be what took the memory
            loss = model(torch.ones(4, 64)).sum()
            sample(step, moment)
            loss.backward()
            optimizer.step()
        sample(step, "after")

    profiler = MemProfiler(model, optimizer, limit="32MiB", trace=trace)
    with pytest.raises(torch.OutOfMemoryError), profiler:
        for step in range(2):
            run(step)
            profiler.step()
    advice = " ".join(capsys.readouterr().err.split())
    assert "train in bf16, accumulate" in advice
    assert ("checkpoint activations" in advice) == ("beside" in when) != ("no graph" in advice)


def test_a_plain_loop_is_not_advised_to_change_a_config(capsys):
    model = mlp()
    fails(model, None, lambda _: [model(torch.ones(2**15, 64)) for _ in range(99)])
    advice = " ".join(capsys.readouterr().err.split()).partition("part is activations")[2]
    assert "checkpoint activations" in advice and "engine." not in advice and "data." not in advice


@pytest.mark.parametrize(
    ("has", "at"),
    [(None, 0), ("bf16", 0), ("bf16", 4), ("batch", 0), ("batch", 4), ("checkpoint", 4)],
)
def test_a_plain_loop_is_not_advised_to_do_what_it_does(has, at, capsys):
    model = mlp()

    def run(step):
        inputs = torch.ones((1, 2**13, 64) if has == "batch" else (2, 2**12, 64))
        with torch.autocast("cpu", enabled=has == "bf16"):
            scores = (
                checkpoint(model, inputs, use_reentrant=False)
                if has == "checkpoint"
                else model(inputs)
            )
            scores = [scores.exp() for _ in range(2**14 if step == at else 1)]
        scores[0].sum().backward()

    fails(model, None, run, log_dir="run")
    printed = capsys.readouterr().err
    main(["show", "run"])
    for text in (printed, capsys.readouterr().out):
        advice = " ".join(text.split()).partition("part is activations")[2].partition(".")[0]
        assert "smaller samples" in advice
        assert {word for word in ("bf16", "batch", "checkpoint") if word not in advice} == {has} - {
            None
        }


def test_a_smaller_batch_is_advised_if_only_the_earlier_ones_had_one_sample(capsys):
    model = mlp()

    def run(step):
        scores = [model(torch.ones(1 if step < 4 else 2**14, 64)) for _ in range(99)]
        scores[0].sum().backward()

    fails(model, None, run)
    assert "smaller batches" in " ".join(capsys.readouterr().err.split())


def test_a_plain_loops_fused_optimizer_is_not_advised_to_fuse(capsys):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    optimizer.register_step_post_hook(lambda *_: torch.empty(2**30))
    fails(model, optimizer, lambda _: optimizer.step())
    printed = capsys.readouterr().err
    assert "in optimizer" in printed and "fused" not in printed


@pytest.mark.parametrize("saving", ["fused", "fsdp"])
def test_a_saving_on_state_is_not_advised_twice(saving):
    failure = Failure(0, "train", "optimizer", "", True, categories={"optimizer_state": 5})
    assert saving in failure_advice(failure, RANK)
    saved = Rank(0, Start("cpu", 1, "", 0, 0, savings=[saving]), "out_of_memory", [])
    assert saving not in failure_advice(failure, saved)


@pytest.mark.parametrize(
    ("trained", "momentum", "advised"),
    [(64, 0.9, (True, True)), (64, 0, (True, False)), (1, 0.9, (False, False))],
)
def test_a_first_step_is_not_told_to_freeze_or_drop_state_twice(trained, momentum, advised, capsys):
    model = mlp(256, 64).requires_grad_(False)
    weights = [weight.requires_grad_() for weight in [*model.parameters()][: 2 * trained]]
    optimizer = torch.optim.SGD([{"params": weights, "momentum": momentum}])
    limit = sum(weight.nbytes for weight in model.parameters()) + 4 * MIB
    gc.collect()
    with pytest.raises(torch.OutOfMemoryError), MemProfiler(model, optimizer, limit=limit):
        model(torch.ones(256, 256))
    printed = " ".join(capsys.readouterr().err.split())
    assert "largest part is parameters" in printed
    assert ("freeze layers" in printed, "less state" in printed) == advised


def test_a_lazy_head_on_a_frozen_body_is_not_taken_for_frozen(capsys):
    model = nn.Sequential(nn.Linear(4, 1024).requires_grad_(False), nn.LazyLinear(4096))
    gc.collect()
    with pytest.raises(torch.OutOfMemoryError), MemProfiler(model, limit=24 * MIB):
        model(torch.ones(4)).sum().backward()
    assert "freeze layers" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(("activations", "advised"), [(49, False), (50, True)])
def test_activations_that_are_half_the_largest_part_get_advice_too(activations, advised):
    sizes = {"parameters": 100, "activations": activations}
    advice = failure_advice(Failure(0, "train", "forward", "", True, categories=sizes), RANK)
    assert ("activation_checkpointing" in advice) == advised
    assert "precision" not in advice and "accumulation" not in advice


@pytest.mark.parametrize(
    ("module", "asked", "advised"),
    [(None, 26, True), ("", 26, True), (None, 25, False), ("attention", 26, False)],
)
def test_a_large_request_outside_the_layers_may_be_the_losss(module, asked, advised):
    sizes = {"requested_bytes": asked, "categories": {"activations": 100}}
    advice = failure_advice(Failure(0, "train", "forward", "", True, module, **sizes), RANK)
    assert ("loss in chunks" in advice) == advised


@pytest.mark.parametrize("phase", ["MyHook", "other"])
def test_a_hooks_request_counts_with_what_it_has_made(phase):
    sizes = {"requested_bytes": 4, "categories": {"optimizer_state": 5, "temporaries": 4}}
    advice = failure_advice(Failure(0, "test", phase, "", True, **sizes), RANK)
    assert "the line that failed" in advice and "optimizer" not in advice


@pytest.mark.parametrize("largest", ["activations", "retained"])
def test_a_trace_is_not_advised_for_what_earlier_steps_made(largest):
    sizes = {"categories": {largest: 5}, "tensors": [Block(0, None, 5, "")]}
    advice = failure_advice(Failure(7, "train", "forward", "", True, **sizes), RANK)
    assert ("profiler.trace=[7]" in advice) == (largest == "activations")


@pytest.mark.parametrize("calls", [1, 2])
def test_a_failure_in_backward_gets_its_line_from_a_trace_with_fewer_calls(calls):
    class Named(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, size):
            ctx.name, ctx.size = "mine", size
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            torch.empty(ctx.size)
            return gradient, None

    class Last(nn.Module):
        def forward(self, x, size):
            return Named.apply(x, size)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.last = nn.MultiheadAttention(4, 1), Last()

        def forward(self, x, size):  # the nearest parameter is in `out_proj`, which is never called
            return self.last(self.attention(x, x, x)[0], size)

    def run(step):
        for size in [1] * (calls - 1) + [2**30] if step == 3 else [1]:
            model(torch.ones(2, 4), size).sum().backward()

    model = Model()
    failure, _ = fails(model, None, run)
    assert failure["module"] == "last"
    assert failure["source"].endswith(line_of(Last.forward, "apply"))


@pytest.mark.parametrize("at", [0, 3])
def test_a_loop_that_trains_in_eval_mode_fails_in_a_train_step(at):
    model = nn.Sequential(nn.Linear(4, 4), Greedy("forward", 2**32)).eval()
    optimizer = torch.optim.SGD(model.parameters())

    def run(step):
        model[1].greedy = step == at
        model(torch.ones(4)).sum().backward()

    failure, _ = fails(model, optimizer, run)
    assert (failure["mode"], failure["step"]) == ("train", at)


def test_a_traced_failure_does_not_count_the_batch_before_as_retained():
    model, batch = nn.Sequential(nn.Linear(512, 512), nn.Tanh()), None

    def run(step):
        nonlocal batch
        batch = torch.ones(512, 512)
        scores = model(batch)
        torch.empty(2**30 * (step == 2))
        scores.sum().backward()

    sizes = fails(model, None, run)[0]["categories"]
    assert (sizes["inputs"], sizes["activations"]) == (MIB, MIB) and sizes["retained"] < MIB


def test_a_bank_that_the_loss_reads_is_retained_in_a_traced_failure():
    model, bank = nn.Linear(4, 4), torch.ones(MIB, 4)

    def run(step):
        loss = (bank @ model(torch.ones(4))).sum()
        torch.empty(2**30 * (step == 2))
        loss.backward()

    sizes = fails(model, None, run)[0]["categories"]
    assert sizes["retained"] >= bank.nbytes and sizes["inputs"] < MIB


def test_a_validation_with_gradients_fails_in_a_test_step_though_training_is_in_eval_mode():
    model = nn.Linear(4, 4).eval()

    def run(step):
        scores = model(torch.ones(4))
        torch.empty(2**30 * (step == 5))
        if step < 3:
            scores.sum().backward()

    failure, _ = fails(model, None, run)
    assert (failure["mode"], failure["step"]) == ("test", 2)


@pytest.mark.parametrize(("count", "shown"), [(300, "300"), (2500, "2000+")])
def test_a_failure_counts_every_tensor_of_a_size_or_says_that_there_are_more(count, shown, capsys):
    gc.collect()
    kept = [torch.ones(7, 1024) for _ in range(count)]
    with pytest.raises(torch.OutOfMemoryError), MemProfiler(nn.Identity(), limit="1GiB", trace=[]):
        torch.empty(2**30)
    assert f"{shown} x 28.0 KiB" in capsys.readouterr().err and kept


@pytest.fixture
def one_rank(device):
    backend = "gloo" if device.type == "cpu" else "nccl"
    torch.distributed.init_process_group(
        backend, store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    gc.collect()
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_a_validation_that_goes_around_the_ddp_wrapper_fails_in_forward(device):
    wrapper = nn.parallel.DistributedDataParallel(mlp().to(device))

    def run(step):
        if step < 3:
            return wrapper(torch.ones(64, device=device)).sum().backward()
        wrapper.eval().module(torch.ones(64, device=device).expand(2**24, 64))

    failure, _ = fails(wrapper, None, run)
    assert (failure["mode"], failure["phase"], failure["module"]) == ("test", "forward", "0")


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(("trace", "wrapped"), [("auto", 0), ([1, 3], 0), ([1, 3], 1), ([], 0)])
@pytest.mark.parametrize("failing", range(4))
def test_ddps_buckets_are_not_blamed_on_the_user(failing, trace, wrapped, device):
    model = mlp(512, 4).to(device)
    live_bytes, deadline = meter_for(model[0].bias.device).live_bytes, time.monotonic() + 10
    before, wrapper = live_bytes(), nn.parallel.DistributedDataParallel(model)
    while live_bytes() > before + 6 * MIB and time.monotonic() < deadline:
        time.sleep(0.001)  # gloo's thread still has the 4 MiB that it sent, beside the buckets' 4
    profiler = MemProfiler(wrapper if wrapped else model, trace=trace, limit="1GiB")
    with pytest.raises(torch.OutOfMemoryError), profiler:
        for step in range(failing + 1):
            loss = wrapper(torch.ones(512, device=device)).sum()
            torch.empty(2**31 * (step == failing), dtype=torch.uint8, device=device)
            loss.backward()
            profiler.step()
    categories = report(profiler)["failure"]["categories"]
    assert categories["ddp_buckets"] == pytest.approx(
        4 * 513 * 512 * 4, abs=MIB * model[0].bias.is_cuda
    )
    assert categories["retained"] < MIB or device.type == "cuda"  # which has cuBLAS's workspaces


@pytest.mark.usefixtures("one_rank")
def test_a_wrapper_that_cannot_tell_its_buckets_still_trains(device):
    class Silent(nn.parallel.DistributedDataParallel):
        _get_ddp_logging_data = None

    wrapper = Silent(mlp().to(device))
    with pytest.warns(UserWarning, match="Training goes on"), MemProfiler(wrapper) as profiler:
        wrapper(torch.ones(64, device=device)).sum().backward()
        profiler.step()
    assert report(profiler)["status"] == "finished"


def test_a_deleted_working_folder_hides_nothing(tmp_path, monkeypatch, device, capsys):
    model, folder = mlp().to(device), tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.chdir(folder)
    profiler = MemProfiler(model, log_dir=tmp_path / "run", limit="1GiB")
    with pytest.raises(torch.OutOfMemoryError), profiler:
        folder.rmdir()
        torch.empty(2**31, dtype=torch.uint8, device=device)
    profiler.show()
    assert report(profiler)["failure"]["source"].startswith(__file__)
    assert "out of memory" in " ".join(capsys.readouterr().out.split())


@pytest.mark.filterwarnings("ignore:Per-step tensor figures")
def test_when_the_host_runs_out_the_devices_tensors_are_not_blamed(capsys):
    profiler = MemProfiler(nn.Linear(64, 64, device="meta"), trace=[])
    with pytest.raises(RuntimeError, match="allocate"), profiler:
        torch.empty(2**60, dtype=torch.uint8)
    result, printed = report(profiler), " ".join(capsys.readouterr().err.split())
    assert (result["status"], result["failure"]["categories"]) == ("out_of_memory", {})
    assert "host's memory" in printed and "largest part" not in printed


CHILD = """
import multiprocessing, torch
from minitrain.profiler import MemProfiler

def work():
    MemProfiler(torch.nn.Linear(4, 4), log_dir="run", limit="1GiB", trace=[]).enable()
    torch.empty(2**30)

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=work).start()
"""


def test_a_child_process_that_never_disables_is_not_taken_to_have_gone_well():
    python(write("child.py", CHILD))
    notes = " ".join(report("run")["notes"])
    assert "may have failed" in notes and "no memory for 4.00 GiB" in notes


@pytest.mark.parametrize(
    ("step", "state", "trains"), [(3, 0, False), (3, 6 * MIB, True), (0, 0, True)]
)
def test_weights_with_nothing_to_train_are_not_told_to_freeze(step, state, trains):
    sizes = {"parameters": 8 * MIB, "optimizer_state": state}
    advice = failure_advice(Failure(step, "train", "forward", "", True, categories=sizes), RANK)
    assert "quantize" in advice and ("freeze layers" in advice) == trains


@pytest.mark.parametrize("ask", [lambda: torch.empty(2**30), lambda: bytearray(2**60)])
def test_a_tensor_from_numpy_that_is_found_late_does_not_cost_a_failure_its_trace(ask):
    model = nn.Linear(64, 4096)
    profiler = MemProfiler(model, limit="1GiB")
    with pytest.raises((torch.OutOfMemoryError, MemoryError)), profiler:
        data = torch.from_numpy(np.zeros(MIB))
        output = model(torch.ones(64, 64))
        ask()
    failure = report(profiler)["failure"]
    made = [(t["bytes"], t["category"]) for t in failure["tensors"] if t["op"] == "aten::linear"]
    assert made == [(output.nbytes, "activations")]
    assert failure["tensors"][0]["bytes"] == data.nbytes
    if failure["requested_bytes"]:  # the allocator's own count, from before the search
        assert f" with {failure['live_bytes']} live" in failure["error"]
    else:
        assert failure["live_bytes"] >= data.nbytes + output.nbytes + model.weight.nbytes
    assert sum(failure["categories"].values()) == failure["live_bytes"]


def test_what_is_made_after_the_refusal_was_not_live_at_it():
    model, kept = nn.Linear(64, 4096), []
    profiler = MemProfiler(model, limit="1GiB")
    with pytest.raises(torch.OutOfMemoryError), profiler:
        try:
            kept.append(model(torch.ones(64, 64)))
            torch.empty(2**30)
        finally:
            kept.append(torch.ones(8 * MIB))
    failure = report(profiler)["failure"]
    assert sum(failure["categories"].values()) == failure["live_bytes"]
    assert failure["categories"]["activations"] == failure["tensors"][0]["bytes"] == MIB
    assert f" with {failure['live_bytes']} live" in failure["error"]  # the allocator's own count


def test_what_a_trace_held_of_torch_func_was_live_when_the_host_refused():
    model = nn.Linear(64, 4096)
    with pytest.raises(MemoryError), MemProfiler(model) as profiler:
        torch.func.grad(lambda x: model(x).relu().sum())(torch.ones(256, 64))
        bytearray(2**60)
    failure = report(profiler)["failure"]
    assert sum(failure["categories"].values()) == failure["live_bytes"]
    assert failure["categories"]["activations"] >= 256 * 4096 * 4  # a result that only it held


@pytest.mark.parametrize("ask", [lambda: torch.empty(2**30), lambda: bytearray(2**60)])
def test_garbage_that_is_collected_after_a_traced_failure_is_named_in_it(ask):
    def litter():
        cycle = [torch.ones(8 * MIB)]
        cycle.append(cycle)

    model = nn.Sequential(*[nn.Tanh()] * 2000)  # so long that reading its trace sets off gc
    profiler = MemProfiler(model, limit="1GiB")
    with pytest.raises((torch.OutOfMemoryError, MemoryError)), profiler:
        model(torch.ones(64))
        gc.collect()
        litter()
        ask()
    failure = report(profiler)["failure"]
    assert failure["tensors"][0]["bytes"] == 32 * MIB
    assert failure["tensors"][0]["source"].endswith(line_of(litter, "ones"))
    assert failure["categories"]["activations"] == 32 * MIB
    assert sum(failure["categories"].values()) == failure["live_bytes"]


def test_a_busy_thread_does_not_hide_what_the_error_freed_as_it_unwound():
    def churn():
        while not stop.is_set():
            held[:] = [torch.empty(next(sizes))]

    def run(step):
        hidden = model(torch.ones(64, 64))
        return [hidden * n if n < 5 else torch.empty(2**30) for n in range(6)]

    model, stop, held, sizes = nn.Linear(64, 4096), threading.Event(), [], itertools.cycle(b"abc")
    thread = threading.Thread(target=churn)
    thread.start()
    try:
        failure, _ = fails(model, None, run)
    finally:
        stop.set()
        thread.join()
    assert [t["bytes"] for t in failure["tensors"] if t["op"] == "aten::mul"] == [MIB] * 5
    assert sum(failure["categories"].values()) == failure["live_bytes"]


NUMPY_AND_NO_COMPILER = """
import numpy, torch
from minitrain.profiler import MemProfiler
model = torch.nn.Linear(64, 4096)
with MemProfiler(model, log_dir="run"):
    data = torch.from_numpy(numpy.zeros(2**20))
    output = model(torch.ones(64, 64))
    torch.empty(2**58)
"""


def test_with_no_compiler_a_traced_failure_names_its_tensors_and_numpys(tmp_path):
    python("-c", NUMPY_AND_NO_COMPILER, check=False, PATH="", CXX="", XDG_CACHE_HOME=str(tmp_path))
    failure = report("run")["failure"]
    largest = {(t["bytes"], t["category"], t["op"]) for t in failure["tensors"][:3]}
    assert {(8 * MIB, "retained", None), (MIB, "activations", "aten::linear")} < largest
    assert failure["live_bytes"] is None and failure["categories"]["retained"] == 8 * MIB


def test_a_step_whose_trace_was_cut_short_is_not_advised_to_trace(monkeypatch, capsys):
    def run(step):
        scores = model(torch.ones(256, 64))
        torch.empty(2**30)
        scores.sum().backward()

    monkeypatch.setattr(tracer, "MAX_ALLOCATIONS", 100)
    model = mlp(64, 100)
    failure, _ = fails(model, None, run, trace=[0])
    assert not failure["tensors"][0]["category"]
    assert "profiler.trace=[0]" not in capsys.readouterr().err


def test_the_advice_to_fuse_allows_for_momentum_that_is_not_yet_stored(capsys):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    gc.collect()
    with pytest.raises(torch.OutOfMemoryError), MemProfiler(model, optimizer, limit="20.5MiB"):
        model(torch.ones(512)).sum().backward()
        optimizer.step()
    assert "state that it has yet to store" in " ".join(capsys.readouterr().err.split())


def test_a_teacher_that_runs_out_before_the_model_is_called_is_told_to_shrink_the_batch():
    sizes = {"categories": {"retained": 500, "temporaries": 400}, "requested_bytes": 400}
    advice = failure_advice(Failure(0, "train", "data", "", True, **sizes), RANK)
    assert "lower data.batch_size" in advice and "gc.collect" not in advice


def test_a_graph_that_outlives_another_backward_may_still_be_checkpointed(capsys):
    model = mlp(layers=16)
    with pytest.raises(torch.OutOfMemoryError), MemProfiler(model, limit="24MiB"):
        fake = model(torch.ones(2**12, 64))
        model(fake[:1].detach()).sum().backward()
        with torch.no_grad():
            model(fake).repeat(10, 1)
    assert "checkpoint activations" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (SyntaxError("never closed", ("own.py", 1, 5, "x = (")), "SyntaxError: never closed"),
        (ImportError("\nIt needs a library.\nInstall it."), "ImportError: It needs a library."),
        (KeyError(), "KeyError"),
    ],
)
def test_a_failure_has_the_errors_type_and_first_words(error, text):
    with pytest.raises(type(error)), MemProfiler(mlp(), log_dir="run"):
        raise error
    assert report("run")["failure"]["error"] == text


@pytest.mark.filterwarnings("error:The profiler hit")
def test_an_error_that_is_its_own_cause_is_recorded():
    error = ValueError("bad label")
    with pytest.raises(ValueError), MemProfiler(mlp(), log_dir="run"):
        raise error from error
    assert report("run")["failure"]["error"] == "ValueError: bad label"


def loaded_on_demand():
    return torch.utils.data.TensorDataset(torch.ones(1, 2**16).expand(64, -1), torch.zeros(64, 1))


@pytest.mark.parametrize("trace", [[], [1]])
def test_micro_batches_that_wait_are_inputs(trace):
    model = nn.Sequential(nn.Linear(2**16, 1), Greedy("forward", 2**32))
    model.register_forward_pre_hook(lambda *_: setattr(model[1], "greedy", trainer.states["step"]))
    optimizer = torch.optim.SGD(model.parameters())
    engine = Engine(model, optimizer, lambda output, _: output.sum(), gradient_accumulation=8)
    trainer = Trainer(engine, [MemTraceHook(limit="1GiB", trace=trace)], "run")
    gc.collect()
    with pytest.raises(torch.OutOfMemoryError):
        trainer.fit(torch.utils.data.DataLoader(loaded_on_demand(), 4))
    sizes = report("run")["failure"]["categories"]
    assert sizes["inputs"] == pytest.approx(8 * MIB, rel=0.01) and sizes["activations"] < 1024


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("trace", [[], [3]])
def test_a_copy_of_the_weights_from_between_two_steps_is_retained(trace, validates):
    model, best = nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.Tanh()), []

    def run(step):
        if step == 3 and validates:
            with torch.no_grad():
                model.eval()(torch.ones(1024))
        if step == 3:
            best.append(model.train()[0].weight.detach().clone())
        model.zero_grad()
        scores = model(torch.ones(256, 1024))
        torch.empty(2**30 * (step == 3))
        scores.sum().backward()

    failure, before = fails(model, None, run, trace=trace)
    sizes, gradient = failure["categories"], 4 * MIB
    assert (sizes["inputs"], sizes["activations"]) == (MIB, MIB)
    assert sizes["retained"] == 4 * MIB + before - model[0].weight.nbytes - gradient


@pytest.mark.parametrize("change", ["longer", "begun", "unfrozen"])
def test_a_teachers_output_is_not_taken_to_be_kept(change):
    model = nn.Linear(512, 512)
    teacher, held = nn.Linear(512, 512 + (change == "begun")), {}

    def run(step):
        inputs = torch.ones(640 if (step, change) == (3, "longer") else 64, 512)
        if step == 3 or change != "begun":
            with torch.set_grad_enabled((step, change) == (3, "unfrozen")):
                held["soft"] = teacher(inputs).tanh().tanh()  # as a loop's variable does
        model(inputs).sum().add(torch.empty(2**30 * (step == 3)).sum()).backward()

    failure, before = fails(model, None, run, trace=[])
    own = 2 * sum(weight.nbytes for weight in model.parameters())
    assert failure["categories"]["retained"] == before - own


@pytest.mark.parametrize(("graph", "trace"), [(True, []), (True, [1]), (False, [])])
def test_a_region_around_the_forward_holds_activations_if_it_builds_a_graph(graph, trace):
    model = nn.Sequential(nn.Linear(512, 512), nn.Tanh())
    profiler = MemProfiler(model, limit="1GiB", trace=trace)
    with pytest.raises(torch.OutOfMemoryError), profiler:
        for step in range(2):
            model(torch.ones(512))  # a graph from outside the region
            with profiler.region("student"), torch.set_grad_enabled(graph):
                scores = [model(torch.ones(512, 512)) for _ in range(1 + 2 * step)]
                torch.empty(2**30 * step)
            del scores
            profiler.step()
    sizes = report(profiler)["failure"]["categories"]
    if graph:
        assert sizes["activations"] >= 3 * MIB and not sizes.get("temporaries")
    else:
        assert sizes["temporaries"] >= 2 * MIB and not sizes.get("activations")


def test_a_failure_behind_a_compiled_model_is_not_given_to_its_first_layer():
    model = torch.compile(mlp(), backend="aot_eager")

    def run(step):
        model(torch.ones(64)).sum().expand(2**30 if step == 3 else 1)[0].backward()

    failure, _ = fails(model, None, run, trace=[])
    assert (failure["phase"], failure["module"]) == ("backward", None)


@pytest.mark.parametrize(
    ("step", "phase", "sizes", "words", "absent"),
    [
        (1, "forward", {"inputs": 5}, "lower data.batch_size times engine.grad", "raise"),
        (0, "forward", {"parameters": 101}, "alone are over the limit", "freeze"),
        (3, "backward", {"gradients": 5}, "freeze layers, or spread", "less state"),
    ],
)
def test_advice_that_cannot_help_is_left_out(step, phase, sizes, words, absent):
    rank = Rank(0, Start("cpu", 1, "", 0, 0, limit_bytes=100), "out_of_memory", [])
    advice = failure_advice(Failure(step, "train", phase, "", True, categories=sizes), rank)
    assert words in advice and absent not in advice


def test_an_untraced_forward_under_fsdp_is_told_of_gathered_weights():
    rank = Rank(0, Start("cpu", 2, "", 0, 0, savings=["fsdp"]), "out_of_memory", [])
    failure = Failure(1, "train", "forward", "", True, categories={"activations": 5})
    assert "gathered weights" in failure_advice(failure, rank)


@pytest.mark.parametrize("has_engine", [False, True])
def test_only_a_loop_of_the_users_is_told_to_sync_each_micro_batch(has_engine):
    start = Start("cpu", 2, "", 0, 0, savings=["fsdp"], has_engine=has_engine)
    failure = Failure(1, "train", "backward", "", True, categories={"activations": 5})
    assert ("sync" in failure_advice(failure, Rank(0, start, "out_of_memory", []))) != has_engine


def test_an_error_that_was_caught_in_a_region_gives_no_phase_to_a_later_one():
    model, error = nn.Linear(4, 4), ValueError()  # one object, as if two had the same id
    with pytest.raises(ValueError), MemProfiler(model) as profiler:
        with contextlib.suppress(ValueError), profiler.region("load"):
            raise error
        model(torch.ones(4))
        raise error
    assert report(profiler)["failure"]["phase"] == "forward"


def test_the_peak_is_in_the_region_that_ran_out_and_not_in_the_phase_around_it(capsys):
    profiler, kept = MemProfiler(nn.Linear(4, 4), limit="1GiB", trace=[]), []
    with pytest.raises(torch.OutOfMemoryError), profiler, profiler.region("load"):
        kept.extend(torch.empty(size) for size in (MIB, 2**30))
    profiler.show()
    assert re.search(r"Peak \S+ MiB in load of step 0", capsys.readouterr().out)


def test_an_error_keeps_its_region_through_a_last_call_of_the_model():
    with pytest.raises(ValueError), MemProfiler(model := nn.Linear(4, 4)) as profiler:
        try:
            with profiler.region("metrics"):
                raise ValueError
        finally:
            model(torch.ones(4))
    assert report(profiler)["failure"]["phase"] == "metrics"


@pytest.mark.parametrize(("mode", "step", "frozen"), [("test", 0, True), ("train", 3, False)])
def test_weights_are_taken_for_frozen_only_if_no_step_gave_them_gradients(mode, step, frozen):
    failure = Failure(step, mode, "forward", "", True, categories={"parameters": 8 * MIB})
    traces = [Trace(2, "train", [Block(1, 2, 8 * MIB, "gradients")], [(0, "data")], [])]
    rank = Rank(0, Start("cpu", 1, "", 0, 0), "out_of_memory", [], traces * (not frozen))
    advice = failure_advice(failure, rank)
    assert ("keep frozen weights" in advice, "freeze layers" in advice) == (frozen, not frozen)


def test_an_exit_with_a_message_keeps_it(capsys):
    with pytest.raises(SystemExit), MemProfiler(nn.Linear(1, 1)) as profiler:
        raise SystemExit("the loss is NaN")
    profiler.show()
    assert "the loss is NaN" in " ".join(capsys.readouterr().out.split())


def test_one_pass_through_many_parts_is_not_told_to_turn_gradients_off():
    model = nn.ModuleList(nn.Linear(64, 64) for _ in range(6))
    with pytest.raises(torch.OutOfMemoryError), MemProfiler(model, limit="1GiB") as profiler:
        hidden = torch.ones(4096, 64)
        for layer in model:
            hidden = layer(hidden)
        torch.empty(2**30)
    assert report(profiler)["notes"] == []


@pytest.mark.parametrize("batch", ["resident", "expanded"])
def test_a_batch_that_took_no_new_memory_takes_none_from_the_activations(batch):
    model, data = nn.Linear(256, 256), torch.ones(1024, 256)

    def run(step):
        scores = model(data if batch == "resident" else data[0].expand(1024, 256))
        torch.empty(2**30 * (step == 3))
        scores.sum().backward()

    failure, _ = fails(model, None, run, trace=[])
    assert failure["categories"]["activations"] == MIB


def test_an_error_that_is_raised_from_running_out_has_that_ones_line():
    def run(step):
        try:
            torch.empty(2**30)
        except RuntimeError as error:
            raise torch.OutOfMemoryError("in this batch") from error

    failure, _ = fails(nn.Linear(1, 1), None, run)
    assert failure["source"].endswith(line_of(run, "torch.empty"))


@pytest.mark.parametrize("later", ["a region with a backward", "a larger micro-batch"])
def test_what_came_after_the_first_call_takes_nothing_from_the_retained(later):
    model, data = nn.Linear(1024, 1024, bias=False), torch.ones(2048, 1024)

    def run(step):
        model.zero_grad()
        with profiler.region("first"):
            model(torch.ones(1024)).sum().backward()
        model(torch.ones(1024 if "larger" in later and step == 3 else 1, 1024))
        torch.empty(2**30 * (step == 3))

    gc.collect()
    profiler = MemProfiler(model, limit="1GiB", trace=[])
    with pytest.raises(torch.OutOfMemoryError), profiler:
        for step in range(4):
            run(step)
            profiler.step()
    assert report(profiler)["failure"]["categories"]["retained"] > 0.99 * data.nbytes


def test_gradients_that_the_loop_assigns_take_nothing_from_the_retained():
    model, data = nn.Linear(1024, 1024, bias=False), torch.ones(2048, 1024)
    optimizer = torch.optim.SGD(model.parameters())

    def run(step):
        optimizer.zero_grad()
        (model.weight.grad,) = torch.autograd.grad(model(torch.ones(1024)).sum(), model.weight)
        optimizer.step()
        torch.empty(2**30 * (step == 3))

    failure, _ = fails(model, optimizer, run, trace=[])
    assert failure["categories"]["retained"] > 0.99 * data.nbytes


def test_a_step_that_ends_with_the_same_bytes_in_other_blocks_is_looked_at_anew():
    model, kept = nn.Linear(1024, 1024, bias=False), []
    optimizer = torch.optim.SGD(model.parameters())

    def run(step):
        model(torch.ones(1024)).sum().backward()
        torch.empty(2**30 * (step == 3))
        if step == 2:  # 4 MiB of gradients give way to 4 MiB that are kept
            optimizer.zero_grad()
            kept.extend(torch.ones(512, 1024) for _ in range(2))

    failure, _ = fails(model, optimizer, run, trace=[])
    assert failure["categories"]["retained"] >= 4 * MIB
