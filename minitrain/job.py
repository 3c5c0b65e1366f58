"""From a config to objects."""

import os
import warnings
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, default_collate

from minitrain.builder import Builder, loss_arguments, makes_a_function
from minitrain.config import Config
from minitrain.engine import BaseOpHook, BaseSchedule, Engine, parallel, sharding
from minitrain.registry import DATASETS, HOOKS, MODELS, OPHOOKS, SCHEDULES, Registry
from minitrain.trainer.data import Loader, length_of
from minitrain.trainer.hooks import BaseHook, LRSchedulerHook
from minitrain.trainer.randomness import seed_everything
from minitrain.yaml_file import Document, Key

# Each component's registry, what it must turn out to be, and what the launcher gives it.
_COMPONENTS: dict[Key, tuple[Registry | None, type, tuple[str, ...]]] = {
    ("model",): (MODELS, nn.Module, ()),
    ("criterion",): (None, Callable, ()),  # type: ignore[dict-item]
    ("optimizer",): (None, torch.optim.Optimizer, ("params", "model")),
    ("lr_scheduler",): (None, torch.optim.lr_scheduler.LRScheduler, ("optimizer",)),
    ("data", "train"): (DATASETS, object, ()),
    ("data", "test"): (DATASETS, object, ()),
    ("data", "collate_fn"): (None, Callable, ()),  # type: ignore[dict-item]
    ("data", "test_collate_fn"): (None, Callable, ()),  # type: ignore[dict-item]
    ("engine", "schedule"): (SCHEDULES, BaseSchedule, ()),
    ("engine", "ophooks"): (OPHOOKS, BaseOpHook, ()),
    ("trainer", "hooks"): (HOOKS, BaseHook, ("priority", "optimizer")),
}


def _has_splits(dataset: Any) -> bool:
    if isinstance(dataset, dict) and not isinstance(dataset, Dataset):
        return "train" in dataset and 0 not in dataset
    return type(dataset) in (tuple, list) and isinstance(dataset[0], Dataset)


class Job:
    """Builds the parts of a config. Every name and argument is checked before anything is built."""

    def __init__(self, config: Config, document: Document) -> None:
        self.config, self.document = config, document
        # A file of imports may split its data as it runs, or make a teacher unlike the model.
        seed_everything(config.seed ^ 0x5EED)
        self._builder = Builder(document, config.imports)
        for section, (registry, _, given) in _COMPONENTS.items():
            for key, spec in self._specs(section):
                if isinstance(spec, dict) and "type" not in spec:
                    raise document.error((*key, "type"), "is required.")
                self._builder.check(spec, key, registry, given + self._loss_arguments(key, spec))
        cuda = torch.cuda.is_available()
        if config.device == "cuda" and not cuda:
            raise document.error(("device",), "is cuda, but torch finds no CUDA device. Use auto.")
        self.device = torch.device("cpu")
        if cuda and config.device != "cpu":
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))

    def _specs(self, section: Key) -> list[tuple[Key, Any]]:
        value: Any = self.config
        for name in section:
            value = getattr(value, str(name))
        if isinstance(value, list):
            return [((*section, index), spec) for index, spec in enumerate(value)]
        return [] if value is None else [(section, value)]

    def _loss_arguments(self, key: Key, spec: Any) -> tuple[str, ...]:
        if key != ("criterion",):
            return ()
        return loss_arguments(self._builder.resolve(spec["type"], (*key, "type")), spec)

    def _make(self, section: Key, key: Key, spec: Any, **given: Any) -> Any:
        registry, kind, _ = _COMPONENTS[section]
        if isinstance(spec, str):  # a function to use as it is, or a class of such
            named = self._builder.resolve(spec, key)
            return named() if makes_a_function(named) else named
        if self._loss_arguments(key, spec):
            return self._builder.bind(spec, key)
        built = self._builder.build(spec, key, registry, **given)
        if not isinstance(built, kind):
            found = type(built).__name__
            raise self.document.error(key, f"must be a {kind.__name__}, and {found} is not one.")
        return built

    def _all(self, *section: str, **given: Any) -> list[Any]:
        return [self._make(section, key, spec, **given) for key, spec in self._specs(section)]

    def _one(self, *section: str, **given: Any) -> Any:
        return next(iter(self._all(*section, **given)), None)

    def model(self) -> nn.Module:
        seed_everything(self.config.seed)
        return self._one("model")

    def criterion(self) -> Any:
        return self._one("criterion")

    def engine(self, model: nn.Module, criterion: Any = None) -> Engine:
        settings = self.config.engine
        if settings.parallel == "fsdp" and parallel.world_size() > 1:
            try:
                sharding.shard(model, self.device)  # moves it block by block
            except ValueError as error:  # such as at a scalar parameter
                raise self.document.error(
                    ("engine", "parallel"), f": {error} Or use ddp."
                ) from None
        elif any(t.device != self.device for t in (*model.parameters(), *model.buffers())):
            model.to(self.device)
        optimizer = self._one("optimizer", params=list(model.parameters()), model=model)
        criterion = self.criterion() if criterion is None else criterion
        if isinstance(criterion, nn.Module) and any(
            p.requires_grad for p in criterion.parameters()
        ):
            warnings.warn(
                "The optimizer is not given the criterion's parameters. To train them, compute "
                "the loss in the model; or freeze them, which saves their gradients.",
                stacklevel=1,
            )
        return Engine(
            model,
            optimizer,
            criterion,
            schedule=self._one("engine", "schedule"),
            ophooks=self._all("engine", "ophooks"),
            **settings.model_dump(exclude={"parallel", "schedule", "ophooks"}),
        )

    def dataset(self, split: str) -> Any:
        seed_everything(self.config.seed)
        dataset = self._one("data", split)
        if dataset is None and split == "test":
            if self.config.data.test is not None:
                warnings.warn("data.test returned None, so nothing is evaluated.", stacklevel=1)
            return None
        if not hasattr(dataset, "__getitem__") and not hasattr(dataset, "__iter__"):
            raise self.document.error(
                ("data", split), f"is a {type(dataset).__name__}, not a data set."
            )
        if length_of(dataset) == 0:
            raise self.document.error(("data", split), "is empty.")
        if self.config.data.collate_fn is None and _has_splits(dataset):
            raise self.document.error(
                ("data", split), "holds several data sets. Have it return one, by an argument."
            )
        indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if not indexed and not isinstance(dataset, IterableDataset):
            wanted = "needs __getitem__ and __len__, or must be a torch IterableDataset."
            raise self.document.error(("data", split), wanted)
        return dataset

    def loader(self, split: str) -> Loader | None:
        data, dataset = self.config.data, self.dataset(split)
        if dataset is None:
            return None
        return Loader(
            dataset,
            data.batch_size,
            shuffle=data.shuffle and split == "train",
            drop_last=data.drop_last and split == "train",
            seed=self.config.seed,
            collate=self.collate(split),
            num_workers=data.num_workers,
            pin_memory=data.pin_memory and self.device.type == "cuda",
            stream_is_split=data.stream_is_split,
        )

    def collate(self, split: str = "train") -> Callable[[list[Any]], Any]:
        own = self._one("data", "test_collate_fn") if split == "test" else None
        return own or self._one("data", "collate_fn") or default_collate

    def hooks(self, engine: Engine) -> list[BaseHook]:
        hooks, section = [], ("trainer", "hooks")
        for key, spec in self._specs(section):
            # Any hook can be given a priority, whether or not its constructor takes one.
            spec, given = dict(spec), {"optimizer": engine.optimizer}
            if (priority := spec.pop("priority", None)) is not None:
                if type(priority) not in (int, float):
                    raise self.document.error((*key, "priority"), "should be a number.")
                given["priority"] = priority
            hooks.append(self._make(section, key, spec, **given))
            hooks[-1].priority = given.get("priority", hooks[-1].priority)
        if (scheduler := self._one("lr_scheduler", optimizer=engine.optimizer)) is not None:
            hooks.append(LRSchedulerHook(scheduler))
        return hooks
