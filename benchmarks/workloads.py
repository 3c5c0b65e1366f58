"""Training steps of about 8, 10, 80 and 350 ms on one CPU thread."""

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


def gpt2(layers: int, width: int, batch: int, length: int) -> Callable[[str], Workload]:
    def build(device: str) -> Workload:
        torch.manual_seed(0)
        config = GPT2Config(
            vocab_size=512, n_positions=length, n_embd=width, n_layer=layers, n_head=4
        )
        tokens = torch.randint(512, (batch, length))
        return Workload(GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens}, device)

    return build


def resnet(device: str) -> Workload:
    torch.manual_seed(0)
    config = ResNetConfig(
        embedding_size=32, hidden_sizes=[32, 64, 128, 256], depths=[2] * 4, layer_type="basic"
    )
    batch = {"pixel_values": torch.randn(12, 3, 64, 64), "labels": torch.randint(2, (12,))}
    return Workload(ResNetForImageClassification(config), batch, device)


SMALL, MEDIUM, LARGE = "small GPT-2", "ResNet", "large GPT-2"
SHORTER = "small GPT-2, batch 1"  # costs are nearly fixed, so this shows what a shorter step pays
WORKLOADS = {
    SHORTER: gpt2(2, 64, 1, 32),
    SMALL: gpt2(2, 64, 5, 32),
    MEDIUM: resnet,
    LARGE: gpt2(4, 256, 6, 128),
}
