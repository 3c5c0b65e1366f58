"""The models that are trained, each with one batch and its optimizer."""

from collections.abc import Callable

import torch
from transformers import GPT2Config, GPT2LMHeadModel, ResNetConfig, ResNetForImageClassification


class Workload:
    def __init__(self, model: torch.nn.Module, batch: dict[str, torch.Tensor], device: str) -> None:
        self.device, self.model = device, model.to(device).train()
        self.batch = {name: tensor.to(device) for name, tensor in batch.items()}
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)

    def step(self) -> None:
        self.model(**self.batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


Build = Callable[[str, int], Workload]  # from a device and a batch size


def gpt2(layers: int, width: int, heads: int, length: int) -> Build:
    def build(device: str, batch: int) -> Workload:
        torch.manual_seed(0)
        config = GPT2Config(
            vocab_size=512, n_positions=length, n_embd=width, n_layer=layers, n_head=heads
        )
        with torch.device(device):
            tokens, model = torch.randint(512, (batch, length)), GPT2LMHeadModel(config)
        return Workload(model, {"input_ids": tokens, "labels": tokens}, device)

    return build


def resnet(width: int, side: int) -> Build:
    def build(device: str, batch: int) -> Workload:
        torch.manual_seed(0)
        widths = [width, 2 * width, 4 * width, 8 * width]
        config = ResNetConfig(
            embedding_size=width, hidden_sizes=widths, depths=[2] * 4, layer_type="basic"
        )
        with torch.device(device):
            images, labels = torch.randn(batch, 3, side, side), torch.randint(2, (batch,))
            model = ResNetForImageClassification(config)
        return Workload(model, {"pixel_values": images, "labels": labels}, device)

    return build
