"""The profiler inside Lightning's and Hugging Face's loops, set up as the examples do."""

import gc
import runpy

import lightning
import pytest
import torch
from torch import nn
from torchmetrics.classification import MulticlassAUROC

from examples.with_hf_trainer import EndSteps, make_trainer
from examples.with_lightning import Classifier, ProfileMemory, loader
from minitrain.profiler import MemProfiler
from tests.helpers import MIB, ROOT, kinds, line_of, loop, mlp, nbytes, report, same_weights


def fit(module, *callbacks, batches=10, **settings):
    gc.collect()
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    settings = {"max_epochs": 1, **dict.fromkeys(quiet, False), **settings}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **settings)
    trainer.fit(module, loader(batches), loader(4))
    return module


@pytest.mark.parametrize(
    ("name", "steps"), [("with_lightning", "20 steps and 10"), ("with_hf_trainer", "4 steps and 8")]
)
def test_the_examples_run_clean(name, steps, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert f"finished, {steps} test" in capsys.readouterr().out
    assert kinds(report(f"runs/{name}")) == []


class Augmenting(Classifier):
    def training_step(self, batch, index):
        noisy = (batch[0] + torch.randn(512, 64, 32)).mean(0)
        return nn.functional.cross_entropy(self.net(noisy), batch[1])


def test_what_a_closure_does_before_backward_is_not_the_optimizers():
    modules = []
    for callbacks in ([], [ProfileMemory(log_dir="run")]):
        torch.manual_seed(0)
        modules.append(fit(Augmenting(), *callbacks))
    same_weights(*modules)
    result = report("run")
    phases = result["steps"][-5]["phases"]
    assert result["trace"]["phase"] == "data" and kinds(result) == []
    assert phases["optimizer"]["peak_bytes"] + 7 * MIB < phases["data"]["peak_bytes"]


class Manual(Classifier):
    """Lightning still gives the optimizer a closure, which does nothing."""

    def __init__(self, assigns):
        super().__init__()
        self.automatic_optimization, self.assigns = False, assigns

    def training_step(self, batch, index):
        loss, weights = self.net(batch[0]).sum(), list(self.parameters())
        if self.assigns:
            for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
                weight.grad = gradient
        else:
            self.manual_backward(loss)
        self.optimizers().step()


@pytest.mark.parametrize("before", ["backward", "forward"])
def test_a_closure_that_follows_the_gradients_leaves_the_optimizer_its_phase(before):
    module = Manual(assigns=before == "forward")
    fit(module, ProfileMemory(log_dir="run"), batches=1, num_sanity_val_steps=0)
    phases = report("run")["steps"][0]["phases"]
    made = phases["optimizer"]["end_bytes"] - phases[before]["end_bytes"]
    assert made == pytest.approx(2 * nbytes(module.parameters()), abs=64)


@pytest.mark.parametrize("given", [False, True])
def test_a_first_step_that_fails_after_the_sanity_check_is_traced(given):
    class WithOptimizer(ProfileMemory):
        def on_fit_start(self, trainer, module):
            self.options["optimizer"] = trainer.optimizers[0] if given else None
            super().on_fit_start(trainer, module)

    class Large(Classifier):
        def training_step(self, batch, index):
            return self.net(batch[0].repeat(1024, 1)).sum()

    gc.collect()
    with MemProfiler(nn.Identity()) as before:
        before.step()
    with pytest.raises(torch.OutOfMemoryError):
        fit(Large(), WithOptimizer(log_dir="run", limit=report(before)["peak_bytes"] + 96 * MIB))
    failure = report("run")["failure"]
    assert (failure["step"], failure["phase"], failure["module"]) == (0, "forward", "net.1")
    largest = next(own for own in failure["tensors"] if own["bytes"] == 64 * MIB)
    assert (largest["module"], largest["category"]) == ("net.0", "activations")


def test_steps_of_one_micro_batch_get_a_trace_with_the_optimizers_state():
    module = fit(Classifier(), ProfileMemory(log_dir="run"), accumulate_grad_batches=4)
    trace = report("run")["trace"]
    assert trace["step"] == 7
    state = 2 * nbytes(module.parameters())
    assert trace["categories"]["optimizer_state"] == pytest.approx(state, abs=64)


def test_waiting_for_the_second_update_does_not_hold_back_a_leaks_trace():
    gc.collect()
    model, kept = mlp(), []
    optimizer = torch.optim.SGD(model.parameters())
    with MemProfiler(model, optimizer) as profiler:
        for step in range(44):
            model(torch.ones(64, 64)).sum().backward()
            if step == 31:
                optimizer.step()
            if step > 31:
                kept.append(torch.ones(64))
            profiler.step()
    (finding,) = report(profiler)["findings"]
    assert "the list kept" in finding["message"]


class KeepsOutputs(Classifier):
    def __init__(self):
        super().__init__()
        self.kept = []

    def validation_step(self, batch, index):
        self.kept.append(self.net[0](batch[0]))


def test_a_leak_in_validation_is_not_blamed_on_the_logger():
    fit(KeepsOutputs(), ProfileMemory(log_dir="run"), max_epochs=8)
    (finding,) = report("run")["findings"]
    assert finding["source"].endswith(line_of(KeepsOutputs, "append"))
    assert "the list KeepsOutputs.kept" in finding["message"]


def profiled(call, trainer, **options):
    gc.collect()
    with MemProfiler(trainer.model, **options) as profiler:
        trainer.add_callback(EndSteps(profiler))
        getattr(trainer, call)()
    return report(profiler)


def test_logits_that_are_cast_after_their_loss_are_no_upcast():
    result = profiled("train", make_trainer(use_cpu=True, bf16=True, max_steps=3))
    (finding,) = result["findings"]
    assert finding["kind"] == "upcast" and "loss_utils.py" in finding["source"]


def test_the_logits_that_an_evaluation_has_gathered_are_no_input():
    result = profiled("evaluate", make_trainer(lambda _: {}, use_cpu=True))
    logits = 8 * 32 * 1000 * 4
    assert result["trace"]["step"] > 1 and result["trace"]["categories"]["inputs"] < logits
    assert result["trace"]["categories"]["retained"] >= result["trace"]["step"] * logits


def test_an_evaluation_that_gathers_logits_is_told_of_the_trainers_own_setting():
    trainer = make_trainer(lambda _: {}, use_cpu=True, per_device_eval_batch_size=2)
    messages = [finding["message"] for finding in profiled("evaluate", trainer)["findings"]]
    assert any("preprocess_logits_for_metrics" in message for message in messages)


def test_running_out_of_memory_while_logits_are_joined_names_that_setting(capsys):
    trainer = make_trainer(lambda _: {}, use_cpu=True, per_device_eval_batch_size=16)
    last = profiled("evaluate", trainer)["steps"][-1]["peak_bytes"]
    with pytest.raises(torch.OutOfMemoryError):
        profiled("evaluate", trainer, limit=last - MIB)
    printed = " ".join("".join(capsys.readouterr()).split())
    assert "trainer_pt_utils.py" in printed and "smaller batches cannot help" in printed
    assert "evaluate in smaller batches" not in printed


def test_lightning_knows_the_limits_error_for_running_out_of_memory():
    from lightning.pytorch.utilities.memory import is_oom_error

    profiler = MemProfiler(nn.Identity(), limit="1GiB")
    with pytest.raises(torch.OutOfMemoryError) as caught, profiler:
        torch.empty(2**30)
    assert is_oom_error(caught.value)


def test_a_metric_that_is_never_reset_is_told_so():
    model, metric = nn.Linear(8, 4), MulticlassAUROC(4)

    def loss_of(model):
        scores = model(torch.randn(32, 8))
        metric.update(scores.detach(), torch.randint(4, (32,)))
        return scores.sum()

    (finding,) = loop(model, torch.optim.SGD(model.parameters()), loss_of, steps=12)["findings"]
    assert "MulticlassAUROC.preds" in finding["message"] and "reset()" in finding["message"]


def test_lightnings_callback_lets_a_validation_run_before_any_fit():
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[ProfileMemory()], logger=False)
    (metrics,) = trainer.validate(Classifier(), loader(4), verbose=False)
    assert metrics["test_loss"] > 0
