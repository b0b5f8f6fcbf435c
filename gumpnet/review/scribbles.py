"""Propagate a scribble to the surrounding voxels and the neighbouring slices with a 3D level set.

phi_0 is a weighted sum of features: a voxel's distance from the scribble, its similarity in intensity, and the mask
around it. No model is involved, so the result can follow a boundary that the model has never learned.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from gumpnet.imaging.components import label_components
from gumpnet.imaging.volume import find_nonzero_extent
from gumpnet.review.layers import Roi

# The sum is the log odds that a voxel has the error that the scribble marks. benchmarks/stroke_cues.py fits them.
WEIGHT_BY_FEATURE = {
    "constant": -0.39,
    "distance_in_radii": -0.87,
    "distance_in_lengths": -0.91,
    "deviation": 0.57,
    "likelihood_ratio": 0.58,
    "mean_likelihood_ratio": 0.36,
    "correct_fraction": 3.98,
    "correct_fraction_decay": -1.22,
}
_MAX_VOXEL_COUNT = 100_000
_MARGIN_RADII, _MARGIN_LENGTHS = 5.0, 0.35
_HISTOGRAM_BINS = 24
_SMOOTHING_PX, _MIN_STD_FRACTION = 0.7, 0.15
_STEP_COUNT, _TIME_STEP = 6, 0.15
_SCRIBBLE_PHI = 2.0


@dataclass(frozen=True)
class Scribble:
    """A scribble on slice `index` of a stack. Volumes are indexed (slice, row, column)."""

    index: int
    binary_mask: np.ndarray
    """The pixels of the slice that the scribble covers."""
    radius_mm: float
    spacing_mm: tuple[float, ...]

    @cached_property
    def extent(self) -> Roi:
        """The bounding box in the stack."""
        return (slice(self.index, self.index + 1), *(find_nonzero_extent(self.binary_mask) or ()))

    @cached_property
    def length_mm(self) -> float:
        """The diagonal of the bounding box."""
        sizes = [span.stop - span.start for span in self.extent[1:]]
        return float(np.linalg.norm(np.multiply(sizes, self.spacing_mm[1:])))

    def compute_roi(self, shape: tuple[int, ...]) -> Roi:
        """Return the ROI that the scribble can affect in a stack of `shape`."""
        margin_mm = _MARGIN_RADII * self.radius_mm + _MARGIN_LENGTHS * self.length_mm
        margins = np.ceil(margin_mm / np.array(self.spacing_mm)).astype(int).tolist()
        return tuple(
            slice(max(span.start - margin, 0), min(span.stop + margin, size))
            for span, margin, size in zip(self.extent, margins, shape, strict=True)
        )


class ScribbleRegion:
    """A scribble's ROI, subsampled on a grid that is coarse enough for interactive use."""

    def __init__(self, scribble: Scribble, channels: Sequence[np.ndarray]) -> None:
        self.scribble = scribble
        self._roi = roi = scribble.compute_roi(channels[0].shape)
        sizes = np.array([span.stop - span.start for span in roi])
        self._strides, voxel_mm = np.ones(3, int), np.array(scribble.spacing_mm)
        while np.prod(np.ceil(sizes / self._strides)) > _MAX_VOXEL_COUNT:
            self._strides[np.argmin(np.where(self._strides < sizes, self._strides * voxel_mm, np.inf))] += 1
        self._spacing_mm = self._strides * voxel_mm
        # The grid passes through a pixel of the scribble, so that even a thin scribble is sampled.
        seed = (scribble.index, *np.argwhere(scribble.binary_mask)[0].tolist())
        self.sampling_grid = tuple(
            slice(span.start + (position - span.start) % stride, span.stop, stride)
            for span, position, stride in zip(roi, seed, self._strides.tolist(), strict=True)
        )
        self._index = (scribble.index - roi[0].start) // int(self._strides[0])
        images = [np.nan_to_num(np.array(stack[self.sampling_grid], np.float32, order="C")) for stack in channels]
        self.seed_mask = np.zeros(images[0].shape, bool)
        self.seed_mask[self._index] = scribble.binary_mask[self.sampling_grid[1:]]
        self._z_scores = [self._compute_z_scores(image) for image in images]

    @property
    def _pixel_mm(self) -> float:
        return float(self._spacing_mm[1:].min())

    def _apply_box_filter(self, values: np.ndarray, radius_mm: float) -> np.ndarray:
        return ndimage.uniform_filter(values, 2 * np.rint(radius_mm / self._spacing_mm).astype(int) + 1)

    def _compute_z_scores(self, image: np.ndarray) -> np.ndarray:
        """Standardize `image` with the mean and standard deviation under the scribble."""
        image = ndimage.gaussian_filter(image, _SMOOTHING_PX * self._pixel_mm / self._spacing_mm)
        seed_values = image[self.seed_mask]
        return (image - seed_values.mean()) / (seed_values.std() + _MIN_STD_FRACTION * image.std() + np.float32(1e-12))

    def _compute_likelihood_ratio(self, surroundings: np.ndarray) -> np.ndarray:
        """Return the log ratio of the frequency of each voxel's intensity under the scribble and in `surroundings`."""
        ratio = np.zeros(self.seed_mask.shape, np.float32)
        for z_scores in self._z_scores:
            bins = ((np.tanh(z_scores / 4) + 1) * (_HISTOGRAM_BINS / 2 - 0.01)).astype(np.uint8)
            counts = (np.bincount(bins[mask], minlength=_HISTOGRAM_BINS) for mask in (self.seed_mask, surroundings))
            foreground, background = (ndimage.gaussian_filter1d(n / max(n.sum(), 1), 1) + 0.003 for n in counts)
            ratio += np.log(foreground / background).astype(np.float32)[bins]
        return ratio / len(self._z_scores)

    def compute_features(self, is_correct: np.ndarray) -> dict[str, np.ndarray]:
        """Return the features on the sampling grid. `is_correct` marks voxels that already agree with the scribble."""
        radius_mm, length_mm = self.scribble.radius_mm, self.scribble.length_mm
        in_plane_mm = np.asarray(ndimage.distance_transform_edt(~self.seed_mask[self._index], self._spacing_mm[1:]))
        through_plane_mm = np.abs(np.arange(len(is_correct)) - self._index)[:, None, None] * self._spacing_mm[0]
        distance_mm = np.hypot(in_plane_mm.astype(np.float32), through_plane_mm.astype(np.float32))
        likelihood_ratio = self._compute_likelihood_ratio(~is_correct & (distance_mm > 2 * radius_mm))
        correct = is_correct.astype(np.float32)
        smoothed = self._apply_box_filter(self._apply_box_filter(correct, 2 * radius_mm), 2 * radius_mm) + 0.01
        return {
            "constant": np.ones(1, np.float32),
            "distance_in_radii": np.log1p(distance_mm / radius_mm),
            "distance_in_lengths": distance_mm / length_mm,
            "deviation": np.log1p(np.mean(np.square(self._z_scores), axis=0)),
            "likelihood_ratio": likelihood_ratio,
            "mean_likelihood_ratio": self._apply_box_filter(likelihood_ratio, radius_mm),
            "correct_fraction": self._apply_box_filter(correct, radius_mm),
            "correct_fraction_decay": np.log(smoothed[self.seed_mask].mean() / smoothed).clip(0),
        }

    def diffuse_phi(self, phi: np.ndarray) -> np.ndarray:
        """Diffuse `phi` in place, weighted by the edge function, and keep it negative under the scribble."""
        time_steps = _TIME_STEP * (self._pixel_mm / self._spacing_mm).clip(max=1) ** 2
        edge_functions = [
            time_step / (1 + np.max(np.square(np.diff(self._z_scores, axis=axis)), axis=0))
            for axis, time_step in enumerate(time_steps.tolist(), 1)
        ]
        for _ in range(_STEP_COUNT):
            for axis, g in enumerate(edge_functions):
                flux, phi_view = np.moveaxis(g * np.diff(phi, axis=axis), axis, 0), np.moveaxis(phi, axis, 0)
                phi_view[:-1] += flux
                phi_view[1:] -= flux
            phi[self.seed_mask] = np.minimum(phi[self.seed_mask], -_SCRIBBLE_PHI)
        return phi

    def to_native_mask(self, phi: np.ndarray) -> tuple[Roi, np.ndarray]:
        """Interpolate `phi` to the stack's resolution. Return an ROI, and the mask of negative `phi` within it."""
        extent = tuple(slice(max(span.start - 1, 0), span.stop + 1) for span in find_nonzero_extent(phi < 0) or ())
        phi, roi = phi[extent], []
        for axis, (span, grid, bounds) in enumerate(zip(extent, self.sampling_grid, self._roi, strict=True)):
            source = np.arange(grid.start, grid.stop, grid.step)[span]
            target = np.arange(max(source[0] - grid.step + 1, bounds.start), min(source[-1] + grid.step, bounds.stop))
            weights = (1 - np.abs(target.clip(source[0], source[-1])[:, None] - source) / grid.step).clip(0)
            phi = np.moveaxis(np.tensordot(weights.astype(np.float32), phi, (1, axis)), 0, axis)
            roi.append(slice(int(target[0]), int(target[-1]) + 1))
        return tuple(roi), phi < 0


def propagate_scribble(
    region: ScribbleRegion, is_correct: np.ndarray, is_editable: np.ndarray
) -> tuple[Roi, np.ndarray]:
    """Return an ROI, and the mask within it to which the scribble of `region` extends.

    On the sampling grid, `is_correct` marks voxels that agree with it and `is_editable` those that may change.
    """
    features = region.compute_features(is_correct)
    phi = np.zeros(is_correct.shape, np.float32)
    for name, weight in WEIGHT_BY_FEATURE.items():
        phi -= weight * features[name]
    phi = region.diffuse_phi(phi.clip(-2 * _SCRIBBLE_PHI, 2 * _SCRIBBLE_PHI))
    # The front cannot cross voxels that are protected or already correct.
    component_ids, _ = label_components((phi < 0) & (is_editable | region.seed_mask))
    is_disconnected = (phi < 0) & ~ndimage.maximum_filter(np.isin(component_ids, component_ids[region.seed_mask]), 3)
    return region.to_native_mask(np.where(is_disconnected, -phi, phi))
