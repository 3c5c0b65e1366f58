import re
import runpy

import pytest
import torch

from minitrain.cli import main
from minitrain.zoo import TextDataset
from tests.helpers import ROOT, kinds, python, report, scalars, train_steps, write

GROWTH = {"leak", "process_growth", "reference_cycle"}


def test_the_demo_learns_and_ends_with_a_report():
    printed = python("-m", "minitrain", "train", ROOT / "configs/gpt.yaml").stdout
    losses = scalars("runs/gpt", "train/loss")
    assert losses[0] > 5 and max(losses[-10:]) < 3.2
    assert "Peak " in printed and "tensorboard --logdir runs/gpt" in printed
    assert max(map(len, printed.splitlines())) <= 80
    assert kinds(report("runs/gpt")) == []


def test_the_digits_config_passes_95_percent():
    assert main(["train", str(ROOT / "configs/digits.yaml")]) == 0
    assert scalars("runs/digits", "test/accuracy")[-1] > 0.95
    assert not GROWTH & set(kinds(report("runs/digits")))


def test_distilgpt2s_peak_includes_its_mapped_weights():
    shorter = ["trainer.max_steps=3", "data.train.length=16"]
    python("-m", "minitrain", "train", ROOT / "configs/distilgpt2.yaml", *shorter)
    result, weights = report("runs/distilgpt2"), 81_912_576 * 4
    assert result["trace"]["categories"]["parameters"] == pytest.approx(weights, rel=0.02)
    assert result["steps"][0]["phases"]["data"]["peak_bytes"] >= weights
    assert result["peak_bytes"] == result["trace"]["peak_bytes"] >= 4 * weights
    assert not GROWTH & set(kinds(result))


@pytest.mark.parametrize(
    ("name", "words"),
    [("hook", "stopping"), ("ophook", "Largest output"), ("schedule", "Blanking 10%")],
)
def test_each_custom_part_runs_from_its_config(name, words, capsys):
    assert main(["train", str(ROOT / f"examples/custom_{name}.yaml")]) == 0
    assert words in capsys.readouterr().out
    result = report(f"runs/custom_{name}")
    assert 0 < len(train_steps(result)) < 200 and not GROWTH & set(kinds(result))


def run_example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return " ".join(capsys.readouterr().out.split())


def line_with(name, text):
    lines = (ROOT / "examples" / name).read_text().splitlines()
    return f"{name}:{next(n for n, line in enumerate(lines, 1) if text in line)}"


def test_the_plain_loop(capsys, device):
    assert "finished, 20 steps" in run_example("plain_loop.py", capsys)
    assert kinds(report("runs/plain_loop")) == []


def test_the_upcast_example_names_the_hook_and_shows_the_lower_peak(capsys, device):
    printed = run_example("upcast.py", capsys)
    before, after = report("runs/WeightNorm"), report("runs/LeanWeightNorm")
    (finding,) = before["findings"]
    assert finding["source"].endswith(line_with("upcast.py", ".float()"))
    assert finding["bytes"] == 2 * before["trace"]["categories"]["parameters"]
    assert "in WeightNorm" in finding["message"] and kinds(after) == []
    assert re.search(r"corrected hook: .* Peak .* -> .*\(-\d\d", printed)


def test_the_leak_example_names_the_list_and_shows_the_lower_peak(capsys, device):
    printed = run_example("leak.py", capsys)
    (finding,) = report("runs/KeepOutputs")["findings"]
    assert finding["source"].endswith(line_with("leak.py", "= output.softmax"))
    assert "the list KeepOutputs.seen" in printed and kinds(report("runs/KeepCopies")) == []
    assert re.search(r"corrected hook: .* Peak .* -> .*\(-\d\d", printed)


def test_text_saved_on_windows_gives_the_same_samples():
    text = "naïve line\n" * 9
    clean = TextDataset(write("a.txt", text), length=8)
    windows = TextDataset(write("b.txt", "\ufeff" + text.replace("\n", "\r\n")), length=8)
    assert bytes(torch.cat([inputs for inputs, _ in clean]).tolist()) == text.encode()[:104]
    torch.testing.assert_close(list(windows), list(clean))
