"""A meter and a recorder for fake tensors, in place of the allocator and torch's profiler."""

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from minitrain.engine import autograd
from minitrain.engine.gradients import HALF
from minitrain.engine.nested import tensors_in
from minitrain.estimate.fake import FakeFloats, is_index
from minitrain.profiler.capture.census import dtype_name
from minitrain.profiler.capture.clock import now_ns
from minitrain.profiler.capture.heap import instances_of
from minitrain.profiler.capture.meters import Meter
from minitrain.profiler.capture.tracing.events import Events, Op, Use

_SCATTERS = ("aten::scatter", "aten::scatter_add", "aten::index_add", "aten::index_put")


class FakeMeter(Meter):
    """Counts fake tensors, and older real ones with no stand-in: a data set, a loaded teacher."""

    def __init__(self, device: torch.device, mode: FakeFloats) -> None:
        super().__init__(device)
        self._mode = mode
        self._borrowed: set[int] = set()
        self._resized: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.written: set[int] = set()  # the addresses that an op has changed in place
        plain = (t for t in instances_of(torch.Tensor) if type(t) in (torch.Tensor, nn.Parameter))
        real = (t for t in plain if t not in mode.stand_ins)
        self._real = {t.untyped_storage()._cdata for t in real if t.layout == torch.strided}

    def address(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        key = storage._cdata if storage.nbytes() else 0
        if isinstance(tensor, FakeTensor):
            mode = tensor.fake_mode  # torch.compile keeps some of its own
            ours = isinstance(mode, FakeFloats) and storage not in mode.mirrors
            ours &= mode is self._mode or key in self._borrowed
            return key if ours and tensor.fake_device.type == self.device.type else 0
        counts = key in self._real or is_index(tensor)
        return key if counts and tensor.device.type == self.device.type else 0

    def note_use(self, tensor: torch.Tensor) -> None:
        """What an earlier estimate has left counts only if it is used, as a cached mask is."""
        if isinstance(tensor, FakeTensor) and tensor.fake_mode is not self._mode:
            self._borrowed.add(tensor.untyped_storage()._cdata)

    def follow_resizes(self, resize: Callable[..., Any]) -> Callable[..., Any]:
        """A storage's `resize_`, by which an ophook may release a weight, is no op."""

        def resized(storage: torch.UntypedStorage, size: int) -> Any:
            result = resize(storage, size)
            if storage._cdata in self._adopted:
                self._drop(storage._cdata)
                self._resized.add(storage)
            if storage in self._resized:
                self.adopt(storage._cdata, storage)
            return result

        return resized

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
        self._made: set[int] = set()  # the addresses of the running node's results
        self._reused: list[weakref.ref[Any]] = []  # the last op's first operand and its result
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
            self._settle_reuse()
            op = self._begin(func._schema.name)
            self._events.uses.append((op.start, 0, 0, op, list(self._uses(args))))
            if args and func._schema.is_mutable:
                self._meter.written.update(address for address, _, _ in self._uses(args[0]))
            result = func(*args, **(kwargs or {}))
            half = op.name == "aten::_to_copy" and args[0].dtype in HALF
            if self._may_reuse(op, args, result):
                self._reused = [weakref.ref(own.untyped_storage()) for own in (args[0], result)]
            self._note_results(op, result, dtype_name(args[0].dtype) if half else None)
            return result
        finally:
            sys.settrace(lines)

    def _may_reuse(self, op: Op, args: Any, result: Any) -> bool:
        """Backward adds to an earlier node's gradient, and scatters into its own zeros, in place.

        It does so only if they are real, and nothing else has their storage, as a view's base does.
        """
        if op.node is None or torch.is_grad_enabled() or op.name not in ("aten::add", *_SCATTERS):
            return False
        old = args[0]
        if not isinstance(old, FakeTensor) or {old.layout, result.layout} != {torch.strided}:
            return False
        alike = old.dtype == result.dtype and old.untyped_storage().nbytes() == result.nbytes
        address = 0 if old._is_view() else self._meter.address(old)
        return bool(alike and address and (address in self._made) == (op.name in _SCATTERS))

    def _settle_reuse(self) -> None:
        """If that operand is gone already, the result came only in its place."""
        alive, self._reused = [own() is not None for own in self._reused], []
        if alive == [False, True] and autograd.running_node() is not None:
            now, memory, uses = now_ns(), self._events.memory, self._events.uses
            memory[-1], uses[-1] = (now, *memory[-1][1:]), (now + 1, *uses[-1][1:])

    def _begin(self, name: str) -> Op:
        now, node = now_ns(), autograd.running_node()
        if node is None:
            self._node = None
        elif self._node is None or self._node.number != autograd.node_number(node):
            number = autograd.node_number(node)
            self._node = Op(autograd.node_name(node), now, now, number, is_node=True)
            self._events.ops.append(self._node)
            self._made.clear()
        recomputing = node is not None and torch.is_grad_enabled()
        made = autograd.next_node_number() - 1  # autograd has made this op's node already
        op = Op(name, now + 1, 0, made if node is None or recomputing else -1, False, self._node)
        if op.number >= 0 and made != self._number:
            self._number = made
            self._events.ops.append(op)
        return op

    def _uses(self, value: Any) -> Iterator[Use]:
        for tensor in tensors_in(value):
            if tensor.layout == torch.strided:
                self._meter.note_use(tensor)
                if address := self._meter.address(tensor):
                    yield address, list(tensor.shape), tensor.dtype

    def _note_results(self, op: Op, result: Any, cast: str | None) -> None:
        now = now_ns()
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided and (address := self._meter.address(tensor)):
                storage = tensor.untyped_storage()
                if self._meter.adopt_quietly(address, storage):
                    self._made.add(address)
                    self._events.memory.append((now, address, storage.nbytes(), op, cast))
        self._events.uses.append((now + 1, 0, 0, op, list(self._uses(result))))
        op.end = now + 1
        if self._node is not None:
            self._node.end = op.end
