"""The classical models that GUMP-Net unrolls: GAC (equations 2 and 7) and FI-GAC's edge function (equation 3).

Images are preprocessed slices with values from 0 to 1.
"""

from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np

from gumpnet.imaging.logistic import sigmoid
from gumpnet.imaging.slice_transform import PixelRoi
from gumpnet.inference.assembly import LevelSet
from gumpnet.inference.evolution import Evolver, InitializationsBySlice
from gumpnet.initialization.boxes import Box
from gumpnet.initialization.level_sets import compute_box_distance_px, compute_mask_distance_px, get_outer_phi
from gumpnet.preprocessing.scan import to_unit_range

_SMOOTHING_PX = 1.0
# The units of I and |grad I| in the equations, as fractions of the intensity window (per pixel).
_INTENSITY_UNIT, _GRADIENT_UNIT = 0.01, 0.005
_GAC_GRADIENT_UNIT = 0.01
_ALPHA = 1.2
# h delta(0): the largest step at which the curvature term is stable.
_STEP = 0.25
_DELTA_RADIUS_PX = 4.0
_STEPS_PER_ROUND = 8
_INITIAL_MARGIN_PX = 3


def _smooth_with_gradient(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    smoothed = cv2.GaussianBlur(image, (0, 0), _SMOOTHING_PX)
    return smoothed, np.hypot(*np.gradient(smoothed))


def compute_gac_edge_function(image: np.ndarray) -> np.ndarray:
    """Return GAC's g for `image` (equation 2)."""
    return 1 / (1 + (_smooth_with_gradient(image)[1] / _GAC_GRADIENT_UNIT) ** 2)


def _get_box_roi(box: Box, margin_px: int, shape: tuple[int, ...]) -> PixelRoi:
    corners = np.rint(box.corners).clip(0, shape[::-1] * 2).astype(int)
    return PixelRoi(*corners.tolist()).expand_by(margin_px, shape)


def compute_fi_gac_edge_function(image: np.ndarray, boxes: Sequence[Box]) -> np.ndarray:
    """Return FI-GAC's g for `image`, with f = exp and gamma = 1.

    The thresholds are estimated within `boxes`, most of whose area is soft tissue.
    """
    from skimage.filters import threshold_otsu

    regions = [_get_box_roi(box, _INITIAL_MARGIN_PX, image.shape).index for box in boxes] or [(slice(None),) * 2]
    smoothed, gradient = _smooth_with_gradient(image)
    values, gradients = (
        np.concatenate([array[region].ravel() for region in regions]) for array in (smoothed, gradient)
    )
    # Otsu's threshold alone lies above thin cortex, and the median alone within muscle.
    r1, r2 = (np.median(values) + threshold_otsu(values)) / 2, np.median(gradients)
    return sigmoid(-np.maximum(smoothed - r1, 0) / _INTENSITY_UNIT) + sigmoid(
        -np.maximum(gradient - r2, 0) / _GRADIENT_UNIT
    )


def apply_geodesic_step(phi: np.ndarray, g: np.ndarray) -> np.ndarray:
    """Apply equation 7 to `phi` and `g`, with forward differences for the normal and backward ones for divergence."""
    dy, dx = np.diff(phi, axis=0, append=phi[-1:]), np.diff(phi, axis=1, append=phi[:, -1:])
    weight = g / np.sqrt(dx**2 + dy**2 + np.float32(0.01))
    zero = np.float32(0)
    divergence = np.diff(weight * dy, axis=0, prepend=zero) + np.diff(weight * dx, axis=1, prepend=zero)
    delta = np.maximum(1 - (phi / _DELTA_RADIUS_PX) ** 2, 0)
    return phi + _STEP * (divergence + _ALPHA * g) * delta


def shrink_to_edges(phi: np.ndarray, g: np.ndarray) -> np.ndarray:
    """Evolve the signed distance `phi` (in pixels) along `g` until it stops shrinking, reinitializing each round."""
    binary_mask = phi < 0
    for _ in range(min(phi.shape)):
        for _ in range(_STEPS_PER_ROUND):
            phi = apply_geodesic_step(phi, g)
        previous_mask, binary_mask = binary_mask, phi < 0
        if not binary_mask.any() or np.count_nonzero(previous_mask) <= np.count_nonzero(binary_mask):
            break
        phi = compute_mask_distance_px(binary_mask)
    return phi


def evolve_classically(
    evolver: Evolver, initializations: InitializationsBySlice, edges: Literal["gac", "fi-gac", "learned"]
) -> dict[int, list[LevelSet]]:
    """Shrink each box of `initializations` separately, with the edge function `edges` of the first channel."""
    results: dict[int, list[LevelSet]] = {index: [] for index in initializations}
    # Scaled so that, as in the learned model, a class has a negligible probability a few pixels from its contour.
    phi_per_px = get_outer_phi(evolver.ensemble.configuration.levelset) / _DELTA_RADIUS_PX
    for index, initialization in initializations.items():
        if not initialization.boxes:
            continue
        boxes, image = evolver.transform_boxes(initialization.boxes), to_unit_range(evolver.get_slice(index)[0])
        if edges == "learned":
            g = evolver.compute_edge_function(index, initialization)
        else:
            g = compute_gac_edge_function(image) if edges == "gac" else compute_fi_gac_edge_function(image, boxes)
        for box in boxes:
            roi = _get_box_roi(box, 3 * _INITIAL_MARGIN_PX, image.shape)
            phi = shrink_to_edges(compute_box_distance_px(box.corners, roi) - _INITIAL_MARGIN_PX, g[roi.index])
            results[index] += evolver.to_native_level_sets(box.class_index, roi, phi * phi_per_px)
    return results
