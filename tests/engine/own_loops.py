"""What a rank's own code does with the package. It runs in one torchrun job, on two ranks."""

import contextlib
import gc
import json
import warnings
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, parallel
from torch.utils.checkpoint import checkpoint

from minitrain.engine import Engine, NonPipelineSchedule, total_norm
from minitrain.errors import UsageError
from minitrain.profiler import MemProfiler
from minitrain.trainer import Trainer
from minitrain.trainer.data import Loader
from minitrain.trainer.hooks import BaseHook, CheckpointHook, MemTraceHook
from tests.helpers import loop, mlp
from tests.trainer.parts import Trouble

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def model():
    torch.manual_seed(0)
    return mlp(8, layers=3).to(DEVICE)


def loss_of(own):
    return own(torch.ones(4, 8, device=DEVICE)).square().sum()


def norm_of(own):
    loss_of(own).backward()
    return total_norm(weight.grad for weight in own.parameters()).item()


def hybrid():
    mesh = distributed.init_device_mesh(DEVICE, (2, 1), mesh_dim_names=("copies", "shards"))
    return fully_shard(model(), mesh=mesh)


def tensor_parallel(last_is_plain=False):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    if not last_is_plain:
        plan["4"] = parallel.ColwiseParallel(output_layouts=Replicate())
    return parallel.parallelize_module(model(), distributed.init_device_mesh(DEVICE, (2,)), plan)


def beside_a_plain_one():
    plain = torch.full((4,), 3.0 * distributed.get_rank(), device=DEVICE)
    return total_norm([plain, *fully_shard(model()).parameters()]).item()


def with_zero(log_dir, steps, resume=None, kind=torch.optim.Adam):
    own, inputs = model(), torch.randn(6, 2, 4, 8)[:, distributed.get_rank()]
    optimizer = ZeroRedundancyOptimizer(own.parameters(), kind, lr=0.01)
    trainer = Trainer(Engine(own, optimizer, nn.MSELoss()), [CheckpointHook()], log_dir)
    trainer.fit([(batch, batch) for batch in inputs], max_steps=steps, resume=resume)
    return optimizer


class InStages(BaseHook):
    """Each stage names the layers that train in it, and lasts three steps."""

    def __init__(self, stages):
        self.stages = stages

    def before_train_iter(self, trainer):
        trained = self.stages[trainer.states["step"] // 3]
        for name, weight in trainer.engine.model.named_parameters():
            weight.requires_grad = name[0] in trained


STAGES = {"unfrozen": ["4", "24", "024"], "swapped": ["4", "2", "04"], "again": ["4", "24", "4"]}


def batches():
    return torch.randn(9, 8, 8, generator=torch.Generator().manual_seed(0))


def in_stages(name):
    own = model()
    own[:4].requires_grad_(False)
    optimizer = torch.optim.SGD(own.parameters(), 0.1)
    engine = Engine(own, optimizer, nn.MSELoss(), find_unused_parameters=name == "again")
    halves = [(half, half) for half in batches()[:, distributed.get_rank() :: 2]]
    Trainer(engine, [InStages(STAGES[name]), MemTraceHook(trace=[8])], name).fit(halves)
    torch.save(own.state_dict(), f"{name}-{distributed.get_rank()}.pt")


class LayerByLayer(BaseHook):
    def before_train_iter(self, trainer):
        trainer.engine.model[-2 - 2 * (trainer.states["step"] // 4) :].requires_grad_(True)


def layer_by_layer():
    own = mlp(128, layers=8).to(DEVICE)
    own[:-2].requires_grad_(False)
    engine = Engine(own, torch.optim.SGD(own.parameters()), nn.MSELoss())
    data = [[torch.ones(2, 128)] * 2] * 32
    Trainer(engine, [LayerByLayer(), MemTraceHook()], "gradual").fit(data)


def out_of_memory_after_unfreezing():
    own = mlp(128, layers=3).to(DEVICE)
    own[:4].requires_grad_(False)
    engine = Engine(own, torch.optim.SGD(own.parameters()), nn.MSELoss())
    hooks = [InStages(STAGES["unfrozen"]), Trouble(5, rank=distributed.get_rank())]
    trainer = Trainer(engine, [*hooks, MemTraceHook(trace=[], limit="1GiB")], "too-much")
    with contextlib.suppress(torch.OutOfMemoryError):
        trainer.fit([[torch.ones(2, 128)] * 2] * 9)


class AsksTooMuch(nn.Linear):
    size = 0

    def forward(self, inputs):
        torch.empty(self.size, device=DEVICE)
        return super().forward(inputs)


def out_of_memory_while_gathered(name, evaluates):
    """A MiB is kept from step 0 on, and step 2 fails with the root and its block gathered."""
    own = nn.Sequential(nn.Linear(512, 512), AsksTooMuch(512, 512)).to(DEVICE)
    fully_shard(own[1])
    optimizer, batch = torch.optim.SGD(fully_shard(own).parameters()), torch.ones(1, 512).to(DEVICE)
    profiler, kept = MemProfiler(own, optimizer, log_dir=name, limit="1GiB", trace=[]), []
    with contextlib.suppress(torch.OutOfMemoryError), profiler:
        for step in range(3):
            kept.append(torch.ones(2**18 * (step == 0), device=DEVICE))
            own[1].size = 2**30 * (step == 2)
            with torch.set_grad_enabled(not (evaluates and step == 1)):
                loss = own(batch).sum()
            if loss.requires_grad:
                loss.backward()
            optimizer.zero_grad()
            distributed.barrier()  # gloo's threads free their buffers in their own time
            profiler.step()


def with_new_heads():
    """Each rank draws its own, and a freed head's address may go to the next."""
    own = model()
    engine = Engine(own, torch.optim.SGD(own.parameters()), nn.MSELoss())
    torch.manual_seed(distributed.get_rank())
    for half in batches()[:, distributed.get_rank() :: 2]:
        own[4] = nn.Linear(8, 8).to(DEVICE)
        engine.optimizer = torch.optim.SGD(own.parameters(), 0.1)
        engine.step((half, half))
    return own[4].weight.tolist()


class Toggles(NonPipelineSchedule):
    """Between steps the student is frozen, and the teacher, which no optimizer has, is not."""

    def forward_backward_step(self, engine, batch):
        engine.model.student.requires_grad_(True)
        result = super().forward_backward_step(engine, batch)
        engine.model.requires_grad_(True).student.requires_grad_(False)
        return result


class Taught(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = model(), model().requires_grad_(False)

    def forward(self, x):
        target = self.teacher(x).detach()
        return checkpoint(self.student, x.requires_grad_(), use_reentrant=True) + target


def with_toggles():
    own = Taught()
    optimizer = torch.optim.SGD(own.student.parameters(), 0.1)
    engine = Engine(own, optimizer, nn.MSELoss(), schedule=Toggles())
    for half in batches()[:, distributed.get_rank() :: 2]:
        engine.step((half.clone(), half))
    return own.student[0].weight.tolist()


class PastTheEngine(NonPipelineSchedule):
    def forward_backward_step(self, engine, batch):
        engine.backward(loss := engine.model(batch[0].to(DEVICE)).square().mean())
        return None, None, loss


def past_the_engine():
    own, half = model(), batches()[0, distributed.get_rank() :: 2]
    Engine(own, torch.optim.Adam(own.parameters()), schedule=PastTheEngine()).step((half, half))


class OwnImages(torch.utils.data.IterableDataset):
    """The ranks' differ, but only inside a black border."""

    def __iter__(self):
        image = torch.full((1, 20, 20), distributed.get_rank() + 1.0)
        return iter([nn.functional.pad(image, [4] * 4)] * 8)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.spread = nn.Linear(8, 8), nn.Parameter(torch.arange(8.0))

    def forward(self, inputs):
        return self.mean(inputs), self.spread.expand_as(inputs)


class AfterTest(BaseHook):
    def __init__(self, act):
        self.act = act

    def after_test(self, trainer):
        self.act(trainer.engine.model)


def after_evaluations():
    own, batch = Policy().to(DEVICE), torch.ones(2, 8, device=DEVICE)
    own.teacher = nn.Parameter(batch.clone(), requires_grad=False)
    fully_shard(own, ignored_params={own.teacher})
    trainer = Trainer(Engine(own, torch.optim.SGD(own.parameters()), lambda y, _: y[0].sum()))
    seen = {"spread": trainer.predict(batch)[1][0].tolist()}
    acts = {
        "calls a part": lambda own: own.mean(batch),
        "writes": lambda own: nn.init.zeros_(own.spread),
        "reshards first": lambda own: (own.reshard(), nn.init.zeros_(own.spread)),
        "freezes a shard": lambda own: (
            own.reshard(),
            own.spread.requires_grad_(False),
            own(batch),
        ),
        "writes to an ignored one": lambda own: own.teacher.zero_(),
        "freezes": lambda own: own.mean.requires_grad_(False),
    }
    for name, act in acts.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.evaluate([(batch, batch)], [AfterTest(act)])
        seen[name] = [str(warning.message) for warning in caught]
    return seen


def frozen_before_an_epoch():
    class Freezes(BaseHook):
        def before_train_epoch(self, trainer):
            if trainer.states["epoch"]:
                own.mean(batch)
                own.spread.requires_grad = False

    own, batch = fully_shard(Policy().to(DEVICE)), torch.ones(2, 8, device=DEVICE)
    engine = Engine(own, torch.optim.SGD(own.parameters()), lambda y, _: sum(y).sum())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Trainer(engine, [Freezes()]).fit([(batch, batch)], 2, test_dataloader=[(batch, batch)])
    return [str(warning.message) for warning in caught if "gathered" in str(warning.message)]


class Penalty(BaseHook):
    def before_train_iter(self, trainer):
        trainer.engine.model.bias.sum().backward()


def with_a_penalty_and_no_label():
    own = nn.Linear(8, 2).to(DEVICE)
    nn.init.zeros_(own.bias)
    engine = Engine(own, torch.optim.SGD(own.parameters(), lr=0.5), nn.CrossEntropyLoss())
    Trainer(engine, [Penalty()]).fit([(torch.ones(2, 8), torch.full((2,), -100))])
    return own.bias.tolist()


class EndsWithoutGradients(NonPipelineSchedule):
    def optimizer_step(self, engine):
        with torch.no_grad():
            engine(torch.full((2, 1), 10.0 * distributed.get_rank(), device=DEVICE))


def means_in_an_evaluation():
    """Rank 0 sees zeros alone."""
    own = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1)).to(DEVICE)
    nn.init.constant_(own[1].running_mean, distributed.get_rank())
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        own, ["1.running_mean"]
    )
    own[1].momentum, data = 0.0, [(torch.zeros(2, 1), torch.zeros(2, 1))]
    optimizer, schedule = torch.optim.SGD(own.parameters()), EndsWithoutGradients()
    Trainer(Engine(own, optimizer, nn.MSELoss(), schedule=schedule)).fit(data, test_dataloader=data)
    return [norm.running_mean.item() for norm in own]


def main():
    results = {"norms": [norm_of(hybrid()), norm_of(tensor_parallel())]}
    own = tensor_parallel(last_is_plain=True)
    optimizer = torch.optim.SGD(own.parameters(), foreach=False)
    results["categories"] = loop(own, optimizer, loss_of)["trace"]["categories"]
    with_zero("zero-whole", 6)
    with_zero("zero-parts", 3)
    results["spare_states"] = len(with_zero("zero-parts", 6, resume="zero-parts").state)
    try:
        with_zero("zero-parts", 6, resume="zero-parts", kind=torch.optim.SGD)
    except UsageError as error:
        results["refusal"] = str(error)
    mesh = distributed.init_device_mesh(DEVICE, (2,))
    summed = DTensor.from_local(torch.ones(4, device=DEVICE), mesh, [Partial()])
    results["partial_norm"] = total_norm([summed]).item()
    results["mixed_norm"] = beside_a_plain_one()
    with MemProfiler(own, log_dir="taken") as profiler:
        results["folder"] = profiler.log_dir.name
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        next(iter(Loader(OwnImages(), 4)))
    results["stream_warnings"] = [str(warning.message) for warning in caught]
    for name in STAGES:
        gc.collect()
        in_stages(name)
    gc.collect()
    layer_by_layer()
    gc.collect()
    out_of_memory_after_unfreezing()
    for name, evaluates in (("gathered", False), ("still-gathered", True)):
        gc.collect()
        out_of_memory_while_gathered(name, evaluates)
    results["replaced"], results["toggled"] = with_new_heads(), with_toggles()
    past_the_engine()
    results["evaluated"], results["penalized"] = after_evaluations(), with_a_penalty_and_no_label()
    results["evaluated"]["freezes later"] = frozen_before_an_epoch()
    results["means"], results["rank"] = means_in_an_evaluation(), distributed.get_rank()
    Path(f"own-{distributed.get_rank()}.json").write_text(json.dumps(results))
    gc.collect()
