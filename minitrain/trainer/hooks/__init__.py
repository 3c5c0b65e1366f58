"""Trainer hooks: the base class, and one built-in hook a file."""

from minitrain.trainer.hooks.accuracy import AccuracyHook
from minitrain.trainer.hooks.base import BaseHook
from minitrain.trainer.hooks.checkpoint import CheckpointHook
from minitrain.trainer.hooks.logging import LoggingHook
from minitrain.trainer.hooks.loss import LossHook
from minitrain.trainer.hooks.lr_scheduler import LRSchedulerHook
from minitrain.trainer.hooks.mem_trace import MemTraceHook
from minitrain.trainer.hooks.tensorboard import TensorBoardHook
from minitrain.trainer.hooks.throughput import ThroughputHook

__all__ = [
    "AccuracyHook",
    "BaseHook",
    "CheckpointHook",
    "LRSchedulerHook",
    "LoggingHook",
    "LossHook",
    "MemTraceHook",
    "TensorBoardHook",
    "ThroughputHook",
]
