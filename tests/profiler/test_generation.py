"""Loops that call `generate`, to evaluate or to roll out."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn

from minitrain.profiler import MemProfiler
from minitrain.profiler.capture.tracing import tracer
from tests.helpers import MIB, kinds, report


class Generator(nn.Linear):
    @torch.no_grad()
    def generate(self, rows, tokens=2):
        for _ in range(tokens):
            self(torch.ones(rows, 64))


class Adapter(nn.Module):
    """As PEFT's models do, it hands `generate` on to the one inside."""

    def __init__(self):
        super().__init__()
        self.base = Generator(64, 64)

    def forward(self, inputs):
        return self.base(inputs)

    def generate(self, *args):
        self.base.generate(*args)


def train(profiler, model):
    model.train()(torch.ones(4, 64)).sum().backward()
    profiler.step()


def test_an_adapters_generate_is_an_evaluation_with_a_forward():
    model = Adapter().eval()
    with MemProfiler(model) as profiler:
        for _ in range(3):
            model.generate(4096)
            profiler.step()
        for _ in range(8):
            train(profiler, model)
    result = report(profiler)
    assert [step["mode"] for step in result["steps"]] == ["test"] * 3 + ["train"] * 8
    assert (result["trace"]["mode"], result["trace"]["phase"]) == ("test", "forward")
    assert kinds(result) == []


def test_rollouts_are_not_traced_in_case_they_are_evaluations():
    model = Generator(64, 64)
    with MemProfiler(model) as profiler:
        for _ in range(6):
            model.eval().generate(4)
            train(profiler, model)
    assert [trace["step"] for trace in report(profiler)["traced"]] == [0, 2]


def test_after_a_rollout_that_was_too_long_a_trace_has_the_training(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_ALLOCATIONS", 100)
    model = Generator(64, 64)
    with MemProfiler(model) as profiler:
        for _ in range(4):
            model.eval().generate(1, tokens=200)
            train(profiler, model)
    result = report(profiler, step=2)
    assert result["trace"]["phase"] == "backward"
    assert any("traces start after it" in note for note in result["notes"])


@pytest.mark.parametrize("rolls_out", [True, False])
def test_running_out_in_a_rollout_is_a_failure_of_its_train_step(rolls_out):
    model = Generator(64, 64)
    with contextlib.suppress(torch.OutOfMemoryError), MemProfiler(model, limit="1GiB") as profiler:
        for _ in range(2):
            model.eval().generate(4, tokens=int(rolls_out))
            train(profiler, model)
        model.eval()(torch.ones(1, 64).expand(8 * MIB, 64))
    failure = report(profiler)["failure"]
    assert (failure["mode"], failure["step"]) == (("train", 2) if rolls_out else ("test", 0))


def test_one_long_evaluation_before_training_takes_nothing_from_later_traces(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_ALLOCATIONS", 100)
    model = Generator(64, 64)
    with MemProfiler(model) as profiler:
        model.eval().generate(1, tokens=200)
        for _ in range(4):
            torch.empty(MIB)
            train(profiler, model)
    result = report(profiler, step=2)
    assert result["trace"]["phase"] == "data"
    assert not any("start after it" in note for note in result["notes"])


def test_a_frozen_teacher_is_no_rollout():
    model = nn.ModuleDict({"teacher": nn.Linear(64, 64).eval(), "student": nn.Linear(64, 64)})
    with contextlib.suppress(torch.OutOfMemoryError), MemProfiler(model, limit="1GiB") as profiler:
        for _ in range(2):
            with torch.no_grad():
                model.teacher(torch.ones(64))
            train(profiler, model.student)
        model.eval().student(torch.ones(1, 64).expand(8 * MIB, 64))
    assert report(profiler)["failure"]["mode"] == "test"


def test_a_loop_that_trains_in_eval_mode_has_its_evaluation_traced():
    model = nn.Linear(64, 64).eval()
    with MemProfiler(model) as profiler:
        for step in range(6):
            with torch.set_grad_enabled(step != 1):
                output = model(torch.ones(64))
            if step != 1:
                output.sum().backward()
            profiler.step()
    assert "test" in [trace["mode"] for trace in report(profiler)["traced"]]


def test_a_part_that_runs_before_the_one_that_generates_is_in_forward():
    model = Adapter()
    model.vision = nn.Linear(8, 64)
    with MemProfiler(model) as profiler:
        for _ in range(2):
            model.base(model.vision(torch.ones(4, 8))).sum().backward()
            profiler.step()
    assert report(profiler)["steps"][1]["batch_shape"] == [4, 8]


def test_a_compiled_part_that_generates_is_freed_when_it_is_dropped():
    model = Adapter()
    model.base.compile(backend="eager")
    weight = weakref.ref(model.base.weight)
    with MemProfiler(model, trace=[]):
        del model.base
        gc.collect()
        assert weight() is None
