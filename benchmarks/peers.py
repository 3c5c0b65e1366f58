"""One step under each peer. Each returns the peak that the peer reports, in bytes."""

import tempfile
from pathlib import Path

import memray
import torch
from torch.distributed._tools.mem_tracker import MemTracker

from benchmarks.workloads import Workload


def mem_tracker(workload: Workload) -> int:
    tracker = MemTracker()
    tracker.track_external(workload.model, workload.optimizer, *workload.batch.values())
    with tracker:
        workload.step()
    peaks = tracker.get_tracker_snapshot("peak")
    return next(own["Total"] for device, own in peaks.items() if device.type == workload.device)


def torch_profiler(workload: Workload) -> int:
    """Sees only what the step itself allocates."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        workload.step()
    live = peak = 0
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        on_cpu = workload.device == "cpu"
        live += event.self_cpu_memory_usage if on_cpu else event.self_device_memory_usage
        peak = max(peak, live)
    return peak


def memray_tracker(workload: Workload) -> int:
    """Sees only what the step itself allocates, on the host, tensors or not."""
    with tempfile.TemporaryDirectory() as folder:
        with memray.Tracker(Path(folder, "capture")):
            workload.step()
        with memray.FileReader(Path(folder, "capture")) as reader:
            return reader.metadata.peak_memory


def cuda_history(workload: Workload) -> int:
    """Sees only what the step itself allocates."""
    torch.cuda.memory._record_memory_history()
    workload.step()
    events = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
    torch.cuda.memory._record_memory_history(None)
    live = peak = 0
    for event in events:
        live += {"alloc": 1, "free_requested": -1}.get(event["action"], 0) * event.get("size", 0)
        peak = max(peak, live)
    return peak


def peers(device: str) -> dict:
    last = {"memray": memray_tracker} if device == "cpu" else {"CUDA history": cuda_history}
    return {"MemTracker": mem_tracker, "torch.profiler": torch_profiler, **last}
