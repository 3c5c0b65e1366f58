"""The training loop."""

import contextlib
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from minitrain.engine import Engine, leftovers, sharding
from minitrain.engine.batch import split
from minitrain.engine.group import Group
from minitrain.errors import UsageError
from minitrain.profiler.mem_profiler import claim_for_job, recording_profiler
from minitrain.profiler.run.folder import RunFolder
from minitrain.trainer import checkpoint
from minitrain.trainer.changed_settings import group_setup
from minitrain.trainer.data import length_of
from minitrain.trainer.dispatch import Dispatcher
from minitrain.trainer.hooks import (
    AccuracyHook,
    BaseHook,
    LoggingHook,
    LossHook,
    LRSchedulerHook,
    MemTraceHook,
    ThroughputHook,
)
from minitrain.trainer.position import Position, onward, tell_epoch, token_of


def _is_list_of_batches(data: Any) -> bool:
    if not isinstance(data, list) or any(isinstance(item, torch.Tensor) for item in data):
        return False
    if len(data) == 2 and isinstance(data[0], Mapping):  # it may be named inputs, and a label
        return isinstance(data[1], Mapping) and not data[0].keys().isdisjoint(data[1])
    return True


class Trainer:
    """Runs an engine over data, and calls hooks in this order, lower priority first:

        after_hook_is_attached
        before_train
            before_train_epoch
                before_train_iter, after_batch (each micro-batch), after_train_iter, between_steps
            after_train_epoch
            before_test
                before_test_epoch
                    before_test_iter, after_batch, after_test_iter
                after_test_epoch
            after_test
        after_train

    Any exception, Ctrl-C included, goes to every hook's `on_exception` and is then raised again.
    """

    def __init__(
        self,
        engine: Engine,
        hooks: Iterable[BaseHook] = (),
        log_dir: str | os.PathLike[str] | RunFolder | None = None,
    ) -> None:
        """Hooks write into `log_dir`: by default, the folder of the profiler if it has one."""
        self.engine = engine
        self.hooks: list[BaseHook] = []
        # `step` is the one that is running or, between steps, the next.
        self.states: dict[str, Any] = {"step": 0, "epoch": 0, "mode": "train", "total_steps": None}
        self.states["metrics"] = {"train": {}, "test": {}}
        self.should_stop = False  # a hook sets it, on every rank, to end `fit` after this step
        self._own_hooks = list(hooks)
        self._dispatcher = Dispatcher(())  # it has hooks only inside `fit` and `evaluate`
        self._scored: dict[str, dict[str, Any]] = {}  # by mode, its latest AccuracyHook's options
        self._position = Position()
        self._unfinished: object = None  # stands for the loader of a `fit` that has not returned
        self._log_dir = log_dir
        self._folder = log_dir if isinstance(log_dir, RunFolder) else None
        self._resumed = False  # by any call, since a hook may first be given to a later one
        self._profile_to_resume = False
        self._last_step: int | None = None  # a stream's `len` may make `total_steps` lower
        self._first_group_setup: list[dict[str, str]] = []
        self._group: Group | None = None
        self._sums_tests = False  # whether hooks are adding up an evaluation's metrics
        self._had_targets = True  # the latest train step
        self._memory: MemTraceHook | None = None
        self._profiler_mode = "train"

    @property
    def log_dir(self) -> Path | None:
        """The run's folder, for hooks to write into. Known once hooks are attached."""
        return self._folder.path if self._folder else None

    def fit(
        self,
        train_dataloader: Iterable[Any],
        epochs: int | None = None,
        max_steps: int | None = None,
        test_dataloader: Iterable[Any] | None = None,
        test_interval: int = 1,
        hooks: Iterable[BaseHook] = (),
        display_progress: bool = False,
        resume: str | os.PathLike[str] | None = None,
    ) -> None:
        """Train for `epochs` or `max_steps`, whichever ends first; with neither, for one epoch.

        Evaluates after every `test_interval` epochs, and after the last. With `resume`, a run's
        folder, it goes on from the newest checkpoint, whose steps count towards the limits.
        """
        states, token = self.states, token_of(train_dataloader)
        if self._unfinished is not None and self._unfinished is not token:
            self._position = Position()
        self._unfinished = token
        epochs = 1 if epochs is None and max_steps is None else epochs
        resume = resume or None  # as from a variable that is not set
        step, epoch = (0, 0) if resume else (states["step"], states["epoch"])
        last_step = self._last_step = None if max_steps is None else step + max_steps
        last_epoch = None if epochs is None else epoch + epochs
        self.should_stop = False
        leftovers.collect()  # a loop's variables had the last trial's while this engine was built
        self._first_group_setup = group_setup(self.engine.optimizer)  # for checkpoints

        def count_steps() -> None:
            self._position.rescale(train_dataloader)
            states["total_steps"] = self._total_steps(train_dataloader, last_epoch, last_step)

        with self._running(hooks, display_progress, resume, before_attaching=count_steps):
            count_steps()  # a hook may have changed the accumulation

            def done() -> bool:
                out_of_steps = last_step is not None and states["step"] >= last_step
                out_of_epochs = last_epoch is not None and states["epoch"] >= last_epoch
                return self.should_stop or out_of_steps or out_of_epochs

            self.engine.train()
            self._set_mode("train")
            self._drop_stale_figures("train")
            self._call_beside_copies("before_train")
            if resume is not None and states["step"] and done() and test_dataloader is not None:
                self._test(test_dataloader)  # resuming voids the last one, which may have failed
            while not done():
                self._train_epoch(train_dataloader, done)
                due = done() or (test_interval and not states["epoch"] % test_interval)
                if test_dataloader is not None and due:
                    self._test(test_dataloader)
            if self._position.batches and states["step"] == last_step:
                # It resumed at its limit, which had ended that epoch.
                states["epoch"] += 1
                self._position = Position(saved_state=self._position.saved_state)
            self._dispatcher.call("after_train", self)
        self._unfinished = None

    def evaluate(
        self,
        test_dataloader: Iterable[Any],
        hooks: Iterable[BaseHook] = (),
        display_progress: bool = False,
    ) -> dict[str, Any]:
        """Run over the data once, without gradients, and return the test metrics."""
        if self._sums_tests:
            warnings.warn(
                "This evaluation runs the same hooks as the one that it is inside, whose metrics "
                "may be wrong. Call `evaluate` from after_test.",
                stacklevel=2,
            )
        hooks = list(hooks)
        given = any(isinstance(hook, AccuracyHook) for hook in (*self._own_hooks, *hooks))
        if "test" in self._scored and not given and not self._dispatcher.hooks:
            # First, so that a user's own figure wins.
            hooks.append(AccuracyHook(priority=-1, **self._scored["test"]))
        metrics = self.states["metrics"]["test"]
        # A hook may ask from inside another evaluation, whose figures later hooks still need.
        outer = dict(metrics) if self._dispatcher.hooks and self.states["mode"] == "test" else None
        with self._running(hooks, display_progress):
            self._test(test_dataloader)
        result = dict(self.states["metrics"]["test"])
        if outer is not None:
            metrics.clear()
            metrics.update(outer)
        return result

    def predict(self, data: Any) -> Any:
        """The model's output for one input or batch; for a loader, a list of its outputs."""
        if isinstance(data, str | numbers.Number):
            raise UsageError(
                f"predict takes a tensor, a batch of tensors or a loader, but found {data!r:.40}. "
                "Make tensors first, as with torch.from_numpy."
            )
        if not isinstance(data, torch.Tensor | tuple | list) and not hasattr(data, "keys"):
            return [self.predict(batch) for batch in data]
        if isinstance(data, torch.Tensor) or (isinstance(data, tuple | list) and len(data) == 1):
            data = (data if isinstance(data, torch.Tensor) else data[0], None)
        if _is_list_of_batches(data):
            return [self.predict(batch) for batch in data]
        args, kwargs, _ = split(self.engine._to_device(data))
        with self._evaluating(), torch.no_grad():
            return self.engine(*args, **kwargs)

    def _train_epoch(self, loader: Iterable[Any], done: Callable[[], bool]) -> None:
        self.engine.train()
        self._set_mode("train")
        tell_epoch(loader, self.states["epoch"])  # first, so that a hook may tell it otherwise
        self._call_beside_copies("before_train_epoch")
        self.engine.optimizer.zero_grad()  # as from a Fisher pass, which is no part of a step
        batches = self._position.start(loader, self.states["epoch"])
        while not done() and self._step("train", batches):
            self.states["step"] += 1
            self._dispatcher.call("between_steps", self)
        if not self._position.batches and not done():
            raise UsageError(
                "The training data gave no batch: it is empty, or was used up, or drop_last "
                "dropped its only one."
            )
        del batches  # stops the loader's workers
        self._dispatcher.call("after_train_epoch", self)
        self.states["epoch"] += 1
        self._position = Position()

    def _test(self, loader: Iterable[Any]) -> None:
        self._drop_stale_figures("test")
        self.engine._share_statistics()
        with self._evaluating():
            self._set_mode("test")
            self._dispatcher.call("before_test", self)
            outer, self._sums_tests = self._sums_tests, True
            try:
                self._dispatcher.call("before_test_epoch", self)
                batches, empty = onward(iter(loader)), True
                while self._step("test", batches):
                    empty = False
            finally:
                self._sums_tests = outer
            if empty:
                warnings.warn(
                    "The test data gave no batch: it is empty, or was used up.", stacklevel=1
                )
            if self._memory is not None:
                self._memory.end_evaluation()
            self._call_beside_copies("after_test_epoch")
            self._call_beside_copies("after_test")

    def _call_beside_copies(self, event: str) -> None:
        """For an event that may follow an evaluation, which leaves FSDP's root gathered."""
        with sharding.warning_of_lost_changes(self.engine.model, self.engine._shards):
            self._dispatcher.call(event, self)

    def _drop_stale_figures(self, mode: str) -> None:
        """An earlier call's would pass for this one's, if it lacks the hook that made them."""
        metrics = self.states["metrics"][mode]
        memory = metrics.get("memory")
        if self._memory is None and isinstance(memory, dict) and "phases" in memory:
            del metrics["memory"]
        if mode == "train" and not any(isinstance(hook, LRSchedulerHook) for hook in self.hooks):
            metrics.pop("lr", None)
        if found := [hook for hook in self._dispatcher.hooks if type(hook) is AccuracyHook]:
            self._scored[mode] = found[-1]._scoring
        elif mode in self._scored:
            metrics.pop("accuracy", None)

    def _step(self, mode: str, batches: Iterator[Any]) -> bool:
        if self._profiler_mode != mode:  # a hook caught the error of its own `evaluate`
            self._set_mode(mode)
        group = self._group = self.engine._next_group(batches)
        if group is None:
            return False
        if self._memory is not None:
            self._memory.note_batches([micro.batch for micro in group.micro_batches])
        # A rank that ran out of test data only keeps the others company.
        counts = mode == "train" or not group.micro_batches[0].filler
        if counts:
            self._dispatcher.call(f"before_{mode}_iter", self)
        result = self.engine._run_group(group, self._after_batch)
        if mode == "train":
            self._position.advance(len(group.micro_batches), group.samples)
            self._had_targets = bool(group.targets)
        if counts:
            self._dispatcher.call(f"after_{mode}_iter", self, *result)
        self._group = None
        del group, result  # the step is over only once its tensors are gone
        if self._memory is not None:
            self._memory.end_step(self)
        return True

    def _after_batch(self, output: Any, label: Any, loss: torch.Tensor) -> None:
        self._dispatcher.call("after_batch", self, output, label, loss)

    def _set_mode(self, mode: str) -> None:
        self.states["mode"] = self._profiler_mode = mode
        if self._memory is not None:
            self._memory.set_mode(mode)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        # Module by module, since a hook may have frozen some, such as batch norms, in eval mode.
        modes = {module: module.training for module in self.engine.model.modules()}
        training, mode = self.engine.training, self.states["mode"]
        if isinstance(criterion := self.engine.criterion, torch.nn.Module):
            # Not `eval()`, which an exported module refuses. A frozen one has no mode.
            for module in [own for own in criterion.modules() if getattr(own, "training", False)]:
                modes[module], module.training = True, False
        self.engine.eval()
        try:
            yield
        finally:  # or after a caught error, every step would only evaluate
            if training:
                self.engine.train()
            for module, was_training in modes.items():
                module.training = was_training
        self._set_mode(mode)  # not after an error, whose record says where it happened

    def _total_steps(
        self, loader: Iterable[Any], last_epoch: int | None, last_step: int | None
    ) -> int | None:
        totals = [] if last_step is None else [last_step]
        if last_epoch is not None and (batches := length_of(loader)) is not None:
            per_epoch = -(-batches // self.engine.gradient_accumulation)
            done = -(-self._position.batches // self.engine.gradient_accumulation)
            totals.append(
                self.states["step"] + (last_epoch - self.states["epoch"]) * per_epoch - done
            )
        return min(totals, default=None)

    @contextlib.contextmanager
    def _running(
        self,
        extra: Iterable[BaseHook],
        display_progress: bool,
        resume: str | os.PathLike[str] | None = None,
        before_attaching: Callable[[], None] = lambda: None,
    ) -> Iterator[None]:
        """Attach hooks for one call. A hook may call `evaluate`, which then uses the same ones."""
        if self._dispatcher.hooks:
            if any(type(hook) not in map(type, self.hooks) for hook in extra):
                warnings.warn("Inside `fit`, `hooks` is ignored: give them to `fit`.", stacklevel=4)
            group, memory, mode = self._group, self._memory, self.states["mode"]
            self._memory = None if group else memory  # inside a step, it is that hook's phase
            try:
                yield
            finally:
                self._group, self._memory, self.states["mode"] = group, memory, mode
            return
        self._attach([*self._own_hooks, *extra], display_progress)
        try:
            hook_states = {} if resume is None else checkpoint.restore(self, resume)
            if self._folder is None and isinstance(self._log_dir, str | os.PathLike):
                self._folder = claim_for_job(self._log_dir)
            before_attaching()
            with checkpoint.restoring_hooks(self, hook_states):
                self._dispatcher.call("after_hook_is_attached", self)
            del hook_states
            yield
        except BaseException as error:
            if self._memory is not None:
                self._memory.finish(error)  # first: the hooks below must not meet the limit
            self._dispatcher.report(self, error)
            raise
        else:
            if self._memory is not None:
                self._memory.finish(None)
        finally:
            self._dispatcher, self._memory, self._group = Dispatcher(()), None, None

    def _attach(self, hooks: list[BaseHook], display_progress: bool) -> None:
        always: list[type[BaseHook]] = [LossHook, ThroughputHook]
        always += [LoggingHook] * display_progress
        always += [MemTraceHook] * (recording_profiler(self.engine.model) is not None)
        self._dispatcher = Dispatcher(hooks, always)
        self.hooks = self._dispatcher.hooks
        self._memory = next((h for h in self.hooks if isinstance(h, MemTraceHook)), None)
