"""Shaded views of meshes without a GPU or a display, rendered from point clouds that are denser than the pixels."""

from collections.abc import Mapping

import cv2
import numpy as np
import trimesh

from gumpnet.export.colours import get_class_rgb

_IMAGE_WIDTH_PX = 640
_MARGIN_PX = 8
_POINT_STEP_PX = 1.0
# The right and up vectors of each view in LPS, and the orientation letters at its left and right edges.
_VIEWS = {
    "From the front": ((1, 0, 0), (0, 0, 1), "RL"),
    "From behind": ((-1, 0, 0), (0, 0, 1), "LR"),
    "From the left": ((0, 1, 0), (0, 0, 1), "AP"),
    "From above": ((-1, 0, 0), (0, -1, 0), "LR"),
}
_LIGHT_DIRECTION = np.array([-0.3, 0.4, 0.866], np.float32)


def _sample_surface_points(mesh: trimesh.Trimesh, step_mm: float) -> np.ndarray:
    """Sample `mesh` about every `step_mm`, and return rows of a position and a normal.

    Thick slices produce narrow triangles, so each triangle is sampled along rays from its sharpest vertex.
    """
    corners = np.hstack([mesh.vertices, mesh.vertex_normals], dtype=np.float32)[mesh.faces]
    opposite_edges_mm = np.linalg.norm(corners[:, [1, 2, 0], :3] - corners[:, [2, 0, 1], :3], axis=2)
    order = opposite_edges_mm.argsort(axis=1)
    corners = np.take_along_axis(corners, order[..., None], axis=1)
    rays, _, steps = (np.take_along_axis(opposite_edges_mm, order, axis=1) // step_mm + 1).astype(int).T
    pattern_ids, points = rays * (steps.max() + 1) + steps, []
    for pattern_id, face_index in zip(*np.unique(pattern_ids, return_index=True), strict=True):
        counts = rays[face_index], steps[face_index]
        across, along = (np.indices(counts).reshape(2, -1).T / counts + np.divide(0.5, counts)).T
        weights = np.array([1 - along, along * across, along * (1 - across)], np.float32).T
        points.append((weights @ corners[pattern_ids == pattern_id]).reshape(-1, 6))
    return np.concatenate(points)


def render_shaded_views(mesh_by_class: Mapping[int, trimesh.Trimesh]) -> list[tuple[str, str, bytes]]:
    """Render `mesh_by_class` at one scale, and return the title, orientation letters and PNG of each view."""
    bounds_mm = np.concatenate([mesh.bounds for mesh in mesh_by_class.values()])
    low_mm, high_mm = bounds_mm.min(axis=0), bounds_mm.max(axis=0)
    pixel_mm = float((high_mm - low_mm).max()) / (_IMAGE_WIDTH_PX - 2 * _MARGIN_PX)
    clouds = [_sample_surface_points(mesh, _POINT_STEP_PX * pixel_mm) for mesh in mesh_by_class.values()]
    mesh_indices = np.repeat(np.arange(len(clouds), dtype=np.uint8), list(map(len, clouds)))
    positions_px, normals = np.split(np.concatenate(clouds), 2, axis=1)
    positions_px -= (low_mm + high_mm) / 2
    positions_px /= pixel_mm
    colours = np.array(list(map(get_class_rgb, mesh_by_class)))
    rows = int((high_mm - low_mm)[1:].max() / pixel_mm) + 2 * _MARGIN_PX

    def render_view(right: tuple[int, ...], up: tuple[int, ...]) -> bytes:
        to_view = np.array([right, up, np.cross(right, up)], np.float32)
        x, y, z = to_view @ positions_px.T
        pixels = (rows / 2 - y).astype(np.int32) * _IMAGE_WIDTH_PX + (x + _IMAGE_WIDTH_PX / 2).astype(np.int32)
        z_buffer = np.full(rows * _IMAGE_WIDTH_PX, -np.inf, np.float32)
        np.maximum.at(z_buffer, pixels, z)
        visible = np.flatnonzero(z == z_buffer[pixels])
        view_normals = trimesh.unitize(normals[visible] @ to_view.T)
        light = (0.25 + 0.75 * (view_normals @ _LIGHT_DIRECTION).clip(0)) * (0.92 + 0.16 * z[visible] / _IMAGE_WIDTH_PX)
        image = np.full((rows * _IMAGE_WIDTH_PX, 3), 255, np.uint8)
        image[pixels[visible]] = colours[mesh_indices[visible], ::-1] * light[:, None]
        # The median filter fills isolated pixels that no front-facing point covers.
        return cv2.imencode(".png", cv2.medianBlur(image.reshape(rows, _IMAGE_WIDTH_PX, 3), 3))[1].tobytes()

    return [(title, letters, render_view(right, up)) for title, (right, up, letters) in _VIEWS.items()]
