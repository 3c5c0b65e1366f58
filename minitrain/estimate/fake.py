"""A meter and a recorder for fake tensors, which have shapes and lifetimes but no memory."""

import re
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from minitrain.engine import autograd
from minitrain.engine.gradients import HALF
from minitrain.engine.nested import map_tensors, tensors_in
from minitrain.profiler.capture.census import dtype_name
from minitrain.profiler.capture.heap import instances_of
from minitrain.profiler.capture.meters import Meter
from minitrain.profiler.capture.source import calling_line
from minitrain.profiler.capture.tracing.events import Events, Op, Use

_MOST_REAL = 2**22  # elements
_WRITES = ("index_put", "index_add", "index_copy")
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
        # The storages of fake views of real tensors, which are counted already.
        self.mirrors: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.reads_values: str | None = None  # a line of the user's own that goes by real ones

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
        unknown = types or "empty" in func.__name__
        if unknown or not all(map(_is_index, tensors_in((args, kwargs)))):
            result = super().dispatch(func, types, args, kwargs or {})
            if func.is_view and type(args[0]) is torch.Tensor and "lift" not in func.__name__:
                views = (t for t in tensors_in(result) if t.layout == torch.strided)
                self.mirrors.update(view.untyped_storage() for view in views)
            return result
        try:
            fake = super().dispatch(func, types, args, kwargs or {})
            if not all(_is_index(tensor) for tensor in tensors_in(fake)):
                return fake
        except _NEEDS_VALUES:
            self.reads_values = self.reads_values or calling_line(own=True)
        return func(*args, **(kwargs or {}))

    def _cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> Any:
        return super().dispatch(torch.ops.aten._to_copy.default, (), (tensor,), {"dtype": dtype})


def _check_dtypes(func: Any, target: torch.Tensor, source: torch.Tensor) -> None:
    """The real kernel does, and under autocast they often differ."""
    if source.dtype != target.dtype and source.numel() > 1:
        kinds = f"{dtype_name(source.dtype)} into {dtype_name(target.dtype)}"
        raise RuntimeError(f"{func.overloadpacket.__name__} cannot write {kinds}")


def _left_on_meta(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and tensor.is_meta


def _is_index(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() <= _MOST_REAL


def lacks_kernel(error: BaseException) -> bool:
    return isinstance(error, UnsupportedOperatorException) or "no fake impl" in str(error)


def needs_values(error: BaseException) -> bool:
    # The last is of code that asked a tensor left on the meta device for its device.
    words = r"tensor subclasses|FakeTensor|meta tensor|device.*\bmeta\b"
    return isinstance(error, _NEEDS_VALUES) or bool(re.search(words, str(error)))


class FakeMeter(Meter):
    """Counts fake tensors, and older real ones with no stand-in: a data set, a loaded teacher."""

    def __init__(self, device: torch.device, mode: FakeFloats) -> None:
        super().__init__(device)
        plain = (t for t in instances_of(torch.Tensor) if type(t) in (torch.Tensor, nn.Parameter))
        real = (t for t in plain if t not in mode.stand_ins)
        self._real = {t.untyped_storage()._cdata for t in real if t.layout == torch.strided}

    def address(self, tensor: torch.Tensor) -> int:
        key = tensor.untyped_storage()._cdata
        if isinstance(tensor, FakeTensor):
            mode = tensor.fake_mode  # torch.compile keeps some of its own
            ours = isinstance(mode, FakeFloats) and tensor.untyped_storage() not in mode.mirrors
            return key if ours and tensor.fake_device.type == self.device.type else 0
        counts = key in self._real or _is_index(tensor)
        return key if counts and tensor.device.type == self.device.type else 0

    def adopt_quietly(self, address: int, storage: torch.UntypedStorage) -> bool:
        """Adopt without logging it. False if the storage is not new."""
        known, log, self._log = len(self._adopted), self._log, None
        self.adopt(address, storage)
        self._log = log
        return len(self._adopted) > known


class DispatchRecorder(TorchDispatchMode):
    """Sees each op's results, and so not the scratch memory that a real kernel takes inside."""

    def __init__(self, meter: FakeMeter) -> None:
        super().__init__()
        self._meter, self._events = meter, Events()
        self._node: Op | None = None
        self._number = -1
        self.__enter__()

    def stop(self) -> None:
        self.__exit__(None, None, None)

    stop_late = stop

    def events(self) -> Events:
        return self._events

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:  # most calls, and no work
            return args[0].fake_device if isinstance(args[0], FakeTensor) else func(*args)
        lines = sys.gettrace()
        sys.settrace(None)  # a fake kernel is hundreds of Python calls, none of them the user's
        try:
            op = self._begin(func._schema.name)
            self._events.uses.append((op.start, 0, 0, op, list(self._uses(args))))
            result = func(*args, **(kwargs or {}))
            half = op.name == "aten::_to_copy" and args[0].dtype in HALF
            self._note_results(op, result, dtype_name(args[0].dtype) if half else None)
            return result
        finally:
            sys.settrace(lines)

    def _begin(self, name: str) -> Op:
        now, node = time.time_ns(), autograd.running_node()
        if node is None:
            self._node = None
        elif self._node is None or self._node.number != autograd.node_number(node):
            number = autograd.node_number(node)
            self._node = Op(autograd.node_name(node), now, now, number, is_node=True)
            self._events.ops.append(self._node)
        recomputing = node is not None and torch.is_grad_enabled()
        made = autograd.next_node_number() - 1  # autograd has made this op's node already
        op = Op(name, now + 1, 0, made if node is None or recomputing else -1, False, self._node)
        if op.number >= 0 and made != self._number:
            self._number = made
            self._events.ops.append(op)
        return op

    def _uses(self, value: Any) -> Iterator[Use]:
        for tensor in tensors_in(value):
            if tensor.layout == torch.strided and (address := self._meter.address(tensor)):
                yield address, list(tensor.shape), tensor.dtype

    def _note_results(self, op: Op, result: Any, cast: str | None) -> None:
        now = time.time_ns()
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided and (address := self._meter.address(tensor)):
                storage = tensor.untyped_storage()
                if self._meter.adopt_quietly(address, storage):
                    self._events.memory.append((now, address, storage.nbytes(), op, cast))
        self._events.uses.append((now + 1, 0, 0, op, list(self._uses(result))))
        op.end = now + 1
        if self._node is not None:
            self._node.end = op.end
