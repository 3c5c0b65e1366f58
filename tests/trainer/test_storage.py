"""Runs and checkpoints on disks that fill, and in folders that people and cleaners change."""

import errno
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from minitrain.cli import main
from minitrain.engine import Engine
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import BaseHook, CheckpointHook, MemTraceHook
from tests.helpers import heeding_modes, report, write
from tests.trainer.parts import CONFIG


class After(BaseHook):
    """Calls `action` once that many steps are done."""

    def __init__(self, steps, action):
        super().__init__()
        self.steps, self.action = steps, action

    def between_steps(self, trainer):
        if trainer.states["step"] == self.steps:
            self.action()


def fit(steps, *hooks, log_dir="run", resume=None):
    model = nn.Linear(256, 256)
    engine = Engine(model, torch.optim.SGD(model.parameters()), nn.MSELoss())
    trainer = Trainer(engine, hooks, log_dir)
    trainer.fit([(torch.ones(2, 256), torch.ones(2, 256))] * 99, max_steps=steps, resume=resume)
    return trainer


def train(*overrides):
    return main(["train", write("c.yaml", CONFIG), "log_dir=run", *overrides])


def saved(run="run"):
    return sorted(os.listdir(Path(run, "checkpoints")))


@pytest.fixture
def room():
    """A function that lets files grow to so many bytes. With none, it gives all the room back."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(size=before[0]):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))

    yield limit
    limit()


def test_scalars_go_on_once_a_full_disk_has_room_again(room):
    def fill():
        room(next(Path("run").glob("events*")).stat().st_size + 50)

    with pytest.warns(UserWarning, match="the run is incomplete"):
        fit(9, MemTraceHook(refreshrate=1, trace=[]), After(3, fill), After(5, room))
    points = EventAccumulator("run").Reload().Scalars("memory/peak_MiB")
    assert [point.step for point in points] == [0, 1, 2, 5, 6, 7, 8]


@pytest.mark.parametrize("size", [100, 100_000], ids=["in the rest", "in the weights"])
def test_a_disk_that_fills_in_a_save_is_named_and_gets_its_room_back(room, size):
    with pytest.raises(OSError, match=r"Cannot save a checkpoint in .*run") as failure:
        fit(4, CheckpointHook(every=2), After(3, lambda: room(size)))
    room()
    assert os.strerror(errno.EFBIG) in str(failure.value) and saved() == ["step-000002"]


def test_the_checkpoints_of_a_run_that_was_deleted_as_it_trained_are_not_anothers():
    with pytest.warns(UserWarning, match="run was moved or deleted"):
        fit(6, CheckpointHook(every=2, keep=1), After(3, lambda: shutil.rmtree("run")))
    assert fit(2, CheckpointHook(keep=1)).log_dir.name == "run-2"
    assert (saved("run"), saved("run-2")) == (["step-000006"], ["step-000002"])
    assert fit(7, resume="run").states["step"] == 7


def test_a_later_checkpoint_does_not_push_out_the_one_just_saved():
    fit(9, CheckpointHook(), log_dir="other")
    fit(
        2,
        CheckpointHook(keep=1),
        After(1, lambda: os.rename("other/checkpoints", "run/checkpoints")),
    )
    assert saved() == ["step-000002", "step-000009"]


def test_a_requeued_job_goes_on_after_a_cleaner_took_the_marker(capsys):
    train("trainer.max_steps=3")
    os.remove("run/run.json")
    assert main(["show", "."]) == 0
    assert train("trainer.max_steps=5", "--resume", "run") == 0
    assert "Resuming from" in capsys.readouterr().err and len(report("run")["steps"]) == 5
    train("trainer.max_steps=1")
    assert len(report("run-2")["steps"]) == 1


def test_checkpoints_that_were_copied_beside_the_runs_do_not_hide_them():
    train("trainer.max_steps=3")
    shutil.copytree("run/checkpoints", "checkpoints")
    assert main(["show", "."]) == 0


def test_a_checkpoint_that_was_moved_and_linked_is_kept():
    def move():
        os.rename("run/checkpoints/step-000001", "kept")
        os.symlink(os.path.abspath("kept"), "run/checkpoints/step-000001")

    fit(5, CheckpointHook(every=1, keep=2), After(2, move))
    assert saved() == ["step-000001", "step-000004", "step-000005"]


def test_checkpoints_on_a_disk_that_is_not_mounted_are_not_taken_for_none(capsys):
    train("trainer.max_steps=3")
    shutil.rmtree("run/checkpoints")
    os.symlink("/unmounted", "run/checkpoints")
    assert train("--resume", "run") == main(["export", "run", "-o", "weights.pt"]) == 2
    assert capsys.readouterr().err.count("run/checkpoints: No such file") == 2
    assert len(report("run")["steps"]) == 3


def test_export_names_its_checkpoint(capsys):
    fit(3, CheckpointHook())
    main(["export", "run", "-o", "weights.pt"])
    assert "run/checkpoints/step-000003" in capsys.readouterr().err


@pytest.mark.parametrize("log_dir", ["s3://bucket/run", "$SCRATCH/run", "runs/${JOB}"])
def test_a_url_or_a_variable_does_not_silently_become_a_local_folder(log_dir):
    with pytest.warns(UserWarning, match="takes no URL or .VARIABLE"):
        fit(1, log_dir=log_dir)


def test_the_command_to_resume_can_be_pasted(capsys):
    with pytest.raises(KeyboardInterrupt):
        fit(
            3,
            CheckpointHook(),
            After(1, lambda: signal.raise_signal(signal.SIGINT)),
            log_dir="my run",
        )
    assert "--resume 'my run'" in capsys.readouterr().err


def test_a_run_of_links_says_so(capsys):
    fit(1, MemTraceHook())
    shutil.copytree(Path("run").absolute(), "links", copy_function=os.symlink)
    assert main(["show", "links"]) == 2
    assert "steps.jsonl: a link leads outside" in capsys.readouterr().err


@pytest.mark.parametrize(
    "private", ["runs", "runs/a", "runs/a/rank-0", "runs/a/rank-0/steps.jsonl"]
)
def test_another_users_run_is_not_called_damaged(private):
    fit(1, MemTraceHook(), log_dir="runs/a")
    os.chmod(private, 0)
    shown = heeding_modes("show", "runs/a")
    os.chmod(private, 0o700)
    assert shown.returncode == 2 and shown.stderr.endswith(": Permission denied.\n")


def test_a_protected_checkpoint_is_kept_and_one_that_cannot_be_deleted_ends_nothing():
    hook = "trainer.hooks=[{type: CheckpointHook, every: 1, keep: 2}]"
    train(hook, "trainer.max_steps=2")
    os.chmod("run/checkpoints/step-000001", 0o555)
    Path("run/checkpoints/step-000002/samples").mkdir()
    write("run/checkpoints/step-000002/samples/a.txt", "")
    os.chmod("run/checkpoints/step-000002/samples", 0o555)
    resumed = heeding_modes("train", "c.yaml", hook, "trainer.max_steps=6", "--resume", "run")
    assert resumed.returncode == 0 and "Cannot delete" in resumed.stderr
    assert saved()[1:] == ["step-000001", "step-000005", "step-000006"]


def test_a_checkpoint_is_on_the_disk_before_the_one_that_it_replaces_goes(monkeypatch):
    fit(1, CheckpointHook(keep=1))
    folder, synced, fsync = Path("run/checkpoints").resolve(), {}, os.fsync

    def noting(descriptor):
        synced[os.fstat(descriptor).st_ino] = saved()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    fit(2, CheckpointHook(keep=1), resume="run")
    (newest,) = folder.iterdir()
    for path in (newest, *newest.iterdir()):
        assert synced[path.stat().st_ino] == [".saving", "step-000001"]
    assert synced[folder.stat().st_ino] == ["step-000001", "step-000002"]
