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


@pytest.mark.parametrize("status", ["failed", "out_of_memory", "cut_off"])
def test_the_gate_fails_a_run_that_stopped_short(status):
    runs.write("base", kept=(20,))
    runs.write("new", end=End(status, {}, failure=Failure(1, "train", "forward", "Error")))
    assert main(["diff", "base", "new"]) == 0
    assert main(["diff", "base", "new", "--fail-above", "50%"]) == 1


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
