"""In a real Jupyter kernel, where errors end nothing and code has no file."""

import json
import os
import re
import tempfile

import pytest
from jupyter_client import KernelManager

from minitrain.cli import main
from tests.helpers import MIB, environment, report

MODEL = """\
import gc, os, torch
from minitrain.profiler import MemProfiler

model = torch.nn.Linear(256, 256, bias=False)

def train(profiler, steps, rows=1024):
    for _ in range(steps):
        scores = model(torch.ones(rows, 256))
        scores.exp().sum().backward()
        profiler.step()
"""


class Notebook:
    def __init__(self, client):
        self.client, self.count, self.kinds = client, 0, []

    def run(self, cell, error=None):
        """What the cell printed, on one line."""
        messages = []
        reply = self.client.execute_interactive(
            cell, output_hook=messages.append, stop_on_error=False, timeout=200
        )["content"]
        assert reply.get("ename") == error, reply
        self.count, self.kinds = reply["execution_count"], [m["msg_type"] for m in messages]
        text = "".join(message["content"].get("text", "") for message in messages)
        return " ".join(re.sub(r"\x1b\[[\d;]*m", "", text).split())


@pytest.fixture(scope="module")
def _kernel():
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        manager = KernelManager(transport="ipc", ip=f"{folder}/kernel")
        manager.start_kernel(env=environment(IPYTHONDIR=folder))
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(200)
        yield Notebook(client)
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture
def notebook(_kernel):
    _kernel.run(MODEL)
    _kernel.run(f"os.chdir({os.getcwd()!r}); 1 / 0", "ZeroDivisionError")  # the last error, now
    _kernel.run("gc.collect();")
    return _kernel


def test_lines_are_named_by_cell_and_compared_when_it_has_run_again(notebook, capsys):
    cells = []
    for name, cell in (("a", MODEL), ("b", MODEL), ("c", f"# moved\n{MODEL}")):
        notebook.run(cell)
        cells.append(notebook.count)
        notebook.run(f"with MemProfiler(model, log_dir='{name}') as p: train(p, 3)")
    sources = [{t["source"] for t in report(name)["trace"]["tensors"]} for name in "abc"]
    for own, cell, line in zip(sources, cells, (8, 8, 9), strict=True):
        assert own == {None, f"In[{cell}]:{line}", f"In[{cell}]:{line + 1}"}
    for name in "bc":
        main(["diff", "a", name, "--json"])
        assert {row["change"] for row in json.loads(capsys.readouterr().out)["sources"]} == {0}


def test_a_report_is_one_text_and_not_an_output_for_each_line(notebook):
    printed = notebook.run("with MemProfiler(model) as p: train(p, 3)\np.show()")
    assert "No findings" in printed and "display_data" not in notebook.kinds


def test_running_out_of_memory_in_one_cell_is_reported_by_disable_in_the_next(notebook):
    notebook.run("p = MemProfiler(model, log_dir='run', limit='20MiB'); p.enable(); train(p, 3)")
    notebook.run("train(p, 1, 8192)", "OutOfMemoryError")
    assert "no memory for 8.0 MiB in forward of step 3" in notebook.run("p.show()")
    assert "Out of memory in forward of step 3" in notebook.run("p.disable()")
    assert report("run")["status"] == "out_of_memory"


def test_a_run_that_goes_on_after_running_out_finishes_with_a_note(notebook):
    notebook.run("p = MemProfiler(model, log_dir='run', limit='24MiB'); p.enable(); train(p, 3)")
    notebook.run("train(p, 1, 8192)", "OutOfMemoryError")
    notebook.run("train(p, 3, 8); p.disable()")
    result = report("run")
    assert result["status"] == "finished" and "8.0 MiB in forward of step 3" in result["notes"][0]


def test_a_retry_is_told_what_keeps_the_failed_steps_tensors(notebook):
    attempt = "with MemProfiler(model, log_dir='{}', limit='24MiB') as p: train(p, 3, {})"
    assert "traceback" not in notebook.run(attempt.format("a", 8192), "OutOfMemoryError")
    assert "1/0" in notebook.run(attempt.format("b", 8))
    notebook.run("1/0", "ZeroDivisionError")
    assert notebook.run(f"gc.collect()\n{attempt.format('c', 8)}") == ""
    assert [report(name)["peak_bytes"] // (16 * MIB) for name in "bc"] == [1, 0]


def test_results_that_the_notebook_keeps_are_named_as_out(notebook):
    notebook.run("p = MemProfiler(model, log_dir='run'); p.enable()")
    for _ in range(12):
        notebook.run("train(p, 1, 8); torch.ones(2**18)")
    assert "held by the dict Out." in notebook.run("p.disable(); p.show(); Out.clear()")
