"""Leaks in plain loops whose own variables change size, and whose epochs keep a short list."""

import gc
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from minitrain.profiler import MemProfiler
from tests.helpers import line_of, report


def findings(train_sizes, epochs, each, test_sizes=(), late=False):
    """`each` has the loop's variables, just before each step ends, or if `late`, just after."""
    model, draw = nn.Linear(16, 100), random.Random(0)
    optimizer = torch.optim.SGD(model.parameters())
    own = SimpleNamespace(kept=[], state=torch.zeros(100))
    gc.collect()
    with MemProfiler(model, optimizer) as profiler:
        for own.epoch in range(epochs):
            own.listed = []
            for own.mode, sizes in (("train", train_sizes), ("test", test_sizes)):
                model.train(own.mode == "train")
                for size in sizes:
                    with torch.set_grad_enabled(model.training):
                        own.batch = torch.stack([torch.ones(16)] * (size or draw.randint(32, 64)))
                        own.output = model(own.batch)
                        own.loss = own.output.square().mean()
                    if model.training:
                        own.loss.backward()
                        optimizer.step()
                        optimizer.zero_grad()
                    for action in (profiler.step, lambda: each(own))[:: 1 if late else -1]:
                        action()
    return report(profiler)["findings"]


def holder(found):
    (finding,) = found
    return finding["message"].partition(" held by ")[2].partition(". ")[0]


@pytest.mark.parametrize("floats", [1, 20_000])
def test_a_leak_in_the_evaluation_after_each_step_is_not_blamed_on_the_loops_output(floats):
    def each(own):
        if own.mode == "test":
            own.kept.append(torch.ones(floats))

    (finding,) = findings([64], 40, each, [40, 50, 30])
    assert finding["source"].endswith(line_of(each, "append"))
    assert finding["bytes"] == 3 * floats * 4 and ".kept" in holder([finding])


def test_what_each_evaluation_drops_is_not_blamed_for_a_leak_of_its_size():
    def each(own):
        if own.mode == "train":
            own.state = torch.cat([own.state, torch.ones(60_000)])
        else:
            own.listed.append(torch.ones(20_000))

    assert ".state" in holder(findings([64], 40, each, [64] * 3))


def test_the_return_from_a_short_last_batch_does_not_hide_a_leak_in_each_step():
    (finding,) = findings([64, 64, 32], 20, lambda own: own.kept.append(torch.ones(2400)))
    assert finding["bytes"] == 2400 * 4 and ".kept" in holder([finding])


def test_a_chain_that_saves_only_its_end_is_named_among_batches_of_varying_size():
    weight = torch.ones(100, requires_grad=True)

    def each(own):
        own.state = torch.tanh(own.state + weight)

    assert ".state" in holder(findings([None] * 20, 3, each))


def test_a_loss_that_is_kept_after_each_step_ends_is_not_blamed_on_the_batch():
    found = findings([None] * 24, 2, lambda own: own.kept.append(own.loss.detach()), late=True)
    assert ".batch" not in holder(found) and ".output" not in holder(found)


def test_a_loss_that_is_kept_after_each_step_ends_is_named():
    found = findings([64] * 24, 2, lambda own: own.kept.append(own.loss.detach()), late=True)
    assert ".kept" in holder(found)


def test_a_short_epochs_list_is_not_blamed_for_what_the_evaluation_keeps():
    def each(own):
        (own.listed if own.mode == "train" else own.kept).append(own.output.detach())

    assert ".kept" in holder(findings([64] * 3, 18, each, [64] * 2))


def test_two_lists_that_have_taken_the_same_tensors_are_both_named():
    def each(own):
        own.listed.append(own.output.detach())
        own.kept.append(own.output.detach())

    assert ".kept" in holder(findings([64] * 30, 3, each))


def test_an_epochs_list_that_goes_into_a_longer_one_is_still_named():
    def each(own):
        own.listed.append(own.output.detach())
        if len(own.listed) == 5:
            own.kept.append(own.listed)

    assert holder(findings([64] * 5, 16, each)).startswith("the list")


def test_a_short_epochs_list_that_ends_a_little_higher_is_no_leak():
    def each(own):
        own.listed.append(torch.ones(10_000 + 500 * (own.epoch == 4)))

    assert "leak" not in [own["kind"] for own in findings([64] * 8, 5, each)]


@pytest.mark.parametrize("size", [64, None])
@pytest.mark.parametrize("beside_losses", [False, True])
@pytest.mark.parametrize(
    "grow",
    [
        lambda state: nn.functional.pad(state, (0, 20_000)),
        lambda state: torch.cat([state, torch.ones(20_000)]).relu(),
    ],
)
def test_a_variable_that_grows_by_another_op_than_cat_is_named(grow, beside_losses, size):
    def each(own):
        own.state = grow(own.state)
        own.kept += [own.loss.detach()] * beside_losses

    assert ".state" in holder(findings([size] * 40, 1, each))


def test_a_dicts_growing_entry_is_not_cleared_by_the_dicts_constant_length():
    totals = {"outputs": torch.ones(0, 100), "count": torch.zeros(1)}

    def each(own):
        totals["outputs"] = torch.cat([totals["outputs"], own.output.detach()])
        own.kept.append(own.loss.detach())

    (finding,) = findings([64] * 60, 1, each)
    assert finding["source"].endswith(line_of(each, "torch.cat"))


def test_a_state_that_is_detached_every_few_steps_is_not_blamed_for_a_larger_leak():
    cell, steps = nn.Linear(100, 100), itertools.count()

    def each(own):
        own.hidden = torch.tanh(cell(own.hidden if next(steps) % 8 else torch.zeros(8, 100)))
        own.state = nn.functional.pad(own.state, (0, 8000))

    assert ".state" in holder(findings([64] * 60, 1, each))


def test_a_short_leak_at_the_end_is_not_excused_by_a_release_long_before():
    steps = itertools.count()

    def each(own):
        if not 4 < (step := next(steps)) < 53:
            own.kept.append(own.output.detach())
        elif step == 5:
            own.kept.clear()

    assert ".kept" in holder(findings([64] * 60, 1, each))


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_short_last_batch_does_not_end_a_leak(epochs, capsys):
    def each(own):
        own.state = torch.cat([own.state, torch.ones(3000)])

    (finding,) = findings([64] * 59 + [8], epochs, each)
    assert finding["bytes"] == 3000 * 4 and ".state" in holder([finding])
    told = capsys.readouterr().err
    assert "Leak" in told and "had stopped" not in told


def test_a_list_that_the_short_last_batch_empties_is_no_leak():
    def each(own):
        own.listed.append(own.output.detach())
        if len(own.output) == 8:
            own.listed.clear()

    assert "leak" not in [own["kind"] for own in findings([64] * 59 + [8], 1, each)]


def test_a_masked_selection_is_not_blamed_for_a_dicts_growing_entry():
    totals, draw = {"outputs": torch.ones(0, 100), "count": torch.zeros(1)}, random.Random(0)

    def each(own):
        own.chosen = own.output.detach()[: draw.randint(20, 40)].clone()
        totals["outputs"] = torch.cat([totals["outputs"], own.chosen])

    (finding,) = findings([64] * 60, 1, each)
    assert finding["source"].endswith(line_of(each, "torch.cat"))


def test_a_short_leak_that_outnumbers_the_list_just_released_is_found():
    steps = itertools.count()

    def each(own):
        if (step := next(steps)) > 15:
            own.kept.append(torch.ones(40_000))
        own.listed = [*own.listed, torch.ones(50_000)] if 10 < step < 15 else []

    assert ".kept" in holder(findings([64] * 22, 1, each))
