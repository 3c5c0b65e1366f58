"""The profiler's settings: the same in a config and as arguments."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from minitrain.sizes import parse_size


def _steps_or_auto(value: Any) -> Any:
    if str(value).lower() == "auto":
        return "auto"
    is_list = isinstance(value, Sequence | set) and not isinstance(value, str | bytes)
    if is_list and all(type(step) is int and step >= 0 for step in value):
        return list(value)
    raise ValueError("must be auto or a list of steps, such as [0, 10], or [] for none.")


class ProfilerOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    enabled: bool = True
    warmup: int = Field(default=2, ge=0)
    refreshrate: int = Field(default=10, ge=1)
    trace: Annotated[Literal["auto"] | list[int], PlainValidator(_steps_or_auto)] = "auto"
    limit: Annotated[int, BeforeValidator(parse_size)] | None = None
