"""The trainer's figures other than memory, where a task or a hook is out of the ordinary."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from minitrain.engine import Engine
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import (
    AccuracyHook,
    BaseHook,
    LRSchedulerHook,
    MemTraceHook,
    TensorBoardHook,
)
from tests.helpers import blobs, scalars


def trainer_of(model=None, criterion=functional.cross_entropy, lr=0.1):
    model = model or nn.Linear(8, 2)
    return Trainer(Engine(model, torch.optim.SGD(model.parameters(), lr), criterion), [], "run")


def echo(criterion=lambda output, _: output.sum()):
    """Its scores are its input."""
    return trainer_of(nn.PReLU(init=1), criterion, lr=0)


def test_an_evaluation_keeps_the_options_of_the_fits_accuracy():
    labels = torch.tensor([[1, 2, 3, 0]])
    data = [(functional.one_hot(labels.roll(-1)).float(), labels)]
    trainer = echo()
    trainer.fit(data, test_dataloader=data, hooks=[AccuracyHook(shift=True, class_dim=-1)])
    assert trainer.evaluate(data)["accuracy"] == trainer.evaluate(data)["accuracy"] == 1


class Dice(nn.Module):
    ignore_index = None

    def forward(self, scores, labels):
        return scores.sum()


@pytest.mark.parametrize("void", [255, -1, -100])
def test_a_label_that_is_no_class_is_not_scored(void):
    data = [(torch.eye(3)[[0, 1, 1, 0]], torch.tensor([0, 1, 2, void]))]
    assert echo(Dice()).evaluate(data, [AccuracyHook()])["accuracy"] == 2 / 3


@pytest.mark.parametrize(("shape", "dim"), [((4,), 1), ((1, 2, 2), 1), ((2, 2), 2)])
def test_labels_may_keep_the_dimension_of_classes(shape, dim):
    guesses, labels = torch.tensor([0, 1, 1, 0]).view(shape), torch.tensor([0, 1, 1, 1]).view(shape)
    data = [(torch.eye(2)[guesses].movedim(-1, dim), labels.unsqueeze(dim))]
    assert echo().evaluate(data, [AccuracyHook()])["accuracy"] == 3 / 4


def test_labels_that_fit_no_accuracy_are_refused_with_their_shape():
    with pytest.raises(ValueError, match=r"scores of \[4, 3\] for labels of \[4, 1\]"):
        echo().evaluate([(torch.ones(4, 3), torch.rand(4, 1))], [AccuracyHook()])


def test_the_class_that_a_segmentation_model_ignores_is_not_scored():
    sizes = {"hidden_sizes": [8, 8, 10, 16], "depths": [1] * 4, "semantic_loss_ignore_index": 0}
    config = transformers.SegformerConfig(num_labels=3, **sizes)
    model, images = transformers.SegformerForSemanticSegmentation(config), torch.rand(2, 3, 32, 32)
    model.decode_head.classifier.bias.data[2] = 100
    labels = torch.tensor([0, 0, 1, 2]).repeat(2, 8, 2)
    batch = {"pixel_values": images, "labels": labels}
    assert trainer_of(model, None).evaluate([batch], [AccuracyHook()])["accuracy"] == 1 / 2


def test_mixed_labels_in_training_leave_the_accuracy_of_the_evaluation():
    trainer, scores = echo(functional.cross_entropy), torch.eye(2)[[0, 1, 1, 1]]
    mixed, test = [(scores, torch.full((4, 2), 0.5))], [(scores, torch.tensor([0, 1, 1, 0]))]
    with pytest.warns(UserWarning, match="No train accuracy"):
        trainer.fit(mixed, test_dataloader=test, hooks=[AccuracyHook()])
    metrics = trainer.states["metrics"]
    assert metrics["test"]["accuracy"] == 3 / 4 and "accuracy" not in metrics["train"]


def test_a_second_test_set_leaves_the_figures_of_the_first(recwarn):
    scores, labels = torch.eye(2), torch.tensor([0, 1])

    class Second(BaseHook):
        losses = None

        def after_test(self, trainer):
            if self.losses is None:
                self.losses = []
                self.losses += [trainer.evaluate([(scores, 1 - labels)])["loss"]]
                self.losses += [trainer.states["metrics"]["test"]["loss"]]

    result = echo(functional.cross_entropy).evaluate([(scores, labels)], [hook := Second()])
    wrong, right = (functional.cross_entropy(scores, own).item() for own in (1 - labels, labels))
    assert [*hook.losses, result["loss"]] == pytest.approx([wrong, right, right])
    assert not recwarn


@pytest.mark.parametrize("event", ["before_test_epoch", "after_batch", "after_test_iter"])
def test_an_evaluation_in_the_middle_of_another_is_warned_of(event):
    data, due = [(torch.eye(2), torch.tensor([0, 1]))], [True]

    def evaluates(self, trainer, *result):
        if due and due.pop():
            trainer.evaluate(data)

    hook = type("Inside", (BaseHook,), {event: evaluates})()
    with pytest.warns(UserWarning, match="whose metrics may be wrong") as caught:
        echo(functional.cross_entropy).evaluate(data, [hook])
    assert [warning.filename for warning in caught] == [__file__]


def test_the_charted_rate_is_the_one_used_under_two_schedules_and_ends_with_them():
    trainer, data = trainer_of(lr=1), [blobs()[:]] * 3
    optimizer = trainer.engine.optimizer
    both = lr_scheduler.ExponentialLR(optimizer, 0.5), lr_scheduler.ReduceLROnPlateau(optimizer)
    silent = type("Silent", (LRSchedulerHook,), {"after_train_iter": lambda *_: None})(both[1])
    trainer.fit(data, hooks=[silent, *map(LRSchedulerHook, both), TensorBoardHook()])
    trainer.fit(data, hooks=[TensorBoardHook()])
    assert scalars("run", "train/lr") == [1, 0.5, 0.25]


def test_a_step_with_no_label_that_counts_has_no_point_on_the_chart():
    inputs, labels = blobs()[:]
    data = [(inputs, labels), (inputs, torch.full_like(labels, -100))] * 2
    trainer_of().fit(data, epochs=2, hooks=[TensorBoardHook()])
    assert len(set(losses := scalars("run", "train/loss"))) == len(losses) == 4


@pytest.mark.parametrize("label", ["cat.png", {"area": 1}])
def test_predict_takes_named_inputs_with_labels_that_are_no_tensor(label):
    trainer, inputs = trainer_of(), torch.randn(6, 8)
    loader = DataLoader([({"input": row}, label) for row in inputs], 4)
    for data in (loader, list(loader), [named for named, _ in loader]):
        torch.testing.assert_close(torch.cat(trainer.predict(data)), trainer.engine.model(inputs))


def test_a_call_with_no_profiler_has_no_memory_of_an_earlier_one():
    trainer, data = trainer_of(), [blobs()[:]]
    assert "memory" in trainer.evaluate(data, hooks=[MemTraceHook()])
    assert "memory" not in trainer.evaluate(data)


def test_an_epochs_metric_is_charted_to_the_end_of_a_second_fit():
    class Scores(BaseHook):
        def after_train_epoch(self, trainer):
            trainer.states["metrics"]["train"]["f1"] = trainer.states["epoch"] + 1

    trainer = trainer_of()
    for _ in range(2):
        trainer.fit([blobs()[:]], epochs=2, hooks=[Scores(), TensorBoardHook()])
    assert sorted(set(scalars("run", "train/f1"))) == [1, 2, 3, 4]


def test_scores_for_a_smaller_image_than_the_labels_give_a_warning():
    batch = torch.ones(1, 3, 2, 2), torch.zeros(1, 8, 8, dtype=torch.int64)
    with pytest.warns(UserWarning, match="No test accuracy"):
        assert "accuracy" not in echo().evaluate([batch], hooks=[AccuracyHook()])
