"""TensorBoard's Memory tab.

An entry point that fails to import stops all of TensorBoard, so the reader and the analysis are
imported on first use.
"""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request

from minitrain.errors import UsageError
from minitrain.profiler.views.dashboard.assets import STATIC, plotly_js

if TYPE_CHECKING:
    from minitrain.profiler.views.dashboard.logdir import Choice, Logdir

_TYPES = {".js": "text/javascript", ".css": "text/css"}
_PLOTLY_CACHE_SECONDS = 3600


class MemoryPlugin(TBPlugin):
    plugin_name = "minitrain_memory"

    def __init__(self, context: TBContext) -> None:
        self._roots = _roots(context.logdir, getattr(context.flags, "logdir_spec", ""))

    @functools.cached_property
    def _logdir(self) -> "Logdir":
        from minitrain.profiler.views.dashboard.logdir import Logdir

        return Logdir(self._roots)

    def is_active(self) -> bool:
        # In an empty logdir the tab says what to do. Among other programs' logs it keeps quiet.
        used = any(files for root in self._roots for _, _, files in os.walk(root))
        return bool(self._logdir.names() if used else self._roots)

    def frontend_metadata(self) -> FrontendMetadata:
        # The page follows a run by itself, so TensorBoard's reload button has nothing to do.
        return FrontendMetadata(es_module_path="/served.js", tab_name="Memory", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        routes = {
            f"/{path.name}": _file(path.read_bytes, path.suffix)
            for path in STATIC.iterdir()
            if path.suffix in _TYPES
        }
        return routes | {
            "/plotly.js": _file(plotly_js, ".js", _PLOTLY_CACHE_SECONDS),
            "/runs": _json(lambda _: self._logdir.names()),
            "/version": _json(lambda request: self._logdir.version(_choice(request)[0])),
            "/overview": _json(lambda request: self._logdir.overview(*_choice(request)[:2])),
            "/trace": _json(lambda request: self._logdir.trace(*_choice(request))),
            "/compare": _json(
                lambda request: self._logdir.compare(
                    _choice(request, "base_"), _choice(request, "new_")
                )
            ),
        }


def _roots(logdir: str | None, spec: str | None) -> dict[Path, str]:
    """Each folder to search, and what the names of its runs begin with."""
    entries = [(logdir, "")] if logdir else []
    for entry in (spec or "").split(","):
        name, colon, path = entry.partition(":")
        named = colon and not os.path.isabs(entry) and not path.startswith("//")
        entries.append((path, name) if named else (entry, entry))
    local = [(path, name) for path, name in entries if path and "://" not in path]
    return {Path(os.path.realpath(os.path.expanduser(path))): name for path, name in local}


def _choice(request: Request, prefix: str = "") -> "Choice":
    query = request.args
    run, rank, trace = (query.get(prefix + name) for name in ("run", "rank", "trace"))
    if rank and not (rank.isdecimal() and len(rank) < 10):
        raise UsageError(f"{rank} is not a rank.")
    return run or "", int(rank) if rank else None, trace or None


def _file(read: Callable[[], bytes], suffix: str, cache_seconds: int = 0) -> Any:
    @Request.application
    def serve(request: Request) -> Any:
        return Respond(request, read(), _TYPES[suffix], expires=cache_seconds)

    return serve


def _json(answer: Callable[[Request], Any]) -> Any:
    @Request.application
    def serve(request: Request) -> Any:
        try:
            body = {"data": answer(request)}
        except UsageError as error:  # a sentence for the page to show, not a failed request
            body = {"error": str(error)}
        # Given a dict, Respond would walk every value of it in Python.
        return Respond(request, json.dumps(body, separators=(",", ":")), "application/json")

    return serve
