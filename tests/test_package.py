"""The package as users install it: from a wheel and from a git URL, outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, write

CONFIG = """\
model: {type: GPT, layers: 1, width: 16}
criterion: CrossEntropyLoss
optimizer: AdamW
data: {train: {type: TextDataset, length: 8}}
trainer: {max_steps: 3}
"""
PLUGIN = """
import sys
from importlib.metadata import entry_points
(point,) = [p for p in entry_points(group="tensorboard_plugins") if "minitrain" in p.value]
point.load()
assert "torch" not in sys.modules
print(sys.modules["minitrain"].__file__)
"""


def run(*command):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_from_an_installed_package(source, tmp_path):
    shutil.copytree(ROOT / "minitrain", "project/minitrain", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, "project")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python = tmp_path / "env/bin/python"
    # The dependencies, and pip, are borrowed. A plain path does not bring the editable install.
    packages = next(Path("env/lib").glob("*/site-packages"))
    write(packages / "borrowed.pth", "\n".join(site.getsitepackages()))
    pip, options = (python, "-m", "pip"), ("--no-deps", "--no-build-isolation")
    if source == "wheel":
        run(*pip, "wheel", *options, "./project")
        (target,) = Path().glob("minitrain-*.whl")
    else:
        git = ("git", "-C", "project", "-c", "user.name=test", "-c", "user.email=test@localhost")
        for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
            run(*git, *command)
        target = f"git+{(tmp_path / 'project').as_uri()}"
    run(*pip, "install", *options, "--ignore-installed", target)
    shutil.rmtree("project")

    printed = run("env/bin/minitrain", "train", write("c.yaml", CONFIG))
    assert "Peak " in printed and "traced steps only" not in printed
    run("env/bin/minitrain", "report", "runs", "-o", "report.html")
    assert "page/timeline.js" in Path("report.html").read_text()
    assert Path(run(python, "-c", PLUGIN).strip()).is_relative_to(tmp_path / "env")
