import time

import torch

from minitrain.profiler.capture.clock import now_ns


def test_stamps_around_a_pause_enclose_the_op_that_torch_times_in_it():
    with torch.autograd.profiler.profile() as profile:
        before = now_ns()
        time.sleep(0.002)
        torch.empty(1)
        time.sleep(0.002)
        after = now_ns()
    (event,) = (e for e in profile.kineto_results.events() if e.name() == "aten::empty")
    assert before < event.start_ns() < after
