"""What has been released keeps working.

`format-1` and `python.txt` were written by the first release. Add to them, and never regenerate
them: they stand for the files and programs that users already have.
"""

import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import pytest

from minitrain.cli import main
from minitrain.trainer import load_weights
from tests.helpers import python, report, same_weights, train_steps

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _files():
    shutil.copytree(HERE / "format-1", ".", dirs_exist_ok=True)


def within(old, new):
    """`new`, without the keys that have been added since `old`."""
    if isinstance(old, dict):
        return {key: within(value, new[key]) for key, value in old.items()}
    if isinstance(old, list):
        return [within(*pair) for pair in zip(old, new, strict=True)]
    return new


@pytest.mark.parametrize(
    ("saved", "command"),
    [
        ("finished", "show finished"),
        ("out-of-memory", "show out-of-memory"),
        ("diff", "diff finished out-of-memory"),
    ],
)
def test_released_runs_give_the_json_that_they_gave(saved, command, capsys):
    assert main([*command.split(), "--json"]) == 0
    old = json.loads(Path(f"{saved}.json").read_text())
    assert within(old, json.loads(capsys.readouterr().out)) == old
    assert main(command.split()) == 0
    assert main(["report", command.split()[1], "-o", "report.html"]) == 0


def test_an_estimate_has_the_released_keys(capsys):
    assert main(["estimate", "c.yaml", "--json", "--fit", "1MiB"]) == 0
    old, new = json.loads(Path("estimate.json").read_text()), json.loads(capsys.readouterr().out)
    for part in (lambda own: own, lambda own: own["trace"], lambda own: own["what_if"][0]):
        assert part(old).keys() <= part(new).keys()


def test_a_released_checkpoint_resumes_to_the_weights_of_an_unbroken_run():
    command = ("-m", "minitrain", "train", "c.yaml", "trainer.max_steps=20")
    python(*command, "--resume", "finished")
    python(*command, "log_dir=unbroken")
    # Not to the bit: the first 12 steps ran on another processor.
    same_weights(load_weights("finished"), load_weights("unbroken"), rtol=1e-4, atol=1e-5)
    assert [step["step"] for step in train_steps(report("finished"))] == list(range(20))


def test_released_names_take_the_released_arguments():
    for line in (HERE / "python.txt").read_text().splitlines():
        name, bracket, arguments = line.partition("(")
        found = pkgutil.resolve_name(f"minitrain.{name}")
        if bracket:
            old = inspect.signature(eval(f"lambda {arguments[:-1]}: None")).parameters.values()
            new = [p for p in inspect.signature(found).parameters.values() if p.name != "self"]
            kept = [(p.name, p.kind, p.default) for p in new[: len(old)]]
            assert kept == [(p.name, p.kind, p.default) for p in old], name
            assert all(p.default is not p.empty for p in new[len(old) :]), name
