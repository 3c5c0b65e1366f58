import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from minitrain.cli import main
from minitrain.sizes import format_size
from tests.helpers import MIB, ROOT, TOY, environment, python, report, train_steps, write


def train(*overrides):
    assert main(["train", write("toy.yaml", TOY), *overrides]) == 0


def test_a_new_run_never_overwrites_and_show_takes_the_newest(capsys):
    train()
    train("trainer.max_steps=3")
    assert "runs/toy-2" in capsys.readouterr().err
    assert main(["show", "runs", "--json"]) == 0
    printed = capsys.readouterr()
    assert "runs/toy-2" in printed.err
    assert (len(json.loads(printed.out)["steps"]), len(report("runs/toy")["steps"])) == (3, 4)


def test_scalars_in_the_event_file_match_the_run_folder():
    schedule = "lr_scheduler={type: StepLR, step_size: 1, gamma: 0.5}"
    train("trainer.max_steps=13", "data.test={type: tests.helpers.blobs}", schedule)
    events, result = EventAccumulator("runs/toy").Reload(), report("runs/toy")
    for tag in ("peak", "end", "process"):
        expected = {s["step"]: s[f"{tag}_bytes"] / MIB for s in train_steps(result)}
        assert {e.step: e.value for e in events.Scalars(f"memory/{tag}_MiB")} == pytest.approx(
            expected
        )
    rates = [event.value for event in events.Scalars("train/lr")]
    assert rates == pytest.approx([0.001 / 2**step for step in range(13)])
    for tag in ("test/loss", "memory/test_peak_MiB"):
        assert [event.step for event in events.Scalars(tag)] == [3, 7, 11, 12]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("show nowhere", "not a folder"),
        ("show empty", "holds no run"),
        ("show runs/toy --step 3", "Traced steps: 0, 2"),
        ("show runs/toy --rank 1", "no rank 1"),
        ("show runs/toy --step x", "--step"),
        ("diff runs/toy runs/toy --fail-above lots", "a share such as 2%"),
        ("export runs/toy -o w.pt", "no checkpoint"),
        ("train gone.yaml", "Cannot read"),
        ("train toy.yaml --resume empty", "holds no run"),
        ("train toy.yaml --resume runs/toy/rank-0", "own folder: runs/toy"),
        ("report runs/toy -o empty", "Cannot write empty"),
        ("", "COMMAND"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_2(command, words, capsys):
    train()
    Path("empty").mkdir()
    capsys.readouterr()
    assert main(command.split()) == 2
    printed = capsys.readouterr()
    assert words in printed.err and len(printed.err.splitlines()) == 1 and not printed.out


SMALL_DISK = """
import resource, sys
from minitrain.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("command", ["report", "export"])
def test_an_output_that_cannot_be_written_whole_leaves_the_old_one(command):
    train("trainer.hooks=[CheckpointHook]", "model.out_features=4096")
    Path("out").mkdir()
    write("out/old", "precious")
    failed = python("-c", SMALL_DISK, command, "runs", "-o", "out/old", check=False)
    assert failed.returncode == 2 and "Cannot write out/old: File too large." in failed.stderr
    assert "The newest run in runs is runs/toy." in failed.stderr
    assert os.listdir("out") == ["old"] and Path("out/old").read_text() == "precious"


def test_an_output_goes_through_a_link_keeps_its_mode_and_may_be_a_pipe():
    train()
    Path(write("old.html", "")).chmod(0o600)
    Path("link.html").symlink_to("old.html")
    assert main(["report", "runs/toy", "-o", "old.html"]) == 0
    os.link(write("twin.html", ""), "hard.html")
    for name in ("link.html", "hard.html"):
        assert main(["report", "runs/toy", "-o", name]) == 0
    assert Path("twin.html").read_text() == Path("old.html").read_text()
    assert Path("link.html").is_symlink() and Path("old.html").stat().st_mode & 0o777 == 0o600
    piped = python("-m", "minitrain", "report", "runs/toy", "-o", "/dev/stdout").stdout
    assert piped.startswith(Path("old.html").read_text())


def test_with_the_profiler_off_there_is_training_and_no_report(capsys):
    train("profiler.enabled=false")
    assert "step 4/4" in capsys.readouterr().err
    assert main(["show", "runs/toy"]) == 2
    assert "the profiler was off" in capsys.readouterr().err


def test_diff_gates_on_growth_and_names_the_module_and_line(capsys):
    gpt = ["train", str(ROOT / "configs/gpt.yaml"), "trainer.max_steps=3", "data.test=null"]
    main([*gpt, "model.layers=1", "log_dir=small", "data.batch_size=4"])
    main([*gpt, "model.layers=1", "log_dir=large", "data.batch_size=8"])
    capsys.readouterr()
    grown = report("large")["peak_bytes"] - report("small")["peak_bytes"]
    assert main(["diff", "small", "large", "--fail-above", "2%"]) == 1
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert "module that grew most: h.0.mlp" in verdict and "zoo/gpt.py:" in verdict
    assert main(["diff", "small", "large", "--fail-above", str(grown - 1)]) == 1
    assert main(["diff", "small", "large", "--fail-above", str(grown)]) == 0
    assert main(["diff", "large", "small", "--fail-above", "0%"]) == 0
    capsys.readouterr()
    main(["diff", "small", "large", "--json"])
    changes = json.loads(capsys.readouterr().out)
    for group in ("modules", "categories", "sources"):
        sizes = [row["change"] for row in changes[group]]
        assert sum(sizes) == grown and sizes == sorted(sizes, key=lambda size: -abs(size))


def test_reading_a_run_never_imports_torch():
    train()
    code = """
import sys
from minitrain.cli import main
for command in ("show runs", "show runs --json", "diff runs runs"):
    assert main(command.split()) == 0
assert "torch" not in sys.modules
"""
    assert "Peak" in python("-c", code).stdout


@pytest.mark.parametrize("columns", [120, 80])
def test_a_terminal_gets_a_bar_with_loss_peak_and_if_it_fits_throughput(columns):
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", str(columns), "rows", "40"], stdin=theirs, check=True)
    command = [sys.executable, "-m", "minitrain", "train", write("toy.yaml", TOY)]
    command.append("trainer.hooks=[AccuracyHook]")
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment(), check=True)
    last = os.read(ours, 2**16).decode().strip().split("\r")[-1]
    os.close(ours), os.close(theirs)
    assert all(word in last for word in ("100%|", "4/4", "loss", "accuracy", "peak", "B]"))
    assert ("samples/s" in last) == (columns == 120)


def test_an_evaluations_line_has_its_highest_peak_and_not_its_last(capsys):
    test = "data.test={type: tests.helpers.blobs, size: 65}"
    wide = "model.out_features=8192"
    main(["train", write("toy.yaml", TOY), test, wide, "data.batch_size=64", "trainer.max_steps=1"])
    full, short = (s["peak_bytes"] for s in report("runs/toy")["steps"] if s["mode"] == "test")
    (line,) = (own for own in capsys.readouterr().err.splitlines() if own.startswith("test after"))
    assert format_size(short) != format_size(full) and line.endswith(f"peak {format_size(full)}")


def test_a_name_that_the_terminal_cannot_encode_is_spelt_out():
    main(["train", write("toy.yaml", TOY), "log_dir=\u6a21\u578b"])
    shown = python("-m", "minitrain", "show", "\u6a21\u578b", PYTHONIOENCODING="cp1252")
    assert shown.stdout.startswith(r"\u6a21\u578b: finished")


def test_a_broken_pipe_is_quiet_only_if_it_is_the_output():
    train()
    ours, theirs = os.pipe()
    os.close(ours)
    command = [sys.executable, "-u", "-m", "minitrain", "show", "runs/toy", "--json"]
    shown = subprocess.run(command, stdout=theirs, stderr=subprocess.PIPE, env=environment())
    assert (shown.returncode, shown.stderr) == (141, b"")
    write("piping.py", f"import os; os.write({theirs}, b'frame')")
    with pytest.raises(BrokenPipeError):
        main(["train", "toy.yaml", "imports=[piping.py]"])
    os.close(theirs)


def test_show_with_test_alone_picks_an_evaluations_trace(capsys):
    test = "data.test={type: tests.helpers.blobs, size: 8}"
    assert main(["train", write("c.yaml", TOY), test, "log_dir=run"]) == 0
    for flags, mode in (([], "train"), (["--test"], "test")):
        capsys.readouterr()
        assert main(["show", "run", "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["trace"]["mode"] == mode
