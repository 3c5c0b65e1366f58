import gc
import math
import pty
import subprocess
import sys
import time
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader
from transformers.modeling_outputs import CausalLMOutput

from minitrain.engine import Engine
from minitrain.profiler import MemProfiler
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import (
    AccuracyHook,
    BaseHook,
    CheckpointHook,
    LossHook,
    LRSchedulerHook,
    MemTraceHook,
    TensorBoardHook,
)
from tests import models
from tests.helpers import MIB, TOY, blobs, environment, mlp, nbytes, report, write


def trainer_of(model=None, lr=0.1, **options):
    model = model or nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    return Trainer(Engine(model, optimizer, nn.CrossEntropyLoss(), **options))


def recorder(events, name, priority):
    hook = BaseHook(priority=priority)
    for event in vars(BaseHook):
        if event.startswith(("before", "after", "between", "on_")):
            setattr(hook, event, lambda *_, event=event: events.append((event, name)))
    return hook


def test_the_whole_lifecycle_runs_in_priority_order():
    events, loader = [], DataLoader(blobs(8), 4)
    hooks = [recorder(events, "late", 20), recorder(events, "early", 5)]
    trainer_of(gradient_accumulation=2).fit(loader, 1, test_dataloader=[blobs(4)[:]], hooks=hooks)
    order = """after_hook_is_attached before_train before_train_epoch before_train_iter after_batch
        after_batch after_train_iter between_steps after_train_epoch before_test before_test_epoch
        before_test_iter after_batch after_test_iter after_test_epoch after_test after_train"""
    assert events == [(event, name) for event in order.split() for name in ("early", "late")]


@pytest.mark.parametrize(
    ("limits", "steps"),
    [({}, 4), ({"epochs": 2}, 8), ({"max_steps": 10}, 10), ({"epochs": 1, "max_steps": 10}, 4)],
)
def test_training_ends_at_the_first_limit(limits, steps):
    trainer = trainer_of()
    trainer.fit(DataLoader(blobs(16), 4), **limits)
    assert trainer.states["step"] == trainer.states["total_steps"] == steps


def test_data_that_is_used_up_does_not_loop_for_ever():
    with pytest.raises(ValueError, match="no batch"):
        trainer_of().fit(iter(DataLoader(blobs(8), 4)), max_steps=5)


def test_metrics_are_weighted_by_samples_and_read_the_same_twice():
    trainer, (inputs, labels) = trainer_of(lr=0, gradient_accumulation=2), blobs(21)[:]
    loader = DataLoader(blobs(21), 8)
    trainer.fit(loader, test_dataloader=loader, hooks=[AccuracyHook()])
    scores = trainer.predict(inputs)
    for mode in ("train", "test", "test"):
        metrics = trainer.states["metrics"][mode]
        assert metrics["loss"] == pytest.approx(float(functional.cross_entropy(scores, labels)))
        assert metrics["accuracy"] == int((scores.argmax(1) == labels).sum()) / 21
        assert metrics["throughput"] > 0
    assert trainer.evaluate(loader)["loss"] == pytest.approx(metrics["loss"])


def test_predict_takes_an_input_a_batch_or_a_loader_and_restores_each_mode():
    model = nn.Sequential(nn.Linear(8, 2), nn.Dropout(0.5), nn.Identity().eval())
    trainer, (inputs, labels) = trainer_of(model), blobs(6)[:]
    expected = model[0](inputs).detach()
    torch.testing.assert_close(trainer.predict(inputs), expected)
    torch.testing.assert_close(trainer.predict((inputs, labels)), expected)
    torch.testing.assert_close(torch.cat(trainer.predict(DataLoader(blobs(6), 4))), expected)
    assert [module.training for module in model] == [True, True, False]


def test_predict_takes_a_loader_whose_inputs_are_mappings():
    trainer, (inputs, labels) = trainer_of(), blobs(6)[:]
    samples = [({"input": point}, label) for point, label in zip(inputs, labels, strict=True)]
    outputs = trainer.predict(DataLoader(samples, 4))
    torch.testing.assert_close(torch.cat(outputs), trainer.engine.model(inputs))


def test_training_goes_on_after_a_prediction_that_failed():
    trainer = trainer_of()
    before = trainer.engine.model.weight.clone()
    with pytest.raises(RuntimeError, match="shapes"):
        trainer.predict(torch.ones(2, 3))
    trainer.engine.step(blobs(4)[:])
    assert trainer.engine.model.training and not trainer.engine.model.weight.equal(before)


def test_evaluation_over_10_and_200_batches_has_the_same_peak(device):
    trainer, batch, peaks = trainer_of(mlp(8).to(device)), blobs(64)[:], []
    for count in (10, 200):
        hook = MemTraceHook()
        trainer.evaluate([batch] * count, hooks=[hook, AccuracyHook()])
        result = report(hook.profiler)
        assert [step["mode"] for step in result["steps"]] == ["test"] * count
        peaks.append(result["peak_bytes"])
        gc.collect()
    assert peaks[0] == peaks[1]


def test_each_user_hook_is_a_phase_and_the_latest_figures_are_in_states(device):
    class Hungry(BaseHook):
        def after_train_iter(self, trainer, output, label, loss):
            torch.empty(4 * MIB, dtype=torch.uint8, device=device)

    trainer = trainer_of(nn.Linear(8, 2).to(device))
    with MemProfiler(trainer.engine) as profiler:
        trainer.fit(DataLoader(blobs(16), 4), test_dataloader=[blobs(4)[:]], hooks=[Hungry()])
    *_, last, test = report(profiler)["steps"]
    assert set(last["phases"]) == {"data", "forward", "backward", "optimizer", "other", "Hungry"}
    hungry = last["phases"]["Hungry"]
    assert last["peak_bytes"] == hungry["peak_bytes"] == hungry["end_bytes"] + 4 * MIB
    assert trainer.states["metrics"]["train"]["memory"] == last
    assert trainer.states["metrics"]["test"]["memory"] == test


def test_a_hook_may_evaluate_in_the_middle_of_an_epoch():
    class Sometimes(BaseHook):
        def between_steps(self, trainer):
            trainer.evaluate([blobs(4)[:]])

    hook = MemTraceHook()
    trainer_of().fit(DataLoader(blobs(8), 4), hooks=[Sometimes(), hook])
    steps = [(step["mode"], step["step"]) for step in report(hook.profiler)["steps"]]
    assert steps == [("train", 0), ("test", 0), ("train", 1), ("test", 1)]


@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
def test_an_exception_reaches_every_hook_and_closes_every_file(kind, tmp_path):
    seen = []

    class Fails(BaseHook):
        def before_train_iter(self, trainer):
            if trainer.states["step"] == 2:
                raise kind("stop")

        def on_exception(self, trainer, error):
            raise OSError("a second error")

    class Listens(BaseHook):
        def on_exception(self, trainer, error):
            seen.append(error)

    hooks = [Fails(), Listens(), MemTraceHook(log_dir="run"), TensorBoardHook()]
    with pytest.raises(kind) as raised, pytest.warns(UserWarning, match="a second error"):
        trainer_of().fit(DataLoader(blobs(), 4), hooks=hooks)
    result = report("run")
    assert seen == [raised.value]
    assert (result["status"], len(result["steps"])) == ("failed", 2)
    assert (result["failure"]["step"], result["failure"]["phase"]) == (2, "Fails")
    assert not [f for f in psutil.Process().open_files() if Path(f.path).is_relative_to(tmp_path)]


def test_progress_in_a_log_file_is_a_few_whole_lines(capsys):
    trainer_of().fit(
        DataLoader(blobs(), 4), max_steps=50, hooks=[MemTraceHook()], display_progress=True
    )
    log = capsys.readouterr().err
    assert "\r" not in log and "\x1b" not in log
    assert len(log.splitlines()) == 11
    assert all(word in log.splitlines()[-1] for word in ("50/50", "loss", "samples/s", "peak"))


def test_a_terminals_bar_may_be_turned_off_for_all_of_tqdm():
    command = [sys.executable, "-m", "minitrain", "train", write("c.yaml", TOY)]
    ours, theirs = pty.openpty()
    with open(ours), open(theirs, "w") as terminal:
        options = {"stderr": terminal, "env": environment(TQDM_DISABLE="1"), "timeout": 200}
        subprocess.run([*command, "log_dir=run"], check=True, **options)
    assert len(report("run")["steps"]) == 4


def test_a_later_evaluation_hides_no_charts_of_a_trainer_that_got_further():
    data = DataLoader(blobs(), 16)
    first, second = trainer_of(), trainer_of()
    first.fit(data, hooks=[TensorBoardHook("board")])
    second.fit(data, epochs=3, hooks=[TensorBoardHook("board")])
    first.evaluate(data, hooks=[TensorBoardHook("board")])
    assert EventAccumulator("board").Reload().Scalars("train/loss")[-1].step == 3 * 4 - 1


@pytest.mark.parametrize("same_engine", [False, True])
def test_a_hook_that_two_trainers_share_profiles_each_in_its_own_folder(same_engine):
    hook, engine = MemTraceHook(), trainer_of().engine
    for name in ("first", "second"):
        engine = engine if same_engine else trainer_of().engine
        trainer = Trainer(engine, log_dir=name)
        for _ in range(2):
            trainer.fit(DataLoader(blobs(), 32), hooks=[hook])
    for name in ("first", "second"):
        steps = [(step["step"], "forward" in step["phases"]) for step in report(name)["steps"]]
        assert steps == [(number, True) for number in range(4)]


def test_a_plateau_scheduler_waits_for_an_epoch_that_has_a_loss():
    trainer = trainer_of()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.engine.optimizer)
    trainer.fit(
        [(torch.ones(2, 8), torch.tensor([-100, -100]))], hooks=[LRSchedulerHook(scheduler)]
    )
    assert (trainer.states["step"], scheduler.last_epoch) == (1, 0)


def test_a_slow_run_is_not_said_to_do_no_samples_a_second(capsys):
    class Slow(BaseHook):
        def after_train_iter(self, trainer, *_):
            trainer.states["metrics"]["train"]["throughput"] = 1 / 4

    trainer_of().fit(DataLoader(blobs(), 4), max_steps=1, hooks=[Slow()], display_progress=True)
    assert " 0.25 samples/s" in capsys.readouterr().err


def test_an_evaluation_inside_an_epoch_does_not_slow_the_throughput():
    def slow():
        time.sleep(0.2)
        yield blobs(4)[:]

    class Inside(BaseHook):
        def between_steps(self, trainer):
            if trainer.states["step"] == 1:
                trainer.evaluate(slow())

    trainer, began = trainer_of(), time.perf_counter()
    trainer.fit(DataLoader(blobs(8), 4), hooks=[Inside()])
    awake = time.perf_counter() - began - 0.2
    assert trainer.states["metrics"]["train"]["throughput"] >= 8 / awake


def test_an_evaluation_inside_a_step_is_that_hooks_phase():
    class Inside(BaseHook):
        def after_train_iter(self, trainer, output, label, loss):
            trainer.evaluate([blobs(32)[:]])

    hook = MemTraceHook()
    trainer_of().fit(DataLoader(blobs(8), 4), hooks=[Inside(), hook])
    steps = report(hook.profiler)["steps"]
    assert [(step["mode"], step["batch_shape"]) for step in steps] == [("train", [4, 8])] * 2
    assert {"backward", "Inside"} <= set(steps[0]["phases"])


@pytest.mark.parametrize("event", ["before_train_epoch", "before_train_iter"])
def test_steps_after_a_hooks_failed_evaluation_are_train_steps(event):
    modes = []

    def tries(self, trainer):
        with pytest.raises(RuntimeError):
            trainer.evaluate([(torch.ones(2, 3), torch.zeros(2).long())])

    def looks(self, trainer, *result):
        modes.append(trainer.states["mode"])

    hook = type("Tries", (BaseHook,), {event: tries, "after_train_iter": looks})(priority=-1)
    memory = MemTraceHook()
    trainer_of(mlp(8)).fit([blobs(8)[:]] * 3, hooks=[memory, hook])
    assert modes == [step["mode"] for step in report(memory.profiler)["steps"]] == ["train"] * 3


def test_an_evaluation_does_not_return_the_accuracy_of_an_earlier_one():
    trainer, (inputs, labels) = trainer_of(), blobs()[:]
    data = [(inputs, labels)]
    trainer.fit(data, epochs=20, test_dataloader=data, hooks=[AccuracyHook()])
    wrong = int((trainer.predict(inputs).argmax(1) != labels).sum())
    assert trainer.evaluate([(inputs, 1 - labels)])["accuracy"] == wrong / 64 < 0.5
    trainer.fit([(inputs, torch.full((64, 2), 0.5))])  # labels that have no accuracy


def test_a_fit_does_not_show_the_accuracy_of_an_earlier_one(capsys):
    trainer, data = trainer_of(), [blobs()[:]]
    trainer.fit(data, test_dataloader=data, hooks=[AccuracyHook()], display_progress=True)
    assert capsys.readouterr().err.count("accuracy") == 2
    trainer.fit(data, test_dataloader=data, display_progress=True)
    assert "accuracy" not in capsys.readouterr().err
    assert "accuracy" in trainer.evaluate(data)


def test_hooks_given_to_an_evaluation_inside_fit_are_not_dropped_in_silence():
    class Inside(BaseHook):
        def after_train(self, trainer):
            trainer.evaluate([blobs()[:]], hooks=[AccuracyHook()])

    with pytest.warns(UserWarning, match="give them to `fit`") as caught:
        trainer_of().fit([blobs()[:]], hooks=[Inside()])
    assert caught[0].filename == __file__


def test_a_summed_loss_counts_each_sample_alike():
    model, (inputs, labels) = nn.Linear(8, 2), blobs(20)[:]
    criterion = nn.CrossEntropyLoss(reduction="sum")
    trainer = Trainer(Engine(model, torch.optim.SGD(model.parameters()), criterion))
    total = criterion(model(inputs), labels).item()
    assert trainer.evaluate(DataLoader(blobs(20), 16))["loss"] == pytest.approx(total / 2)


def test_a_single_score_gives_no_accuracy():
    def criterion(scores, labels):
        return functional.binary_cross_entropy_with_logits(scores[:, 0], labels.float())

    model = nn.Linear(8, 1)
    trainer = Trainer(Engine(model, torch.optim.SGD(model.parameters()), criterion))
    with pytest.warns(UserWarning, match="a score for each class"):
        assert "accuracy" not in trainer.evaluate([blobs()[:]], hooks=[AccuracyHook()])


def test_a_wrapped_causal_model_is_scored_on_the_next_token():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = models.llama()[0]

        def forward(self, **batch):
            return self.inner(**batch)

    model, tokens = Wrapper().eval(), torch.randint(100, (2, 16))
    labels = model(input_ids=tokens).logits.argmax(-1).roll(1, 1)
    trainer = Trainer(Engine(model, torch.optim.SGD(model.parameters())))
    batch = {"input_ids": tokens, "labels": labels}
    assert trainer.evaluate([batch], hooks=[AccuracyHook()])["accuracy"] == 1


def test_a_model_that_only_borrows_the_causal_output_is_scored_on_its_labels_as_given():
    class Own(nn.Embedding):
        def forward(self, input_ids, labels):
            logits = super().forward(input_ids)
            return CausalLMOutput(functional.cross_entropy(logits.mT, labels), logits)

    model, tokens = Own(10, 10, _weight=torch.eye(10)), torch.arange(10).view(2, 5)
    trainer = Trainer(Engine(model, torch.optim.SGD(model.parameters())))
    batch = {"input_ids": tokens, "labels": tokens}
    assert trainer.evaluate([batch], hooks=[AccuracyHook()])["accuracy"] == 1


def test_tensorboard_gets_a_tensor_and_a_metric_from_the_end_of_the_last_epoch():
    class Own(BaseHook):
        def after_train_iter(self, trainer, output, label, loss):
            trainer.states["metrics"]["train"] |= {
                "twice": torch.tensor(2 * trainer.states["step"])
            }
            trainer.states["metrics"]["train"]["scores"] = output

        def after_train_epoch(self, trainer):
            trainer.states["metrics"]["train"]["late"] = 7
            trainer.states["metrics"]["train"]["twice"] = 0  # a reset is no point

    trainer_of().fit([blobs()[:]] * 3, hooks=[Own(), TensorBoardHook("board")])
    events = EventAccumulator("board").Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/twice")] == [(0, 0), (1, 2), (2, 4)]
    assert [(e.step, e.value) for e in events.Scalars("train/late")] == [(2, 7)]
    assert "train/scores" not in events.Tags()["scalars"]


def test_a_summed_loss_goes_on_from_a_checkpoint_that_weighted_it_by_targets():
    class Weighted(LossHook):
        def state_dict(self):
            return {"sums": {"train": [8 * own for own in self._sums["train"]], "test": [0, 0]}}

    def fit(steps, hook, **options):
        torch.manual_seed(0)
        model, criterion = nn.Linear(8, 2), nn.CrossEntropyLoss(reduction="sum")
        trainer = Trainer(
            Engine(model, torch.optim.SGD(model.parameters()), criterion), [hook], "run"
        )
        trainer.fit(DataLoader(blobs(), 8), max_steps=steps, hooks=[CheckpointHook()], **options)
        return trainer.states["metrics"]["train"]["loss"]

    fit(3, Weighted())
    assert fit(6, Weighted(), resume="run") == pytest.approx(fit(6, LossHook()))


def first_is_positive():
    """A trainer whose model says 1 where the first feature is positive, and stays so."""
    model = nn.Linear(8, 2, bias=False)
    nn.init.zeros_(model.weight)
    model.weight.data[1, 0] = 1
    return trainer_of(model, lr=0, gradient_clipping=1.0)


@pytest.mark.parametrize("event", ["after_batch", "after_train_iter"])
def test_an_evaluation_inside_a_step_leaves_that_steps_figures_alone(event):
    trainer, inputs, norms = first_is_positive(), torch.ones(4, 8), []
    right, wrong = ([(inputs, torch.full((4,), label))] for label in (1, 0))
    evaluates, reads = BaseHook(priority=-1), BaseHook()
    setattr(evaluates, event, lambda *_: trainer.engine.training and trainer.evaluate(wrong))
    reads.after_train_iter = lambda *_: norms.append(float(trainer.engine.grad_norm))
    trainer.fit(right, hooks=[evaluates, reads, AccuracyHook()])
    assert [own["accuracy"] for own in trainer.states["metrics"].values()] == [1, 0]
    assert norms == pytest.approx([4 / (1 + math.e)])  # 16 entries, each the wrong class's share
    assert "accuracy" not in trainer.evaluate([])


@pytest.mark.parametrize(("same", "steps"), [(True, 4), (False, 7)])
def test_a_fit_after_ctrl_c_goes_on_in_the_same_loader_and_starts_another_afresh(same, steps):
    class Presses(BaseHook):
        def before_train_iter(self, trainer):
            if trainer.states["step"] == 3:
                raise KeyboardInterrupt

    trainer, loader = trainer_of(), DataLoader(blobs(16), 4)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(loader, hooks=[Presses()])
    trainer.fit(loader if same else DataLoader(blobs(16), 4))
    assert trainer.states["step"] == steps


def test_a_fit_that_failed_does_not_keep_its_data():
    trainer, inputs = trainer_of(), torch.ones(4, 7)
    data = weakref.ref(inputs)
    with pytest.raises(RuntimeError, match="shapes"):
        trainer.fit(DataLoader([(row, 0) for row in inputs], 4))
    del inputs
    gc.collect()
    assert data() is None


def test_a_second_fit_goes_on_with_the_step_numbers_of_the_folders_profile():
    trainer, data = Trainer(trainer_of().engine, log_dir="run"), [blobs()[:]] * 2
    for _ in range(2):
        trainer.fit(data, test_dataloader=data[:1], hooks=[MemTraceHook()])
    steps = [f"{step['mode']} {step['step']}" for step in report("run")["steps"]]
    assert steps == ["train 0", "train 1", "test 0", "train 2", "train 3", "test 1"]


def test_an_optimizer_replaced_between_fits_is_let_go_and_the_new_one_is_measured():
    engine, hook = trainer_of().engine, MemTraceHook(trace=[3])
    trainer, old = Trainer(engine, [hook]), weakref.ref(engine.optimizer)
    trainer.fit([blobs()[:]] * 2)
    engine.optimizer = torch.optim.SGD(engine.model.parameters(), lr=0.1, momentum=0.9)
    trainer.fit([blobs()[:]] * 2)
    state = report(hook.profiler)["trace"]["categories"]["optimizer_state"]
    gc.collect()
    assert state == nbytes(engine.model.parameters()) and old() is None


def test_the_criterion_evaluates_in_eval_mode_and_gets_its_own_modes_back():
    trainer, modes = trainer_of(), []
    criterion = trainer.engine.criterion
    criterion.frozen = nn.Dropout().eval()
    criterion.exported = torch.export.export(nn.ReLU(), (torch.ones(1),)).module()
    criterion.register_forward_hook(
        lambda own, *_: modes.append((own.training, own.frozen.training))
    )
    trainer.fit([blobs()[:]], epochs=2, test_dataloader=[blobs()[:]])
    assert modes == [(True, False), (False, False)] * 2


def test_a_test_interval_of_0_evaluates_only_after_the_last_epoch():
    data, events = [blobs()[:]], []
    hooks = [recorder(events, "", 0)]
    trainer_of().fit(data, epochs=3, test_dataloader=data, test_interval=0, hooks=hooks)
    assert events.count(("after_test", "")) == 1 and events[-2] == ("after_test", "")


def test_the_figures_of_an_epoch_that_was_given_up_are_dropped():
    trainer, hooks, inputs = first_is_positive(), [LossHook(), AccuracyHook()], torch.ones(4, 8)
    right, wrong = ((inputs, torch.full((4,), label)) for label in (1, 0))
    with pytest.raises(RuntimeError, match="shapes"):
        trainer.fit([wrong, (torch.ones(4, 7), wrong[1])], hooks=hooks)
    trainer.fit([right], hooks=hooks)
    metrics = trainer.states["metrics"]["train"]
    assert (metrics["accuracy"], metrics["loss"]) == (1, pytest.approx(math.log(1 + 1 / math.e)))


def test_a_users_metrics_keep_their_own_names():
    own = {"aux_loss": 1.0, "aux_step_loss": 2.0, "memory": 3.0}

    class Logs(BaseHook):
        def after_train_iter(self, trainer, *_):
            trainer.states["metrics"]["train"] |= own

    hooks = [Logs(), TensorBoardHook("tb")]
    trainer_of().fit(DataLoader(blobs(4), 4), hooks=hooks, display_progress=True)
    events = EventAccumulator("tb").Reload()
    assert {name: events.Scalars(f"train/{name}")[0].value for name in own} == own


def test_test_data_that_was_used_up_gets_a_warning_and_no_old_figures():
    trainer, once = trainer_of(), iter(DataLoader(blobs(8), 4))
    assert set(trainer.evaluate(once)) == {"loss", "step_loss", "throughput"}
    with pytest.warns(UserWarning, match="test data gave no batch"):
        assert trainer.evaluate(once) == {}


@pytest.mark.parametrize("data", [torch.ones(2, 8).numpy(), [[0.5] * 8] * 2, "a sentence"])
def test_predict_says_that_it_needs_tensors(data):
    with pytest.raises(ValueError, match="Make tensors first"):
        trainer_of().predict(data)


def score(scores, labels, *more, **options):
    """The accuracy of a model that gives back its input, under a criterion of the user's."""
    model = nn.PReLU(init=1)
    engine = Engine(model, torch.optim.SGD(model.parameters()), lambda output, _: output.sum())
    metrics = Trainer(engine).evaluate([*more, (scores, labels)], [AccuracyHook(**options)])
    return metrics["accuracy"]


def test_accuracy_with_as_many_tokens_as_classes_is_right_or_warns():
    labels = torch.tensor([[1, 2, 3, 0]])
    scores = functional.one_hot(labels).float()
    assert score(scores, labels, class_dim=-1) == 1
    assert score(scores, labels, (scores[:, :3], labels[:, :3])) == 1
    with pytest.warns(UserWarning, match="class_dim=-1"):
        assert score(scores.mT, labels) == 1


def test_accuracy_can_be_told_that_the_criterion_shifts():
    labels = torch.tensor([[1, 2, 3, 0, 2]])
    scores = functional.one_hot(torch.tensor([[2, 3, 0, 1, 1]])).float()
    assert score(scores, labels, shift=True) == 3 / 4


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("on_train_end", "after_train"),
        ("on_validation_batch_start", "before_test_iter"),
        ("before_epoch", "before_train_epoch"),
        ("after_step", "after_train_iter"),
        ("on_batch_end", "after_train_iter"),
    ],
)
def test_another_frameworks_event_gets_its_name_here(name, meant):
    ported = type("Ported", (BaseHook,), {name: lambda self, trainer: None})
    with pytest.warns(UserWarning, match=rf"Did you mean {meant}\?"):
        trainer_of().fit([blobs()[:]], hooks=[ported()])


def test_a_misnamed_event_gets_a_warning_and_a_helper_gets_none():
    class Ported(BaseHook):
        @torch.no_grad()
        def after_train(self, trainer):
            all(self.after_everything() for _ in range(2))

        def after_everything(self): ...
        def before_train_iters(self, trainer): ...

    with pytest.warns(UserWarning) as caught:
        trainer_of().fit([blobs()[:]], hooks=[Ported(), AccuracyHook()], display_progress=True)
    (text,) = (str(warning.message) for warning in caught)
    assert "Ported.before_train_iters" in text and "Did you mean before_train_iter?" in text
