"""A job that is stopped and started again, as a cluster's scheduler does it."""

import gc
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing import plugin_event_accumulator

from minitrain.cli import main
from minitrain.profiler.run.folder import RunFolder
from minitrain.profiler.views.event_file import EventFile
from minitrain.trainer import load_weights
from minitrain.trainer.hooks import BaseHook
from tests.helpers import (
    MIB,
    environment,
    heeding_modes,
    kinds,
    report,
    same_weights,
    train_steps,
    write,
)
from tests.trainer.parts import CONFIG


def train(*overrides):
    gc.collect()
    return main(["train", write("c.yaml", CONFIG), "log_dir=run", *overrides])


def charted_steps():
    charts = plugin_event_accumulator.EventAccumulator("run").Reload()
    return [[own.step for own in charts.Tensors(tag)] for tag in ("memory/peak_MiB", "train/loss")]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A job that is alive but stands still in step 7, after its checkpoint of step 6."""
    folder = tmp_path_factory.mktemp("stopped")
    halt = "trainer.hooks.1={type: tests.trainer.parts.Trouble, step: 7, sends: SIGSTOP}"
    command = ["train", write(folder / "c.yaml", CONFIG), f"log_dir={folder}/run", halt]
    job = subprocess.Popen([sys.executable, "-m", "minitrain", *command], env=environment())
    assert os.WIFSTOPPED(os.waitpid(job.pid, os.WUNTRACED)[1])
    yield folder / "run"
    job.send_signal(signal.SIGKILL)
    job.wait()


def test_a_run_that_another_job_is_writing_is_refused(stopped, capsys):
    assert train("--resume", str(stopped)) == 2
    assert "Another job is still training" in capsys.readouterr().err
    assert len(train_steps(report(stopped))) == 7


def test_a_copy_of_it_resumes_and_charts_each_step_once(stopped):
    shutil.copytree(stopped, "run")
    assert train("--resume", "run") == 0  # in a process that began before that job did
    assert charted_steps() == [list(range(20))] * 2


def test_a_read_only_run_is_refused_before_work_is_lost():
    train("trainer.max_steps=3")
    Path("run").chmod(0o555)
    result = heeding_modes("train", "c.yaml", "--resume", "run")
    assert result.returncode == 2 and "Cannot save checkpoints in run" in result.stderr
    assert len(train_steps(report("run"))) == 4


def test_an_empty_resume_starts_a_new_run():
    train("log_dir=other", "trainer.max_steps=3")
    assert train("--resume", "", "trainer.max_steps=4") == 0
    assert [step["step"] for step in train_steps(report("run"))] == [0, 1, 2, 3]


def test_changed_settings_are_saved_once_they_take_effect():
    train("trainer.max_steps=3")
    assert train("--resume", "run", "model.width=16") == 2
    for _ in range(2):
        train("--resume", "run", "trainer.max_steps=6", "data.batch_size=4")
    (later,) = Path("run").glob("config-*")
    sizes = [yaml.safe_load(f.read_text())["data"] for f in (Path("run/config.yaml"), later)]
    assert later.name == "config-from-step-000003.yaml"
    assert [own["batch_size"] for own in sizes] == [8, 4]


def test_a_change_is_judged_against_the_config_of_the_highest_step():
    train("trainer.max_steps=3")
    same = Path("run/config.yaml").read_text()
    write("run/config-from-step-900000.yaml", "seed: 1")
    write("run/config-from-step-1000000.yaml", same.replace("\n", "\r\n"))
    train("trainer.max_steps=3", "--resume", "run")
    assert len(list(Path("run").glob("config-*"))) == 2


def test_the_report_tells_of_steps_that_ran_with_the_profiler_off():
    train("trainer.max_steps=3")
    train("--resume", "run", "profiler.enabled=false")
    result = report("run")
    assert not result["incomplete"] and len(train_steps(result)) == 3
    assert "resumed at step 3 with the profiler off" in result["notes"][0]


class StopsAndZeroes(BaseHook):
    def after_train_epoch(self, trainer):
        trainer.should_stop = True

    def after_train(self, trainer):
        torch.nn.init.zeros_(trainer.engine.model.last.bias)


@pytest.mark.parametrize("every", [3, 5])
def test_an_early_stop_saves_the_weights_that_its_hook_leaves(every):
    train(f"trainer.hooks.0.every={every}", f"trainer.hooks.1={__name__}.StopsAndZeroes")
    assert len(train_steps(report("run"))) == 5
    assert not load_weights("run")["last.bias"].any()


class Leaks(BaseHook):
    def before_train(self, trainer):
        self.seen = []

    def after_train_iter(self, trainer, *_):
        self.seen.append(torch.ones(MIB // 4, device=trainer.engine.device))


@pytest.mark.parametrize("warmup", [0, 2])
def test_a_leak_stands_until_enough_steps_have_run_without_it(warmup):
    own = [f"profiler.warmup={warmup}", f"trainer.hooks.1={__name__}.Leaks"]
    own.append("device=cpu")  # beside cuBLAS's workspaces, this leak would not be notable
    train(*own)
    train(*own, "--resume", "run", "trainer.max_steps=22")
    (finding,) = report("run")["findings"]
    assert (finding["kind"], finding["bytes"]) == ("leak", MIB)
    assert "Leaks.seen" in finding["message"] and "resume at step 20" in finding["message"]
    train(own[0], own[2], "--resume", "run", "trainer.max_steps=40")
    assert kinds(report("run")) == []


class GathersLosses(Leaks):
    def after_train_iter(self, trainer, output, label, loss):
        self.seen.append(loss)

    def after_train(self, trainer):
        self.seen.clear()


def test_starting_a_finished_run_again_finds_no_leak():
    for resume in ("", "run"):
        train(f"trainer.hooks.1={__name__}.GathersLosses", "--resume", resume)
        assert kinds(report("run")) == []


def test_a_killed_runs_trend_is_that_of_its_last_process(capsys):
    leaks = f"trainer.hooks.1={__name__}.Leaks"
    train(leaks, "device=cpu")
    train(leaks, "device=cpu", "--resume", "run", "trainer.max_steps=26")
    steps = Path("run/rank-0/steps.jsonl")
    *lines, _end = steps.read_text().splitlines(keepends=True)
    steps.write_text("".join(lines).replace(f'"pid":{os.getpid()}', f'"pid":{2**30}'))
    capsys.readouterr()
    main(["show", "run"])
    printed = " ".join(capsys.readouterr().out.split())
    sizes = re.search(r"its last 4 steps: tensors went from (.+?) MiB to (.+?) MiB", printed)
    assert float(sizes[2]) - float(sizes[1]) == pytest.approx(3)


def test_a_resume_in_the_same_process_charts_each_step_once():
    assert train("trainer.max_steps=8") == 0
    shutil.rmtree("run/checkpoints/step-000008")
    train("--resume", "run", "trainer.max_steps=10")
    assert charted_steps() == [list(range(10))] * 2


def test_one_command_starts_a_run_and_resumes_it(capsys):
    assert train("--resume", "mistyped") == 2
    for steps in (3, 6):
        assert train("--resume", "run", f"trainer.max_steps={steps}") == 0
    assert "Resuming from" in capsys.readouterr().err
    train("log_dir=whole", "trainer.max_steps=6")
    same_weights(load_weights("run"), load_weights("whole"))
    assert "max_steps: 3" in Path("run/config.yaml").read_text()


def test_without_profiles_the_newest_run_is_the_one_that_saved_last(capsys):
    off = ["profiler.enabled=false", "trainer.max_steps=3"]
    for name in ("main", "smoke"):
        train(*off, f"log_dir=runs/{name}")
    train(*off, "log_dir=runs/main", "trainer.max_steps=6", "--resume", "runs/main")
    shutil.rmtree("runs/smoke/checkpoints/step-000003")  # which is no sign of life
    assert main(["export", "runs", "-o", "weights.pt"]) == 0
    assert "Exporting runs/main/checkpoints/step-000006" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ending", "ours"), [("a.b.7", True), ("node1.7", True), ("node1.7.0", False), ("node1", False)]
)
def test_a_resumed_event_file_sorts_after_minitrains_own_alone(ending, ours):
    other = write(f"events.out.tfevents.9000000000.{ending}", "")
    EventFile(RunFolder(Path.cwd()), resumed_at=1)
    assert (max(os.listdir()) != other) == ours
