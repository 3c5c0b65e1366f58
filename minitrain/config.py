"""The settings of a config, and their defaults."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from minitrain.errors import UsageError, did_you_mean
from minitrain.profiler.options import ProfilerOptions
from minitrain.yaml_file import Document, Key, dotted, read_document


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number.")
    return value


_Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Listed = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)
_Number = BeforeValidator(_not_a_flag)
Count = Annotated[int, Field(ge=1), _Number]
# A `type` and its arguments, for the builder. A bare name is a type with no arguments.
Spec = Annotated[
    dict[str, Any],
    BeforeValidator(lambda value: {"type": value} if isinstance(value, str) else value),
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_default(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {k: v for k, v in values.items() if v is not None or k not in cls.model_fields}


class DataConfig(_Section):
    train: Spec
    test: Spec | None = None
    batch_size: Count = 16
    shuffle: bool = True
    drop_last: bool = False
    collate_fn: str | dict[str, Any] | None = None
    test_collate_fn: str | dict[str, Any] | None = None
    num_workers: Annotated[int, Field(ge=0), _Number] = 0
    pin_memory: bool = False
    stream_is_split: bool = False


class EngineConfig(_Section):
    gradient_accumulation: Count = 1
    gradient_clipping: Annotated[float, Field(ge=0), _Number] | None = None
    precision: Annotated[Literal["fp32", "bf16", "fp16"], _Lower] = "fp32"
    activation_checkpointing: Annotated[list[str], _Listed] = []
    compile: bool = False
    parallel: Annotated[Literal["ddp", "fsdp"], _Lower] = "ddp"
    find_unused_parameters: bool = False
    schedule: Spec | None = None
    ophooks: Annotated[list[Spec], _Listed] = []


class TrainerConfig(_Section):
    epochs: Count | None = None
    max_steps: Count | None = None
    test_interval: Count = 1
    hooks: Annotated[list[Spec], _Listed] = []


class ProfilerConfig(_Section, ProfilerOptions):
    pass


class Config(_Section):
    seed: Annotated[int, Field(ge=0, lt=2**62), _Number] = 0
    device: Annotated[Literal["auto", "cpu", "cuda"], _Lower] = "auto"
    log_dir: str | None = None
    imports: Annotated[list[str], _Listed] = []
    model: Spec
    criterion: Spec | None = None
    optimizer: Spec
    lr_scheduler: Spec | None = None
    data: DataConfig
    engine: EngineConfig = EngineConfig()
    trainer: TrainerConfig = TrainerConfig()
    profiler: ProfilerConfig = ProfilerConfig()


_SECTIONS: dict[tuple[str, ...], type[BaseModel]] = {
    (): Config,
    ("data",): DataConfig,
    ("engine",): EngineConfig,
    ("trainer",): TrainerConfig,
    ("profiler",): ProfilerConfig,
}


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> tuple[Config, Document]:
    document = read_document(Path(path))
    for assignment in overrides:
        document.override(assignment)
    try:
        return Config.model_validate(document.values), document
    except ValidationError as failure:
        # A misspelt key also makes the right one missing, and the misspelling is the cause.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise _explain(document, error) from None


def differences(old: Any, new: Any, key: Key = ()) -> list[str]:
    """Each setting in which two configs differ, with both values."""
    old, new = (dict(own) if isinstance(own, BaseModel) else own for own in (old, new))
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        return [text for n in old | new for text in differences(old.get(n), new.get(n), (*key, n))]
    return [] if old == new else [f"{dotted(key)} from {old} to {new}"]


def _explain(document: Document, error: Any) -> UsageError:
    key = error["loc"]
    # pydantic adds the type of the union that it tried.
    if key[:2] in (("data", "collate_fn"), ("data", "test_collate_fn")):
        return document.error(key[:2], "should be a dotted path, or a mapping with a type.")
    if error["type"] == "extra_forbidden":
        homes = [(*at, key[-1]) for at, own in _SECTIONS.items() if key[-1] in own.model_fields]
        known = _SECTIONS[key[:-1]].model_fields
        hint = f" Did you mean {dotted(homes[0])}?" if homes else did_you_mean(key[-1], known)
        hint = hint or f" Known: {', '.join(known)}."
        return document.error(key, f"is not a setting.{hint}")
    if error["type"] == "missing":
        return document.error((*key, "train") if key == ("data",) else key, "is required.")
    if error["type"] == "value_error":
        return document.error(key, f": {error['ctx']['error']}")
    if key == ("log_dir",) and isinstance(error["input"], bool):
        way_out = "For a folder named like that, put ./ before it."
        return document.error(key, f"should be a folder, not {error['input']}. {way_out}")
    wanted = error["msg"].removeprefix("Input ").partition(", unable")[0].partition(" or inst")[0]
    return document.error(
        key, f"{wanted.replace('dictionary', 'mapping')}, not {error['input']!r}."
    )
