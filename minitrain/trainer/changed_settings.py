"""On resuming, the optimizer settings and the schedule that the user has changed take effect."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch.optim import Adam, AdamW, Optimizer, RMSprop
from torch.optim.lr_scheduler import ReduceLROnPlateau

from minitrain.engine.optimizers import defaults_of, groups_of
from minitrain.errors import UsageError
from minitrain.trainer.hooks.lr_scheduler import LRSchedulerHook
from minitrain.trainer.scheduler_state import GROUP_SETTINGS, advance, class_in, is_by_step

# What torch's schedulers write into a parameter group.
SCHEDULED = ("lr", "initial_lr", "momentum", "betas", *GROUP_SETTINGS)
_STATE_OF: dict[type, dict[str, str]] = {
    Adam: {"amsgrad": "max_exp_avg_sq"},
    AdamW: {"amsgrad": "max_exp_avg_sq"},
    RMSprop: {"centered": "grad_avg", "momentum": "momentum_buffer"},
}


def schedule_setup(hooks: dict[str, Any]) -> dict[str, str]:
    return {name: hook._setup for name, hook in hooks.items() if isinstance(hook, LRSchedulerHook)}


def group_setup(optimizer: Optimizer) -> list[dict[str, str]]:
    """Each group's settings as they were at the first call, before training moved them on."""
    groups = groups_of(optimizer)
    now = [_as_text(group | {"lr": group.get("initial_lr", group.get("lr"))}) for group in groups]
    return vars(optimizer).setdefault("_minitrain_group_setup", now) if now else []


def _as_text(settings: dict[str, Any]) -> dict[str, str]:
    return {
        name: str(value.item() if getattr(value, "ndim", None) == 0 else value)
        for name, value in settings.items()
        if name != "params"
    }


def _changed(old: dict[str, str], new: dict[str, str]) -> set[str]:
    return {name for name in old.keys() & new.keys() if old[name] != new[name]}


def _groups(rest: dict[str, Any], optimizer: Optimizer) -> Iterator[tuple[Any, Any]]:
    """Each as it was saved, and as it is now. A wrapper may save them in a form of its own."""
    saved = rest["optimizer"] if isinstance(rest["optimizer"], dict) else {}
    return zip(saved.get("param_groups", ()), optimizer.param_groups, strict=False)


def carry_over(
    optimizer: Optimizer, hooks: dict[str, Any], rest: dict[str, Any], step: int
) -> None:
    """Edit `rest`, a checkpoint's state, before it is loaded."""
    new_schedule = _replace_schedule(optimizer, hooks, rest, step)
    in_defaults = _changed(_as_text(rest["optimizer_setup"][1]), _as_text(defaults_of(optimizer)))
    setup = group_setup(optimizer)
    in_groups = map(_changed, rest.get("group_setup", ()), setup)
    # A hook may have replaced the optimizer that the run was given, and is given again.
    pairs = zip(rest.get("first_group_setup", ()), setup, strict=False)
    as_given = ({name for name in now if first.get(name) == now[name]} for first, now in pairs)
    for saved, own in _groups(rest, optimizer):
        changed = next(in_groups, in_defaults)  # an older checkpoint, or a group added later
        changed = changed - next(as_given, set())
        if rest.get("schedule_setup") or "initial_lr" in saved:
            changed = changed - (set(SCHEDULED) - in_defaults)  # the schedule may have moved them
        for name in (changed & own.keys()) - set(new_schedule):
            if name == "lr" and "initial_lr" in saved:
                warnings.warn("The new lr is ignored: the saved schedule sets it.", stacklevel=1)
            else:
                saved[name] = own[name]


def check_state(optimizer: Optimizer) -> None:
    """After loading: torch makes a setting's state only at a weight's first update."""
    for setting, key in _STATE_OF.get(type(optimizer), {}).items():
        groups = (group for group in optimizer.param_groups if group[setting])
        states = (optimizer.state.get(weight) for group in groups for weight in group["params"])
        if any(state and key not in state for state in states):
            raise UsageError(
                f"The optimizer's {setting} needs state that the checkpoint lacks. "
                "Resume without it, or start a new run from the exported weights."
            )


def _replace_schedule(
    optimizer: Optimizer, hooks: dict[str, Any], rest: dict[str, Any], step: int
) -> tuple[str, ...]:
    """Returns the settings that a new schedule has set."""
    new = schedule_setup(hooks)
    old = rest.get("schedule_setup")
    if old is None or "" in old.values():
        for name in new.keys() & rest["hooks"].keys():
            hooks[name]._setup = ""  # it takes on the saved schedule, whose settings are unknown
        return ()
    started = any(getattr(hooks[name].lr_scheduler, "last_epoch", 0) > 0 for name in new)
    if old == new or started:  # a scheduler that has run cannot be wound back
        return ()
    warnings.warn("The lr schedule differs from the saved one, and replaces it.", stacklevel=1)
    updates = step
    for name, setup in old.items():
        state = rest["hooks"].pop(name)
        if rest["scaler"] and is_by_step(setup) and isinstance(state, dict):  # fp16 skips some
            updates = state.get("last_epoch", step)
    kinds = set(map(class_in, (*old.values(), *new.values())))
    if old and new and kinds == {ReduceLROnPlateau.__name__}:
        return ()  # the losses are gone, so it goes on from the rate that it had reached
    for name in new if old else ():
        try:
            advance(hooks[name].lr_scheduler, rest["epoch"] if hooks[name].by_epoch else updates)
        except ValueError as error:
            raise UsageError(
                f"The new lr schedule ends before step {step}, where the run resumes. Its length "
                f"counts from the run's start. {error}"
            ) from None
    for saved, own in _groups(rest, optimizer):
        for key in SCHEDULED:
            saved.pop(key, None)
        saved |= {key: own[key] for key in SCHEDULED if key in own}
    return SCHEDULED
