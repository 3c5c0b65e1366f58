import random
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from tensorboard.plugins.base_plugin import TBContext
from werkzeug.test import Client

from minitrain.profiler.run.records import Block, End, Failure, Step, Trace
from minitrain.profiler.views.dashboard import data, logdir
from minitrain.profiler.views.dashboard.plugin import MemoryPlugin
from tests.profiler.views.dashboard import runs
from tests.profiler.views.dashboard.runs import MIB


def plugin(root="", spec=""):
    return MemoryPlugin(TBContext(logdir=str(root), flags=SimpleNamespace(logdir_spec=spec)))


def serve(root="", spec=""):
    apps = plugin(root, spec).get_plugin_apps()
    return lambda route, **query: Client(apps[f"/{route}"]).get(query_string=query).json


def test_tab_is_active_unless_the_logdir_has_only_other_logs(tmp_path):
    memory = plugin(tmp_path)
    assert memory.is_active() and plugin(tmp_path / "not yet").is_active()
    (tmp_path / "events.out.tfevents.1").touch()
    assert not memory.is_active() and not plugin("gs://bucket/logs").is_active()
    runs.write(tmp_path / "deep" / "run")
    assert memory.is_active()


def test_runs_are_named_as_the_logdir_names_them(tmp_path):
    first, second = runs.write(tmp_path / "a" / "run"), runs.write(tmp_path / "b" / "run")
    assert serve(first)("runs")["data"] == ["run"]
    assert sorted(serve(tmp_path)("runs")["data"]) == ["a/run", "b/run"]
    assert sorted(serve(spec=f"x:{first},{second.parent}")("runs")["data"]) == [str(second), "x"]
    assert len(serve(spec=f"x:{first},x:{second}")("runs")["data"]) == 2


def test_request_cannot_read_outside_the_logdir(tmp_path):
    outside, root = runs.write(tmp_path / "outside", kept=(50,)), tmp_path / "logs"
    for name in ("inside", "swapped", "linked-rank"):
        runs.write(root / name)
    (root / "link").symlink_to(outside)
    shutil.rmtree(root / "linked-rank/rank-0")
    (root / "linked-rank/rank-0").symlink_to(outside / "rank-0")
    get = serve(root)
    assert sorted(get("runs")["data"]) == ["inside", "linked-rank", "swapped"]
    shutil.rmtree(root / "swapped")
    (root / "swapped").symlink_to(outside)
    names = ("swapped", "../outside", str(outside), "inside/../../outside", "link", "linked-rank")
    for name in (*names, "", "\0"):
        assert "data" not in get("overview", run=name)
        assert "data" not in get("trace", run=name, trace="train-0")
        assert "data" not in get("compare", base_run="inside", new_run=name)
    assert "data" not in get("trace", run="inside", trace="../../outside/rank-0/trace-train-0")
    assert "data" not in get("overview", run="inside", rank="0/../../outside/rank-0")
    assert get("overview", run="inside")["data"]["peak_bytes"] == 15 * MIB


def test_run_is_read_again_only_when_it_changes(tmp_path, monkeypatch):
    reads, read_run = [], data.read_run
    monkeypatch.setattr(data, "read_run", lambda path: reads.append(path) or read_run(path))
    writer, get = runs.start(tmp_path / "run"), serve(tmp_path)
    writer.step(runs.step(0, 10 * MIB))
    version = get("version", run="run")
    assert get("overview", run="run")["data"]["peak_bytes"] == 10 * MIB
    assert (get("version", run="run"), len(reads)) == (version, 1)
    writer.step(runs.step(1, 12 * MIB))
    assert get("version", run="run") != version
    assert (get("overview", run="run")["data"]["peak_bytes"], len(reads)) == (12 * MIB, 2)


def test_killed_run_is_noticed_though_no_file_changes(tmp_path, monkeypatch):
    get = serve(tmp_path)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as trainer:
        runs.start(tmp_path / "run", pid=trainer.pid).step(runs.step(0, 10 * MIB))
        version = get("version", run="run")
        trainer.kill()
    monkeypatch.setattr(logdir, "_SILENCE_SECONDS", 0)
    assert get("version", run="run") != version
    assert "cut off" in get("overview", run="run")["data"]["cut_off"]


def test_a_trace_that_is_copied_after_its_steps_is_noticed(tmp_path, monkeypatch):
    get, trace = serve(tmp_path), runs.write(tmp_path / "run") / "rank-0/trace-train-0.json.gz"
    aside = trace.rename(tmp_path / "aside")
    version = get("version", run="run")
    aside.rename(trace)
    monkeypatch.setattr(logdir, "_SILENCE_SECONDS", 0)
    assert get("version", run="run") != version
    assert len(get("overview", run="run")["data"]["traces"]) == 1


def test_a_thinned_run_has_the_same_steps_in_every_line(tmp_path):
    writer, draw = runs.start(tmp_path / "run"), random.Random(0).randrange
    sizes = [(MIB + draw(MIB), draw(MIB), draw(MIB)) for _ in range(9000)]
    for number, own in enumerate(sizes):
        writer.step(Step(number, "train", {"forward": own[:2]}, *own))
    for number in (3004, 3005, 3006):
        writer.trace(runs.trace(number, 1), number)
    writer.close(End("finished", {}))
    lines = serve(tmp_path)("overview", run="run")["data"]["steps"]["train"]["lines"]
    steps = lines["peak_bytes"]["steps"]
    for index, field in enumerate(("peak_bytes", "end_bytes", "process_bytes")):
        assert lines[field] == {"steps": steps, "bytes": [sizes[step][index] for step in steps]}
        assert max(lines[field]["bytes"]) == max(own[index] for own in sizes)
    assert len(steps) <= 3 * 1000 + 2 and {3004, 3005, 3006} <= set(steps)


def test_two_steps_of_one_launch_have_no_moved_lines(tmp_path):
    writer = runs.start(tmp_path / "run")
    for number, line in enumerate(("gan.py:8", "gan.py:12")):  # two branches of an `if`
        writer.step(runs.step(number, MIB))
        blocks = [Block(1, 2, MIB // 2, "activations", "net", op, line) for op in ("mm", "add")]
        writer.trace(Trace(number, "train", blocks, [(0, "forward")], []), number)
    writer.close(End("finished", {}))
    sides = [("run", None, f"train-{number}") for number in (0, 1)]
    changes = logdir.Logdir({tmp_path: ""}).compare(*sides)
    assert {row["name"]: row["change"] for row in changes["sources"]} == {
        "gan.py:8": -MIB,
        "gan.py:12": MIB,
    }


def test_lost_records_cast_no_doubt_on_a_step_that_was_traced(tmp_path):
    writer = runs.start(tmp_path / "run")
    writer.step(runs.step(0, 8 * MIB))
    writer.trace(runs.trace(0, 8), 0)
    writer.close(End("finished", {}))
    (tmp_path / "run/rank-0/incomplete").touch()
    changes = logdir.Logdir({tmp_path: ""}).compare(("run", None, "train-0"), ("run", None, None))
    (note,) = (text for text in changes["notes"] if "were lost" in text)
    assert note.startswith("In the new run")


def test_a_rank_that_is_on_show_tells_of_anothers_leak(tmp_path):
    for rank in (0, 1):
        writer = runs.start(tmp_path / "run", rank, 2)
        for n in range(20):
            end = MIB + rank * n * 2**10
            writer.step(Step(n, "train", {"forward": [end + MIB, end]}, end + MIB, end, blocks=2))
        writer.close(End("finished", {}))
    notes = [serve(tmp_path)("overview", run="run", rank=n)["data"]["notes"] for n in (0, 1)]
    assert notes == [["Choose rank 1 for more findings: leak."], []]


def test_failure_of_one_rank_shows_on_the_others(tmp_path):
    failure = Failure(1, "train", "forward", "no room", out_of_memory=True)
    runs.write(tmp_path / "run", (8,), 0, 2, end=End("out_of_memory", {}, failure=failure))
    runs.write(tmp_path / "run", (9,), 1, 2)
    overview = serve(tmp_path)("overview", run="run", rank=1)["data"]
    assert overview["status"] == "out_of_memory"
    assert overview["failure"]["sentence"].startswith("Out of memory on rank 0")


@pytest.mark.parametrize("block", [Block(9, 1, 8, "inputs"), Block(0, None, "8", "inputs")])
def test_records_that_make_no_sense_get_a_sentence(tmp_path, block):
    writer = runs.start(tmp_path / "run")
    writer.trace(Trace(0, "train", [block], [(0, "data")], []), 0)
    assert "damaged" in str(serve(tmp_path)("overview", run="run"))


def test_plugin_starts_light_and_never_imports_torch(tmp_path):
    runs.write(tmp_path / "run")
    script = """
import importlib.metadata, sys, types
(entry,) = importlib.metadata.entry_points(group="tensorboard_plugins", name="minitrain_memory")
apps = entry.load()(types.SimpleNamespace(logdir=".", flags=None)).get_plugin_apps()
assert not {"plotly", "psutil", "minitrain.profiler.analysis"} & set(sys.modules)
from werkzeug.test import Client
query = "run=run&trace=train-0&base_run=run&new_run=run"
for route in ("/overview", "/trace", "/compare"):
    assert Client(apps[route]).get(query_string=query).json["data"]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
