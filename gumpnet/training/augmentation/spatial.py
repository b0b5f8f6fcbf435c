"""Random rotation, scaling, flipping and elastic deformation. batchgenerators samples them from the global RNGs."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import cv2
import numpy as np
import torch
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform

from gumpnet.config.plans import Augmentation
from gumpnet.imaging.slice_transform import PixelRoi

# An elastic field is smooth, so it is sampled on a coarse grid and upsampled, at a fiftieth of the cost.
_FIELD_SIZE = 16
_ELASTIC_PROBABILITY, _ELASTIC_BLUR_FRACTIONS = 0.6, (0.08, 0.2)


@dataclass(frozen=True, eq=False)
class Warp:
    """The source coordinates of each pixel of a square sample."""

    coordinates: np.ndarray
    """(row, column, 2): points (x, y) in the preprocessed slice."""
    _to_sample: np.ndarray
    """The inverse of its linear part."""

    @cached_property
    def source_roi(self) -> PixelRoi:
        """The region of the preprocessed slice that the sample covers."""
        x, y, width, height = cv2.boundingRect(self.coordinates.reshape(-1, 2))
        return PixelRoi(x - 1, y - 1, x + width + 1, y + height + 1)

    @cached_property
    def _roi_coordinates(self) -> np.ndarray:
        return self.coordinates - np.tile(np.float32(self.source_roi.origin + 0.5), (len(self.coordinates), 1))

    def transform_image(self, planes: np.ndarray) -> np.ndarray:
        """Warp the float32 `planes` (plane, row, column), which must be cropped to `source_roi`."""
        warped = np.empty((len(planes), *self.coordinates.shape[:2]), np.float32)
        for plane, target in zip(planes, warped, strict=True):
            cv2.remap(plane, self._roi_coordinates, None, cv2.INTER_LINEAR, target)  # type: ignore[call-overload]
        return warped

    def transform_labels(self, label_indices: np.ndarray) -> np.ndarray:
        """Warp the `label_indices` of a whole slice. Interpolating each mask is smoother than nearest neighbour."""
        source = self.source_roi.crop_pixels(label_indices)
        warped = np.zeros(self.coordinates.shape[:2], np.uint8)
        present = np.flatnonzero(cv2.calcHist([source], [0], None, [256], [0, 256]).ravel()[1:]).astype(np.uint8) + 1
        if len(present):
            coverages = self.transform_image((source == present[:, None, None]).astype(np.float32))
            max_coverage = 1 - coverages.sum(axis=0)
            for value, coverage in zip(present, coverages, strict=True):
                np.copyto(warped, value, where=coverage > max_coverage)
                np.maximum(max_coverage, coverage, out=max_coverage)
        return warped

    def transform_points(self, source_points: np.ndarray) -> np.ndarray:
        """Map `source_points` (x, y) into the sample. Beyond its edges, the warp is extrapolated linearly."""
        size = len(self.coordinates)
        sample_points = np.full(source_points.shape, size / 2)
        for _ in range(3):
            nearest = sample_points.clip(0, size - 1).astype(int)
            sample_points = (
                nearest + 0.5 + (source_points - self.coordinates[nearest[:, 1], nearest[:, 0]]) @ self._to_sample.T
            )
        return sample_points

    def add_displacements(self, displacements_px: np.ndarray) -> Warp:
        """Return this warp with `displacements_px` added to its coordinates."""
        return replace(self, coordinates=self.coordinates + displacements_px)


def _sample_scale(change: float, **_: object) -> float:
    return float((1 + change) ** np.random.uniform(-1, 1))


class WarpSampler:
    """Samples warps of `size_px` pixels within the limits of `plan`."""

    def __init__(self, plan: Augmentation, size_px: int) -> None:
        angle = float(np.deg2rad(plan.rotation_deg))
        self._transform = SpatialTransform(
            (_FIELD_SIZE, _FIELD_SIZE),
            patch_center_dist_from_border=0,
            random_crop=False,
            p_rotation=1,
            rotation=(-angle, angle),
            p_scaling=1,
            scaling=partial(_sample_scale, plan.scale_change),
            p_synchronize_scaling_across_axes=0.7,
            p_elastic_deform=_ELASTIC_PROBABILITY * bool(plan.elastic),
            elastic_deform_scale=_ELASTIC_BLUR_FRACTIONS,
            elastic_deform_magnitude=(0, plan.elastic * size_px),
        )
        steps = np.arange(size_px, dtype=np.float32) + (1 - size_px) / 2
        self._centred_coordinates = np.stack(np.meshgrid(steps, steps), axis=-1)

    def sample(self, centre: np.ndarray, is_flipped: bool) -> Warp:
        """Sample a warp around `centre`, with a left-right flip if `is_flipped`."""
        parameters, points = self._transform.get_parameters(image=torch.empty(1, 1, 1)), self._centred_coordinates
        if parameters["elastic_offsets"] is not None:
            field = parameters["elastic_offsets"].contiguous().numpy()
            points = points + cv2.resize(field, points.shape[:2], interpolation=cv2.INTER_CUBIC)
        matrix = parameters["affine"] * (-1 if is_flipped else 1, 1)
        return Warp(cv2.transform(points, np.column_stack([matrix, centre])), np.linalg.inv(matrix))


def sample_displacement_field(size_px: int, std_px: float, rng: np.random.Generator) -> np.ndarray:
    """Sample a smooth field of `size_px` pixels, whose control points have the standard deviation `std_px`."""
    field = rng.standard_normal((4, 4, 2), np.float32) * np.float32(std_px)
    return cv2.resize(field, (size_px, size_px), interpolation=cv2.INTER_CUBIC)
