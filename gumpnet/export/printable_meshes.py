"""Meshes for 3D printing and surgical planning: filled, interpolated across thick slices, simplified and mirrored."""

from typing import cast

import cc3d
import cv2
import manifold3d
import numpy as np
import trimesh
from scipy import ndimage
from scipy.spatial import KDTree

from gumpnet.errors import GumpError
from gumpnet.export.meshes import compute_smooth_phi, extract_surface_mesh
from gumpnet.initialization.level_sets import compute_mask_distance_px

MIN_SHELL_VOLUME_MM3 = 100.0
_MIN_ANISOTROPY = 1.5
_MAX_VOXELS = 30_000_000
_ICP_POINT_COUNT = 3000
_MAX_SIMPLIFICATIONS = 40


def build_printable_mesh(binary_mask: np.ndarray, voxel_to_ras_mm: np.ndarray) -> trimesh.Trimesh:
    """Build a mesh of `binary_mask` without cavities or small shells, interpolating between thick slices."""
    spacing_mm = np.linalg.norm(voxel_to_ras_mm[:3, :3], axis=0)
    solid, axis = fill_cavities(binary_mask), int(spacing_mm.argmax())
    anisotropy = spacing_mm[axis] / np.median(spacing_mm)
    factor = min(round(anisotropy), _MAX_VOXELS // solid.size)
    if anisotropy < _MIN_ANISOTROPY or factor < 2:
        return _keep_outer_shells(extract_surface_mesh(solid, compute_smooth_phi(solid), voxel_to_ras_mm))
    distance_px = _interpolate_slices(solid, axis, factor)
    fine_to_voxel = np.eye(4)
    fine_to_voxel[axis, [axis, 3]] = 1 / factor, 0.5 / factor - 1.5  # One empty slice was prepended.
    phi = ndimage.gaussian_filter(distance_px, 1.2, mode="nearest", radius=3) / 2
    return _keep_outer_shells(extract_surface_mesh(distance_px < 0, phi, voxel_to_ras_mm @ fine_to_voxel))


def fill_cavities(binary_mask: np.ndarray) -> np.ndarray:
    """Return `binary_mask` with its enclosed background regions filled."""
    background_ids = cc3d.connected_components(np.pad(~binary_mask, 1, constant_values=True), connectivity=6)
    return background_ids[1:-1, 1:-1, 1:-1] != background_ids[0, 0, 0]


def _interpolate_slices(binary_mask: np.ndarray, axis: int, factor: int) -> np.ndarray:
    """Upsample the per-slice signed distance along `axis` by `factor`, so that contours blend between slices."""
    stack = np.pad(np.moveaxis(binary_mask, axis, 0), 1)
    distance_px = np.stack([compute_mask_distance_px(np.ascontiguousarray(plane)) for plane in stack])
    # An empty slice has no signed distance. These values close the surface halfway to it.
    is_filled = stack.any(axis=(1, 2))
    filled = np.flatnonzero(is_filled)
    for empty in np.flatnonzero(~is_filled):
        distance_px[empty] = np.abs(distance_px[filled[np.abs(filled - empty).argmin()]])
    distance_px = distance_px[:, 1:-1, 1:-1].clip(-4 * factor, 4 * factor)
    columns = distance_px.reshape(len(stack), -1)
    fine = cv2.resize(columns, (columns.shape[1], len(stack) * factor), interpolation=cv2.INTER_CUBIC)
    return np.moveaxis(fine.reshape(-1, *distance_px.shape[1:]), 0, axis)


def _to_manifold(mesh: trimesh.Trimesh) -> manifold3d.Manifold:
    return manifold3d.Manifold(manifold3d.Mesh(np.array(mesh.vertices, np.float32), np.array(mesh.faces, np.uint32)))


def _to_trimesh(solid: manifold3d.Manifold) -> trimesh.Trimesh:
    mesh = solid.to_mesh()
    return trimesh.Trimesh(mesh.vert_properties, mesh.tri_verts, process=False)


def _keep_outer_shells(mesh: trimesh.Trimesh) -> trimesh.Trimesh:
    """Keep the largest shell and those of at least MIN_SHELL_VOLUME_MM3. A cavity's shell has a negative volume."""
    largest, *others = sorted(_to_manifold(mesh).decompose(), key=lambda shell: -shell.volume())
    retained = [largest, *(shell for shell in others if shell.volume() >= MIN_SHELL_VOLUME_MM3)]
    return cast(trimesh.Trimesh, trimesh.util.concatenate(list(map(_to_trimesh, retained))))


def simplify_mesh(mesh: trimesh.Trimesh, max_triangles: int) -> trimesh.Trimesh:
    """Simplify `mesh` to at most `max_triangles` triangles.

    Decimation to a target count may leave holes, so the tolerance is increased until the count is low enough.
    """
    if len(mesh.faces) <= max_triangles:
        return mesh
    solid = _to_manifold(mesh)
    tolerance_mm = 0.045 * np.sqrt(2 * mesh.area / len(mesh.faces)) * len(mesh.faces) / max_triangles
    for _ in range(_MAX_SIMPLIFICATIONS):
        solid = solid.simplify(tolerance_mm)
        if 0 < solid.num_tri() <= max_triangles and solid.volume() > mesh.volume / 2:
            return _to_trimesh(solid)
        tolerance_mm *= np.clip(solid.num_tri() / max_triangles, 1.3, 2)
    raise GumpError(f"{max_triangles} triangles are too few for its shape. Increase --max-triangles.")


def mirror_mesh(mesh: trimesh.Trimesh, contralateral: trimesh.Trimesh | None, centre_x_mm: float) -> trimesh.Trimesh:
    """Reflect `mesh` in the plane x = `centre_x_mm`, and register it rigidly to `contralateral` if that is given."""
    reflection = np.diag([-1.0, 1, 1, 1])
    reflection[0, 3] = 2 * centre_x_mm
    mirrored = mesh.copy().apply_transform(reflection)
    if contralateral is None:
        return mirrored
    mirrored.apply_translation(contralateral.centroid - mirrored.centroid)
    # ICP from the contralateral mesh, which may be incomplete. Trimming the worst matches excludes displaced fragments.
    points, tree = trimesh.sample.sample_surface(contralateral, _ICP_POINT_COUNT, seed=0)[0], KDTree(mirrored.vertices)
    to_mirrored = np.eye(4)
    for _ in range(60):
        distances_mm, nearest = tree.query(trimesh.transform_points(points, to_mirrored))
        is_inlier = distances_mm <= np.quantile(distances_mm, 0.8)
        pairs = points[is_inlier], tree.data[nearest[is_inlier]]
        to_mirrored = trimesh.registration.procrustes(*pairs, reflection=False, scale=False, return_cost=False)
    return mirrored.apply_transform(np.linalg.inv(to_mirrored))
