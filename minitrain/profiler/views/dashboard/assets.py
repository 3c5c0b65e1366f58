"""The files that the page is made of."""

import importlib.resources
from pathlib import Path

STATIC = Path(__file__).with_name("static")

# V8's hint to compile as it loads, where it would scan the 5 MB several times. Others ignore it.
_COMPILE_AT_ONCE = b"//# allFunctionsCalledOnLoad\n"


def plotly_js() -> bytes:
    """The copy that ships in the plotly package."""
    file = importlib.resources.files("plotly") / "package_data/plotly.min.js"
    return _COMPILE_AT_ONCE + file.read_bytes()
