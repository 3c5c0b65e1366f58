"""Fake tensors, which have shapes and lifetimes but no memory, and where they differ from real."""

import functools
import re
import weakref
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.utils.weak import WeakIdKeyDictionary

from minitrain.engine.nested import map_tensors, tensors_in
from minitrain.profiler.capture.census import dtype_name
from minitrain.profiler.capture.source import calling_line

_MOST_REAL = 2**22  # elements
_WRITES = ("index_put", "index_add", "index_copy")
_ATEN = torch.ops.aten
_LOSSES = {
    getattr(_ATEN, name).default
    for name in ("mse_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy")
}
_NEEDS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)


class FakeFloats(FakeTensorMode):
    """Fake tensors, except that small ones made only from token ids and masks stay real.

    Models look at those to choose a kernel: Hugging Face's skip the mask if nothing is padded.
    """

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.stand_ins = WeakIdKeyDictionary()
        # The storages of fake views of foreign tensors, which are counted already.
        self.mirrors: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.reads_values: str | None = None  # a line that goes by real ones

    def __deepcopy__(self, _memo: Any) -> "FakeFloats":
        """Or a copy of the model would pass for what an earlier estimate has left."""
        return self

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """A fake tensor that lives as long as `tensor`, and shares a storage where that does."""
        if tensor not in self.stand_ins:
            fake = self.stand_ins[tensor] = self.from_tensor(tensor)
            if tensor.is_meta:
                fake.fake_device = torch.device("cpu")  # where it would have been built
        return self.stand_ins[tensor]

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(_left_on_meta, tensors_in(args))):  # in a list, a helper object or a closure
            args = map_tensors(lambda t: self.stand_in(t) if _left_on_meta(t) else t, args)
            types = (FakeTensor,)
        if func.__name__.startswith(("_fused_sgd_.", "_fused_adagrad_.")):
            return None  # they have no fake kernel, and work in place
        if func.__name__.startswith("nll_loss"):  # the real kernel takes uint8 labels as they are
            args = map_tensors(lambda t: t.long() if t.dtype is torch.uint8 else t, args)
        if func.__name__.startswith("_grouped_mm") and args[0].dtype is not torch.bfloat16:
            # Only the fake kernel insists on bf16.
            halves = [self._cast(tensor, torch.bfloat16) for tensor in args[:2]]
            return self._cast(
                self.dispatch(func, types, (*halves, *args[2:]), kwargs), args[0].dtype
            )
        if func.__name__.startswith(_WRITES):
            _check_dtypes(func, args[0], tensors_in(args)[-1])
        if func is _ATEN.index.Tensor and types and any(map(_is_real_mask, args[1])):
            self.reads_values = self.reads_values or calling_line()
            parts = (own.nonzero().unbind(1) if _is_real_mask(own) else [own] for own in args[1])
            args = args[0], [index for part in parts for index in part]  # whose shape is known
        unknown = types or "empty" in func.__name__
        if unknown or not all(map(is_index, tensors_in((args, kwargs)))):
            result: Any = super().dispatch(func, types, args, kwargs or {})
            if func is _ATEN.native_batch_norm.default and _is_made_contiguous(result[0]):
                layout = {"memory_format": torch.contiguous_format}
                return super().dispatch(_ATEN.clone.default, (), result[:1], layout), *result[1:]
            if func in _LOSSES and not result.dim() and _keeps_its_terms(func):
                return self._scalar_over(result, max(args[0].numel(), args[1].numel()))
            if func.is_view and self._is_foreign(args[0]) and "lift" not in func.__name__:
                views = (t for t in tensors_in(result) if t.layout == torch.strided)
                self.mirrors.update(view.untyped_storage() for view in views)
            return result
        if torch.Tag.inplace_view in func.tags:  # as `unsqueeze_`, which fake mode would refuse
            return func(*args, **(kwargs or {}))
        try:
            fake = super().dispatch(func, types, args, kwargs or {})
            if not all(is_index(tensor) for tensor in tensors_in(fake)):
                return fake
        except _NEEDS_VALUES:
            self.reads_values = self.reads_values or calling_line(own=True)
        return func(*args, **(kwargs or {}))

    def _is_foreign(self, tensor: torch.Tensor) -> bool:
        """A real one, or one that a cache has kept from an earlier estimate."""
        return type(tensor) is torch.Tensor or getattr(tensor, "fake_mode", self) is not self

    def _scalar_over(self, like: torch.Tensor, elements: int) -> Any:
        terms = super().dispatch(_ATEN.new_empty.default, (), (like, [max(1, elements)]), {})
        return super().dispatch(_ATEN.as_strided.default, (), (terms, [], []), {})

    def _cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> Any:
        return super().dispatch(_ATEN._to_copy.default, (), (tensor,), {"dtype": dtype})


@functools.cache
def _keeps_its_terms(loss: Any) -> bool:
    """Whether the real kernel leaves its mean in the storage of all the terms."""
    return loss(torch.ones(2), torch.ones(2)).untyped_storage().nbytes() > 4


def _check_dtypes(func: Any, target: torch.Tensor, source: torch.Tensor) -> None:
    """The real kernel does, and under autocast they often differ."""
    if source.dtype != target.dtype and source.numel() > 1:
        kinds = f"{dtype_name(source.dtype)} into {dtype_name(target.dtype)}"
        raise RuntimeError(f"{func.overloadpacket.__name__} cannot write {kinds}")


def _is_made_contiguous(normed: Any) -> bool:
    """By the CPU's real batch norm. The fake one keeps a transposed input's strides."""
    return bool(normed.fake_device.type == "cpu" and normed.dim() < 4)


def _is_real_mask(index: Any) -> bool:
    return type(index) is torch.Tensor and index.dtype is torch.bool and index.dim() > 0


def _left_on_meta(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and tensor.is_meta


def is_index(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() <= _MOST_REAL


def lacks_kernel(error: BaseException) -> bool:
    return isinstance(error, UnsupportedOperatorException) or "no fake impl" in str(error)


def needs_values(error: BaseException) -> bool:
    # The last is of code that asked a tensor left on the meta device for its device.
    words = r"tensor subclasses|FakeTensor|meta tensor|data is not allocated|device.*\bmeta\b"
    return isinstance(error, _NEEDS_VALUES) or bool(re.search(words, str(error)))
