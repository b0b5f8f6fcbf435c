"""Remove small components, but never a second limb (too large) or a displaced fragment (too near and too thick)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gumpnet.config.plans import PostprocessingPlan
from gumpnet.data.labels import Labels
from gumpnet.imaging.components import crop_to_nonzero, label_foreground_voxels
from gumpnet.imaging.orientation import CanonicalOrientation, Plane
from gumpnet.imaging.surface import compute_nearest_distances, extract_surface, find_nonzero_indices
from gumpnet.imaging.volume import Grid, Volume, find_nonzero_extent, offset_extent, touches_edge


@dataclass(frozen=True)
class RemovedComponent:
    """A connected component that post-processing removed."""

    class_name: str
    volume_ml: float
    centre_voxel: tuple[int, ...]


def remove_small_components(
    mask: Volume,
    labels: Labels,
    rules: Mapping[str, PostprocessingPlan],
    plane: Plane,
    protected: Mapping[int, np.ndarray] | None = None,
) -> list[RemovedComponent]:
    """Remove components by `rules` from `mask`, which holds label indices, in place.

    `protected` marks the user's slices by class index, in any shape that broadcasts to that of `mask`. A component
    that intersects them is retained entirely.
    """
    if not rules or not (foreground := find_nonzero_extent(mask.voxels)):
        return []
    origin = np.array([bounds.start for bounds in foreground])
    axis = CanonicalOrientation.from_grid(mask.grid, plane).stored_axes[0]

    def process_class(name: str) -> list[RemovedComponent]:
        index = labels.names.index(name)
        class_protected = (
            np.broadcast_to(protected[index], mask.grid.shape)[foreground] if protected and index in protected else None
        )
        removed = _remove_from_class(
            mask.voxels[foreground], index + 1, mask.grid, axis, foreground, rules[name], class_protected
        )
        return [
            RemovedComponent(name, ml, tuple(np.rint(origin + centre).astype(int).tolist())) for ml, centre in removed
        ]

    return [component for name in rules for component in process_class(name)]


def _remove_from_class(
    label_indices: np.ndarray,
    label_index: int,
    grid: Grid,
    axis: int,
    foreground: tuple[slice, ...],
    rule: PostprocessingPlan,
    protected: np.ndarray | None,
) -> list[tuple[float, np.ndarray]]:
    """Return the volume (mL) and centre of each component removed from `label_indices`, the crop `foreground`."""
    if not (cropped := crop_to_nonzero(label_indices == label_index)):
        return []
    extent, binary_mask = cropped
    component_ids, component_count = label_foreground_voxels(binary_mask)
    origin = np.array([bounds.start for bounds in extent])
    volumes_ml = np.bincount(component_ids) * grid.voxel_mm3 / 1000
    is_retained = (volumes_ml >= rule.smaller_than_ml) | (volumes_ml == volumes_ml.max())
    if volumes_ml.sum() < rule.alone_under_ml and not touches_edge(offset_extent(extent, foreground), grid.shape):
        is_retained[:] = False
    if protected is not None:
        is_retained[component_ids[protected[extent].T[binary_mask.T]]] = True
    is_retained[0] = False
    if is_retained[1:].all():
        return []
    is_candidate = ~is_retained[component_ids]
    flat_indices = np.flatnonzero(binary_mask.T)[is_candidate]
    points, component_ids = (
        np.column_stack(np.unravel_index(flat_indices, binary_mask.shape, "F")),
        component_ids[is_candidate],
    )
    binary_mask[tuple(points.T)] = False
    first, last = np.full(component_count + 1, binary_mask.shape[axis]), np.zeros(component_count + 1, int)
    np.minimum.at(first, component_ids, points[:, axis])
    np.maximum.at(last, component_ids, points[:, axis] + 1)
    offset = foreground[axis].start + origin[axis]
    is_truncated = (first + offset == 0) | (last + offset == grid.shape[axis])  # Its true thickness is unknown.
    may_be_fragment = (is_truncated | ((last - first) * grid.spacing_mm[axis] >= rule.thinner_than_mm))[component_ids]
    is_retained[
        _find_nearby_components(points[may_be_fragment], component_ids[may_be_fragment], binary_mask, grid, rule)
    ] = True
    points, component_ids = points[~is_retained[component_ids]] + origin, component_ids[~is_retained[component_ids]]
    label_indices[tuple(points.T)] = 0
    removed, sizes = np.unique(component_ids, return_counts=True)
    centres = np.column_stack(
        [np.bincount(component_ids, coordinates, component_count + 1)[removed] / sizes for coordinates in points.T]
    )
    return list(zip(volumes_ml[removed].tolist(), centres, strict=True))


def _find_nearby_components(
    points: np.ndarray, component_ids: np.ndarray, retained_mask: np.ndarray, grid: Grid, rule: PostprocessingPlan
) -> np.ndarray:
    """Return the ids of the components near `retained_mask`. A small box around one voxel decides most of them."""
    radius = (rule.farther_than_mm / 3 / grid.spacing_mm).astype(int)
    unique_ids, first_indices = np.unique(component_ids, return_index=True)
    boxes = (
        tuple(map(slice, np.maximum(point - radius, 0), point + radius + 1, strict=True))
        for point in points[first_indices]
    )
    nearby_ids = unique_ids[np.array([retained_mask[box].any() for box in boxes], bool)]
    if (is_undecided := ~np.isin(component_ids, nearby_ids)).any() and (cropped := crop_to_nonzero(retained_mask)):
        targets_mm = grid.to_ras_mm(
            find_nonzero_indices(extract_surface(cropped[1])) + np.array([bounds.start for bounds in cropped[0]])
        )
        distances_mm = compute_nearest_distances(grid.to_ras_mm(points[is_undecided]), targets_mm, rule.farther_than_mm)
        nearby_ids = np.r_[nearby_ids, component_ids[is_undecided][np.isfinite(distances_mm)]]
    return nearby_ids
