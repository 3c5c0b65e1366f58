import pytest

from minitrain.profiler.capture.source import is_own_code, source
from tests.helpers import ROOT, python, write

SCRIPT = """\
import sys
{setup}
import torch
from tests.helpers import loop
model = torch.nn.Linear(64, 4096)
result = loop(model, torch.optim.SGD(model.parameters()), lambda m: m(torch.ones(999, 64)).sum())
print(result["trace"]["tensors"][0]["source"])
"""


@pytest.mark.parametrize(
    ("filename", "own", "shown"),
    [
        ("/env/lib/site-packages/timm/net.py", False, "timm/net.py:3"),
        ("/usr/lib/python3/dist-packages/timm/net.py", False, "timm/net.py:3"),
        ("/code/ml-packages/vision/net.py", True, "/code/ml-packages/vision/net.py:3"),
    ],
)
def test_only_pythons_own_folders_of_packages_hold_libraries(filename, own, shown):
    assert (is_own_code(filename), source(filename, 3)) == (own, shown)


@pytest.mark.parametrize(
    "setup",
    [
        f"sys.path.insert(0, '{ROOT}/.')",
        # An editable install is a namespace package to a script that lies beside the clone.
        "import minitrain; minitrain.__file__ = None",
    ],
    ids=["dot", "namespace"],
)
def test_the_users_line_is_found_however_minitrain_was_imported(setup):
    script = write("script.py", SCRIPT.format(setup=setup))
    assert python(script).stdout.split() == ["script.py:6"]
