"""Growth of the process, apart from its tensors."""

import json

import pytest
import torch

from minitrain.profiler import MemProfiler
from minitrain.profiler.analysis.summary import summarize
from minitrain.profiler.run.reader import read_run
from minitrain.profiler.run.records import End, Failure, Heartbeat, Kept, Rank, Start, Step, Trace
from minitrain.profiler.views.text import cut_off, process_peaks
from tests.helpers import MIB
from tests.isolation import isolated

MAPS = """
import json, numpy, torch
from tests.helpers import loop, mlp

numpy.ones((100, 2**18), "float32").tofile("rows")
model, rows = mlp(), iter(numpy.memmap("rows", "float32", "r").reshape(100, -1))
loss_of = lambda model: model(torch.full([64], next(rows).sum())).sum()
result = loop(model, torch.optim.SGD(model.parameters(), 0), loss_of, 100, trace=[])
sizes = [step["process_bytes"] for step in result["steps"]]
print(json.dumps([sizes[-1] - sizes[0], result["findings"]]))
"""


@pytest.mark.usefixtures("on_a_disk")
def test_reading_through_a_mapped_file_is_no_growth():
    paged, findings = json.loads(isolated("-c", MAPS).stdout)
    assert paged > 90 * MIB and findings == []


def run(steps, status="cut_off", **more):
    return summarize([Rank(0, Start("cpu", 1, "", 0, 0), status, steps, **more)])


def step(number, mib, mode="train", **more):
    return Step(number, mode, {}, MIB, MIB, mib * MIB, 1, **more)


@pytest.mark.parametrize(("status", "rates"), [("cut_off", [2 * MIB]), ("finished", [])])
def test_growth_that_began_late_is_found_if_the_run_died(status, rates):
    steps = [step(n, 400 + 2 * max(0, n - 3000)) for n in range(3500)]
    assert [finding.bytes for finding in run(steps, status).findings] == rates


def test_a_run_that_is_killed_in_an_evaluation_is_judged_by_that():
    steps = [step(n, 400) for n in range(50)]
    steps += [step(n, 400 + n, "test", after_steps=50) for n in range(600)]
    summary = run(steps, last_seen=Heartbeat(500, "test", "forward", 900 * MIB))
    (finding,) = summary.findings
    assert finding.bytes == MIB and "since test step" in finding.message
    assert "with the process at 999.0 MiB" in cut_off(summary)
    assert "100 test steps" in cut_off(summary) and "900.0 MiB to 999.0 MiB" in cut_off(summary)


@pytest.mark.parametrize(("cycle", "more"), [(MIB // 8, ["process_growth"]), (MIB, [])])
def test_a_cycle_explains_only_growth_of_its_own_size(cycle, more):
    traces = [Trace(2, "train", [], [(0, "data")], [], [Kept(None, cycle, 1, how="cycle")])]
    findings = run([step(n, 400 + n) for n in range(100)], "finished", traces=traces).findings
    assert [finding.kind for finding in findings] == ["reference_cycle", *more]


@pytest.mark.parametrize("share", [0, 1])
def test_growth_in_workers_is_placed_there(share):
    steps = [step(n, 400 + n, worker_bytes=(50 + share * n) * MIB) for n in range(100)]
    (finding,) = run(steps, "finished").findings
    assert finding.bytes == MIB and ("the loader's workers" in finding.message) == share


def test_mapped_weights_that_are_written_to_are_no_growth():
    steps = [step(n, 400, mapped_bytes=(200 - n) * MIB) for n in range(100)]
    assert run(steps, "finished").findings == []


@pytest.mark.parametrize(("device", "words"), [("cpu", "not tensors"), ("cuda:0", ".cpu() copies")])
def test_beside_a_gpu_the_hosts_growth_may_well_be_tensors(device, words):
    steps = [step(number, 500 + 2 * number) for number in range(100)]
    (finding,) = summarize([Rank(0, Start(device, 1, "", 0, 0), "finished", steps)]).findings
    assert finding.bytes == 2 * MIB and words in finding.message
    assert ("not tensors" in finding.message) == (device == "cpu")


def ranks(*ends):
    """Rank 0 has the higher peak, and rank 1 the larger process."""
    beats = Heartbeat(1, "train", "data", 300 * MIB), Heartbeat(1, "train", "data", 600 * MIB)
    steps = [Step(0, "train", {}, 2 * MIB, MIB, 300 * MIB)], [step(0, 300)]
    start = Start("cpu", 2, "", 0, 0)
    return summarize(
        [
            Rank(n, start, end.status if end else "cut_off", steps[n], [], end, beats[n])
            for n, end in enumerate(ends)
        ]
    )


def test_of_ranks_that_were_all_cut_off_the_swollen_one_is_named():
    assert "Rank 1 was cut off with its process at 600.0 MiB" in cut_off(ranks(None, None))


@pytest.mark.parametrize(("error", "killed"), [("ValueError", False), ("SystemExit: 143", True)])
def test_a_rank_that_torchrun_ended_after_anothers_error_was_not_killed(error, killed):
    failed = End("failed", {}, failure=Failure(1, "train", "data", error))
    assert bool(cut_off(ranks(None, failed))) == killed


def test_a_run_that_only_evaluates_has_process_growth_too():
    steps = [step(n, 400 + 2 * n, "test", after_steps=0) for n in range(100)]
    assert [finding.bytes for finding in run(steps, "finished").findings] == [2 * MIB]


@pytest.mark.parametrize(("last", "now"), [("train", "test"), ("test", "train")])
def test_a_kill_in_the_first_step_of_another_mode_names_that_step(last, now):
    summary = run([step(0, 400, last)], last_seen=Heartbeat(0, now, "forward", 900 * MIB))
    assert f"in forward of {'test ' * (now == 'test')}step 0, with" in cut_off(summary)


def test_what_the_process_took_after_the_last_step_is_in_its_peak():
    with MemProfiler(torch.nn.Linear(1, 1), trace=[]) as profiler:
        profiler.step()
        filled = torch.ones(256 * MIB, dtype=torch.uint8)
    (rank,) = read_run(profiler.log_dir)
    grown = process_peaks(rank)[0] - rank.steps[0].process_bytes
    assert grown > filled.nbytes / 4  # some of it may be pages that the heap had


@pytest.mark.parametrize(("rate", "workers", "found"), [(8, 0, True), (1, 0, False), (8, 8, False)])
def test_an_evaluation_amid_training_that_grows_notably_is_a_buildup(rate, workers, found):
    steps = [step(n, 800) for n in range(40)]
    steps[20:20] = (
        step(n, 800 + rate * n, "test", after_steps=20, worker_bytes=workers * n * MIB)
        for n in range(60)
    )
    findings = [(own.kind, own.bytes) for own in run(steps, "finished").findings]
    assert findings == [("buildup", (59 - 15) * 8 * MIB)] * found  # over its last three quarters
