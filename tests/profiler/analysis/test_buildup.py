"""Memory that sets the peak and is then released, in real plain loops."""

import gc

import pytest
import torch

from minitrain.cli import main
from minitrain.engine import Engine
from minitrain.profiler import MemProfiler
from minitrain.profiler.analysis.buildup import find_buildup
from minitrain.profiler.run.records import Rank, Start, Step
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import BaseHook, LoggingHook, MemTraceHook
from tests.helpers import MIB, kinds, line_of, mlp, report

ROW = 64 * 4  # bytes


def train(keep, rows=lambda step: 512, epochs=3, steps=30, **options):
    gc.collect()
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with MemProfiler(model, optimizer, **options) as profiler:
        for _ in range(epochs):
            kept = []
            for step in range(steps):
                output = model(torch.ones(rows(step), 64))
                output.sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                kept += keep(step, output.detach())
                profiler.step()
    return report(profiler)


def copies(step, output):
    return [output.clone()]


def test_outputs_kept_for_each_epoch_are_a_buildup():
    (finding,) = train(copies)["findings"]
    assert (finding["kind"], finding["bytes"]) == ("buildup", (29 - 2) * 512 * ROW)
    assert finding["source"].endswith(line_of(copies, "clone"))
    assert "128.0 KiB in 1 block a step" in finding["message"]
    assert "the list kept in train()" in finding["message"]


def test_outputs_that_are_never_released_are_a_leak_alone():
    assert kinds(train(copies, epochs=1)) == ["leak"]


@pytest.mark.parametrize(
    "options",
    [
        {"keep": lambda step, output: [output.sum()]},
        {"keep": lambda step, output: [output.sum()], "rows": lambda step: 64 * (step + 1)},
        {"keep": lambda step, output: [output.clone()] * (step < 20), "epochs": 1, "steps": 60},
    ],
    ids=["losses", "batches sorted by length", "a cache that fills"],
)
def test_what_is_small_or_stays_is_no_buildup(options):
    assert not {"buildup", "leak"} & set(kinds(train(**options)))


def test_a_leak_beside_a_smaller_buildup_is_not_said_to_be_released():
    forever = []

    def keep(step, output):
        forever.append(torch.ones(640, 64))
        return [output.clone()]

    assert "buildup" not in kinds(train(keep, epochs=2))


@pytest.mark.parametrize("restarted", [False, True])
def test_a_restart_is_no_release(restarted):
    steps = [Step(n, "train", {}, MIB * n, MIB * n, blocks=n) for n in range(1, 50)]
    steps += [Step(50, "train", {}, MIB, MIB, blocks=1, warmup=restarted)]
    steps += [Step(51, "train", {}, MIB, MIB, blocks=1)]
    rank = Rank(0, Start("cpu", 1, "", 0, 0), "finished", steps)
    assert [finding.bytes for finding in find_buildup(rank)] == [48 * MIB] * (not restarted)


@pytest.mark.parametrize("used", [False, True])
def test_a_graph_that_grows_for_a_later_backward_is_no_buildup(used):
    gc.collect()
    model, total = mlp(), 0
    with MemProfiler(model) as profiler:
        for step in range(1, 61):
            if step % 30 == 0 and not used:
                total = 0
            total = total + model(torch.ones(512, 64)).sum()
            if step % 30 == 0:
                total.backward()
                total = 0
            profiler.step()
    assert ("buildup" in kinds(report(profiler))) != used


@pytest.mark.parametrize("use", [len, torch.cat])
def test_an_evaluation_that_gathers_its_outputs_is_a_buildup(use):
    gc.collect()
    model, gathered = mlp().eval(), []
    with MemProfiler(model) as profiler, torch.no_grad():
        for _ in range(30):
            batch = torch.ones(512, 64)
            gathered.append(model(batch))
            profiler.step()
        use(gathered)
        gathered.clear()
    (finding,) = report(profiler)["findings"]
    assert (finding["kind"], finding["bytes"]) == ("buildup", (29 - 2) * 512 * ROW)
    assert "to test step 29" in finding["message"] and "the list gathered" in finding["message"]


def validate(model, profiler, gathered, keeps_labels):
    losses = []
    for _ in range(30):
        batch, labels = torch.ones(512, 64), torch.zeros(512, 64)
        output = model(batch / 255)  # a temporary of the output's size
        losses.append((output - labels).sum())
        gathered.append(labels if keeps_labels else output)
        del output, labels
        profiler.step()


@pytest.mark.parametrize("line", ["torch.zeros", "model(batch"])
def test_an_evaluations_trace_has_what_is_made_before_the_models_call(line):
    gc.collect()
    model, gathered = mlp().eval(), []
    with MemProfiler(model) as profiler, torch.no_grad():
        validate(model, profiler, gathered, keeps_labels=line == "torch.zeros")
    (finding,) = report(profiler)["findings"]
    assert finding["bytes"] == 512 * ROW + 4 and "the list gathered" in finding["message"]
    assert finding["source"].endswith(line_of(validate, line))


@pytest.mark.parametrize(("rows", "found"), [(1, []), (512, ["leak"])])
def test_an_interrupted_evaluation_leaks_only_if_it_has_gathered_much(rows, found):
    gc.collect()
    model, gathered = mlp().eval(), []
    profiler = MemProfiler(model)
    with pytest.raises(KeyboardInterrupt), profiler, torch.no_grad():
        for _ in range(30):
            gathered.append(model(torch.ones(512, 64))[:rows].clone())
            profiler.step()
        raise KeyboardInterrupt
    assert kinds(report(profiler)) == found


def test_a_peak_after_the_release_is_not_put_down_to_a_buildup():
    gc.collect()
    model, gathered = mlp().eval(), []
    with MemProfiler(model) as profiler, torch.no_grad():
        for _ in range(30):
            gathered.append(model(torch.ones(512, 64)))
            profiler.step()
        gathered.clear()
        with profiler.region("sample"):
            torch.ones(60 * 512, 64)
    assert kinds(report(profiler)) == []


@pytest.mark.parametrize(("traced", "warned"), [(9, True), (29, False)])
def test_a_trace_far_below_the_peak_is_said_to_be(traced, warned, capsys):
    train(copies, epochs=1, trace=[traced], log_dir="run")
    main(["show", "run"])
    printed = " ".join(capsys.readouterr().out.split())
    warning = "2.5 MiB above the highest trace. Rerun with profiler.trace=[29]."  # 20 outputs
    assert (warning in printed, "highest trace" in printed) == (warned, warned)


@pytest.mark.parametrize(
    ("gathers", "rows", "found"),
    [("train", 512, True), ("test", 512, True), ("test", 256, False)],
    ids=["training", "validation", "a rollout"],
)
def test_a_list_that_lasts_until_it_is_next_filled_is_a_buildup(gathers, rows, found):
    gc.collect()
    model, lists = mlp(), {}
    with MemProfiler(model) as profiler:
        for mode in ("train", "test") * 3:
            kept = lists[mode] = []
            for _ in range(30 if mode == gathers else 4):
                with torch.set_grad_enabled(model.train(mode == "train").training):
                    if model.training:
                        model.zero_grad()
                    output = model(torch.ones(512 if model.training else rows, 64))
                if model.training:
                    output.sum().backward()
                kept.append(output.detach().clone() if mode == gathers else output.sum().detach())
                profiler.step()
    rate = "128.0 KiB in 1 block a step"
    assert [(f["kind"], rate in f["message"]) for f in report(profiler)["findings"]] == [
        ("buildup", True)
    ] * found


def test_an_interrupted_run_is_also_told_that_its_trace_is_far_below_the_peak(capsys):
    def keep(step, output):
        if step == 29:
            raise KeyboardInterrupt
        return [output.clone()]

    with pytest.raises(KeyboardInterrupt):
        train(keep, trace=[9], log_dir="run")
    main(["show", "run"])
    assert "above the highest trace" in " ".join(capsys.readouterr().out.split())


def test_a_hook_that_joins_the_last_evaluations_outputs_is_a_buildup():
    class Joins(BaseHook):
        def before_test(self, trainer):
            self.outputs = []

        def after_test_iter(self, trainer, output, label, loss):
            self.outputs.append(output)

        def after_test(self, trainer):
            torch.cat(self.outputs)
            self.outputs.clear()

    gc.collect()
    model, memory, batch = mlp(), MemTraceHook(), (torch.ones(512, 64), torch.ones(512, 64))
    engine = Engine(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss())
    hooks = [memory, Joins(priority=200), LoggingHook()]
    Trainer(engine, hooks).fit([batch] * 4, test_dataloader=[batch] * 30)
    (finding,) = report(memory.profiler)["findings"]
    assert (finding["kind"], finding["bytes"]) == ("buildup", (29 - 2) * 512 * ROW)
