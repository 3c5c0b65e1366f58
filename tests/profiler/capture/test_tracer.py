import contextlib
import gc
import json
import re
import sys
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from minitrain.engine import Engine
from minitrain.profiler import MemProfiler
from minitrain.profiler.capture.source import is_users
from minitrain.profiler.capture.tracing import tracer
from minitrain.profiler.run.reader import read_run
from minitrain.profiler.run.records import gc_paused
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import MemTraceHook
from tests import models
from tests.helpers import MIB, line_of, loop, mlp, nbytes, python, report, write


def adam(model):
    return torch.optim.AdamW(model.parameters())


def sgd(model):
    return torch.optim.SGD(model.parameters())


@pytest.mark.parametrize(
    "build", [models.gpt2, models.llama, models.bert, models.resnet, models.lstm]
)
def test_a_trace_equals_the_untraced_peak_and_the_arithmetic(build, device):
    model, loss_of = build(device)
    optimizer = adam(model)
    with MemProfiler(model, optimizer, trace=[0, 2]) as profiler:
        for _ in range(4):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            profiler.step()
    result = report(profiler, step=2)
    trace, peaks = result["trace"], [step["peak_bytes"] for step in result["steps"]]
    categories, weights = trace["categories"], list(model.parameters())
    assert trace["peak_bytes"] == peaks[2] == peaks[3]
    assert report(profiler, step=0)["trace"]["peak_bytes"] == peaks[0]
    assert sum(categories.values()) == peaks[2]
    for rows in (trace["modules"], trace["tensors"]):
        assert sum(row["bytes"] for row in rows) == peaks[2]
    if device.type == "cpu":  # CUDA has workspaces, flat LSTM weights and step counts on the host
        assert categories["parameters"] == categories["gradients"] == nbytes(weights)
        assert categories["optimizer_state"] == 2 * nbytes(weights) + 4 * len(weights)
        assert categories["buffers"] == nbytes(model.buffers())
        assert categories["unattributed"] <= 0.01 * peaks[2]
    made = [t for t in trace["tensors"] if t["category"] == "activations" and t["bytes"] > 8]
    assert made and all(t["source"] and t["op"] for t in made)


def test_a_trace_sees_frees_between_ops(device):
    model = nn.Linear(4, 4).to(device)
    with MemProfiler(model) as profiler:
        for size in (1, 3, 2):
            torch.empty(size * 16 * MIB, dtype=torch.uint8, device=device)
        profiler.step()
    result = report(profiler)
    assert result["trace"]["peak_bytes"] == result["steps"][0]["end_bytes"] + 48 * MIB
    (trace,) = read_run(profiler.log_dir)[0].traces
    assert [b.end is not None for b in trace.blocks if b.start] == [True] * 3 and not trace.notes


OPEN_SCOPES = """
import torch
from torch.profiler import record_function
from minitrain.profiler import MemProfiler
with MemProfiler(torch.nn.Linear(4, 4)) as profiler:
    with record_function("iteration"), record_function("logging"):
        torch.empty(2**20)
        profiler.step()
profiler.show()
"""


def test_a_step_may_end_inside_the_users_own_scopes():
    result = python("-c", OPEN_SCOPES)
    assert "4.0 MiB" in result.stdout and "logging" not in result.stderr


WORKSPACES = """
import gc, json, torch
from tests.helpers import loop
model, kept = torch.nn.Linear(1024, 1024).cuda(), []
ballast = torch.empty(2**28, device="cuda")
def loss_of(model):
    kept.append(torch.ones(512, 1024, device="cuda") @ torch.ones(1024, 1024, device="cuda"))
    gc.collect()  # it is now among the old objects, which a quick search leaves out
    return model(torch.ones(8, 1024, device="cuda")).sum()
result = loop(model, torch.optim.SGD(model.parameters()), loss_of, steps=3)
before = torch.cuda.memory_allocated()
torch._C._cuda_clearCublasWorkspaces()
print(json.dumps([result["trace"], before - torch.cuda.memory_allocated()]))
"""


@pytest.mark.cuda
def test_cublas_workspaces_belong_to_no_module_and_a_kept_product_is_not_one():
    trace, cleared = json.loads(python("-c", WORKSPACES).stdout)
    found = [tensor for tensor in trace["tensors"] if tensor["category"] == "unattributed"]
    assert {(tensor["op"], tensor["module"]) for tensor in found} == {("cuBLAS workspace", None)}
    assert trace["categories"]["unattributed"] == cleared
    products = [t["category"] for t in trace["tensors"] if t["op"] == "aten::matmul"]
    assert products == ["retained"] * 2  # those of the two traced steps


AUTOTUNED = """
import json, sys, torch
from tests.helpers import loop
torch.backends.cudnn.benchmark = sys.argv[1] == "True"
model = torch.nn.Conv2d(512, 512, 3, 2, 1).cuda()
images = torch.ones(32, 512, 14, 14, device="cuda", requires_grad=True)  # the largest trial's
optimizer = torch.optim.SGD(model.parameters())
print(json.dumps(loop(model, optimizer, lambda model: model(images).sum())))
"""


@pytest.mark.cuda
def test_a_peak_that_cudnns_trials_set_says_so():
    on, off = (json.loads(python("-c", AUTOTUNED, tuned).stdout) for tuned in (True, False))
    assert on["trace"]["step"] == 0 and on["peak_bytes"] > 2 * off["peak_bytes"]
    assert "cudnn.benchmark" in on["trace"]["notes"][0] and not off["trace"]["notes"]


def test_a_trace_that_missed_the_peak_says_so(device):
    model = nn.Linear(4, 4).to(device).eval()
    with MemProfiler(model) as profiler:
        profiler.step()
        torch.empty(256 * MIB, dtype=torch.uint8, device=device)
        with torch.no_grad():
            model(torch.ones(4, device=device))  # only now is it known to be a test step
        profiler.step()
    (note,) = report(profiler, step=0, mode="test")["trace"]["notes"]
    assert "counters saw" in note and "before its start" in note


class Planted(nn.Module):
    def forward(self, x):
        a, b = x.new_ones(512, 1, dtype=torch.float64), x.new_ones(1, 1024, dtype=torch.float64)
        product = a * b
        zeros = torch.zeros(3, MIB, dtype=torch.int8, device=x.device)
        del product, zeros
        return x


def test_a_planted_tensor_has_its_line_module_shape_and_dtype(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(Planted())).to(device)
    result = loop(model, sgd(model), lambda m: m(torch.ones(4, device=device)).sum(), 1)
    product, zeros = (
        t for t in result["trace"]["tensors"] if t["module"] == "1.0" and t["bytes"] > MIB
    )
    assert product["source"].endswith(line_of(Planted.forward, "a * b"))
    assert zeros["source"].endswith(line_of(Planted.forward, "torch.zeros"))
    assert (product["op"], product["shape"], product["dtype"]) == (
        "aten::mul",
        [512, 1024],
        "float64",
    )
    assert (product["bytes"], zeros["shape"], zeros["dtype"]) == (4 * MIB, [3, MIB], "int8")


class Picks(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        wide = self.weight.expand(MIB)
        return wide[:4] + x


def test_backward_is_charged_to_the_line_of_its_forward_op(device):
    model = nn.Sequential(Picks(), nn.Tanh()).to(device)
    trace = loop(model, sgd(model), lambda m: m(torch.ones(4, device=device)).sum(), 1)["trace"]
    top = next(t for t in trace["tensors"] if t["bytes"] == 4 * MIB)
    assert (trace["phase"], top["module"], top["op"]) == ("backward", "0", "SliceBackward0")
    assert top["source"].endswith(line_of(Picks.forward, "wide[:4]"))
    assert top["category"] == "temporaries"


def test_each_storage_is_counted_once_at_its_real_size():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(1000, 16, sparse=True)
            self.first = self.again = nn.Linear(16, 16, bias=False)
            self.tied = nn.Linear(16, 16, bias=False)
            self.tied.weight = self.first.weight
            self.unused = nn.Linear(16, 16, bias=False, dtype=torch.bfloat16)

        def forward(self, rows):
            return self.tied(self.again(self.first(self.table(rows)))).sum()

    model = Odd()
    with MemProfiler(model, sgd(model)) as profiler:
        model(torch.tensor([1, 2, 3])).backward()
        torch.empty(MIB)
        profiler.step()
    categories = report(profiler)["trace"]["categories"]
    assert categories["parameters"] == 1000 * 16 * 4 + 16 * 16 * 4 + 16 * 16 * 2
    assert categories["gradients"] == (3 * 16 * 4 + 3 * 8) + 16 * 16 * 4


def test_inputs_and_what_is_kept_from_set_up_are_told_apart(device):
    model, kept = (
        nn.Linear(256, 256).to(device),
        torch.ones(7, MIB, dtype=torch.uint8, device=device),
    )
    with MemProfiler(model, sgd(model)) as profiler:
        inputs, labels = torch.randn(64, 256, device=device), torch.randn(64, 256, device=device)
        (model(inputs) - labels).square().mean().backward()
        profiler.step()
    trace = report(profiler)["trace"]
    assert trace["categories"]["inputs"] == 2 * 64 * 256 * 4
    assert ("retained", list(kept.shape)) in [(t["category"], t["shape"]) for t in trace["tensors"]]


@pytest.mark.parametrize("names", [("a", "ab"), ("task/a", "task/b"), ("/a", "b")])
def test_one_flat_buffer_of_weights_belongs_to_their_common_parent(names):
    heads = nn.ModuleDict({name: nn.Linear(64, 64, bias=False) for name in names})
    for head, part in zip(heads.values(), torch.ones(2, 64, 64), strict=True):
        head.weight.data = part
    with MemProfiler(nn.ModuleDict({"heads": heads})) as profiler:
        profiler.step()
    (flat,) = (t for t in report(profiler)["trace"]["tensors"] if t["category"] == "parameters")
    assert (flat["module"], flat["bytes"]) == ("heads", 2 * 64 * 64 * 4)


def test_a_buffer_that_takes_each_batchs_labels_is_an_input(device):
    model, labels = nn.Linear(256, 256).to(device), torch.ones(64, 256, device=device)
    with MemProfiler(model, sgd(model)) as profiler:
        outputs = model(torch.ones(64, 256, device=device))
        nn.functional.mse_loss(outputs, labels.copy_(torch.ones(()))).backward()
        profiler.step()
    assert report(profiler)["trace"]["categories"]["inputs"] == 2 * 64 * 256 * 4


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_labelled_with_its_module(reentrant, device):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.block = nn.Linear(64, 64), mlp(64, 3)

        def forward(self, x):
            return checkpoint(self.block, self.first(x), use_reentrant=reentrant)

    model, inputs = Net().to(device), torch.randn(4096, 64, device=device)
    trace = loop(model, sgd(model), lambda m: m(inputs).sum(), 1)["trace"]
    again = {(t["module"], t["category"]) for t in trace["tensors"] if t["recomputed"]}
    assert {("block.1", "activations"), ("block.3", "activations")} <= again


@pytest.mark.parametrize("by_engine", [True, False])
def test_torchs_own_layer_is_recomputed_at_its_module_and_line(by_engine, device):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(16, 2, 256)

        def forward(self, x):
            return self.layer(x)

    model, batch = Net().to(device), (torch.randn(8, 4, 16, device=device),) * 2
    kinds = ["TransformerEncoderLayer"]
    engine = Engine(model, sgd(model), nn.MSELoss(), activation_checkpointing=kinds)
    with MemProfiler(engine, trace=[0]) as profiler:
        if by_engine:
            engine.step(iter([batch]))
        else:
            loss = model(batch[0]).sum()
            loss.backward()
        profiler.step()
    blocks = [b for b in read_run(profiler.log_dir)[0].traces[0].blocks if b.recomputed]
    products = {b.op: b for b in blocks if b.bytes == 8 * 4 * 256 * 4}
    relu, linear = products["aten::relu"], products["aten::linear"]
    assert (relu.module, linear.module) == ("layer", "layer.linear1")
    assert relu.source == linear.source and relu.source.endswith(line_of(Net.forward, "self.layer"))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputed_op_keeps_its_line_beside_others_of_its_name(reentrant, device):
    class Net(nn.Linear):
        def inner(self, x):
            return (x * x).sin()

        def forward(self, x):
            x = super().forward(x) * 2
            return checkpoint(self.inner, x, use_reentrant=reentrant)

    model, inputs = Net(64, 64).to(device), torch.randn(256, 64, device=device)
    loop(model, sgd(model), lambda m: (m(inputs) * 3).sum(), 1, log_dir="run")
    blocks = read_run(Path("run"))[0].traces[0].blocks
    (product,) = (block for block in blocks if block.recomputed and block.op == "aten::mul")
    line = line_of(Net.inner, "x * x")
    if reentrant and device.type == "cuda":  # its thread is followed from a module's call on
        line = line_of(Net.forward, "checkpoint(")
    assert product.module == "" and product.source.endswith(line)


def test_checkpointing_the_gpt_lowers_its_peak_and_keeps_its_loss(device):
    results = []
    for classes in ([], ["Block"]):
        torch.manual_seed(0)
        model = models.GPT(4, 32, context=64).to(device)
        engine = Engine(model, adam(model), nn.CrossEntropyLoss(), activation_checkpointing=classes)
        trainer, hook = Trainer(engine), MemTraceHook()
        trainer.fit([(torch.randint(256, (8, 64)),) * 2] * 3, hooks=[hook])
        results.append((report(hook.profiler), trainer.states["metrics"]["train"]["loss"]))
        blocks = read_run(hook.profiler.log_dir)[0].traces[-1].blocks
        del model, engine, trainer, hook
    (plain, plain_loss), (saved, saved_loss) = results
    assert saved["peak_bytes"] < plain["peak_bytes"] and saved_loss == pytest.approx(plain_loss)
    assert plain["trace"]["recomputed_bytes"] == 0 < saved["trace"]["recomputed_bytes"]
    gelus = [b.module for b in blocks if b.recomputed and b.op == "aten::gelu"]
    assert gelus == [f"h.{layer}.mlp" for layer in (3, 2, 1, 0)]


@pytest.mark.parametrize("form", ["wrapped", "in place", "behind its back"])
def test_a_compiled_model_stays_compiled_with_exact_totals(form):
    graphs, runs = [], []

    def backend(graph, _inputs):
        graphs.append(graph)
        return lambda *args: (runs.append(1), graph(*args))[1]

    torch.compiler.reset()
    model, tokens = models.Recurrent(8), torch.randint(100, (2, 4))
    model.lstm = nn.Identity()
    called = torch.compile(model, backend=backend, fullgraph=True)
    if form == "in place":
        model.compile(backend=backend, fullgraph=True)
        called = model
    profiled = model if form == "behind its back" else called
    result = loop(profiled, adam(model), lambda _: called(tokens[None]).sum())
    assert (len(graphs), len(runs)) == (1, 4)
    assert result["steps"][2]["peak_bytes"] == result["steps"][3]["peak_bytes"]
    assert max(s["peak_bytes"] for s in result["steps"]) == result["trace"]["peak_bytes"]
    assert "coarser" in result["trace"]["notes"][0]


def hidden_call(model):
    torch.compiler.reset()
    return torch.compile(lambda inputs: model(inputs).sum(), backend="aot_eager")


@pytest.mark.parametrize("region", [False, True])
def test_a_compiled_function_around_the_model_gets_a_note_whose_advice_works(region):
    model, inputs = mlp(64, 4), torch.ones(1024, 64)
    loss_of = hidden_call(model)
    with MemProfiler(model, sgd(model), trace=[1]) as profiler:
        for _ in range(2):
            with profiler.region("forward") if region else contextlib.nullcontext():
                loss = loss_of(inputs)
            loss.backward()
            profiler.step()
    trace = report(profiler)["trace"]
    assert any('region("forward")' in note for note in trace["notes"]) != region
    assert trace["categories"]["activations"] >= 3 * inputs.nbytes
    assert ("forward" in report(profiler)["steps"][1]["phases"]) == region


def test_a_compiled_function_that_runs_out_of_memory_has_activations():
    model, inputs = mlp(64, 8), torch.ones(MIB // 4, 64)
    loss_of = hidden_call(model)
    gc.collect()
    profiler = MemProfiler(model, limit=6 * inputs.nbytes)
    with pytest.raises(torch.OutOfMemoryError), profiler:
        loss_of(inputs)
    assert report(profiler)["failure"]["categories"]["activations"] >= 3 * inputs.nbytes


@pytest.mark.parametrize("closure", [False, True])
def test_a_forward_region_has_each_forward_and_leaves_the_other_phases(closure):
    model, batches = mlp(64, 4), [torch.ones(8, 64), torch.ones(1024, 64)]
    optimizer, loss_of = sgd(model), hidden_call(model)

    def passes(call):
        for inputs in batches:
            call(inputs).backward()

    def in_region(inputs):
        with profiler.region("forward"):
            return loss_of(inputs)

    with MemProfiler(model, optimizer, trace=[]) as profiler:
        for _ in range(2):
            if closure:
                optimizer.step(lambda: passes(in_region))
            else:
                with profiler.region("forward"):
                    passes(loss_of)
                    optimizer.step()
            optimizer.zero_grad()
            profiler.step()
    phases = report(profiler)["steps"][1]["phases"]
    large = {name for name, own in phases.items() if own["peak_bytes"] > 4 * batches[1].nbytes}
    assert large >= {"forward", "backward"} and "optimizer" in phases
    assert closure or len(large) == 2  # between its region and backward, a closure keeps its graph


def test_a_forward_region_around_an_evaluation_starts_no_more_traces():
    model = mlp().eval()
    with MemProfiler(model, sgd(model)) as profiler:
        for _ in range(8):
            with profiler.region("forward"), torch.no_grad():
                model(torch.ones(4, 64))
            profiler.step()
    assert len(read_run(profiler.log_dir)[0].traces) == 1


def test_an_evaluation_inside_a_compiled_function_is_known_by_its_mode_and_traced():
    model = mlp()
    loss_of = hidden_call(model)
    with MemProfiler(model, sgd(model)) as profiler:
        for training in (True, True, True, False, True):
            with torch.set_grad_enabled(model.train(training).training), profiler.region("forward"):
                loss = loss_of(torch.ones(4 if training else 4096, 64))
            if training:
                loss.backward()
            profiler.step()
    result = report(profiler)
    assert [step["mode"] for step in result["steps"]] == [*["train"] * 3, "test", "train"]
    assert result["trace"]["peak_bytes"] == result["peak_bytes"] > 4096 * 64 * 4


def test_a_compiled_function_that_has_gone_on_training_in_eval_mode_fails_in_a_train_step():
    model = mlp()
    loss_of, profiler = hidden_call(model), MemProfiler(model, sgd(model), trace=[])
    with pytest.raises(RuntimeError), profiler:
        for step in range(3):
            model.train(step == 0)
            loss_of(torch.ones(4, 64 + (step == 2))).backward()
            profiler.step()
    failure = report(profiler)["failure"]
    assert (failure["mode"], failure["step"]) == ("train", 2)


class Wrapper(nn.Sequential):
    def forward(self, inputs):  # torch.compile never starts at one of torch's own frames
        return self[0](inputs)


def test_a_step_that_compiles_has_the_module_figures_of_the_next():
    torch.compiler.reset()
    model, inputs, peaks = Wrapper(mlp(64, 4)), torch.ones(1024, 64), []
    model.compile(backend="aot_eager")
    with MemProfiler(model, trace=[0, 1]) as profiler:
        for _ in range(2):
            model(inputs).sum().backward()
            model.zero_grad()
            profiler.step()
            peaks.append(profiler.ophook.state_dict()[""]["forward_peak_bytes"])
    assert peaks[1] >= 4 * inputs.nbytes
    assert peaks[0] == pytest.approx(peaks[1], rel=0.05)


def test_inductors_files_are_not_the_users_in_any_cache(tmp_path, monkeypatch):
    from torch._inductor.codecache import write

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    _, generated = write("pass", "py")
    assert generated.startswith(str(tmp_path)) and not is_users(generated)
    assert is_users(str(tmp_path / "train.py"))


def test_a_debuggers_trace_function_keeps_working():
    lines = []

    def debugger(frame, event, arg):
        if frame.f_code is Planted.forward.__code__ and event == "line":
            lines.append(frame.f_lineno)
        return debugger

    model, previous = nn.Sequential(nn.Linear(4, 4), Planted()), sys.gettrace()
    sys.settrace(debugger)
    try:
        result = loop(model, sgd(model), lambda m: m(torch.ones(4)).sum(), 2, trace=[0])
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)
    assert lines[: len(lines) // 2] == lines[len(lines) // 2 :] != []
    assert any(
        (t["source"] or "").endswith(line_of(Planted.forward, "a * b"))
        for t in result["trace"]["tensors"]
    )


DEBUGGED = """
import torch
from minitrain.profiler import MemProfiler

def train(model):
    with MemProfiler(model, log_dir="run", trace=[0, 1]) as profiler:
        for step in range(3):
            if not step:
                breakpoint()
            model(torch.ones(4)).sum().backward()
            profiler.step()

train(torch.nn.Linear(4, 4))
"""


def test_pdb_stops_once_at_each_breakpoint_in_a_traced_step():
    commands = "break 11\n" + "continue\np 'at', step\n" * 3 + "continue\n"
    done = python(write("debugged.py", DEBUGGED), typed=commands)
    assert re.findall(r"'at', (\d)", done.stdout) == ["0", "1", "2"]
    assert done.returncode == 0 and len(report("run")["traced"]) == 2


COVERED = """
import torch
from tests.helpers import loop

def test_traced():
    model = torch.nn.Linear(4, 4)
    def loss_of(model):
        big = torch.ones(1000)
        return model(big[:4]).sum()
    result = loop(model, torch.optim.SGD(model.parameters()), loss_of, steps=1)
    assert result["trace"]["tensors"][0]["source"] == "test_covered.py:8"
"""


def test_tracing_under_pytest_with_coverage():
    write("test_covered.py", COVERED)
    python("-m", "pytest", "-p", "no:cacheprovider", "--cov=.", "--cov-fail-under=100")


@pytest.mark.parametrize("theirs_first", [True, False])
@pytest.mark.parametrize("wait", [None, 0, 1])
def test_the_users_own_torch_profiler_comes_first(theirs_first, wait):
    model, counts = nn.Linear(4, 4), []
    theirs = torch.profiler.profile(
        schedule=None
        if wait is None
        else torch.profiler.schedule(wait=wait, warmup=2, active=2, repeat=1),
        on_trace_ready=lambda p: counts.append(sum(e.name == "aten::linear" for e in p.events())),
    )
    ours = MemProfiler(model, trace=range(6))
    outer, inner = (theirs, ours) if theirs_first else (ours, theirs)
    with pytest.warns(UserWarning, match="trace was skipped"), outer, inner:
        for _ in range(6):
            model(torch.ones(4))
            ours.step()
            theirs.step()
    assert counts == [6 if wait is None else 2]
    assert len(report(ours)["steps"]) == 6


def test_a_step_past_the_limit_is_cut_short_with_a_notice(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_ALLOCATIONS", 100)
    model = mlp(4, layers=200)
    result = loop(model, sgd(model), lambda m: m(torch.ones(4)).sum(), 2)
    assert "cut short" in result["trace"]["notes"][0] and len(result["steps"]) == 2


def test_a_loaders_worker_does_not_inherit_the_trace(device):
    class Reports(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            large = psutil.Process().memory_full_info().uss > 50 * MIB  # a tree of events is
            large &= torch.__version__ >= "2.13"
            return torch.autograd._profiler_enabled(), "LineLog" in repr(sys.gettrace()), large

    options = {"num_workers": 1, "timeout": 30, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(Reports(), None, **options)
    with MemProfiler(nn.Linear(4, 4).to(device), trace=[0]), gc_paused():
        for _ in range(2000):
            torch.ones(4, device=device).sum().item()  # on CUDA, the trace now has calls to flush
        assert list(loader) == [[False, False, False]]


@pytest.mark.parametrize("teacher_first", [True, False])
def test_a_teachers_weights_are_not_inputs(teacher_first, device):
    student, teacher = mlp().to(device), nn.Linear(64, 4096).to(device).requires_grad_(False)

    def loss_of(model):
        batch = torch.ones(8, 64, device=device)
        networks = (teacher, model) if teacher_first else (model, teacher)
        return sum(network(batch).sum() for network in networks)

    trace = loop(student, sgd(student), loss_of)["trace"]
    assert trace["categories"]["inputs"] == 8 * 64 * 4
    assert trace["categories"]["retained"] >= nbytes(teacher.parameters())
    (weight,) = (tensor for tensor in trace["tensors"] if tensor["shape"] == [4096, 64])
    assert weight["op"] == "parameter of another model"


def test_a_gradient_penalty_makes_activations_and_is_no_recomputation(device):
    model = nn.Sequential(nn.Linear(4, 1024), nn.Tanh()).to(device)
    with MemProfiler(model, trace=[0]) as profiler:
        inputs = torch.ones(256, 4, device=device, requires_grad=True)
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        slope.square().sum().backward()
        profiler.step()
    (trace,) = read_run(profiler.log_dir)[0].traces
    assert not any(block.recomputed for block in trace.blocks)
    kept = [
        (b.module, b.op) for b in trace.blocks if b.category == "activations" and b.bytes == MIB
    ]
    assert kept == [("1", "aten::tanh"), ("1", "aten::tanh_backward")]
    second = {(b.op, b.module) for b in trace.blocks if b.bytes == MIB and "Backward" in str(b.op)}
    assert {("TanhBackwardBackward0", "1"), ("MmBackward0", "0")} <= second


@pytest.mark.parametrize("encoder_first", [True, False])
def test_another_networks_activations_count_wherever_it_runs(encoder_first, device):
    model, encoder = mlp().to(device), mlp().to(device)
    with MemProfiler(model, trace=[0]) as profiler:
        first, second = (encoder, model) if encoder_first else (model, encoder)
        second(first(torch.ones(4096, 64, device=device))).sum().backward()
        profiler.step()
    (trace,) = read_run(profiler.log_dir)[0].traces
    kept = [b.op for b in trace.blocks if b.category == "activations" and b.bytes == MIB]
    assert kept == ["aten::relu"] * 4


def test_gradients_that_the_loop_assigns_to_master_weights_are_gradients_and_no_upcast():
    model = mlp(512).bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.SGD(masters)
    with MemProfiler(model, optimizer) as profiler:
        loss = model(torch.ones(1, 512, dtype=torch.bfloat16)).sum()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient.float()
        optimizer.step()
        optimizer.zero_grad()
        profiler.step()
    result = report(profiler)
    assert result["trace"]["categories"]["gradients"] == nbytes(masters)
    assert "upcast" not in [finding["kind"] for finding in result["findings"]]


def test_a_trace_sees_the_copy_that_transposing_a_sparse_tensor_makes():
    model, edges = nn.Linear(4, 4), torch.ones(500, 500).to_sparse()
    result = loop(model, sgd(model), lambda own: (edges @ own(torch.ones(500, 4))).sum(), trace=[2])
    assert result["trace"]["peak_bytes"] == result["steps"][2]["peak_bytes"]


def test_outputs_that_an_evaluation_gathers_are_retained():
    gc.collect()
    model, gathered = nn.Linear(64, 64).eval(), torch.ones(4096, 64)
    with MemProfiler(model) as profiler, torch.no_grad():
        gathered = torch.cat([gathered, model(torch.ones(8, 64))])
        profiler.step()
    (old,) = (t for t in report(profiler)["trace"]["tensors"] if t["bytes"] == 4096 * 64 * 4)
    assert old["category"] == "retained"


def test_the_state_inside_a_zero_redundancy_optimizer_is_optimizer_state(tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.Linear(64, 64, bias=False)
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, momentum=0.9)
        trace = loop(model, zero, lambda m: m(torch.ones(64)).sum())["trace"]
    finally:
        torch.distributed.destroy_process_group()
    assert trace["categories"]["optimizer_state"] == 64 * 64 * 4


def test_a_gradient_that_a_product_reads_transposed_has_its_own_shape():
    model, labels = nn.Linear(8, 512), torch.zeros(64, dtype=torch.int64)
    optimizer = torch.optim.SGD(model.parameters())
    result = loop(
        model, optimizer, lambda own: nn.functional.cross_entropy(own(torch.ones(64, 8)), labels)
    )
    shapes = [t["shape"] for t in result["trace"]["tensors"] if t["op"] == "LogSoftmaxBackward0"]
    assert shapes == [[64, 512]]


def test_a_column_major_factor_keeps_its_shape_in_forward():
    model, rows = nn.Linear(512, 64, bias=False), torch.ones(64, 256)
    optimizer = torch.optim.SGD(model.parameters())
    result = loop(model, optimizer, lambda own: torch.mm(rows.t() * 2, own.weight).sum())
    assert [t["shape"] for t in result["trace"]["tensors"] if t["op"] == "aten::mul"] == [[256, 64]]


@pytest.mark.parametrize("trace", ["auto", [0]])
def test_a_long_set_up_is_traced_only_on_request(trace, monkeypatch):
    monkeypatch.setattr(tracer, "MAX_SET_UP_ALLOCATIONS", 100)
    model = mlp()
    gc.collect()
    with MemProfiler(model, trace=trace) as profiler:
        for _ in range(3000):
            torch.empty(7)
        tracing = torch.autograd._profiler_enabled()
        model(torch.ones(512, 64)).sum().backward()
        profiler.step()
    result = report(profiler)
    assert tracing == (trace != "auto") and bool(result["notes"]) != tracing
    assert result["trace"]["peak_bytes"] == result["peak_bytes"]
    assert result["trace"]["categories"]["inputs"] == 512 * 64 * 4


@pytest.mark.filterwarnings("ignore:Per-step tensor figures")
def test_a_long_set_up_is_not_traced_without_counters_either(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_SET_UP_ALLOCATIONS", 100)
    with MemProfiler(nn.Linear(1, 1, device="meta")):  # which has no counters
        assert torch.autograd._profiler_enabled()
        for _ in range(3000):
            torch.empty(7)
        assert not torch.autograd._profiler_enabled()


def test_a_trace_that_is_cut_short_between_lines_leaves_variables_alone(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_LINES", 100)
    with MemProfiler(nn.Identity(), trace=[0]) as profiler:
        total = 0
        for number in range(5000):
            total += number
        profiler.step()
    assert total == 4999 * 2500 and "cut short" in report(profiler)["trace"]["notes"][0]


def test_a_leak_is_named_though_loading_is_too_long_to_trace(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_LINES", 4000)
    model, outputs = mlp(), []

    def loss_of(model):
        batch = torch.full([512, 64], float(sum(n % 2 for n in range(5000))))
        outputs.append(model(batch).detach().repeat(2, 1))
        return model(batch).sum()

    result = loop(model, torch.optim.SGD(model.parameters(), 0), loss_of, 12)
    assert "the list outputs" in result["findings"][0]["message"]
    assert result["trace"]["categories"]["activations"] >= 2 * 512 * 64 * 4
    assert any("traces start at the model's call" in note for note in result["notes"])


def test_a_peak_in_loading_keeps_the_trace_that_is_cut_short(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_LINES", 4000)
    model = mlp()

    def loss_of(model):
        batch = torch.ones(4 * MIB)[:64].clone()
        return model(batch * sum(n % 2 for n in range(5000))).sum()

    trace = loop(model, sgd(model), loss_of, trace=[2])["trace"]
    largest = trace["tensors"][0]
    assert (trace["phase"], largest["bytes"]) == ("data", 16 * MIB)
    assert largest["source"].endswith(line_of(loss_of, "torch.ones"))


def test_a_trace_that_is_cut_short_in_a_generator_keeps_none_of_its_variables(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_LINES", 4000)

    def batches():
        while True:
            raw = torch.ones(MIB)
            made.add(raw)
            for number in range(5000):
                last = number
            batch = raw[:64] * last
            del raw
            yield batch

    model, stream, made = mlp(), batches(), weakref.WeakSet()
    with MemProfiler(model) as profiler:
        for _ in range(4):
            model(next(stream)).sum().backward()
            profiler.step()
            assert not made


def test_a_child_that_is_forked_during_a_trace_can_profile_by_itself():
    script = """
import multiprocessing, torch
from minitrain.profiler import MemProfiler

def profile():
    with torch.profiler.profile() as own:
        torch.ones(4).exp()
    print(sum(event.name == "aten::exp" for event in own.events()))

with MemProfiler(torch.nn.Identity(), trace=[0]):
    child = multiprocessing.get_context("fork").Process(target=profile)
    child.start()
    child.join()
"""
    assert python("-c", script, CUDA_VISIBLE_DEVICES="").stdout == "1\n"


def test_the_retained_gradient_of_an_optimized_tensor_counts_as_a_gradient():
    latent = torch.ones(MIB // 4, requires_grad=True).clone()
    latent.retain_grad()
    model = nn.Identity()
    result = loop(model, torch.optim.Adam([latent]), lambda m: m(latent).sum())
    assert result["trace"]["categories"]["gradients"] == MIB


def test_a_hook_on_a_gradient_leaves_backward_with_its_module(device):
    model, norms = nn.Sequential(nn.Linear(4096, 8), nn.Linear(8, 1)).to(device), []

    def loss_of(model):
        hidden = model[0](torch.ones(64, 4096, device=device, requires_grad=True))
        hidden.register_hook(lambda gradient: norms.append(gradient.norm().item()))
        return model[1](hidden).sum()

    tensors = loop(model, sgd(model), loss_of)["trace"]["tensors"]
    (made,) = [own for own in tensors if own["bytes"] == MIB and "Backward" in (own["op"] or "")]
    assert made["module"] == "0" and made["source"].endswith(line_of(loss_of, "model[0]"))


def test_a_data_set_that_the_loss_picks_its_labels_from_is_not_an_input(device):
    model, labels = mlp().to(device), torch.ones(4096, 64, device=device)

    def loss_of(model):
        rows = torch.arange(8, device=device)
        return nn.functional.mse_loss(model(torch.ones(8, 64, device=device)), labels[rows])

    tensors = loop(model, sgd(model), loss_of)["trace"]["tensors"]
    assert [own["category"] for own in tensors if own["shape"] == [4096, 64]] == ["retained"]


def test_what_the_loop_makes_after_a_validation_is_no_activation(device):
    model = nn.Linear(512, 256, bias=False, device=device)
    with MemProfiler(model, trace=[0]) as profiler:
        with torch.no_grad():
            model.eval()(torch.ones(512, device=device))
        best = model.weight.detach().clone()
        labels = torch.ones(64, 256, device=device)
        nn.functional.mse_loss(model.train()(torch.ones(64, 512, device=device)), labels).backward()
        profiler.step()
    tensors = report(profiler)["trace"]["tensors"]
    made = {own["op"]: (own["category"], own["bytes"]) for own in tensors if own["bytes"] > 1024}
    assert made["aten::clone"] == ("retained", best.nbytes)
    ones = sorted((own["bytes"], own["category"]) for own in tensors if own["op"] == "aten::ones")
    assert ones == [(labels.nbytes, "inputs"), (64 * 512 * 4, "inputs")]


def test_a_trace_that_starts_at_the_models_call_follows_its_callers_and_keeps_none(device):
    model = nn.Linear(8, 4096, device=device)

    def predict(batch):
        return model(batch)

    def step():
        batch = torch.ones(64, 8, device=device)
        predict(batch).exp().sum().backward()
        return weakref.ref(batch)

    with MemProfiler(model, trace=[1]) as profiler, gc_paused():
        for training in (True, False, True):
            with torch.set_grad_enabled(training):
                model.train(training)
                batch = step() if training else predict(torch.ones(8, device=device))
            profiler.step()
        assert batch() is None
    tensors = report(profiler, step=1)["trace"]["tensors"]
    (result,) = [own for own in tensors if own["op"] == "aten::exp"]
    assert result["source"].endswith(line_of(step, ".exp()"))


def test_weights_whose_data_is_replaced_twice_in_a_step_are_parameters():
    model = mlp(256)
    with MemProfiler(model) as profiler, torch.no_grad():
        for sign in (1, -1):  # as in MeZO
            for weight in model.parameters():
                weight.data = weight.data + sign
            model(torch.ones(2048 + 1024 * sign, 256))
        profiler.step()
    assert report(profiler)["trace"]["categories"]["parameters"] == nbytes(model.parameters())


def test_a_teacher_whose_data_the_step_before_replaced_is_no_input():
    model, teacher, batch = mlp(256), mlp(256).requires_grad_(False), torch.ones(4, 256)

    def average(_):
        for own, other in zip(teacher.parameters(), model.parameters(), strict=True):
            own.data = own.data.lerp(other.data, 0.1)

    def loss_of(own):
        return (own(batch) - teacher(batch)).sum() + torch.ones(MIB).sum()

    trace = loop(model, adam(model), loss_of, each=average, trace=[0, 1])["trace"]
    assert (trace["step"], trace["categories"]["inputs"]) == (1, batch.nbytes)


def test_weights_that_are_put_back_after_sampling_are_no_inputs():
    model, batch = mlp(256), torch.ones(4, 256)

    @torch.no_grad()
    def sample(_):
        stored = [weight.clone() for weight in model.parameters()]
        model(batch).expand(1024, 4, 256).exp()
        for weight, old in zip(model.parameters(), stored, strict=True):
            weight.copy_(old)

    trace = loop(model, adam(model), lambda own: own(batch).sum(), each=sample)["trace"]
    assert (trace["phase"], trace["categories"]["inputs"]) == ("forward", batch.nbytes)


def test_a_frozen_parts_output_is_no_input_for_going_to_the_next_part(device):
    backbone = nn.Linear(8, 1024).requires_grad_(False)
    model = nn.ModuleDict({"backbone": backbone, "head": nn.Linear(1024, 1)}).to(device)
    batch = torch.ones(256, 8, device=device)
    trace = loop(model, sgd(model), lambda m: m.head(m.backbone(batch)).sum())["trace"]
    largest = next(own for own in trace["tensors"] if own["module"])  # no cuBLAS workspace
    assert (largest["bytes"], largest["module"]) == (MIB, "backbone")
    assert largest["category"] == "activations" and trace["categories"]["inputs"] == batch.nbytes


def test_a_gradient_that_an_optimizer_takes_inside_backward_is_one(device):
    model = nn.Linear(512, 512, bias=False, device=device)
    optimizer = sgd(model)

    def update(_weight):
        optimizer.step()
        optimizer.zero_grad()

    model.weight.register_post_accumulate_grad_hook(update)
    with MemProfiler(model, trace=[0]) as profiler:
        model(torch.ones(1, 512, device=device)).sum().backward()
        profiler.step()
    assert report(profiler)["trace"]["categories"]["gradients"] == MIB


@pytest.mark.parametrize("around", ["loading", "loss"])
def test_labels_are_inputs_with_a_region_around_their_loading_or_the_loss(around, device):
    model = nn.Linear(64, 256, device=device)
    with MemProfiler(model, trace=[0]) as profiler:
        regions = {"loading": contextlib.nullcontext(), "loss": contextlib.nullcontext()}
        regions[around] = profiler.region(around)
        with regions["loading"]:
            batch, labels = (torch.ones(64, width, device=device) for width in (64, 256))
        output = model(batch)
        with regions["loss"]:
            loss = nn.functional.mse_loss(output, labels)
        loss.backward()
        profiler.step()
    assert report(profiler)["trace"]["categories"]["inputs"] == nbytes([batch, labels])


def test_a_result_whose_dtype_cannot_be_guessed_leaves_the_trace():
    model, codes = nn.Linear(4, 4), torch.ones(1024).to(torch.float8_e4m3fn)
    mask = torch.ones(1024, dtype=torch.bool)
    with MemProfiler(model, trace=[0]) as profiler:
        torch.where(mask, codes, codes)
        profiler.step()
    tensors = report(profiler)["trace"]["tensors"]
    assert [own["bytes"] for own in tensors if own["op"] == "aten::where"] == [1024]


def test_labels_that_are_first_used_in_eval_mode_are_inputs_and_a_regions_average_is_not(device):
    model = nn.Linear(64, 256, device=device)
    average = torch.zeros(32, 256, device=device)
    with MemProfiler(model, trace=[0]) as profiler:
        batch, labels = (torch.ones(64, width, device=device) for width in (64, 256))
        with torch.no_grad():
            nn.functional.mse_loss(model.eval()(batch), labels)
        loss = nn.functional.mse_loss(model.train()(batch), labels)
        with profiler.region("average"):
            average.mul_(0.9)
        loss.backward()
        profiler.step()
    assert report(profiler)["trace"]["categories"]["inputs"] == nbytes([batch, labels])
