"""Patches with their initializations and targets, to train the level-set network."""

import itertools
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from gumpnet.config.plans import Configuration, Stage
from gumpnet.data.labels import IGNORED, Labels
from gumpnet.imaging.slice_transform import PixelRoi, SliceTransform
from gumpnet.imaging.surface import extract_surface
from gumpnet.initialization.base import Initialization
from gumpnet.initialization.boxes import Box, jitter_box
from gumpnet.initialization.level_sets import compute_box_level_sets, compute_target_level_sets
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.preprocessing.hulls import ConvexHull
from gumpnet.training.augmentation.spatial import Warp, sample_displacement_field
from gumpnet.training.initializations import InitializationsByCase
from gumpnet.training.sampling.base import Sample, Sampler, choose_random, sample_rectangle_mask

_NEAR_SLICES_MM = 12.0


# The detector's false positives are rare, but the level sets must learn to remove them.
_DETECTED_COMPONENT_PROBABILITY = 0.25
# The detector was trained on these scans, so it is more accurate on them than on new ones.
_PERTURBATION_PROBABILITY, _PERTURBATION_SHIFT = 0.5, 0.5
_FOV_CROP_PROBABILITY = 0.05


class LevelSetSampler(Sampler):
    """Samples the cases that have the detector's `initializations`, or, if that is None, all cases with boxes."""

    stage: Stage = "levelset"

    def __init__(
        self,
        cases: Sequence[CachedCase],
        configuration: Configuration,
        labels: Labels,
        initializations: InitializationsByCase | None = None,
    ) -> None:
        self.plan, self._initializations = configuration.levelset, initializations
        cases = [case for case in cases if initializations is None or case.name in initializations]
        super().__init__(cases, configuration, labels, self.plan.patch_px or self.plan.frame.size_px)
        level_set_indices = self.plan.get_level_set_indices(labels)
        mirrored_indices = [level_set_indices[self.map_class_index(n, True)] for n in range(self.class_count)]
        self._level_set_indices = level_set_indices, mirrored_indices
        """The level set of each class: first without mirroring, then with it."""
        self._membership_table = np.zeros((1 + max(level_set_indices), 256), bool)
        for level_set, label_indices in zip(level_set_indices, labels.label_indices_by_class, strict=True):
            self._membership_table[level_set, list(label_indices)] = True
        self._loose_boxes = compute_loose_boxes_px(cases, labels) if configuration.start == "loose" else None
        self._detected_slices: list[list[tuple[CachedCase, list[int]]]] = [[], []]
        """The slices with a detection: first the labelled ones, then the unlabelled ones."""
        for case in cases if initializations else ():
            detected = {
                n for n, initialization in enumerate((initializations or {})[case.name]) if initialization.boxes
            }
            unlabelled = detected.intersection(case.unlabelled_slices)
            for pool, slices in zip(self._detected_slices, (detected - unlabelled, unlabelled), strict=True):
                pool += [(case, sorted(slices))] * bool(slices)

    def create_sample(self, rng: np.random.Generator, is_unlabelled: bool = False) -> Sample:
        """Create a patch with phi_0 and its targets with `rng`, from an unlabelled slice if `is_unlabelled`."""
        case, index, hull = self.sample_component(rng)
        class_index, is_unlabelled = hull.class_index, is_unlabelled and bool(self._detected_slices[True])
        initialization, extra_hulls, target_box = None, [], Box(class_index, hull.box)
        if self._initializations and (is_unlabelled or rng.random() >= self.plan.box_start_rate):
            if is_unlabelled or (self._detected_slices[False] and rng.random() < _DETECTED_COMPONENT_PROBABILITY):
                case, slices = choose_random(self._detected_slices[is_unlabelled], rng)
                index = choose_random(slices, rng)
                target_box = choose_random(self._initializations[case.name][index].boxes, rng)
            initialization = self._initializations[case.name][index]
        elif self._loose_boxes is not None:
            if rng.random() < 0.3:  # Loose boxes initialize every slice.
                index = int(rng.integers(len(case.hulls)))
        elif rng.random() < self.plan.wrong_box_rate:
            index, hull = self._sample_false_box(case, case.slices_by_class[class_index], hull, rng)
            extra_hulls = [] if index in case.slices_by_class[class_index] else [hull]
            target_box = Box(class_index, hull.box)

        transform, slice_labels = case.get_transform(self.stage), case.get_label_indices()[index]

        def get_target_mask(roi: PixelRoi) -> np.ndarray:
            if initialization and is_unlabelled:
                class_initialization = initialization.select_class(target_box.class_index)
                phi = class_initialization.compute_level_sets(transform, roi, [0] * self.class_count, self.plan)
                return np.asarray(phi[0] < 0)
            return self.labels.get_class_mask(roi.crop_pixels(slice_labels), target_box.class_index)

        warp, is_mirrored = self.sample_warp(self._sample_centre(transform, get_target_mask, target_box, rng), rng)
        slice_indices = self.get_input_slice_indices(case, index, is_mirrored)
        image = warp.transform_image(self.read_slices(case, slice_indices, warp.source_roi, rng))
        label_indices = self.map_label_indices(warp.transform_labels(slice_labels), is_mirrored)
        centre = warp.transform_points(transform.centre[None])[0]
        if initialization is None:
            phi_0 = self._initialize_from_boxes(
                [*case.hulls[index], *extra_hulls], transform, warp, is_mirrored, centre, rng
            )
            weak_view = self.copy_weak_view(slices=image, phi_0=phi_0)
        else:
            phi_0 = self._warp_initialization(initialization, transform, warp, is_mirrored)
            weak_view = self.copy_weak_view(slices=image, phi_0=phi_0)
            if rng.random() < _PERTURBATION_PROBABILITY:
                phi_0 = self._perturb_initialization(initialization, transform, warp, is_mirrored, rng)
        # At ignored pixels, the initialization estimates the foreground.
        foreground = np.where(label_indices == IGNORED, phi_0.min(axis=0) < 0, label_indices > 0).view(np.uint8)
        self.augment_ct_anatomy(image, foreground, rng)
        image = self.add_imaging_artifacts(image, foreground > 0, case, rng)
        if self._initializations and self.configuration.augmentation.scanner and rng.random() < _FOV_CROP_PROBABILITY:
            fov_mask = sample_rectangle_mask(self.size_px, rng)
            image, label_indices = image * fov_mask, label_indices * fov_mask
        binary_masks = self._membership_table.take(label_indices, axis=1)
        valid_mask = self._get_valid_mask(label_indices, binary_masks, self.get_unlabelled_classes(case, is_mirrored))
        sample = weak_view | {"slices": image, "phi_0": phi_0, "binary_masks": binary_masks, "valid_mask": valid_mask}
        if self.plan.loss.lsf_weight:
            sample["target_phi"] = compute_target_level_sets(binary_masks, centre, self.plan)
        return sample

    def _get_valid_mask(self, label_indices: np.ndarray, targets: np.ndarray, unlabelled: list[int]) -> np.ndarray:
        """Return the pixels that enter the loss: one plane, or with partial labels one for each level set."""
        valid_mask = (label_indices != IGNORED)[None]
        if not self.has_partial_labels:
            return valid_mask
        valid_mask = valid_mask.repeat(len(targets), axis=0)
        for level_set in {self._level_set_indices[False][class_index] for class_index in unlabelled}:
            if self.labels.has_overlap:
                valid_mask[level_set] = False
                continue
            # An unlabelled class is neither inside another class, nor near one that shares its level set.
            kernel = np.ones((2 * int(self.plan.unit_px) + 1,) * 2 if self.plan.shared_by else (1, 1), np.uint8)
            valid_mask[level_set] &= (label_indices > 0) | (cv2.dilate(targets[level_set].view(np.uint8), kernel) > 0)
        return valid_mask

    def _warp_initialization(
        self, initialization: Initialization, transform: SliceTransform, warp: Warp, is_mirrored: bool
    ) -> np.ndarray:
        indices = self._level_set_indices[is_mirrored]
        return warp.transform_image(initialization.compute_level_sets(transform, warp.source_roi, indices, self.plan))

    def _perturb_initialization(
        self,
        initialization: Initialization,
        transform: SliceTransform,
        warp: Warp,
        is_mirrored: bool,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return phi_0, displaced by about one detector pixel, less confident, and dilated or eroded."""
        coarse_mm, fine_mm = (
            self.configuration.get_stage_plan(s).frame.spacing_mm or 1 for s in ("detector", "levelset")
        )
        field = sample_displacement_field(self.size_px, _PERTURBATION_SHIFT * coarse_mm / fine_mm, rng)
        warp = warp.add_displacements(field)
        phi = self._warp_initialization(initialization, transform, warp, is_mirrored)
        proximity = 1 - np.square(phi.clip(min=0))  # Far from a class, phi stays 1, as in prediction.
        gains = rng.uniform(-0.5, 0, (len(phi), 1, 1)).astype(np.float32)
        shifts = rng.normal(0, 1 / self.plan.loss.k, (len(phi), 1, 1)).astype(np.float32)
        return np.asarray(phi + proximity * (phi * gains + shifts))

    def _initialize_from_boxes(
        self,
        hulls: list[ConvexHull],
        transform: SliceTransform,
        warp: Warp,
        is_mirrored: bool,
        centre: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return phi_0 from the boxes of the warped `hulls`. Each covers its whole component, even beyond the patch."""
        if self._loose_boxes is not None:
            boxes = [Box(n, np.tile(centre, 2) + corners) for n, corners in enumerate(self._loose_boxes.values())]
        else:
            if self.plan.narrow_band and hulls:  # Skip the many components that are far from the patch.
                roi, corners = warp.source_roi, transform.from_native(np.array([hull.box for hull in hulls]))
                distances_px = np.maximum(corners[:, :2] - (roi.right, roi.bottom), roi.origin - corners[:, 2:])
                hulls = list(itertools.compress(hulls, distances_px.max(axis=1) < self.size_px / 2))
            boxes = []
            for hull in hulls:
                points = warp.transform_points(transform.from_native(hull.pixel_centres))
                corners = np.concatenate(
                    [points.min(axis=0) - transform.scale / 2, points.max(axis=0) + transform.scale / 2]
                )
                boxes.append(Box(self.map_class_index(hull.class_index, is_mirrored), corners))
        boxes = [jitter_box(box, self.plan.box_shift_px, rng) for box in boxes]
        patch = PixelRoi(0, 0, self.size_px, self.size_px)
        return compute_box_level_sets(boxes, self._level_set_indices[False], patch, centre, self.plan)

    def _sample_false_box(
        self, case: CachedCase, slices: list[int], hull: ConvexHull, rng: np.random.Generator
    ) -> tuple[int, ConvexHull]:
        """Return a slice without the class and a hull for it: one from the nearest of `slices`, or else `hull`."""
        absent_indices = np.setdiff1d(np.arange(len(case.hulls)), slices)
        if not len(absent_indices):
            return choose_random(slices, rng), hull
        if rng.random() < 0.4:
            return int(rng.choice(absent_indices)), hull
        gaps = np.abs(absent_indices[:, None] - np.array(slices))
        max_gap = max(1, self.limit_distance_mm(_NEAR_SLICES_MM) / case.orientation.spacing_mm[0])
        nearby_positions = np.flatnonzero(gaps.min(axis=1) <= max_gap)
        position = rng.choice(nearby_positions)
        nearest = case.hulls[slices[gaps[position].argmin()]]
        candidates = [candidate for candidate in nearest if candidate.class_index == hull.class_index]
        return int(absent_indices[position]), choose_random(candidates, rng)

    def _sample_centre(
        self,
        transform: SliceTransform,
        get_mask: Callable[[PixelRoi], np.ndarray],
        target_box: Box,
        rng: np.random.Generator,
    ) -> np.ndarray:
        if self.plan.patch_px is None:
            return transform.centre
        corners = transform.from_native(target_box.corners)
        if self._loose_boxes is not None and rng.random() < 0.5:
            corners = np.tile(transform.centre, 2) + list(self._loose_boxes.values())[target_box.class_index]
        point = rng.uniform(corners[:2], corners[2:])
        if rng.random() < 0.7:
            box = PixelRoi(*np.rint(corners).astype(int).tolist())
            on_contour = extract_surface(get_mask(box), (0, 1)) if min(box.shape) else ()
            if len(flat_indices := np.flatnonzero(on_contour)):
                point = box.origin + np.unravel_index(rng.choice(flat_indices), box.shape)[::-1]
        return point + rng.uniform(-1, 1, 2) * self.size_px / 5


def compute_loose_boxes_px(cases: Sequence[CachedCase], labels: Labels) -> dict[str, tuple[float, float, float, float]]:
    """Return the union of each class's boxes over `cases`, relative to the centre of the preprocessed slice."""
    corners: list[list[np.ndarray]] = [[] for _ in labels.classes]
    for case in cases:
        transform = case.get_transform("levelset")
        for hull in itertools.chain.from_iterable(case.hulls):
            corners[hull.class_index].append(transform.from_native(hull.box) - np.tile(transform.centre, 2))
    return {
        name: (*np.min(boxes, axis=0)[:2].tolist(), *np.max(boxes, axis=0)[2:].tolist())
        for name, boxes in zip(labels.names, corners, strict=True)
        if boxes
    }
