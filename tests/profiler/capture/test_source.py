import pytest

from minitrain.profiler.capture.source import is_own_code, source
from tests.helpers import ROOT, python, write

DOTTED = f"""\
import sys
sys.path.insert(0, "{ROOT}/.")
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


def test_a_dot_in_the_path_of_minitrain_does_not_make_its_lines_the_users():
    assert python(write("dotted.py", DOTTED)).stdout.split() == ["dotted.py:6"]
