import functools
import random

import pytest
import torch
from torch import nn

from minitrain.engine.batch import count_targets


class TinyForCausalLM(nn.Module):
    pass


@pytest.mark.parametrize("seed", range(20))
def test_targets_are_the_labels_that_count(seed):
    rng = random.Random(seed)
    ignored, width = rng.choice([-100, 0, 3]), rng.randrange(1, 5)
    choices = [1, 2, 4] + [ignored] * rng.randrange(2)
    rows = [rng.choices(choices, k=width) for _ in range(rng.randrange(4))]
    labels = torch.tensor(rows, dtype=torch.int64).reshape(-1, width)
    criterion = nn.CrossEntropyLoss(ignore_index=ignored)
    expected = sum(label != ignored for row in rows for label in row)
    assert count_targets((None, labels), nn.Identity(), criterion) == expected
    criterion = functools.partial(nn.functional.cross_entropy, ignore_index=None)
    assert count_targets((None, labels), nn.Identity(), criterion) == len(rows) * width
    expected = sum(label != -100 for row in rows for label in row[1:])
    assert count_targets({"labels": labels}, TinyForCausalLM(), None) == expected


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_class_weights_and_ignored_labels_count_in_any_spelling(dtype):
    options = {"weight": torch.tensor([1.0, 10.0, 100.0]), "ignore_index": 2}
    batch = None, torch.tensor([0, 0, 1, 2], dtype=dtype)
    function = functools.partial(nn.functional.cross_entropy, **options)
    for criterion in (nn.CrossEntropyLoss(**options), function):
        assert count_targets(batch, nn.Identity(), criterion) == 1 + 1 + 10
    function.count_targets = lambda batch: 5
    assert count_targets(batch, nn.Identity(), function) == 5
