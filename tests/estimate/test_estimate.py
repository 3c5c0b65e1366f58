import copy
import functools
import gc
import itertools
import json
import multiprocessing.util
import random
import shlex
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils.rnn import pad_sequence

from minitrain.cli import main
from minitrain.engine import NonPipelineSchedule
from minitrain.estimate.answer import Answer
from minitrain.estimate.batch import batch_maker
from minitrain.estimate.errors import NeedsValues
from minitrain.estimate.fake import FakeFloats
from minitrain.estimate.report import print_answer
from minitrain.estimate.sample import find_largest
from minitrain.estimate.search import largest_fitting
from minitrain.estimate.weightless import make_fake, without_weights
from minitrain.profiler import MemProfiler
from minitrain.sizes import format_size
from minitrain.trainer.hooks import BaseHook
from tests.helpers import MIB, ROOT, TOY, line_of, needs_torchscript, python, report, write
from tests.isolation import isolated

HERE = "tests.estimate.test_estimate"
GPT = [str(ROOT / "configs/gpt.yaml"), "model.layers=2", "data.test=null", "trainer.max_steps=3"]
DIGITS = [str(ROOT / "configs/digits.yaml"), "trainer.max_steps=3"]
# Each try of --measure would import scikit-learn.
IMAGES = [*DIGITS, "data.train=tests.helpers.images", "data.test=tests.helpers.images"]


def hugging_face(model, config, extra=""):
    sizes = "vocab_size: 500, hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 2"
    return [
        *GPT,
        "criterion=null",
        f"model={{type: transformers.{model}}}",
        f"model.config={{type: transformers.{config}, {sizes}{extra}}}",
        "data.train={type: RandomTokens, vocabulary: 500, length: 32}",
    ]


MODELS = {
    "Block": lambda: GPT,
    "GPT2Block": lambda: hugging_face("GPT2LMHeadModel", "GPT2Config"),
    "LlamaDecoderLayer": lambda: hugging_face(
        "LlamaForCausalLM", "LlamaConfig", ", intermediate_size: 128"
    ),
    "BertLayer": lambda: hugging_face("BertForMaskedLM", "BertConfig", ", intermediate_size: 128"),
}


def estimate(capsys, *arguments):
    capsys.readouterr()
    assert main(["estimate", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def trained(*arguments):
    """A real run's peak, less the frozen tensors of other test files, and its report."""
    gc.collect()
    with MemProfiler(nn.Identity()) as idle:
        idle.step()
    main(["train", *arguments])
    real = report("runs/gpt")
    left = sum(own["bytes"] for own in report(idle)["trace"]["tensors"] if own["dtype"] is None)
    return real["peak_bytes"] - left, real


@pytest.mark.parametrize("block", MODELS)
@pytest.mark.parametrize("variant", ["fp32", "bf16", "checkpointing", "accumulation"])
def test_the_estimate_is_within_2_percent_of_a_real_run(block, variant, capsys):
    overrides = {
        "fp32": ["data.batch_size=1"],
        "bf16": ["data.batch_size=4", "engine.precision=bf16"],
        "checkpointing": ["data.batch_size=8", f"engine.activation_checkpointing=[{block}]"],
        "accumulation": ["data.batch_size=4", "engine.gradient_accumulation=3"],
    }[variant]
    arguments = [*MODELS[block](), *overrides, "device=cpu"]
    guess = estimate(capsys, *arguments, "--no-what-if")
    assert not Path("runs").exists()
    peak, real = trained(*arguments)
    assert guess["peak_bytes"] == pytest.approx(peak, rel=0.02)
    assert sum(guess["trace"]["categories"].values()) == guess["peak_bytes"]
    for name in ("parameters", "optimizer_state"):
        assert guess["trace"]["categories"][name] == real["trace"]["categories"][name]


@pytest.mark.parametrize("optimizer", ["SGD, momentum: 0.9", "Adagrad", "AdamW"])
def test_a_fused_optimizer_is_estimated(optimizer, capsys):
    fused = f"optimizer={{type: {optimizer}, lr: 0.01, fused: true}}"
    arguments = [*GPT, fused, "data.batch_size=1", "device=cpu"]
    guess = estimate(capsys, *arguments, "--no-what-if")
    assert guess["peak_bytes"] == pytest.approx(trained(*arguments)[0], rel=0.02)


def half_frozen():
    model = nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 2)).double().float()
    model[0].requires_grad_(False)
    return model


def test_frozen_weights_have_no_optimizer_state(capsys):
    model = "model={type: tests.estimate.test_estimate.half_frozen}"
    guess = estimate(capsys, write("c.yaml", TOY), model, "engine.precision=fp16", "device=cpu")
    assert guess["trace"]["categories"]["optimizer_state"] == 2 * (1024 * 2 + 2) * 4 + 2 * 4


class Tables(nn.Linear):
    """Holds 1 MiB of floats, in one of the ways that models do."""

    def __init__(self, how):
        super().__init__(8, 2)
        table = torch.ones(MIB // 8, 2)
        if how == "tuple":  # half of it is never used
            self.pair = tuple(half.clone() for half in table.chunk(2))
            self.row = lambda: self.pair[0][0]
        elif how == "object":
            self.schedule = SimpleNamespace(table=table)
            self.row = lambda: self.schedule.table[0]
        elif how == "numpy":
            self.table = torch.from_numpy(numpy.ones((MIB // 8, 2), "float32"))
            self.row = lambda: self.table[0]
        elif how == "numpy in a list":
            self.tables = [torch.from_numpy(numpy.ones((MIB // 8, 2), "float32"))]
            self.row = lambda: self.tables[0][:4][0]
        elif how == "closure":
            self.row = lambda: table[0]
        else:
            self.register_buffer("first", table[0])
            self.register_buffer("again", self.first if how == "slice" else table)
            self.row = lambda: self.first

    def forward(self, x):
        return super().forward(x) * self.row()  # which keeps the row until backward


def toy_peak(capsys, *overrides):
    settings = ["device=cpu", "engine.gradient_accumulation=1", "--no-what-if"]
    return estimate(capsys, write("c.yaml", TOY), *overrides, *settings)


def added_by(capsys, override):
    plain = toy_peak(capsys)["peak_bytes"]
    return toy_peak(capsys, override)["peak_bytes"] - plain


@pytest.mark.parametrize(
    "how", ["tuple", "object", "numpy", "numpy in a list", "closure", "views", "slice"]
)
def test_a_table_is_counted_once_and_whole_however_the_model_holds_it(how, capsys):
    model = f"model={{type: {HERE}.Tables, how: {how}}}"
    assert added_by(capsys, model) == pytest.approx(MIB, abs=1024)


class Perceptual(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(2, MIB // 8, bias=False).requires_grad_(False)

    def forward(self, output, label):
        return output.sum() + self.features.weight[0].sum()


def test_a_criterion_with_weights_of_its_own_is_counted(capsys):
    assert added_by(capsys, f"criterion={HERE}.Perceptual") == pytest.approx(MIB, abs=1024)


def scripted():
    return torch.jit.script(nn.CrossEntropyLoss())


@needs_torchscript
def test_a_criterion_may_be_scripted(capsys):
    assert added_by(capsys, f"criterion={{type: {HERE}.scripted}}") == 0


class Distils(NonPipelineSchedule):
    def __init__(self, dtype):
        self.teacher, self.dtype = Perceptual(), getattr(torch, dtype)

    def initialize(self, engine):
        self.teacher.to(engine.device, self.dtype)


@pytest.mark.parametrize(("dtype", "size"), [("float32", MIB), ("bfloat16", MIB // 2)])
def test_a_schedule_may_move_and_cast_a_teacher(dtype, size, capsys):
    schedule = f"engine.schedule={{type: {HERE}.Distils, dtype: {dtype}}}"
    assert added_by(capsys, schedule) == pytest.approx(size, abs=1024)


class Loaded(NonPipelineSchedule):
    def __init__(self):
        self.teacher = nn.Parameter(torch.from_numpy(numpy.ones(MIB // 4, "float32")))


def test_a_teacher_with_real_weights_is_counted(capsys):
    assert added_by(capsys, f"engine.schedule={HERE}.Loaded") == pytest.approx(MIB, abs=1024)


class KeepsTheFirstWeights(NonPipelineSchedule):
    def initialize(self, engine):
        self.first = copy.deepcopy(engine.model)


def test_a_copy_of_the_model_is_counted(capsys, recwarn):
    assert added_by(capsys, f"engine.schedule={HERE}.KeepsTheFirstWeights") == (16 + 2) * 4
    assert not [own for own in recwarn if "data pointer" in str(own.message)]


def with_a_hole():
    holes = {17: None, 18: (None, None)}
    return [holes.get(index, (torch.ones(8), 1)) for index in range(64)]


def without_holes(samples):
    return torch.utils.data.default_collate([own for own in samples if own and own[0] is not None])


def test_a_sample_that_the_collate_function_drops_is_passed_over(capsys):
    data = [f"data.train={HERE}.with_a_hole", f"data.collate_fn={HERE}.without_holes"]
    assert toy_peak(capsys, *data)["trace"]["categories"]["parameters"] == (8 * 2 + 2) * 4


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.share, self.sizes = torch.tensor(0.5), torch.tensor([1, 1])

    def forward(self, output, label):
        return self.share.item() * output.split(self.sizes.tolist(), 1)[0].sum()


def test_a_criterion_may_read_its_own_constants(capsys):
    guess = toy_peak(capsys, f"criterion={HERE}.Weighted")
    assert guess["trace"]["categories"]["parameters"] == (8 * 2 + 2) * 4


class Graph(nn.Linear):
    def __init__(self):
        super().__init__(8, 2)
        self.register_buffer("near", torch.eye(8).to_sparse())
        self.far = torch.eye(8).to_sparse()

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.near, torch.sparse.mm(self.far, x)))


def test_a_model_with_sparse_matrices_is_estimated(capsys):
    guess = toy_peak(capsys, f"model={HERE}.Graph")
    assert guess["trace"]["categories"]["parameters"] == (8 * 2 + 2) * 4


def test_a_move_to_a_gpu_copies_each_buffer_alone_and_leaves_other_tensors():
    model = without_weights(lambda: Tables("slice"))
    model.plain = torch.ones(3, device="meta")
    with FakeFloats() as mode:
        make_fake(model, mode, torch.device("cuda", 0))
        assert model.first is model.again and model.first.is_cuda
        assert model.first.untyped_storage().nbytes() == 2 * 4
        assert model.plain.device.type == "cpu"


class AsksForItsDevice(Tables):
    def forward(self, x):
        return super().forward(x) + torch.zeros(2, device=self.schedule.table.device)


def test_a_model_that_asks_a_helpers_tensor_for_its_device_is_told_to_measure(capsys):
    model = f"model={{type: {HERE}.AsksForItsDevice, how: object}}"
    assert main(["estimate", write("c.yaml", TOY), model, "device=cpu"]) == 2
    message = capsys.readouterr().err
    assert line_of(AsksForItsDevice.forward, "zeros") in message and "--measure" in message


def test_each_what_if_row_is_the_estimate_of_its_overrides(capsys):
    rows = estimate(capsys, *GPT)["what_if"]
    main(["estimate", *GPT])
    printed = capsys.readouterr().out
    assert len(rows) == 6 and rows[-1]["peak_bytes"] == min(row["peak_bytes"] for row in rows)
    assert "saves nothing" in printed and "kernels, in one process" in printed
    assert "contrastive" in printed
    for row in (rows[1], rows[-1]):
        assert shlex.join(row["overrides"]) in printed
        again = estimate(capsys, *GPT, *row["overrides"], "--no-what-if")
        assert again["peak_bytes"] == row["peak_bytes"]


@pytest.mark.parametrize(("arguments", "limit"), [(GPT, 20 * MIB), (IMAGES, 4 * MIB)])
def test_the_measured_fit_runs_and_one_more_sample_fails(arguments, limit, capsys):
    arguments = [*arguments, "device=cpu"]
    found = estimate(capsys, *arguments, "--fit", str(limit), "--measure", "--no-what-if")
    train = ("-m", "minitrain", "train", *arguments, f"profiler.limit={limit}")
    python(*train, f"data.batch_size={found['batch_size']}", "log_dir=fits")
    failed = isolated(*train, f"data.batch_size={found['batch_size'] + 1}", check=False)
    assert failed.returncode == 1 and "OutOfMemoryError" in failed.stderr
    assert found["peak_bytes"] == report("fits")["peak_bytes"] and found["out_of_memory"] is False


def test_the_json_says_that_the_real_steps_ran_out(capsys):
    arguments = [write("c.yaml", TOY), f"model={{type: {HERE}.wide_and_shallow}}", "--no-what-if"]
    assert estimate(capsys, *arguments)["out_of_memory"] is None
    found = estimate(capsys, *arguments, "profiler.limit=6MiB", "--measure")
    assert (found["out_of_memory"], found["measured_bytes"]) == (True, None)
    assert not any(note.startswith("Measured") for note in found["notes"])


def test_the_split_keeps_the_effective_batch_and_fits(capsys):
    found = estimate(capsys, *GPT, "--fit", "18MiB", "--no-what-if")
    split = found["same_effective_batch"]
    assert found["batch_size"] < 16 == split["batch_size"] * split["gradient_accumulation"]
    overrides = [
        "data.batch_size={batch_size}",
        "engine.gradient_accumulation={gradient_accumulation}",
    ]
    again = estimate(capsys, *GPT, *(own.format(**split) for own in overrides), "--no-what-if")
    assert again["peak_bytes"] <= 18 * MIB


def wide_and_shallow():
    return nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 1024))  # 4 MiB of weights


def test_the_whole_batch_is_offered_where_only_accumulating_does_not_fit(capsys):
    # Weights and gradients take 8 MiB, and a second micro-batch's gradient another 4.
    arguments = [write("c.yaml", TOY), f"model={{type: {HERE}.wide_and_shallow}}", "device=cpu"]
    arguments += ["optimizer={type: SGD}", "--fit", "10MiB", "--no-what-if"]
    found = estimate(capsys, *arguments)
    assert found["batch_size"] == 0
    assert found["same_effective_batch"] == {"batch_size": 16, "gradient_accumulation": 1}
    main(["estimate", *arguments])
    printed = " ".join(capsys.readouterr().out.split())
    assert "fits in 10.0 MiB with engine.gradient_accumulation=2." in printed
    assert "data.batch_size=16 engine.gradient_accumulation=1" in printed


class SmallBatches(nn.Linear):
    def forward(self, x):
        assert len(x) < 16
        return super().forward(x)


def test_a_whole_batch_that_the_model_refuses_does_not_fit(capsys):
    arguments = [write("c.yaml", TOY), f"model.type={HERE}.SmallBatches", "--no-what-if"]
    found = estimate(capsys, *arguments, "--fit", "1KiB")
    assert (found["batch_size"], found["same_effective_batch"]) == (0, None)


def test_when_nothing_fits_it_says_what_does_not(capsys):
    main(["estimate", *DIGITS, "--fit", "100KiB", "--no-what-if"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "Not even one sample fits" in printed and "optimizer_state" in printed
    assert "convolution" in printed and "--measure" in printed


class ReadsValues(nn.Linear):
    def forward(self, x):
        return super().forward(x) / x.abs().max().item()


@torch.library.custom_op("minitrain_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


class OwnKernel(nn.Linear):
    def forward(self, x):
        return super().forward(doubled(x))


@pytest.mark.parametrize(
    ("model", "call", "cause"),
    [(ReadsValues, ".item()", "real values"), (OwnKernel, "doubled(x)", "no fake kernel")],
)
def test_a_model_that_cannot_be_faked_gets_its_line_and_can_be_measured(model, call, cause, capsys):
    arguments = [write("c.yaml", TOY), f"model.type={HERE}.{model.__name__}"]
    assert main(["estimate", *arguments]) == 2
    message = capsys.readouterr().err
    assert line_of(model.forward, call) in message and cause in message and "--measure" in message
    measured = estimate(capsys, *arguments, "--measure")
    assert measured["estimated_bytes"] is None and measured["peak_bytes"] > 0


def ragged():
    return [(torch.ones(length, 8), torch.zeros(length, 2)) for length in (3, 500, 7)]


def pad(samples):
    return tuple(nn.utils.rnn.pad_sequence(part, True) for part in zip(*samples, strict=True))


def test_variable_lengths_are_taken_at_their_longest(capsys):
    overrides = [f"data.train={HERE}.ragged", f"data.collate_fn={HERE}.pad", "criterion=MSELoss"]
    guess = estimate(capsys, write("c.yaml", TOY), *overrides, "--no-what-if")
    assert [3, 500, 8] in [
        t["shape"] for t in guess["trace"]["tensors"] if t["category"] == "inputs"
    ]
    assert "vary in size" in guess["notes"][0]


def prompts_and_answers():
    return [(torch.ones(a, 8), torch.zeros(b, 2)) for a, b in [(500, 3), (7, 400), (9, 9)] * 8]


class Pooled(nn.Linear):
    def forward(self, x):
        return super().forward(x).mean(1, keepdim=True)


class Distance(nn.Module):
    def forward(self, output, label):
        return (output - label).square().mean()


@pytest.mark.parametrize("flags", [[], ["--measure"]])
@pytest.mark.parametrize(("batch", "answer"), [(1, 3), (2, 400), (8, 400)])
def test_each_part_of_a_batch_is_padded_to_its_own_longest(batch, answer, flags, capsys):
    data = [f"data.train={HERE}.prompts_and_answers", f"data.collate_fn={HERE}.pad"]
    parts = [f"model.type={HERE}.Pooled", f"criterion={HERE}.Distance"]
    guess = toy_peak(capsys, *data, *parts, f"data.batch_size={batch}", *flags)
    assert guess["trace"]["categories"]["inputs"] == batch * (500 * 8 + answer * 2) * 4


def test_a_padded_batch_is_filled_up_with_the_largest_sample_and_keeps_a_constant_object():
    table = SimpleNamespace(weights=torch.ones(3), edges=torch.eye(3).to_sparse())

    def collate(samples):
        lengths = torch.tensor([len(x) for x, _ in samples])
        return {"padded": pad(samples), "lengths": lengths, "table": table}

    batch = batch_maker(find_largest(prompts_and_answers(), collate), collate)(5)
    assert batch["lengths"].tolist() == [500, 500, 500, 500, 7] and batch["table"] is table


def cropped(samples):
    rows = min(len(x) for x, _ in samples)
    return torch.stack([x[:rows] for x, _ in samples]), pad(samples)[1]


@pytest.mark.parametrize(("collate", "batch"), [("null", 1), (f"{HERE}.cropped", 2)])
def test_samples_are_mixed_only_where_that_pads_them(collate, batch, capsys):
    data = [f"data.train={HERE}.prompts_and_answers", f"data.collate_fn={collate}"]
    parts = [f"model.type={HERE}.Pooled", f"criterion={HERE}.Distance"]
    guess = toy_peak(capsys, *data, *parts, f"data.batch_size={batch}")
    assert guess["trace"]["categories"]["inputs"] == batch * (500 * 8 + 3 * 2) * 4


def as_lists(samples):
    return [x for x, _ in samples], torch.stack([torch.as_tensor(y) for _, y in samples])


def test_a_portrait_among_landscapes_is_in_a_list_that_the_model_may_pad():
    images = [(torch.ones(shape), 0) for shape in [(16, 32), (32, 16), (16, 32), (2, 40)]]
    batch, _ = batch_maker(find_largest(images, as_lists), as_lists)(3)
    assert [image.shape for image in batch] == [(16, 32), (16, 32), (32, 16)]


def test_a_stream_that_may_be_bucketed_is_not_mixed():
    images = iter([(torch.ones(16, 32), 0), (torch.ones(32, 16), 0)])
    assert find_largest(images, as_lists).indices == [0]


@pytest.mark.parametrize("join", [list, torch.cat])
def test_a_sample_that_splits_its_bytes_otherwise_displaces_no_copy_of_the_largest(join):
    def collate(samples):
        return [join(part) for part in zip(*samples, strict=True)]

    pairs = [(torch.ones(100), torch.ones(2)), (torch.ones(1), torch.ones(100))]
    assert find_largest(pairs, collate).indices == [0]


def as_object(samples):
    rows, labels = as_lists(samples)
    return SimpleNamespace(rows=rows), labels


def with_offsets(samples):
    rows, labels = as_lists(samples)
    return {"samples": rows, "offsets": torch.arange(len(rows))}, labels


class OneByOne(nn.Linear):
    def forward(self, samples, offsets=None):
        rows = torch.stack(getattr(samples, "rows", samples))
        return super().forward(rows if offsets is None else rows[: int(offsets.max()) + 1])


def test_a_batch_that_lists_its_samples_has_one_entry_for_each(capsys):
    guess = toy_peak(capsys, f"model.type={HERE}.OneByOne", f"data.collate_fn={HERE}.as_lists")
    assert guess["trace"]["categories"]["inputs"] == 8 * (8 * 4 + 8)


def test_a_batch_in_an_object_is_left_to_real_steps(capsys):
    parts = [f"model.type={HERE}.OneByOne", f"data.collate_fn={HERE}.as_object"]
    assert main(["estimate", write("c.yaml", TOY), *parts]) == 2
    assert "SimpleNamespace. Add --measure" in capsys.readouterr().err
    found = toy_peak(capsys, *parts, "data.batch_size=1", "--fit", "1MiB", "--measure")
    assert (found["batch_size"], found["estimated_bytes"]) == (64, None)


def test_measuring_works_in_a_temporary_folder_with_an_apostrophe(capsys, monkeypatch):
    multiprocessing.util.get_temp_dir()  # the fork server's socket needs a short path that lasts
    (folder := Path("o'brien").absolute()).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    found = toy_peak(capsys, "--measure")
    assert found["out_of_memory"] is False and found["measured_bytes"] > 0


class Holds(torch.utils.data.IterableDataset):
    """Beside its table, it has one long sample that the first steps do not reach."""

    def __init__(self, size, rows):
        self.table, self.rows = torch.zeros(size, dtype=torch.uint8), rows

    def __iter__(self):
        for rows in [1] * 20 + [self.rows]:
            yield torch.ones(rows, 8), torch.ones(rows, 2)


def test_a_measured_streams_tensors_count_beside_a_test_set(capsys):
    train = f"data.train={{type: {HERE}.Holds, size: {8 * MIB}, rows: {MIB // 32}}}"
    test = f"data.test={{type: {HERE}.Holds, size: 1, rows: 1}}"
    found = toy_peak(capsys, train, test, "data.batch_size=1", "criterion=MSELoss", "--measure")
    assert found["measured_bytes"] > 8 * MIB + MIB  # the table, and the long sample's input


class HasNoIndex:
    def __len__(self):
        return 1

    def __iter__(self):
        yield torch.ones(8), 0


def test_an_estimate_refuses_the_data_set_that_training_refuses(capsys):
    assert main(["estimate", write("c.yaml", TOY), f"data.train={HERE}.HasNoIndex"]) == 2
    assert "data.train needs __getitem__ and __len__" in capsys.readouterr().err


def test_real_steps_are_measured_though_the_estimate_fails(capsys):
    parts = [f"model.type={HERE}.OneByOne", f"data.collate_fn={HERE}.with_offsets"]
    found = toy_peak(capsys, *parts, "--measure")
    assert found["measured_bytes"] and found["notes"][0].startswith("The estimate failed")


def test_the_7b_llama_needs_no_weights(capsys):
    shallow = "model.config.num_hidden_layers=2"
    guess = estimate(capsys, str(ROOT / "configs/llama-7b.yaml"), shallow, "--no-what-if")
    layer = 4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096
    assert guess["trace"]["categories"]["parameters"] == 4 * (2 * layer + 2 * 32000 * 4096 + 4096)


@pytest.mark.parametrize("seed", range(30))
def test_the_search_finds_the_last_size_that_fits(seed):
    rng, tried = random.Random(seed), []
    floor, slope, limit = rng.randint(1, 5000), rng.randint(1, 50), rng.randint(1, 20_000)

    def peak(size):
        return max(floor, floor // 2 + slope * size + size**2 // 100)

    def peak_of(size):
        tried.append(size)
        return None if seed % 2 and peak(size) > limit else peak(size)

    expected = max((size for size in range(1, 1001) if peak(size) <= limit), default=0)
    assert largest_fitting(peak_of, limit, rng.randint(1, 64), 1000) == expected
    assert len(tried) == len(set(tried)) <= 24


def unpadded():
    tokens = torch.arange(256) % 500
    return [{"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}] * 3


def test_a_mask_that_the_real_model_skips_is_skipped_and_a_small_data_set_caps_the_batch(capsys):
    data = "data.train={type: tests.estimate.test_estimate.unpadded}"
    grouped = ["model.config.num_key_value_heads=1", "model.config.use_cache=false"]
    arguments = [*MODELS["LlamaDecoderLayer"](), *grouped, data, "device=cpu"]
    guess = estimate(capsys, *arguments, "--no-what-if")
    gc.collect()
    main(["train", *arguments])
    assert guess["peak_bytes"] == pytest.approx(report("runs/gpt")["peak_bytes"], rel=0.005)


def test_a_batch_norm_is_never_tried_on_one_sample(capsys):
    model = "model={type: Sequential, args: [{type: BatchNorm1d, num_features: 8}]}"
    assert estimate(capsys, write("c.yaml", TOY), model, "--fit", "100")["batch_size"] == 0


def normed():
    return nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 2), nn.AdaptiveAvgPool1d(MIB // 4))


def test_a_model_that_needs_two_samples_is_not_said_to_fail_on_one(capsys):
    main(["estimate", write("c.yaml", TOY), f"model={HERE}.normed", "--fit=64B", "--no-what-if"])
    assert "Not even its smallest batch, of 2, fits" in capsys.readouterr().out


def test_a_split_never_gives_a_batch_norm_one_sample(capsys):
    found = toy_peak(capsys, f"model={HERE}.normed", "data.batch_size=7", "--fit", "16MiB")
    assert 2 <= found["batch_size"] < 7  # and 7 has no other divisor than 1
    assert found["same_effective_batch"] is None


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, lengths):
        self.samples = ((torch.ones(n, 8), torch.zeros(n, 2)) for n in lengths)

    def __iter__(self):
        return self.samples


@pytest.mark.parametrize("flags", [[], ["--measure"]])
def test_a_stream_that_can_be_read_only_once_is_taken_at_its_longest(flags, capsys):
    data = f"data.train={{type: {HERE}.Stream, lengths: [3, 500, 7]}}"
    guess = toy_peak(capsys, data, f"data.collate_fn={HERE}.pad", "criterion=MSELoss", *flags)
    assert guess["trace"]["categories"]["inputs"] == 8 * 500 * (8 + 2) * 4


def test_a_measured_run_starts_its_workers_as_a_real_run_does(capsys):
    data = ["data.train=tests.helpers.unpicklable_blobs", "data.num_workers=1", "device=cpu"]
    measured = estimate(capsys, write("c.yaml", TOY), *data, "--measure")
    assert measured["trace"]["categories"]["parameters"] == (8 * 2 + 2) * 4


def byte_labels():
    return [(torch.ones(8), torch.tensor(1, dtype=torch.uint8))] * 64


def test_uint8_labels_are_estimated_at_their_own_size(capsys):
    guess = toy_peak(capsys, f"data.train={HERE}.byte_labels")
    assert guess["trace"]["categories"]["inputs"] == 8 * (8 * 4 + 1)


def test_an_empty_stream_is_refused(capsys):
    data = f"data.train={{type: {HERE}.Stream, lengths: []}}"
    assert main(["estimate", write("c.yaml", TOY), data]) == 2
    assert "it is empty" in capsys.readouterr().err


def test_fake_tensors_that_torch_compile_keeps_are_not_counted(capsys):
    command = ["estimate", write("toy.yaml", TOY), "--json", "--no-what-if"]
    main(command)
    alone = json.loads(capsys.readouterr().out)["peak_bytes"]
    with FakeTensorMode():
        foreign = torch.empty(MIB)
    main(command)
    assert json.loads(capsys.readouterr().out)["peak_bytes"] == alone < foreign.nbytes


class KeepsItsWeights(NonPipelineSchedule):
    """A hook on a weight that refers back to it is never collected."""

    def initialize(self, engine):
        for weight in engine.model.parameters():
            weight.register_post_accumulate_grad_hook(lambda _, own=weight: None)


@functools.cache
def cached_mask():
    return torch.zeros(MIB // 4)


class Masked(nn.Linear):
    def forward(self, x):
        return super().forward(x) + cached_mask()[:1]


@pytest.mark.parametrize(
    "override", [f"engine.schedule={HERE}.KeepsItsWeights", f"model.type={HERE}.Masked"]
)
def test_what_an_earlier_row_has_left_counts_only_if_it_is_used(override, capsys):
    result = estimate(capsys, write("toy.yaml", TOY), override, "device=cpu")
    cached_mask.cache_clear()
    row = next(row for row in result["what_if"] if row["name"] == "per-tensor optimizer")
    assert row["peak_bytes"] == result["peak_bytes"]  # that is the CPU's default


def real_peak(*arguments):
    gc.collect()
    main(["train", *arguments, "log_dir=real"])
    return report("real")["peak_bytes"]


def test_a_mixture_of_experts_is_estimated_in_fp32(capsys):
    experts = ", intermediate_size: 64, num_key_value_heads: 2, num_local_experts: 4"
    arguments = [*hugging_face("MixtralForCausalLM", "MixtralConfig", experts), "device=cpu"]
    guess = estimate(capsys, *arguments, "--no-what-if")
    assert guess["peak_bytes"] == pytest.approx(real_peak(*arguments), rel=0.02)


def test_radam_is_estimated_past_its_cheaper_first_steps(capsys):
    arguments = [write("c.yaml", TOY), f"model.out_features={MIB // 32}", "optimizer.type=RAdam"]
    arguments += ["data.batch_size=1", "trainer.max_steps=8", "device=cpu"]
    guess = estimate(capsys, *arguments, "--no-what-if")
    assert guess["peak_bytes"] == pytest.approx(real_peak(*arguments), rel=0.02)


def counted_up():
    return [(torch.tensor([number]), 0) for number in range(64)]


class Unsure(nn.Embedding):
    def __init__(self, how):
        super().__init__(64, 2, sparse=how == "sparse")
        self.how = how

    def forward(self, ids):
        copies = len(ids.unique()) if self.how == "values" else 1
        copies = random.randint(1, 2) if self.how == "chance" else copies
        return super().forward(ids[:, 0]) + torch.zeros(copies, MIB // 4).sum()


UNSURE = [f"data.train={HERE}.counted_up", "optimizer.type=SGD", "engine.gradient_clipping=null"]


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("values", line_of(Unsure.forward, "unique")),
        ("chance", "random numbers"),
        ("sparse", "Sparse gradients"),
        ("nothing", None),
    ],
)
def test_what_one_fake_step_cannot_show_is_named(how, words, capsys):
    notes = toy_peak(capsys, *UNSURE, f"model={{type: {HERE}.Unsure, how: {how}}}")["notes"]
    assert [words in note for note in notes if "--measure" in note] == [True] * bool(words)


def test_clipping_is_named_when_it_cannot_run_on_fake_sparse_gradients(capsys):
    settings = *UNSURE, f"model={{type: {HERE}.Unsure, how: sparse}}", "engine.gradient_clipping=1"
    assert main(["estimate", write("c.yaml", TOY), *settings, "device=cpu"]) == 2
    assert "engine.gradient_clipping uses an op" in capsys.readouterr().err


def test_measuring_sees_what_only_distinct_samples_take(capsys):
    found = toy_peak(capsys, *UNSURE, f"model={{type: {HERE}.Unsure, how: values}}", "--measure")
    assert found["estimated_bytes"] == pytest.approx(MIB, rel=0.01)
    assert found["measured_bytes"] == pytest.approx(8 * MIB, rel=0.01)


def test_a_failure_of_the_runs_own_steps_is_reported_beside_the_measurement(capsys):
    model = "model={type: Sequential, args: [{type: Embedding, args: [1, 2]}, {type: Flatten}]}"
    with pytest.warns(UserWarning, match="own first steps failed: IndexError"):
        assert toy_peak(capsys, *UNSURE, model, "--measure")["measured_bytes"]


def test_measuring_takes_no_more_of_the_runs_own_steps_than_it_has(capsys, recwarn):
    schedule = "lr_scheduler={type: OneCycleLR, max_lr: 0.1, total_steps: 4}"
    found = toy_peak(capsys, "trainer.max_steps=null", "data.train.size=32", schedule, "--measure")
    assert found["measured_bytes"] and not recwarn


def packed(samples):
    rows = torch.stack([x for x, _ in samples])
    rows = nn.functional.pad(rows, (0, 0, 0, -len(rows) % 10))
    return rows, torch.zeros(len(rows), dtype=torch.int64)


def test_a_batch_that_grows_in_jumps_is_named(capsys):
    notes = toy_peak(capsys, f"data.collate_fn={HERE}.packed")["notes"]
    assert notes[0].startswith("A batch of 16 is larger")


class Stored(nn.Linear):
    def __init__(self):
        super().__init__(8, 2)
        if not Path("sizes.pt").exists():
            with open("sizes.pt", "wb") as file:
                torch.save({"in": 8}, file)
        assert torch.load("sizes.pt") == {"in": 8}
        if not Path("weights.pt").exists():
            torch.save({"weight": torch.ones(2, 8), "bias": torch.ones(2)}, "weights.pt")
        self.load_state_dict(torch.load("weights.pt"))


def test_a_file_that_the_model_writes_gets_real_values_and_loads_quietly(capsys, recwarn):
    for _ in range(2):
        toy_peak(capsys, f"model={HERE}.Stored")
    assert torch.load("weights.pt")["bias"].tolist() == [1, 1] and not recwarn


class FrozenEncoder(nn.Linear):
    def __init__(self):
        super().__init__(8, 2)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).requires_grad_(False)

    def forward(self, x):
        return super().forward(self.layer.eval()(x[None])[0])


def test_the_fused_encoder_layer_is_named_for_its_scratch_memory(capsys):
    op = torch.ops.aten._transformer_encoder_layer_fwd.default
    if not op.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
        pytest.skip("this torch has no fake kernel for the layer, so an estimate refuses it")
    notes = toy_peak(capsys, f"model={HERE}.FrozenEncoder")["notes"]
    assert "_transformer_encoder_layer_fwd. Check with --measure." in notes[-1]


class OnlyFloat(nn.Linear):
    def forward(self, x):
        if (output := super().forward(x)).dtype != torch.float32:
            raise AssertionError
        return output


def test_a_change_that_the_model_refuses_costs_only_its_own_row(capsys):
    found = estimate(capsys, write("c.yaml", TOY), f"model.type={HERE}.OnlyFloat")
    rows = {row["name"]: row for row in found["what_if"]}
    assert (rows["bf16"]["peak_bytes"], rows["bf16"]["reason"]) == (None, "fails: AssertionError")
    assert 0 < rows["best combination"]["peak_bytes"] <= found["peak_bytes"]


def sentences(padded=False):
    rows = [torch.ones(length, dtype=torch.long) for length in (256, 256, 200, 30)]
    return [*pad_sequence(rows, batch_first=True)] if padded else rows


def with_mask(rows):
    tokens = pad_sequence(rows, batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens.clone(), "labels": tokens}


@pytest.mark.parametrize(("padded", "size"), [("false", 4), ("true", 4), ("true", 1)])
def test_a_padded_batch_has_its_attention_mask(padded, size, capsys):
    data = [f"data.train={{type: {HERE}.sentences, padded: {padded}}}", f"data.batch_size={size}"]
    data += ["trainer.max_steps=8"] * (size == 1)
    arguments = [*MODELS["LlamaDecoderLayer"](), *data, f"data.collate_fn={HERE}.with_mask"]
    guess = estimate(capsys, *arguments, "device=cpu", "--no-what-if")
    assert guess["peak_bytes"] == pytest.approx(trained(*arguments, "device=cpu")[0], rel=0.02)


def test_real_steps_that_run_out_of_memory_say_where(capsys):
    test = "data.test={type: RandomTokens, vocabulary: 500, length: 512}"
    limit = ["profiler.limit=12MiB", "device=cpu", "--measure", "--no-what-if"]
    main(["estimate", *MODELS["GPT2Block"](), test, "data.batch_size=4", *limit])
    printed = " ".join(capsys.readouterr().out.split())
    assert "Out of memory in forward of test step 0" in printed
    assert "What the estimated peak is made of" in printed


def test_when_the_optimizers_temporaries_do_not_fit_it_says_so(capsys):
    weights, wide = 9 * 2**16 * 4, f"model.out_features={2**16}"
    limit = ["--fit", str(5 * weights), "engine.gradient_accumulation=1", "--no-what-if"]
    main(["estimate", write("c.yaml", TOY), wide, "device=cpu", *limit])
    printed = " ".join(capsys.readouterr().out.split())
    assert f"it needs {format_size(4 * weights)}" in printed
    assert "MiB of temporaries, in optimizer." in printed


class Around(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x)


class Inner(Around):
    pass


class Stage(Around):
    pass


def two_levels(staged):
    def wide():
        return nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 8)

    if staged:
        return nn.Sequential(Stage(*(Inner(*wide()) for _ in range(6))))
    return nn.Sequential(*(Around(*wide(), Inner(nn.Tanh())) for _ in range(6)))


@pytest.mark.parametrize(("staged", "best"), [("true", "Inner"), ("false", "Around")])
def test_the_what_if_recomputes_the_level_that_saves_most(staged, best, capsys):
    model = f"model={{type: {HERE}.two_levels, staged: {staged}}}"
    rows = estimate(capsys, write("c.yaml", TOY), model, "data.batch_size=64")["what_if"]
    assert rows[1]["overrides"] == [f"engine.activation_checkpointing=[{best}]"]


class Codebook(Around):
    def __init__(self, how):
        super().__init__(nn.Linear(8, 8), nn.BatchNorm1d(8))
        self.how = how
        self.register_buffer("mean", torch.zeros(8), persistent=how != "cached")

    def forward(self, x):
        if self.how == "in_place":
            self.mean.data.lerp_(x.detach().mean(0), 0.1)
        elif self.how == "replaced":
            self.mean = self.mean.lerp(x.detach().mean(0), 0.1)
        elif self.how == "cached":
            self.mean = torch.zeros(8, device=x.device)
        return super().forward(x - self.mean)


def with_a_codebook(how, alone):
    return nn.Sequential(Codebook(how), *([] if alone else [Inner(nn.Linear(8, 8))]))


@pytest.mark.parametrize(
    ("how", "alone", "offered"),
    [
        ("read", False, "Codebook,Inner"),
        ("cached", True, "Codebook"),
        ("in_place", False, "Inner"),
        ("replaced", True, None),
    ],
)
def test_a_block_that_updates_its_buffers_is_not_offered_for_recomputing(
    how, alone, offered, capsys
):
    model = f"model={{type: {HERE}.with_a_codebook, how: {how}, alone: {alone}}}"
    row = estimate(capsys, write("c.yaml", TOY), model)["what_if"][1]
    assert row["overrides"] == [f"engine.activation_checkpointing=[{offered}]"] * bool(offered)
    assert offered or "buffers twice" in row["reason"]


def texts_and_images(length):
    shapes = [(5, 3), (9, 4), (length, 0)] * 8
    return [(torch.ones(tokens, 8), torch.ones(images, 100, 8)) for tokens, images in shapes]


def pad_and_join(samples):
    texts, images = zip(*samples, strict=True)
    return pad_sequence(texts, batch_first=True), torch.cat(images)


class OfBoth(nn.Module):
    def forward(self, output, images):
        return output.sum() + images.sum()


@pytest.mark.parametrize("flags", [[], ["--measure"]])
@pytest.mark.parametrize(("length", "rows"), [(300, 4 * 300 + 3 * 400), (10, 4 * 9 + 4 * 400)])
def test_a_long_text_pads_a_batch_whose_images_are_joined_if_that_takes_more(
    length, rows, flags, capsys
):
    data = f"data.train={{type: {HERE}.texts_and_images, length: {length}}}"
    parts = [data, f"data.collate_fn={HERE}.pad_and_join", f"criterion={HERE}.OfBoth"]
    guess = toy_peak(capsys, *parts, "data.batch_size=4", *flags)
    assert guess["trace"]["categories"]["inputs"] == rows * 8 * 4


class Unlike(nn.Module):
    """Each way is one in which fake tensors take other memory than real ones, or fail."""

    def __init__(self, how):
        super().__init__()
        self.how, self.first, self.norm = how, nn.Linear(64, 64), nn.BatchNorm1d(64)
        self.tied = nn.Linear(4096, 1024) if how == "tied" else None

    def forward(self, x, ids):
        hidden = self.first(x)
        if self.how == "summed":
            wide = hidden[..., None].repeat(1, 1, 1, 16)
            hidden = sum(wide[..., index] for index in range(4))
        elif self.how == "shared":  # `a` and `b` get one gradient, which no sum may overwrite
            a, b = hidden.repeat(1, 1, 8), hidden.repeat(1, 1, 8)
            hidden = a[..., :64] + (a + b)[..., :64]
        elif self.how == "tied":  # its weight's gradients are views, so their sum is a third
            hidden = sum(self.tied(hidden[:2].flatten(1)) for _ in range(3))
        elif self.how == "gathered":
            hidden = hidden.repeat(1, 1, 16).gather(-1, ids[..., None].expand(-1, -1, 64))
        elif self.how == "normed":
            hidden = self.norm(hidden.mT).mT
            hidden = sum(self.first(hidden) for _ in range(8))
        elif self.how == "unsqueezed":
            hidden = hidden * (ids > 0).unsqueeze_(-1)
        else:
            hidden = hidden[ids < 48].repeat(1, 16).exp()
        return hidden.mean()


def rows_with_ids():
    return [{"x": torch.ones(64, 64), "ids": torch.arange(64)}] * 64


@pytest.mark.parametrize(
    "how", ["summed", "shared", "tied", "gathered", "normed", "unsqueezed", "masked"]
)
def test_the_estimate_follows_real_tensors_where_fake_ones_differ(how, capsys):
    arguments = [*GPT, f"model={{type: {HERE}.Unlike, how: {how}}}", "criterion=null"]
    arguments += [f"data.train={HERE}.rows_with_ids", "data.batch_size=32", "device=cpu"]
    arguments += ["optimizer={type: SGD}", "lr_scheduler=null"]
    guess = estimate(capsys, *arguments, "--no-what-if")
    assert guess["peak_bytes"] == pytest.approx(trained(*arguments)[0], rel=0.02)
    assert any("reads a tensor's values" in note for note in guess["notes"]) == (how == "masked")


@pytest.mark.parametrize(("accumulation", "doubts"), [(2, False), (3, True)])
def test_a_schedule_of_ones_own_may_gather_the_micro_batches_that_were_not_run(
    accumulation, doubts, capsys
):
    own = [
        f"engine.gradient_accumulation={accumulation}",
        f"engine.schedule={HERE}.KeepsItsWeights",
    ]
    notes = estimate(capsys, write("c.yaml", TOY), *own, "--no-what-if")["notes"]
    assert any("Only two micro-batches" in note for note in notes) == doubts


class ListsScalars(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.tensor([x.max().long(), x.min().long()])


def test_a_tensor_made_of_computed_scalars_needs_values(capsys):
    assert main(["estimate", write("c.yaml", TOY), f"model.type={HERE}.ListsScalars"]) == 2
    message = capsys.readouterr().err
    assert line_of(ListsScalars.forward, "torch.tensor") in message and "--measure" in message


def test_the_shorter_sample_has_a_shorter_input_and_its_own_entry_in_a_list():
    def collate(samples):
        inputs, answers = pad(samples)
        lengths = [len(x) for x, _ in samples]
        return {"attention_mask": inputs[..., 0].long(), "lengths": lengths}, answers

    pairs = [(torch.ones(n, 8), torch.ones(m, 2)) for n, m in [(40, 9), (40, 8), (33, 2), (5, 9)]]
    inputs, _ = batch_maker(find_largest(pairs, collate), collate)(4)
    assert inputs["attention_mask"].sum(1).tolist() == inputs["lengths"] == [40, 40, 40, 33]


def doubts(result):
    return " ".join(note for note in result["notes"] if "Check with --measure" in note)


class Unsettled(nn.Linear):
    """Takes 4 MiB at its first call, or 1 MiB more at each."""

    def __init__(self, grows):
        super().__init__(8, 2)
        self.grows, self.memory = grows, None

    def forward(self, x):
        if self.memory is None:
            self.memory = torch.ones(MIB)[:1].clone()
        if self.grows:
            self.memory = torch.cat([self.memory, torch.ones(MIB // 4)])
        return super().forward(x)


@pytest.mark.parametrize(("grows", "words"), [(False, "first step does"), (True, "keeps more")])
def test_steps_that_differ_are_both_counted_and_doubted(grows, words, capsys):
    model = f"model={{type: {HERE}.Unsettled, grows: {grows}}}"
    guess = estimate(capsys, write("c.yaml", TOY), model, "device=cpu", "--no-what-if")
    assert guess["peak_bytes"] > 4 * MIB and words in doubts(guess)


class Reads(nn.Linear):
    """Makes 1 MiB for each letter of the longest text, and counts on being told the batch size."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, texts, count):
        letters = torch.ones(MIB // 4, max(map(len, texts)))
        return super().forward(letters[: len(texts), :1].view(count, 1)).sum()


def texts():
    return ["a", "abc", "abcdefgh", "ab"] * 4


def with_count(samples):
    return {"texts": samples, "count": len(samples)}


def test_the_longest_text_is_assumed_and_a_count_grows_with_the_batch(capsys):
    data = f"data={{train: {HERE}.texts, collate_fn: {HERE}.with_count, batch_size: 8}}"
    arguments = write("c.yaml", TOY), f"model={{type: {HERE}.Reads}}", "criterion=null", data
    guess = estimate(capsys, *arguments, "device=cpu", "--no-what-if")
    assert guess["trace"]["tensors"][0]["bytes"] == 8 * MIB and "differ in text" in doubts(guess)


def in_pairs(samples):
    assert len(samples) % 2 == 0, "mixup needs pairs"
    return torch.utils.data.default_collate(samples)


def test_a_collate_that_refuses_one_sample_can_be_measured(capsys):
    arguments = write("c.yaml", TOY), f"data.collate_fn={HERE}.in_pairs", "device=cpu"
    assert main(["estimate", *arguments]) == 2
    assert "mixup needs pairs" in capsys.readouterr().err
    assert estimate(capsys, *arguments, "--measure")["measured_bytes"] > 0


def wide_rows():
    return [(torch.ones(2**14), 0)] * 256


def test_a_batch_that_outweighs_the_step_is_doubted(capsys):
    wide = "model.in_features=16384", f"data.train={{type: {HERE}.wide_rows}}", "data.batch_size=64"
    config = write("c.yaml", TOY), "device=cpu", "--no-what-if"
    assert "twice the batch" in doubts(estimate(capsys, config[0], *wide, *config[1:]))
    assert doubts(estimate(capsys, *GPT, *config[1:])) == ""


class Writes(nn.Linear):
    def __init__(self, op):
        super().__init__(8, 2)
        self.op = op

    def forward(self, x):
        rows = torch.arange(len(x))
        where = [(rows,)] if self.op == "index_put" else [0, rows]
        return getattr(torch.zeros(len(x), 2), f"{self.op}_")(*where, super().forward(x))


@pytest.mark.parametrize("op", ["index_put", "index_add", "index_copy"])
def test_bf16_is_not_offered_where_the_real_kernel_refuses_it(op, capsys):
    with pytest.raises(RuntimeError), torch.autocast("cpu"):
        Writes(op)(torch.ones(4, 8))
    model = f"model={{type: {HERE}.Writes, op: {op}}}"
    rows = estimate(capsys, write("c.yaml", TOY), model, "device=cpu")["what_if"]
    assert rows[0]["peak_bytes"] is None and "engine.precision=bf16" not in rows[-1]["overrides"]


def test_an_integer_that_is_drawn_for_each_batch_does_not_grow_with_it():
    sizes = itertools.cycle([32, 64])

    def collate(samples):
        return {"x": torch.stack(samples), "size": next(sizes)}

    for _ in range(2):
        assert batch_maker(find_largest([torch.ones(2)] * 3, collate), collate)(50)["size"] <= 64


class FrozenAtFirst(BaseHook):
    def before_train_iter(self, trainer):
        trainer.engine.model[0].requires_grad_(trainer.states["step"] > 100)


class LargerInEvaluation(nn.Linear):
    def forward(self, inputs):
        if not self.training:
            torch.empty(8 * MIB, dtype=torch.uint8)
        return super().forward(inputs)


def test_a_measured_peak_in_the_evaluation_is_the_one_explained(capsys):
    own = [f"model={{type: {HERE}.LargerInEvaluation, args: [8, 2]}}", "device=cpu"]
    own += ["data.test=tests.helpers.blobs", "--measure", "--no-what-if"]
    found = estimate(capsys, write("c.yaml", TOY), *own)
    assert found["trace"]["tensors"][0]["bytes"] == 8 * MIB
    assert found["trace"]["peak_bytes"] == pytest.approx(found["peak_bytes"], rel=0.01)
    assert any("of training alone" in note for note in found["notes"])


def test_a_fit_that_the_evaluation_fails_does_not_blame_training(capsys):
    own = [f"model={{type: {HERE}.LargerInEvaluation, args: [8, 2]}}", "data.batch_size=1"]
    own += ["data.test=tests.helpers.blobs", "device=cpu", "--measure", "--no-what-if"]
    assert main(["estimate", write("c.yaml", TOY), *own, "--fit", "4MiB"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "Not even one sample" in printed and "test step 0" in printed
    assert "Whatever the batch" not in printed


class LargeAtTheEnd(BaseHook):
    def after_train(self, trainer):
        torch.empty(8 * MIB, dtype=torch.uint8)


def test_a_measured_peak_that_no_trace_has_gets_a_note(capsys):
    found = toy_peak(capsys, f"trainer.hooks=[{HERE}.LargeAtTheEnd]", "device=cpu", "--measure")
    assert found["peak_bytes"] > 8 * MIB > found["trace"]["peak_bytes"]
    assert any("of a lower peak" in note for note in found["notes"])


def test_a_measured_peak_far_below_the_estimate_has_a_note(capsys):
    layers = "[{type: Linear, args: [8, 65536]}, {type: Linear, args: [65536, 2]}]"
    own = [f"model={{type: Sequential, args: {layers}}}", "data.batch_size=1", "device=cpu"]
    own += [f"trainer.hooks=[{HERE}.FrozenAtFirst]", "--measure", "--no-what-if"]
    found = estimate(capsys, write("c.yaml", TOY), *own)
    assert found["measured_bytes"] < 0.7 * found["estimated_bytes"]
    assert any("go by the estimate" in note for note in found["notes"])


def test_a_packed_sequence_is_left_to_a_measurement():
    def collate(samples):
        return nn.utils.rnn.pack_sequence(samples, enforce_sorted=False)

    make = batch_maker(find_largest([torch.ones(n, 4) for n in (3, 5)], collate), collate)
    with pytest.raises(NeedsValues, match="inside a PackedSequence"):
        make(1)


class Rows(dict):
    """Holds its entries to one number of rows, as a TensorDict does."""

    def __init__(self, samples):
        super().__init__(x=torch.stack(samples))

    def __setitem__(self, key, value):
        if key in self and len(value) != len(self[key]):
            raise RuntimeError("batch dimension mismatch")
        super().__setitem__(key, value)


def test_a_batch_that_refuses_to_grow_is_sent_to_measure():
    make = batch_maker(find_largest([torch.ones(4)] * 8, Rows), Rows)
    with pytest.raises(NeedsValues, match=r"inside a Rows\. Add --measure"):
        make(8)


class WholeBatches(torch.utils.data.TensorDataset):
    def __init__(self):
        super().__init__(torch.ones(64, 8), torch.zeros(64, dtype=torch.long))

    def __getitems__(self, indices):
        return self[indices]


def test_a_data_set_that_makes_whole_batches_is_sent_to_measure(capsys):
    data = [f"data.train={HERE}.WholeBatches", "data.collate_fn=minitrain.engine.nested.unchanged"]
    assert main(["estimate", write("toy.yaml", TOY), *data]) == 2
    assert "__getitems__ makes whole batches. Add --measure" in capsys.readouterr().err


def either_form(batch):
    return batch if isinstance(batch, tuple) else torch.utils.data.default_collate(batch)


def test_whole_batches_are_estimated_if_the_collate_function_takes_samples_too():
    inputs, labels = batch_maker(find_largest(WholeBatches(), either_form), either_form)(5)
    assert (inputs.shape, labels.shape) == ((5, 8), (5,))


def far_targets(width=1, distance=1000.0):
    inputs, targets = torch.ones(256, 8), torch.full((256, width), distance)
    return torch.utils.data.TensorDataset(inputs, targets)


def test_measuring_in_fp16_has_the_optimizers_state_though_the_first_updates_overflow(capsys):
    own = [f"data.train={HERE}.far_targets", "criterion=MSELoss", "model.out_features=1"]
    own += ["engine.precision=fp16", "--measure", "--no-what-if"]
    categories = estimate(capsys, write("toy.yaml", TOY), *own)["trace"]["categories"]
    assert categories["optimizer_state"] >= 2 * categories["parameters"]


@pytest.mark.parametrize("loss", ["MSELoss", "SmoothL1Loss", "SoftMarginLoss", "HuberLoss"])
def test_a_mean_counts_with_the_terms_that_its_storage_keeps(loss, capsys):
    own = [f"data.train={{type: {HERE}.far_targets, width: 1024}}", "model.out_features=1024"]
    own += [f"criterion={loss}", "data.batch_size=128", "device=cpu"]
    tensors = estimate(capsys, write("toy.yaml", TOY), *own, "--no-what-if")["trace"]["tensors"]
    real = getattr(nn, loss)()(torch.ones(128, 1024), torch.ones(128, 1024))
    made = [own["bytes"] for own in tensors if (own["op"] or "").endswith("_loss")]
    assert max(made) == real.untyped_storage().nbytes()


def tagged():
    model = nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 2))
    model[0].weight.slow = True
    return model


def only_tagged(params):
    return torch.optim.Adam([weight for weight in params if getattr(weight, "slow", False)])


def test_an_optimizer_finds_the_tags_on_the_weights(capsys):
    found = toy_peak(capsys, f"model={HERE}.tagged", f"optimizer={HERE}.only_tagged")
    assert found["trace"]["categories"]["optimizer_state"] == 2 * 8 * 4096 * 4 + 4


def test_a_batch_that_holds_the_whole_data_set_is_not_split(capsys):
    larger = ["data.batch_size=128", "engine.gradient_accumulation=1", "--fit", "1GiB"]
    split = toy_peak(capsys, "data.train.size=100", *larger)["same_effective_batch"]
    assert split == {"batch_size": 128, "gradient_accumulation": 1}
    dropping = "data.batch_size=32", "data.drop_last=true", "engine.gradient_accumulation=4"
    found = estimate(
        capsys, "c.yaml", "data.train.size=100", *dropping, *larger[2:], "--no-what-if"
    )
    assert found["same_effective_batch"] == {"batch_size": 64, "gradient_accumulation": 2}


def test_steps_that_were_measured_to_fit_are_not_said_not_to(capsys):
    print_answer(Answer("cpu", 1, None, 100, measured=True, measured_bytes=40, limit_bytes=80))
    assert "not fit" not in capsys.readouterr().out
    print_answer(Answer("cpu", 1, None, 100, limit_bytes=80))
    assert "does not fit" in capsys.readouterr().out


class PicksByLabel(nn.Linear):
    def forward(self, x, labels):
        return super().forward(x)[labels[:, 0] == 0].sum()


def wide_labels():
    return [{"x": torch.ones(8), "labels": torch.zeros(2**20, dtype=torch.long)}] * 8


def test_a_fit_is_measured_if_only_a_larger_batch_needs_real_values(capsys):
    own = [f"model.type={HERE}.PicksByLabel", f"data.train={HERE}.wide_labels", "criterion=null"]
    own += ["data.batch_size=1", "engine.gradient_accumulation=1"]
    assert toy_peak(capsys, *own)["peak_bytes"]
    assert toy_peak(capsys, *own, "--fit", "1GiB", "--measure")["batch_size"] == 8


def test_batches_are_filled_with_the_full_mask_and_those_of_one_take_turns():
    largest = find_largest(sentences(padded=True), with_mask)

    def counts(samples):
        return [int(samples[place].sum()) for place in range(len(samples))]

    assert counts(largest.batch(4)) == [256, 256, 256, 200]
    assert counts(largest.repeated(3, 1)) == [256, 200, 256]
