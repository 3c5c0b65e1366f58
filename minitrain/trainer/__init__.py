"""The training loop, and the hooks that it calls."""

from minitrain.trainer.checkpoint import load_weights
from minitrain.trainer.trainer import Trainer

__all__ = ["Trainer", "load_weights"]
