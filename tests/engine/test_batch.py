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
