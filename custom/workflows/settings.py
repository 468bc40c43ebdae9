"""Presets, and the checked settings of a training run."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, field_validator

from custom.errors import InputError, listed
from custom.workflows.command_line import choice

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


def choose_preset(presets: dict[str, dict[str, Any]], preset: str | None, dataset_dir: Any) -> dict[str, Any]:
    """A preset's values with its `name`. Each preset lists only where it differs from its `base`."""
    name = choice("preset", preset or ("phantom" if dataset_dir is None else "full"), presets)
    base = choose_preset(presets, presets[name]["base"], dataset_dir) if "base" in presets[name] else {}
    return {**base, **presets[name], "name": name}


def choose_method(methods: dict[str, Any], method: str | None, dataset_dir: Any, source_dir: Any) -> dict[str, Any]:
    """A method's entry with its `name`. Phantom runs bring a source set of their own."""
    has_source = source_dir is not None or dataset_dir is None
    name = choice("method", method or ("cdrs" if has_source else "nosrc"), methods)
    if methods[name]["uses_source"] and not has_source:
        raise InputError(f"--method {name} needs outside images. Give --source_dir, or use --method nosrc.")
    return {**methods[name], "name": name}


class TrainingSettings(BaseModel):
    """All that decides the result of a run, besides its data. MLflow gets these, so none is a path."""

    model_config = ConfigDict(extra="allow")

    preset: str
    method: str
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    epochs: PositiveInt
    batch_size: PositiveInt
    source_batch_size: PositiveInt
    validation_batch_size: PositiveInt
    image_size: Annotated[int, Field(ge=32, le=1024)]
    slices: PositiveInt
    window: tuple[float, float]
    split: tuple[Positive, Positive, Positive]
    backbone: str
    source_backbone: str
    pretrained: bool
    frozen_stages: NonNegativeInt
    batch_norm: Literal["batch", "frozen"]
    pooling: Literal["lstm", "mean"]
    hidden_size: PositiveInt
    dropout: Fraction
    learning_rate: Positive
    head_learning_rate: Positive
    betas: tuple[Fraction, Fraction]
    weight_decay: NonNegative
    transfer_weight: NonNegative
    ranked_slices: Annotated[int, Field(ge=4)]
    weight_rate: NonNegative
    hypergradient: Literal["exact", "finite_differences"]
    convergence_tolerance: NonNegative

    @field_validator("window")
    @classmethod
    def _black_before_white(cls, window: tuple[float, float]) -> tuple[float, float]:
        if window[0] >= window[1]:
            raise ValueError("give the HU of black, then of white")
        return window


class MachineSettings(BaseModel):
    """What may change when a run is resumed."""

    mixed_precision: bool
    chunk_size: PositiveInt | None
    workers: NonNegativeInt | None = None
    remote_images: bool = False


class ScoringSettings(MachineSettings):
    report: bool
    slices: PositiveInt | Literal["all"] | None

    def slice_count(self, trained_with: int) -> int | None:
        return None if self.slices == "all" else self.slices or trained_with


def checked(model: type[BaseModel], values: dict[str, Any]) -> Any:
    try:
        return model(**values)
    except ValidationError as error:
        problems = [f"--{item['loc'][0]} {item['input']!r}: {item['msg']}" for item in error.errors()]
        raise InputError(f"Correct these settings:{listed(problems)}") from None


def training_settings(**values: Any) -> TrainingSettings:
    return checked(TrainingSettings, values)


def scoring_settings(**values: Any) -> ScoringSettings:
    return checked(ScoringSettings, values)


def machine_settings(**values: Any) -> MachineSettings:
    return checked(MachineSettings, values)
