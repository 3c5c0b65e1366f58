"""Data whose largest batch is not just its largest sample repeated."""

import json
import random
from collections import OrderedDict
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from minitrain.cli import main
from minitrain.estimate.sample import Largest, find_largest
from tests.helpers import MIB, TOY, write

ROW = 4096  # bytes that the model takes for each of a batch's `costly` elements


class Model(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, costly, cheap=None):
        count = len(costly.texts) if isinstance(costly, Texts) else costly.numel()
        if isinstance(costly, torch.Tensor) and costly.requires_grad:
            torch.autograd.grad(costly.sum(), costly)
        return self.bias.sum() + torch.ones(count, ROW // 4).sum()


@dataclass
class Texts:
    texts: list[str]


def pairs():
    return [(torch.ones(a), torch.ones(b)) for a, b in ((1000, 2), (1001, 1), (1, 256), (3, 3))]


def pad_pairs(samples):
    cheap, costly = (pad_sequence(side, batch_first=True) for side in zip(*samples, strict=True))
    return {"cheap": cheap, "costly": costly}


def numbers():
    return list(range(256))


class Crops:
    def __len__(self):
        return 256

    def __getitem__(self, index):
        return {"costly": torch.ones(random.choice([16, 32, 64, 128, 256]))}


def scales(samples):
    return {"costly": torch.ones(len(samples), random.choice([16, 32, 64]))}


def texts(samples):
    return {"costly": Texts(list(map(str, samples)))}


def short_ones(samples):
    return {"costly": torch.stack([torch.ones(64) for sample in samples if sample % 2 == 0])}


def points(samples):
    return {"costly": torch.ones(len(samples), 64, requires_grad=True)}


def squeezed(samples):
    return {"costly": torch.ones(len(samples), 1, 64).squeeze()}


def squeezed_last(samples):
    return {"costly": torch.ones(64, len(samples), dtype=torch.int8).squeeze()}


def distinct(samples):
    return {"costly": torch.ones(len(set(samples)), 64)}


def estimate(data, collate, batch, capsys):
    own = [f"model={{type: {__name__}.Model}}", "criterion=null", "engine=null", "device=cpu"]
    own += [f"data.train={__name__}.{data}", f"data.batch_size={batch}"]
    own += [f"data.collate_fn={__name__}.{collate}"] * bool(collate)
    assert main(["estimate", write("c.yaml", TOY), *own, "--json", "--no-what-if"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("data", "collate", "batch", "elements"),
    [
        ("pairs", "pad_pairs", 1, 256),
        ("pairs", "pad_pairs", 2, 2 * 256),
        ("Crops", None, 1, 256),
        ("numbers", "scales", 4, 4 * 64),
        ("numbers", "texts", 256, 256),
        ("numbers", "short_ones", 4, 4 * 64),
        ("numbers", "points", 4, 4 * 64),
        ("numbers", "squeezed", 4, 4 * 64),
        ("numbers", "squeezed_last", 4, 4 * 64),
    ],
)
def test_the_estimate_is_of_the_costliest_batch(data, collate, batch, elements, capsys):
    beside = estimate(data, collate, batch, capsys)["peak_bytes"] - elements * ROW
    assert 0 <= beside < MIB / 4  # the batch, and what else is live


def test_a_collate_function_that_drops_duplicates_gets_a_doubt(capsys):
    assert "larger than small ones" in " ".join(estimate("numbers", "distinct", 4, capsys)["notes"])


def misspelt(samples):
    return {"costly": torch.ones(sum({0: 1, 1: 1}[sample % 3] for sample in samples))}


def test_a_sample_that_training_would_fail_on_keeps_its_error(capsys):
    with pytest.raises(KeyError):
        estimate("numbers", "misspelt", 4, capsys)


def test_measured_steps_end_on_the_largest_sample_and_may_edit_it():
    def popping(samples):
        return pad_pairs([sample.pop("pair") for sample in samples])

    stream = iter([OrderedDict(pair=pair) for pair in pairs()])
    samples = find_largest(stream, popping).repeated(3, 1)
    shapes = [[*map(torch.numel, popping([sample]).values())] for sample in samples]
    assert shapes[-1] == [1000, 2] and [1, 256] in shapes


def test_the_largest_sample_is_measured_beside_waiting_gradients():
    samples = find_largest(pairs(), pad_pairs).repeated(6, 1, accumulation=2)
    assert [len(cheap) for cheap, _ in samples][-2:] == [1000, 1000]


def test_a_sample_that_cannot_be_copied_is_collated_as_it_is():
    class Record(dict):
        __getattr__ = dict.__getitem__

    sample = Record(x=torch.ones(2))
    sample.source = "train"
    largest = find_largest([sample], lambda samples: torch.stack([own.x for own in samples]))
    assert largest.batch(2) == [sample, sample]


def test_the_largest_sample_alone_is_measured_once_the_optimizer_has_its_state():
    largest = Largest("abc", [0, 1, 2], 3, True, [], shortens=True)
    assert "".join(largest.repeated(6, 2))[2:] == "aa" + "ab"
