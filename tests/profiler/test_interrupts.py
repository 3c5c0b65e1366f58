import _thread
import faulthandler
import gc
import random
import signal
import sys
from pathlib import Path

import pytest
import torch

from minitrain.profiler import MemProfiler
from minitrain.profiler.capture.interrupts import uninterrupted
from tests.helpers import MIB, ROOT, mlp


@pytest.fixture(autouse=True)
def _interrupts_raise():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    yield
    signal.signal(signal.SIGINT, before)


def state(model):
    return (
        *(torch.autograd._profiler_enabled(), sys.gettrace(), gc.isenabled(), len(gc.callbacks)),
        *(torch.autograd.backward, torch.autograd._engine_run_backward),
        *(signal.getsignal(signal.SIGINT), [sorted(vars(module)) for module in model.modules()]),
        torch.empty(2**30, dtype=torch.uint8).nbytes,
    )


def run_until(model, chosen):
    """Interrupts at the `chosen` function of the profiler's. Returns all that were called."""
    called = {}

    def on_call(frame, event, _):
        code = frame.f_code
        own = code.co_filename.startswith(str(ROOT / "minitrain")) and "<" not in code.co_name
        if event == "call" and own and code not in called:
            called[code] = None
            if code is chosen:
                signal.raise_signal(signal.SIGINT)

    profiler = MemProfiler(model, trace=[0, 1], limit=2**30)
    sys.setprofile(on_call)
    try:
        with profiler:
            for _ in range(3):
                model(torch.ones(MIB // 256, 64)).sum().backward()
                profiler.step()
            sys.setprofile(None)
    finally:
        sys.setprofile(None)
    return list(called)


@pytest.mark.filterwarnings("error:The profiler hit")
def test_an_interrupt_anywhere_leaves_nothing_on():
    model = mlp()
    before = state(model)
    run_until(model, None)  # some functions run only once in a process
    # Python drops what a collector's or a weak reference's callback raises.
    callbacks = ("_on_gc", "_live", "_drop", "_remove_scratch")
    places = [code for code in run_until(model, None) if code.co_name not in callbacks]
    random.Random(0).shuffle(places)
    interrupts = 0
    while interrupts < 40:
        code = places.pop()
        try:  # a few run only if the collector has, or if there is garbage
            assert code not in run_until(model, code), code
        except KeyboardInterrupt:
            interrupts += 1
        assert state(model) == before, code


def test_a_second_interrupt_does_not_wait():
    reached = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        for count in (1, 2):
            signal.raise_signal(signal.SIGINT)
            reached.append(count)
    assert reached == [1] and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_that_was_set_from_c_stays():
    with open("stack.txt", "w") as file:
        faulthandler.register(signal.SIGINT, file, chain=True)
        try:
            with pytest.raises(KeyboardInterrupt), uninterrupted():
                signal.raise_signal(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert Path("stack.txt").read_text().count("in test_a_handler_that_was_set_from_c_stays") == 2


def test_a_signal_that_comes_during_a_collection_is_not_lost(device):
    class Garbage:
        __del__ = _thread.interrupt_main  # as a signal does, it only marks the handler as due

    garbage = Garbage()
    garbage.itself = garbage
    profiler = MemProfiler(torch.nn.Linear(2, 2).to(device), trace=[])
    with pytest.raises(KeyboardInterrupt), profiler:
        del garbage
        gc.collect()
        profiler.step()
