"""Watch the steps as they finish: choose which to trace, and notice growth."""

import time
from collections import Counter
from typing import Literal

from minitrain.profiler.analysis.floor import Growth
from minitrain.profiler.analysis.growth import TensorTrend
from minitrain.profiler.analysis.leak_finding import leak
from minitrain.profiler.analysis.series import TensorGrowth
from minitrain.profiler.analysis.suspects import best_evidence, shows
from minitrain.profiler.announcer import Announcer
from minitrain.profiler.run.records import Step, Trace

MAX_TRACES = 16
_FREE_TRACES = 2  # for each reason; more come out of the time budget
_TIME_SHARE = 0.005  # of the run so far; with the next trace it stays under 1%
_LARGER = 1.25
_SUSPECT_RISES = 3


class Watch:
    def __init__(self, trace: Literal["auto"] | list[int], first_step: int, warmup: int) -> None:
        self._auto = trace == "auto"
        steps = (first_step, first_step + warmup) if trace == "auto" else trace
        self._planned = {("train", step) for step in steps}
        self._steps_an_update = 0  # until the first one
        self._evaluations_due = 2 if self._auto else 0  # a plain loop may show the first too late
        self._trends = {"train": TensorTrend(), "test": TensorTrend()}
        self._seen: list[Trace] = []  # with only what each kept
        self._reasons: dict[str, int] = {}
        self._began, self._traces, self._traced_seconds = time.monotonic(), 0, 0.0
        self._largest_batch = self._traced_rise = self._collections = 0
        self._high_step: int | None = None
        self._growing = {"train": False, "test": False}
        self._announcer = Announcer()
        self._steps: Counter[str] = Counter()
        self._evaluated_after: int | None = None  # train steps
        self._next_look = {"train": 0, "test": 0}

    def wants(self, mode: str, step: int) -> bool:
        return (mode, step) in self._planned or (mode == "test" and self._evaluations_due > 0)

    def in_set_up(self) -> bool:
        """Whether no step has ended, and the user has not asked for the first one's trace."""
        return self._auto and not self._steps

    def postpone(self, step: int) -> bool:
        """If this train step was due a trace, the next one is."""
        due = self.wants("train", step)
        if due:
            self._planned.add(("train", step + 1))
        return due

    def wants_batch(self, size: int) -> bool:
        """Whether a train batch is so much larger than any before that its step needs a trace."""
        before, self._largest_batch = self._largest_batch, max(self._largest_batch, size)
        return 0 < before * _LARGER < size and self._allows("batch")

    def suspicious(self) -> bool:
        return any(self._growing.values()) or self._collections > 0

    def traced(self, trace: Trace, step: Step, seconds: float) -> None:
        self._traces += 1
        self._traced_seconds += seconds
        self._traced_rise = max(self._traced_rise, _rise(step))
        light = Trace(trace.step, trace.mode, [], [], [], trace.kept)
        self._seen = [*self._seen[-MAX_TRACES:], light]
        if trace.mode == "test":
            self._evaluations_due = 0

    def finished(self, step: Step) -> str | None:
        """Plan traces for what `step` shows. Returns what to tell the user, if anything."""
        self._planned.discard((step.mode, step.step))
        self._steps[step.mode] += 1
        if step.mode == "test":
            self._evaluations_due -= 1
            self._steps["evaluations"] += step.after_steps != self._evaluated_after
            self._evaluated_after = step.after_steps
        elif self._steps_an_update != 1:
            self._look_for_second_update(step)
        if step.warmup:
            return None
        if self._auto and step.mode == "train":
            self._look_for_recurring_peak(step)
        if step.collected_bytes:
            self._collections += 1
            if self._collections <= _FREE_TRACES and not any(t.kept for t in self._seen):
                self._plan("cycle", step.mode, step.step + 1)
        trend = self._trends[step.mode]
        trend.add(step)
        if trend.flat or (step.step < self._next_look[step.mode] and not trend.released):
            return None
        if self._announcer.standing and trend.shrank and not trend.released:
            return None  # the loop's variables shrank with it, which is no end to the leak
        return self._look_for_growth(step)

    def _look_for_second_update(self, step: Step) -> None:
        """A loop that steps after each micro-batch has no optimizer state in its first traces."""
        if not self._steps_an_update and "optimizer" in step.phases:
            self._steps_an_update = self._steps["train"]
        elif self._steps["train"] + 1 == 2 * self._steps_an_update:
            self._plan("update", "train", step.step + 1)  # no sooner, as it holds back the others

    def _look_for_recurring_peak(self, step: Step) -> None:
        if _rise(step) > self._traced_rise + 0.05 * (step.peak_bytes or 0):
            earlier, self._high_step = self._high_step, step.step
            if earlier is not None and self._plan("peak", "train", 2 * step.step - earlier):
                self._high_step = None

    def _look_for_growth(self, step: Step) -> str | None:
        growth = self._trends[step.mode].growth(_SUSPECT_RISES)
        self._growing[step.mode] = growth is not None
        self._next_look[step.mode] = step.step + 1 + min(step.step // 64, 16)
        training, announcer = step.mode == "train", self._announcer
        if growth is None:
            return announcer.take_back(step) if training else None
        if announcer.standing and not (growth.in_climbs or growth.in_jumps):
            return None
        kept = best_evidence(growth, step.mode, self._seen, self._steps)
        explained = any(item.entries or item.how in ("cycle", "hook") for item in kept)
        if self._plan_for(growth, step, explained) or not training:
            return None  # an evaluation may gather its outputs until it ends
        finding = leak(growth, step.mode, kept) if explained or not self._collections else None
        if growth.in_climbs and announcer.is_mostly_gone(finding):
            return None if self.wants("train", step.step + 1) else announcer.take_back(step)
        news = announcer.announce(finding, growth.timing, step) if finding else None
        if news:  # for a trace in which the leak is large
            self._plan("leak", step.mode, _next_rise(growth.timing, step))
        return news

    def _plan_for(self, growth: TensorGrowth, step: Step, explained: bool) -> bool:
        """Plan the traces that would name its holder. Returns whether it did."""
        rise = _next_rise(growth.timing, step)
        soon = rise + growth.timing.interval  # a recurring peak's may be planned far ahead
        if any(mode == step.mode and number <= soon for mode, number in self._planned):
            return False
        fresh = any(t.mode == step.mode and shows(growth, t.step) for t in self._seen)
        if growth.in_climbs:
            if not fresh:  # what was released is still short there, which tells it apart
                released = self._trends[step.mode].released
                return released and self._plan("after release", step.mode, step.step + 1)
            # What lasts may be made between two epochs.
            regular = growth.timing.rises >= _SUSPECT_RISES
            return regular and not explained and self._plan("release", step.mode, rise)
        reason = "jumps" if growth.in_jumps else "growth"
        wanted = not (explained and fresh) or f"{reason} {step.mode}" not in self._reasons
        if not wanted or not self._plan(reason, step.mode, rise):
            return False
        # What a list takes while a variable has it too adds memory only in the next step.
        if rise - 1 > step.step:
            self._plan("step before", step.mode, rise - 1)
        return True

    def _plan(self, reason: str, mode: str, step: int) -> bool:
        allowed = (mode, step) not in self._planned and self._allows(f"{reason} {mode}")
        if allowed:
            self._planned.add((mode, step))
        return allowed

    def _allows(self, reason: str) -> bool:
        used = self._reasons.get(reason, 0)
        in_budget = self._traced_seconds < _TIME_SHARE * (time.monotonic() - self._began)
        if not self._auto or self._traces >= MAX_TRACES or not (used < _FREE_TRACES or in_budget):
            return False
        self._reasons[reason] = used + 1
        return True


def _rise(step: Step) -> int:
    return (step.peak_bytes or 0) - (step.end_bytes or 0)


def _next_rise(timing: Growth, step: Step) -> int:
    return step.step + timing.interval - (step.step - timing.latest) % timing.interval
