"""What a batch means: the model's arguments, the label, and its weight in the loss."""

import copy
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn import functional

from minitrain.engine.hugging_face import (
    IGNORED,
    ctc_reduction,
    ignored_label,
    passes_labels_on,
    shifts_labels,
)
from minitrain.engine.nested import tensors_in
from minitrain.engine.wrappers import unwrap
from minitrain.errors import UsageError

_BY_CLASS = (functional.cross_entropy, functional.nll_loss)


def split(batch: Any) -> tuple[tuple[Any, ...], Mapping[str, Any], Any]:
    """The model's positional and keyword arguments, and the label."""
    if isinstance(batch, (dict, Mapping)):
        return (), batch, batch.get("labels", batch.get("label"))
    if isinstance(batch, tuple | list) and len(batch) == 2:
        inputs, label = batch
        return ((), inputs, label) if isinstance(inputs, Mapping) else ((inputs,), {}, label)
    found = f"{len(batch)} items" if isinstance(batch, tuple | list) else type(batch).__name__
    raise UsageError(f"A batch must be (input, label) or a mapping of arguments, not {found}.")


def for_criterion(output: Any) -> Any:
    """Its logits, if it has any. torchvision's Inception and GoogLeNet have `aux_logits` too."""
    scores = getattr(output, "logits", output)
    fields = getattr(type(output), "_fields", ()) if scores is not output else ()
    if any(name.startswith("aux_logits") and getattr(output, name) is not None for name in fields):
        warnings.warn(
            f"The criterion gets only {type(output).__name__}.logits, so the auxiliary heads take "
            "memory and are not trained. Turn them off, or have the model return a plain tuple.",
            stacklevel=1,
        )
    return scores


def own_loss(output: Any) -> Tensor:
    """The loss in the output of a model that has no criterion."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UsageError(
            "There is no criterion, and the model returned no loss. Set a criterion, or return "
            "a scalar tensor, or an object or mapping with `loss`."
        )
    return loss


def loss_option(criterion: Any, name: str, default: Any = None) -> Any:
    """A setting of a loss module, or of a `functools.partial` of a loss function."""
    return getattr(criterion, "keywords", {}).get(name, getattr(criterion, name, default))


def is_summed(model: nn.Module, criterion: Any) -> bool:
    own = ctc_reduction(model) if criterion is None else loss_option(criterion, "reduction")
    return bool(own == "sum")


def ignored_by(model: nn.Module, criterion: Any) -> Any:
    """The label that the loss leaves out. A criterion's own may be None."""
    if criterion is None:
        return ignored_label(model)
    return loss_option(criterion, "ignore_index", IGNORED)


def count_samples(batch: Any) -> int:
    for tensor in tensors_in(batch):
        if shape := tensor.shape:
            return shape[0]
    return 1


def count_targets(batch: Any, model: nn.Module, criterion: Any, weighs: bool = False) -> float:
    """How many terms this batch's loss is the mean of. If it `weighs`, it changes the update."""
    owner: Any = model if criterion is None else criterion
    if hasattr(type(owner), "count_targets") or "count_targets" in getattr(owner, "__dict__", ()):
        return float(owner.count_targets(batch))
    try:
        _, arguments, label = split(batch)
    except UsageError:  # a schedule may know this form, and if not, its forward says so
        arguments, label = {}, None
    if not isinstance(label, Tensor) or loss_option(criterion, "reduction") == "batchmean":
        if weighs and len({tensor.shape[0] for tensor in tensors_in(batch) if tensor.dim()}) > 1:
            warnings.warn(
                "A batch's tensors differ in their first dimension, so its weight in the step is a "
                "guess. Give the criterion, or the model if there is none, count_targets(batch).",
                stacklevel=1,
            )
        return count_samples(batch)
    if criterion is None and ctc_reduction(model):
        return len(label)
    size = label.numel()
    if label.dtype not in (torch.int64, torch.uint8) or not size:
        return size
    shifted = criterion is None and (
        shifts_labels(model) or passes_labels_on(model, arguments.get("input_ids"), label)
    )
    ignored, weight = ignored_by(model, criterion), _class_weights(criterion)
    # Most often nothing is ignored, which one op can tell, where counting takes four.
    if weight is None and type(ignored) is int and label.min().item() > ignored:
        return size - size // label.shape[-1] if shifted else size
    labels = label.cpu().numpy()[..., 1:] if shifted else label.cpu().numpy()  # makes no tensor
    counted = labels != ignored
    if weight is not None:
        return float(weight.double().numpy(force=True)[labels[counted]].sum())
    return int(numpy.count_nonzero(counted))


def _class_weights(criterion: Any) -> Tensor | None:
    criterion = unwrap(criterion) if isinstance(criterion, nn.Module) else criterion
    if isinstance(criterion, (nn.CrossEntropyLoss, nn.NLLLoss)):
        return criterion.weight
    if isinstance(criterion, partial) and criterion.func in _BY_CLASS:
        return criterion.keywords.get("weight")
    return None


def moved(item: Any, device: torch.device) -> Any:
    """A batch's item that is no tensor, such as a graph, on `device` if it has a `to` for that."""
    if not callable(getattr(type(item), "to", None)):
        return item
    try:
        own = copy.copy(item)  # `to` may work in place, and the data set may keep the item
        result = own.to(device)
    except (TypeError, KeyError, RecursionError):
        # `to` wants other arguments, or a `__getattr__` fails on the copy: the model must move it.
        return item
    return own if result is None else result
