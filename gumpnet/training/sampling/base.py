"""Training batches. A sample depends only on the seed and its index, so a resumed run gets the same samples."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import cv2
import numpy as np
import torch

from gumpnet.config.plans import Configuration, Stage
from gumpnet.data.labels import IGNORED, Labels
from gumpnet.imaging.slice_transform import PixelRoi
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.preprocessing.hulls import ConvexHull
from gumpnet.preprocessing.scan import get_context_slice_indices, to_unit_range
from gumpnet.training.augmentation.appearance import (
    add_bias_field,
    add_distractors,
    add_metal,
    change_density,
    simulate_low_resolution,
)
from gumpnet.training.augmentation.intensity import (
    INTENSITY_PARAMETER_KEYS,
    apply_intensity_augmentation,
    sample_intensity_parameters,
)
from gumpnet.training.augmentation.spatial import Warp, WarpSampler

Batch = dict[str, torch.Tensor]
Sample = dict[str, np.ndarray]
WEAK_VIEW_PREFIX = "weak_"
_CUTMIX_PROBABILITY = 0.5
_MAX_UNLABELLED_PERIOD = 16


class Sampler(ABC):
    """Samples augmented patches of `size_px` pixels from `cases` for one stage."""

    stage: Stage

    def __init__(self, cases: Sequence[CachedCase], configuration: Configuration, labels: Labels, size_px: int):
        self.unlabelled_fraction = sum(not case.has_labels for case in cases) / len(cases)
        self.has_unlabelled = self.unlabelled_fraction > 0
        self.has_partial_labels = any(case.unlabelled_classes for case in cases)
        self.cases = cases
        self.configuration = configuration
        self.labels = labels
        self.class_count = len(labels.classes)
        self.size_px = size_px
        self._warp_sampler = WarpSampler(configuration.augmentation, size_px)
        self.flips_slices = configuration.augmentation.mirror and configuration.plane != "sagittal"
        contralateral = labels.get_contralateral_classes()
        self._contralateral_indices = [contralateral.get(index, index) for index in range(self.class_count)]
        self.mirrored_label_indices = np.arange(256, dtype=np.uint8)
        self.mirrored_label_indices[1 : 1 + self.class_count] = np.add(self._contralateral_indices, 1)
        self._cases_by_class = [[c for c in cases if index in c.slices_by_class] for index in range(self.class_count)]
        self.slice_count = sum(case.orientation.shape[0] for case in cases if case.has_labels)

    @abstractmethod
    def create_sample(self, rng: np.random.Generator, is_unlabelled: bool = False) -> Sample:
        """Create one sample with `rng`, from an unlabelled slice if `is_unlabelled`."""

    def sample_batch(self, seed: int, sample_indices: range) -> Batch:
        """Create the samples `sample_indices` of `seed` on the CPU. `prepare_batch` completes their augmentation."""
        samples = []
        for sample_index in sample_indices:
            rng = np.random.default_rng([seed, sample_index, self.stage == "detector"])
            np.random.seed(rng.integers(2**32))
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            is_unlabelled = self.has_unlabelled and sample_index % get_unlabelled_period(self.unlabelled_fraction) == 1
            sample = self.create_sample(rng, is_unlabelled)
            if self.has_unlabelled:
                sample["cutmix_mask"] = sample_rectangle_mask(self.size_px, rng) & (
                    is_unlabelled and rng.random() < _CUTMIX_PROBABILITY
                )
            samples.append(sample | sample_intensity_parameters(len(self.configuration.channels), rng))
        return self.collate_samples(samples)

    def prepare_batch(self, cpu_batch: Batch, device: torch.device) -> Batch:
        """Move `cpu_batch` to `device`, and apply its intensity augmentation there."""
        batch = {
            key: value.to(device, non_blocking=True)
            for key, value in cpu_batch.items()
            if key not in INTENSITY_PARAMETER_KEYS
        }
        if self.configuration.augmentation.scanner:
            apply_intensity_augmentation(batch["slices"], cpu_batch)
        batch["slices"].clamp_(0, 1)
        return batch

    def collate_samples(self, samples: list[Sample]) -> Batch:
        """Stack `samples` into a batch."""
        return {key: torch.from_numpy(np.stack([sample[key] for sample in samples])) for key in samples[0]}

    def limit_distance_mm(self, distance_mm: float) -> float:
        """Return `distance_mm`, scaled down for microscopic scans, whose detector pixels are under 1 mm."""
        return distance_mm * min(1, self.configuration.detector.frame.spacing_mm or 1)

    def sample_warp(self, centre: np.ndarray, rng: np.random.Generator) -> tuple[Warp, bool]:
        """Return a warp around `centre` and whether the patient is mirrored, which flips no sagittal slice."""
        is_mirrored = self.configuration.augmentation.mirror and rng.random() < 0.5
        return self._warp_sampler.sample(centre, is_mirrored and self.flips_slices), is_mirrored

    def map_class_index(self, class_index: int, is_mirrored: bool) -> int:
        """Return `class_index`, or its contralateral class if `is_mirrored`."""
        return self._contralateral_indices[class_index] if is_mirrored else class_index

    def get_unlabelled_classes(self, case: CachedCase, is_mirrored: bool) -> list[int]:
        """Return the indices of the classes that are unlabelled in a sample of `case`."""
        return [self.map_class_index(class_index, is_mirrored) for class_index in case.unlabelled_classes]

    def map_label_indices(self, label_indices: np.ndarray, is_mirrored: bool) -> np.ndarray:
        """Return `label_indices`, with contralateral classes swapped if `is_mirrored`."""
        return cv2.LUT(label_indices, self.mirrored_label_indices) if is_mirrored else label_indices

    def sample_component(self, rng: np.random.Generator) -> tuple[CachedCase, int, ConvexHull]:
        """Sample a class uniformly, then a case that contains it. Return the case, a slice index and a component."""
        class_index = int(rng.integers(self.class_count))
        case = choose_random(self._cases_by_class[class_index], rng)
        index = choose_random(case.slices_by_class[class_index], rng)
        return case, index, choose_random([hull for hull in case.hulls[index] if hull.class_index == class_index], rng)

    def get_input_slice_indices(self, case: CachedCase, index: int, is_mirrored: bool) -> list[int]:
        """Return slice `index` of `case` and its context slices. Mirroring reverses the sagittal direction."""
        direction = -1 if is_mirrored and self.configuration.plane == "sagittal" else 1
        neighbours_mm = [direction * mm for mm in self.configuration.get_stage_plan(self.stage).frame.neighbours_mm]
        return get_context_slice_indices(
            index, neighbours_mm, case.orientation.spacing_mm[0], case.orientation.shape[0]
        )

    def read_slices(
        self, case: CachedCase, slice_indices: list[int], roi: PixelRoi, rng: np.random.Generator
    ) -> np.ndarray:
        """Read the channels of `slice_indices` within `roi`, at random averaged into thicker slices."""
        images = case.get_images(self.stage)
        max_slab_size = self.configuration.augmentation.thickest_slice_mm / case.orientation.spacing_mm[0]
        radius = int(rng.integers(1, int(max_slab_size + 1) // 2)) if max_slab_size >= 3 and rng.random() < 0.3 else 0
        slabs = [roi.crop_pixels(images[max(index - radius, 0) : index + radius + 1]) for index in slice_indices]
        return to_unit_range(np.concatenate([s.mean(axis=0, dtype=np.float32) if radius else s[0] for s in slabs]))

    def copy_weak_view(self, **inputs: np.ndarray) -> Sample:
        """Copy the network's `inputs` before the strong augmentation, for the teacher's pseudo-labels."""
        return {WEAK_VIEW_PREFIX + key: value.copy() for key, value in inputs.items() if self.has_unlabelled}

    def augment_ct_anatomy(self, image: np.ndarray, label_indices: np.ndarray, rng: np.random.Generator) -> None:
        """At random, change the density of the foreground of `label_indices` in `image`, and add distractors."""
        if self.configuration.augmentation.ct_anatomy and rng.random() < 0.5:
            change_density(image, (label_indices > 0) & (label_indices != IGNORED), rng)
        if self.configuration.augmentation.ct_anatomy and rng.random() < 0.25:
            add_distractors(image, label_indices > 0, rng)

    def add_imaging_artifacts(
        self, image: np.ndarray, foreground_mask: np.ndarray, case: CachedCase, rng: np.random.Generator
    ) -> np.ndarray:
        """At random, add a bias field, metal and low resolution to `image` in place, and return `image`."""
        plan = self.configuration.augmentation
        pixel_mm = case.orientation.spacing_mm[2] / case.get_transform(self.stage).scale[0]
        if plan.bias_field and rng.random() < 0.5:
            add_bias_field(image, plan.bias_field, rng)
        if rng.random() < plan.metal_rate:
            add_metal(image, foreground_mask, pixel_mm, rng)
        if plan.coarsest_pixel_mm > 1.5 * pixel_mm and rng.random() < 0.2:
            simulate_low_resolution(image, rng.uniform(1.5, plan.coarsest_pixel_mm / pixel_mm))
        return image


def get_unlabelled_period(unlabelled_fraction: float) -> int:
    """Return n such that every nth sample is unlabelled, if `unlabelled_fraction` of the cases are.

    Sampling a few scans more often would make the network memorize the errors of their pseudo-labels.
    """
    return min(round(2 / unlabelled_fraction), _MAX_UNLABELLED_PERIOD)


def sample_rectangle_mask(size_px: int, rng: np.random.Generator) -> np.ndarray:
    """Sample the mask of a rectangle near the centre, with edges from about a third of `size_px` to all of it."""
    centre, sizes = rng.uniform(0.3, 0.7, (2, 1)), np.exp(rng.uniform(np.log(0.3), np.log(1.1), (2, 1)))
    rows, columns = np.abs((np.arange(size_px) + 0.5) / size_px - centre) < sizes / 2
    return np.asarray(rows[:, None] & columns)


def choose_random[Item](items: Sequence[Item], rng: np.random.Generator) -> Item:
    """Return a uniformly sampled element of `items`."""
    return items[int(rng.integers(len(items)))]
