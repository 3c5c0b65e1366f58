"""A small conv net, and the handwritten digits that ship with scikit-learn (from UCI)."""

import numpy
import torch
from torch import nn
from torch.utils.data import TensorDataset

from minitrain.registry import DATASETS, MODELS


@MODELS.register_module
class ConvNet(nn.Sequential):
    def __init__(self, channels: int = 1, width: int = 32, classes: int = 10) -> None:
        super().__init__(
            nn.Conv2d(channels, width, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, 2 * width, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.AdaptiveMaxPool2d(4),
            nn.Flatten(),
            nn.Linear(2 * width * 16, classes),
        )


@DATASETS.register_module
class Digits(TensorDataset):
    """8 x 8 images: a fixed four fifths for `train`, and the rest for `test`."""

    def __init__(self, split: str = "train") -> None:
        if split not in ("train", "test"):
            raise ValueError(f"split must be train or test, not {split!r}.")
        try:
            from sklearn.datasets import load_digits
        except ImportError as error:
            raise ImportError("it needs scikit-learn: pip install scikit-learn") from error
        digits = load_digits()
        own = (numpy.arange(len(digits.target)) % 5 == 0) == (split == "test")
        images = torch.tensor(digits.images[own] / 16, dtype=torch.float32)
        super().__init__(images.unsqueeze(1), torch.tensor(digits.target[own]))
