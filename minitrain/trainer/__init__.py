"""The training loop, and the hooks that it calls."""

from minitrain.trainer.trainer import Trainer
from minitrain.trainer.weights import load_weights

__all__ = ["Trainer", "load_weights"]
