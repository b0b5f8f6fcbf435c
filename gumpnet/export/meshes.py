"""Watertight, smooth surface meshes, extracted from level sets with subvoxel accuracy."""

import numpy as np
import trimesh
from scipy import ndimage, sparse
from skimage.measure import marching_cubes

from gumpnet.imaging.volume import LPS_TO_RAS

# 3D Slicer reads the coordinate system from this header.
_STL_HEADER = b"gumpnet surface in mm. SPACE=LPS".ljust(80)
_SMOOTHING_ITERATIONS = 6
# Keeps vertices off voxel centres, where they would coincide and leave holes in readers that merge duplicates.
_MIN_ABS_PHI = 0.05
_VOLUME_TOLERANCE = 0.01


def compute_smooth_phi(binary_mask: np.ndarray) -> np.ndarray:
    """Approximate a level set for a `binary_mask` that has none."""
    return 1 - 2 * ndimage.gaussian_filter(binary_mask.astype(np.float32), 0.8, mode="nearest", radius=2)


def extract_surface_mesh(binary_mask: np.ndarray, phi: np.ndarray, voxel_to_ras_mm: np.ndarray) -> trimesh.Trimesh:
    """Extract the surface of `binary_mask` in LPS millimetres, refined by `phi`, which ranges from -1 to 1.

    The mask determines the sign of `phi`, because it reflects overlap resolution and post-processing.
    """
    field = np.where(binary_mask, phi.clip(-1, -_MIN_ABS_PHI), phi.clip(_MIN_ABS_PHI, 1))
    vertices, faces, _, _ = marching_cubes(np.pad(field, 1, constant_values=1), 0)
    mesh = trimesh.Trimesh(vertices - 1.0, faces, process=False, validate=False)
    if _compute_signed_volume(mesh) < 0:
        mesh.invert()
    _smooth_mesh(mesh)
    _restore_volume(mesh, float(np.count_nonzero(binary_mask)))
    return mesh.apply_transform(LPS_TO_RAS @ voxel_to_ras_mm).copy()  # Drops the large edge cache.


def _compute_signed_volume(mesh: trimesh.Trimesh) -> float:
    first, second, third = np.asarray(mesh.vertices)[np.asarray(mesh.faces).T]
    return float(np.vdot(first, np.cross(second, third)) / 6)


def _smooth_mesh(mesh: trimesh.Trimesh) -> None:
    """Apply Taubin smoothing, which removes staircase artifacts with little shrinkage."""
    neighbours = sparse.csr_array(mesh.edges_sparse, dtype=float)
    mean_of_neighbours = sparse.diags_array(1 / neighbours.sum(axis=1)) @ neighbours
    trimesh.smoothing.filter_taubin(mesh, 0.5, 0.53, 2 * _SMOOTHING_ITERATIONS, mean_of_neighbours.tocsr())


def _restore_volume(mesh: trimesh.Trimesh, voxel_count: float) -> None:
    """Offset `mesh` along its normals to enclose `voxel_count`, since thin or small structures lose volume."""
    for _ in range(20):
        volume_deficit = voxel_count - _compute_signed_volume(mesh)
        if abs(volume_deficit) <= _VOLUME_TOLERANCE * voxel_count:
            return
        mesh.vertices = mesh.vertices + mesh.vertex_normals * np.clip(volume_deficit / mesh.area, -0.1, 0.1)


def serialize_stl(mesh: trimesh.Trimesh) -> bytes:
    """Serialize `mesh` as binary STL whose header declares LPS coordinates."""
    return _STL_HEADER + trimesh.exchange.stl.export_stl(mesh)[len(_STL_HEADER) :]
