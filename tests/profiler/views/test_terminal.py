import torch
from torch import nn

from minitrain.profiler import MemProfiler
from tests import models
from tests.helpers import MIB


def test_names_stay_plain_text_within_80_columns(capsys):
    model = nn.Sequential()
    for name in ("[bold]", "<img src=x>", "\x1b[2Jwipe", "long" * 40):
        model.add_module(name, nn.Linear(64, 64))
    with MemProfiler(model) as profiler:
        model(torch.ones(64)).sum().backward()
        with profiler.region("[/red]"):
            torch.empty(64 * MIB)
        profiler.step()
    profiler.show()
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("[bold]", "<img src=x>", "\\x1b[2Jwipe", "[/red]"))
    assert "\x1b" not in printed and max(map(len, printed.splitlines())) <= 80


def test_the_report_leads_with_the_verdict_and_folds_blocks(capsys):
    model, loss_of = models.gpt()
    with MemProfiler(model) as profiler:
        loss_of(model).backward()
        profiler.step()
    profiler.show()
    printed = capsys.readouterr().out
    order = ["Peak ", "made of", "h.*.mlp", "Largest tensors", "over the steps", "as top shows"]
    assert sorted(order, key=printed.index) == order
