"""The page as one file, which opens offline."""

import base64
import html
import json
from pathlib import Path
from typing import Any

from minitrain.printable import plain
from minitrain.profiler.analysis.summary import analysing
from minitrain.profiler.views.dashboard.assets import STATIC, plotly_js
from minitrain.profiler.views.dashboard.data import RunData

# The policy makes the browser refuse any request, whatever a script may ask for.
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data: blob:;
  style-src 'unsafe-inline'; script-src 'unsafe-inline' 'unsafe-eval' data:">
<title>{title}: memory report</title>
<style>{style}</style>
<script type="importmap">{modules}</script>
</head>
<body>
<noscript>This report needs JavaScript. In a terminal, use: minitrain show RUN</noscript>
{answers}
<script>{plotly}</script>
<script type="module">import {{ render }} from "page/embedded.js"; render();</script>
</body>
</html>
"""


def render_report(run: Path) -> str:
    """The page for the run in that folder, with every rank and every trace."""
    name = plain(run.resolve().name)
    with analysing(str(run)):
        answers = [_embed(key, answer) for key, answer in _answers(name, RunData(run)).items()]
    return _PAGE.format(
        title=html.escape(name),
        style=(STATIC / "style.css").read_text(encoding="utf-8"),
        modules=json.dumps({"imports": _modules()}),
        answers="\n".join(answers),
        plotly=plotly_js().decode(),
    )


def _answers(name: str, data: RunData) -> dict[str, Any]:
    """All that the page can ask for, by the keys that embedded.js looks up."""
    answers: dict[str, Any] = {"run": {"name": name, "rank": data.side(None, None).rank.rank}}
    for rank in (own.rank for own in data.ranks):
        overview = answers[f"overview/{rank}"] = data.overview(rank)
        for key in (trace["key"] for trace in overview["traces"]):
            answers[f"trace/{rank}/{key}"] = data.trace(rank, key)
            answers[f"totals/{rank}/{key}"] = data.totals(rank, key)
    return answers


def _embed(key: str, answer: Any) -> str:
    """An element for each answer, so that a trace is parsed only when it is opened."""
    content = json.dumps(answer, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" id="{html.escape(plain(key))}">{content}</script>'


def _modules() -> dict[str, str]:
    """The scripts that TensorBoard serves, as data URLs, from which `./` leads nowhere."""
    modules = {}
    for path in sorted(STATIC.glob("*.js")):
        code = path.read_bytes().replace(b'from "./', b'from "page/')
        modules[f"page/{path.name}"] = (
            f"data:text/javascript;base64,{base64.b64encode(code).decode()}"
        )
    return modules
