import gzip
import json
import os
import random
import socket
import time
from pathlib import Path

import psutil
import pytest
import torch

from minitrain.cli import main
from minitrain.profiler import MemProfiler
from minitrain.profiler.run.folder import RunFolder, claim
from minitrain.profiler.run.records import End, Heartbeat, Start, Step
from minitrain.profiler.run.writer import RunWriter
from tests.helpers import MIB, loop, mlp, report
from tests.profiler.views.dashboard import runs


@pytest.fixture
def log():
    model = mlp()
    loop(
        model,
        torch.optim.SGD(model.parameters()),
        lambda m: m(torch.ones(64)).sum(),
        6,
        log_dir="run",
    )
    return Path("run/rank-0/steps.jsonl")


def test_a_run_cut_anywhere_opens_up_to_the_cut(log):
    whole, steps, rng = log.read_bytes(), report("run")["steps"], random.Random(0)
    for _ in range(30):
        kept = whole[: rng.randrange(whole.index(b"\n") + 1, len(whole))]
        log.write_bytes(kept)
        finished = sum(line.startswith(b'{"step"') for line in kept.split(b"\n")[:-1])
        assert report("run")["steps"] == steps[:finished]
        assert main(["show", "run"]) == 0


def test_damage_is_skipped_and_named(log):
    lines = log.read_bytes().split(b"\n")
    lines[3] = b"\xff\x00 noise"
    log.write_bytes(b"\r\n".join(lines))
    log.with_name("trace-train-2.json.gz").write_bytes(b"noise")
    result = report("run")
    assert [step["step"] for step in result["steps"]] == [0, 2, 3, 4, 5]
    assert result["incomplete"] and result["trace"]["step"] == 0 and len(result["notes"]) == 2


@pytest.mark.parametrize("name", ["run/run.json", "run/rank-0/steps.jsonl"])
def test_a_newer_format_is_refused(log, name, capsys):
    text = Path(name).read_text().replace('"format": 1', '"format":1')
    Path(name).write_text(text.replace('"format":1', '"format":2'))
    assert main(["show", "run"]) == 2
    assert "format 2" in capsys.readouterr().err


def test_records_that_make_no_sense_get_a_sentence(log, capsys):
    trace = log.with_name("trace-train-2.json.gz")
    content = json.loads(gzip.decompress(trace.read_bytes())) | {"blocks": [[9, 1, 8, "inputs"]]}
    trace.write_bytes(gzip.compress(json.dumps(content).encode()))
    assert main(["show", "run"]) == 2
    assert "damaged" in capsys.readouterr().err


def test_a_limit_that_changed_on_resuming_is_noted(log):
    def resume(step, limit):
        start = json.loads(log.read_text().partition("\n")[0])
        start["start"] |= {"resumed_at": step, "limit_bytes": limit}
        log.write_text(f"{log.read_text()}{json.dumps(start)}\n")
        return report("run")["notes"]

    assert resume(5, None) == []
    assert resume(4, 2**20) == ["The memory limit changed from none to 1.0 MiB at step 4."]
    assert resume(2, None) == []  # the steps under that limit are void


def test_resuming_voids_the_notes_on_later_steps():
    folder = claim("run")
    writer = RunWriter(folder, Start("cpu", 1, "another host", 0, 0.0))
    for step in range(4):
        writer.note(f"in step {step}")
        writer.step(Step(step, "train", {}))
    RunWriter(folder, Start("cpu", 1, "another host", 0, 0.0, resumed_at=2))
    # The third could as well be about the end of step 1.
    assert report("run")["notes"] == ["in step 0", "in step 1", "in step 2"]


def test_the_ranks_of_a_job_meet_in_one_new_folder():
    claim("run")
    jobs = [{claim("run", rank, 3).path.name for rank in (2, 0, 1)} for _ in range(2)]
    assert jobs == [{"run-2"}, {"run-3"}]


def test_a_step_with_a_figure_of_the_wrong_type_is_skipped(log):
    log.write_text(log.read_text().replace('"peak_bytes":', '"peak_bytes":"much","was":', 1))
    result = report("run")
    assert [step["step"] for step in result["steps"]] == [1, 2, 3, 4, 5] and result["incomplete"]


def test_names_that_are_not_unicode_are_written_and_read(log):
    log.write_text(log.read_text().replace('"forward"', '"caf\\udce9"'))  # as first released
    assert all("caf\udce9" in step["phases"] for step in report("run")["steps"])
    model, scope = mlp().eval(), {}
    exec(compile("def call(model, x): return model(x)", "caf\udce9.py", "exec"), scope)
    with MemProfiler(model) as profiler:
        with profiler.region("caf\udce9"):
            scope["call"](model, torch.ones(64))
        profiler.step()
    result = report(profiler)
    assert "caf\\udce9" in result["steps"][0]["phases"]
    assert result["findings"][0]["source"] == "caf\\udce9.py:1"


def test_the_end_has_only_the_keys_that_a_released_reader_takes(log):
    end = json.loads(log.read_text().splitlines()[-1])["end"]
    assert set(end) == {"status", "phases", "end_bytes", "failure", "time"}


@pytest.mark.parametrize(("silence", "status"), [(0, "running"), (90, "cut_off")])
def test_a_run_on_another_host_is_running_while_its_heartbeat_is_fresh(silence, status):
    writer = RunWriter(claim("run"), Start("cpu", 1, "another host", 0, 0.0))
    writer.heartbeat(Heartbeat(0, "train", "forward", MIB))
    os.utime("run/rank-0/heartbeat.json", (time.time() - silence,) * 2)
    assert report("run")["status"] == status


@pytest.mark.parametrize(("earlier", "status"), [(0, "running"), (60, "cut_off"), (-60, "cut_off")])
def test_another_process_with_a_runs_pid_does_not_keep_it_running(earlier, status):
    began = psutil.Process().create_time() - earlier
    RunWriter(claim("run"), Start("cpu", 1, socket.gethostname(), os.getpid(), began))
    assert report("run")["status"] == status


def test_resuming_voids_the_end_and_the_traces_from_that_step_on():
    runs.write("run", (8, 10, 20), end=End("finished", {"other": (50 * MIB, 0)}))
    RunWriter(RunFolder(Path("run"), 0), Start("cpu", 1, "another host", 0, 0.0, resumed_at=2))
    result = report("run")
    assert result["status"] == "cut_off" and [own["step"] for own in result["traced"]] == [0, 1]
    assert result["peak_bytes"] == result["trace"]["peak_bytes"] == 17 * MIB


@pytest.mark.parametrize("sign", ["file", "end"])
def test_either_sign_of_a_failed_write_makes_a_run_incomplete(log, sign):
    assert not report("run")["incomplete"]
    if sign == "file":
        log.with_name("incomplete").touch()
    else:
        log.write_text(log.read_text().replace('"incomplete":false', '"incomplete":true'))
    assert report("run")["incomplete"]


def test_the_json_has_each_figure_as_it_was_recorded():
    writer = runs.start("run")
    writer.step(Step(0, "train", {"forward": (1, 2)}, 3, 4, 5, blocks=6, reserved_bytes=7))
    writer.trace(runs.trace(0, 8, name=""), 0)
    writer.close(End("finished", {}))
    result = report("run")
    (step,), trace = result["steps"], result["trace"]
    keys = ("peak_bytes", "end_bytes", "process_bytes", "blocks", "reserved_bytes")
    assert [step[key] for key in keys] == [3, 4, 5, 6, 7]
    assert step["phases"] == {"forward": {"peak_bytes": 1, "end_bytes": 2}}
    assert (trace["mode"], trace["recomputed_bytes"]) == ("train", 2 * MIB)
    assert trace["modules"] == [
        {"name": "net.a", "bytes": 11 * MIB},
        {"name": "(model)", "bytes": 3 * MIB},
        {"name": "(no module)", "bytes": MIB},
    ]
    assert [own["recomputed"] for own in trace["tensors"]] == [False, False, True, False, False]


def test_another_ranks_lost_records_are_named():
    runs.write(Path("run"), (8,), 0, 2)
    runs.write(Path("run"), (9,), 1, 2)
    assert report("run")["notes"] == []
    Path("run/rank-0/incomplete").touch()
    result = report("run")
    (note,) = result["notes"]
    assert result["rank"] == 1 and "records of rank 0 were lost" in note
    (note,) = report("run", rank=0)["notes"]
    assert "its disk failed" in note
