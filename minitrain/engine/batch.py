"""What a batch means: the model's arguments, the label, and its weight in the loss."""

from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from minitrain.engine.nested import tensors_in
from minitrain.errors import UsageError

IGNORED = -100  # the default of torch's losses, and of Hugging Face models


def split(batch: Any) -> tuple[tuple[Any, ...], Mapping[str, Any], Any]:
    """The model's positional and keyword arguments, and the label."""
    if isinstance(batch, (dict, Mapping)):
        return (), batch, batch.get("labels", batch.get("label"))
    if isinstance(batch, tuple | list) and len(batch) == 2:
        inputs, label = batch
        return ((), inputs, label) if isinstance(inputs, Mapping) else ((inputs,), {}, label)
    found = f"{len(batch)} items" if isinstance(batch, tuple | list) else type(batch).__name__
    raise UsageError(f"A batch must be (input, label) or a mapping of arguments, not {found}.")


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


def count_samples(batch: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 1)


def count_targets(batch: Any, model: nn.Module, criterion: Any) -> float:
    """How many terms this batch's loss is the mean of."""
    owner: Any = model if criterion is None else criterion
    if hasattr(type(owner), "count_targets"):
        return float(owner.count_targets(batch))
    label = split(batch)[2]
    if not isinstance(label, Tensor) or loss_option(criterion, "reduction") == "batchmean":
        return count_samples(batch)
    if label.dtype != torch.int64:
        return label.numel()
    labels = (
        label if label.is_cpu else label.cpu()
    ).numpy()  # a few times quicker than torch at this size
    if criterion is None and shifts_labels(model):
        labels = labels[..., 1:]
    counted = labels != loss_option(criterion, "ignore_index", IGNORED)
    if isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss) and criterion.weight is not None:
        return float(criterion.weight.double().numpy(force=True)[labels[counted]].sum())
    return int(numpy.count_nonzero(counted))


def shifts_labels(model: nn.Module) -> bool:
    # Hugging Face's causal models predict each next token, so no row's first label counts.
    return any(c.__name__.endswith(("ForCausalLM", "LMHeadModel")) for c in type(model).__mro__)
