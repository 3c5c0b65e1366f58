"""In a program with other threads, whose streams may not work."""

import contextlib
import gc
import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from minitrain.profiler import MemProfiler
from tests.helpers import MIB, mlp, report


def train(profiler, model, steps=4):
    for _ in range(steps):
        model(torch.ones(256, 64)).sum().backward()
        profiler.step()


def is_traced():
    return torch.autograd._profiler_enabled() or "LineLog" in repr(sys.gettrace())


def test_a_loop_that_is_handed_to_a_thread_is_traced_there_and_leaves_nothing_on():
    model = mlp()
    with MemProfiler(model) as profiler, ThreadPoolExecutor(1) as pool:
        pool.submit(train, profiler, model).result()
        assert not pool.submit(is_traced).result()
    result = report(profiler)
    assert not is_traced()
    if torch.__version__ >= "2.13":  # an older one refuses to take its profiler from a thread
        assert [trace["step"] for trace in result["traced"]] == [1, 2]
        assert result["trace"]["categories"]["activations"] > 0 and not result["trace"]["notes"]
    with MemProfiler(model) as profiler:
        train(profiler, model)
    assert len(report(profiler)["traced"]) == 2


def test_a_trace_says_that_the_model_ran_on_another_thread():
    model = mlp()
    with MemProfiler(model) as profiler, ThreadPoolExecutor(1) as pool:
        pool.submit(model, torch.ones(64)).result()
        profiler.step()
    assert "another thread" in report(profiler)["trace"]["notes"][0]


def test_disable_from_another_thread_ends_the_trace():
    model = mlp()
    profiler = MemProfiler(model)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(profiler.enable).result()
        assert pool.submit(is_traced).result()
        profiler.disable()
        assert not pool.submit(is_traced).result()


def test_of_two_threads_profilers_one_records_and_the_other_says_so():
    together, backward = threading.Barrier(2), torch.autograd.backward

    def trial(_):
        model = mlp()
        together.wait()
        with MemProfiler(model) as profiler:
            together.wait()
            train(profiler, model)
        return report(profiler)

    with pytest.warns(UserWarning, match="another thread's"), ThreadPoolExecutor(2) as pool:
        idle, recorded = sorted(pool.map(trial, range(2)), key=lambda own: len(own["steps"]))
    assert idle["peak_bytes"] is None and "Steps went unrecorded" in idle["notes"][0]
    assert "whose tensors count in this one" in recorded["notes"][0]
    assert len(recorded["steps"]) == 4 and torch.autograd.backward is backward


def test_a_scope_may_outlast_one_trace_and_end_in_the_next():
    """Under valgrind, this shows whether it writes into the first one's events."""
    model = mlp()
    with MemProfiler(model, trace=[0, 1]) as profiler:
        with torch.profiler.record_function("epoch"):
            train(profiler, model, 1)
        train(profiler, model, 1)
    result = report(profiler)
    assert result["trace"]["peak_bytes"] == result["peak_bytes"] and result["notes"] == []


class Tee:
    text = ""

    def write(self, text):
        self.text += text

    def flush(self):
        pass


@pytest.mark.parametrize("closed", [False, True])
def test_running_out_of_memory_is_raised_whatever_stderr_is(closed):
    stream = io.StringIO() if closed else Tee()
    if closed:
        stream.close()
    profiler = MemProfiler(mlp(), limit="1GiB")
    with pytest.raises(torch.OutOfMemoryError), contextlib.redirect_stderr(stream), profiler:
        torch.empty(2**30)
    assert closed or "parameters" in stream.text


def test_what_another_thread_frees_during_a_collection_was_in_no_cycle():
    model, held = mlp(), []
    with MemProfiler(model, trace=[]) as profiler, ThreadPoolExecutor(1) as pool:

        def meanwhile(event, _):
            pool.submit(held.clear).result()

        for _ in range(8):
            cycle = pool.submit(list).result()
            cycle.append(cycle)  # with no tensor in it
            del cycle
            gc.collect()  # so that the next one finds nothing
            held.append(torch.ones(MIB))
            gc.callbacks.append(meanwhile)
            gc.collect()
            gc.callbacks.remove(meanwhile)
            train(profiler, model, 1)
    assert report(profiler)["findings"] == []
