"""Each planted bug runs for real, beside a clean twin that must stay silent."""

import collections
import dataclasses
import gc
import random
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from minitrain.engine import Engine, total_norm
from minitrain.profiler import MemProfiler
from minitrain.profiler.analysis.findings import find_all
from minitrain.profiler.analysis.peak import find_peak
from minitrain.profiler.analysis.summary import summarize
from minitrain.profiler.run.records import Block, End, Failure, Rank, Start, Step, Trace
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import BaseHook, MemTraceHook
from tests.helpers import MIB, kinds, line_of, loop, mlp, report
from tests.isolation import isolated


class Planted(BaseHook):
    def __init__(self, action):
        super().__init__()
        self.action, self.seen, self.by_name = action, [], {}
        self.recent = collections.deque(maxlen=25)

    def after_train_iter(self, trainer, output, label, loss):
        self.step, self.model, self.loss = trainer.states["step"], trainer.engine.model, loss
        self.device = trainer.engine.device
        self.action(self)
        del self.loss


def batches(lengths, width=64):
    return [(torch.randn(n, width),) * 2 for n in lengths]


def fit(action=None, steps=12, lengths=None, model=None, device="cpu", **options):
    gc.collect()
    model = (model or mlp()).to(device)
    engine = Engine(model, torch.optim.AdamW(model.parameters()), nn.MSELoss())
    memory, weight = MemTraceHook(**options), next(model.parameters())
    data = [
        tuple(t.to(weight.dtype) for t in b) for b in batches(lengths or [64] * steps, len(weight))
    ]
    Trainer(engine).fit(data, hooks=[memory, Planted(action or (lambda hook: None))])
    return report(memory.profiler)


def only(result, kind):
    assert kinds(result) == [kind]
    return result["findings"][0]


def keeps_a_view(hook):
    output = torch.ones(1024, 2048, device=hook.device)
    hook.seen.append(output[0])


def keeps_a_graph(hook):
    hook.seen.append(hook.model(torch.ones(512, 64, device=hook.device)).square().mean())


@dataclasses.dataclass
class Record:
    value: torch.Tensor


def keeps_records(hook):
    hook.by_name.setdefault("history", []).append(Record(torch.ones(256)))


def keeps_every_fifth(hook):
    if hook.step % 5 == 4:
        hook.by_name[hook.step] = torch.ones(5 * 256)


def concatenates(hook):
    hook.all = torch.cat([getattr(hook, "all", torch.ones(0)), torch.ones(256)])


def test_a_view_of_a_large_output_is_named_with_its_line_and_list(device, capsys):
    finding = only(fit(keeps_a_view, steps=25, device=device), "leak")
    assert finding["bytes"] == 8 * MIB
    assert finding["source"].endswith(line_of(keeps_a_view, "torch.ones"))
    for words in ("8.0 MiB in 1 block a step since step 2", "the list Planted.seen", ".clone()"):
        assert words in finding["message"]
    assert capsys.readouterr().err.count("Leak: ") == 1


@pytest.mark.parametrize(
    ("action", "steps", "size", "words"),
    [
        (
            keeps_a_graph,
            10,
            3 * 512 * 64 * 4 + 4,
            "the list Planted.seen. Each entry keeps its autograd",
        ),
        (keeps_records, 10, 1024, "the list Planted.by_name['history']"),
        (keeps_every_fifth, 40, 1024, "the dict Planted.by_name"),
        (concatenates, 10, 1024, "Planted.all"),
    ],
)
def test_other_ways_to_leak(action, steps, size, words):
    finding = only(fit(action, steps), "leak")
    assert finding["bytes"] == size and words in finding["message"]
    assert finding["source"].endswith(line_of(action, "torch.ones("))


@pytest.mark.parametrize("detach", [True, False])
@pytest.mark.parametrize("varying", [True, False])
def test_a_loss_appended_in_a_plain_loop(detach, varying):
    gc.collect()
    model, losses, rng = mlp(), [], random.Random(0)
    with MemProfiler(model, torch.optim.SGD(model.parameters())) as profiler:
        for _ in range(15):
            output = model(torch.randn(rng.randint(40, 60) if varying else 50, 64))
            loss = output.sum()  # the line
            loss.backward()
            losses.append(loss.detach() if detach else loss)
            profiler.step()
    finding = only(report(profiler), "leak")
    assert finding["bytes"] == 4 and "the list losses in test_a_loss" in finding["message"]
    assert finding["source"].endswith(
        line_of(test_a_loss_appended_in_a_plain_loop, "# the" + " line")
    )


@pytest.mark.parametrize(
    ("beside", "least"),
    [
        (lambda hook: hook.seen.append(torch.ones(1)), 1024),
        (lambda hook: hook.recent.append(torch.ones(1)), 1024),
        # A late collection frees the warm-up's too: under 2 bytes for each steady step.
        (lambda hook: Knot(True, size=1), 1022),
    ],
)
def test_a_few_kept_scalars_neither_hide_a_leak_nor_take_its_blame(beside, least):
    finding = only(fit(lambda hook: (concatenates(hook), beside(hook)), steps=14), "leak")
    assert "held by Planted.all" in finding["message"] and least <= finding["bytes"] <= 1028
    assert finding["source"].endswith(line_of(concatenates, "torch.cat"))


def test_a_kept_view_is_blamed_for_its_graph_only_while_that_holds_tensors():
    def keeps_a_row(backward):
        def action(hook):
            output = hook.model(torch.ones(512, 64))
            if backward:
                torch.autograd.grad(output.sum(), next(hook.model.parameters()))
            hook.seen.append(output[0])

        return only(fit(action), "leak")["message"]

    assert "Planted.seen. Each entry keeps its autograd graph" in keeps_a_row(backward=False)
    assert "Planted.seen. Each entry is a view" in keeps_a_row(backward=True)


def test_the_search_for_a_holder_leaves_a_config_made_of_locals_alone():
    def train(scale=2):
        config = locals()
        model, losses = mlp(), []
        with MemProfiler(model) as profiler:
            for _ in range(12):
                losses.append(model(torch.ones(64)).sum().detach() * config["scale"])
                profiler.step()
        return config, report(profiler)

    gc.collect()
    config, result = train()
    source = only(result, "leak")["source"]
    assert config == {"scale": 2}
    assert sys.version_info < (3, 11) or source.endswith(line_of(train, "losses.append"))


def test_a_leak_is_no_cycle_just_because_its_variable_cannot_be_read():
    def train(scale=2):
        config = vars()
        model, log = mlp(), {"outputs": []}
        log["self"] = log
        with MemProfiler(model) as profiler:
            for _ in range(12):
                log["outputs"].append(model(torch.ones(512, 64)).detach())
                profiler.step()
        return config, report(profiler)

    gc.collect()
    config, result = train()
    assert config == {"scale": 2}
    assert only(result, "leak")["bytes"] == 512 * 64 * 4


def test_a_forward_may_pass_on_its_locals():
    class Forwards(torch.nn.Linear):
        def forward(self, input):
            arguments = locals()
            del arguments["self"]
            return torch.nn.functional.linear(**arguments, weight=self.weight)

    model = Forwards(4, 4)
    with MemProfiler(model) as profiler:
        model(torch.ones(4)).sum().backward()
        profiler.step()
    assert report(profiler)["traced"] == [{"step": 0, "mode": "train"}]


@pytest.mark.parametrize("window", [0, 5])
def test_a_running_total_without_backward_is_named(window):
    gc.collect()
    model, total, recent = mlp(), 0, collections.deque(maxlen=window)
    with MemProfiler(model) as profiler:
        for _ in range(12):
            total = total + model(torch.ones(512, 64)).sum()
            recent.append(torch.ones(1))
            profiler.step()
    assert "held by total in" in only(report(profiler), "leak")["message"]


def test_a_leak_that_starts_late_is_traced_when_it_starts():
    result = fit(lambda hook: hook.step >= 30 and hook.seen.append(torch.ones(256)), steps=45)
    assert "since step 29" in only(result, "leak")["message"]
    assert "Planted.seen" in result["findings"][0]["message"] and len(result["traced"]) == 3


def test_a_trace_that_is_planned_far_ahead_does_not_hold_up_a_leaks():
    def action(hook):
        torch.empty(MIB * (hook.step in (5, 35)))  # the next would be at step 65
        if hook.step >= 40:
            hook.seen.append(torch.ones(256))

    result = fit(action, steps=55)
    assert kinds(result) == ["leak", "spike"] and "Planted.seen" in result["findings"][0]["message"]


def test_with_no_trace_a_leak_says_how_to_get_its_line():
    finding = only(fit(keeps_a_view, trace=[]), "leak")
    assert finding["source"] is None and "profiler.trace=[11]" in finding["message"]


def clears_now_and_then(hook):
    hook.seen = [] if hook.step % 12 == 11 else [*hook.seen, torch.ones(256)]


@pytest.mark.parametrize(
    "action",
    [
        None,
        lambda hook: hook.seen.append(hook.loss.item()),
        lambda hook: hook.step < 12 and hook.seen.append(torch.ones(MIB)),
        lambda hook: hook.recent.append(torch.ones(256)),
        lambda hook: hook.by_name.setdefault(
            random.Random(hook.step).randrange(12), torch.ones(256)
        ),
        clears_now_and_then,
    ],
)
def test_clean_twins_of_a_leak_stay_silent(action, capsys):
    assert not {"leak", "reference_cycle"} & set(kinds(fit(action, steps=45)))
    assert "Leak" not in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(6))
def test_batches_of_varying_or_rising_length_are_no_leak(seed):
    gc.collect()
    model, rng = mlp(), random.Random(seed)
    lengths = [rng.randint(100, 400) for _ in range(10 + 8 * seed)]
    with MemProfiler(model) as profiler:
        for length in sorted(lengths) if seed % 2 else lengths:
            output = model(torch.ones(length, 64))
            output.sum().backward()
            profiler.step()
    assert kinds(report(profiler)) == []


GROWS = """
import numpy, sys, torch
from tests.helpers import loop, mlp
for make in (lambda: numpy.ones(2**18), lambda: [str(n) for n in range(30_000)], lambda: 1.0):
    model, kept = mlp(), globals().setdefault("kept", [])
    optimizer = torch.optim.AdamW(model.parameters())
    keep = lambda _: kept.append(make())
    found = loop(model, optimizer, lambda m: m(torch.ones(64)).sum(), 40, keep)["findings"]
    print([(f["kind"], round(f["bytes"] / 2**20), "not tensors" in f["message"]) for f in found])
"""


def test_kept_arrays_and_objects_are_process_growth():
    found = str([("process_growth", 2, True)])
    assert isolated("-c", GROWS).stdout.splitlines() == [found, found, "[]"]


class Knot:
    def __init__(self, tied, size=MIB):
        self.tensor = torch.ones(size)
        self.me = self if tied else None


def test_garbage_that_is_collected_late_in_a_step_is_no_spike():
    def action(hook):
        Knot(True)
        if hook.step == 20:
            gc.collect()

    gc.disable()
    try:
        assert kinds(fit(action, steps=30)) == ["reference_cycle"]
    finally:
        gc.enable()


@pytest.mark.parametrize("collector", [gc.enable, gc.disable])
def test_a_self_referring_object_is_a_cycle_and_no_leak(collector, capsys):
    collector()
    try:
        finding = only(fit(lambda hook: Knot(True), steps=30), "reference_cycle")
        assert kinds(fit(lambda hook: Knot(False), steps=30)) == []
    finally:
        gc.enable()
    assert finding["bytes"] == 4 * MIB and "Knot.tensor" in finding["message"]
    assert finding["source"].endswith(line_of(Knot.__init__, "torch.ones"))
    assert "Leak" not in capsys.readouterr().err


def test_a_cycle_tells_of_the_garbage_that_no_collection_has_freed_yet():
    def action(hook):
        Knot(True, MIB // 4)
        if hook.step == 5:
            gc.collect()

    gc.disable()
    try:
        message = only(fit(action, steps=30), "reference_cycle")["message"]
    finally:
        gc.enable()
    # Steps 0 to 2 had left three, and steps 6 to 29 leave 24.
    assert "(up to 6.0 MiB at once). Step 29 ends with 21.0 MiB more than step 2." in message


def casts_all_weights(hook):
    if hook.step % 7 == 5:
        torch.cat([p.detach().float().flatten() for p in hook.model.parameters()]).norm()


def test_an_upcast_in_an_occasional_hook_is_traced_and_named():
    result = fit(casts_all_weights, lengths=[1] * 24, model=mlp(128, 16).bfloat16())
    upcast, spike = result["findings"]
    assert (upcast["kind"], upcast["bytes"]) == ("upcast", 16 * (128 * 128 + 128) * 4)
    assert upcast["source"].endswith(line_of(casts_all_weights, ".float()"))
    assert "in Planted" in upcast["message"] and "every 7 steps" in spike["message"]
    lean = fit(
        lambda h: total_norm(h.model.parameters()), lengths=[1] * 4, model=mlp(128, 16).bfloat16()
    )
    assert kinds(lean) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_cast_to_fp32_at_the_peak(dtype):
    model, labels = nn.Linear(4, 4096).bfloat16(), torch.randint(4096, (256,))

    def loss_of(model):
        logits = model(torch.ones(256, 4, dtype=torch.bfloat16))
        return nn.functional.cross_entropy(logits.to(dtype), labels)

    findings = loop(model, torch.optim.SGD(model.parameters()), loss_of, 3)["findings"]
    expected = [("upcast", 4 * MIB, True)] if dtype == torch.float32 else []
    line = line_of(loss_of, "logits.to")
    assert [(f["kind"], f["bytes"], f["source"].endswith(line)) for f in findings] == expected


def test_weights_that_a_penalty_casts_and_joins_are_an_upcast():
    def loss_of(model):
        loss = model(torch.ones(128).bfloat16()).sum()
        penalty = torch.cat([w.float().flatten() for w in model.parameters()]).pow(2).sum()
        return loss + penalty

    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(8))).bfloat16()
    upcast = only(loop(model, torch.optim.SGD(model.parameters()), loss_of), "upcast")
    assert upcast["bytes"] == 8 * 128 * 128 * 4


def test_an_upcast_in_an_evaluation_gives_its_share_of_that_step():
    gc.collect()
    model = nn.Linear(4, 4096).bfloat16().eval()
    with MemProfiler(model) as profiler, torch.no_grad():
        model(torch.ones(256, 4, dtype=torch.bfloat16)).float().softmax(1)
        profiler.step()
    message = only(report(profiler), "upcast")["message"]
    assert "of the peak of test step 0." in message
    assert "fewer samples" in message and "checkpoint" not in message


@pytest.mark.parametrize("recomputed", [False, True])
def test_an_upcast_that_is_recomputed_already_is_not_told_to_checkpoint(recomputed):
    def scores(x):
        return x.float().softmax(1).square().sum()

    def loss_of(model):
        output = model(torch.ones(256, 4, dtype=torch.bfloat16))
        return checkpoint(scores, output, use_reentrant=False) if recomputed else scores(output)

    model = nn.Linear(4, 4096).bfloat16()
    found = only(loop(model, torch.optim.SGD(model.parameters()), loss_of), "upcast")
    assert ("checkpoint" in found["message"]) != recomputed


@pytest.mark.parametrize(
    ("train_rows", "test_rows", "found"),
    [(1, [256], True), (4096, [256], False), (4096, [256, 2048], True)],
)
def test_an_upcast_in_an_evaluation_counts_unless_training_is_higher(train_rows, test_rows, found):
    gc.collect()
    # Not a Linear: on some processors, its bf16 product takes an fp32 buffer too.
    model = nn.Embedding(4, 4096).bfloat16()
    with MemProfiler(model) as profiler:
        model(torch.ones(train_rows, dtype=torch.long)).sum().backward()
        profiler.step()
        for rows in test_rows:
            with torch.no_grad():
                model.eval()(torch.ones(rows, dtype=torch.long)).float().softmax(1)
            profiler.step()
    messages = [finding["message"] for finding in report(profiler)["findings"]]
    assert ["of the peak of test step 0." in message for message in messages] == [True] * found


@pytest.mark.parametrize("anew", [False, True])
def test_fp32_weights_that_the_first_step_makes_for_good_are_no_upcast(anew):
    model, average = mlp(128, 16).bfloat16(), []

    def update(step):
        if anew or not step:
            average.clear()
            average.extend(p.detach().float() for p in model.parameters())

    inputs, optimizer = torch.ones(1, 128).bfloat16(), torch.optim.SGD(model.parameters())
    findings = loop(model, optimizer, lambda m: m(inputs).sum(), each=update)["findings"]
    expected = [("upcast", 16 * (128 * 128 + 128) * 4)] * anew
    assert [(finding["kind"], finding["bytes"]) for finding in findings] == expected


def test_an_upcast_of_one_tensor_is_to_be_chunked_unless_it_is_the_optimizers():
    model = nn.Linear(512, 512, bias=False).bfloat16()
    result = fit(lambda hook: model.weight.detach().float().norm(), lengths=[1] * 4, model=model)
    # Whether the optimizer sets the peak too depends on the scratch that this CPU needs for bf16.
    (upcast,) = (finding for finding in result["findings"] if finding["kind"] == "upcast")
    assert "one chunk at a time" in upcast["message"]
    model = nn.Linear(256, 256, bias=False)
    result = loop(model, torch.optim.Muon(model.parameters()), lambda m: m(torch.ones(256)).sum())
    assert kinds(result) == ["optimizer_peak"]


def test_logits_that_a_variable_keeps_are_an_upcast_at_the_first_steps_size():
    model = nn.Linear(4, 4096).bfloat16()
    with MemProfiler(model) as profiler:
        for rows in (256, 8, 8):
            logits = model(torch.ones(rows, 4, dtype=torch.bfloat16)).float()
            logits.logsumexp(1).sum().backward()
            profiler.step()
    assert only(report(profiler), "upcast")["bytes"] == 256 * 4096 * 4


def test_one_flat_copy_in_a_step_hook_is_an_upcast():
    def logs(*_):
        torch.cat([p.grad.flatten() for p in model.parameters()]).norm(dtype=torch.float32)

    model, inputs = mlp(128, 16).bfloat16(), torch.ones(128).bfloat16()
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_pre_hook(logs)
    upcast, _ = loop(model, optimizer, lambda m: m(inputs).sum())["findings"]
    assert (upcast["kind"], upcast["bytes"]) == ("upcast", 16 * (128 * 128 + 128) * 4)


def test_a_loss_that_is_computed_in_chunks_gets_no_advice_about_norms():
    model, labels = nn.Linear(4, 4096).bfloat16(), torch.randint(4096, (256,))
    with MemProfiler(model) as profiler:
        for _ in range(3):
            logits = model(torch.ones(256, 4, dtype=torch.bfloat16)).detach().requires_grad_()
            for rows in (slice(8), slice(8, None)):
                nn.functional.cross_entropy(logits[rows].float(), labels[rows]).backward()
            profiler.step()
    (upcast,) = report(profiler)["findings"]
    assert "If it is for the loss" in upcast["message"]


def test_outputs_that_an_evaluation_gathered_are_no_spike_in_the_step_after_it():
    model = nn.Linear(256, 256)
    with MemProfiler(model) as profiler:
        for step in range(8):
            if step == 5:
                outputs = []
                for _ in range(8):
                    with torch.no_grad():
                        outputs.append(model.eval()(torch.ones(4096, 256)))
                    profiler.step()
                del outputs
            model.train()(torch.ones(8, 256)).sum().backward()
            profiler.step()
    assert "spike" not in kinds(report(profiler))


def test_one_long_batch_is_a_spike_and_gets_traced(device):
    # Long enough to stand out beside cuBLAS's workspaces too.
    result = fit(lengths=[64] * 9 + [16384] + [64] * 3, device=device)
    message = only(result, "spike")["message"]
    assert "step 9" in message and "in backward" in message and "[16384, 64]" in message
    assert (result["trace"]["step"], result["trace"]["peak_bytes"]) == (9, result["peak_bytes"])


@pytest.mark.parametrize(
    ("shape", "phase", "words"),
    [
        ([8, 512], "forward", "[8, 512], against [32, 32]. Cap the length, or batch by tokens."),
        ([256, 32], "forward", "[256, 32], against [32, 32]. Cap its size."),
        ([256, 24], "forward", "[256, 24], against [32, 32]. Cap its first dimension."),
        ([2, 512], "forward", "[2, 512], against [32, 32]. Cap the length."),
        ([33, 32], "forward", "[33, 32], against [32, 32]. Rerun with"),
        ([40, 32], "plot", "[40, 32], against [32, 32]. Rerun with"),
        ([32, 512], "train", "[32, 512], against [32, 32]. Cap the length, or batch by tokens."),
        ([32, 32], "forward", "the usual shape, [32, 32]. Rerun with"),
    ],
)
def test_a_spike_blames_the_batch_only_if_it_can_be_the_cause(shape, phase, words):
    def step(number, peak, shape):
        batch = {"batch_shape": shape, "batch_bytes": 8 * shape[0] * shape[1]}
        return Step(number, "train", {phase: (peak, 0)}, peak, 0, **batch)

    steps = [step(n, 9 * MIB, shape) if n == 4 else step(n, MIB, [32, 32]) for n in range(9)]
    (finding,) = find_all(Rank(0, Start("cpu", 1, "", 0, 0), "finished", steps), [])
    assert finding.bytes == 8 * MIB and words in finding.message


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("earlier", "last", "found"),
    [
        ([32] * 5, (8, 400), True),
        ([32] * 5, (8, 40), False),
        ([32] * 5, (1, 200), False),
        ([32, 400, 32, 32], (8, 400), False),
        ([32], (8, 400), False),
    ],
)
def test_a_batch_that_did_not_fit_is_a_spike_if_it_is_far_larger_than_any_that_did(
    earlier, last, found, training
):
    model = mlp().train(training)
    with pytest.raises(torch.OutOfMemoryError), MemProfiler(model, limit="1GiB") as profiler:
        for number, shape in enumerate([*((8, length) for length in earlier), last]):
            output = model(torch.ones(*shape, 64))
            torch.empty(2**30 * (number == len(earlier)))
            output.sum().backward()
            profiler.step()
    message = (
        "Spike: step 5 did not fit. Its batch has shape [8, 400, 64], against [8, 32, 64]. "
        "Cap the length, or batch by tokens."
    )
    spikes = [own["message"] for own in report(profiler)["findings"] if own["kind"] == "spike"]
    assert spikes == [message] * found


@pytest.mark.parametrize(
    ("high", "status", "words"),
    [
        ([17, 18, 19], "finished", None),
        ([15, 16, 18, 19], "finished", None),
        ([17, 18, 19], "out_of_memory", "it lasts for 3 steps"),
        ([5, 17, 18, 19], "finished", "step 5 peaks"),
        ([10, 11, 12], "finished", "it lasts for 3 steps"),
        ([7, 13, 19], "finished", "it recurs every 6 steps"),
        ([19], "finished", "in forward. Rerun"),
    ],
)
def test_a_level_that_lasts_to_the_end_is_no_spike(high, status, words):
    peaks = [9 * MIB if n in high else MIB for n in range(20)]
    steps = [Step(n, "train", {"forward": (peak, 0)}, peak, 0) for n, peak in enumerate(peaks)]
    found = find_all(Rank(0, Start("cpu", 1, "", 0, 0), status, steps), [])
    assert [words in finding.message for finding in found] == [True] * bool(words)


def test_a_traced_spike_with_no_line_does_not_ask_for_a_trace():
    peaks = [9 * MIB if n == 4 else MIB for n in range(9)]
    steps = [Step(n, "train", {"forward": (peak, 0)}, peak, 0) for n, peak in enumerate(peaks)]
    trace = Trace(4, "train", [Block(1, 2, 9 * MIB, "activations")], [(0, "forward")], [])
    rank = Rank(0, Start("cpu", 1, "", 0, 0), "finished", steps, [trace])
    (finding,) = find_all(rank, [find_peak(trace)])
    assert "--step 4" in finding.message and "Rerun" not in finding.message


@pytest.mark.parametrize("with_grad", [True, False])
def test_evaluation_with_gradients_on(with_grad):
    def evaluates(hook):
        with torch.set_grad_enabled(with_grad):
            hook.model.eval()(torch.ones(256, 64))
        hook.model.train()

    findings = fit(evaluates, steps=3)["findings"]
    line = line_of(evaluates, ".eval()")
    found = [(f["kind"], f["bytes"], f["source"].endswith(line)) for f in findings]
    assert found == [("eval_with_grad", 2 * 256 * 64 * 4, True)] * with_grad


def test_a_validation_that_shares_its_line_with_training_in_eval_mode_is_found():
    def loss():
        return model(torch.ones(64)).sum()

    model = mlp().eval()
    with MemProfiler(model) as profiler:
        for _ in range(4):
            loss().backward()
            profiler.step()
            loss()
            profiler.step()
    assert "Unless that was only skipped" in only(report(profiler), "eval_with_grad")["message"]


def test_training_in_eval_mode_is_not_evaluation():
    model = mlp().eval()
    result = loop(model, torch.optim.SGD(model.parameters()), lambda m: m(torch.ones(64)).sum())
    assert kinds(result) == [] and {step["mode"] for step in result["steps"]} == {"train"}


@pytest.mark.parametrize("foreach", [True, False])
def test_adams_foreach_temporaries_set_the_peak(foreach):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16)))
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)
    findings = loop(model, optimizer, lambda m: m(torch.ones(1, 256)).sum())["findings"]
    expected = [("optimizer_peak", pytest.approx(4 * MIB, rel=1e-3))] * foreach
    assert [(finding["kind"], finding["bytes"]) for finding in findings] == expected


def test_a_step_hook_that_sets_the_peak_is_named_by_its_line():
    def flattens(*_):
        torch.cat([p.detach().flatten() for p in model.parameters()])

    model = mlp(128, 16)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_post_hook(flattens)
    finding = only(loop(model, optimizer, lambda m: m(torch.ones(128)).sum()), "optimizer_peak")
    assert f"temporaries at {line_of(flattens, 'torch.cat')}," in finding["message"]


@pytest.mark.parametrize(("reserved", "found"), [(20, [10 * 2**30]), (11, [])])
def test_reserved_far_above_allocated_is_fragmentation(reserved, found):
    steps = [
        Step(n, "train", {}, 10 * 2**30, 2**30, reserved_bytes=reserved * 2**30) for n in range(5)
    ]
    findings = find_all(Rank(0, Start("cuda:0", 1, "", 0, 0), "finished", steps), [])
    assert [f.bytes for f in findings if f.kind == "fragmentation"] == found


@pytest.mark.parametrize(("peak", "found"), [(70, []), (41, [30 * 2**30])])
def test_the_failed_steps_own_peak_counts_against_fragmentation(peak, found):
    sizes = {"live_bytes": 40 * 2**30, "reserved_bytes": 71 * 2**30}
    failure = Failure(0, "train", "forward", "OutOfMemoryError", True, **sizes)
    end = End("out_of_memory", {"forward": (peak * 2**30, 40 * 2**30)}, 40 * 2**30, failure)
    rank = Rank(0, Start("cuda:0", 1, "", 0, 0), "out_of_memory", [], [], end)
    assert [finding.bytes for finding in find_all(rank, [])] == found


def test_auto_traces_are_bounded():
    result = fit(lengths=[int(2 * 1.3**n) for n in range(30)])
    assert 2 < len(result["traced"]) <= 8


def test_a_loop_that_trains_in_eval_mode_is_not_traced_at_every_step():
    model = mlp().eval()
    optimizer = torch.optim.SGD(model.parameters())
    assert len(loop(model, optimizer, lambda m: m(torch.ones(64)).sum(), 12)["traced"]) <= 4


class Gathers(BaseHook):
    def __init__(self, leaks):
        self.leaks, self.losses, self.snapshots = leaks, [], []

    def after_train_iter(self, trainer, output, label, loss):
        self.losses.append(loss)

    def after_train_epoch(self, trainer):
        self.losses.clear()
        if self.leaks:
            self.snapshots.append(torch.ones(MIB))


@pytest.mark.parametrize(("epochs", "leaks"), [(1, False), (8, False), (8, True)])
def test_a_list_cleared_each_epoch_is_no_leak_but_a_snapshot_of_each_is(epochs, leaks):
    gc.collect()
    model, memory = mlp(), MemTraceHook()
    trainer = Trainer(Engine(model, torch.optim.SGD(model.parameters()), nn.MSELoss()))
    hooks = [memory, Gathers(leaks)]
    hooks[1].after_train_iter = (lambda *_: None) if leaks else hooks[1].after_train_iter
    trainer.fit(batches([4] * 10), epochs, test_dataloader=batches([4] * 3), hooks=hooks)
    found = [f["message"] for f in report(memory.profiler)["findings"] if f["kind"] == "leak"]
    assert ["Gathers.snapshots" in message for message in found] == [True] * leaks


def test_a_cycle_whose_newest_object_has_a_name_is_still_a_cycle():
    gc.disable()
    try:
        only(fit(lambda hook: hook.by_name.update(last=Knot(True)), 12), "reference_cycle")
    finally:
        gc.enable()


def test_an_eval_mode_graph_that_is_used_is_no_finding():
    def saliency(hook):
        inputs = torch.ones(256, 64, requires_grad=True)
        torch.autograd.grad(hook.model.eval()(inputs).sum(), inputs)
        hook.model.train()

    assert kinds(fit(saliency, steps=3)) == []


def test_lbfgs_filling_its_history_is_no_leak():
    gc.collect()
    model, (inputs, labels) = mlp(), batches([32])[0]
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=1)

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), labels)
        loss.backward()
        return loss

    with MemProfiler(model, optimizer) as profiler:
        for _ in range(10):
            optimizer.step(closure)
            profiler.step()
    assert "leak" not in kinds(report(profiler))


def test_an_announced_growth_that_stops_is_taken_back(capsys):
    result = fit(lambda hook: hook.step < 24 and hook.seen.append(torch.ones(256)), steps=30)
    first, second = capsys.readouterr().err.splitlines()
    assert "Leak" in first and "had stopped" in second and kinds(result) == []


def test_a_cycle_that_holds_a_graph_is_named_and_never_announced_as_a_leak(capsys):
    def loss_of(model):
        state = {"metric": model(torch.randn(1024, 64)).mean()}
        state["self"] = state
        return model(torch.randn(8, 64)).sum()

    model = mlp()
    gc.disable()
    try:
        result = loop(model, torch.optim.SGD(model.parameters()), loss_of, steps=30)
    finally:
        gc.enable()
    (finding,) = result["findings"]
    assert finding["kind"] == "reference_cycle" and "Leak" not in capsys.readouterr().err
    assert finding["source"].endswith(line_of(loss_of, "metric"))
    assert finding["bytes"] == pytest.approx(3 * 1024 * 64 * 4, rel=0.01)  # the input, two ReLUs


@pytest.mark.parametrize(("spare", "found"), [(1, True), (8 * MIB, False)])
def test_the_optimizer_is_not_blamed_for_a_peak_in_another_phase(spare, found):
    model = mlp(64, 16)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)

    def each(step):
        torch.empty(spare if step == 3 else 1)

    result = loop(model, optimizer, lambda model: model(torch.ones(1, 64)).sum(), each=each)
    assert ("optimizer_peak" in kinds(result)) == found


@pytest.mark.parametrize("inner", [False, True])
def test_a_loss_on_inner_features_or_an_output_changed_in_place_uses_the_graph(inner):
    model, features = nn.Sequential(mlp(), nn.Linear(64, 64)).eval(), {}
    model[0].register_forward_hook(lambda _module, _args, output: features.update(own=output))

    def loss_of(model):
        scores = model(torch.ones(8, 32, 64))
        scores /= 2
        return (features["own"] if inner else scores).sum()

    assert kinds(loop(model, torch.optim.SGD(model.parameters()), loss_of)) == []


def test_a_last_evaluation_with_no_step_is_reported_by_its_largest_batch():
    model = mlp()
    with MemProfiler(model) as profiler:
        for size in (256, 8):
            model.eval()(torch.ones(size, 64))
    assert only(report(profiler), "eval_with_grad")["bytes"] == 2 * 256 * 64 * 4


@pytest.mark.parametrize("attacks", [False, True])
def test_out_of_memory_in_eval_mode_blames_gradients_unless_the_loop_uses_them(attacks):
    model = mlp(64, 8)
    with pytest.raises(torch.OutOfMemoryError), MemProfiler(model, limit="1GiB") as profiler:
        model.train(not attacks)(torch.ones(64)).sum().backward()
        model.train()(torch.ones(64)).sum().backward()
        profiler.step()
        model[-1].register_forward_hook(lambda *_: torch.empty(2**30))
        model.eval()(torch.ones(4096, 64))
    assert kinds(report(profiler)) == ["eval_with_grad"] * (not attacks)


def test_a_total_of_graphs_is_a_leak_though_each_term_is_in_a_cycle():
    model, total = mlp(), 0

    def each(step):
        nonlocal total
        state = {"metric": model(torch.randn(1024, 64)).mean()}
        state["self"], total = state, total + state["metric"]
        if step % 10 == 9:
            gc.collect()

    optimizer = torch.optim.SGD(model.parameters())
    result = loop(model, optimizer, lambda m: m(torch.ones(64)).sum(), steps=30, each=each)
    assert "held by total" in only(result, "leak")["message"]


def test_a_saliency_map_or_an_export_after_training_is_no_evaluation():
    model, inputs = nn.Sequential(mlp(), nn.Linear(64, 64)).eval(), torch.ones(8, 32, 64)
    with MemProfiler(model, trace=[]) as profiler:
        torch.export.export(model, (inputs,))
        scores = model(inputs.requires_grad_())
        scores /= 2
        torch.autograd.grad(scores.sum(), inputs)
    assert kinds(report(profiler)) == []


def test_autocasts_shared_casts_do_not_make_an_evaluations_graph_used():
    def loss_of(model):
        with torch.autocast("cpu", torch.bfloat16):
            model.eval()(torch.ones(256, 64))
            return model.train()(torch.ones(4, 64)).sum()

    model = mlp()
    assert kinds(loop(model, torch.optim.SGD(model.parameters()), loss_of)) == ["eval_with_grad"]


def test_a_loop_that_trains_in_eval_mode_may_stop_before_a_backward():
    model = mlp().eval()
    with MemProfiler(model) as profiler:
        model(torch.ones(64)).sum().backward()
        profiler.step()
        model(torch.ones(64))
    assert kinds(report(profiler)) == []


def test_validating_an_averaged_copy_makes_test_steps_and_no_spike():
    model, average = mlp(256), mlp(256).eval()
    with MemProfiler(model) as profiler:
        for _ in range(3):
            for _ in range(4):
                model.train()(torch.ones(1024, 256)).sum().backward()
                profiler.step()
            model.eval()
            for _ in range(20):
                with torch.no_grad():
                    average(torch.ones(8, 256))
                profiler.step()
    result = report(profiler)
    assert collections.Counter(step["mode"] for step in result["steps"]) == {
        "train": 12,
        "test": 60,
    }
    assert kinds(result) == []


@pytest.mark.parametrize("forgotten", [None, 6, "last"])
def test_a_graph_that_a_later_steps_backward_uses_is_no_finding(forgotten):
    policy, rollout = mlp().eval(), []
    with MemProfiler(policy) as profiler:
        for step in range(1, 15):
            rollout.append(policy(torch.ones(8, 64)).sum())
            if step == forgotten:
                rollout.pop()
            if step % 4 == 0:
                sum(rollout).backward()
                rollout.clear()
            profiler.step()
        if forgotten == "last":
            policy(torch.ones(8, 64))
            profiler.step()
    assert kinds(report(profiler)) == ["eval_with_grad"] * bool(forgotten)


@pytest.mark.parametrize("chained", [True, False])
def test_a_sampler_with_gradients_on_keeps_the_graphs_of_all_its_calls(chained):
    gc.collect()
    model, encoder, start = mlp().eval(), nn.Linear(64, 64), torch.ones(256, 64)
    with MemProfiler(model) as profiler:
        sample, gathered = start, []
        for _ in range(20):
            sample = model(sample if chained else encoder(start))
            gathered += [] if chained else [sample.detach().clone()]
        profiler.step()
    size = only(report(profiler), "eval_with_grad")["bytes"]
    assert size == 2 * start.nbytes * (20 if chained else 1)


@pytest.mark.parametrize("how", ["list", "cat", "varying", "clean"])
@pytest.mark.parametrize("steps", [64, 67])
def test_a_leak_is_found_in_a_loop_that_accumulates_across_steps(how, steps):
    gc.collect()
    model, rng = mlp(512), random.Random(0)
    optimizer, seen, joined = torch.optim.SGD(model.parameters()), [], torch.ones(0, 512)
    with MemProfiler(model, optimizer) as profiler:
        for step in range(1, steps + 1):
            output = model(torch.ones(rng.randint(16, 512) if how == "varying" else 16, 512))
            output.sum().backward()
            if step % 8 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if how == "cat":
                joined = torch.cat([joined, output.detach()])
            elif how != "clean":
                seen.append(output.detach()[:16].clone())
            profiler.step()
    found = [(f["kind"], f["bytes"]) for f in report(profiler)["findings"]]
    assert found == [("leak", 16 * 512 * 4)] * (how != "clean")


@pytest.mark.parametrize("backbone", ["forgotten", "frozen", "not yet", "added", "master copies"])
def test_gradients_of_weights_that_no_optimizer_has(backbone):
    model = mlp(256, 3)
    body, optimizer = [*model[:4].parameters()], torch.optim.SGD(model[4:].parameters())
    model[:4].requires_grad_(backbone != "frozen")
    others = {"not yet": body, "master copies": [weight.detach().clone() for weight in body]}
    _second = torch.optim.SGD(others.pop(backbone)) if backbone in others else None

    def each(step):
        if (backbone, step) == ("added", 3):
            optimizer.add_param_group({"params": body})

    result = loop(model, optimizer, lambda m: m(torch.ones(1, 256)).sum(), each=each)
    found = [(finding["kind"], finding["bytes"]) for finding in result["findings"]]
    assert found == [("unused_gradients", 2 * 257 * 256 * 4)] * (backbone == "forgotten")


@pytest.mark.parametrize(
    "teacher", ["forgotten", "frozen", "trained too", "of an earlier run", "a working copy"]
)
def test_gradients_of_a_second_model(teacher):
    model, other, inputs = mlp(256, 1), mlp(256, 2), torch.ones(1, 256)
    other.requires_grad_(teacher != "frozen")
    second = torch.optim.SGD(other.parameters()) if teacher == "trained too" else None
    if teacher == "of an earlier run":
        for _ in range(3):
            other(inputs).sum().backward()

    def loss_of(model):
        if teacher == "a working copy":
            other[0].load_state_dict(model[0].state_dict())
            other[2].load_state_dict(model[0].state_dict())
        with torch.set_grad_enabled(teacher != "of an earlier run"):
            target = other(inputs)
        return (model(inputs) - target).sum()

    optimizer = torch.optim.SGD(model.parameters())
    result = loop(model, optimizer, loss_of, each=lambda step: second and second.step())
    found = [(f["kind"], f["bytes"], "a second model" in f["message"]) for f in result["findings"]]
    assert found == [("unused_gradients", 2 * 257 * 256 * 4, True)] * (teacher == "forgotten")


def test_a_small_second_model_does_not_take_the_blame_from_a_backbone():
    model, other = mlp(256, 4), mlp(256, 2)
    optimizer = torch.optim.SGD(model[6:].parameters())
    result = loop(model, optimizer, lambda m: other(m(torch.ones(1, 256))).sum())
    finding = only(result, "unused_gradients")
    assert finding["bytes"] == 5 * 257 * 256 * 4 and "of module 0." in finding["message"]


def test_a_window_that_fills_beside_a_cycle_is_not_counted_as_garbage():
    def action(hook):
        Knot(True, MIB // 16)
        hook.recent.append(torch.ones(MIB // 4))
        if hook.step % 2:
            gc.collect()

    assert "more than step" not in only(fit(action, steps=60), "reference_cycle")["message"]


@pytest.mark.parametrize(("rows", "clone"), [(64, False), (2, True)])
def test_clones_are_advised_only_where_they_would_save(rows, clone):
    result = fit(lambda hook: hook.seen.extend(torch.ones(64, 1024)[:rows].unbind()))
    finding = only(result, "leak")
    assert finding["bytes"] == 64 * 1024 * 4 and (".clone()" in finding["message"]) == clone


@pytest.mark.parametrize(("peak", "found"), [(5 * MIB, True), (20 * MIB, False)])
def test_without_counters_unused_gradients_are_weighed_against_a_trace(peak, found):
    trace = Trace(2, "train", [Block(0, None, peak, "parameters")], [(0, "data")], [])
    end = End("finished", {}, unused_gradients=("body", MIB))
    rank = Rank(0, Start("cpu", 1, "", 0, 0), "finished", [], [trace], end)
    assert [own.bytes for own in find_all(rank, [find_peak(trace)])] == [MIB] * found


@pytest.mark.parametrize("tensors", [MIB, None])
def test_process_growth_rules_tensors_out_only_if_they_were_counted(tensors):
    steps = [Step(n, "train", {}, tensors, tensors, (100 + n) * MIB) for n in range(100)]
    (finding,) = find_all(Rank(0, Start("cpu", 1, "", 0, 0), "finished", steps), [])
    words = "it is not tensors" if tensors else "could not count tensors"
    assert (finding.kind, finding.bytes) == ("process_growth", MIB) and words in finding.message


@pytest.mark.parametrize("in_model", [False, True])
def test_an_average_that_is_updated_with_gradients_on_is_a_leak_and_nothing_warns(
    in_model, recwarn
):
    trained, average = mlp(), mlp().requires_grad_(False)
    model = nn.ModuleList([trained, average]) if in_model else trained

    def update(_step):
        for mean, weight in zip(average.parameters(), trained.parameters(), strict=True):
            mean.mul_(0.99).add_(0.01 * weight)

    update(None)
    optimizer = torch.optim.SGD(trained.parameters())
    result = loop(model, optimizer, lambda _: trained(torch.ones(64)).sum(), 30, update)
    assert only(result, "leak")["source"].endswith(line_of(update, "mul_"))
    assert not recwarn


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.Adagrad])
def test_a_sparse_optimizers_peak_follows_the_batch_and_the_advice_says_so(kind):
    def scratch(rows):
        model = nn.EmbeddingBag(8192, 32, sparse=True)
        ids = torch.arange(rows).view(-1, 8)
        result = loop(model, kind(model.parameters()), lambda m: m(ids).sum())
        finding = only(result, "optimizer_peak")
        assert "shrink the batch" in finding["message"] and "fused" not in finding["message"]
        return finding["bytes"]

    assert scratch(8192) == pytest.approx(2 * scratch(4096), rel=0.01)


@pytest.mark.parametrize("foreach", [False, True])
def test_sparse_momentum_is_not_told_to_fuse_which_torch_refuses(foreach):
    model, ids = nn.EmbeddingBag(8192, 32, sparse=True), torch.arange(8192).view(-1, 8)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, foreach=foreach)
    message = only(loop(model, optimizer, lambda m: m(ids).sum(), 12), "optimizer_peak")["message"]
    assert "without momentum" in message and "fused" not in message


class Requantizes(torch.Tensor):
    """As low-bit state does, its `copy_` searches with indices."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        torch.zeros(MIB, dtype=torch.int64)
        return args[0]


def test_indices_inside_a_copy_are_not_taken_for_sparse_state():
    class LowBit(torch.optim.SGD):
        def step(self):
            torch.Tensor._make_wrapper_subclass(Requantizes, [1]).copy_(torch.ones(1))

    model = nn.Linear(2, 2)
    result = loop(model, LowBit(model.parameters()), lambda m: m(torch.ones(2)).sum())
    assert "sparse" not in only(result, "optimizer_peak")["message"]


def test_a_dense_weight_beside_sparse_ones_is_not_told_to_shrink_the_batch():
    model = nn.ModuleList([nn.EmbeddingBag(8192, 32, sparse=True), nn.Linear(32, 2**16, False)])
    ids, optimizer = torch.arange(8192).view(-1, 8), torch.optim.Adagrad(model.parameters())
    result = loop(model, optimizer, lambda m: m[1](m[0](ids).mean(0)).sum())
    assert "its largest weights" in only(result, "optimizer_peak")["message"]


@pytest.mark.parametrize(
    ("used", "spare", "found"),
    [(3000, 999, False), (3000, 1001, True), (30, 255, False), (30, 257, True)],
)
def test_fragmentation_takes_both_a_third_more_and_256_mib_more(used, spare, found):
    steps = [
        Step(n, "train", {}, used * MIB, MIB, reserved_bytes=reserved * MIB)
        for n, reserved in enumerate([used, used + spare])
    ]
    findings = find_all(Rank(0, Start("cuda:0", 1, "", 0, 0), "finished", steps), [])
    assert [(f.kind, f.bytes) for f in findings] == [("fragmentation", spare * MIB)] * found


@pytest.mark.parametrize(
    ("rise", "warmup", "found"), [(174, None, False), (175, None, True), (900, True, False)]
)
def test_a_spike_takes_1_75_times_the_usual_rise_after_the_warm_up(rise, warmup, found):
    steps = [Step(n, "train", {}, 300 * MIB, 200 * MIB) for n in range(1, 9)]
    steps.insert(0, Step(0, "train", {}, (200 + rise) * MIB, 200 * MIB, warmup=warmup))
    findings = find_all(Rank(0, Start("cpu", 1, "", 0, 0), "finished", steps), [])
    assert [(f.kind, f.bytes) for f in findings] == [("spike", 75 * MIB)] * found


def test_longer_batches_that_last_to_the_end_are_a_spike():
    def step(number, length):
        batch = {"batch_shape": [8, length], "batch_bytes": 8 * length}
        return Step(number, "train", {"forward": (length * MIB, 0)}, length * MIB, 0, **batch)

    steps = [step(n, length) for n, length in enumerate([10] * 17 + [90] * 3)]
    (finding,) = find_all(Rank(0, Start("cpu", 1, "", 0, 0), "finished", steps), [])
    assert finding.bytes == 80 * MIB and "Cap the length" in finding.message


@pytest.mark.parametrize(
    ("phase", "advised"), [("forward", False), ("other", True), ("plot", True)]
)
def test_a_spike_names_the_line_that_allocated_most_in_that_step(phase, advised):
    def trace(step, mode, line):
        blocks = [
            Block(0, None, 40 * MIB, "retained", source="earlier.py:1"),
            Block(1, 4, 20 * MIB, "temporaries"),
            Block(2, 4, MIB, "temporaries", source="small.py:1"),
            Block(3, 4, 9 * MIB, "temporaries", source=line),
        ]
        return Trace(step, mode, blocks, [(0, phase)], [])

    traces = [trace(2, "train", "a.py:1"), trace(4, "test", "b.py:1"), trace(4, "train", "c.py:1")]
    peaks = [70 * MIB if n == 4 else 41 * MIB for n in range(9)]
    steps = [Step(n, "train", {phase: (p, 40 * MIB)}, p, 40 * MIB) for n, p in enumerate(peaks)]
    rank = Rank(0, Start("cpu", 1, "", 0, 0), "finished", steps, traces)
    (finding,) = find_all(rank, [find_peak(own) for own in traces])
    assert finding.source == "c.py:1" and "allocated at c.py:1." in finding.message
    assert ("torch.no_grad()" in finding.message) == advised


def test_a_spike_names_the_line_that_usual_steps_lack():
    model = mlp(64, 8)

    def loss_of(model):
        output = model(torch.ones(512, 64))
        extra = torch.empty(896 * 256 * (len(steps) == 6))  # under the forward's 1,024 KiB
        more = torch.empty(768 * 256 * (len(steps) == 6))
        return output.sum() + len(extra) + len(more)

    steps = []
    optimizer = torch.optim.SGD(model.parameters(), 0)
    (spike,) = loop(model, optimizer, loss_of, 10, steps.append, trace=[2, 6])["findings"]
    assert spike["kind"] == "spike" and spike["source"].endswith(line_of(loss_of, "extra = "))


@pytest.mark.parametrize(
    ("kind", "layers", "saves"), [("AdamW", 2, False), ("Adam", 1, False), ("AdamW", 8, True)]
)
def test_a_per_tensor_optimizer_is_advised_only_where_it_lowers_the_peak(kind, layers, saves):
    def run(foreach):
        model = mlp(256, layers)
        optimizer = getattr(torch.optim, kind)(model.parameters(), weight_decay=1, foreach=foreach)
        return loop(model, optimizer, lambda model: model(torch.ones(256)).sum())

    before, after = run(foreach=True), run(foreach=False)
    advice = before["findings"][0]["message"]
    lowers = after["peak_bytes"] < 0.99 * before["peak_bytes"]  # by more than a bias or two
    assert "in place of foreach" in advice
    assert ("or else foreach=False" in advice) == lowers == saves
    assert ("or take more" in advice) != saves


def test_a_fused_optimizer_is_not_told_to_be():
    model = mlp(256, 4)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def log_norm(*_):
        torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()

    optimizer.register_step_pre_hook(log_norm)
    (found,) = loop(model, optimizer, lambda model: model(torch.ones(256)).sum())["findings"]
    assert found["source"].endswith(line_of(log_norm, "torch.cat"))
    assert "step hook" in found["message"] and "fused=True" not in found["message"]


def test_the_losses_of_an_evaluation_that_is_running_are_no_leak():
    model, losses = mlp(256).eval(), []
    with MemProfiler(model) as profiler, torch.no_grad():
        for _ in range(30):
            losses.append(model(torch.ones(256)).sum())
            profiler.step()
        assert kinds(report(profiler)) == []


def test_without_counters_the_rank_with_the_highest_trace_is_shown():
    def rank(number, size):
        trace = Trace(0, "train", [Block(0, None, size, "retained")], [(0, "data")], [])
        return Rank(number, Start("cpu", 2, "", 0, 0), "finished", [], [trace])

    assert summarize([rank(0, MIB), rank(1, 2 * MIB)]).peak.bytes == 2 * MIB
