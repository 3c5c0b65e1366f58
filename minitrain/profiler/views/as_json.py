"""A summary and its parts as JSON. The keys are public: see docs/run-format.md."""

import dataclasses
from typing import Any

from minitrain.profiler.analysis.peak import Peak
from minitrain.profiler.analysis.run_peak import run_peak
from minitrain.profiler.analysis.summary import Summary
from minitrain.profiler.run.records import FORMAT, Block, Failure, Step

LABELS = ("category", "module", "op", "source", "shape", "dtype", "recomputed")


def block_json(block: Block) -> dict[str, Any]:
    fields = {name: getattr(block, name) for name in ("bytes", *LABELS)}
    return fields | {"category": block.category or None}


def peak_json(peak: Peak) -> dict[str, Any]:
    return {
        "step": peak.trace.step,
        "mode": peak.trace.mode,
        "phase": peak.phase,
        "peak_bytes": peak.bytes,
        "categories": peak.categories,
        "modules": [{"name": name, "bytes": size} for name, size in peak.modules.items()],
        "tensors": [block_json(block) for block in peak.blocks],
        "recomputed_bytes": peak.recomputed_bytes,
        "notes": peak.trace.notes,
    }


def step_json(step: Step) -> dict[str, Any]:
    return {
        "step": step.step,
        "mode": step.mode,
        "peak_bytes": step.peak_bytes,
        "end_bytes": step.end_bytes,
        "process_bytes": step.process_bytes,
        "reserved_bytes": step.reserved_bytes,
        "blocks": step.blocks,
        "batch_shape": step.batch_shape,
        "phases": {
            name: {"peak_bytes": sizes and sizes[0], "end_bytes": sizes and sizes[1]}
            for name, sizes in step.phases.items()
        },
    }


def failure_json(rank: int, failure: Failure) -> dict[str, Any]:
    fields = {field.name: getattr(failure, field.name) for field in dataclasses.fields(failure)}
    return {"rank": rank, **fields, "tensors": [block_json(block) for block in failure.tensors]}


def summary_json(summary: Summary) -> dict[str, Any]:
    """What `show --json` prints."""
    rank = summary.rank
    return {
        "format": FORMAT,
        "status": summary.status,
        "incomplete": rank.incomplete,
        "device": rank.start.device,
        "rank": rank.rank,
        "ranks": [
            {"rank": own.rank, "peak_bytes": run_peak(own), "status": own.status}
            for own in summary.ranks
        ],
        "peak_bytes": summary.peak_bytes,
        "limit_bytes": rank.start.limit_bytes,
        "steps": [step_json(step) for step in rank.steps],
        "traced": [{"step": trace.step, "mode": trace.mode} for trace in rank.traces],
        "trace": summary.peak and peak_json(summary.peak),
        "findings": [dataclasses.asdict(finding) for finding in summary.findings],
        "failure": next((failure_json(*pair) for pair in summary.failures.items()), None),
        "notes": summary.notes,
    }
