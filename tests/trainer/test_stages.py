"""One trainer through several calls, and one process through several trainers."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from minitrain.engine import Engine
from minitrain.profiler import MemProfiler
from minitrain.profiler.run.records import gc_paused
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import BaseHook, CheckpointHook, MemTraceHook, TensorBoardHook
from tests.helpers import MIB, kinds, mlp, nbytes, report, same_weights


def engine_of(model, **options):
    return Engine(model, torch.optim.SGD(model.parameters(), 0.1), nn.MSELoss(), **options)


def profiled(**options):
    return Trainer(engine_of(mlp()), [MemTraceHook(**options)], "run")


def batches(count, size=4):
    return [[torch.ones(size, 64)] * 2] * count


@pytest.mark.parametrize("with_trainer", [True, False])
@gc_paused()
def test_an_earlier_trials_recomputed_model_is_freed(with_trainer):
    weights = []
    for _ in range(3):
        engine = engine_of(mlp(), activation_checkpointing=["Linear"])
        weights.append(weakref.ref(engine.model[0].weight))
        if with_trainer:
            Trainer(engine).fit(batches(1))
        else:
            engine.step(batches(1)[0])
            del engine
        assert not any(weight() is not None for weight in weights[:-1])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))])
def test_a_copy_of_a_recomputed_model_trains_its_own_weights(clone):
    twin = copy.deepcopy(model := mlp())
    engine_of(twin).step(batches(1)[0])
    model = clone(engine_of(model, activation_checkpointing=["Linear"]).model)
    engine_of(model, activation_checkpointing=["Linear"]).step(batches(1)[0])
    same_weights(twin, model)


def test_an_engine_says_that_an_earlier_ones_checkpointing_stays(recwarn):
    model = mlp()
    for _ in range(2):
        engine_of(model, activation_checkpointing=["Linear"])
    assert not recwarn.list
    with pytest.warns(UserWarning, match="activation_checkpointing stays on Linear"):
        engine_of(model)


def test_gradients_from_between_two_fits_are_not_trained_on():
    trainer = Trainer(engine_of(model := mlp()))
    twin = Trainer(engine_of(copy.deepcopy(model)))
    for own in (trainer, twin):
        own.fit(batches(1))
    model(torch.ones(64)).sum().backward()
    for own in (trainer, twin):
        own.fit(batches(1))
    same_weights(twin.engine.model, model)


def test_hooks_that_are_first_given_after_a_resume_replace_the_steps_that_it_voided():
    def watchers():
        return [MemTraceHook(), TensorBoardHook()]

    first = Trainer(engine_of(mlp()), watchers(), "run")
    first.fit(batches(2), hooks=[CheckpointHook()])
    first.fit(batches(3))
    second = Trainer(engine_of(mlp()))
    second.fit(batches(2), resume="run")
    for _ in range(2):
        second.fit(batches(1), hooks=watchers())
    assert [step["step"] for step in report("run")["steps"]] == [0, 1, 2, 3]
    assert [e.step for e in EventAccumulator("run").Reload().Scalars("train/loss")] == [0, 1, 2, 3]


def test_a_failed_batch_is_let_go_and_the_report_remembers_it():
    trainer, batch = profiled(limit="1GiB"), torch.ones(64).expand(2**23, 64)
    with contextlib.suppress(torch.OutOfMemoryError):
        trainer.fit((own, own) for own in [batch])
    batch = weakref.ref(batch)
    gc.collect()
    assert batch() is None
    trainer.evaluate(batches(1))
    assert report("run")["notes"] == [
        "Memory ran out in forward of train step 0, and the program went on."
    ]


def test_an_evaluation_knows_the_state_of_an_optimizer_that_replaced_the_first():
    trainer = profiled()
    trainer.fit(batches(1))
    weights = [*trainer.engine.model.parameters()]
    trainer.engine.optimizer = torch.optim.SGD(weights, 0.1, momentum=0.9)
    trainer.fit(batches(1))
    trainer.evaluate(batches(2, size=1024))
    trace = report("run")["trace"]
    assert (trace["mode"], trace["categories"]["optimizer_state"]) == ("test", nbytes(weights))


class Keeps(BaseHook):
    def __init__(self, empties=False):
        self.seen, self.empties = [], empties

    def after_train_iter(self, trainer, output, label, loss):
        self.seen.append(torch.zeros(MIB // 4))

    def after_train(self, trainer):
        if self.empties:
            self.seen.clear()


def test_a_leak_stands_after_a_second_fit_that_is_too_short_to_show_it():
    trainer, hook = profiled(), Keeps()
    for steps in (20, 3):
        trainer.fit(batches(steps), hooks=[hook])
    (finding,) = report("run")["findings"]
    assert (finding["kind"], finding["bytes"]) == ("leak", MIB)
    assert "Keeps.seen" in finding["message"] and "paused at step 20" in finding["message"]


def test_what_the_first_fit_gave_back_is_no_leak_though_the_second_takes_as_much():
    model = nn.Sequential(nn.Linear(64, 2**15), nn.Linear(2**15, 64))
    trainer = Trainer(engine_of(model), [MemTraceHook()], "run")
    trainer.fit(batches(20), hooks=[Keeps(empties=True)])
    trainer.engine.optimizer = torch.optim.Adam(model.parameters())
    trainer.fit(batches(3))
    assert "leak" not in kinds(report("run"))


@pytest.mark.parametrize("always_on", [False, True])
def test_what_a_loop_around_fit_keeps_is_a_leak(always_on):
    trainer, results = profiled(), []
    with MemProfiler(trainer.engine, log_dir="run", enabled=always_on):
        for _ in range(8):
            trainer.fit(batches(5))
            results.append(torch.zeros(5 * MIB // 4))
    (finding,) = report("run")["findings"]
    assert (finding["kind"], finding["bytes"]) == ("leak", MIB)
    expected = "held by the list results" if always_on else "5.0 MiB more was retained each time"
    assert expected in finding["message"]


@pytest.mark.parametrize("in_a_list", [False, True])
def test_stages_with_more_data_and_more_state_are_no_leak(in_a_list):
    model = mlp(256, layers=6).requires_grad_(False)
    engine = Engine(model, torch.optim.Adam(model.parameters(), fused=True), nn.MSELoss())
    trainer = Trainer(engine, [MemTraceHook()], "run")
    for stage in range(1, 7):
        model[-2 * stage :].requires_grad_(True)
        data = torch.ones(8 * stage, 128, 256)
        data = [batch.clone() for batch in data] if in_a_list else data
        trainer.fit([(batch, batch) for batch in data], max_steps=4)
    assert kinds(report("run")) == []
