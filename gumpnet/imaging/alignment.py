"""Align a volume with another grid through world space, without interpolation."""

import itertools

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.imaging.volume import Grid, Volume

# Covers a header that is rounded to three decimals, but is too small to shift a voxel.
TOLERANCE_VOXELS = 0.4


def _create_mismatch_error(grid: Grid, target: Grid, cause: str) -> GumpError:
    def describe_grid(grid: Grid) -> str:
        spacing, origin = ([float(f"{mm:.6g}") for mm in v] for v in (grid.spacing_mm, grid.voxel_to_ras_mm[:3, 3]))
        return f"shape {list(grid.shape)}, spacing {spacing}, origin {origin}"

    return GumpError(
        f"it is not aligned with its image: {cause} ({describe_grid(grid)}; the image has {describe_grid(target)}). "
        "Resample it to the image's grid, or correct its header."
    )


def _get_corner_indices(grid: Grid) -> np.ndarray:
    return np.array([[*corner, 1] for corner in itertools.product(*((0, n - 1) for n in grid.shape))]).T


def matches_qform(grid: Grid, target: Grid) -> bool:
    """Return whether `grid` is `target` as ITK writes it back: the same shape, with the qform as its affine."""
    if target.qform_to_ras_mm is None or not grid.oriented or grid.shape != target.shape:
        return False
    corners = _get_corner_indices(grid)
    mapped_corners = np.linalg.solve(grid.voxel_to_ras_mm, target.qform_to_ras_mm) @ corners
    return bool(np.abs(mapped_corners - corners).max() <= TOLERANCE_VOXELS)


def align_to_grid(volume: Volume, target: Grid, *, allow_cropped: bool) -> np.ndarray:
    """Return the voxels of `volume` on the grid `target`, permuting and flipping axes as needed.

    With `allow_cropped`, `volume` may cover another region, provided that its nonzero voxels are inside `target`.
    """
    grid = volume.grid
    if (not target.oriented and grid.shape == target.shape) or matches_qform(grid, target):
        return volume.voxels
    if not (grid.oriented and target.oriented):
        raise _create_mismatch_error(grid, target, "one of the two headers has no orientation")
    transform = np.linalg.solve(target.voxel_to_ras_mm, grid.voxel_to_ras_mm)[:3]
    integer_transform = np.rint(transform).astype(int)
    corners = _get_corner_indices(grid)
    is_permutation = np.array_equal(integer_transform[:, :3] @ integer_transform[:, :3].T, np.eye(3))
    if not is_permutation or np.abs((transform - integer_transform) @ corners).max() > TOLERANCE_VOXELS:
        raise _create_mismatch_error(grid, target, "their voxels do not coincide")

    axes = np.abs(integer_transform[:, :3]).argmax(axis=1)
    steps = tuple(slice(None, None, step) for step in integer_transform[range(3), axes])
    voxels = volume.voxels.transpose(axes)[steps]
    offset = (integer_transform @ corners).min(axis=1)
    if voxels.shape == target.shape and not offset.any():
        return voxels
    if not allow_cropped:
        raise _create_mismatch_error(grid, target, "they cover different regions")
    low, high = np.clip(offset, 0, target.shape), np.clip(offset + voxels.shape, 0, target.shape)
    if (low >= high).any():
        raise _create_mismatch_error(grid, target, "they do not overlap")
    overlap = voxels[tuple(map(slice, low - offset, high - offset, strict=True))]
    if np.count_nonzero(overlap) < np.count_nonzero(voxels):
        raise _create_mismatch_error(grid, target, "some labelled voxels are outside the image")
    aligned = np.zeros(target.shape, voxels.dtype, order="F")
    aligned[tuple(map(slice, low, high, strict=True))] = overlap
    return aligned
