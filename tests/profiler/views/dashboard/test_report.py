import json
import subprocess
import sys
from html.parser import HTMLParser

from benchmarks import synthetic
from minitrain.cli import main
from minitrain.profiler.views.dashboard.report import render_report
from tests.profiler.views.dashboard import runs


class Document(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.answers, self._id = set(), {}, None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._id = dict(attributes).get("id")

    def handle_data(self, text):
        if self._id and text.strip():
            self.answers[self._id] = json.loads(text)


def test_report_names_the_newest_run_and_imports_no_torch(tmp_path):
    runs.write(tmp_path / "runs" / "only")
    script = """
import sys
from minitrain.cli import main
assert main(["report", "runs", "-o", "out/report.html"]) == 0
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "The newest run in runs is runs/only.\n")
    assert (tmp_path / "out/report.html").read_text("utf-8").startswith("<!doctype html>")


def test_damaged_run_exits_with_2_and_writes_nothing(tmp_path, capsys):
    (runs.write(tmp_path / "run") / "rank-0/steps.jsonl").write_text("nonsense\n")
    assert main(["report", "run", "-o", "report.html"]) == 2
    assert "damaged" in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


def test_name_cannot_close_the_element_that_holds_it(tmp_path):
    name = "</script><img src=x><!--<script>"
    document = Document(render_report(runs.write(tmp_path / runs.MARKUP, name=name)))
    assert not {"img", "a"} & document.tags
    assert document.answers["run"]["name"] == runs.MARKUP
    assert name in [row["name"] for row in document.answers["trace/0/train-0"]["modules"]]


def test_large_trace_keeps_every_allocation(tmp_path):
    run, peak = synthetic.large_trace(tmp_path / "run", 2000, layers=2)
    trace = Document(render_report(run)).answers["trace/0/train-0"]
    assert trace["peak_bytes"] == peak
    assert sum(start > 0 for start in trace["blocks"]["start"]) == 2000
