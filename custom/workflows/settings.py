"""Presets, and the checked settings of each workflow."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from custom.errors import InputError, listed
from custom.workflows.command_line import choice

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Sensitivity = Annotated[float, Field(gt=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Distinct = AfterValidator(lambda values: list(dict.fromkeys(values)))
ClassName = Annotated[str, BeforeValidator(lambda name: str(name) if isinstance(name, int | float) else name)]
OneOrMore = BeforeValidator(lambda value: value if value and isinstance(value, list | tuple) else [value])


def choose_preset(presets: dict[str, dict[str, Any]], preset: str | None, dataset_dir: Any) -> dict[str, Any]:
    return choose("preset", preset or ("phantom" if dataset_dir is None else "full"), presets)


def choose(flag: str, value: Any, options: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """An option's values with its `name`. Each lists only where it differs from its `base`."""
    chosen = options[choice(flag, value, options)]
    return {**(choose(flag, chosen["base"], options) if "base" in chosen else {}), **chosen, "name": value}


def choose_method(methods: dict[str, Any], method: str | None, dataset_dir: Any, source_dir: Any) -> dict[str, Any]:
    """Phantom runs bring a source set of their own."""
    has_source = source_dir is not None or dataset_dir is None
    chosen = choose("method", method or ("screened" if has_source else "nosrc"), methods)
    if chosen["uses_source"] and not has_source:
        raise InputError(f"--method {method} needs outside images. Give --source_dir, or use --method nosrc.")
    return chosen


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
    seed: Seed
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
    pooling: Literal["lstm", "mean", "densenet3d"]
    hidden_size: PositiveInt
    dropout: Fraction
    head_learning_rate: Positive
    betas: tuple[Fraction, Fraction]
    weight_decay: NonNegative
    transfer_weight: NonNegative | None
    ranked_slices: Annotated[int, Field(ge=4)]
    weight_rate: NonNegative
    hypergradient: Literal["exact", "finite_differences"]
    convergence_tolerance: NonNegative
    label_map: dict[ClassName, Annotated[list[ClassName], OneOrMore]]
    screening: Literal["agreement", "cleanlab", "none"]
    train_on_validation: bool
    fold: tuple[NonNegativeInt, Annotated[int, Field(ge=2)]] | None
    tuning: bool
    final_fit: bool

    @field_validator("fold")
    @classmethod
    def _one_of_the_folds(cls, fold: tuple[int, int] | None) -> tuple[int, int] | None:
        if fold is not None and fold[0] >= fold[1]:
            raise ValueError("give the fold, counted from 0, then the number of folds")
        return fold

    @field_validator("pooling")
    @classmethod
    def _volumes_need_pixels(cls, pooling: str, given: ValidationInfo) -> str:
        if (pooling == "densenet3d") != (given.data.get("backbone") == "pixels"):
            raise ValueError("--method densenet3d takes no other backbone, encoder or pooling")
        return pooling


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


class ComparisonSettings(Settings):
    methods: Annotated[list[str], Distinct, OneOrMore] | None
    seeds: Annotated[list[Seed], Distinct, OneOrMore]
    folds: Annotated[int, Field(ge=2)] | None
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]]

    def repeats(self) -> dict[str, dict[str, Any]]:
        """Each repeat's name, and the settings that decide its split."""
        if self.folds is None:
            return {f"seed{seed}": {"seed": seed} for seed in self.seeds}
        pairs = [(seed, fold) for seed in self.seeds for fold in range(self.folds)]
        return {f"seed{seed}-fold{fold}": {"seed": seed, "fold": [fold, self.folds]} for seed, fold in pairs}


class MachineSettings(Settings):
    """What may change when a run is resumed."""

    mixed_precision: bool
    chunk_size: PositiveInt | None = None
    workers: NonNegativeInt | None = None
    remote_images: bool = False
    report: bool = True


class ScoringSettings(MachineSettings):
    target_sensitivity: Sensitivity | None
    slices: PositiveInt | Literal["all"] | None

    def slice_count(self, trained_with: int) -> int | None:
        return None if self.slices == "all" else self.slices or trained_with
