"""Convert the mask of a tilted or unevenly spaced series to grids that ITK-based programs can represent."""

import numpy as np

from gumpnet.imaging.dicom.volume import SeriesGeometry
from gumpnet.imaging.volume import Grid, Volume


def remove_shear(mask: Volume) -> Volume:
    """Return `mask` on orthogonal axes by shifting each plane. No voxel moves by more than half a pixel."""
    sheared, (*plane_shape, plane_count) = mask.grid.voxel_to_ras_mm, mask.grid.shape
    step_px = np.linalg.lstsq(sheared[:3, :2], sheared[:3, 2], rcond=None)[0]
    shifts_px = np.rint(np.outer(np.arange(plane_count), step_px)).astype(int)
    min_shift_px = shifts_px.min(axis=0)
    matrix = sheared.copy()
    matrix[:3, 2] -= sheared[:3, :2] @ step_px
    matrix[:3, 3] += sheared[:3, :2] @ min_shift_px
    grid = Grid((*(np.ptp(shifts_px, axis=0) + plane_shape).tolist(), plane_count), matrix)
    voxels = np.zeros(grid.shape, mask.voxels.dtype, order="F")
    for plane, (i, j) in enumerate(shifts_px - min_shift_px):
        voxels[i : i + plane_shape[0], j : j + plane_shape[1], plane] = mask.voxels[:, :, plane]
    return Volume(voxels, grid)


def select_slice_planes(mask: Volume, geometry: SeriesGeometry) -> Volume:
    """Return one plane of `mask` for each slice of `geometry`, on ITK's unsheared and evenly spaced grid."""
    grid, plane_count = geometry.grid, len(geometry.slices)
    matrix = grid.voxel_to_ras_mm if grid.qform_to_ras_mm is None else grid.qform_to_ras_mm
    stretch = np.diag([1, 1, (grid.shape[2] - 1) / (plane_count - 1), 1])
    return Volume(mask.voxels.T[geometry.plane_indices].T, Grid((*grid.shape[:2], plane_count), matrix @ stretch))
