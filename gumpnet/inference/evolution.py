"""Evolve the initializations of slices, and resample the level sets to the scan's native grid."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from gumpnet.config.plans import LevelSetPlan
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.slice_transform import PixelRoi, SliceTransform
from gumpnet.inference.assembly import LevelSet
from gumpnet.inference.crops import Crop, expand_crop, plan_crops
from gumpnet.inference.shared_level_sets import split_shared_level_set
from gumpnet.initialization.base import Initialization
from gumpnet.initialization.boxes import Box
from gumpnet.initialization.level_sets import get_outer_phi
from gumpnet.networks.ensembles import LevelSetEnsemble
from gumpnet.preprocessing.scan import get_context_slice_indices, to_unit_range

InitializationsBySlice = Mapping[int, Initialization]
"""By canonical slice index."""
_StepsByClass = dict[int, list[np.ndarray]]
"""phi after each step, by class index."""
_TRIM_MARGIN_PX = 2


@dataclass(frozen=True)
class Evolver:
    """Runs the level-set network on the slices of one scan. A slice's result depends on no other initialization."""

    ensemble: LevelSetEnsemble
    get_slice: Callable[[int], np.ndarray]
    orientation: CanonicalOrientation

    @property
    def _plan(self) -> LevelSetPlan:
        return self.ensemble.configuration.levelset

    @cached_property
    def transform(self) -> SliceTransform:
        """The transform between native slices and the level-set network's input."""
        return self._plan.frame.create_transform(self.orientation)

    @cached_property
    def _level_set_indices(self) -> list[int]:
        return self._plan.get_level_set_indices(self.ensemble.labels)

    def evolve(self, initializations: InitializationsBySlice) -> dict[int, list[LevelSet]]:
        """Return phi_N for each slice in `initializations`."""
        results: dict[int, list[LevelSet]] = {index: [] for index in initializations}
        for index, roi, by_class in self._run_crops(initializations, 2):
            for class_index, (previous_phi, phi) in by_class.items():
                was_inside, is_inside = previous_phi < 0, phi < 0
                changed_fraction = np.count_nonzero(was_inside ^ is_inside) / (
                    np.count_nonzero(was_inside | is_inside) or 1
                )
                results[index] += self.to_native_level_sets(class_index, roi, phi, float(changed_fraction))
        return results

    def trace_steps(self, index: int, initialization: Initialization) -> list[list[LevelSet]]:
        """Return phi_0 to phi_N for `initialization` on the slice `index`."""
        steps: list[list[LevelSet]] = [[] for _ in range(self._plan.iteration.steps + 1)]
        for _, roi, by_class in self._run_crops({index: initialization}, len(steps)):
            for class_index, phis in by_class.items():
                for level_sets, phi in zip(steps, phis, strict=True):
                    level_sets += self.to_native_level_sets(class_index, roi, phi)
        return steps

    def compute_edge_function(self, index: int, initialization: Initialization) -> np.ndarray:
        """Return the learned g, from 0 to 1, for `initialization` on the whole preprocessed slice `index`."""
        slices, phi_0 = (
            to_unit_range(self._get_input(index, self.transform.full_roi)),
            self._compute_phi_0(initialization, self.transform.full_roi),
        )
        return self.ensemble.compute_edge_function(slices[None], phi_0[None])[0]

    def transform_boxes(self, boxes: Sequence[Box]) -> list[Box]:
        """Convert native `boxes` to preprocessed coordinates."""
        return [box.with_corners(self.transform.from_native(box.corners)) for box in boxes]

    def to_native_level_sets(
        self, class_index: int, roi: PixelRoi, phi: np.ndarray, changed_fraction: float = 0
    ) -> list[LevelSet]:
        """Resample `phi` from `roi` to the native slice. Return an empty list if the class is absent.

        Only the region near the class is stored, so that memory does not grow with the number of classes.
        """
        outer_phi = get_outer_phi(self._plan)
        x, y, width, height = cv2.boundingRect((phi < outer_phi).view(np.uint8))
        trimmed = PixelRoi(x, y, x + width, y + height).expand_by(_TRIM_MARGIN_PX, phi.shape)
        trimmed_roi = trimmed.translate_by(roi.origin)
        native_roi = self.transform.to_native_roi(trimmed_roi)
        if not width or min(native_roi.shape) < 1:
            return []
        native_phi = self.transform.resample_to_native(phi[trimmed.index], trimmed_roi)
        return [LevelSet(class_index, native_roi, native_phi, changed_fraction)]

    def _compute_phi_0(self, initialization: Initialization, roi: PixelRoi) -> np.ndarray:
        return initialization.compute_level_sets(self.transform, roi, self._level_set_indices, self._plan)

    def _compute_class_phi_0(self, initialization: Initialization, class_index: int, roi: PixelRoi) -> np.ndarray:
        indices, plan = [0] * len(self._level_set_indices), self._plan
        return initialization.select_class(class_index).compute_level_sets(self.transform, roi, indices, plan)[0]

    def _split_by_class(self, initialization: Initialization, crop: Crop, steps: Sequence[np.ndarray]) -> _StepsByClass:
        steps_by_class: _StepsByClass = {}
        classes_by_level_set = defaultdict(list)
        for class_index in sorted({box.class_index for box in initialization.boxes}):
            classes_by_level_set[self._level_set_indices[class_index]].append(class_index)
        for level_set in {self._level_set_indices[class_index] for class_index in crop.class_indices}:
            phis, class_indices = [phi[level_set] for phi in steps], classes_by_level_set[level_set]
            if class_indices[1:]:
                phi_0_by_class = {n: self._compute_class_phi_0(initialization, n, crop.roi) for n in class_indices}
                steps_by_class |= split_shared_level_set(phis, phi_0_by_class, self._plan.unit_px)
            else:
                steps_by_class[class_indices[0]] = phis
        steps_by_class |= {
            n: [self._compute_class_phi_0(initialization, n, crop.roi)] * len(steps)
            for n in initialization.final_classes
        }
        return {class_index: steps_by_class[class_index] for class_index in crop.class_indices}

    def _get_input(self, index: int, roi: PixelRoi) -> np.ndarray:
        neighbours_mm = self._plan.frame.neighbours_mm
        context = get_context_slice_indices(
            index, neighbours_mm, self.orientation.spacing_mm[0], self.orientation.shape[0]
        )
        return np.concatenate([self.get_slice(n)[(..., *roi.index)] for n in context])

    def _run_crops(
        self, initializations: InitializationsBySlice, step_count: int
    ) -> Iterator[tuple[int, PixelRoi, _StepsByClass]]:
        plan, transform, step_px = self._plan, self.transform, self.ensemble.size_multiple_px
        boxes = {index: self.transform_boxes(initialization.boxes) for index, initialization in initializations.items()}
        pending = [
            (index, crop) for index in boxes for crop in plan_crops(boxes[index], transform.shape, plan, step_px)
        ]
        while pending:
            batches, pending = _batch_crops(pending, self.ensemble.pixels_per_batch), []
            for batch in batches:
                slices = np.stack([self._get_input(index, crop.roi) for index, crop in batch])
                phi_0 = np.stack([self._compute_phi_0(initializations[index], crop.roi) for index, crop in batch])
                steps = self.ensemble(to_unit_range(slices), phi_0, step_count)
                for (index, crop), *phis in zip(batch, *steps, strict=True):
                    by_class = self._split_by_class(initializations[index], crop, phis)
                    if (
                        expanded := expand_crop(
                            crop, [class_phis[-1] for class_phis in by_class.values()], transform.shape, step_px
                        )
                    ) != crop:
                        pending.append((index, expanded))
                    else:
                        yield index, crop.roi, by_class


def _batch_crops(crops: list[tuple[int, Crop]], pixels_per_batch: int) -> list[list[tuple[int, Crop]]]:
    by_shape = defaultdict(list)
    for index, crop in crops:
        by_shape[crop.roi.shape].append((index, crop))
    batches = []
    for (rows, columns), group in by_shape.items():
        batch_size = max(1, pixels_per_batch // (rows * columns))
        batches += [group[offset : offset + batch_size] for offset in range(0, len(group), batch_size)]
    return batches
