"""The scores of one class in a 2D image or a volume, and the rule for empty masks.

| Masks           | Dice, IoU, surface Dice | Distances                                    |
|-----------------|-------------------------|----------------------------------------------|
| One is empty    | 0                       | The diagonal of the scan, or of the 2D slice |
| Both are empty  | NaN, which means skip   | NaN                                          |

Where two predictions are compared, a case is skipped only if both have NaN; see `pair_scores`. The formula of Dice is
in `imaging.overlap`, because lower layers need it too.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from gumpnet.imaging.overlap import compute_dice_from_counts, count_overlap
from gumpnet.imaging.surface import compute_nearest_distances, extract_surface, find_nonzero_indices
from gumpnet.imaging.surface_elements import compute_surface_elements

Metrics = dict[str, float]
DISTANCES = ("HD", "HD95", "ASSD")
SCORES = ("Dice", "IoU", *DISTANCES)
COUNTS = ("TP", "FP", "FN", "TN", "n_pred", "n_ref")
_SLICE_AXES = (1, 2)
# Headers round the spacing, and two steps of 1 mm must be within a tolerance of 2 mm.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING_MM = 5e-5, 1e-9


@dataclass(frozen=True, eq=False)
class ClassMasks:
    """The binary masks of one class as (slice, row, column), cropped from a scan with a margin of one voxel."""

    reference: np.ndarray
    predicted: np.ndarray
    index_to_mm: np.ndarray
    scan_shape: tuple[int, ...]
    ignored: np.ndarray | None = None
    """The unlabelled voxels, at which both masks are false. A face towards one of them is not surface."""

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes along which the masks have a surface. The two faces of a 2D image are none."""
        return _SLICE_AXES if self.scan_shape[0] == 1 else (0, 1, 2)

    def compute_diagonal_mm(self, axes: tuple[int, ...]) -> float:
        """Return the diagonal of the scan along `axes`."""
        return float(np.linalg.norm((np.linalg.norm(self.index_to_mm, axis=0) * self.scan_shape)[list(axes)]))


def _compute_scores(counts: np.ndarray, forward_mm: np.ndarray, backward_mm: np.ndarray, diagonal_mm: float) -> Metrics:
    dice = float(compute_dice_from_counts(counts))
    if math.isnan(dice):
        return dict.fromkeys(SCORES, math.nan)
    overlap = {"Dice": dice, "IoU": float(counts[0] / (counts[1] + counts[2] - counts[0]))}
    if not counts[1:].all():
        return overlap | dict.fromkeys(DISTANCES, diagonal_mm)
    return overlap | {
        "HD": float(max(forward_mm.max(), backward_mm.max())),
        "HD95": float(max(np.percentile(forward_mm, 95), np.percentile(backward_mm, 95))),
        "ASSD": float((forward_mm.sum() + backward_mm.sum()) / (len(forward_mm) + len(backward_mm))),
    }


def _extract_surfaces(masks: ClassMasks, axes: tuple[int, ...]) -> list[np.ndarray]:
    binary_masks = masks.reference, masks.predicted
    surfaces = [extract_surface(mask, axes) for mask in binary_masks]
    if masks.ignored is None:
        return surfaces
    labelled = [extract_surface(mask | masks.ignored, axes) & mask for mask in binary_masks]
    # A scribble borders only on unlabelled voxels, so its own outline is all that can be measured.
    has_surfaces = labelled[0].any(axis=axes, keepdims=True) & labelled[1].any(axis=axes, keepdims=True)
    return [np.where(has_surfaces, *choices) for choices in zip(labelled, surfaces, strict=True)]


def _compute_surface_distances(masks: ClassMasks, axes: tuple[int, ...]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each direction between `masks`, the ascending slice index and distance of each surface voxel."""
    surfaces = [np.ascontiguousarray(surface) for surface in _extract_surfaces(masks, axes)]
    points = [find_nonzero_indices(surface) for surface in surfaces]
    directed = []
    for source, target in ((0, 1), (1, 0)):
        distances_mm = np.zeros(len(points[source]))
        is_distinct = ~surfaces[target][tuple(points[source].T)]  # Coincident surface voxels need no search.
        if is_distinct.any() and len(points[target]):
            queries_mm = points[source][is_distinct] @ masks.index_to_mm.T
            distances_mm[is_distinct] = compute_nearest_distances(queries_mm, points[target] @ masks.index_to_mm.T)
        directed.append((points[source][:, 0], distances_mm))
    return directed


def compute_case_metrics(masks: ClassMasks, counted_voxels: int) -> Metrics:
    """Return `SCORES` and `COUNTS` of `masks`, whose scan has `counted_voxels` voxels that are not ignored."""
    overlap_counts = count_overlap(masks.predicted, masks.reference)
    intersection, n_pred, n_ref = overlap_counts.tolist()
    forward_mm = backward_mm = np.empty(0)
    if n_ref and n_pred:
        (_, forward_mm), (_, backward_mm) = _compute_surface_distances(masks, masks.axes)
    true_negatives = counted_voxels - n_ref - n_pred + intersection
    counts = intersection, n_pred - intersection, n_ref - intersection, true_negatives, n_pred, n_ref
    scores = _compute_scores(overlap_counts, forward_mm, backward_mm, masks.compute_diagonal_mm(masks.axes))
    return scores | dict(zip(COUNTS, counts, strict=True))


def compute_slice_metrics(masks: ClassMasks) -> Metrics:
    """Return the mean of the 2D scores over the slices of `masks`."""
    reference, predicted, diagonal_mm = masks.reference, masks.predicted, masks.compute_diagonal_mm(_SLICE_AXES)
    # With a slice spacing larger than the slice diagonal, one nearest-neighbour search covers all slices.
    index_to_mm = masks.index_to_mm.copy()
    normal = np.cross(index_to_mm[:, 1], index_to_mm[:, 2])
    index_to_mm[:, 0] = normal / np.linalg.norm(normal) * 2 * diagonal_mm
    is_in_both = reference.any(axis=_SLICE_AXES, keepdims=True) & predicted.any(axis=_SLICE_AXES, keepdims=True)
    spread = replace(masks, reference=reference & is_in_both, predicted=predicted & is_in_both, index_to_mm=index_to_mm)
    forward, backward = (
        np.split(distances_mm, np.searchsorted(slices, range(1, len(reference))))
        for slices, distances_mm in _compute_surface_distances(spread, _SLICE_AXES)
    )
    per_slice = [
        _compute_scores(count_overlap(*planes), forward_mm, backward_mm, diagonal_mm)
        for *planes, forward_mm, backward_mm in zip(predicted, reference, forward, backward, strict=True)
    ]
    return average_metrics(per_slice, SCORES)


def compute_surface_dice(masks: ClassMasks, tolerance_mm: float) -> float:
    """Return the fraction of the two surfaces of `masks` that lies within `tolerance_mm` of the other."""
    counts = count_overlap(masks.predicted, masks.reference)
    if not counts[1:].all():
        return float(compute_dice_from_counts(counts))
    index = 0 if masks.axes == _SLICE_AXES else ...
    index_to_mm = masks.index_to_mm[:, list(masks.axes)]
    binary_masks = masks.reference[index], masks.predicted[index]
    ignored = None if masks.ignored is None else masks.ignored[index]
    surfaces = [compute_surface_elements(mask, index_to_mm, ignored) for mask in binary_masks]
    if not all(len(sizes) for _, sizes in surfaces):  # A scribble, as in `_extract_surfaces`.
        surfaces = [compute_surface_elements(mask, index_to_mm) for mask in binary_masks]
    limit_mm = tolerance_mm * (1 + _RELATIVE_ROUNDING) + _ABSOLUTE_ROUNDING_MM
    matched_size = sum(
        sizes[np.isfinite(compute_nearest_distances(points_mm, others_mm, limit_mm))].sum()
        for (points_mm, sizes), (others_mm, _) in itertools.permutations(surfaces)
    )
    return float(matched_size / sum(sizes.sum() for _, sizes in surfaces))


def average_metrics(all_metrics: list[Metrics], keys: tuple[str, ...]) -> Metrics:
    """Return the mean of each of `keys` over `all_metrics`. NaN is skipped, and returned only if no value remains."""
    valid_values = {key: [metrics[key] for metrics in all_metrics if not math.isnan(metrics[key])] for key in keys}
    return {key: sum(values) / len(values) if values else math.nan for key, values in valid_values.items()}


def pair_scores(first: np.ndarray, second: np.ndarray, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Make the values `first` and `second` of the score `key` comparable. They share their reference masks.

    Where only one is NaN, the reference lacks the class and only the other prediction has it. The correctly empty
    prediction then gets the perfect score, so that the false positive counts.
    """
    perfect_score = np.where(np.isnan(first) & np.isnan(second), np.nan, 0 if key in DISTANCES else 1)
    return np.where(np.isnan(first), perfect_score, first), np.where(np.isnan(second), perfect_score, second)
