"""The files that the page is made of."""

import importlib.util
from pathlib import Path

STATIC = Path(__file__).with_name("static")


def plotly_js() -> Path:
    """The copy that ships in the plotly package, found without importing it."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("The charts need plotly: pip install plotly")
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"
