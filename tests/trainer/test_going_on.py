"""A trainer that is stopped, and that goes on, beside the user's own processes and retries."""

import multiprocessing
import os
import signal
import time
from multiprocessing import popen_fork

import numpy
import psutil
import pytest
import torch
from torch import nn

from minitrain.engine import BaseOpHook, Engine
from minitrain.trainer import Trainer, load_weights
from minitrain.trainer.hooks import BaseHook, CheckpointHook
from tests.isolation import isolated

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


def test_an_evaluation_before_the_resume_does_not_move_the_run():
    trainer_of(CheckpointHook()).fit(BATCHES, max_steps=2)
    trainer = trainer_of(CheckpointHook())
    trainer.evaluate(BATCHES)
    trainer.fit(BATCHES, max_steps=4, resume="run")
    assert os.path.isdir("run/checkpoints/step-000004")


def test_a_resume_from_another_folder_says_that_it_writes_there():
    trainer_of(CheckpointHook()).fit(BATCHES, max_steps=2)
    with pytest.warns(UserWarning, match="log_dir is not used"):
        trainer_of(log_dir="branch").fit(BATCHES, max_steps=4, resume="run")


def test_the_fit_after_one_that_resumed_at_its_end_has_all_its_data():
    trainer_of(CheckpointHook()).fit(BATCHES, max_steps=7)
    trainer = trainer_of()
    trainer.fit(BATCHES, max_steps=7, resume="run")
    trainer.fit(BATCHES[:9])
    assert (trainer.states["step"], trainer.states["epoch"]) == (7 + 9, 2)


def test_a_resume_that_only_loads_keeps_its_place_in_the_epoch():
    trainer_of(CheckpointHook()).fit(BATCHES, max_steps=7)
    trainer = trainer_of()
    trainer.fit(BATCHES, max_steps=0, resume="run")
    trainer.fit(BATCHES)
    assert trainer.states["step"] == len(BATCHES)


def test_an_early_stop_in_the_first_evaluation_after_a_resume_is_saved():
    class Stops(BaseHook):
        def after_test(self, trainer):
            trainer.should_stop = True
            nn.init.constant_(trainer.engine.model.weight, 7)

    trainer_of(CheckpointHook()).fit(BATCHES)
    trainer_of(Stops(), CheckpointHook()).fit(BATCHES, 5, test_dataloader=BATCHES, resume="run")
    assert load_weights("run")["weight"] == 7


def test_an_ophook_that_a_hook_adds_and_numpy_metrics_are_restored():
    class Counts(BaseOpHook):
        steps = 0

        def post_iter(self):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    class Adds(BaseHook):
        def after_hook_is_attached(self, trainer):
            self.first = dict(trainer.states["metrics"]["test"])
            trainer.engine.add_hook(Counts())
            trainer.states["metrics"]["test"] = {"a": numpy.float32(2)}

    trainer_of(Adds(), CheckpointHook()).fit(BATCHES, max_steps=6)
    (trainer := trainer_of(hook := Adds())).fit(BATCHES, max_steps=10, resume="run")
    assert trainer.engine.ophooks[0].steps == 10 and hook.first == {"a": 2}


def test_a_metric_that_is_a_tensor_outlasts_a_resume_without_its_graph_or_storage():
    class Best(BaseHook):
        def before_train(self, trainer):
            self.found = dict(trainer.states["metrics"]["test"])
            scores = torch.arange(1000.0, requires_grad=True) * 2
            trainer.states["metrics"]["test"] |= {"best": scores[3], "all": scores}

    trainer_of(Best(), CheckpointHook()).fit(BATCHES, max_steps=2)
    trainer_of(hook := Best()).fit(BATCHES, max_steps=3, resume="run")
    assert list(hook.found) == ["best"]
    best = hook.found["best"]
    assert best.item() == 6 and not best.requires_grad and best.untyped_storage().nbytes() == 4


@pytest.mark.parametrize("first", [torch.bfloat16, torch.float32])
def test_fp32_state_of_a_bf16_weight_stays_fp32_unless_the_weights_were_too(first):
    def state_after(dtype, **options):
        model = nn.Linear(1, 1, bias=False, dtype=dtype)
        optimizer = torch.optim.SGD(model.parameters(), 0)
        optimizer.state[model.weight]["master"] = torch.full([1, 1], 1 + 2**-20)
        trainer = Trainer(Engine(model, optimizer, nn.MSELoss()), [CheckpointHook()], "run")
        trainer.fit([(torch.ones(1, dtype=dtype),) * 2], **options)
        return optimizer.state[model.weight]["master"].item()

    state_after(first)
    assert state_after(torch.bfloat16, resume="run") == 1 + 2**-20 * (first == torch.bfloat16)


def test_a_ctrl_c_that_a_wrapper_passes_on_counts_once():
    class Interrupts(BaseHook):
        def before_train_iter(self, trainer):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        trainer_of(Interrupts(), CheckpointHook()).fit(BATCHES)
    assert os.listdir("run/checkpoints") == ["step-000001"]


def test_a_signal_in_the_last_save_still_stops_the_program():
    class Signals(BaseHook):
        ended = False

        def after_train(self, trainer):
            self.ended = True

        def state_dict(self):
            if self.ended:
                signal.raise_signal(signal.SIGTERM)
            return {}

        def load_state_dict(self, state):
            pass

    with pytest.raises(SystemExit, match="143"):
        trainer_of(Signals(), CheckpointHook()).fit(iter(BATCHES))


TEE = """
import os, signal, sys
from minitrain.trainer.hooks import BaseHook, CheckpointHook, LoggingHook
from tests.trainer.test_going_on import BATCHES, trainer_of

class Signals(BaseHook):
    def before_train_iter(self, trainer):
        signal.raise_signal(signal.SIGTERM)
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        os.close(reader)

sys.stderr = open(2, "w", buffering=1)
trainer_of(Signals(), LoggingHook(1), CheckpointHook()).fit(BATCHES)
"""


def test_a_signal_that_also_ends_the_outputs_reader_still_saves():
    assert isolated("-c", TEE, check=False).returncode == 143
    assert os.listdir("run/checkpoints") == ["step-000001"]


def test_a_later_second_ctrl_c_stops_at_once():
    class Interrupts(BaseHook):
        def before_train_iter(self, trainer):
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.15)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        trainer_of(Interrupts(), CheckpointHook()).fit(BATCHES)
    assert not os.path.exists("run/checkpoints")


@pytest.mark.parametrize(
    ("names", "warns"), [(["New"], True), (["Old", "New"], False), ([], False)]
)
def test_a_hook_that_may_have_been_renamed_gets_a_warning_at_a_resume(names, warns, recwarn):
    def hook(name):
        methods = {"state_dict": lambda _: {}, "load_state_dict": lambda *_: None}
        return type(name, (BaseHook,), methods)()

    trainer_of(hook("Old"), CheckpointHook()).fit(BATCHES[:1])
    trainer_of(*map(hook, names)).fit(BATCHES[:1], resume="run")
    told = "state for Old, which is dropped, and none for New, which"
    assert [told in str(warning.message) for warning in recwarn] == [True] * warns
