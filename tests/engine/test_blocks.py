import pytest
from torch import nn

from minitrain.engine.blocks import block_classes
from tests import models


class Double(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.ReLU())


class Dense(nn.ModuleDict):
    def forward(self, x):
        return sum(layer(x) for layer in self.values())


def beside_a_stem(kind):
    return nn.Sequential(stem(), kind({"first": Double(), "second": Double()}))


def holding(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def stem():
    return nn.Sequential(nn.Linear(2, 2), nn.ReLU())


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: models.gpt2()[0], [["GPT2Block"]]),
        (lambda: holding(down=Double(), up=Double(), head=nn.Linear(2, 2)), [["Double"]]),
        (lambda: nn.Sequential(nn.Sequential(Double(), Double())), [["Sequential"], ["Double"]]),
        (lambda: nn.Sequential(stem(), stem()), [["Sequential"]]),
        (lambda: holding(only=Double()), []),
        (stem, []),
        (lambda: beside_a_stem(Dense), [["Double", "Sequential"]]),
        (lambda: beside_a_stem(nn.ModuleDict), [["Sequential"]]),
    ],
)
def test_the_blocks_to_recompute(build, expected):
    assert block_classes(build()) == expected
