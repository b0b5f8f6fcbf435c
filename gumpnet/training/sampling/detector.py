"""Slices or patches with their boxes and masks, to train the detector."""

from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np
import torch

from gumpnet.config.plans import Configuration, Stage
from gumpnet.data.labels import IGNORED, Labels
from gumpnet.imaging.slice_transform import SliceTransform
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.preprocessing.hulls import ConvexHull, compute_slice_hulls
from gumpnet.preprocessing.scan import FULL_SCALE
from gumpnet.training.augmentation.appearance import simulate_other_anatomy
from gumpnet.training.augmentation.spatial import Warp
from gumpnet.training.sampling.base import Batch, Sample, Sampler, choose_random, sample_rectangle_mask

_OTHER_ANATOMY_PROBABILITY = 0.2
# The ends of a structure span few slices and have small boxes, but cause nearly all missed detections.
_SMALL_BOX_PROBABILITY = 0.3
_FOREGROUND_PROBABILITY = 0.6
# Scans end anywhere, and beyond an end the last slice replaces the context slices.
_TRUNCATION_PROBABILITY = 0.2
# A small field of view shows neither the body's outline nor the other side, so laterality must come from anatomy.
# CT is reconstructed in any field of view. Other modalities keep that of their protocol, so crops are rarer.
_CT_FOV_CROP_PROBABILITY, _FOV_CROP_PROBABILITY, _FOV_CROP_TRUNCATION_PROBABILITY = 0.4, 0.1, 0.6
# Independent of the number of scans with an empty mask.
_NEGATIVE_PROBABILITY = 0.28
_NOVELTY_DISTANCE_MM = 5


class _CaseSliceSampler:
    """Samples from the slices `indices` of `case`, with a preference for foreground and for small boxes."""

    def __init__(self, case: CachedCase, indices: list[int]) -> None:
        self.case, self._indices = case, indices
        self.empty_indices = [n for n in indices if not case.hulls[n]]
        self._foreground_indices = [n for n in indices if case.hulls[n]]
        sizes = np.array(
            [min((hull.box[2:] - hull.box[:2]).mean() for hull in case.hulls[n]) for n in self._foreground_indices]
        )
        self._inverse_sizes = 1 / np.maximum(sizes, 0.05 * sizes.max(initial=0))

    def sample_slice(self, rng: np.random.Generator) -> int:
        if self._foreground_indices and rng.random() < _SMALL_BOX_PROBABILITY:
            return int(rng.choice(self._foreground_indices, p=self._inverse_sizes / self._inverse_sizes.sum()))
        index = choose_random(self._indices, rng)
        # Long scans are mostly empty.
        if self._foreground_indices and not self.case.hulls[index] and rng.random() < 0.5:
            return choose_random(self._foreground_indices, rng)
        return index


class _NoveltySliceSampler:
    """Samples slices in proportion to their difference from the slice `distance_mm` before: joints over shafts."""

    def __init__(self, slices_by_case: Sequence[tuple[CachedCase, list[int]]], distance_mm: float) -> None:
        self._distance_mm = distance_mm
        self.slices = [(case, index) for case, indices in slices_by_case for index in indices]

    @cached_property
    def _cumulative_weights(self) -> np.ndarray:
        weights = []
        for case, index in self.slices:
            previous_index = max(index - max(1, round(self._distance_mm / case.orientation.spacing_mm[0])), 0)
            pair = case.get_images("detector")[[index, previous_index if index else min(1, len(case.hulls) - 1)], 0]
            weights.append((cv2.norm(*pair) + FULL_SCALE) * case.orientation.spacing_mm[0])
        return np.cumsum(weights)

    def sample_slice(self, rng: np.random.Generator) -> tuple[CachedCase, int]:
        return self.slices[np.searchsorted(self._cumulative_weights, rng.uniform(0, self._cumulative_weights[-1]))]


class DetectorSampler(Sampler):
    """Samples whole slices, or patches if the detector predicts coarse masks."""

    stage: Stage = "detector"

    def __init__(self, cases: Sequence[CachedCase], configuration: Configuration, labels: Labels) -> None:
        self._dense = configuration.detector.dense
        size_px = self._dense.patch_px if self._dense else configuration.detector.frame.size_px
        super().__init__(cases, configuration, labels, size_px)
        usable = (_get_labelled_slices(case) if self._dense else _get_fully_labelled_slices(case) for case in cases)
        labelled = [(case, slices) for case, slices in zip(cases, usable, strict=True) if slices]
        self._case_samplers = [_CaseSliceSampler(case, slices) for case, slices in labelled if case.slices_by_class]
        distance_mm = self.limit_distance_mm(_NOVELTY_DISTANCE_MM)
        self._negative_sampler = _NoveltySliceSampler(
            [(case, slices) for case, slices in labelled if not case.slices_by_class], distance_mm
        )
        self._unlabelled_sampler = _NoveltySliceSampler([(case, case.unlabelled_slices) for case in cases], distance_mm)

    def create_sample(self, rng: np.random.Generator, is_unlabelled: bool = False) -> Sample:
        """Create an image and its target boxes with `rng`, from an unlabelled slice if `is_unlabelled`."""
        case, index, component, is_other_anatomy = self._select_slice(rng, is_unlabelled)
        has_fov_crop = bool(self._dense and self.configuration.augmentation.scanner)
        has_fov_crop &= rng.random() < (
            _CT_FOV_CROP_PROBABILITY if all(self.configuration.is_ct) else _FOV_CROP_PROBABILITY
        )
        centre = self._sample_centre(case.get_transform(self.stage), component, has_fov_crop, rng)
        warp, is_mirrored = self.sample_warp(centre, rng)
        slice_indices = self.get_input_slice_indices(case, index, is_mirrored)
        if rng.random() < (_FOV_CROP_TRUNCATION_PROBABILITY if has_fov_crop else _TRUNCATION_PROBABILITY):
            slice_indices = np.clip(
                slice_indices, rng.integers(min(slice_indices), index + 1), rng.integers(index, max(slice_indices) + 1)
            ).tolist()
        image = warp.transform_image(self.read_slices(case, slice_indices, warp.source_roi, rng))
        weak_view = self.copy_weak_view(slices=image)
        if is_other_anatomy:
            image = simulate_other_anatomy(image, rng)
        label_indices = self.map_label_indices(_warp_labels(warp, case, index), is_mirrored)
        if self._dense:  # The level sets follow a confident initialization, so the detector must reject distractors.
            self.augment_ct_anatomy(image, label_indices, rng)
        image = self.add_imaging_artifacts(image, (label_indices > 0) & (label_indices != IGNORED), case, rng)
        if has_fov_crop:
            fov_mask = sample_rectangle_mask(self.size_px, rng)
            image, label_indices = image * fov_mask, label_indices * fov_mask
        pixel_mm = (self.configuration.detector.frame.spacing_mm or 1.0,) * 2
        hulls = compute_slice_hulls(label_indices, self.labels, pixel_mm, self.configuration.box_gap_mm)
        low, high = np.hsplit(np.reshape([hull.box for hull in hulls], (-1, 4)) / self.size_px, 2)
        target_boxes = np.column_stack([[hull.class_index for hull in hulls], (low + high) / 2, high - low])
        sample = {"slices": image, "target_boxes": target_boxes.astype(np.float32)}
        if self.has_partial_labels:
            unlabelled_classes = self.get_unlabelled_classes(case, is_mirrored)
            sample["is_class_unlabelled"] = np.isin(range(self.class_count), unlabelled_classes)
            sample["merged_indices"] = self.labels.merge_unlabelled(unlabelled_classes)
        if self._dense:
            sample |= weak_view | {"label_indices": label_indices}
            sample["is_negative"] = np.array(case.has_labels and not case.slices_by_class and not is_unlabelled)
            sample["has_all_boxes"] = np.array(not is_unlabelled and label_indices.max() != IGNORED)
        return sample

    def _select_slice(
        self, rng: np.random.Generator, is_unlabelled: bool
    ) -> tuple[CachedCase, int, ConvexHull | None, bool]:
        """Return a case, a slice index, an optional component to centre on, and whether to simulate other anatomy."""
        is_ct = self.configuration.augmentation.ct_anatomy
        if is_unlabelled:
            return *self._unlabelled_sampler.sample_slice(rng), None, False
        if self._negative_sampler.slices and rng.random() < _NEGATIVE_PROBABILITY:
            return *self._negative_sampler.sample_slice(rng), None, is_ct and rng.random() < 0.3
        sampler = choose_random(self._case_samplers, rng)
        other_anatomy_probability = _OTHER_ANATOMY_PROBABILITY / (1 + 2 * bool(self._negative_sampler.slices))
        if is_ct and sampler.empty_indices and rng.random() < other_anatomy_probability:
            return sampler.case, choose_random(sampler.empty_indices, rng), None, True
        if self._dense and rng.random() < _FOREGROUND_PROBABILITY:
            return *self.sample_component(rng), False
        return sampler.case, sampler.sample_slice(rng), None, False

    def _sample_centre(
        self, transform: SliceTransform, component: ConvexHull | None, has_fov_crop: bool, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample a patch centre, near `component` if there is one, such that the patch is mostly inside the slice.

        That constraint leaks laterality through the position in the patch, so it is dropped if `has_fov_crop`.
        """
        content_px = np.array(transform.content.shape[::-1])
        margin_px = np.maximum(content_px - self.size_px, 0) / 2 + 0.12 * self.size_px
        if has_fov_crop:
            margin_px = content_px * (0.3 if component is None else 0.5)
        low, high = transform.centre - margin_px, transform.centre + margin_px
        if component is not None:
            middle = transform.from_native(component.box).reshape(2, 2).mean(axis=0)
            radius_px = (0.22 if has_fov_crop else 0.35) * self.size_px
            low, high = (np.clip(middle + sign * radius_px, low, high) for sign in (-1, 1))
        return rng.uniform(low, high)

    def collate_samples(self, samples: list[Sample]) -> Batch:
        """Stack `samples`. Their boxes are concatenated, with the sample's index in the first column."""
        target_boxes = [np.insert(sample.pop("target_boxes"), 0, index, axis=1) for index, sample in enumerate(samples)]
        return super().collate_samples(samples) | {"target_boxes": torch.from_numpy(np.concatenate(target_boxes))}


def _get_labelled_slices(case: CachedCase) -> list[int]:
    return sorted(set(range(len(case.hulls))) - set(case.unlabelled_slices))


def _get_fully_labelled_slices(case: CachedCase) -> list[int]:
    """Return the slices without ignored pixels, which may hide a class. Add others only if these are all empty."""
    complete_indices = sorted(set(range(len(case.hulls))) - set(case.slices_with_ignored))
    if any(case.hulls[index] for index in complete_indices):
        return complete_indices
    return complete_indices + [index for index in case.slices_with_ignored if case.hulls[index]]


def _warp_labels(warp: Warp, case: CachedCase, index: int) -> np.ndarray:
    """Warp the labels of slice `index`. Their grid is at least as fine as the detector's, so nearest is enough."""
    if not case.has_labels:
        return np.full(warp.coordinates.shape[:2], IGNORED, np.uint8)
    detector, level_set = case.get_transform("detector"), case.get_transform("levelset")
    shift = level_set.from_native(detector.to_native(np.zeros(2))) - 0.5
    coordinates = cv2.transform(warp.coordinates, np.column_stack([np.diag(level_set.scale / detector.scale), shift]))
    return cv2.remap(case.get_label_indices()[index], coordinates, None, cv2.INTER_NEAREST)  # type: ignore[call-overload]
