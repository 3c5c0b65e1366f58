"""A trainer that is stopped, and that goes on, beside the user's own processes and retries."""

import multiprocessing
import os
import signal
import time
from multiprocessing import popen_fork

import psutil
import pytest
import torch
from torch import nn

from minitrain.engine import Engine
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import BaseHook, CheckpointHook

BATCHES = [(torch.full([1], float(number)), torch.ones(1)) for number in range(10)]


def trainer_of(*hooks, log_dir="run"):
    model = nn.Linear(1, 1)
    engine = Engine(model, torch.optim.SGD(model.parameters(), 0), nn.MSELoss())
    return Trainer(engine, hooks, log_dir)


def test_a_process_that_a_hook_forks_outlasts_the_jobs_sigterm_but_can_be_terminated():
    seen = []

    class Forks(BaseHook):
        def between_steps(self, trainer):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
            child.start()
            for _ in range(5):
                os.kill(child.pid, signal.SIGTERM)
                child.join(0.05)
            seen.append(child.exitcode)
            child.terminate()
            child.join()
            seen.append(child.exitcode)

    trainer_of(Forks(), CheckpointHook()).fit(BATCHES[:1])
    assert seen == [None, -signal.SIGTERM]
    assert popen_fork.Popen.__module__ == popen_fork.__name__


def test_a_child_that_is_terminated_before_it_is_ready_ends_too():
    class Forks(BaseHook):
        def between_steps(self, trainer):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM

    trainer_of(Forks(), CheckpointHook()).fit(BATCHES[:3])


def test_a_pool_ends_its_workers_without_their_handler():
    class Scores(BaseHook):
        def between_steps(self, trainer):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                self.worker = psutil.Process(pool.apply(os.getpid))
                pool.apply_async(os.kill, [self.worker.pid, signal.SIGSTOP])
                while self.worker.status() != psutil.STATUS_STOPPED:
                    time.sleep(0.01)

    trainer_of(hook := Scores(), CheckpointHook()).fit(BATCHES[:1])
    assert not hook.worker.is_running()


def test_two_checkpoint_hooks_get_a_warning_and_give_ctrl_c_back():
    before = signal.getsignal(signal.SIGINT)
    with pytest.warns(UserWarning, match="lower `keep`"):
        trainer_of(CheckpointHook(2), CheckpointHook(5, keep=9)).fit(BATCHES[:2])
    assert signal.getsignal(signal.SIGINT) is before


class FailsOnce(BaseHook):
    def __init__(self, step):
        super().__init__()
        self.step, self.seen = step, []

    def before_train_iter(self, trainer):
        if trainer.states["step"] == self.step:
            self.step = None
            raise ConnectionError

    def after_batch(self, trainer, output, label, loss):
        self.seen.append(output.item())


@pytest.mark.parametrize("limit", [{"max_steps": 20}, {"epochs": 2}])
def test_a_resume_on_the_same_trainer_keeps_to_its_limit(limit):
    trainer = trainer_of(FailsOnce(17), CheckpointHook(15))
    with pytest.raises(ConnectionError):
        trainer.fit(BATCHES, **limit)
    trainer.fit(BATCHES, resume="run", **limit)
    assert trainer.states["step"] == 20


def test_an_empty_resume_takes_over_no_other_run():
    trainer_of(CheckpointHook(), log_dir="old").fit(BATCHES[:2])
    trainer = trainer_of(log_dir="new")
    trainer.fit(BATCHES[:3], resume="")
    assert (trainer.log_dir.name, trainer.states["step"]) == ("new", 3)


def test_going_on_in_a_generator_loses_only_the_failed_steps_batch():
    trainer, batches = trainer_of(hook := FailsOnce(4)), (batch for batch in BATCHES)
    trainer.engine.model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    with pytest.raises(ConnectionError):
        trainer.fit(batches)
    trainer.fit(batches)
    assert hook.seen == [0, 1, 2, 3, 5, 6, 7, 8, 9]


class Prefetcher:
    def __iter__(self):
        self.rest = iter(BATCHES)
        return self

    def __next__(self):
        return next(self.rest)


def test_a_loader_that_is_its_own_iterator_is_rewound_once_for_each_pass():
    trainer = trainer_of(hook := FailsOnce(None))
    trainer.engine.model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    trainer.fit(Prefetcher(), max_steps=12)
    assert hook.seen == [*range(10), 0, 1]
    trainer.evaluate(Prefetcher())
    assert hook.seen[12:] == [*range(10)]
