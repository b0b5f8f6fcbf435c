"""Derive each stage's run configuration from the training options, and compare it with a stored one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from gumpnet.config.plans import Stage
from gumpnet.data.splits import Split
from gumpnet.files import hash_values
from gumpnet.planning.prepared_dataset import PreparedDataset
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.store.model import Model, StageRunConfig
from gumpnet.training.sampling.base import get_unlabelled_period


@dataclass(frozen=True)
class TrainingOptions:
    """The options of a training call. None means the value of the resumed run, or else that of the plans."""

    fold: str = "0"
    stage: Stage | None = None
    epochs: int | None = None
    minutes: float | None = None
    seed: int | None = None
    device: str | None = None
    workers: int | None = None
    pretrained: Model | None = None
    overwrite: bool = False


def _compute_data_hash(prepared: PreparedDataset, names: Iterable[str], unlabelled: Iterable[CachedCase] = ()) -> str:
    labelled = [prepared.hash_by_case[name] for name in sorted(names)]
    return hash_values(prepared.raw.labels, labelled + [scan.content_hash for scan in unlabelled])


def _get_training_scan_hashes(model: Model, prepared: PreparedDataset) -> tuple[str, ...]:
    """Return the hashes of the scans that `model` was trained on.

    Format version 1 lists no scans, but its data hash shows whether it was trained on a fold of `prepared`.
    """
    hashes = {stage.request.data_hash for stage in model.metadata.training.values()}
    folds = [list(prepared.cached), *(split.train for split in prepared.splits)]
    names = {name for fold in folds if _compute_data_hash(prepared, fold) in hashes for name in fold}
    return tuple(sorted({*model.metadata.trained_on, *(prepared.scan_hashes[name] for name in names)}))


def create_stage_run_config(
    stage: Stage,
    prepared: PreparedDataset,
    split: Split,
    unlabelled: Sequence[CachedCase],
    options: TrainingOptions,
    schedule_name: Literal["cpu", "gpu"],
) -> StageRunConfig:
    """Combine the plans of `stage` with `options`, and hash the plans, the `split` and the data."""
    configuration = prepared.configuration
    schedule = getattr(configuration.get_stage_plan(stage), schedule_name)
    scale = 1.0
    if unlabelled:  # Keep the number of labelled samples constant.
        scale /= 1 - 1 / get_unlabelled_period(len(unlabelled) / (len(unlabelled) + len(split.train)))
    if options.epochs is not None:
        scale = options.epochs / getattr(configuration.levelset, schedule_name).epochs
    schedule = schedule.model_copy(update={"epochs": max(1, round(schedule.epochs * scale))})
    minutes = options.minutes
    if minutes is not None and options.stage is None and len(configuration.stages) > 1:
        fraction = configuration.detector.share_of_minutes
        minutes *= fraction if stage == "detector" else 1 - fraction
    return StageRunConfig(
        plans_hash=configuration.compute_hash(stage),
        split_hash=hash_values(sorted(split.train), sorted(split.val)),
        data_hash=_compute_data_hash(prepared, split.train, unlabelled),
        pretrained_hash=options.pretrained.metadata.weights_sha256 if options.pretrained else None,
        pretrained_on=_get_training_scan_hashes(options.pretrained, prepared) if options.pretrained else (),
        seed=options.seed or 0,
        schedule_name=schedule_name,
        schedule=schedule,
        minutes=minutes,
    )


def find_config_differences(
    stored: StageRunConfig, requested: StageRunConfig, options: TrainingOptions | None
) -> list[str]:
    """Name the differences between `stored` and `requested`. Only the `options` that were set are compared."""
    is_different_by_name = {
        "the plans": stored.plans_hash != requested.plans_hash,
        "the split": stored.split_hash != requested.split_hash,
        "the data": stored.data_hash != requested.data_hash,
    }
    if options is not None:
        is_timed = stored.minutes is not None
        is_different_by_name |= {
            "--seed": options.seed is not None and stored.seed != requested.seed,
            "--epochs": options.epochs is not None
            and (is_timed or stored.schedule.epochs != requested.schedule.epochs),
            "--minutes": options.minutes is not None and stored.minutes != requested.minutes,
            "-pretrained_weights": requested.pretrained_hash not in (None, stored.pretrained_hash),
        }
    return [name for name, is_different in is_different_by_name.items() if is_different]


def limit_steps(config: StageRunConfig, max_steps: int, slice_count: int) -> StageRunConfig:
    """Limit `config` to `max_steps`. A run of under a minute is unchanged, since it cannot take many more."""
    if config.minutes and config.minutes < 1:
        return config
    steps = min(max_steps, config.schedule.epochs * config.schedule.get_steps_per_epoch(slice_count))
    schedule = config.schedule.model_copy(update={"epochs": 1, "steps_per_epoch": steps})
    return config.model_copy(update={"schedule": schedule, "minutes": None})
