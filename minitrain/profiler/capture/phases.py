"""Follow a step through its phases, whoever runs the loop, and read the meter at each boundary."""

import functools
import itertools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from minitrain.engine import autograd
from minitrain.engine.intercept import never_compiled, observable, observe
from minitrain.engine.nested import tensors_in
from minitrain.engine.wrappers import unwrap
from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.collection_log import CollectionLog
from minitrain.profiler.capture.eval_graphs import is_wanted
from minitrain.profiler.capture.guard import guarded
from minitrain.profiler.capture.meters import Reading
from minitrain.profiler.capture.open_step import OpenStep
from minitrain.profiler.capture.patch import patch
from minitrain.profiler.capture.shared_memory import after_sharing, count_received
from minitrain.profiler.capture.tracing.tracer import Tracer
from minitrain.profiler.run.records import EvalGraph, Phases, Step

_NO_FORWARD = ("_forward_unimplemented", "LightningModule.forward")  # as of a ModuleDict
_MOST_EVAL_CALLS = autograd.MOST_NODES // 4  # their graphs may form one chain, as a cell's do


def _hook_optimizers(hooks: dict[int, Any], hook: Callable[..., None]) -> Callable[[], Any]:
    """Under the same key each time. With a new one, every `enable` would recompile their steps."""
    key = next(key for key in itertools.count(-1, -1) if key not in hooks)
    hooks[key] = hook
    return functools.partial(hooks.pop, key, None)


def _is_training(module: nn.Module) -> bool:
    return getattr(unwrap(module), "training", False)  # `torch.jit.freeze` drops it


def _is_any_training(model: nn.Module) -> bool:
    """A loop sets the modes of a GAN's halves, and not of the container that it gave us."""
    parts = model.children() if type(model) in (nn.ModuleDict, nn.ModuleList) else [model]
    return any(map(_is_training, parts))


def _unexpanded(tensor: torch.Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


class PhaseLog:
    """A step starts in `data`. Calling the model starts `forward`, which includes the loss."""

    def __init__(self, census: Census, on_error: Callable[[Exception], None]) -> None:
        self.on_error = on_error
        # Told of each call of the model, until one of them has made this a train step.
        self.on_call: Callable[[bool], None] = lambda _training: None
        self._census, self._meter = census, census.meter
        self.step = OpenStep()
        self.tracer: Tracer | None = None
        self.phase = self.activity = "data"
        self.failed_in: tuple[int, str] | None = None  # id of an exception, and where it began
        self.has_trained = self._has_used_graph = False
        self._trained_unseen = False  # the latest backward with no call before it was in train mode
        self._optimizing = 0  # the id of the outermost optimizer that is running
        self._depth = 0  # of calls to the modules that are observed
        self._parts: list[Callable[[], None]] = []  # each stops observing one
        self._parts_final = False
        self._eval_calls = 0  # with gradients on, since the latest backward
        self._regions: list[str] = []
        self._region_node = 0  # the next node's number, when the latest one began
        self._region_began_in = "data"  # the activity then
        self._ended: Phases = {}  # of the step before this one
        self._meter.read()  # the first peak starts here
        self._collections = CollectionLog(self._meter.live_bytes)
        self._undo = [
            self._collections.close,
            patch(torch.autograd, "backward", self._wrap_backward),
            *after_sharing(self._after_sharing),
            observe(census.model, self),
            self._forget_parts,
            _hook_optimizers(_global_optimizer_pre_hooks, self._before_optimizer),
            _hook_optimizers(_global_optimizer_post_hooks, self._after_optimizer),
        ]
        if isinstance(census.model, nn.parallel.DistributedDataParallel):
            self._undo.append(observe(census.model.module, self))  # validation often calls that
        # An adapter's `generate` calls the model inside it.
        whole = census.model, unwrap(census.model)
        inner = [p for p in observable(census.model) if hasattr(type(p), "generate")]
        inner = [part for part in inner if part not in whole]
        self._undo += [observe(part, self) for part in inner]
        self._generating = set(map(id, inner))
        if getattr(getattr(census.model, "forward", None), "__qualname__", None) in _NO_FORWARD:
            self._observe_parts()

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def end_step(self) -> tuple[OpenStep, Reading | None]:
        step, reading = self.step, self._meter.read()
        self._end_phase(reading and (reading.peak_bytes, reading.live_bytes))
        step.collected_bytes, self._ended = self._collections.take(), step.phases
        self._has_used_graph |= step.graphs.count > len(step.graphs.unused)
        if not step.evaluated:
            # A validation may never call the model, but an averaged copy, or `model.encode`.
            training = _is_any_training(self._census.model)
            if step.trained:
                self._trained_unseen = training
            sets_modes = self.has_trained or self._trained_unseen
            step.evaluated = not training and (sets_modes or not torch.is_grad_enabled())
        self.step, self.activity, self._optimizing = OpenStep(step.graphs.index + 1), "data", 0
        self.phase = self._regions[-1] if self._regions else "data"
        return step, reading

    def is_in_a_pass(self) -> bool:
        """Whether the region that names this phase is building or differentiating a graph."""
        builds = self.activity == "forward" and self._region_node != autograd.next_node_number()
        return self.activity == "backward" or (builds and not self.step.has_no_graph())

    def sets_the_peak(self) -> bool:
        """Whether this phase has risen above all the others of the step before."""
        reading = self._meter.read(reset_peak=False)
        others = (sizes[0] for name, sizes in self._ended.items() if sizes and name != self.phase)
        return reading is not None and reading.peak_bytes > max(others, default=0)

    def wasted_graph(self, last: OpenStep, failed: bool) -> EvalGraph | None:
        """The end may have come before a backward, unless this loop's eval mode never has one."""
        if self._has_used_graph or (failed and not self.has_trained):
            return None
        return last.graphs.largest_unused() or (last.graphs.unfinished if failed else None)

    def was_to_train(self, failed: OpenStep, before: Step | None) -> bool:
        """A loop may train in eval mode, which is how `from_pretrained` leaves a model."""
        trains = before.mode == "train" if before else self._census.optimizer is not None
        return (
            trains
            and not self.has_trained
            and bool(failed.graphs.count or failed.graphs.unfinished)
        )

    def _end_phase(self, sizes: tuple[int, int] | None) -> None:
        phases, phase = self.step.phases, self.phase
        if phase in phases and sizes and (earlier := phases[phase]) and earlier[0] > sizes[0]:
            sizes = earlier[0], sizes[1]
        phases[phase] = sizes

    def _switch(self, activity: str) -> None:
        self.activity = activity
        phase = self._regions[-1] if self._regions else activity
        # A region of that name may be around a compiled whole step, or inside a closure.
        began_inside = activity != self._region_began_in
        if phase == "forward" and began_inside and activity in ("backward", "optimizer"):
            phase = activity
        if phase != self.phase:
            self._end_phase(self._meter.lap())
            self.phase = phase
        if self.tracer is not None:
            self.tracer.phase(phase, activity)

    @guarded
    def enter_region(self, name: str) -> None:
        self._regions.append(name)
        self._region_node, self._region_began_in = autograd.next_node_number(), self.activity
        evaluates = name == "forward" and not (self.step.trained or torch.is_grad_enabled())
        if evaluates and not _is_any_training(self._census.model):
            self.on_call(False)  # a compiled function may hide the call itself
        self._switch(self.activity)

    @guarded
    def leave_region(self, error: BaseException | None) -> None:
        self._note_error(error)
        self._regions.pop()
        self._switch(self.activity)

    def _note_error(self, error: BaseException | None) -> None:
        if error is not None and (self.failed_in is None or self.failed_in[0] != id(error)):
            self.failed_in = id(error), self.phase

    def note_batch(self, batch: Any, mode: str) -> int:
        """Returns its bytes."""
        tensors: dict[int, torch.Tensor] = {}
        size, largest = 0, None
        for tensor in tensors_in(batch):
            # A tensor with a history is the model's own result, fed back in. Its `grad_fn` is
            # not asked for: see `MOST_NODES`.
            if id(tensor) not in tensors and tensor.is_leaf:
                tensors[id(tensor)] = tensor
                self._census.count(tensor)  # from a worker or NumPy, it never met the allocator
                if tensor.layout is torch.strided and not tensor.is_nested:
                    size += tensor.nbytes if tensor.is_contiguous() else _unexpanded(tensor)
                    if largest is None or tensor.numel() > largest.numel():
                        largest = tensor
        if largest is not None and size > self.step.batches.get(mode, (0, None))[0]:
            self.step.batches[mode] = size, list(largest.shape)
        if self.tracer is not None:
            self.tracer.note_inputs(tensors.values())
        return size

    @guarded
    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth += 1
        if self._depth > 1 or autograd.running_backward() is not None:
            return
        if torch.jit.is_tracing() or torch.compiler.is_exporting():  # its sizes may be symbols
            return
        if self.failed_in and sys.exc_info()[1] is None:
            self.failed_in = None  # it was caught, and a later error may get its id
        training = _is_training(module)
        begins = training and not self.step.trained
        if not self.step.trained:
            self.step.began_in_eval |= not (training or _is_any_training(self._census.model))
            self.on_call(training)
        self.step.trained |= training
        self.step.called |= id(module) not in self._generating
        self.has_trained |= training
        self.step.evaluated, self.step.graphs.unfinished = True, None
        count_received(self._meter)
        size = self.note_batch((*args, *kwargs.values()), "train" if training else "test")
        if begins:
            self.step.live_at_call, self.step.first_batch = self._meter.live_bytes(), size
        if self.tracer is not None:
            self.tracer.note_weights()
            if begins and self.step.began_in_eval:
                self.tracer.note_training()
        self._switch("forward")
        if (first := autograd.next_node_number()) not in self.step.first_nodes[-1:]:
            self.step.first_nodes.append(first)
            self.step.callees.append(id(module))
        if not training and torch.is_grad_enabled() and not is_wanted((args, kwargs)):
            self._eval_calls += 1
            if self._eval_calls <= _MOST_EVAL_CALLS:
                self.step.graphs.begin((args, kwargs), self._live())

    @guarded
    def leave(self, module: nn.Module, output: Any) -> None:
        self._depth -= 1
        if not self._depth and self.step.graphs.first_node is not None:
            self.step.graphs.end(output, self._live(), lambda: self.step.graphs)

    def _live(self) -> int | None:
        reading = self._meter.read(reset_peak=False)
        return reading and reading.live_bytes

    def _wrap_backward(self, backward: Callable[..., None]) -> Callable[..., None]:
        # A hook on the model's output would miss the loss's own backward, often the very peak.
        @functools.wraps(backward)
        @never_compiled
        def watched(*args: Any, **kwargs: Any) -> None:
            if autograd.running_backward() is not None or not self._undo:
                return backward(*args, **kwargs)
            self._before_backward()
            backward(*args, **kwargs)
            self._after_backward(args[:1] or kwargs.get("tensors"))

        return watched

    @guarded
    def _after_sharing(self, old: int, storage: torch.UntypedStorage) -> None:
        self._meter.moved(old, storage)

    def _forget_parts(self) -> None:
        while self._parts:
            self._parts.pop()()

    def _observe_parts(self) -> None:
        self._forget_parts()
        self._parts = [observe(part, self) for part in list(observable(self._census.model))[1:]]

    @guarded
    def _before_backward(self) -> None:
        if not self._parts_final and (self._parts or not self.step.called):
            # The loop never calls the model, but `model.encode(x)`. By now it has all its parts.
            self._parts_final = True
            self._observe_parts()
        self.step.trained = self.step.began_backward = True
        self._eval_calls = 0
        if self.tracer is not None:
            self.tracer.note_weights()
        self._switch("backward")

    @guarded
    def _after_backward(self, losses: Any) -> None:
        self.step.after_backward = autograd.next_node_number()
        if self.step.graphs.unused:
            self.step.graphs.note_backward(losses)
        if self.tracer is not None:
            self.tracer.note_gradients()
        self._switch("optimizer" if self._optimizing else "other")  # as after a closure

    @guarded
    def _before_optimizer(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not self._census.follows(optimizer):
            return
        if autograd.running_backward() is not None:  # then its step is part of that
            if self.tracer is not None:
                self.tracer.note_gradients_of(optimizer)
            return
        self._optimizing, given = self._optimizing or id(optimizer), self._census.optimizer
        # Lightning runs the whole step as a closure, so the update comes only after its backward.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        waits = callable(closure) and not (self.step.trained or self.step.evaluated)
        # The given one may wrap this one. Any other may only be adapting the model in a test.
        if optimizer is given or optimizer.param_groups is getattr(given, "param_groups", None):
            if waits:
                self.on_call(True)
            self.step.trained = True
        if self.tracer is not None:
            self.tracer.note_gradients()  # the loop may have assigned them itself
            self.tracer.note_gathered_weights(self._census.model)
        if not waits:
            self._switch("optimizer")

    @guarded
    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._optimizing == id(optimizer):
            self._optimizing = 0
            self._switch("other")
