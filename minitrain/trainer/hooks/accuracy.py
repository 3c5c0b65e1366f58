"""Accuracy, as a metric."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from torch import Tensor

from minitrain.engine import parallel
from minitrain.engine.batch import ignored_by
from minitrain.engine.hugging_face import shifts_labels
from minitrain.engine.wrappers import unwrap
from minitrain.errors import UsageError
from minitrain.registry import HOOKS
from minitrain.trainer.hooks.base import BaseHook

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer

_NEEDS = "a score for each class, and class numbers as labels"


def _shapes(scores: Tensor, label: Tensor) -> str:
    return f"scores of {[*scores.shape]} for labels of {[*label.shape]}"


def _dim_kept_in(label: Tensor, scores: Tensor) -> int | None:
    """The dimension of classes, if the labels have it too: a column, or a mask's one channel."""
    if label.dim() != scores.dim() or label.is_floating_point():
        return None
    differ = [dim for dim in range(1, label.dim()) if label.shape[dim] != scores.shape[dim]]
    fits = differ in ([1], [label.dim() - 1]) and label.shape[differ[0]] == 1
    return differ[0] if fits else None


@HOOKS.register_module
class AccuracyHook(BaseHook):
    """`accuracy`: the share of the epoch's labels, on all ranks, whose class scored highest.

    With `shift`, each position's scores are for the next label. `class_dim` is the scores'
    dimension of classes. Both are worked out from the model and the shapes, unless given.
    """

    priority = 0
    _shifted_labels: bool | None = None
    _given_dim: int | None = None
    _seen_dim: int | None = None  # of the latest batch whose shapes left no doubt

    def __init__(
        self,
        priority: float | None = None,
        *,
        shift: bool | None = None,
        class_dim: int | None = None,
    ) -> None:
        super().__init__(priority)
        self._shifted_labels, self._given_dim = shift, class_dim
        self._totals = {"train": [0.0, 0.0], "test": [0.0, 0.0]}  # right and all, over all ranks
        self._new = {"train": [0, 0], "test": [0, 0]}  # on this rank, and not yet added to those

    @property
    def _scoring(self) -> dict[str, Any]:
        """The arguments for another like it."""
        return {"shift": self._shifted_labels, "class_dim": self._given_dim}

    def before_train(self, trainer: Trainer) -> None:
        self._new["train"] = [0, 0]  # of a step that was interrupted
        if not trainer._position.batches:
            self._totals["train"] = [0.0, 0.0]

    def after_train_epoch(self, trainer: Trainer) -> None:
        self._totals["train"] = [0.0, 0.0]

    def before_test_epoch(self, trainer: Trainer) -> None:
        self._totals["test"], self._new["test"] = [0.0, 0.0], [0, 0]
        trainer.states["metrics"]["test"].pop("accuracy", None)

    def after_batch(self, trainer: Trainer, output: Any, label: Any, loss: Tensor) -> None:
        scores = output.get("logits") if isinstance(output, dict) else output
        scores = getattr(scores, "logits", scores)
        mode, criterion = trainer.states["mode"], trainer.engine.criterion
        if not (isinstance(scores, Tensor) and isinstance(label, Tensor)):
            raise UsageError(f"AccuracyHook needs {_NEEDS}.")
        if (kept := _dim_kept_in(label, scores)) is not None:
            label, self._seen_dim = label.squeeze(kept), kept
        if scores.dim() != label.dim() + 1 and scores.shape != label.shape:
            raise UsageError(f"AccuracyHook needs {_NEEDS}, and got {_shapes(scores, label)}.")
        soft = scores.shape == label.shape  # as from mixup, which evaluations go without
        # Of a single score, there is no telling whether it is a logit or a probability.
        if soft or scores.shape[dim := self._dim_of_classes(scores, label, criterion)] == 1:
            return warnings.warn(f"No {mode} accuracy: it needs {_NEEDS}.", stacklevel=1)
        guess, shift = scores.argmax(dim), self._shifted_labels
        if guess.shape != label.shape:  # as when a model scores a smaller image
            return warnings.warn(f"No {mode} accuracy: {_shapes(scores, label)}.", stacklevel=1)
        model = unwrap(trainer.engine.model)
        if shift is None and criterion is None:
            # A user's wrapper may pass on a causal model's own output.
            makers = model.modules() if "CausalLMOutput" in type(output).__name__ else [model]
            shift = any(map(shifts_labels, makers))
        if shift:
            guess, label = guess[..., :-1], label[..., 1:]
        # A criterion of the user's may ignore a label that is no class, and not say so.
        numbers = label.long()
        counted = (numbers >= 0) & (numbers < scores.shape[dim])
        if (ignored := ignored_by(model, criterion)) is not None:
            counted &= numbers != ignored
        new = self._new[mode]
        new[0] += int(((guess == label) & counted).count_nonzero())
        new[1] += int(counted.count_nonzero())

    def _dim_of_classes(self, scores: Tensor, label: Tensor, criterion: Any) -> int:
        """torch's losses put the classes second, and sequence models put them last."""
        if self._given_dim is not None:
            return self._given_dim
        last = scores.shape[:-1] == label.shape
        if not last or (scores.shape[0], *scores.shape[2:]) != label.shape or scores.dim() < 3:
            self._seen_dim = -1 if last else 1
        elif self._seen_dim is None and criterion is not None:
            loss = getattr(criterion, "func", criterion)
            if not getattr(loss, "__module__", "").startswith("torch."):
                warnings.warn(
                    f"Accuracy takes the classes to be second in scores of {list(scores.shape)}. "
                    "If they are last, give AccuracyHook class_dim=-1.",
                    stacklevel=1,
                )
        return self._seen_dim or (-1 if criterion is None else 1)

    def after_train_iter(self, trainer: Trainer, output: Any, label: Any, loss: Tensor) -> None:
        self._publish(trainer, "train")

    def after_test_epoch(self, trainer: Trainer) -> None:
        self._publish(trainer, "test")

    def _publish(self, trainer: Trainer, mode: str) -> None:
        new = parallel.sum_over_ranks(self._new[mode], trainer.engine.device)
        self._new[mode] = [0, 0]
        right, seen = self._totals[mode] = [
            a + b for a, b in zip(self._totals[mode], new, strict=True)
        ]
        if seen:
            trainer.states["metrics"][mode]["accuracy"] = right / seen

    def state_dict(self) -> dict[str, Any]:
        return {"totals": self._totals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = state["totals"]
