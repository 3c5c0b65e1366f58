import subprocess
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

from minitrain.cli import main
from minitrain.profiler import MemProfiler
from minitrain.profiler.analysis.finding import at
from minitrain.profiler.analysis.summary import summarize
from minitrain.profiler.run.folder import RunFolder
from minitrain.profiler.run.records import End, Failure, Kept, Rank, Start, Step, Trace
from minitrain.profiler.run.writer import RunWriter
from minitrain.sizes import format_size
from tests import models
from tests.helpers import MIB, TOY, kinds, report, write
from tests.profiler.views.dashboard import runs


def test_names_stay_plain_text_within_80_columns(capsys):
    model = nn.Sequential()
    for name in ("[bold]", "<img src=x>", "\x1b[2Jwipe", "long" * 40):
        model.add_module(name, nn.Linear(64, 64))
    with MemProfiler(model) as profiler:
        model(torch.ones(64)).sum().backward()
        with profiler.region("[/red]"):
            torch.empty(64 * MIB)
        profiler.step()
    profiler.show()
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("[bold]", "<img src=x>", "\\x1b[2Jwipe", "[/red]"))
    assert "\x1b" not in printed and max(map(len, printed.splitlines())) <= 80


def test_a_long_name_wraps_at_its_dots(capsys):
    parts = ["base_model", "decoder_layers", "self_attention", "query_projection", "lora_adapter"]
    model = nn.Linear(256, 256)
    for name in reversed(parts):
        model = nn.Sequential(OrderedDict({name: model}))
    with MemProfiler(model) as profiler:
        model(torch.ones(64, 256)).sum().backward()
        profiler.step()
    profiler.show()
    printed = capsys.readouterr().out
    assert len({printed.count(part) for part in parts}) == 1 and parts[0] in printed
    assert all(line.isprintable() and len(line) <= 80 for line in printed.split("\n"))


def test_the_report_leads_with_the_verdict_and_folds_blocks(capsys):
    model, loss_of = models.gpt()
    with MemProfiler(model) as profiler:
        loss_of(model).backward()
        profiler.step()
    profiler.show()
    printed = capsys.readouterr().out
    order = ["Peak ", "made of", "h.*.mlp", "Largest tensors", "over the steps", "as top shows"]
    assert sorted(order, key=printed.index) == order
    assert "step 0" in map(str.strip, printed.splitlines())  # the axis of a chart with one bar


def test_layers_of_another_kind_are_not_folded_together(capsys):
    square = [layer for _ in range(2) for layer in (nn.Linear(256, 256, False), nn.Tanh())]
    ends = nn.Linear(64, 256, False), nn.Sigmoid(), nn.Linear(256, 64, False)
    model = nn.Sequential()
    model.add_module("net", nn.Sequential(*ends[:2], *square, ends[2]))
    with MemProfiler(model) as profiler:
        output = model(torch.ones(1024, 64))
        torch.empty(MIB)  # the peak, while every activation is live
        profiler.step()
    profiler.show()
    table = capsys.readouterr().out.partition("bwd peak")[2].partition("Largest")[0]
    rows = [" ".join(line.split()) for line in table.splitlines()]
    for start in (
        "net.{3,5} (2) 2.0 MiB",  # 1024 x 256 floats from each
        "net.1 1.0 MiB",
        "net.{2,4} (2) 512.0 KiB",  # 256 x 256 weights in each
        f"net.6 {(256 * 64 * 4 + output.nbytes) / 1024} KiB",
        "net.0 64.0 KiB",
    ):
        assert any(row.startswith(start) for row in rows), rows


def test_blocks_of_growing_width_stay_folded(capsys):
    model = nn.Sequential()
    blocks = (nn.Sequential(nn.Linear(64 * n, 64 * (n + 1))) for n in range(1, 13))
    model.add_module("blocks", nn.Sequential(*blocks))
    with MemProfiler(model) as profiler:
        model(torch.ones(64)).sum().backward()
        profiler.step()
    profiler.show()
    assert "blocks.*.0 (12)" in capsys.readouterr().out


def shown(capsys, *words):
    assert main(["show", *words]) == 0
    return " ".join(capsys.readouterr().out.split())


def test_of_equal_steps_the_verdict_names_the_one_that_is_broken_down(tmp_path, capsys):
    runs.write(tmp_path / "run", (8, 8, 5))
    printed = shown(capsys, "run")
    assert "Peak 15.0 MiB in backward of step 1" in printed
    assert "made of: 15.0 MiB, backward of step 1" in printed


def test_a_peak_in_a_failed_step_is_not_given_another_steps_phases(tmp_path, capsys):
    failure = Failure(0, "test", "forward", "", True)
    runs.write(tmp_path / "run", end=End("out_of_memory", {"forward": [20 * MIB, 0]}, 0, failure))
    printed = shown(capsys, "run")
    assert "Peak 20.0 MiB in forward of test step 0" in printed and "by phase" not in printed


def test_a_leak_on_a_rank_that_is_not_the_highest_is_reported(tmp_path, capsys):
    runs.write(tmp_path / "run", (500,), rank=0, world_size=2)
    writer = runs.start(tmp_path / "run", rank=1, world_size=2)
    for number in range(40):
        end = (10 + number) * MIB
        writer.step(Step(number, "train", {"forward": [end, end]}, end, end, blocks=2 + number))
    writer.close(End("finished", {}))
    assert "Rank 1: Leak: 1.0 MiB in 1 block a step" in shown(capsys, "run")
    assert "No findings on rank 0." in shown(capsys, "run", "--rank", "0")


def test_a_faster_leak_is_reported_beside_the_highest_ranks(tmp_path, capsys):
    for rank, (first, rate) in enumerate([(500, 1), (10, 2), (10, 2), (10, 1)]):
        writer = runs.start(tmp_path / "run", rank=rank, world_size=4)
        for number in range(40):
            end = (first + rate * number) * MIB
            writer.step(Step(number, "train", {"forward": [end, end]}, end, end, blocks=2 + number))
        writer.close(End("finished", {}))
    printed = shown(capsys, "run")
    assert (printed.count("Leak: 1.0 MiB"), printed.count("Leak: 2.0 MiB")) == (1, 1)


def test_a_run_resumed_on_fewer_ranks_opens_on_one_that_it_still_has(tmp_path, capsys):
    runs.write_two_ranks(tmp_path / "run")
    start = Start("cpu", 1, "host", 0, 0.0, resumed_at=2)
    writer = RunWriter(RunFolder(tmp_path / "run", 0), start)
    writer.step(runs.step(2, 12 * MIB))
    writer.close(End("finished", {}))
    assert "finished, 3 steps on cpu, rank 0 Peak 17.0 MiB" in shown(capsys, "run")


@pytest.mark.parametrize(
    ("error", "named"), [("RuntimeError: Connection reset by peer", True), ("KeyError: 1", False)]
)
def test_a_killed_rank_is_named_if_the_other_only_lost_its_peer(error, named, tmp_path, capsys):
    failed = End("failed", {}, failure=Failure(1, "train", "backward", error))
    runs.write(tmp_path / "run", rank=0, world_size=2, end=failed)
    with subprocess.Popen(["sleep", "60"]) as process:
        runs.start(tmp_path / "run", 1, 2, pid=process.pid).step(runs.step(0, 8 * MIB))
        process.kill()
    assert ("Rank 1 was cut off, with no last record" in shown(capsys, "run")) == named


@pytest.mark.parametrize("ended", [False, True])
def test_a_loop_that_never_ends_a_step_is_told_so(ended, capsys):
    model = nn.Linear(4, 4)
    with MemProfiler(model) as profiler:
        for _ in range(3):
            model(torch.ones(4)).sum().backward()
            if ended:
                profiler.step()
    profiler.show()
    printed = capsys.readouterr().out
    assert ("Call profiler.step()" in printed) != ended and "trace=auto" not in printed


def test_a_run_resumed_with_smaller_batches_gives_both_peaks_and_no_spike(capsys):
    run = ["train", write("c.yaml", TOY), "trainer.hooks=[CheckpointHook]", "device=cpu"]
    run += ["model.out_features=4096", "engine.gradient_accumulation=1"]
    main([*run, "data.batch_size=64", "trainer.max_steps=5"])
    before = report("runs/c")["peak_bytes"]
    main([*run, "trainer.max_steps=30", f"profiler.limit={before - MIB}", "--resume", "runs/c"])
    result = report("runs/c")
    since = max(step["peak_bytes"] for step in result["steps"][5:])
    assert result["peak_bytes"] == before and "spike" not in kinds(result)
    capsys.readouterr()
    both = f"resumed at step 5. Since then it is {format_size(since)}"
    assert f"{both}, {since / (before - MIB):.0%} of the" in shown(capsys, "runs/c")
    main(["diff", "runs/c", "runs/c", "--json"])
    assert both in capsys.readouterr().out


def test_a_spike_soon_after_a_resume_is_judged_by_the_steps_before_it(tmp_path):
    for first, peaks in ((0, [10] * 10), (10, [10, 10, 10, 90])):
        start = Start("cpu", 1, "host", 0, 0.0, resumed_at=first or None)
        writer = RunWriter(RunFolder(tmp_path / "run", 0), start)
        for n, peak in enumerate(peaks):
            writer.step(Step(first + n, "train", {}, peak * MIB, MIB, warmup=n < 2 or None))
        writer.close(End("finished", {}))
    assert [(f["kind"], f["bytes"]) for f in report("run")["findings"]] == [("spike", 80 * MIB)]


def test_a_line_in_a_packages_init_is_shown_with_its_package(capsys):
    with MemProfiler(nn.Linear(1, 1)) as profiler:
        exec(compile("torch.empty(MIB)", "/code/vision/__init__.py", "exec"))
        profiler.step()
    profiler.show()
    assert "empty vision/__init__.py:1" in " ".join(capsys.readouterr().out.split())
    assert at("/code/vision/__init__.py:1") == " at vision/__init__.py:1"


@pytest.mark.parametrize(
    ("since", "limit", "told"),
    [(50, None, True), (95, None, False), (95, 98 * MIB, True), (95, 100 * MIB, False)],
)
def test_the_peak_since_a_resume_is_given_if_far_lower_or_the_old_one_is_over_the_limit(
    since, limit, told, tmp_path, capsys
):
    for step, peak in enumerate([100, since]):
        start = Start("cpu", 1, "host", 0, 0.0, limit, resumed_at=step or None)
        writer = RunWriter(RunFolder(tmp_path / "run", 0), start)
        writer.step(runs.step(step, peak * MIB))
        writer.close(End("finished", {}))
    assert (f"Since then it is {since}.0 MiB" in shown(capsys, "run")) == told


@pytest.mark.parametrize("counted", [0, 1])
def test_a_peak_in_the_part_of_a_run_that_had_no_counters_fails_the_gate(counted, capsys):
    runs.write("base")
    for number in range(2):
        start = Start("cpu", 1, "host", 0, 0.0, resumed_at=number or None)
        writer = RunWriter(RunFolder(Path("run"), 0), start)
        bare = Step(number, "train", {"forward": None}, process_bytes=MIB)
        writer.step(runs.step(number, 15 * MIB) if number == counted else bare)
        writer.trace(runs.trace(number, 8 if number == counted else 20), number)
        writer.close(End("finished", {}))
    printed = shown(capsys, "run")
    assert "Peak 27.0 MiB" in printed and "Process memory over the steps" in printed
    assert main(["diff", "base", "run", "--fail-above", "2%"]) == 1
    assert "no counters in some steps" in capsys.readouterr().out


def test_a_run_that_starts_again_has_none_of_its_old_notes():
    for resumed_at, note in ((None, "No compiler."), (0, "New.")):
        start = Start("cpu", 1, "host", 0, 0.0, resumed_at=resumed_at)
        writer = RunWriter(RunFolder(Path("run"), 0), start)
        writer.note(note)
        writer.close(End("finished", {}))
    assert report("run")["notes"] == ["New."]


def test_an_evaluation_after_a_resumed_fit_leaves_the_resume_known(tmp_path, capsys):
    for step, (resumed_at, peak) in enumerate([(None, 100), (1, 50), (None, 50)]):
        start = Start("cpu", 1, "host", 0, 0.0, resumed_at=resumed_at)
        writer = RunWriter(RunFolder(tmp_path / "run", 0), start)
        writer.step(runs.step(step, peak * MIB))
        writer.close(End("finished", {}))
    assert "resumed at step 1. Since then it is 50.0 MiB" in shown(capsys, "run")


@pytest.mark.parametrize("resumed_at", [None, 20])
def test_a_cycle_from_before_a_resume_is_not_reported_of_the_steps_since(resumed_at):
    trace = Trace(5, "train", [], [(0, "data")], [], [Kept("hook.py:1", MIB, 1, how="cycle")])
    steps = [Step(n, "train", {}, MIB, MIB, warmup=n % 20 < 2 or None) for n in range(40)]
    start = Start("cpu", 1, "host", 0, 0.0, resumed_at=resumed_at)
    found = summarize([Rank(0, start, "finished", steps, [trace])]).findings
    assert [own.kind for own in found] == ["reference_cycle"] * (not resumed_at)
