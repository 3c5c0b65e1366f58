"""Growth beside other memory that comes and goes, in real runs of several epochs."""

import contextlib
import copy
import gc
import random
from collections import deque

import pytest
import torch
from torch import nn

from minitrain.engine import Engine
from minitrain.profiler import MemProfiler
from minitrain.profiler.analysis.growth import tensor_growths
from minitrain.profiler.run.records import Step
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import BaseHook, CheckpointHook, MemTraceHook
from tests.helpers import MIB, kinds, line_of, loop, mlp, nbytes, report

STEPS = 20  # an epoch
KIB = 256  # floats
MODEL = nbytes(mlp(256).parameters())


class Habits(BaseHook):
    """Each method is one thing that programs do, and `when` says at which event."""

    def __init__(self, **when):
        super().__init__()
        self.when = {
            event: [*map(self.__getattribute__, own.split())] for event, own in when.items()
        }
        self.epoch_list, self.test_list, self.history, self.copies = [], [], [], []
        self.cache, self.window, self.joined = [], deque(maxlen=1000), torch.ones(0)

    def _do(self, event, trainer):
        self.step, self.model = trainer.states["step"], trainer.engine.model
        for habit in self.when.get(event, ()):
            habit()

    def before_train_epoch(self, trainer):
        self.epoch_list = []

    def after_train_iter(self, trainer, *_):
        self._do("step", trainer)

    def after_train_epoch(self, trainer):
        self._do("epoch", trainer)

    def after_test_iter(self, trainer, *_):
        self._do("test_step", trainer)

    def after_test_epoch(self, trainer):
        self._do("test", trainer)
        self.test_list = []

    def epoch_losses(self):
        self.epoch_list.append(torch.ones(()))

    def epoch_outputs(self):
        self.epoch_list.append(torch.ones(128 * KIB))

    def test_outputs(self):
        self.test_list.append(torch.ones(192 * KIB))

    def losses(self):
        self.history.append(torch.ones(()))

    def outputs(self):
        self.history.append(torch.ones(16 * KIB))

    def kept_outputs(self):
        self.copies.append(torch.ones(16 * KIB))

    def late_outputs(self):
        if self.step >= 50:
            self.outputs()

    def cat(self):
        self.joined = torch.cat([self.joined, torch.ones(16 * KIB)])

    def short_batch(self):
        self.batch = torch.ones((1 if self.step % STEPS == STEPS - 1 else 64) * KIB)

    def fills_cache(self):
        if self.step < 25:
            self.cache.append(torch.ones(32 * KIB))

    def fills_window(self):
        self.window.append(torch.ones(32 * KIB))

    def snapshot(self):
        self.copies.append(copy.deepcopy(self.model.state_dict()))

    def rare_snapshot(self):
        if self.step % 50 == 0:
            self.snapshot()

    def cleared_once(self):
        if self.step == 30:
            self.history.clear()
        self.outputs()

    def late_and_large(self):
        if self.step > 3 * STEPS:
            self.history.append(torch.ones(256 * KIB))

    def best(self):
        self.copies = [copy.deepcopy(self.model.state_dict())]


def fit(steps, options=(), test_steps=12, **when):
    gc.collect()
    model, memory = mlp(256), MemTraceHook(**dict(options))
    engine = Engine(model, torch.optim.SGD(model.parameters(), lr=0), nn.MSELoss())
    data = [(torch.ones(8, 256),) * 2] * STEPS
    tests = data[:1] * test_steps if any("test" in event for event in when) else None
    with contextlib.suppress(torch.OutOfMemoryError):
        Trainer(engine, [memory, Habits(**when)]).fit(data, None, steps, tests)
    return report(memory.profiler)


def leak_in(result):
    (finding,) = [own for own in result["findings"] if own["kind"] == "leak"]
    return finding


@pytest.mark.parametrize("steps", [3 * STEPS, 3 * STEPS + 4, 6 * STEPS])
@pytest.mark.parametrize(
    ("habit", "holder"), [("outputs", "the list Habits.history"), ("cat", "Habits.joined")]
)
def test_a_list_that_each_epoch_empties_neither_hides_a_leak_nor_adds_to_it(habit, holder, steps):
    finding = leak_in(fit(steps, step=f"{habit} epoch_outputs"))
    assert finding["bytes"] == 16 * 1024
    assert "since step 2," in finding["message"] and f"held by {holder}." in finding["message"]


@pytest.mark.parametrize(
    "when",
    [
        {"step": "epoch_losses", "epoch": "snapshot"},
        {"step": "epoch_outputs", "epoch": "snapshot"},
        {"step": "losses", "test": "snapshot"},
        {"step": "outputs", "test": "snapshot"},
        {"test_step": "test_outputs", "test": "snapshot"},
    ],
    ids=str,
)
def test_a_copy_kept_each_epoch_is_named_beside_any_list(when):
    finding = leak_in(fit(7 * STEPS, **when))
    beside = 16 * 1024 * (when.get("step") == "outputs")
    assert finding["bytes"] == pytest.approx(MODEL / STEPS + beside, abs=5)
    assert finding["source"].endswith(line_of(Habits.snapshot, "deepcopy"))
    assert "the list Habits.copies" in finding["message"]


@pytest.mark.parametrize("epochs", [2, 3, 6])
@pytest.mark.parametrize("habit", ["epoch_losses", "epoch_outputs"])
def test_one_best_copy_does_not_make_an_epochs_list_a_leak(habit, epochs):
    assert "leak" not in kinds(fit(epochs * STEPS, step=habit, epoch="best"))


@pytest.mark.parametrize("steps", [2 * STEPS + 2, 3 * STEPS])
def test_a_cache_that_filled_in_the_epoch_before_the_last_is_no_leak(steps):
    assert kinds(fit(steps, step="fills_cache epoch_losses")) == []


def test_a_window_that_is_filling_does_not_make_an_epochs_list_a_leak():
    assert kinds(fit(3 * STEPS, step="fills_window epoch_losses")) == []


def test_copies_need_not_come_with_the_end_of_an_epoch():
    finding = leak_in(fit(15 * STEPS + 5, step="rare_snapshot epoch_losses"))
    assert finding["bytes"] == pytest.approx(MODEL / 50, rel=0.02)  # it is read at the releases
    assert "Habits.copies" in finding["message"]


def test_a_list_that_was_cleared_once_is_a_leak_once_it_is_longer_than_before():
    assert "since step 30," in leak_in(fit(85, step="cleared_once"))["message"]


def test_a_leak_that_begins_in_the_last_epoch_is_reported_if_the_run_dies_of_it():
    peak = fit(STEPS, step="epoch_outputs")["peak_bytes"]
    result = fit(4 * STEPS, {"limit": peak + 2**16}, step="epoch_outputs late_and_large")
    assert result["status"] == "out_of_memory" and leak_in(result)["bytes"] == (128 + 256) * 1024


def test_a_list_of_losses_neither_voids_an_early_trace_nor_ends_an_announced_leak(capsys):
    finding = leak_in(fit(4 * STEPS, {"trace": [10]}, step="outputs epoch_losses"))
    assert finding["bytes"] == pytest.approx(16 * 1024, abs=4)
    assert "Habits.history" in finding["message"] and "had stopped" not in capsys.readouterr().err


def test_a_cache_that_filled_is_not_blamed_for_a_later_leak(capsys):
    finding = leak_in(fit(120, step="fills_cache late_outputs"))
    assert finding["bytes"] == 16 * 1024 and "Habits.history" in finding["message"]
    cache, stopped, leak = capsys.readouterr().err.splitlines()
    assert "Habits.cache" in cache and "had stopped" in stopped and "Habits.history" in leak


def test_a_list_of_losses_is_not_charged_with_a_copy_or_a_window():
    finding = leak_in(fit(STEPS + 10, step="losses", epoch="best"))
    assert finding["bytes"] == 4 and f"another {MODEL / 1024:.1f} KiB" in finding["message"]
    finding = leak_in(fit(3 * STEPS, step="losses fills_window"))
    assert finding["bytes"] == 4 and "another" not in finding["message"]


def test_one_copy_in_the_first_epoch_does_not_add_to_a_leaks_rate():
    finding = leak_in(fit(2 * STEPS, step="losses epoch_outputs", epoch="best"))
    assert finding["bytes"] == 4 and "Habits.history" in finding["message"]


def test_a_list_that_a_restart_empties_is_still_a_leak():
    def train(steps, **resume):
        gc.collect()
        model, habits = mlp(256), Habits(step="outputs epoch_outputs")
        engine = Engine(model, torch.optim.SGD(model.parameters(), lr=0), nn.MSELoss())
        trainer = Trainer(engine, [MemTraceHook(), CheckpointHook(), habits], log_dir="run")
        trainer.fit([(torch.ones(8, 256),) * 2] * STEPS, max_steps=steps, **resume)

    train(2 * STEPS)
    train(5 * STEPS, resume="run")
    assert "Habits.history" in leak_in(report("run"))["message"]


def test_a_small_leak_does_not_hide_a_buildup():
    result = fit(2 * STEPS, step="losses", test_step="test_outputs")
    assert [finding["kind"] for finding in result["findings"]] == ["leak", "buildup"]


def test_a_leak_of_under_a_byte_a_step_is_given_per_rise():
    finding = leak_in(fit(6 * STEPS, epoch="losses"))
    assert finding["bytes"] == 1 and f"4 B in 1 block every {STEPS} steps" in finding["message"]


def test_the_steps_that_are_advised_catch_what_follows_an_evaluation():
    advice = leak_in(fit(6 * STEPS, {"trace": []}, test="snapshot"))["message"]
    assert "rerun with profiler.trace=[99,100]" in advice
    finding = leak_in(fit(6 * STEPS, {"trace": [99, 100]}, test="snapshot"))
    assert "Habits.copies" in finding["message"]


def test_a_long_evaluation_that_keeps_its_outputs_is_named_beside_a_list_of_losses():
    result = fit(6 * STEPS, test_steps=150, step="losses", test_step="kept_outputs")
    assert "Habits.copies" in leak_in(result)["message"]
    assert leak_in(result)["bytes"] == pytest.approx(150 * 16 * 1024 / STEPS, rel=0.01)


def test_what_an_evaluation_gathers_is_not_blamed_for_a_tensor_that_each_epoch_joins():
    gc.collect()
    model, habits = mlp(), Habits()
    with MemProfiler(model) as profiler:
        for _ in range(8):
            for step in range(STEPS):
                model.train()(torch.ones(64)).sum().backward()
                if step == STEPS - 1:
                    habits.joined = torch.cat([habits.joined, torch.ones(512 * KIB)])
                habits.losses()
                profiler.step()
            for _ in range(30):
                with torch.no_grad():
                    habits.test_list.append(model.eval()(torch.ones(16, 64))[:8].clone())
                profiler.step()
            habits.test_list = []
    assert "Habits.joined" in leak_in(report(profiler))["message"]


def test_a_run_that_dies_of_its_fourth_copy_names_them():
    peak = fit(4 * STEPS, test="snapshot")["steps"][-13]["peak_bytes"]  # with three
    result = fit(9 * STEPS, {"limit": peak + MODEL // 2}, test="snapshot")
    assert result["status"] == "out_of_memory" and len(result["steps"]) == 4 * (STEPS + 12)
    assert "Habits.copies" in leak_in(result)["message"]


def test_the_variables_of_a_step_that_failed_are_not_blamed():
    gc.collect()
    model, kept = mlp(), []
    profiler = MemProfiler(model, trace=[9])
    with pytest.raises(ZeroDivisionError), profiler:
        for step in range(10):
            loss = model(torch.ones(4096, 64)).sum() * (1 / (9 - step))
            loss.backward()
            del loss
            kept.append(torch.ones(KIB))
            profiler.step()
    assert "No trace caught it" in leak_in(report(profiler))["message"]


@pytest.mark.parametrize("seed", range(30))
def test_what_lasts_is_measured_under_any_climb(seed):
    rng = random.Random(seed)
    length, lasting, passing = rng.randint(40, 300), rng.choice([0, MIB]), rng.randint(1, 4 * MIB)

    def step(n):
        size, blocks = lasting * n + passing * (n % length), bool(lasting) * n + n % length
        return Step(n, "train", {}, end_bytes=size, blocks=blocks)

    found = tensor_growths([*map(step, range(2, rng.randint(5 * length, 9 * length)))])
    rates = [(own.bytes_per_step, own.blocks_per_step, own.tentative) for own in found]
    assert rates == [(pytest.approx(lasting, rel=0.02), 1, False)] * bool(lasting)


def beside_recent_losses(window, every, size, steps, kept_for=10**9):
    """Every few steps it keeps `size` bytes, until it has `kept_for` such samples."""
    model, samples, recent = mlp(8), [], deque(maxlen=20) if window == "deque" else []

    def each(step):
        if len(samples) == kept_for:
            samples.clear()
        if step % every == every - 1:
            samples.append(torch.ones(size // 4))
        recent.append(torch.ones(()))
        if window == "sliced":
            del recent[:-20]
        if len(recent) == window:
            recent.clear()

    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    return loop(model, optimizer, lambda model: model(torch.ones(8)).sum(), steps, each)


@pytest.mark.parametrize("window", ["deque", "sliced", "all", 5, 10, 25])
@pytest.mark.parametrize(("every", "size", "steps"), [(3, 20_000, 101), (20, 200_000, 243)])
def test_recent_losses_neither_hide_a_periodic_leak_nor_take_its_blame(window, every, size, steps):
    finding = leak_in(beside_recent_losses(window, every, size, steps))
    assert finding["bytes"] == pytest.approx(size / every, rel=0.01)
    assert "held by the list samples" in finding["message"]


@pytest.mark.parametrize("window", ["deque", 5, 25])
@pytest.mark.parametrize("steps", [95, 119, 120, 122])
def test_periodic_samples_that_are_emptied_are_no_leak(window, steps):
    assert "leak" not in kinds(beside_recent_losses(window, 3, 20_000, steps, kept_for=10))


def test_a_growing_tensor_is_not_blamed_on_an_epochs_losses_that_no_trace_saw_emptied():
    result = fit(5 * STEPS, {"trace": [5, 4 * STEPS + 10]}, step="short_batch cat epoch_losses")
    assert "held by Habits.joined." in leak_in(result)["message"]


def test_batches_that_vary_and_get_larger_in_stages_are_no_leak():
    model, jitter = nn.Linear(8, 1000), random.Random(0)
    with MemProfiler(model) as profiler:
        for step in range(250):
            output = model(torch.ones(64 * (1 + step // 20) + jitter.randrange(8), 8))
            output.sum().backward()
            profiler.step()
    assert "leak" not in kinds(report(profiler))


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("kind", ["even", "varying", "late", "mixed"])
def test_a_list_that_gains_at_every_step_is_named_whatever_its_entries_sizes(kind, accumulation):
    model, kept, rng = mlp(8), [], random.Random(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with MemProfiler(model, optimizer) as profiler:
        for step in range(200):
            batch = torch.ones(8 + rng.randrange(4) * (kind == "late"), 8)
            model(batch).sum().backward()
            if step % accumulation == accumulation - 1:
                optimizer.step()
                optimizer.zero_grad()
            sizes = {"varying": rng.randint(1, 64) * 128, "mixed": 1 if step % 10 else 8 * KIB}
            if kind != "late" or step > 100:
                kept.append(torch.ones(sizes.get(kind, 32 * KIB)))
            profiler.step()
    assert "held by the list kept" in leak_in(report(profiler))["message"]
