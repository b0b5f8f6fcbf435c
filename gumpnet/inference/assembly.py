"""Convert the level sets of a slice to labels, probabilities and contours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gumpnet.data.labels import Labels
from gumpnet.imaging.logistic import sigmoid
from gumpnet.imaging.slice_transform import PixelRoi


@dataclass(frozen=True, eq=False)
class LevelSet:
    """phi of one class on the region `roi` of a native slice. The class is absent elsewhere."""

    class_index: int
    roi: PixelRoi
    phi: np.ndarray
    changed_fraction: float = 0
    """The area that changed in the last step, divided by the union of the areas before and after it."""


def paint_labels(level_sets: Sequence[LevelSet], label_indices: np.ndarray, labels: Labels) -> None:
    """Fill the slice `label_indices` with the label whose `level_sets` have the most negative sum at each pixel."""
    if not level_sets:
        return
    if labels.has_overlap:
        phi = _stack_class_phi(level_sets, label_indices.shape, len(labels.classes))
        sums = [phi[list(combination.class_indices)].sum(axis=0) for combination in labels.label_combinations]
        label_indices[:] = np.argmin([np.zeros(label_indices.shape, np.float32), *sums], axis=0)
        return
    # A contiguous copy of the bounding box is faster, since `label_indices` may have negative strides.
    corners = np.array([level_set.roi.corners for level_set in level_sets])
    bounds = PixelRoi(*corners[:, :2].min(axis=0).tolist(), *corners[:, 2:].max(axis=0).tolist())
    cropped, min_phi = label_indices[bounds.index].copy(), np.zeros(bounds.shape, np.float32)
    for level_set in level_sets:
        region = level_set.roi.translate_by(-bounds.origin).index
        np.copyto(cropped[region], level_set.class_index + 1, where=level_set.phi < min_phi[region])
        np.minimum(min_phi[region], level_set.phi, out=min_phi[region])
    label_indices[bounds.index] = cropped


def merge_class_phi(plane: np.ndarray, level_sets: Sequence[LevelSet], class_index: int) -> None:
    """Reduce `plane`, prefilled with the value for absence, to its minimum with the `level_sets` of `class_index`."""
    for level_set in level_sets:
        if level_set.class_index == class_index:
            region = plane[level_set.roi.index]
            np.minimum(region, level_set.phi, out=region)


def _stack_class_phi(level_sets: Sequence[LevelSet], shape: tuple[int, ...], class_count: int) -> np.ndarray:
    phi = np.full((class_count, *shape), np.inf, np.float32)
    for class_index, plane in enumerate(phi):
        merge_class_phi(plane, level_sets, class_index)
    return phi


def compute_probabilities(
    level_sets: Sequence[LevelSet], shape: tuple[int, ...], labels: Labels, k: float
) -> np.ndarray:
    """Return the softmax over 0 for the background and -`k` phi for each class, on a slice of `shape`.

    This equals the paper's sigmoid where only one class is near. Overlapping regions each get that sigmoid, without a
    background channel, as in nnU-Net.
    """
    phi = _stack_class_phi(level_sets, shape, len(labels.classes))
    if labels.has_overlap:
        return sigmoid(-k * phi)
    phi = np.insert(phi, 0, 0, axis=0)
    is_near = np.isfinite(phi[1:]).any(axis=0)
    odds, probabilities = np.exp(-k * (phi[:, is_near] - phi[:, is_near].min(axis=0))), np.zeros_like(phi)
    probabilities[0] = 1
    probabilities[:, is_near] = odds / odds.sum(axis=0)
    return probabilities


def extract_contours(level_set: LevelSet) -> list[np.ndarray]:
    """Return the closed zero contours of `level_set`, as points (x, y) on the native slice."""
    from skimage.measure import find_contours

    padded = np.pad(level_set.phi, 1, constant_values=np.abs(level_set.phi).max())
    return [line[:, ::-1] - 0.5 + level_set.roi.origin for line in find_contours(padded, 0)]
