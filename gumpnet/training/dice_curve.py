"""Validation Dice during training, on a few slices so that it takes seconds at most. It is only plotted."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from gumpnet.config.plans import Configuration, Stage
from gumpnet.data.labels import IGNORED, Labels
from gumpnet.errors import GumpError
from gumpnet.files import Document, read_json, write_json
from gumpnet.imaging.overlap import compute_dice_from_counts, count_overlap
from gumpnet.inference.assembly import paint_labels
from gumpnet.inference.evolution import Evolver
from gumpnet.initialization.base import Initialization
from gumpnet.initialization.boxes import Box
from gumpnet.initialization.coarse_masks import initialize_from_logits
from gumpnet.networks.backends.torch_backend import TorchBackend
from gumpnet.networks.device import Device
from gumpnet.networks.ensembles import DetectorEnsemble, LevelSetEnsemble
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.preprocessing.scan import get_context_slice_indices, to_unit_range
from gumpnet.training.checkpoint import Checkpoint
from gumpnet.training.stages import STAGES

_SLICE_COUNT = 16
_MAX_PIXEL_COUNT = 2 << 20


class _Curves(Document):
    dice_by_step: dict[Stage, dict[int, float]] = {}  # noqa: RUF012


class DiceCurve:
    """The Dice on `cases` by stage and step. It is stored in `file`, so that a resumed run continues it."""

    def __init__(
        self, file: Path, cases: Sequence[CachedCase], configuration: Configuration, labels: Labels, device: Device
    ) -> None:
        self._file, self._cases, self._arguments = file, cases, (configuration, labels, TorchBackend(device))
        self._configuration, self._labels = configuration, labels
        self.dice_by_step = _Curves().dice_by_step
        with suppress(FileNotFoundError, GumpError):
            self.dice_by_step = read_json(file, _Curves).dice_by_step

    def truncate_after(self, stage: Stage, steps: int) -> None:
        """Discard the points of `stage` after step `steps`."""
        self.dice_by_step[stage] = {
            step: dice for step, dice in self.dice_by_step.get(stage, {}).items() if step <= steps
        }

    def add_point(self, stage: Stage, checkpoints: Mapping[Stage, Checkpoint]) -> None:
        """Score the checkpoint of `stage`. Without coarse masks, only level sets are scored, from reference boxes."""
        if not (STAGES[stage].evolves_contours or self._configuration.has_coarse_masks):
            return
        counts = np.zeros((len(self._labels.classes), 3))
        for predicted, label_indices in self._predict_slices(stage, checkpoints):
            for index, binary_mask in enumerate(predicted & (label_indices != IGNORED)):
                counts[index] += count_overlap(binary_mask, self._labels.get_class_mask(label_indices, index))
        if counts.any():
            dice = float(np.nanmean(compute_dice_from_counts(counts)))
            self.dice_by_step.setdefault(stage, {})[checkpoints[stage].progress.steps] = round(dice, 4)
            write_json(self._file, _Curves(dice_by_step=self.dice_by_step))

    def _select_slices(self) -> list[tuple[CachedCase, int]]:
        labelled = [(case, index) for case in self._cases for index, hulls in enumerate(case.hulls) if hulls]
        if not labelled:
            return []
        max_count = _MAX_PIXEL_COUNT // int(np.prod(labelled[0][0].get_transform("levelset").shape))
        count = min(_SLICE_COUNT, len(labelled), max(max_count, 1))
        return [labelled[int((position + 0.5) * len(labelled) / count)] for position in range(count)]

    def _predict_slices(
        self, stage: Stage, checkpoints: Mapping[Stage, Checkpoint]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each slice's predicted class masks and reference label indices, on the grid of the level sets."""
        if not (slices := self._select_slices()):
            return
        has_coarse_masks, class_indices = self._configuration.has_coarse_masks, range(len(self._labels.classes))
        detector = DetectorEnsemble([checkpoints["detector"].weights], *self._arguments) if has_coarse_masks else None
        evolves_contours = STAGES[stage].evolves_contours
        ensemble = LevelSetEnsemble([checkpoints[stage].weights], *self._arguments) if evolves_contours else None
        for case, index in slices:
            transform, initialization = case.get_transform("levelset"), _initialize_slice(detector, case, index)
            if ensemble is None:
                plan = self._configuration.levelset
                predicted = initialization.compute_level_sets(transform, transform.full_roi, class_indices, plan) < 0
            else:
                evolver = Evolver(ensemble, case.get_images("levelset").__getitem__, case.orientation)
                native = np.zeros(case.orientation.shape[1:], np.uint8)
                paint_labels(evolver.evolve({index: initialization})[index], native, self._labels)
                label_indices = transform.resample_labels(native)
                predicted = np.stack([self._labels.get_class_mask(label_indices, n) for n in class_indices])
            predicted[list(case.unlabelled_classes)] = False
            yield predicted, case.get_label_indices()[index]


def _initialize_slice(detector: DetectorEnsemble | None, case: CachedCase, index: int) -> Initialization:
    if detector is None:
        return Initialization([Box(hull.class_index, hull.box) for hull in case.hulls[index]])
    configuration, transform, orientation = detector.configuration, case.get_transform("detector"), case.orientation
    slice_indices = get_context_slice_indices(
        index, configuration.detector.frame.neighbours_mm, orientation.spacing_mm[0], orientation.shape[0]
    )
    (output,) = detector(to_unit_range(np.concatenate(case.get_images("detector")[slice_indices])[None]))
    assert output.margins is not None
    return initialize_from_logits(output.margins[(..., *transform.content.index)], (), transform, configuration)
