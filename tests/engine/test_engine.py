import collections
import copy
import functools
import random
import types
import warnings

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

from minitrain.engine import BaseSchedule, Engine, NonPipelineSchedule, total_norm
from minitrain.engine.nested import tensors_in
from minitrain.profiler import MemProfiler
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import BaseHook, LRSchedulerHook
from tests import models
from tests.helpers import blobs, mlp, report, same_weights

CLOSE = {"rtol": 1e-5, "atol": 1e-6}


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr)


def plain_updates(model, criterion, groups, clip=None):
    optimizer = sgd(model)
    for group in groups:
        inputs, labels = (torch.cat(part) for part in zip(*group, strict=True))
        criterion(model(inputs), labels).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()


class Stream:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


@pytest.mark.parametrize(
    ("count", "wrap", "updates"), [(10, list, 3), (3, list, 1), (10, Stream, 3)]
)
def test_short_last_group_matches_one_large_batch(count, wrap, updates, device):
    model = nn.Linear(8, 3).to(device)
    twin, criterion = copy.deepcopy(model), nn.CrossEntropyLoss()
    sizes = [4] * (count - 1) + [1]
    batches = [
        (torch.randn(n, 8, device=device), torch.randint(3, (n,), device=device)) for n in sizes
    ]
    engine = Engine(model, sgd(model), criterion, gradient_accumulation=4, gradient_clipping=0.3)
    trainer = Trainer(engine)
    trainer.fit(wrap(batches), epochs=2)
    plain_updates(twin, criterion, [batches[i : i + 4] for i in range(0, count, 4)] * 2, 0.3)
    assert trainer.states["step"] == 2 * updates
    same_weights(model, twin, **CLOSE)


@pytest.mark.parametrize("seed", range(12))
def test_any_split_of_counted_tokens_matches_the_combined_batch(seed):
    rng = random.Random(seed)
    counts = [1, 50, 0] if seed == 0 else [rng.choice([0, 1, 7, 50]) for _ in range(3)] + [3]
    criterion = nn.CrossEntropyLoss(
        weight=torch.rand(5) + 0.1 if seed % 3 == 1 else None,
        ignore_index=-100 if seed % 2 == 0 else -1,
        reduction="sum" if seed % 4 == 3 else "mean",
    )
    batches = []
    for count in counts:
        labels = torch.randint(5, (50,))
        labels[count:] = criterion.ignore_index
        batches.append((torch.randn(50, 8), labels))
    model = nn.Linear(8, 5)
    twin = copy.deepcopy(model)
    expected = criterion(
        twin(torch.cat([b[0] for b in batches])), torch.cat([b[1] for b in batches])
    )
    _, _, loss = Engine(model, sgd(model), criterion, gradient_accumulation=4).step(batches)
    plain_updates(twin, criterion, [batches])
    torch.testing.assert_close(loss, expected.detach())
    same_weights(model, twin, **CLOSE)


def test_a_causal_models_first_labels_do_not_count():
    model, _ = models.llama()
    twin = copy.deepcopy(model)
    tokens = torch.randint(100, (2, 16))
    labels = tokens.clone()
    labels[0, 2:] = -100
    batches = [{"input_ids": tokens[i : i + 1], "labels": labels[i : i + 1]} for i in range(2)]
    Engine(model, sgd(model), gradient_accumulation=2).step(iter(batches))
    twin(input_ids=tokens, labels=labels).loss.backward()
    sgd(twin).step()
    same_weights(model, twin, **CLOSE)


def test_a_step_with_no_target_leaves_the_weights_finite():
    model = nn.Linear(8, 5)
    twin = copy.deepcopy(model)
    engine = Engine(model, sgd(model), nn.CrossEntropyLoss(), gradient_clipping=1)
    _, _, loss = engine.step((torch.randn(4, 8), torch.full((4,), -100)))
    assert loss == 0
    same_weights(model, twin)


def test_fp16_unscales_then_clips_and_holds_on_overflow(device):
    model = nn.Linear(8, 3).to(device)
    optimizer = sgd(model, lr=1.0)
    engine = Engine(
        model,
        optimizer,
        nn.MSELoss(),
        precision="fp16",
        gradient_clipping=0.01,
        gradient_accumulation=2,
    )
    engine.scaler = torch.amp.GradScaler(device.type, init_scale=256)
    moves, rates, norms = [], [], []

    class Watch(BaseHook):
        def before_train_iter(self, trainer):
            self.before = nn.utils.parameters_to_vector(model.parameters()).detach()

        def after_train_iter(self, trainer, output, label, loss):
            now = nn.utils.parameters_to_vector(model.parameters()).detach()
            moves.append(float((now - self.before).norm()))
            rates.append(optimizer.param_groups[0]["lr"])
            norms.append(engine.grad_norm)

    trainer = Trainer(engine)
    model.bias.register_hook(lambda g: g * float("inf") if trainer.states["step"] == 2 else g)
    halving = LRSchedulerHook(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    trainer.fit([(torch.randn(4, 8), torch.randn(4, 3))] * 8, hooks=[Watch(), halving])
    assert moves == pytest.approx([0.01, 0.005, 0, 0.0025], rel=1e-2)
    assert rates == [0.5, 0.25, 0.25, 0.125]
    assert 0.01 < norms[0] < 10 and norms[2] is None
    assert engine.scaler.get_scale() == 128


def test_bf16_runs_the_model_under_autocast_and_keeps_fp32_weights(device):
    model = nn.Linear(8, 3).to(device)
    engine = Engine(model, sgd(model), nn.CrossEntropyLoss(), precision="BF16")
    output, _, loss = engine.step((torch.randn(4, 8), torch.randint(3, (4,))))
    assert (output.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    assert model.weight.dtype == torch.float32


def test_norm_of_a_bf16_model_is_accurate_with_no_fp32_copy(device):
    model = nn.Linear(2048, 2048, dtype=torch.bfloat16, device=device)
    exact = float(torch.cat([p.detach().double().flatten() for p in model.parameters()]).norm())
    with MemProfiler(model, trace=[]) as profiler:
        norm = float(total_norm(model.parameters()))
        profiler.step()
    (step,) = report(profiler)["steps"]
    assert norm == pytest.approx(exact, rel=1e-5)
    assert step["peak_bytes"] - step["end_bytes"] < model.weight.nbytes / 16


def test_sparse_gradients_are_clipped():
    model = nn.Embedding(10, 4, sparse=True)
    before = model.weight.detach().clone()
    engine = Engine(model, sgd(model, 1.0), nn.MSELoss(), gradient_clipping=0.01)
    engine.step((torch.tensor([1, 1, 2]), torch.ones(3, 4)))
    assert float((model.weight.detach() - before).norm()) == pytest.approx(0.01, rel=1e-3)


def test_a_schedule_needs_only_its_three_methods():
    calls = []

    class Mine(BaseSchedule):
        def initialize(self, engine):
            calls.append("initialize")

        def forward_backward_step(self, engine, batch):
            output = engine(batch[0])
            loss = functional.mse_loss(output, batch[1])
            engine.backward(loss)
            calls.append("batch")
            return output, batch[1], loss

        def optimizer_step(self, engine):
            engine.optimizer.step()
            calls.append("update")

    model = mlp(4)
    twin, batches = copy.deepcopy(model), [(torch.randn(2, 4), torch.randn(2, 4)) for _ in range(2)]
    engine = Engine(
        model, sgd(model), schedule=Mine(), gradient_accumulation=2, gradient_clipping=0.1
    )
    engine.step(iter(batches))
    plain_updates(twin, nn.MSELoss(), [batches], clip=0.1)
    assert calls == ["initialize", "batch", "batch", "update"]
    same_weights(model, twin, **CLOSE)


def test_a_schedule_may_take_batches_of_its_own_form():
    class Scaled(NonPipelineSchedule):
        def forward_backward_step(self, engine, batch):
            inputs, scale, labels = batch
            return super().forward_backward_step(engine, (inputs * scale, labels))

    model, batches = (
        mlp(4),
        [(torch.randn(n, 4), torch.rand(n, 1), torch.randn(n, 4)) for n in (5, 1)],
    )
    twin, criterion = copy.deepcopy(model), nn.MSELoss()
    with pytest.raises(ValueError, match="not 3 items"):
        Engine(model, sgd(model), criterion).step(iter(batches))
    Engine(model, sgd(model), criterion, schedule=Scaled(), gradient_accumulation=2).step(
        iter(batches)
    )
    plain_updates(twin, criterion, [[(x * scale, y) for x, scale, y in batches]])
    same_weights(model, twin, **CLOSE)


@pytest.mark.parametrize("by_scaler", [False, True])
def test_a_second_backward_in_fp16_goes_through_the_scaler_or_gets_a_warning(
    by_scaler, device, recwarn
):
    batch = torch.ones(1, 1, device=device), torch.zeros(1, 1, device=device)

    class Again(NonPipelineSchedule):
        def optimizer_step(self, engine):
            engine.optimizer.zero_grad()
            engine.backward(engine.forward(batch)[2])
            if by_scaler:
                engine.scaler.step(engine.optimizer)
                engine.scaler.update()
            else:
                engine.optimizer.step()

    model = nn.Linear(1, 1, bias=False).to(device)
    nn.init.constant_(model.weight, 0.25)
    Engine(model, sgd(model, 0.25), nn.MSELoss(), schedule=Again(), precision="fp16").step(batch)
    assert (model.weight.item() == 0.125) == by_scaler  # the gradient of w squared is 2w
    assert any("scaled gradients" in str(own.message) for own in recwarn) != by_scaler


def warnings_of_a_step(model, optimizer, **options):
    engine = Engine(model, optimizer, nn.MSELoss(), **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            engine.step((torch.ones(2, 4) / 100, torch.zeros(2, 4)))
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("options", "treated"),
    [({"precision": "fp16"}, "unscaled for fp16"), ({"gradient_clipping": 1.0}, "clipped")],
)
def test_gradients_that_the_engine_does_not_reach_get_a_warning(options, treated):
    start, model = f"Only engine.optimizer's gradients are {treated}, and it ", mlp(4, layers=2)
    assert not warnings_of_a_step(model, sgd(model), **options)
    assert not warnings_of_a_step(model, sgd(model[0]))
    (warning,) = warnings_of_a_step(model, sgd(model[0]), **options)
    assert warning.startswith(f"{start}does not have 2.weight")
    model[2].requires_grad_(False).zero_grad()
    assert not warnings_of_a_step(model, sgd(model[0]), **options)
    for weight in model[0].parameters():
        weight.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
    (warning,) = warnings_of_a_step(model, sgd(model), **options)
    assert warning.startswith(f"{start}has none after backward")


def test_clipping_that_is_turned_on_later_is_checked_then():
    model, batch = mlp(4, layers=2), (torch.ones(2, 4), torch.zeros(2, 4))
    engine = Engine(model, sgd(model[0]), nn.MSELoss())
    engine.step(batch)
    engine.gradient_clipping = 1.0
    with pytest.warns(UserWarning, match="does not have 2.weight"):
        engine.step(batch)


def test_an_optimizer_of_an_earlier_model_gets_one_warning():
    (warning,) = warnings_of_a_step(mlp(4), sgd(mlp(4)))
    assert warning.startswith("The optimizer has none of the model's weights")
    model, prompt = mlp(4), nn.Linear(4, 4)  # it is trained through the model, from outside it
    model.register_forward_pre_hook(lambda _, inputs: prompt(*inputs))
    assert not warnings_of_a_step(model, sgd(prompt))


def test_a_model_that_hooks_train_gets_no_warning_of_its_optimizer():
    model, of_masters = mlp(4), sgd(mlp(4))
    of_masters.register_step_pre_hook(lambda *_: None)  # it would copy the gradients
    assert not warnings_of_a_step(model, of_masters)
    for weight in model.parameters():  # as after a step inside backward
        weight.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
    assert not warnings_of_a_step(model, sgd(mlp(4)))


def test_a_second_backward_that_clipping_misses_gets_a_warning():
    class Again(NonPipelineSchedule):
        def optimizer_step(self, engine):
            engine.backward(engine(torch.ones(4)).sum())
            engine.optimizer.step()

    model = mlp(4)
    assert not warnings_of_a_step(model, sgd(model), schedule=Again())
    found = warnings_of_a_step(model, sgd(model), schedule=Again(), gradient_clipping=1.0)
    assert "misses a backward in optimizer_step" in found[0]


def test_a_step_that_failed_leaves_no_gradient_to_the_next():
    model, batches = mlp(4), [(torch.randn(2, 4), torch.randn(2, 4)) for _ in range(2)]
    twin, criterion = copy.deepcopy(model), nn.MSELoss()
    engine = Engine(model, sgd(model), criterion, gradient_accumulation=2)
    with pytest.raises(RuntimeError, match="shapes"):
        engine.step(iter([batches[0], (torch.randn(2, 5), torch.randn(2, 4))]))
    engine.step(iter(batches))
    plain_updates(twin, criterion, [batches])
    same_weights(model, twin, **CLOSE)


def test_a_backward_after_a_failed_step_is_not_scaled_as_its_micro_batch_was():
    model, batch = nn.Linear(4, 1), (torch.ones(2, 4), None)
    engine = Engine(model, sgd(model), lambda output, _: output.sum(), gradient_accumulation=4)
    with pytest.raises(RuntimeError, match="shapes"):
        engine.step(iter([(torch.ones(2, 5), None)] * 4))
    engine.backward(engine.forward(batch)[2])
    assert model.bias.grad.item() == 2


def test_a_model_that_the_engine_would_not_run_gets_a_warning():
    engine = Engine(model := mlp(4), sgd(model))
    with pytest.warns(UserWarning, match="goes on running the model that it was built with"):
        engine.model = copy.deepcopy(model)


def test_a_model_with_no_loss_and_no_criterion_is_explained():
    model = mlp(4)
    with pytest.raises(ValueError, match="no criterion"):
        Engine(model, sgd(model)).step((torch.randn(2, 4), torch.randn(2, 4)))


def test_checkpointing_by_class_name_keeps_keys_and_gradients():
    model, loss_of = models.gpt2()
    twin = copy.deepcopy(model)
    Engine(model, sgd(model), activation_checkpointing=["GPT2Block"])
    for own in (model, twin):
        torch.manual_seed(1)
        loss_of(own).backward()
        sgd(own).step()
    same_weights(model, twin, **CLOSE)
    with pytest.raises(ValueError, match="Did you mean GPT2Block"):
        Engine(model, sgd(model), activation_checkpointing=["GPT2Blok"])


def test_one_class_to_checkpoint_needs_no_list():
    model, calls = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), []
    model[0].register_forward_pre_hook(lambda *_: calls.append(1))
    optimizer = torch.optim.SGD(model.parameters())
    engine = Engine(model, optimizer, nn.MSELoss(), activation_checkpointing="Sequential")
    engine.step((torch.ones(2), torch.ones(2)))
    assert len(calls) == 2


def test_checkpointing_keeps_a_forward_that_was_set_on_the_module():
    model, twin, calls = mlp(4), mlp(4), []
    twin.load_state_dict(model.state_dict())
    model.forward = lambda x: calls.append(1) or 3 * nn.Sequential.forward(model, x)
    twin.forward = lambda x: 3 * nn.Sequential.forward(twin, x)
    batch = torch.randn(8, 4), torch.randn(8, 4)
    for _ in range(2):  # the second engine must not wrap it again
        engine = Engine(model, sgd(model), nn.MSELoss(), activation_checkpointing=["Sequential"])
    engine.step(batch)
    plain_updates(twin, nn.MSELoss(), [[batch]])
    same_weights(model, twin)
    assert len(calls) == 2


class Twice(nn.Module):
    """Calls its block again before the backward, as a discriminator does on real and fake."""

    def __init__(self, layer):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), layer, nn.Tanh())

    def forward(self, x):
        return self.block(x) - self.block(3 * x)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.BatchNorm1d(4),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        lambda: torch.ao.quantization.FakeQuantize(),
        lambda: nn.LazyBatchNorm1d(),
    ],
    ids=["batch norm", "spectral norm hook", "spectral norm", "fake quantization", "lazy"],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing_does_not_change_layers_that_update_buffers(layer, compiled):
    def build():
        torch.manual_seed(0)
        return Twice(layer())

    model, twin = build(), build()
    batches = [(torch.randn(8, 4), torch.randn(8, 4)) for _ in range(3)]
    options = {"activation_checkpointing": ["Sequential"], "compile": compiled}
    engine = Engine(model, sgd(model), nn.MSELoss(), **options)
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        for batch in batches:
            engine.step(batch)
    plain_updates(twin, nn.MSELoss(), [[batch] for batch in batches])
    same_weights(model, twin, **(CLOSE if compiled else {}))


def test_a_partial_of_a_loss_function_is_weighted_by_its_own_ignore_index():
    criterion = functools.partial(functional.cross_entropy, ignore_index=0)
    batches = [(torch.randn(3, 4), torch.tensor(labels)) for labels in ([0, 0, 1], [1, 2, 3])]
    model = nn.Linear(4, 4)
    twin = copy.deepcopy(model)
    Engine(model, sgd(model), criterion, gradient_accumulation=2).step(batches)
    plain_updates(twin, criterion, [batches])
    same_weights(model, twin, **CLOSE)


@pytest.mark.parametrize("recomputed", [[], ["Linear"]])
def test_compile_reaches_a_model_made_only_of_torchs_own_layers(recomputed):
    graphs, model = [], mlp(4)
    torch.compiler.reset()
    options = {"activation_checkpointing": recomputed, "compile": True}
    engine = Engine(model, sgd(model), nn.MSELoss(), **options)
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        engine.step((torch.randn(2, 4), torch.randn(2, 4)))
    assert len(graphs) == 1


def test_a_loader_that_would_give_its_first_batch_for_ever_gets_a_warning():
    model, loader = nn.Linear(8, 2), torch.utils.data.DataLoader(blobs(), 8)
    with pytest.warns(UserWarning, match=r"iter\(loader\)"):
        Engine(model, sgd(model), nn.CrossEntropyLoss()).step(loader)


class Graphs(nn.Linear):
    def forward(self, nodes, sizes, y):
        pooled = torch.stack([part.mean(0) for part in nodes.split(sizes.tolist())])
        return functional.mse_loss(super().forward(pooled), y)


@pytest.mark.parametrize(("counts", "group", "warns"), [(0, 2, True), (1, 2, False), (0, 1, False)])
def test_a_batch_whose_weight_can_only_be_guessed_gets_a_warning(counts, group, warns, recwarn):
    model = Graphs(4, 1)
    if counts:
        model.count_targets = lambda batch: len(batch["y"])
    batch = {"nodes": torch.ones(7, 4), "sizes": torch.tensor([3, 4]), "y": torch.ones(2, 1)}
    Engine(model, sgd(model), gradient_accumulation=group).step([batch] * group)
    assert any("count_targets" in str(own.message) for own in recwarn) == warns


class Skip(nn.Module):
    """As in pix2pix, the skip connection sees what the first layer did to the input."""

    def __init__(self, first):
        super().__init__()
        self.body = nn.Sequential(first, nn.Linear(8, 8))

    def forward(self, x):
        return self.body(x) + x


@pytest.mark.parametrize("recomputed", [["Sequential"], ["Skip"], ["Skip", "Sequential"]])
@pytest.mark.parametrize("first", [nn.LeakyReLU(0.2, True), nn.SiLU(True), nn.Dropout(0.3, True)])
def test_a_block_that_starts_in_place_is_recomputed_from_its_original_input(
    first, recomputed, recwarn
):
    plain = nn.Sequential(nn.Linear(8, 8), Skip(first), Skip(first))
    model, batch = copy.deepcopy(plain), (torch.randn(16, 8), torch.randn(16, 8))
    torch.manual_seed(1)
    plain_updates(plain, nn.MSELoss(), [[batch]])
    torch.manual_seed(1)
    Engine(model, sgd(model), nn.MSELoss(), activation_checkpointing=recomputed).step(batch)
    same_weights(plain, model)
    assert not recwarn.list


def test_any_other_change_to_a_recomputed_input_gets_a_warning():
    class Halves(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(0.5))

    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(Halves(8, 8)))
    engine = Engine(model, sgd(model), nn.MSELoss(), activation_checkpointing=["Sequential"])
    with pytest.warns(UserWarning, match="Sequential changes its input in place"):
        engine.step((torch.randn(4, 8), torch.randn(4, 8)))


def test_torchs_encoder_evaluates_a_padded_batch_in_bf16(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).to(device).eval(), torch.randn(2, 4, 16).to(device)
    padding = torch.tensor([[False] * 4, [False] * 3 + [True]], device=device)
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        output = Engine(model, sgd(model), precision="bf16")(x, src_key_padding_mask=padding)
    torch.testing.assert_close(output.float(), expected, atol=0.05, rtol=0.05)


class ActivatesLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu, self.linear = nn.ReLU(inplace=True), nn.Linear(8, 8)

    def forward(self, x):
        return self.relu(self.linear(x))


class WithoutFirstToken(nn.Module):
    def forward(self, x):
        return x[:, 1:]


@pytest.mark.parametrize("block", [ActivatesLast(), Skip(nn.Dropout(0.0, True))])
def test_a_block_that_is_given_a_slice_is_recomputed_with_its_strides(block, recwarn):
    plain = nn.Sequential(nn.Linear(8, 8), WithoutFirstToken(), copy.deepcopy(block))
    model, batch = copy.deepcopy(plain), (torch.randn(2, 5, 8), torch.randn(2, 4, 8))
    plain_updates(plain, nn.MSELoss(), [[batch]])
    recomputed = [type(block).__name__]
    Engine(model, sgd(model), nn.MSELoss(), activation_checkpointing=recomputed).step(batch)
    same_weights(plain, model)
    assert not recwarn.list


class InDict(nn.Linear):
    def forward(self, state):
        state["x"] = state["x"] + super().forward(state["x"]).tanh()


class InObject(nn.Linear):
    def forward(self, state):
        state.x = state.x + super().forward(state.x).tanh()


class Appends(nn.Linear):
    def forward(self, features):
        features.append(super().forward(torch.stack(features).mean(0)).tanh())


class Draws(nn.Linear):
    def forward(self, features):
        share = numpy.random.beta(1, 1) + random.random()
        features.append((super().forward(features[-1]) * share).tanh())
        return features[-1]


class Threaded(nn.ModuleList):
    def forward(self, x):
        state = {InDict: {"x": x}, InObject: types.SimpleNamespace(x=x)}.get(type(self[0]), [x])
        for block in self:
            block(state)
        return tensors_in(state, in_objects=True)[-1]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("block", [InDict, Appends])
def test_a_recomputation_finds_lists_and_dicts_as_forward_did(block, nested, recwarn):
    plain = Threaded(block(8, 8) for _ in range(3))
    model, batch = copy.deepcopy(plain), (torch.randn(4, 8), torch.randn(4, 8))
    plain_updates(plain, nn.MSELoss(), [[batch]])
    recomputed = [block.__name__, *["Threaded"] * nested]
    Engine(model, sgd(model), nn.MSELoss(), activation_checkpointing=recomputed).step(batch)
    same_weights(plain, model)
    assert not recwarn.list


@pytest.mark.parametrize(
    ("block", "cause"), [(InObject, "is given an object"), (Draws, "may draw")]
)
def test_a_recomputation_that_cannot_repeat_forward_gets_a_warning(block, cause):
    model = Threaded(block(8, 8) for _ in range(2))
    engine = Engine(model, sgd(model), nn.MSELoss(), activation_checkpointing=[block.__name__])
    with pytest.warns(UserWarning, match=f"{block.__name__} {cause}"):
        engine.step((torch.randn(4, 8, requires_grad=True), torch.randn(4, 8)))


def test_a_schedule_that_returns_only_its_loss_is_told_so():
    class Short(NonPipelineSchedule):
        def forward_backward_step(self, engine, batch):
            return super().forward_backward_step(engine, batch)[2]

    model = nn.Linear(2, 2)
    engine = Engine(model, torch.optim.SGD(model.parameters()), nn.MSELoss(), schedule=Short())
    with pytest.raises(ValueError, match=r"must return \(output, label, loss\)"):
        engine.step(iter([(torch.ones(1, 2), torch.ones(1, 2))]))


def test_a_block_that_is_given_only_keywords_is_recomputed_with_the_same_dropout(device):
    class Drops(nn.Linear):
        def forward(self, *, x):
            return functional.dropout(super().forward(x)).square().mean()

    trained = []
    for classes in ([], ["Drops"]):
        torch.manual_seed(0)
        trained.append(model := Drops(8, 8).to(device))
        Engine(model, sgd(model), activation_checkpointing=classes).step({"x": torch.randn(4, 8)})
    same_weights(*trained)


def test_a_batchs_parts_that_can_move_themselves_do():
    class Graph:
        def __init__(self, nodes):
            self.nodes = nodes

        def to(self, device):
            return Graph(self.nodes.to(device))

    class Reads(nn.Linear):
        def forward(self, graph, text):
            return graph.nodes.device.type, text.data.device.type, text.batch_sizes.device.type

    model = Reads(1, 1, device="meta")
    batch = {"graph": Graph(torch.ones(3)), "text": nn.utils.rnn.pack_sequence([torch.ones(2)])}
    assert Trainer(Engine(model, sgd(model))).predict(batch) == ("meta", "meta", "cpu")


@pytest.mark.parametrize("takes_dtype", [False, True])
def test_a_model_may_move_a_batchs_object_itself_and_the_original_stays(takes_dtype):
    class InPlace:
        nodes = torch.ones(3)

        def to(self, device):
            self.nodes = self.nodes.to(device)

    class Typed(InPlace):
        def to(self, device, dtype):
            return self.nodes.to(device, dtype)

    class Reads(nn.Linear):
        def forward(self, graph):
            return graph.to("meta", torch.half) if takes_dtype else graph.nodes

    model, graph = Reads(1, 1, device="meta"), Typed() if takes_dtype else InPlace()
    assert Trainer(Engine(model, sgd(model))).predict({"graph": graph}).is_meta
    assert graph.nodes.is_cpu


@pytest.mark.parametrize("methods", [{}, {"to": lambda self, device: self}], ids=["plain", "to"])
def test_a_batchs_object_may_look_its_attributes_up(methods):
    class Fields:
        def __init__(self):
            self.known = {"size": 3}

        def __getattr__(self, name):
            return self.known[name]

    class Reads(nn.Linear):
        def forward(self, fields):
            return fields.size

    model, fields = Reads(1, 1, device="meta"), type("Own", (Fields,), methods)()
    assert Trainer(Engine(model, sgd(model))).predict({"fields": fields}) == 3


class MetaLearner(nn.Module):
    """MAML: two inner steps, each with the weights that the one before it gave."""

    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(2))
        self.blocks = nn.ModuleList(blocks)

    def run(self, weights, x):
        for block, own in zip(self.blocks, weights, strict=True):
            x = torch.func.functional_call(block, own, x)
        return x

    def forward(self, x):
        weights = [dict(block.named_parameters()) for block in self.blocks]
        for _ in range(2):
            loss = (self.run(weights, x) - x).square().mean()
            for own in weights:
                slopes = torch.autograd.grad(loss, [*own.values()], create_graph=True)
                own.update(
                    {name: own[name] - slope for name, slope in zip(own, slopes, strict=True)}
                )
        return self.run(weights, x)


def test_a_block_is_recomputed_with_the_weights_that_functional_call_gave_it(device):
    model, batch = MetaLearner().to(device), torch.randn(2, 16, 8, device=device).unbind()
    plain, own = copy.deepcopy(model), [*model.parameters()]
    Engine(model, sgd(model), nn.MSELoss(), activation_checkpointing=["Sequential"]).step(batch)
    plain_updates(plain, nn.MSELoss(), [[batch]])
    same_weights(model, plain, **CLOSE)
    assert [*map(id, model.parameters())] == [*map(id, own)]


@pytest.mark.parametrize("auxiliary", [True, False])
def test_an_auxiliary_head_that_the_criterion_never_sees_gets_a_warning(auxiliary, recwarn):
    outputs = collections.namedtuple("InceptionOutputs", "logits aux_logits")

    class Inception(nn.Linear):
        def forward(self, x):
            return outputs(super().forward(x), super().forward(-x) if auxiliary else None)

    model = Inception(8, 2)
    Engine(model, sgd(model), nn.CrossEntropyLoss()).step(blobs()[:4])
    assert any("only InceptionOutputs.logits" in str(w.message) for w in recwarn) == auxiliary


def test_an_output_that_answers_any_attribute_gives_the_criterion_its_logits():
    class Output(dict):
        def __getattr__(self, name):
            # Before Python 3.11, `copy` would call the None that it got for `__getstate__`.
            return object.__getattribute__(self, name) if name[:2] == "__" else self.get(name)

    class Model(nn.Linear):
        def forward(self, x):
            return Output(logits=super().forward(x))

    model, (points, labels) = Model(8, 2), blobs()[:4]
    expected = functional.cross_entropy(model(points).logits, labels)
    assert Engine(model, sgd(model), nn.CrossEntropyLoss()).step((points, labels))[2] == expected


def test_an_evaluation_takes_one_batch_and_training_comes_back_after_it():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0))
    engine = Engine(model, sgd(model), nn.MSELoss(), gradient_accumulation=2)
    batches = [(torch.randn(2, 4), torch.randn(2, 4)) for _ in range(2)]
    stream = iter(batches)
    engine.eval()
    for inputs, labels in batches:
        _, label, loss = engine.step(stream)
        assert torch.equal(label, labels)
        torch.testing.assert_close(loss, (model[0](inputs) - labels).square().mean())
    with pytest.raises(StopIteration):
        engine.step(stream)
    engine.train()
    assert not engine.step(iter(batches))[0].any()  # dropout is on again


@pytest.mark.parametrize("counted", [True, False])
def test_fp16_copes_with_weights_that_get_no_gradient(counted, device, recwarn):
    model = nn.Linear(8, 3).to(device)
    model.unused = nn.Parameter(torch.ones(1, device=device))
    twin, criterion = copy.deepcopy(model), nn.CrossEntropyLoss()
    batch = torch.randn(4, 8).to(device), torch.full((4,), 1 if counted else -100).to(device)
    engine = Engine(model, sgd(model), criterion, precision="fp16")
    engine.scaler = torch.amp.GradScaler(device.type, init_scale=256)
    engine.step(batch)
    plain_updates(twin, criterion, [[batch]] * counted)
    same_weights(model, twin, rtol=0, atol=1e-3)
    assert not any("scaled gradients" in str(own.message) for own in recwarn)


@pytest.mark.parametrize(
    "setting", [{"precision": "fp8"}, {"gradient_accumulation": 0}, {"gradient_clipping": -1}]
)
def test_a_setting_that_cannot_train_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must"):
        Engine(model := mlp(4), sgd(model), **setting)


def test_clipping_at_zero_is_off():
    model, batch = mlp(4), (torch.randn(8, 4), torch.randn(8, 4))
    twin = copy.deepcopy(model)
    Engine(model, sgd(model), nn.MSELoss(), gradient_clipping=0).step(batch)
    plain_updates(twin, nn.MSELoss(), [[batch]])
    same_weights(model, twin, **CLOSE)


def test_the_weights_outlast_any_number_of_overflows(device):
    model = nn.Linear(4, 1).to(device)
    twin, engine = copy.deepcopy(model), Engine(model, sgd(model), nn.MSELoss(), precision="fp16")
    with pytest.warns(UserWarning, match="keep overflowing"):
        for _ in range(200):
            engine.step((torch.full((2, 4), torch.inf), torch.ones(2, 1)))
            assert engine.skipped_update
    same_weights(model, twin)
    engine.step((torch.ones(2, 4), torch.ones(2, 1)))
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("name", ["debug", "early_stop", "function", "preserve_rng_state"])
def test_a_recomputed_block_gets_a_keyword_that_torchs_checkpoint_has_too(name):
    class Scaled(nn.Linear):
        def forward(self, x, **options):
            return (super().forward(x) * options[name]).square()

    model, inputs = Scaled(4, 1), torch.ones(4)
    (expected,) = torch.autograd.grad(model(inputs, **{name: 3}), model.weight)
    engine = Engine(nn.Sequential(model), sgd(model), activation_checkpointing=["Scaled"])
    engine.model[0](inputs, **{name: 3}).backward()
    torch.testing.assert_close(model.weight.grad, expected)


def test_checkpointing_a_container_that_is_never_called_gets_a_warning():
    model = nn.ModuleList([nn.Linear(1, 1)])
    with pytest.warns(UserWarning, match="ModuleList is never called"):
        Engine(model, sgd(model), activation_checkpointing=["ModuleList"])
