"""The profiler in a plain PyTorch loop. Run: python examples/plain_loop.py"""

import torch
from torch import nn

from minitrain.profiler import MemProfiler

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters())

with MemProfiler(model, optimizer, log_dir="runs/plain_loop") as profiler:
    for _ in range(20):
        inputs = torch.randn(512, 256, device=device)
        labels = inputs[:, :10].argmax(1)
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        profiler.step()

profiler.show()
