"""The engine: a model, its optimizer and criterion, and one step of training."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from minitrain.engine import leftovers, parallel, sharding, update_checks
from minitrain.engine.batch import count_targets, for_criterion, is_summed, moved, own_loss, split
from minitrain.engine.gradients import clip_gradients, muted
from minitrain.engine.group import Group, form_group
from minitrain.engine.hook_methods import warn_of_unknown_events
from minitrain.engine.intercept import compile_in_place
from minitrain.engine.nested import map_tensors
from minitrain.engine.ophook import BaseOpHook, OpHookSet
from minitrain.engine.optimizers import weights_of
from minitrain.engine.recompute import checkpoint_activations
from minitrain.engine.replicas import Replicas
from minitrain.engine.schedule import BaseSchedule, NonPipelineSchedule
from minitrain.engine.wrappers import unwrap
from minitrain.errors import UsageError

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def device_of(model: nn.Module) -> torch.device:
    return next((p.device for _, p in model.named_parameters()), torch.device("cpu"))


def weight_sizes(model: nn.Module) -> dict[str, int]:
    named = unwrap(model).named_parameters()
    return {name: own.numel() for name, own in named if type(own) is nn.Parameter}


class Engine:
    """Runs steps on the device that the model is on.

    In a process group of several ranks, a model that is not sharded or wrapped already is run
    under DistributedDataParallel. `engine.model` has no such wrapper.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        criterion: Callable[[Any, Any], Tensor] | None = None,
        *,
        schedule: BaseSchedule | None = None,
        ophooks: Iterable[BaseOpHook] = (),
        gradient_accumulation: int = 1,
        gradient_clipping: float | None = None,
        precision: str = "fp32",
        activation_checkpointing: Sequence[str] = (),
        compile: bool = False,
        find_unused_parameters: bool = False,
    ) -> None:
        if precision.lower() not in _PRECISIONS:
            raise UsageError(f"precision must be fp32, bf16 or fp16, not {precision!r}.")
        if gradient_accumulation < 1:
            raise UsageError("gradient_accumulation must be 1 or more.")
        if gradient_clipping is not None and gradient_clipping < 0:
            raise UsageError("gradient_clipping must not be negative.")
        self._model, self.optimizer, self.criterion = model, optimizer, criterion
        self.schedule = schedule or NonPipelineSchedule()
        self.gradient_accumulation = gradient_accumulation
        self.gradient_clipping = gradient_clipping
        self.device = device_of(model)
        self.training = True
        self.grad_norm: Tensor | None = None  # before clipping; set until the next step
        self.skipped_update = False  # the latest update overflowed in fp16
        self._dtype = _PRECISIONS[precision.lower()]
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self._dtype is torch.float16)
        self._recomputes = bool(activation_checkpointing)
        self._loss_scale = 1.0
        self._ran_backward = False
        self._checked = False  # for gradients that the optimizer lacks, which is done once
        self._has_updated = False  # after a backward; clipping may be turned on only later
        self._interrupted = False  # the latest step did not get to free its gradients

        if isinstance(criterion, nn.Module):
            criterion.to(self.device)
        for module in model.modules() if self._dtype and self.device.type == "cpu" else ():
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False  # that path fails under the CPU's autocast
        checkpoint_activations(model, activation_checkpointing or ())
        if compile:
            compile_in_place(model)
        leftovers.collect()
        if activation_checkpointing or compile:
            leftovers.watch(self)
        self._runner, self._shards = model, sharding.shards_of(model)
        self._replicas: Replicas | None = None
        wrapped = sharding.is_sharded(model) or hasattr(model, "no_sync")
        if parallel.world_size() > 1 and not wrapped:
            self._replicas = Replicas(model, find_unused_parameters)
            self._runner = self._replicas.wrap()
        elif find_unused_parameters and sharding.is_sharded(model):
            sharding.reduce_unused_parameters(model)
        self._weight_sizes = weight_sizes(model)  # before anything can release one
        self._ophooks = OpHookSet(model)
        for hook in ophooks:
            self.add_hook(hook)
        self.schedule.initialize(self)

    @property
    def model(self) -> nn.Module:
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        if unwrap(model) is not unwrap(getattr(self, "_runner", model)):
            warnings.warn(
                "The engine goes on running the model that it was built with, while checkpoints "
                "will hold this one. Swap the weights with load_state_dict, or build another "
                "Engine.",
                stacklevel=2,
            )
        self._model = model

    @property
    def ophooks(self) -> list[BaseOpHook]:
        return list(self._ophooks.hooks)

    def add_hook(self, hook: BaseOpHook) -> None:
        """Add an ophook. A second one of the same type gives a warning and is not added."""
        self._ophooks.add(hook)
        warn_of_unknown_events(hook, BaseOpHook, ("pre_", "post_"))

    def remove_hook(self, hook: BaseOpHook | type[BaseOpHook]) -> None:
        """Remove an ophook, given as itself or as its type."""
        self._ophooks.remove(hook)

    def train(self) -> None:
        self.training = True
        self._runner.train()

    def eval(self) -> None:
        self.training = False
        self._runner.eval()

    def step(self, batches: Iterable[Any]) -> tuple[Any, Any, Tensor]:
        """Make one update from the next `gradient_accumulation` batches, or evaluate the next one.

        Returns the last micro-batch's output and label, and the loss of the whole step, detached.
        Raises StopIteration when there is no batch left.
        """
        if isinstance(batches, Mapping) or (
            isinstance(batches, tuple | list) and any(isinstance(b, Tensor) for b in batches)
        ):
            batches = [batches]  # one batch, not a series of them
        elif isinstance(batches, DataLoader):
            warnings.warn(
                "A loader starts again at each step: keep one iter(loader).", stacklevel=2
            )
        group = self._next_group(batches)
        if group is None:
            raise StopIteration
        return map_tensors(Tensor.detach, self._run_group(group))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model at the engine's precision, through DDP if there is one."""
        with self._autocast():
            return self._runner(*args, **kwargs)

    def forward(self, batch: Any) -> tuple[Any, Any, Tensor]:
        """The output, label and loss of a batch that is on the device."""
        args, kwargs, label = split(batch)
        with self._autocast():
            output = self._runner(*args, **kwargs)
            if self.criterion is None:
                return output, label, own_loss(output)
            return output, label, self.criterion(for_criterion(output), label)

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of the current micro-batch's share of the step."""
        # With no target the loss is 0/0. Only other ranks, waiting in a collective, need it run.
        if not self.training or (self._loss_scale == 0 and parallel.world_size() == 1):
            return
        loss = loss if self._loss_scale == 1 else loss * self._loss_scale
        self._ran_backward = True
        try:
            with contextlib.nullcontext() if self._loss_scale else muted(loss):
                self.scaler.scale(loss).backward()
        finally:
            self._ophooks.close_backward()

    def _share_statistics(self) -> None:
        """DDP shares them too, but not if its previous forward had gradients off."""
        if self._replicas or sharding.is_sharded(self.model):
            ignored = getattr(self._runner, "parameters_to_ignore", ())
            sharding.share_statistics(self.model, ignored)

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self._dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self._dtype)

    def _to_device(self, batch: Any) -> Any:
        device = self.device
        if device.type == "cpu":
            return map_tensors(lambda tensor: tensor.to(device), batch)
        # Only a copy towards an accelerator is safe to leave unfinished.
        return map_tensors(
            lambda tensor: tensor.to(device, non_blocking=True),
            batch,
            lambda other: moved(other, device),
        )

    def _next_group(self, batches: Iterable[Any]) -> Group | None:
        model = unwrap(self.model)
        own = list(itertools.islice(batches, self.gradient_accumulation if self.training else 1))
        summed = is_summed(model, self.criterion)
        weighs = not summed and (len(own) > 1 or parallel.world_size() > 1)
        return form_group(
            own,
            lambda batch: count_targets(batch, model, self.criterion, weighs),
            summed,
            self.device,
        )

    def _run_group(
        self, group: Group, after_batch: Callable[[Any, Any, Tensor], None] | None = None
    ) -> tuple[Any, Any, Tensor]:
        if self.training:  # a hook may evaluate in the middle of a step
            if self._interrupted:
                self.optimizer.zero_grad()
            self.grad_norm, self._interrupted = None, True
            if self._replicas and self._replicas.is_outdated(weights_of(self.optimizer)):
                self._runner = unwrap(self._runner)  # frees the old buckets first
                self._runner = self._replicas.wrap()
        try:
            result, total = self._run_micro_batches(group, after_batch)
        finally:
            self._loss_scale = 1.0
        ranks = parallel.world_size()
        if self.training:
            if ranks > 1 and not group.targets:
                self._drop_zero_gradients()
            self._update()
        if ranks > 1 or total is None:
            total = torch.zeros((), device=self.device) + (0 if total is None else total.sum())
            if ranks > 1:
                torch.distributed.all_reduce(total)
        return result[0], result[1], total

    def _run_micro_batches(
        self, group: Group, after_batch: Callable[[Any, Any, Tensor], None] | None
    ) -> tuple[tuple[Any, Any, Tensor], Tensor | None]:
        """The last one's result, and this rank's share of the step's loss."""
        total, ranks = None, parallel.world_size()
        for index, micro in enumerate(group.micro_batches, 1):
            result = None  # or the previous output would live through this forward
            self._loss_scale = micro.share * ranks  # DDP and FSDP average
            with (
                torch.set_grad_enabled(self.training),
                parallel.gradient_sync(self._runner, index == len(group.micro_batches)),
            ):
                result = self.schedule.forward_backward_step(self, self._to_device(micro.batch))
            if result is None or type(result) is Tensor:
                raise UsageError("forward_backward_step must return (output, label, loss).")
            result = (result[0], result[1], result[2].detach())
            if micro.share:
                part = result[2] if micro.share == 1 else result[2].float() * micro.share
                total = part if total is None else total + part
            elif self.training and not micro.filler and result[2].nan_to_num().any():
                warnings.warn(
                    "A batch has a loss, but no label that counts, so it is not trained on. If "
                    "some should, give the criterion, or the model if there is none, "
                    "count_targets(batch).",
                    stacklevel=1,
                )
            if after_batch is not None and not micro.filler:
                after_batch(*result)
        assert result is not None
        return result, total

    def _drop_zero_gradients(self) -> None:
        """One process would have run no backward. Any other than 0 is from a hook's own."""
        gradients = [weight.grad for weight in weights_of(self.optimizer)]
        own = any(sharding.local(each).any() for each in gradients if each is not None)
        if parallel.sum_over_ranks([own], self.device) == [0]:
            self.optimizer.zero_grad()

    def _update(self) -> None:
        self.skipped_update, scaled = False, self.scaler.is_enabled()
        first = self._ran_backward and not self._has_updated
        self._has_updated |= first
        if (scaled or self.gradient_clipping) and self._ran_backward and not self._checked:
            self._checked = True
            update_checks.warn_unless_optimized(self.model, weights_of(self.optimizer), scaled)
        elif first and type(self.schedule) is NonPipelineSchedule:
            update_checks.warn_of_another_model(self.model, self.optimizer)
        if scaled and any(p.grad is not None for p in weights_of(self.optimizer)):
            self.scaler.unscale_(self.optimizer)
            self.skipped_update = update_checks.overflowed(self.scaler)
        if not self.skipped_update:
            if self.gradient_clipping:
                self.grad_norm = clip_gradients(weights_of(self.optimizer), self.gradient_clipping)
            scaling, self._ran_backward = self.scaler.state_dict(), False
            self.schedule.optimizer_step(self)
            if self._ran_backward:
                still_scaled = scaled and scaling == self.scaler.state_dict()
                update_checks.warn_of_late_backward(still_scaled, bool(self.gradient_clipping))
        for hook in self._ophooks.hooks:
            hook.post_iter()
        self.optimizer.zero_grad()
        self._interrupted = False
        if self._replicas:
            self._replicas.after_update(self.device)
