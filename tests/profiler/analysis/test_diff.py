import dataclasses
import json
import random
import shutil

import pytest
import torch

from minitrain.cli import main
from minitrain.profiler import MemProfiler
from minitrain.profiler.analysis.moved import moved_lines
from minitrain.profiler.run.records import Block, End, Failure, Step, Trace
from tests.helpers import MIB, loop, report, write
from tests.profiler.views.dashboard import runs

NET = """\
import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        x = super().forward(x).tanh().tanh().tanh()
        x = x.sigmoid()
        return x.sum()
"""


def test_the_gate_names_the_line_that_grew_and_not_one_that_moved(capsys):
    edited = "# two lines\n# of comment\n" + NET.replace("x.sigmoid()", "x.sigmoid().exp()")
    for name, code in (("base", NET), ("new", edited)):
        scope = {}
        exec(compile(code, write("net.py", code), "exec"), scope)
        model = scope["Net"](8, 1024)
        optimizer = torch.optim.SGD(model.parameters())
        loop(model, optimizer, lambda m: m(torch.ones(256, 8)), log_dir=name)
    assert main(["diff", "base", "new", "--fail-above", "2%"]) == 1
    assert "The line that grew most: net.py:7 " in capsys.readouterr().out
    main(["diff", "base", "new", "--json"])
    changes = {row["name"]: row for row in json.loads(capsys.readouterr().out)["sources"]}
    assert changes["net.py:6"]["base"] == changes["net.py:6"]["new"] == 3 * MIB
    assert changes["net.py:7"]["change"] == MIB


def trace_of(ops):
    blocks = [Block(1, 2, 8, "activations", "", op, f"m.py:{line}") for line, op in ops.items()]
    return Trace(0, "train", blocks, [], [])


@pytest.mark.parametrize("seed", range(20))
def test_lines_are_followed_through_insertions_and_stay_put_without_any(seed):
    rng = random.Random(seed)
    ops = {line: f"op{line}" for line in rng.sample(range(1, 60), 12)}
    some = {line: rng.choice(["add", "mul"]) for line in ops}  # alike, so that they could be mixed
    fewer = dict(rng.sample(sorted(some.items()), 9))
    assert moved_lines(trace_of(some), trace_of(fewer)) == {}
    assert moved_lines(trace_of({3: "add", 12: "mul"}), trace_of({3: "add", 14: "mul"})) == {}
    inserted = [0, *rng.sample(range(50), 5)]
    now = {line: line + sum(at < line for at in inserted) for line in ops}
    names = moved_lines(trace_of(ops), trace_of({now[line]: op for line, op in ops.items()}))
    assert names == {f"m.py:{old}": f"m.py:{new}" for old, new in now.items() if old != new}


def test_a_files_only_line_is_followed_by_its_ops():
    def wrapper(*lines):
        places = [(op, f"m.py:{line}") for op in ("mm", "add") for line in lines]
        blocks = [Block(1, 2, 8, "activations", "net", *place) for place in places]
        return Trace(0, "train", blocks, [], [])

    assert moved_lines(wrapper(14), wrapper(16)) == {"m.py:14": "m.py:16"}
    assert moved_lines(wrapper(3, 14), wrapper(3, 16)) == {}
    assert moved_lines(wrapper(14), dataclasses.replace(wrapper(16), mode="test")) == {}


@pytest.mark.parametrize("status", ["failed", "out_of_memory", "cut_off"])
def test_the_gate_fails_a_run_that_stopped_short(status):
    runs.write("base", kept=(20,))
    runs.write("new", end=End(status, {}, failure=Failure(1, "train", "forward", "Error")))
    assert main(["diff", "base", "new"]) == 0
    assert main(["diff", "base", "new", "--fail-above", "50%"]) == 1


@pytest.mark.parametrize(("peak", "code"), [(33 * MIB, 0), (33 * MIB + 1, 1)])
def test_the_gate_goes_by_what_a_base_that_ran_out_had_asked_for(peak, code, capsys):
    sizes = {"live_bytes": 20 * MIB, "requested_bytes": 10 * MIB}
    failure = Failure(1, "train", "forward", "Error", True, **sizes)
    runs.write("base", end=End("out_of_memory", {"forward": (20 * MIB, 0)}, failure=failure))
    untraced("new", peak)
    assert main(["diff", "base", "new", "--fail-above", "10%"]) == code
    assert "needed at least 30.0 MiB" in capsys.readouterr().out


def test_a_peak_of_traces_alone_is_said_to_be(capsys):
    runs.write("base")
    writer = runs.start("new")
    writer.step(Step(0, "train", {"forward": None}))
    writer.trace(runs.trace(0, 8), 0)
    writer.close(End("finished", {}))
    main(["diff", "base", "new", "--json"])
    (note,) = json.loads(capsys.readouterr().out)["notes"]
    assert note.startswith("The new run has no counters")


def test_a_lost_rank_is_named(capsys):
    shutil.copytree(runs.write_two_ranks("whole"), "lost", ignore=shutil.ignore_patterns("rank-1"))
    assert report("whole")["notes"] == []
    assert "no readable profile of rank 1" in report("lost")["notes"][0]
    main(["diff", "whole", "lost", "--json"])
    assert "new run, there is no readable profile of rank 1" in capsys.readouterr().out


@pytest.mark.parametrize("rank", [0, 1])
def test_lost_records_of_any_rank_are_named(rank, capsys):
    shutil.copytree(runs.write_two_ranks("whole"), "lost")
    write(f"lost/rank-{rank}/incomplete", "")
    for order, name in ((["whole", "lost"], "new"), (["lost", "whole"], "base")):
        main(["diff", *order, "--json"])
        (note,) = json.loads(capsys.readouterr().out)["notes"]
        assert note.startswith(f"In the {name} run, some records of rank {rank} were lost")


def test_peaks_of_different_kinds_of_step_are_said_to_be_so(capsys):
    model = torch.nn.Linear(8, 1024)
    for name, steps, test_rows in (("base", 3, 0), ("tested", 3, 4096), ("short", 1, 0)):
        with MemProfiler(model, log_dir=name) as profiler:
            for _ in range(steps):
                model.train()(torch.ones(8, 8)).sum().backward()
                profiler.step()
            with torch.no_grad():
                for _ in range(2 if test_rows else 0):
                    model.eval()(torch.ones(test_rows, 8))
                    profiler.step()
    for new in ("base", "tested", "short"):
        main(["diff", "base", new, "--json"])
        notes = " ".join(json.loads(capsys.readouterr().out)["notes"])
        assert ("of an evaluation" in notes, "no second" in notes) == (
            new == "tested",
            new == "short",
        )


def test_a_file_is_the_same_from_another_working_folder(capsys, monkeypatch, tmp_path):
    scope = {}
    exec(compile(NET, tmp_path / write("net.py", NET), "exec"), scope)
    for name, folder in (("base", tmp_path), ("new", tmp_path / "base")):
        monkeypatch.chdir(folder)
        model = scope["Net"](8, 1024)
        optimizer = torch.optim.SGD(model.parameters())
        loop(model, optimizer, lambda m: m(torch.ones(256, 8)), log_dir=tmp_path / name)
    main(["diff", str(tmp_path / "base"), str(tmp_path / "new"), "--json"])
    rows = json.loads(capsys.readouterr().out)["sources"]
    (row,) = [row for row in rows if row["name"].endswith("net.py:4")]
    assert row["base"] == row["new"] >= 3 * MIB


def test_files_of_one_name_are_not_taken_for_each_other():
    def trace(*places):
        return Trace(
            0, "train", [Block(1, 2, 8, "activations", "", *own) for own in places], [], []
        )

    kept = ("mm", "a/net.py:3")
    assert moved_lines(trace(kept, ("mm", "b/net.py:3")), trace(kept)) == {}
    assert moved_lines(trace(kept), trace(("add", "b/net.py:3"))) == {}
    assert moved_lines(trace(("mm", "a/__init__.py:3")), trace(("mm", "b/__init__.py:3"))) == {}


def untraced(name, peak):
    writer = runs.start(name)
    writer.step(Step(0, "train", {"forward": peak and (peak, 0)}, peak))
    writer.close(End("finished", {}))


@pytest.mark.parametrize(
    ("threshold", "allowed"),
    [
        ("2%", 20_000),
        ("12.5%", 125_000),
        ("0%", 0),
        ("0", 0),
        ("0k", 0),
        ("0MiB", 0),
        ("3KiB", 3072),
        ("3kB", 3000),
    ],
)
def test_the_gate_allows_its_share_of_the_base_or_its_size_to_the_byte(threshold, allowed):
    untraced("base", 1_000_000)
    for name, growth, code in (("within", allowed, 0), ("over", allowed + 1, 1)):
        untraced(name, 1_000_000 + growth)
        assert main(["diff", "base", name, "--fail-above", threshold]) == code


def test_the_gate_gives_the_growth_and_blames_nothing_that_shrank(capsys):
    runs.write("base", kept=(8,))
    writer = runs.start("new")
    writer.step(runs.step(0, 20 * MIB))
    writer.trace(runs.trace(0, 6), 0)
    writer.close(End("finished", {}))
    assert main(["diff", "base", "new", "--fail-above", "1MiB"]) == 1
    assert capsys.readouterr().out.endswith("FAILED: the peak grew by 5.0 MiB, more than 1MiB.\n")


def test_without_counters_the_gate_goes_by_the_traces():
    for name, kept in (("base", 8), ("new", 10)):
        writer = runs.start(name)
        writer.step(Step(0, "train", {"forward": None}))
        writer.trace(runs.trace(0, kept), 0)
        writer.close(End("finished", {}))
    assert main(["diff", "base", "new", "--fail-above", "2MiB"]) == 0
    assert main(["diff", "base", "new", "--fail-above", "1MiB"]) == 1


@pytest.mark.parametrize("bare", ["base", "new"])
def test_a_run_with_no_peak_is_compared_but_cannot_be_gated(bare, capsys):
    (other,) = {"base", "new"} - {bare}
    untraced(bare, None)
    runs.write(other)
    assert main(["diff", "base", "new", "--json"]) == 0
    changes = json.loads(capsys.readouterr().out)
    assert changes["peak_bytes"] == {bare: None, other: 15 * MIB} and changes["modules"] == []
    assert changes["notes"] == [f"The {bare} run has no trace, so there is no breakdown."]
    assert main(["diff", "base", "new", "--fail-above", "2%"]) == 2
    assert "needs a peak in both runs" in capsys.readouterr().err


def test_a_module_that_came_or_went_changes_by_all_its_bytes(capsys):
    runs.write("base", kept=(8,), name="old")
    runs.write("new", kept=(9,), name="fresh", notes=["Cut short."])
    main(["diff", "base", "new", "--json"])
    changes = json.loads(capsys.readouterr().out)
    assert {row["name"]: (row["base"], row["new"]) for row in changes["modules"]} == {
        "old": (3 * MIB, 0),
        "fresh": (0, 3 * MIB),
        "net.a": (11 * MIB, 12 * MIB),
        "(no module)": (MIB, MIB),
    }
    assert "New: Cut short." in changes["notes"]


def test_a_diff_gives_the_findings_that_only_the_new_run_has(capsys):
    def train(name, keep, **options):
        model = torch.nn.Linear(8, 1024)

        def step(model):
            keep((output := model(torch.ones(256, 8))).detach())
            return output.sum()

        loop(model, torch.optim.SGD(model.parameters()), step, 30, log_dir=name, **options)

    train("clean", len)
    train("leaks", (kept := []).append)
    kept.clear()

    def new_findings(*names):
        capsys.readouterr()
        main(["diff", *names, "--json"])
        return [
            (f["kind"], f["bytes"]) for f in json.loads(capsys.readouterr().out)["new_findings"]
        ]

    assert new_findings("clean", "leaks") == [("leak", 256 * 1024 * 4)]
    assert new_findings("leaks", "clean") == new_findings("leaks", "leaks") == []
    main(["diff", "clean", "leaks"])
    assert "Only in the new run: Leak: 1.0 MiB" in capsys.readouterr().out
    train("untraced", len, trace=[])
    main(["diff", "untraced", "leaks", "--json"])
    assert json.loads(capsys.readouterr().out)["new_findings"] is None
