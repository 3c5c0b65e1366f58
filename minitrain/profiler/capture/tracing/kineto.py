"""Record every allocation with torch's profiler: one code path for the CPU and CUDA."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch._C._profiler import RecordScope, _ExtraFields_Allocation, _ExtraFields_TorchOp
from torch.autograd.profiler import record_function

from minitrain.engine import autograd
from minitrain.engine.gradients import HALF
from minitrain.profiler.capture.census import dtype_name
from minitrain.profiler.capture.heap import instances_of
from minitrain.profiler.capture.patch import patch
from minitrain.profiler.capture.tracing.events import Events, Op, Use
from minitrain.profiler.capture.tracing.other_profilers import OwnProfile

_ROOT = "minitrain trace"
_NODE = "autograd::engine::evaluate_function: "
_COMPILING = "(dynamo_timed)"
# About half of all events. They neither allocate nor show a shape that a real op would not.
_VIEWS = frozenset(
    f"aten::{name}"
    for name in (
        *("as_strided", "as_strided_", "detach", "expand", "narrow", "permute", "select", "slice"),
        *("split", "squeeze", "t", "transpose", "unsqueeze", "view", "_unsafe_view", "alias"),
        *("item", "_local_scalar_dense", "result_type"),
    )
)


class KinetoRecorder:
    def __init__(self, device: torch.device, shapes: bool) -> None:
        """With `shapes`, torch refers weakly to every tensor that an op is given."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
        self._device, self._process = device, os.getpid()
        self._profile = OwnProfile(profile_memory=True, record_shapes=shapes)
        self._profile.__enter__()
        # torch's tree drops a CUDA event that has no parent, such as the free at a `del`.
        self._root = record_function(_ROOT)
        self._root.__enter__()

    def stop(self) -> None:
        # On torch 2.11, a child that has dropped a profile can start no other.
        drops = torch.cuda._initialized or torch.__version__ >= "2.13"
        if drops and os.getpid() != self._process:
            return self._drop()
        self._profile.__exit__(None, None, None)
        self._root.__exit__(None, None, None)  # last, since the user's scopes may still be open
        assert self._profile.kineto_results is not None
        tree = self._profile.kineto_results.experimental_event_tree()
        root = next((event for event in tree if event.name == _ROOT), None)
        if root and any(last.end_time_ns == root.end_time_ns for last in root.children[-1:]):
            _end_open_scopes()

    def stop_late(self) -> None:
        """Another thread's profile may have taken Kineto since, and the usual stop would crash."""
        with OwnProfile.changing:
            if OwnProfile.latest == id(self._profile):
                self.stop()
            else:
                self._drop()

    def _drop(self) -> None:
        """Stop recording on this thread, and leave Kineto and CUPTI alone.

        Any profile has CUPTI log the calls to CUDA. The usual stop flushes that log, and in a
        forked child, such as a loader's worker, waits for ever on a thread of the parent's. It
        would also build the whole tree of events in each worker.
        """
        bindings: Any = torch._C._autograd
        if bindings._profiler_enabled():
            bindings._disable_profiler_legacy(bindings._ProfilerDisableOptions(True, False))
        torch.autograd.profiler._run_on_profiler_stop()
        self._root.__exit__(None, None, None)

    def events(self) -> Events:
        events = Events(read_uses=lambda op, fields: _inputs(fields, op.node is not None))
        assert self._profile.kineto_results is not None
        events.tree = self._profile.kineto_results.experimental_event_tree()
        self._profile.kineto_results = None  # so that `events` alone decides when they are freed
        self._outside_ops(events.tree, events, None)
        return events

    def _outside_ops(self, tree: list[Any], events: Events, scope: Op | None) -> None:
        """Walk through labels and backward nodes, down to the ops that the user called."""
        node = scope and (scope if scope.is_node else scope.node)
        for event in tree:
            name, fields = event.name, event.extra_fields
            if name in _VIEWS and _only_views(event):
                if (number := fields.sequence_number) >= 0:  # its backward may well allocate
                    events.ops.append(Op(name, event.start_time_ns, 0, number, False, node))
            elif type(fields) is _ExtraFields_Allocation:
                self._allocation(event, fields, events, scope, None)
            elif name == _ROOT:
                self._outside_ops(event.children, events, scope)
            elif type(fields) is _ExtraFields_TorchOp:
                start, number = event.start_time_ns, fields.sequence_number
                op = Op(name, start, event.end_time_ns, number, False, node)
                if name.startswith(_NODE):
                    op.name, op.is_node = name[len(_NODE) :], True
                    events.ops.append(op)
                    self._outside_ops(event.children, events, op)
                    continue
                kind = RecordScope.FUNCTION if name.startswith("aten::") else fields.scope
                if kind == RecordScope.BACKWARD_FUNCTION:
                    if scope is not None and scope.is_node:
                        scope.number = number  # its own is lost if a tensor's hook runs an op
                    self._outside_ops(event.children, events, scope)
                    continue
                if number >= 0:
                    events.ops.append(op)
                if name.endswith(_COMPILING):  # its forward and backward are of fake tensors
                    op.name = "compiling"
                    self._inside_op(event.children, events, op, None, False)
                elif kind == RecordScope.FUNCTION and "::" in name:
                    events.uses.append((start, 0, 0, op, fields))
                    self._inside_op(event.children, events, op, _cast(name, fields), False)
                else:
                    _note_scope(op, events)
                    self._outside_ops(event.children, events, op)

    def _inside_op(
        self, tree: list[Any], events: Events, op: Op, cast: str | None, allocated: bool
    ) -> bool:
        for event in tree:
            name = event.name
            if name in _VIEWS and _only_views(event):
                continue
            fields = event.extra_fields
            if type(fields) is _ExtraFields_Allocation:
                allocated |= self._allocation(event, fields, events, op, cast)
            elif type(fields) is _ExtraFields_TorchOp:
                if allocated and not name.startswith("aten::empty"):
                    events.uses.append((event.start_time_ns, 0, 0, op, fields))
                inner = cast or _cast(name, fields)
                allocated = self._inside_op(event.children, events, op, inner, allocated)
        return allocated

    def _allocation(
        self, event: Any, fields: Any, events: Events, op: Op | None, cast: str | None
    ) -> bool:
        if fields.device != self._device:
            return False
        size = fields.alloc_size
        if size > 0 and not fields.total_allocated:
            events.mapped[fields.ptr] = event.start_time_ns
            return False  # a mapped file, whose tensors the meter adopts one by one
        events.memory.append((event.start_time_ns, fields.ptr, size, op, cast))
        return bool(size > 8)  # nobody needs the shape of a scalar inside an op


def before_swaps(stop: Callable[[], None]) -> Callable[[], None]:
    """`swap_tensors` refuses a tensor that a profile has seen, and `Module.to` may call it."""

    def wrap(swap: Callable[..., None]) -> Callable[..., None]:
        def swapped(*tensors: torch.Tensor) -> None:
            if autograd.running_backward() is None:  # torch cannot stop inside backward
                stop()
            swap(*tensors)

        return swapped

    return patch(torch._C, "_swap_tensor_impl", wrap)


def _end_open_scopes() -> None:
    """One that ended under a later profile would write into this one's freed events."""
    for scope in instances_of(record_function):
        if getattr(scope, "record", None) is not None:
            record_function.__exit__(scope, None, None, None)  # a second time does nothing


def _note_scope(scope: Op, events: Events) -> None:
    if scope.name.startswith("Torch-Compiled Region"):
        events.compiled = True
    elif scope.name == "CompiledFunction":
        events.compiled_forwards.add(scope)
    elif scope.name.startswith("## Call CompiledFxGraph"):  # and a long hash
        scope.name = "compiled graph"
    elif scope.name.startswith("FSDP::all_gather"):
        events.gathers.add(scope)


def _only_views(event: Any) -> bool:
    """Not so for a sparse tensor, whose transpose is a copy, or a subclass that computes."""
    return all(child.name in _VIEWS and _only_views(child) for child in event.children)


def _cast(name: str, fields: Any) -> str | None:
    if name != "aten::_to_copy" or not (inputs := _inputs(fields)):
        return None
    return dtype_name(inputs[0][2]) if inputs[0][2] in HALF else None


def _inputs(fields: Any, in_backward: bool = False) -> list[Use]:
    uses, product = [], in_backward and fields.name == "aten::mm"
    for value in fields.inputs:
        for item in value if type(value) is list else (value,):
            if address := getattr(item, "storage_data_ptr", None):
                shape = item.sizes
                if product and item.strides == [1, shape[0]] and min(shape) > 1:
                    shape.reverse()  # backward gives it a transposed view
                uses.append((address, shape, item.dtype))
    return uses
