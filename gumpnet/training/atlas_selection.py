"""Hold-out selection, for small datasets, of the classes that atlases initialize better than the detector.

Both methods use all training cases but one, and are scored on that one. Validation cases are not used.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load

from gumpnet.atlas.hyperparameter_search import select_energy_weights
from gumpnet.atlas.scans import create_atlas
from gumpnet.atlas.solver import FUSED_COUNT
from gumpnet.config.plans import Configuration
from gumpnet.data.labels import IGNORED, Labels
from gumpnet.evaluation.metrics import pair_scores
from gumpnet.files import write_atomically
from gumpnet.imaging.io.reader import prefix_errors
from gumpnet.imaging.overlap import compute_dice_from_counts, count_overlap
from gumpnet.initialization.atlas import AtlasInitializer
from gumpnet.initialization.base import Initialization
from gumpnet.networks.weights import StateDict, filter_by_prefix, pack_tensors
from gumpnet.planning.prepared_dataset import PreparedDataset
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.reporting import Reporter
from gumpnet.store.model import ATLASES_PREFIX, Model
from gumpnet.training.finalize import UNFINISHED_DIRECTORY

# An atlas that misses a class is useless, and the detector still improves with full training and the level sets.
_MIN_DICE, _MIN_DICE_ADVANTAGE = 0.3, 0.03
DetectorBaseline = Callable[[list[CachedCase], CachedCase], Sequence[Initialization]]
"""Trains a detector on some cases, and returns its initializations for the hold-out case."""


def compute_initialization_dice(
    initializations: Sequence[Initialization], case: CachedCase, configuration: Configuration, labels: Labels
) -> np.ndarray:
    """Return the Dice of `initializations` on `case` by class, with NaN for the classes that both lack."""
    transform, class_indices = case.get_transform("levelset"), range(len(labels.classes))
    counts = np.zeros((len(class_indices), 3))
    for initialization, label_indices in zip(initializations, case.get_label_indices(), strict=True):
        phi_0 = initialization.compute_level_sets(transform, transform.full_roi, class_indices, configuration.levelset)
        for index, predicted in enumerate((phi_0 < 0) & (label_indices != IGNORED)):
            counts[index] += count_overlap(predicted, labels.get_class_mask(label_indices, index))
    return compute_dice_from_counts(counts)


def select_holdout_case(cases: Sequence[CachedCase]) -> CachedCase | None:
    """Return the case with the most classes whose classes all occur in other `cases`, or None if there is none."""
    candidates = [
        case
        for case in cases
        if case.slices_by_class
        and set(case.slices_by_class) <= {n for other in cases if other is not case for n in other.slices_by_class}
    ]
    return max(candidates, key=lambda case: len(case.slices_by_class), default=None)


def select_atlas_classes(atlas_dice: np.ndarray, detector_dice: np.ndarray) -> list[int]:
    """Return the indices at which `atlas_dice` clearly exceeds `detector_dice`.

    The score of one class in one case is noisy, so each is averaged with the median over all classes.
    """
    atlas, detector = (
        (np.where(np.isnan(d), np.nanmedian(d), d) + np.nanmedian(d)) / 2
        for d in pair_scores(atlas_dice, detector_dice, "Dice")
    )
    return np.flatnonzero((atlas > _MIN_DICE) & (atlas > detector + _MIN_DICE_ADVANTAGE)).tolist()


def select_atlases(
    prepared: PreparedDataset, cases: list[CachedCase], run_baseline: DetectorBaseline, reporter: Reporter
) -> StateDict:
    """Compare atlases of `cases` with `run_baseline`. Return the tensors to store, or none if no class uses atlases."""
    raw, configuration, labels = prepared.raw, prepared.configuration, prepared.raw.labels
    assert configuration.atlases
    raw_cases, atlases = {case.name: case for case in raw.cases}, []
    for case in cases:
        channels, label_indices = raw.load_case(raw_cases[case.name])
        with prefix_errors(raw_cases[case.name].channels[0]):
            atlases.append(create_atlas(case.name, channels, label_indices, raw.is_ct, len(labels.label_combinations)))
    initializer = AtlasInitializer(atlases, configuration, labels, range(len(labels.classes)))
    candidates = [labels.names.index(name) for name in configuration.atlases.classes]
    selected = candidates * configuration.atlases.without_trial
    if (holdout := select_holdout_case(cases)) and not holdout.slices_by_class.keys().isdisjoint(candidates):
        other_atlases = replace(initializer, atlases=[atlas for atlas in atlases if atlas.name != holdout.name])
        channels = raw.load_case(raw_cases[holdout.name])[0]
        predictions = (
            other_atlases.compute_initializations(channels),
            run_baseline([case for case in cases if case is not holdout], holdout),
        )
        atlas_dice, detector_dice = (
            compute_initialization_dice(initializations, holdout, configuration, labels)[candidates]
            for initializations in predictions
        )
        reporter.say(
            f"Hold-out case {holdout.name}: the mean Dice of the initialization is {np.nanmean(atlas_dice):.2f} with "
            f"atlases and {np.nanmean(detector_dice):.2f} with a briefly trained detector."
        )
        selected = [candidates[index] for index in select_atlas_classes(atlas_dice, detector_dice)]
    if not selected:
        return {}
    reporter.say(
        f"These classes are initialized from atlases: {', '.join(labels.names[index] for index in selected)}. "
        "The model will contain downsampled copies of the training scans."
    )
    has_bias = [not is_ct for is_ct in raw.is_ct]
    weights = select_energy_weights(initializer.augmented_atlases, FUSED_COUNT, "joint", has_bias, torch.device("cpu"))
    return replace(initializer, class_indices=selected, weights=weights).to_state_dict()


class AtlasSelection:
    """The selection for the training `cases` of one fold. Its result is stored in `directory` for resumed runs."""

    def __init__(self, prepared: PreparedDataset, cases: Sequence[CachedCase], directory: Path) -> None:
        self._prepared, self._directory = prepared, directory
        self.file = directory / UNFINISHED_DIRECTORY / f"{ATLASES_PREFIX}.safetensors"
        # In an atlas, ignored voxels and unlabelled classes would count as background, so one such case disables them.
        is_incomplete = any(case.slices_with_ignored or case.unlabelled_classes for case in cases)
        self._cases = [] if is_incomplete else [case for case in cases if case.slices_by_class]
        plan = prepared.configuration.atlases
        self.baseline_steps = plan.trial_steps if plan and 0 < len(self._cases) <= plan.most_cases else 0

    @property
    def is_pending(self) -> bool:
        """Whether the selection is enabled and has no stored result."""
        return bool(self.baseline_steps) and not self.file.is_file()

    def select_and_save(self, run_baseline: DetectorBaseline, reporter: Reporter) -> None:
        """Compare the atlases with `run_baseline`, and store the result."""
        atlases = select_atlases(self._prepared, self._cases, run_baseline, reporter)
        with write_atomically(self.file) as stream:
            stream.write(pack_tensors({ATLASES_PREFIX: atlases}))

    def load_state_dict(self) -> StateDict:
        """Return the stored result. A run that reuses the finished model's detector reuses its atlases too."""
        if self.file.is_file():
            return filter_by_prefix(ATLASES_PREFIX, load(self.file.read_bytes()))
        return Model.open(self._directory).load_weights().get(ATLASES_PREFIX, {}) if self.baseline_steps else {}
