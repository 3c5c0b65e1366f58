"""The files that the page is made of."""

import importlib.resources
from pathlib import Path

STATIC = Path(__file__).with_name("static")

_ARROWS = b'this, () => {\n"use strict";var Plotly=(()=>{'
_FUNCTIONS = b'this, (function () {\n"use strict";var Plotly=(function(){'


def plotly_js() -> bytes:
    """The copy that ships in the plotly package."""
    code = (importlib.resources.files("plotly") / "package_data/plotly.min.js").read_bytes()
    # Chromium scans all 5 MB again for each of the two arrow functions that wrap it, but takes
    # `(function` as a sign to compile at once. That nearly halves the time to load.
    if _ARROWS in code and code.endswith(b"}));"):
        return code.replace(_ARROWS, _FUNCTIONS, 1).removesuffix(b";") + b");"
    return code
