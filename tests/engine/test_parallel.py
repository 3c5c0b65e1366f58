"""Two real processes over loopback."""

import contextlib
import itertools
import json
import os
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from minitrain.cli import main
from minitrain.profiler.run.folder import claim
from minitrain.profiler.run.reader import read_run
from minitrain.trainer import load_weights
from tests.engine import own_loops
from tests.helpers import MIB, ROOT, kinds, report, same_weights, torchrun, train_steps, write
from tests.isolation import isolated
from tests.trainer.parts import CONFIG, Net, Normed, Points, ledger

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
KINDS = ("ddp", "fsdp")
HOOKS = "trainer.hooks=[CheckpointHook, AccuracyHook, tests.trainer.parts.Ledger]"
# 33 samples in batches of 16 leave one sample for the last, and so none for rank 1.
BASE = ["train", "c.yaml", "data.train.size=33", "trainer.max_steps=9", HOOKS]
BASE += ["optimizer={type: SGD, lr: 0.1, momentum: 0.9}"]
VARIANTS = {
    "plain": ["data.test={type: tests.trainer.parts.Points, size: 21}"],
    "clipped": ["engine.gradient_accumulation=2", "engine.gradient_clipping=0.2"],
    "one": ["data.test={type: tests.trainer.parts.Points, size: 1}"],
    "adam": ["optimizer={type: AdamW}", "model.width=128"],
    "savers": ["engine.precision=fp16", "engine.activation_checkpointing=[Sequential]"],
}
ODD = {
    # A rank's batch of one is now and then a label that is ignored.
    "masked": [
        "model=tests.trainer.parts.Reentrant",
        "criterion=tests.trainer.parts.Masked",
        "optimizer.lr=0.01",
    ],
    "in-place": ["model=tests.trainer.parts.InPlace"],
    # A step has no label that counts, and a hook writes to the weights before each epoch.
    "hooked": [
        "data.train={type: tests.trainer.parts.unlabelled_pair}",
        "data.shuffle=false",
        "data.test={type: tests.trainer.parts.Points, size: 2}",
        HOOKS.replace("]", ", tests.trainer.parts.Shrinks]"),
    ],
}
if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
    # Without momentum, no gradient and a gradient of zero make the same update.
    ODD["heads"] = ["model=tests.trainer.parts.Heads", "optimizer.momentum=0"]
    ODD["heads"] += ["engine.find_unused_parameters=true"]
VARIANTS["savers"] += [*VARIANTS["clipped"], "data.num_workers=1", "data.pin_memory=true"]


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    yield
    os.chdir(before)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with inside(folder):
        write("c.yaml", CONFIG)
        for name, overrides in VARIANTS.items():
            main([*BASE, *overrides, "data.batch_size=16", f"log_dir=alone-{name}"])
        for name, overrides in ODD.items():
            main([*BASE, *overrides, "data.batch_size=2", f"log_dir=alone-{name}"])
        main([*BASE, "data.batch_size=16", "trainer.max_steps=4", "log_dir=grown"])
        commands = [
            [*BASE, *overrides, f"engine.parallel={kind}", f"log_dir={kind}-{name}"]
            for kind, (name, overrides) in itertools.product(KINDS, VARIANTS.items())
        ]
        commands += [
            [
                *BASE,
                *overrides,
                "data.batch_size=1",
                f"engine.parallel={kind}",
                f"log_dir={kind}-{name}",
            ]
            for kind, (name, overrides) in itertools.product(KINDS, ODD.items())
        ]
        stream = "data.train={type: tests.trainer.parts.Stream, size: 48}"
        commands.append([*BASE, stream, stream.replace("train=", "test="), "log_dir=stream"])
        part = [*BASE, stream.replace("Stream", "OwnPart"), "trainer.max_steps=2"]
        commands.append([*part, "log_dir=split-twice"])
        part.append("data.stream_is_split=true")
        commands.append([*part, "trainer.max_steps=4", "log_dir=split"])
        commands.append([*part, "trainer.max_steps=1", "log_dir=split-resumed"])
        commands.append([*part, "trainer.max_steps=4", "--resume", "split-resumed"])
        normed = ["model=tests.trainer.parts.Normed", "data.train.size=32", *VARIANTS["plain"]]
        commands.append([*BASE, *normed, "engine.parallel=fsdp", "log_dir=fsdp-normed"])
        commands.append([*BASE, "engine.parallel=fsdp", "trainer.max_steps=4", "log_dir=shrunk"])
        commands.append([*BASE, "engine.parallel=fsdp", "--resume", "grown"])
        claim("taken", 0, 2)  # by an earlier job, which profiled rank 0 alone
        job = torchrun(Path(__file__).with_name("ranks.py"), json.dumps(commands))
        write("printed", job.stderr)
        main([*BASE, "data.batch_size=16", "--resume", "shrunk"])
    return folder


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["plain", "clipped", *ODD])
def test_two_ranks_give_the_weights_of_one_at_twice_the_batch(runs, kind, name):
    alone, together = (load_weights(runs / f"{own}-{name}") for own in ("alone", kind))
    same_weights(alone, together, **CLOSE)
    losses = [ledger(runs / f"{own}-{name}")["metrics"]["train"]["loss"] for own in ("alone", kind)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_the_memory_savers_work_together_under_both(runs):
    same_weights(*(load_weights(runs / f"{kind}-savers") for kind in KINDS), rtol=0, atol=2e-3)
    for kind in KINDS:
        assert report(runs / f"{kind}-savers", step=2)["trace"]["recomputed_bytes"] > 0


@pytest.mark.parametrize("name", ["grown", "shrunk"])
def test_a_run_resumes_on_another_number_of_ranks(runs, name):
    same_weights(load_weights(runs / "alone-plain"), load_weights(runs / name), **CLOSE)
    assert [step["step"] for step in train_steps(report(runs / name, rank=0))] == list(range(9))


@pytest.mark.parametrize(("name", "size"), [("ddp-plain", 33), ("stream", 48)])
def test_each_epoch_has_every_sample_in_a_new_order(runs, name, size):
    first, second = (ledger(runs / name, rank)["seen"]["train"] for rank in (0, 1))
    assert len({tuple(order) for order in first.values()}) == 3
    for epoch in first:
        assert sorted(first[epoch] + second[epoch][: size // 2]) == list(range(size))


def test_gloos_threads_end_before_python_does(runs, of_own_loops):
    """One that wakes while Python exits aborts the rank. DTensor's caches would keep them."""
    working, left = json.loads((runs / f"threads-{of_own_loops['rank']}.json").read_text())
    if not working:
        pytest.skip("needs gloo, and Linux's names of threads")
    assert left == 0


def test_a_stream_that_splits_itself_is_not_split_again(runs):
    first, second = (ledger(runs / "split", rank)["seen"]["train"]["0"] for rank in (0, 1))
    assert sorted(first + second[:16]) == list(range(48))  # then rank 1 only keeps company
    same_weights(load_weights(runs / "split"), load_weights(runs / "split-resumed"))


def test_only_the_stream_that_is_split_twice_gets_a_warning(runs):
    assert (runs / "printed").read_text().count("data.stream_is_split=true. ") == 1


def test_streams_of_images_with_black_borders_are_told_apart(runs):
    (warning,) = json.loads((runs / "own-1.json").read_text())["stream_warnings"]
    assert "data.stream_is_split=true" in warning


def test_a_shuffled_test_stream_has_one_order_so_that_a_resumed_run_keeps_it(runs):
    first, second = (ledger(runs / "stream", rank)["seen"]["test"] for rank in (0, 1))
    orders = [first[epoch] + second[epoch] for epoch in first]
    assert orders == [orders[0]] * 3
    assert sorted(orders[0]) == list(range(48))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "size"), [("plain", 21), ("one", 1)])
def test_evaluation_counts_each_sample_once(runs, kind, name, size):
    model = Net()
    model.load_state_dict(load_weights(runs / f"{kind}-{name}"))
    inputs, labels = torch.utils.data.default_collate(list(Points(size)))
    scores = model(inputs).detach()
    for rank in (0, 1):
        metrics = ledger(runs / f"{kind}-{name}", rank)["metrics"]["test"]
        assert metrics["loss"] == pytest.approx(
            float(torch.nn.functional.cross_entropy(scores, labels)), rel=1e-5
        )
        assert metrics["accuracy"] == int((scores.argmax(1) == labels).sum()) / int(
            (labels >= 0).sum()
        )


def test_under_fsdp_the_test_loss_is_that_of_the_saved_batch_norm(runs):
    model = Normed().eval()
    model.load_state_dict(load_weights(runs / "fsdp-normed"))
    inputs, labels = torch.utils.data.default_collate(list(Points(21)))
    loss = float(torch.nn.functional.cross_entropy(model(inputs).detach(), labels))
    assert ledger(runs / "fsdp-normed")["metrics"]["test"]["loss"] == pytest.approx(loss, rel=1e-5)


def test_accumulation_syncs_once_an_update(runs):
    assert ledger(runs / "ddp-clipped")["syncs"] == 9


@pytest.mark.parametrize("rank", [0, 1])
def test_shards_count_at_their_local_size_and_buffers_are_named(runs, rank):
    sizes = [p.nbytes for p in Net(width=128).parameters()]
    ddp, fsdp = (report(runs / f"{kind}-adam", rank=rank, step=2) for kind in KINDS)
    whole, half = ddp["trace"]["categories"], fsdp["trace"]["categories"]
    rounding = 2 * 512 * len(sizes) * (ddp["device"] != "cpu")  # CUDA's blocks, on both ranks
    for size in (whole["parameters"], whole["ddp_buckets"], 2 * half["parameters"]):
        assert 0 <= size - sum(sizes) <= rounding
    state = pytest.approx(whole["optimizer_state"] / 2, rel=1e-3, abs=rounding)
    assert half["optimizer_state"] == state
    assert half["fsdp_gathered"] > 0
    for result in (ddp, fsdp):
        assert result["trace"]["peak_bytes"] == result["steps"][2]["peak_bytes"]
        assert set(kinds(result)) <= {"optimizer_peak"}


@pytest.fixture(params=[0, 1])
def of_own_loops(runs, request):
    return json.loads((runs / f"own-{request.param}.json").read_text())


def test_a_norm_counts_each_part_once_however_it_is_split(of_own_loops):
    model = own_loops.model()
    own_loops.loss_of(model).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()
    assert of_own_loops["norms"] == pytest.approx([norm, norm], rel=1e-5)
    assert of_own_loops["partial_norm"] ** 2 == pytest.approx(4 * (1 + 1) ** 2)


def test_all_ranks_get_one_norm_though_their_plain_tensors_differ(of_own_loops):
    sharded = sum(weight.square().sum().item() for weight in own_loops.model().parameters())
    assert of_own_loops["mixed_norm"] ** 2 == pytest.approx(sharded + 4 * 3**2, rel=1e-5)


def test_a_resumed_zero_optimizer_has_its_state_once_and_must_be_of_its_kind(of_own_loops):
    assert of_own_loops["spare_states"] == 0
    assert "saved with Adam" in of_own_loops["refusal"]


def test_weights_beside_tensor_parallel_ones_are_not_fsdps(of_own_loops):
    assert "fsdp_gathered" not in of_own_loops["categories"]


@pytest.mark.parametrize("name", own_loops.STAGES)
def test_ranks_share_the_gradients_of_weights_that_are_unfrozen_later(runs, name):
    model = own_loops.model()
    for step, batch in enumerate(own_loops.batches().to(own_loops.DEVICE)):
        layers = [model[int(index)] for index in own_loops.STAGES[name][step // 3]]
        model.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        torch.optim.SGD(torch.nn.ModuleList(layers).parameters(), 0.1).step()
    for rank in (0, 1):
        saved = torch.load(runs / f"{name}-{rank}.pt", map_location=own_loops.DEVICE)
        same_weights(model.state_dict(), saved, **CLOSE)


def test_only_the_newest_wrappers_buckets_stay(runs):
    result = report(runs / "unfrozen", rank=0)
    buckets, layer = result["trace"]["categories"]["ddp_buckets"], (8 * 8 + 8) * 4
    assert 0 <= buckets - 3 * layer <= 511 * (result["device"] != "cpu")
    gained = result["steps"][8]["end_bytes"] - result["steps"][2]["end_bytes"]
    assert gained == pytest.approx(2 * layer, abs=layer / 2)


def test_an_untraced_failure_names_the_buckets_of_the_newest_wrapper(runs):
    failure = report(runs / "too-much", rank=0)["failure"]
    assert failure["categories"]["ddp_buckets"] == 2 * (128 * 128 + 128) * 4


@pytest.mark.parametrize("name", ["gathered", "still-gathered"])
def test_an_untraced_failure_under_fsdp_has_all_that_is_retained(runs, name):
    result, layer = report(runs / name, rank=0), (512 * 512 + 512) * 4
    failure, weights_at_start = result["failure"], layer * (1 + (name == "still-gathered"))
    assert failure["categories"]["fsdp_gathered"] == 2 * layer
    others = result["steps"][-1]["end_bytes"] - weights_at_start
    assert MIB <= failure["categories"]["retained"] <= others
    shards = [own["module"] for own in failure["tensors"] if own["category"] == "parameters"]
    assert sorted(shards) == ["0", "0", "1", "1"]


def test_fsdps_gathering_is_not_among_an_evaluations_activations(runs):
    (trace,) = (own for own in read_run(runs / "fsdp-plain")[0].traces if own.mode == "test")
    assert all(block.op for block in trace.blocks if block.category == "activations")


def test_buckets_that_grow_as_layers_are_unfrozen_are_no_leak(runs):
    assert "leak" not in kinds(report(runs / "gradual"))


@pytest.mark.parametrize("how", ["replaced", "toggled"])
def test_a_layer_that_changes_in_each_step_is_the_same_on_both_ranks(runs, how):
    first, second = (json.loads((runs / f"own-{rank}.json").read_text()) for rank in (0, 1))
    assert first[how] == second[how]


def test_only_the_schedule_that_calls_the_model_past_the_engine_gets_a_warning(runs):
    assert (runs / "printed").read_text().count("drifted apart") == 1


def test_no_rank_joins_the_run_of_an_earlier_job(of_own_loops):
    assert of_own_loops["folder"] == "taken-2"


def test_a_zero_redundancy_optimizer_resumes_exactly(runs):
    same_weights(load_weights(runs / "zero-whole"), load_weights(runs / "zero-parts"))


def test_rank_0_alone_prints_and_sets_the_ranks_side_by_side():
    small = ["model.layers=1", "trainer.max_steps=3", "data.test=null", "engine.parallel=fsdp"]
    printed = torchrun("-m", "minitrain", "train", ROOT / "configs/gpt.yaml", *small)
    assert printed.stderr.count("step 3/3") == printed.stdout.count("What the peak is made of") == 1
    assert "MiB on rank 0]" in printed.stderr
    assert all(word in printed.stdout for word in ("rank 0", "rank 1", "highest"))
    assert [rank["status"] for rank in report("runs/gpt")["ranks"]] == ["finished"] * 2


def test_one_ranks_failure_ends_the_job_and_leaves_its_report(capsys):
    hooks = "trainer.hooks=[{type: tests.trainer.parts.Trouble, step: 3, rank: 1}]"
    command = ("-m", "minitrain", "train", write("c.yaml", CONFIG), hooks, "profiler.limit=1GiB")
    assert torchrun(*command, check=False).returncode != 0
    result = report("runs/c")
    assert (result["status"], result["failure"]["rank"]) == ("out_of_memory", 1)
    main(["show", "runs/c"])
    printed = capsys.readouterr().out
    assert "Out of memory on rank 1 in Trouble of step 3" in printed and "killed" not in printed


FAKE_GROUP = """
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from minitrain.profiler import MemProfiler

torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
with MemProfiler(torch.nn.Linear(2, 2), log_dir="run", trace=[]) as profiler:
    profiler.step()
"""


def test_a_group_with_no_store_is_profiled():
    isolated("-c", FAKE_GROUP)
    assert report("run")["status"] == "finished"


def test_fsdps_root_can_still_be_read_after_a_forward_with_no_backward(of_own_loops):
    assert of_own_loops["evaluated"]["spread"] == list(range(8))
    for act in ("calls a part", "reshards first", "freezes a shard", "writes to an ignored one"):
        assert of_own_loops["evaluated"][act] == []


@pytest.mark.parametrize(
    ("act", "name"), [("writes", "spread"), ("freezes", "mean.weight"), ("freezes later", "spread")]
)
def test_a_change_to_fsdps_gathered_copies_gets_a_warning(of_own_loops, act, name):
    (warning,) = of_own_loops["evaluated"][act]
    assert f"gathered copy of {name}, and that change will be lost" in warning


def test_a_step_with_no_label_keeps_a_hooks_gradient(of_own_loops):
    assert of_own_loops["penalized"] == [-0.5, -0.5]


def test_ddp_evaluates_with_rank_0s_statistics_apart_from_those_it_ignores(of_own_loops):
    assert of_own_loops["means"] == [0, of_own_loops["rank"]]
