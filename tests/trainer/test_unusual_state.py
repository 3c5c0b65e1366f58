"""Models, optimizers and schedulers whose state is not all dense tensors of a fixed shape."""

import enum
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.optim.lr_scheduler import LRScheduler, StepLR
from torch.utils.data import DataLoader

from minitrain.cli import main
from minitrain.engine import Engine
from minitrain.errors import UsageError
from minitrain.trainer import Trainer, load_weights
from minitrain.trainer.hooks import CheckpointHook, LRSchedulerHook
from tests.helpers import same_weights
from tests.trainer.parts import Points


class Plain(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))


class FadesIn(Plain):
    calls = 0

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls / 10


class Centres(Plain):
    def __init__(self, start=None):
        super().__init__()
        self.register_buffer("mean", start)

    def forward(self, x):
        if self.mean is None or not self.mean.numel():
            self.mean = x.mean(0)
        return super().forward(x - self.mean)


class Quantized(Plain):
    def __init__(self):
        super().__init__()
        self.qconfig = quantization.get_default_qat_qconfig()
        quantization.prepare_qat(self, inplace=True)


class Graph(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("near", torch.eye(8).to_sparse())

    def forward(self, x):
        self.near = self.near * 0.9
        return super().forward(torch.sparse.mm(self.near, x.T).T)


class Converts(Plain):
    def _load_from_state_dict(self, state, *args):
        state.update({name: weight + 1 for name, weight in state.items()})
        super()._load_from_state_dict(state, *args)


class Assigns(Plain):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state, strict, assign=True)


class SavesDoubles(Plain):
    def state_dict(self):
        return {name: weight.double() for name, weight in super().state_dict().items()}


class Bag(nn.EmbeddingBag):
    def __init__(self):
        super().__init__(10, 2, sparse=True)

    def forward(self, x):
        return super().forward((x.abs() * 10).long() % 10)


class Slows(torch.optim.SGD):
    updates = 0

    def step(self):
        self.updates += 1
        self.param_groups[0]["lr"] = 0.1 / self.updates
        super().step()

    def state_dict(self):
        return super().state_dict() | {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state.get("updates", 0)
        super().load_state_dict(state)


class CountsInState(torch.optim.SGD):
    def step(self):
        self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
        self.param_groups[0]["lr"] = 0.1 / self.state["k"].item()
        super().step()


class ByDimension(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            for dim in range(weight.dim()):
                total = self.state[weight].get(dim, 1) + weight.grad.square().sum(dim, keepdim=True)
                self.state[weight][dim] = total
                weight.grad /= total
        super().step()


class Both(torch.optim.Optimizer):
    def __init__(self, weights):
        self.inner = [torch.optim.Adam(weights[:1]), torch.optim.RMSprop(weights[1:])]
        super().__init__([own.param_groups[0] for own in self.inner], {})

    def step(self):
        for own in self.inner:
            own.step()

    def state_dict(self):
        return {"inner": [own.state_dict() for own in self.inner]}

    def load_state_dict(self, state):
        for own, saved in zip(self.inner, state["inner"], strict=True):
            own.load_state_dict(saved)


class Listed(Both):
    def __init__(self, weights):
        super().__init__(weights)
        del self.defaults

    def zero_grad(self):
        for own in self.inner:
            own.zero_grad()

    def state_dict(self):
        return super().state_dict()["inner"]

    def load_state_dict(self, state):
        super().load_state_dict({"inner": state})


class WarmsUp(LRScheduler):
    def __init__(self, optimizer):
        self.after = StepLR(optimizer, 2, 0.5)
        self.curves = [lambda step: math.sin(step + 1)]
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [rate * self.curves[0](self.last_epoch) for rate in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


def fit(run, steps, build=Plain, optimize=None, schedule=None, **options):
    torch.manual_seed(0)
    model = build()
    optimizer = (optimize or partial(torch.optim.SGD, lr=0.1, momentum=0.9))([*model.parameters()])
    hooks = [CheckpointHook(), *([LRSchedulerHook(schedule(optimizer))] if schedule else [])]
    trainer = Trainer(Engine(model, optimizer, nn.CrossEntropyLoss()), hooks, run)
    trainer.fit(DataLoader(Points(64), 8), max_steps=steps, **options)
    return model


@pytest.mark.parametrize(
    "parts",
    [
        {"build": FadesIn},
        {"build": Centres},
        {"build": lambda: Centres(torch.empty(0))},
        {"build": Quantized},
        {"build": Graph},
        {"build": Converts},
        {"build": Assigns},
        {"build": SavesDoubles},
        {"build": Bag},
        {"optimize": Slows},
        {"optimize": CountsInState},
        {"optimize": ByDimension},
        {"optimize": Both},
        {"optimize": Listed},
        {"schedule": WarmsUp},
    ],
    ids=lambda parts: next(iter(parts.values())).__name__,
)
def test_a_resume_is_exact(parts, recwarn):
    whole = fit("whole", 8, **parts)
    fit("parts", 3, **parts)
    same_weights(fit("parts", 8, **parts, resume="parts"), whole)
    same_weights(load_weights("parts"), whole)
    assert not [warning for warning in recwarn if "minitrain" in warning.filename]


@pytest.mark.parametrize("build", [Plain, lambda: Centres(torch.ones(1))], ids=["gone", "shape"])
def test_a_buffer_that_has_no_place_is_refused(build):
    fit("run", 1, Centres)
    with pytest.raises(ValueError, match=r"is of another model: mean does not match\. If a hook"):
        fit("run", 2, build, resume="run")


def test_a_key_of_an_optimizers_state_that_is_not_plain_does_not_stop_the_save():
    class Odd(torch.optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]][Projector, 0] = torch.ones(2)

    with pytest.warns(UserWarning, match="key .*Projector.* is not plain data"):
        model = fit("run", 1, optimize=Odd)
    same_weights(load_weights("run"), model)


class Slot(enum.IntEnum):
    TOTAL = 1


class NamedSlot(str, enum.Enum):
    TOTAL = "total"


@pytest.mark.parametrize("key", [Slot.TOTAL, NamedSlot.TOTAL])
def test_state_under_an_enum_resumes_once_its_class_is_trusted(key):
    class Sums(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                self.state[weight][key] = self.state[weight].get(key, 0) + weight.grad
                weight.grad.copy_(self.state[weight][key])
            super().step()

    with torch.serialization.safe_globals([type(key)]):
        fit("parts", 3, optimize=Sums)
        same_weights(fit("parts", 8, optimize=Sums, resume="parts"), fit("whole", 8, optimize=Sums))


def test_an_optimizers_own_entry_that_is_not_plain_is_left_out_with_a_warning():
    class Logs(torch.optim.SGD):
        def state_dict(self):
            return super().state_dict() | {"log": print}

    with pytest.warns(UserWarning, match="optimizer's 'log' is not plain data"):
        model = fit("run", 1, optimize=Logs)
    same_weights(load_weights("run"), model)


class Packed(torch.Tensor):
    pass


class Projector:
    pass


class Keeps(torch.optim.SGD):
    """It adds an entry to each weight's state, unless that has one."""

    def __init__(self, weights, make=lambda: None, seen=None):
        super().__init__(weights, momentum=0.9)
        self.make, self.seen = make, [] if seen is None else seen

    def step(self):
        super().step()
        self.seen += [type(own.setdefault("extra", self.make())) for own in self.state.values()]


@pytest.mark.parametrize("extra", [lambda: Packed(torch.ones(2)), Projector], ids=["low", "object"])
def test_an_optimizers_state_keeps_a_class_that_torch_may_load(extra, recwarn):
    with torch.serialization.safe_globals([Packed, Projector]):
        fit("run", 1, optimize=partial(Keeps, make=extra))
        model = fit("run", 2, optimize=partial(Keeps, seen=(seen := [])), resume="run")
    same_weights(load_weights("run"), model)  # which needs neither class
    assert seen == [type(extra())] * 4
    assert not [warning for warning in recwarn if "minitrain" in warning.filename]


def test_an_object_in_an_optimizers_state_is_saved_and_resumes_once_its_class_is_trusted():
    with pytest.warns(UserWarning, match="'extra' is not plain data.*add_safe_globals"):
        fit("run", 3, optimize=partial(Keeps, make=Projector))
    with pytest.raises(UsageError, match=r"add_safe_globals.*Projector"):
        fit("run", 8, optimize=Keeps, resume="run")
    with torch.serialization.safe_globals([Projector]):
        same_weights(fit("run", 8, optimize=Keeps, resume="run"), fit("whole", 8, optimize=Keeps))


def test_a_checkpoint_that_cannot_be_exported_is_not_said_to_need_removing():
    model = nn.Linear(2, 2)
    model.register_buffer("scale", Packed(torch.ones(2)))
    engine = Engine(model, torch.optim.SGD(model.parameters()), nn.MSELoss())
    Trainer(engine, [CheckpointHook()], "run").fit([(torch.ones(2), torch.ones(2))])
    with pytest.raises(UsageError, match="tensors of a subclass") as refusal:
        load_weights("run")
    assert "Remove" not in str(refusal.value)


def test_a_resume_calls_a_garbled_name_damage():
    fit("run", 1)
    file = next(Path("run").glob("checkpoints/*/*.distcp"))
    file.write_bytes(file.read_bytes().replace(b"_rebuild_tensor", b"_rebuild_tensos"))
    with pytest.raises(UsageError, match="Remove it"):
        fit("run", 2, resume="run")


class Versioned(nn.Linear):
    """As torchvision's MNASNet is."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata.get("version") == 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("compiled", [False, True])
def test_exported_weights_have_their_modules_versions(compiled):
    layer = Versioned(8, 2)
    model = nn.Sequential(torch.compile(layer, backend="eager") if compiled else layer)
    engine = Engine(model, torch.optim.SGD(model.parameters(), 0.1), nn.CrossEntropyLoss())
    Trainer(engine, [CheckpointHook()], log_dir="run").fit(DataLoader(Points(8), 8))
    assert main(["export", "run", "-o", "weights.pt"]) == 0
    fresh = nn.Sequential(Versioned(8, 2))
    fresh.load_state_dict(torch.load("weights.pt", weights_only=True))
    same_weights(fresh[0], layer)


def test_weights_that_need_no_versions_are_a_dict_that_libtorch_reads():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 2))
    engine = Engine(model, torch.optim.SGD(model.parameters(), 0.1), nn.CrossEntropyLoss())
    Trainer(engine, [CheckpointHook()], log_dir="run").fit(DataLoader(Points(8), 8))
    assert type(load_weights("run")) is dict
