import errno
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from minitrain.cli import main
from minitrain.engine import BaseOpHook, Engine, NonPipelineSchedule
from minitrain.profiler import MemProfiler
from minitrain.trainer import Trainer, load_weights
from minitrain.trainer.hooks import BaseHook, CheckpointHook, LRSchedulerHook, MemTraceHook
from tests.helpers import MIB, environment, report, same_weights, train_steps, write
from tests.isolation import isolated
from tests.trainer.parts import CONFIG, Net, Points, Stream, ledger

RANDOM = ["model.dropout=0.2", "data.train.noise=0.1", "engine.gradient_accumulation=2"]
RANDOM += ["data.test={type: tests.trainer.parts.Points, size: 9}"]


def train(*overrides):
    gc.collect()
    return main(["train", write("c.yaml", CONFIG), *overrides])


def records(run):
    return [(step["mode"], step["step"]) for step in report(run)["steps"]]


def test_20_steps_equal_7_and_13_in_a_new_process():
    command = ("-m", "minitrain", "train", write("c.yaml", CONFIG), *RANDOM)
    isolated(*command, "log_dir=whole")
    isolated(*command, "log_dir=parts", "trainer.max_steps=7")
    isolated(*command, "--resume", "parts")
    same_weights(load_weights("whole"), load_weights("parts"))
    assert records("whole") == records("parts") and ledger("parts")["steps"] == 20
    assert report("parts")["peak_bytes"] <= report("whole")["peak_bytes"]
    assert sorted(p.name for p in Path("parts/checkpoints").iterdir()) == [
        "step-000018",
        "step-000020",
    ]
    for tag in ("memory/peak_MiB", "train/loss"):
        assert [e.step for e in EventAccumulator("parts").Reload().Scalars(tag)] == list(range(20))


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.num_workers=1"],
        ["engine.precision=fp16", "engine.gradient_clipping=1", "model.spare=true"],
        ["data.train={type: tests.trainer.parts.Stream, size: 37}"],
        ["lr_scheduler={type: ReduceLROnPlateau, patience: 0}", "optimizer={type: SGD, lr: 0.5}"],
        ["data.collate_fn=tests.trainer.parts.three_rows_each"],
        ["data.train={type: tests.trainer.parts.Drawn, size: 37}"],
    ],
    ids=["workers", "fp16", "stream", "plateau", "concatenated", "drawn"],
)
@pytest.mark.parametrize("stop", [6, 7], ids=["at an epoch's end", "inside an epoch"])
def test_a_resume_is_exact(overrides, stop):
    train(*RANDOM, *overrides, "log_dir=whole", "trainer.max_steps=11")
    train(*RANDOM, *overrides, "log_dir=parts", f"trainer.max_steps={stop}")
    train(*RANDOM, *overrides, "--resume", "parts", "trainer.max_steps=11")
    same_weights(load_weights("whole"), load_weights("parts"))
    assert records("whole") == records("parts")


def test_a_stream_that_draws_between_the_models_dropouts_resumes_exactly():
    # Two steps into an epoch: the first step's batches are drawn before any dropout.
    test_a_resume_is_exact(["data.train={type: tests.trainer.parts.Drawn, size: 37}"], stop=8)


@pytest.mark.parametrize(
    "limit",
    [
        ["trainer.max_steps=4"],
        ["trainer.max_steps=null", "trainer.epochs=2"],
        ["trainer.max_steps=null", "data.train={type: tests.trainer.parts.Stream, size: 37}"],
    ],
    ids=["steps", "epochs", "stream"],
)
def test_resuming_at_the_end_evaluates_again_and_keeps_the_records(limit):
    train(*RANDOM, *limit, "log_dir=run")
    before, metrics, weights = records("run"), ledger("run")["metrics"], load_weights("run")
    train(*RANDOM, *limit, "--resume", "run")
    assert records("run") == before and before[-1][0] == "test"
    assert ledger("run")["metrics"]["test"]["loss"] == metrics["test"]["loss"]
    same_weights(load_weights("run"), weights)


def test_a_run_that_starts_again_replaces_the_points_in_a_hooks_own_folder():
    hooks = "trainer.hooks=[{type: TensorBoardHook, log_dir: charts}]"
    train(hooks, "trainer.max_steps=3", "log_dir=run")
    train(hooks, "trainer.max_steps=2", "--resume", "run")
    assert [e.step for e in EventAccumulator("charts").Reload().Scalars("train/loss")] == [0, 1]


def test_resuming_at_the_last_step_gives_hooks_no_empty_epoch():
    class Epochs(BaseHook):
        count = 0

        def after_train_epoch(self, trainer):
            self.count += 1

    fit(2)
    fit(2, [hook := Epochs()], resume="run")
    assert hook.count == 0


def test_the_total_counts_a_short_last_group_that_was_done_before_the_resume(capsys):
    epochs = [*RANDOM, "trainer.max_steps=null"]  # 5 batches in groups of 2: 3 steps an epoch
    train(*epochs, "log_dir=run", "trainer.epochs=1")
    train(*epochs, "--resume", "run", "trainer.epochs=2")
    assert "step 6/6" in capsys.readouterr().err


def test_a_run_killed_at_ten_seeded_moments_resumes_to_the_same_weights():
    script = Path(__file__).with_name("kills.py")
    printed = isolated(script, "train", write("c.yaml", CONFIG), *RANDOM, "device=cpu").stdout
    kills = [line.split()[1:] for line in printed.splitlines() if line.startswith("killed ")]
    assert [code for code, _ in kills] == ["-9"] * 10 and ["-9", "True"] in kills
    for seed in range(10):
        same_weights(load_weights("unbroken"), load_weights(f"killed-{seed}"))
        assert records("unbroken") == records(f"killed-{seed}")
        assert report(f"killed-{seed}")["status"] == "finished"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_lets_the_step_finish_and_saves(name, capsys):
    handler = signal.getsignal(getattr(signal, name))
    hooks = f"[CheckpointHook, {{type: tests.trainer.parts.Trouble, step: 4, sends: {name}}}]"
    try:
        code = train("log_dir=run", f"trainer.hooks={hooks}")
    except SystemExit as stop:
        code = stop.code
    assert code == 128 + getattr(signal, name) and "--resume run" in capsys.readouterr().err
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000005"]
    assert (
        len(train_steps(report("run"))) == 5 and signal.getsignal(getattr(signal, name)) is handler
    )


def fit(max_steps, hooks=(), **options):
    torch.manual_seed(0)
    model = Net(dropout=0.2)
    compiled = torch.compile(model, backend="eager")
    engine = Engine(compiled, torch.optim.Adam(model.parameters()), torch.nn.CrossEntropyLoss())
    trainer = Trainer(engine, [CheckpointHook(), *hooks], log_dir="run")
    trainer.fit(DataLoader(Points(37), 8, shuffle=True), max_steps=max_steps, **options)
    return model


def test_any_loader_resumes_from_python_and_a_compiled_model_exports_plain_keys():
    fit(7)
    resumed, whole = fit(12, resume="run"), fit(12)
    same_weights(resumed, whole)
    assert main(["export", "run", "-o", "out/weights.pt"]) == 0
    same_weights(torch.load("out/weights.pt", weights_only=True), whole)


def seeded():
    return torch.Generator().manual_seed(1)


PERSISTENT = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
LOADERS = {
    "generator": lambda data: DataLoader(data, 8, shuffle=True, generator=seeded()),
    "sampler": lambda data: DataLoader(data, 8, sampler=RandomSampler(data, generator=seeded())),
    "batches": lambda data: DataLoader(
        TensorDataset(*next(iter(DataLoader(data, len(data))))),
        None,
        sampler=BatchSampler(RandomSampler(data, generator=seeded()), 8, False),
    ),
    "persistent": lambda data: DataLoader(data, 8, **PERSISTENT),
    "both": lambda data: DataLoader(data, 8, generator=seeded(), **PERSISTENT),
}


@pytest.mark.parametrize("stop", [2, 7, 10])
@pytest.mark.parametrize("loader", LOADERS)
def test_a_loader_with_a_generator_or_lasting_workers_goes_on_in_its_order(loader, stop):
    class Interrupts(BaseHook):
        def between_steps(self, trainer):
            if trainer.states["step"] == stop:
                raise KeyboardInterrupt

    def start():
        torch.manual_seed(0)
        model = Net(dropout=0.2)
        engine = Engine(model, torch.optim.Adam(model.parameters()), nn.CrossEntropyLoss())
        return model, Trainer(engine, log_dir="run"), LOADERS[loader](Points(37))

    whole, trainer, data = start()
    trainer.fit(data, max_steps=17)
    interrupted, trainer, data = start()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(data, max_steps=17, hooks=[CheckpointHook(stop, priority=1), Interrupts()])
    trainer.fit(data, max_steps=17 - stop)
    same_weights(interrupted, whole)
    resumed, later, data = start()
    later.fit(data, max_steps=17, resume=trainer.log_dir)
    same_weights(resumed, whole)


class Fading(NonPipelineSchedule):
    share = 1.0

    def forward_backward_step(self, engine, batch):
        self.share *= 0.9
        return super().forward_backward_step(engine, (batch[0] * self.share, batch[1]))

    def state_dict(self):
        return {"share": self.share}

    def load_state_dict(self, state):
        self.share = state["share"]


def test_a_schedules_state_and_a_trained_criterion_are_resumed():
    def run(max_steps, **options):
        torch.manual_seed(0)
        model, criterion = nn.Linear(8, 2), nn.Linear(2, 2)
        criterion.model = model  # as for a penalty on its weights
        criterion.forward = lambda scores, labels: nn.functional.cross_entropy(
            scores @ criterion.weight, labels
        )
        optimizer = torch.optim.Adam([*model.parameters(), criterion.weight], lr=0.1)
        trainer = Trainer(Engine(model, optimizer, criterion, schedule=Fading()), log_dir="run")
        trainer.fit(
            DataLoader(Points(37), 8), max_steps=max_steps, hooks=[CheckpointHook()], **options
        )
        return nn.Sequential(model, criterion)

    run(3)
    parts = torch.load("run/checkpoints/step-000003/rank-0.pt", weights_only=True)["parts"]
    assert set(parts["criterion Linear"]) == {"weight", "bias"}  # and not the model's again
    same_weights(run(6, resume="run"), run(6))


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))
        self.register_buffer("bank", torch.zeros(1, 2))
        self.teacher = nn.BatchNorm1d(2).requires_grad_(False)

    def forward(self, scores, labels):
        self.bank = torch.cat([self.bank, scores.detach()])
        return nn.functional.cross_entropy(scores * self.temperature - self.bank.mean(0), labels)

    def load_state_dict(self, state):
        raise KeyError("As a quantized layer's does, this wants keys of its own.")


def test_a_criterions_growing_buffer_is_resumed_and_its_frozen_teacher_is_not_saved():
    def run(max_steps, **options):
        torch.manual_seed(0)
        model, criterion = nn.Linear(8, 2), Contrastive()
        optimizer = torch.optim.Adam([*model.parameters(), criterion.temperature], lr=0.1)
        trainer = Trainer(Engine(model, optimizer, criterion), [CheckpointHook()], "run")
        trainer.fit(DataLoader(Points(37), 8), max_steps=max_steps, **options)
        return nn.Sequential(model, criterion)

    run(3)
    parts = torch.load("run/checkpoints/step-000003/rank-0.pt", weights_only=True)["parts"]
    assert set(parts["criterion Contrastive"]) == {"temperature", "bank"}
    same_weights(run(6, resume="run"), run(6))


@pytest.mark.parametrize("share", [deque(), lambda: 0], ids=["unread", "unwritten"])
def test_a_schedules_state_that_is_not_plain_is_left_out_with_a_warning(share):
    model, schedule = nn.Linear(8, 2), Fading()
    schedule.state_dict = lambda: {"share": share}
    optimizer = torch.optim.Adam(model.parameters())
    engine = Engine(model, optimizer, nn.CrossEntropyLoss(), schedule=schedule)
    with pytest.warns(UserWarning, match="schedule Fading is not plain data"):
        Trainer(engine, [CheckpointHook()], "run").fit(DataLoader(Points(8), 8))
    same_weights(load_weights("run"), model)


def test_ctrl_c_in_the_last_evaluation_is_not_swallowed():
    class Presses(BaseHook):
        def before_test(self, trainer):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        fit(2, [Presses()], test_dataloader=DataLoader(Points(8), 8))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000002"]


@pytest.mark.parametrize("name", ["rank-0.pt", ".metadata", "checkpoint.json"])
@pytest.mark.parametrize("share", [None, 0, 0.5], ids=["missing", "empty", "cut short"])
def test_a_damaged_checkpoint_is_named(name, share, capsys):
    train("log_dir=run", "trainer.max_steps=1")
    file = Path("run/checkpoints/step-000001", name)
    if share is None:
        file.unlink()
    else:
        os.truncate(file, int(share * file.stat().st_size))
    assert train("--resume", "run") == main(["export", "run", "-o", "weights.pt"]) == 2
    assert capsys.readouterr().err.count("step-000001 is damaged") == 2


@pytest.mark.parametrize("name", ["rank-0.pt", "checkpoint.json", "__0_0.distcp"])
def test_a_file_that_the_system_will_not_open_is_not_called_damaged(name, capsys):
    train("log_dir=run", "trainer.max_steps=1")
    file = Path("run/checkpoints/step-000001", name)
    file.unlink()
    file.symlink_to(name)  # a loop, since root may read a file of any mode
    assert train("--resume", "run") == 2
    assert f"{file}: {os.strerror(errno.ELOOP)}." in capsys.readouterr().err


def test_a_checkpoint_that_does_not_fit_is_not_called_damaged():
    wide = ["model={type: Linear, in_features: 8, out_features: 1000000}", "data.batch_size=1"]
    train(*wide, "log_dir=run", "trainer.max_steps=1")
    gc.collect()
    with MemProfiler(nn.Identity(), trace=[]) as profiler:
        profiler.step()
    room = report(profiler)["peak_bytes"] + 40_000_000  # for 36 MB of weights, but no second copy
    with pytest.raises(torch.OutOfMemoryError), MemProfiler(nn.Identity(), trace=[], limit=room):
        load_weights("run")


@pytest.mark.parametrize("odd", [Points(1), numpy.array([None])], ids=["object", "array of them"])
def test_a_hooks_state_that_could_not_be_loaded_is_refused_at_the_first_save(odd):
    class Odd(BaseHook):
        def state_dict(self):
            return {"set": odd}

        def load_state_dict(self, state): ...

    warned = pytest.warns(UserWarning, match="Odd is not plain data, so saving it will fail")
    with warned as caught, pytest.raises(ValueError, match="not plain data"):
        fit(3, [Odd()])
    assert sum("Odd" in str(warning.message) for warning in caught) == 1


def test_saving_makes_no_copy_of_a_hooks_tensors():
    bank = torch.ones(4 * MIB)

    class Bank(BaseHook):
        def state_dict(self):
            return {"bank": bank}

        def load_state_dict(self, state): ...

    fit(2, [Bank(), MemTraceHook(trace=[])])
    result = report("run")
    assert Path("run/checkpoints/step-000002/rank-0.pt").stat().st_size > bank.nbytes
    assert result["peak_bytes"] - result["steps"][-1]["end_bytes"] < bank.nbytes / 4


def test_a_hook_may_have_no_state_before_the_first_save():
    class Late(BaseHook):
        def after_train_iter(self, trainer, *_):
            if trainer.states["step"]:
                self.best = 7

        def state_dict(self):
            return {"best": self.best}

        def load_state_dict(self, state): ...

    fit(3, [Late()])
    saved = torch.load("run/checkpoints/step-000003/rank-0.pt", weights_only=True)
    assert saved["hooks"]["Late.0"] == {"best": 7}


def test_another_model_or_a_newer_format_is_refused_and_loses_nothing(capsys):
    train("log_dir=run", "trainer.max_steps=4")
    before = report("run")
    assert train("--resume", "run", "model.width=16") == 2
    assert "another model: blocks.0.0.bias" in capsys.readouterr().err
    manifest = Path("run/checkpoints/step-000004/checkpoint.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    assert train("--resume", "run") == 2
    assert "format 2" in capsys.readouterr().err and report("run") == before


def test_the_newest_run_is_not_started_again_if_it_is_of_another_model(capsys):
    train("log_dir=runs/other", "model.width=16", "trainer.hooks=[]", "trainer.max_steps=2")
    before = report("runs/other")
    assert train("--resume", "runs") == 2
    assert "another model" in capsys.readouterr().err and report("runs/other") == before
    assert train("--resume", "runs", "model.width=16") == 0


def test_a_changed_optimizer_setting_applies_and_another_optimizer_is_refused(capsys):
    lazy = ["model={type: LazyLinear, out_features: 2}", "lr_scheduler=null"]
    train(*lazy, "log_dir=run", "trainer.max_steps=3")
    before = load_weights("run")
    assert train(*lazy, "--resume", "run", "optimizer.type=SGD") == 2
    assert "saved with AdamW" in capsys.readouterr().err
    assert train(*lazy, "--resume", "run", "optimizer.lr=0") == 0
    same_weights(load_weights("run"), before)
    next(Path("run/checkpoints/step-000020").glob("*.distcp")).write_bytes(b"")
    assert train(*lazy, "--resume", "run") == 2
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "setting"),
    [("AdamW", "amsgrad=true"), ("RMSprop", "centered=true"), ("RMSprop", "momentum=0.9")],
)
def test_a_setting_whose_state_was_not_saved_is_refused_and_can_be_turned_off(
    kind, setting, capsys
):
    plain, changed = [f"optimizer.type={kind}"], [f"optimizer.type={kind}", f"optimizer.{setting}"]
    train(*plain, "log_dir=without", "trainer.max_steps=3")
    assert train(*changed, "--resume", "without") == 2
    assert f"{setting.partition('=')[0]} needs state" in capsys.readouterr().err
    train(*changed, "log_dir=with", "trainer.max_steps=3")
    assert train(*plain, "--resume", "without") == 0
    assert train(*plain, "--resume", "with", "trainer.max_steps=6") == 0
    assert train(*changed, "--resume", "with") == 0  # its state is still there


def test_a_run_resumed_without_its_accuracy_hook_shows_no_accuracy(capsys):
    train(
        *RANDOM,
        "log_dir=run",
        "trainer.max_steps=5",
        "trainer.hooks=[CheckpointHook, AccuracyHook]",
    )
    assert "accuracy" in capsys.readouterr().err
    assert train(*RANDOM, "--resume", "run", "trainer.hooks=[CheckpointHook]") == 0
    assert "accuracy" not in capsys.readouterr().err


def rates(run):
    return [event.value for event in EventAccumulator(run).Reload().Scalars("train/lr")]


def cosine(length):
    return f"{{type: CosineAnnealingLR, T_max: {length}}}"


def one_cycle(length, top=0.1):
    return f"{{type: OneCycleLR, max_lr: {top}, total_steps: {length}}}"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (cosine(6), cosine(12)),
        (one_cycle(6), one_cycle(12)),
        (one_cycle(12), one_cycle(12, top=0.2)),
        (cosine(6), one_cycle(12)),
        (one_cycle(12), one_cycle(12).replace("}", ", div_factor: 2}")),
        tuple(f"{{type: CyclicLR, base_lr: {low}, max_lr: 0.1}}" for low in (0.001, 0.05)),
        (one_cycle(6), "{type: MultiStepLR, milestones: [2, 9]}"),
    ],
)
def test_a_changed_schedule_applies_as_if_from_the_start(old, new):
    train("log_dir=whole", f"lr_scheduler={new}", "trainer.max_steps=12")
    train("log_dir=parts", f"lr_scheduler={old}", "trainer.max_steps=6")
    with pytest.warns(UserWarning, match="schedule differs"):
        train("--resume", "parts", f"lr_scheduler={new}", "trainer.max_steps=12")
    assert rates("parts")[-6:] == rates("whole")[6:]


class Overflows(nn.CrossEntropyLoss):
    def forward(self, scores, labels):
        return super().forward(scores, labels) * 100


def test_a_changed_schedule_leaves_out_the_updates_that_fp16_skipped():
    half = ["engine.precision=fp16", f"criterion={__name__}.Overflows"]
    train(*half, "log_dir=whole", f"lr_scheduler={cosine(20)}", "trainer.max_steps=12")
    train(*half, "log_dir=parts", f"lr_scheduler={cosine(9)}", "trainer.max_steps=9")
    with pytest.warns(UserWarning, match="schedule differs"):
        train(*half, "--resume", "parts", f"lr_scheduler={cosine(20)}", "trainer.max_steps=12")
    assert rates("whole")[0] == rates("whole")[2]  # so some were skipped
    assert rates("parts")[9] == rates("whole")[9]


def saved_rate(run):
    newest = max(Path(run, "checkpoints").glob("step-*"))
    return torch.load(newest / "rank-0.pt")["optimizer"]["param_groups"][0]["lr"]


PLATEAU = "{type: ReduceLROnPlateau, factor: 0.5, threshold: 0.9, patience: %d}"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (cosine(12), "null", 0.01),
        (cosine(12), PLATEAU % 9, 0.01),
        (PLATEAU % 0, PLATEAU % 9, 0.01 / 2),  # epochs have 5 steps, and the second was no better
        ("null", "{type: LinearLR, start_factor: 0.5, total_iters: 4}", 0.01 * (0.5 + 2 / 8)),
    ],
    ids=["removed", "to plateau", "more patient", "added"],
)
def test_the_rate_two_steps_after_a_schedule_that_cannot_be_replayed(old, new, expected):
    train("log_dir=run", f"lr_scheduler={old}", "trainer.max_steps=12")
    with pytest.warns(UserWarning, match="schedule differs"):
        train("--resume", "run", f"lr_scheduler={new}", "trainer.max_steps=14")
    assert saved_rate("run") == pytest.approx(expected)
    assert ("lr" in ledger("run")["metrics"]["train"]) == (new != "null")


def test_a_new_schedule_that_is_over_by_the_saved_step_is_refused(capsys):
    train("log_dir=run", "trainer.max_steps=6")
    with pytest.warns(UserWarning, match="schedule differs"):
        assert train("--resume", "run", f"lr_scheduler={one_cycle(3)}") == 2
    assert "ends before step 6" in capsys.readouterr().err


def test_a_schedule_that_is_only_typed_differently_is_the_same(recwarn):
    train("log_dir=run", f"lr_scheduler={cosine(8)}", "trainer.max_steps=2")
    train("--resume", "run", f"lr_scheduler={cosine(8)}", "lr_scheduler.eta_min=0")
    assert not [warning for warning in recwarn if "schedule" in str(warning.message)]


def test_the_saved_setup_keeps_its_text_or_older_checkpoints_would_look_changed():
    train("log_dir=run", "trainer.max_steps=1")
    settings = "[[gamma, 0.8], [last_epoch, 0], [step_size, 3]]"
    assert torch.load("run/checkpoints/step-000001/rank-0.pt")["schedule_setup"] == {
        "LRSchedulerHook.0": f"StepLR False [[[None, None, None, None, None]], {settings}]"
    }


def test_a_scheduler_of_ones_own_may_have_any_plain_state():
    loaded = []
    own = SimpleNamespace(step=lambda: None, state_dict=lambda: 7, load_state_dict=loaded.append)
    fit(1, [LRSchedulerHook(own)])
    fit(2, [LRSchedulerHook(own)], resume="run")
    assert loaded == [7]


def test_a_new_lr_alone_does_not_replace_the_saved_schedule():
    train("log_dir=run", "trainer.max_steps=4")
    with pytest.warns(UserWarning, match="new lr is ignored"):
        train("--resume", "run", "optimizer.lr=1", "trainer.max_steps=6")
    assert saved_rate("run") == pytest.approx(0.01 * 0.8**2)


def test_sigterm_to_the_whole_job_saves_despite_loader_workers():
    long = ["trainer.max_steps=100000", "data.train.size=100000", "data.num_workers=1"]
    command = [sys.executable, "-m", "minitrain", "train", write("c.yaml", CONFIG), *long]
    command.append("trainer.hooks=[{type: CheckpointHook, every: 100000}]")
    options = {"stderr": subprocess.PIPE, "env": environment(), "start_new_session": True}
    with subprocess.Popen(command, **options) as job:
        next(line for line in job.stderr if line.startswith(b"step 1/"))
        os.killpg(job.pid, signal.SIGTERM)
        assert b"--resume" in job.stderr.read()
    assert job.returncode == 143 and len(list(Path("runs/c/checkpoints").iterdir())) == 1


STREAM = ["data.train={type: tests.trainer.parts.Stream, size: 48}", "trainer.epochs=1"]


@pytest.mark.parametrize("kind", ["Stream", "Points"])
@pytest.mark.parametrize("sizes", [(8, 16, 4), (16, 4, 8)])
def test_an_epoch_has_each_sample_once_whatever_the_batch_sizes(kind, sizes, monkeypatch):
    monkeypatch.setenv("LEDGER_LOOKS", "1")
    seen, steps, where = [], 0, ["log_dir=run"]
    for size in sizes:
        steps += 16 // size
        data = f"data.train.type=tests.trainer.parts.{kind}", f"data.batch_size={size}"
        train(*STREAM, *data, *where, f"trainer.max_steps={steps}")
        seen, where = seen + ledger("run")["seen"]["train"]["0"], ["--resume", "run"]
    assert sorted(seen) == list(range(48))


def test_with_no_stride_saved_a_stream_goes_on_in_the_global_generators_order(monkeypatch):
    monkeypatch.setenv("LEDGER_LOOKS", "1")
    train(*STREAM, "device=cpu", "log_dir=run", "trainer.max_steps=2")
    rest = torch.load(file := "run/checkpoints/step-000002/rank-0.pt")
    del rest["stride"]
    torch.save(rest, file)
    torch.set_rng_state(torch.tensor(list(rest["position"][2]["torch"]), dtype=torch.uint8))
    order = torch.randperm(48).tolist()
    for steps in (4, 6):
        train(*STREAM, "device=cpu", "--resume", "run", f"trainer.max_steps={steps}")
        assert ledger("run")["seen"]["train"]["0"] == order[8 * (steps - 2) : 8 * steps]


@pytest.mark.parametrize("in_defaults", [True, False])
def test_each_parameter_group_gets_its_own_changed_settings(in_defaults):
    class Eases(BaseHook):
        def before_train_iter(self, trainer):
            if trainer.states["step"] == 0:
                trainer.engine.optimizer.param_groups[0]["eps"] = 0.5

    def run(lr, decay, **options):
        model, own = nn.Linear(8, 2), {"lr": lr, "weight_decay": decay}
        groups = [{"params": [model.weight], **own}]
        groups += [{"params": [model.bias], "lr": lr / 2, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, **(own if in_defaults else {}))
        trainer = Trainer(Engine(model, optimizer, nn.CrossEntropyLoss()), log_dir="run")
        trainer.fit(DataLoader(Points(8), 8), hooks=[CheckpointHook(), Eases()], **options)
        return [(g["lr"], g["weight_decay"], g["eps"]) for g in optimizer.param_groups]

    run(0.5, 0.1, max_steps=1)
    assert run(0.25, 0.2, max_steps=2, resume="run") == [(0.25, 0.2, 0.5), (0.125, 0, 1e-8)]


def last_rate(factor, **options):
    model = nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    hooks = [CheckpointHook(), LRSchedulerHook(schedule)]
    trainer = Trainer(Engine(model, optimizer, nn.CrossEntropyLoss()), hooks, "run")
    trainer.fit(DataLoader(Points(8), 8), **options)
    return trainer.states["metrics"]["train"]["lr"]


def test_a_schedule_may_compute_with_numpy():
    last_rate(lambda step: numpy.exp2(-step), max_steps=2)
    assert last_rate(lambda step: numpy.exp2(-step), max_steps=3, resume="run") == 2**-2


class RateTable:
    def __init__(self, factors):
        self.factors = factors

    def __call__(self, step):
        return self.factors[step]


def test_a_schedule_may_hold_a_numpy_table():
    factors = numpy.linspace(1, 0, 5)
    last_rate(RateTable(factors), max_steps=2)
    assert last_rate(RateTable(factors), max_steps=4, resume="run") == 1 - 3 / 4


def test_a_change_in_the_middle_of_a_long_table_takes_effect():
    factors = numpy.ones(2000)
    last_rate(RateTable(factors), max_steps=2)
    factors[5] = 0.5
    with pytest.warns(UserWarning, match="schedule differs"):
        assert last_rate(RateTable(factors), max_steps=6, resume="run") == 0.5


@pytest.mark.parametrize(
    "array",
    [
        numpy.arange(6, dtype=numpy.uint32).reshape(2, 3).T[::-1],
        numpy.array(["cat", "dög"]),
        numpy.array(0.5, dtype=numpy.float16),
        numpy.empty((0, 3), dtype=bool),
    ],
    ids=["strided", "text", "scalar", "empty"],
)
def test_a_hook_gets_its_numpy_arrays_back(array):
    loaded = []

    class Sampler(BaseHook):
        def state_dict(self):
            return {"seen": [("first", array)]}

        def load_state_dict(self, state):
            loaded.extend(state["seen"])

    fit(1, [Sampler()])
    assert torch.load("run/checkpoints/step-000001/rank-0.pt", weights_only=True)["hooks"]
    fit(2, [Sampler()], resume="run")
    [(name, own)] = loaded
    numpy.testing.assert_array_equal(own, array, strict=True)
    assert name == "first" and type(own) is numpy.ndarray and own.flags.writeable


def test_a_changed_warm_up_is_not_taken_for_a_changed_lr(recwarn):
    last_rate(lambda step: (step + 1) / 4, max_steps=1)
    assert last_rate(lambda step: (step + 1) / 8, max_steps=3, resume="run") == 3 / 8
    assert not [warning for warning in recwarn if "lr" in str(warning.message)]


def test_the_total_is_right_when_a_finished_epoch_is_followed_by_smaller_batches(capsys):
    train("log_dir=run", "data.batch_size=32", "trainer.max_steps=null", "trainer.epochs=1")
    train("--resume", "run", "data.batch_size=4", "trainer.max_steps=null", "trainer.epochs=2")
    assert "step 12/12" in capsys.readouterr().err  # 37 samples: 2 steps, and then 10


def test_a_tilde_is_the_home_folder_for_a_checkpoint_and_a_report(monkeypatch, tmp_path):
    model = fit(1)
    with MemProfiler(model) as profiler:
        profiler.step()
    monkeypatch.setenv("HOME", str(tmp_path))
    same_weights(load_weights("~/run/checkpoints/step-000001"), model)
    assert profiler.to_file("~/report.json") == tmp_path / "report.json"
    assert main(["export", "run", "--output=~/weights.pt"]) == 0
    same_weights(torch.load(tmp_path / "weights.pt"), model)


class OwnSchedule(BaseHook):
    def after_hook_is_attached(self, trainer):
        optimizer, steps = trainer.engine.optimizer, trainer.states["total_steps"]
        self.scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=steps)

    def after_train_iter(self, trainer, *_):
        self.scheduler.step()

    def state_dict(self):
        return self.scheduler.state_dict()

    def load_state_dict(self, state):
        self.scheduler.load_state_dict(state)


class ListedSchedule(OwnSchedule):
    @property
    def scheduler(self):
        return self.schedulers[0]

    @scheduler.setter
    def scheduler(self, scheduler):
        self.schedulers = [scheduler]


class SecondStage(BaseHook):
    def before_train_iter(self, trainer):
        if trainer.states["step"] == 1:
            old = trainer.engine.optimizer
            trainer.engine.optimizer = type(old)(trainer.engine.model.parameters(), lr=1e-4)
        elif trainer.states["step"] == 2:
            trainer.engine.optimizer.param_groups[0]["lr"] /= 10


def test_an_optimizer_that_a_hook_made_keeps_its_rate_when_the_resume_builds_that_one():
    own = ["lr_scheduler=null", f"trainer.hooks.1={__name__}.SecondStage"]
    train(*own, "log_dir=run", "trainer.max_steps=3", "trainer.hooks.0.every=1")
    train(*own, "--resume", "run", "trainer.max_steps=4", "optimizer.lr=1e-4")
    assert saved_rate("run") == pytest.approx(1e-5)


@pytest.mark.parametrize("replaced", [False, True])
def test_a_schedule_of_an_optimizer_that_was_replaced_gets_a_warning(replaced, recwarn):
    train("trainer.max_steps=3", *[f"trainer.hooks.1={__name__}.SecondStage"] * replaced)
    assert sum("still sets the old one's rate" in str(own.message) for own in recwarn) == replaced


@pytest.mark.parametrize("hook", ["OwnSchedule", "ListedSchedule", "SecondStage"])
def test_a_scheduler_or_optimizer_that_a_hook_makes_resumes_at_its_rate(hook):
    own = ["lr_scheduler=null", "trainer.max_steps=9", f"trainer.hooks.1={__name__}.{hook}"]
    train(*own, "log_dir=whole")
    shutil.copytree("whole", "parts", ignore=shutil.ignore_patterns("step-000009"))
    train(*own, "--resume", "parts")
    same_weights(load_weights("whole"), load_weights("parts"))


class Counter(BaseOpHook):
    updates = 0

    def post_iter(self):
        self.updates += 1
        Path("updates").write_text(str(self.updates))

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]


class CountingModule(Counter, torch.nn.Module):
    pass


class GrowingBank(BaseOpHook, torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.ones(1))

    def post_iter(self):
        self.bank = torch.ones(len(self.bank) + 1)

    def state_dict(self):
        return super().state_dict()

    def load_state_dict(self, state):
        super().load_state_dict(state)


def test_a_module_that_refuses_its_own_state_does_not_stop_a_resume():
    own = f"engine.ophooks=[{__name__}.GrowingBank]"
    train(own, "log_dir=run", "trainer.max_steps=2")
    with pytest.warns(UserWarning, match="GrowingBank is not restored whole"):
        train(own, "--resume", "run", "trainer.max_steps=3")


@pytest.mark.parametrize("ophook", ["Counter", "CountingModule"])
def test_an_ophooks_state_is_saved(ophook):
    own = f"engine.ophooks=[{__name__}.{ophook}]"
    train(own, "log_dir=run", "trainer.max_steps=4")
    train(own, "--resume", "run", "trainer.max_steps=9")
    assert Path("updates").read_text() == "9"


@pytest.mark.parametrize(("shuffle", "epochs"), [("true", [0, 1, 2]), ("false", [0, 0, 0])])
def test_a_stream_is_told_each_epoch_and_a_resumed_one_too(shuffle, epochs, monkeypatch):
    monkeypatch.setenv("LEDGER_LOOKS", "1")
    own = ["data.train={type: tests.trainer.parts.ByEpoch, size: 16}", f"data.shuffle={shuffle}"]
    train(*own, "log_dir=run", "trainer.max_steps=3")
    train(*own, "--resume", "run", "trainer.max_steps=6")
    orders = [numpy.random.default_rng(epoch).permutation(16).tolist() for epoch in epochs]
    assert ledger("run")["seen"]["train"] == {"1": orders[1][8:], "2": orders[2]}


class Understated(Stream):
    """As when each of several workers ends on a short batch."""

    def __len__(self):
        return 8


def test_a_stop_past_the_total_that_a_streams_length_gives_resumes_inside_its_epoch():
    own = [f"data.train={{type: {__name__}.Understated, size: 37}}", "trainer.epochs=1"]
    train(*own, "log_dir=whole")
    train(*own, "log_dir=parts", "trainer.max_steps=4")
    train(*own, "--resume", "parts")
    same_weights(load_weights("whole"), load_weights("parts"))


def test_a_run_that_starts_again_with_no_profiler_charts_each_step_once():
    for _ in range(2):
        own = ["profiler.enabled=false", "trainer.hooks=[]", "trainer.max_steps=3"]
        train(*own, "log_dir=run", "--resume", "run")
    assert [e.step for e in EventAccumulator("run").Reload().Scalars("train/loss")] == [0, 1, 2]
