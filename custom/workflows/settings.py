"""Presets, and the checked settings of each workflow."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
)

from custom.errors import InputError, listed
from custom.workflows.command_line import choice

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Sensitivity = Annotated[float, Field(gt=0, lt=1)]
OneOrMore = BeforeValidator(lambda value: value if value and isinstance(value, list | tuple) else [value])


def choose_preset(presets: dict[str, dict[str, Any]], preset: str | None, dataset_dir: Any) -> dict[str, Any]:
    """A preset's values with its `name`. Each preset lists only where it differs from its `base`."""
    name = choice("preset", preset or ("phantom" if dataset_dir is None else "full"), presets)
    base = choose_preset(presets, presets[name]["base"], dataset_dir) if "base" in presets[name] else {}
    return {**base, **presets[name], "name": name}


def choose(flag: str, value: Any, options: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {**options[choice(flag, value, options)], "name": value}


def choose_method(methods: dict[str, Any], method: str | None, dataset_dir: Any, source_dir: Any) -> dict[str, Any]:
    """A method's entry with its `name`. Phantom runs bring a source set of their own."""
    has_source = source_dir is not None or dataset_dir is None
    name = choice("method", method or ("cdrs" if has_source else "nosrc"), methods)
    if methods[name]["uses_source"] and not has_source:
        raise InputError(f"--method {name} needs outside images. Give --source_dir, or use --method nosrc.")
    return {**methods[name], "name": name}


class Settings(BaseModel):
    @classmethod
    def checked(cls, **values: Any) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            problems = [f"--{item['loc'][0]} {item['input']!r}: {item['msg']}" for item in error.errors()]
            raise InputError(f"Correct these settings:{listed(problems)}") from None


class RunSettings(Settings):
    """All that decides the result of a run, besides its data. MLflow gets these, so none is a path."""

    model_config = ConfigDict(extra="allow")

    preset: str
    method: str
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    image_size: Annotated[int, Field(ge=32, le=1024)]
    window: tuple[float, float]
    lungs_only: bool
    backbone: str
    pretrained: bool
    frozen_stages: NonNegativeInt
    learning_rate: Positive

    @field_validator("window")
    @classmethod
    def _black_before_white(cls, window: tuple[float, float]) -> tuple[float, float]:
        if window[0] >= window[1]:
            raise ValueError("give the HU of black, then of white")
        return window


class TrainingSettings(RunSettings):
    epochs: PositiveInt
    batch_size: PositiveInt
    source_batch_size: PositiveInt
    validation_batch_size: PositiveInt
    slices: PositiveInt
    scored_slices: PositiveInt
    top_slices: NonNegativeInt
    painted_lesions: Annotated[float, Field(ge=0, le=8)]
    split: tuple[Positive, Positive, Positive]
    calibration_share: Annotated[float, Field(ge=0, le=0.3)]
    target_sensitivity: Sensitivity | None
    source_backbone: str
    batch_norm: Literal["batch", "frozen"]
    pooling: Literal["lstm", "mean"]
    hidden_size: PositiveInt
    dropout: Fraction
    head_learning_rate: Positive
    betas: tuple[Fraction, Fraction]
    weight_decay: NonNegative
    transfer_weight: NonNegative
    ranked_slices: Annotated[int, Field(ge=4)]
    weight_rate: NonNegative
    hypergradient: Literal["exact", "finite_differences"]
    convergence_tolerance: NonNegative


class PretrainingSettings(RunSettings):
    epochs: PositiveInt
    batch_size: Annotated[int, Field(ge=8)]
    norm_group_size: Annotated[int, Field(ge=2)]
    slices: PositiveInt | None
    queue_size: PositiveInt
    key_momentum: Fraction
    temperature: Positive
    hidden_size: NonNegativeInt
    momentum: Fraction
    weight_decay: NonNegative
    decay_at: list[Fraction]
    augment: bool
    resize: bool
    crop_relations: Annotated[list[Literal["global_local", "adjacent", "overlapping"]], OneOrMore]

    def milestones(self) -> list[int]:
        return [round(share * self.epochs) for share in self.decay_at]


class EpisodeSettings(RunSettings):
    slices: PositiveInt
    top_slices: NonNegativeInt
    folds: Annotated[int, Field(ge=2)]
    episodes: NonNegativeInt
    ways: Annotated[int, Field(ge=2)] | None
    episode_shots: PositiveInt
    queries: PositiveInt
    episode_slices: PositiveInt
    batch_norm: Literal["batch", "frozen"]


class FewShotSettings(EpisodeSettings):
    protocol: str
    shots: Annotated[list[PositiveInt], OneOrMore]
    draws: Annotated[int, Field(ge=1, le=1000)]


class MachineSettings(Settings):
    """What may change when a run is resumed."""

    mixed_precision: bool
    chunk_size: PositiveInt | None = None
    workers: NonNegativeInt | None = None
    remote_images: bool = False


class ScoringSettings(MachineSettings):
    report: bool
    target_sensitivity: Sensitivity | None
    slices: PositiveInt | Literal["all"] | None

    def slice_count(self, trained_with: int) -> int | None:
        return None if self.slices == "all" else self.slices or trained_with
