import random
import threading

import numpy
import pytest
import torch

from minitrain.profiler import MemProfiler
from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.meters import CudaMeter, _counters_from_stats, meter_for
from tests.helpers import MIB, report
from tests.isolation import isolated


@pytest.mark.usefixtures("device")  # which collects earlier tests' garbage
def test_counts_stay_exact_while_other_threads_allocate():
    meter, kept = meter_for(torch.device("cpu")), []

    def work():
        for number in range(3000):
            tensor = torch.empty(1 + number % 50, dtype=torch.uint8)
            if number % 100 == 0:
                kept.append(tensor)

    threads = [threading.Thread(target=work) for _ in range(3)]
    before = meter.read()
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        reading = meter.read()
        assert reading.live_bytes <= reading.peak_bytes <= before.live_bytes + 90 + 3 * 2 * 50
    after = meter.read()
    assert (after.live_bytes - before.live_bytes, after.blocks - before.blocks) == (90, 90)
    assert after.allocations - before.allocations == 9000


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("seed", range(10))
def test_parts_of_one_array_count_once_in_any_order(seed):
    meter, draw = meter_for(torch.device("cpu")), random.Random(seed)
    array = numpy.zeros(3000, numpy.uint8)
    wholes = [(0, 1000), (1000, 1800), (2000, 3000)]
    spans = [*wholes, (0, 10), (1000, 1800), (2990, 3000)]
    spans += [sorted(draw.sample(range(*whole), 2)) for whole in wholes for _ in range(3)]
    tensors = [torch.from_numpy(array[a:b]) for a, b in draw.sample(spans, len(spans))]
    before = meter.read()
    Census(meter, torch.nn.Module(), None).search(tensors)
    after = meter.read()
    assert (after.live_bytes - before.live_bytes, after.blocks - before.blocks) == (2800, 3)
    del tensors
    assert meter.read().live_bytes == before.live_bytes


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("seed", range(3))
def test_among_many_arrays_only_those_outside_tensors_add_bytes(seed):
    meter, draw = meter_for(torch.device("cpu")), random.Random(seed)
    census, kept = Census(meter, torch.nn.Module(), None), []
    for _ in range(2):  # the second round's tensors are newer than the first search
        wholes = [torch.zeros(100, dtype=torch.uint8) for _ in range(150)]
        arrays = [whole.numpy()[draw.randrange(1, 90) :][:10] for whole in wholes]
        arrays += [numpy.zeros(10, numpy.uint8) for _ in range(150)]
        kept.append([torch.from_numpy(array) for array in draw.sample(arrays, len(arrays))])
        before = meter.read()
        census.search(kept[-1])
        assert meter.read().live_bytes - before.live_bytes == 150 * 10


@pytest.mark.usefixtures("device")
def test_slices_stay_counted_after_their_whole_array_has_come_and_gone():
    meter, array = meter_for(torch.device("cpu")), numpy.zeros((10, 100), numpy.uint8)
    census, before = Census(meter, torch.nn.Module(), None), meter.read()
    rows = [torch.from_numpy(row) for row in array]
    census.search(rows)
    census.count(torch.from_numpy(array[3:]))
    census.search([torch.from_numpy(array)])
    assert meter.read().live_bytes - before.live_bytes == 1000


OFFLOAD = """
import torch
from minitrain.profiler import MemProfiler

model = torch.nn.Linear(512, 512, bias=False)
with MemProfiler(model, log_dir="run", trace=[1, 2]) as profiler:
    for size in (None, 0, 2**21):
        if size is not None:
            model.weight.untyped_storage().resize_(size)
        profiler.step()
"""


def test_a_weight_from_before_the_allocator_is_followed_as_its_storage_is_resized():
    assert "unknown size" not in isolated("-c", OFFLOAD).stderr
    assert [step["end_bytes"] for step in report("run")["steps"]] == [MIB, 0, 2 * MIB]
    assert report("run", step=2)["trace"]["peak_bytes"] == 2 * MIB


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("trace", [[], [1, 2]])
@pytest.mark.parametrize("mapped", [False, True])
def test_weights_count_once_after_they_move_to_shared_memory(mapped, trace):
    model = torch.nn.Linear(512, 512, bias=False)
    if mapped:
        model.weight.data = torch.from_numpy(numpy.ones((512, 512), numpy.float32))
    with MemProfiler(model, trace=trace) as profiler:
        for change in (None, model.share_memory, model.share_memory, model.half):
            if change is not None:
                change()
            profiler.step()
    first, *ends = [step["end_bytes"] for step in report(profiler)["steps"]]
    assert ends == [first, first, first - MIB // 2]
    if trace:
        assert report(profiler, step=2)["trace"]["categories"]["parameters"] == MIB


@pytest.mark.cuda
@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("compiler", [True, False])
def test_cuda_readings_equal_torchs_statistics(compiler, monkeypatch, tmp_path):
    if not compiler:
        for name, value in {"PATH": "", "CXX": "", "XDG_CACHE_HOME": str(tmp_path)}.items():
            monkeypatch.setenv(name, value)
    meter = CudaMeter(torch.device("cuda", 0))
    assert (meter._counters is _counters_from_stats) != compiler
    before = meter.read()
    kept = torch.empty(MIB, dtype=torch.uint8, device="cuda")
    torch.empty(1000, dtype=torch.uint8, device="cuda")
    reserved, looked = torch.cuda.max_memory_reserved(), meter.read(reset_peak=False)
    assert looked == meter.read() and looked.reserved_bytes == reserved
    assert looked.live_bytes == before.live_bytes + kept.nbytes == torch.cuda.memory_allocated()
    assert looked.peak_bytes == looked.live_bytes + 1024 == meter.live_bytes() + 1024
    assert (looked.blocks, looked.allocations) == (before.blocks + 1, before.allocations + 2)
    assert meter.read().peak_bytes == looked.live_bytes


FROZEN = """
import gc, torch
from tests.helpers import loop, mlp

data, model = torch.ones(2**20), mlp()
gc.freeze()
result = loop(model, torch.optim.SGD(model.parameters()), lambda m: m(torch.ones(64)).sum(), 1)
print(result["peak_bytes"] > data.nbytes, any("gc.freeze" in note for note in result["notes"]))
"""


def test_tensors_that_a_freeze_hides_get_a_note():
    assert isolated("-c", FROZEN).stdout == "False True\n"
