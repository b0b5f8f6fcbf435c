"""Connected components of a binary mask, with 26-connectivity."""

import cc3d
import numpy as np

from gumpnet.imaging.volume import find_nonzero_extent


def crop_to_nonzero(binary_mask: np.ndarray) -> tuple[tuple[slice, ...], np.ndarray] | None:
    """Return the extent of `binary_mask` and a contiguous crop, which is much faster to search, or None if empty."""
    extent = find_nonzero_extent(binary_mask)
    return (extent, binary_mask[extent].copy(order="K")) if extent else None


def expand_extent(extent: tuple[slice, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Return `extent` with a margin of one voxel wherever an array of `shape` allows it."""
    return tuple(slice(max(s.start - 1, 0), min(s.stop + 1, size)) for s, size in zip(extent, shape, strict=True))


def label_components(binary_mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the component ID of each voxel of `binary_mask`, counting from 1, and the number of components."""
    # For a boolean array, cc3d 4.1 reserves too few labels for some lattices of isolated voxels.
    values = binary_mask.view(np.uint8) if binary_mask.dtype == bool else binary_mask
    component_ids, component_count = cc3d.connected_components(values, connectivity=26, return_N=True)
    return component_ids, component_count


def label_foreground_voxels(binary_mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the component IDs of the nonzero voxels of `binary_mask` in Fortran order, and the component count.

    Each run of empty planes is collapsed to one plane, so a distant small component adds no cost.
    """
    voxels = binary_mask.T
    for axis in range(voxels.ndim):
        is_nonempty = voxels.any(axis=tuple(set(range(voxels.ndim)) - {axis}))
        if not is_nonempty.all():
            voxels = voxels.compress(is_nonempty | np.roll(is_nonempty, 1), axis)
    component_ids, component_count = label_components(voxels.T)
    return component_ids.T[voxels], component_count
