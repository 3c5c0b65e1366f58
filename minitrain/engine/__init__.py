"""One step of training: the engine, its schedule and its ophooks."""

from minitrain.engine.engine import Engine
from minitrain.engine.gradients import total_norm
from minitrain.engine.ophook import BaseOpHook
from minitrain.engine.schedule import BaseSchedule, NonPipelineSchedule

__all__ = ["BaseOpHook", "BaseSchedule", "Engine", "NonPipelineSchedule", "total_norm"]
