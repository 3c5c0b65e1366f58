import pytest
import torch

from tests.helpers import loop, mlp


@pytest.mark.parametrize("layer", range(3))
def test_the_holder_is_found_when_one_of_a_lines_results_is_kept(layer, device):
    model, history, latest = mlp().to(device), {}, []

    def loss_of(model):
        output = model(torch.ones(512, 64, device=device))
        latest[:] = [output * scale for scale in range(3)]
        history[len(history)] = latest[layer].detach()[0]
        return output.sum()

    (finding,) = loop(model, torch.optim.SGD(model.parameters()), loss_of, steps=12)["findings"]
    assert "the dict history" in finding["message"] and ".clone()" in finding["message"]
