"""The triangle mesh that the page's 3D view renders."""

import numpy as np
from scipy import ndimage

from gumpnet.data.labels import IGNORED
from gumpnet.export.meshes import compute_smooth_phi, extract_surface_mesh
from gumpnet.imaging.volume import LPS_TO_RAS, Grid, find_nonzero_extent

# The page rasterizes in software, so the triangle count must stay bounded.
_MAX_GRID_SIZE = 128
_PADDING = 2


def serialize_surface(label_indices: np.ndarray, grid: Grid) -> bytes:
    """Serialize the surfaces of `label_indices` as a uint32 vertex count, float32 vertices and uint32 triangles.

    A vertex has 10 values: a voxel just inside the surface (3), RAS position (3), RAS normal (3) and label index.
    """
    vertices, triangles = [np.empty((0, 10))], [np.empty((0, 3), int)]
    if extent := find_nonzero_extent(label_indices):
        step_mm = np.max(label_indices[extent].shape * grid.spacing_mm) / _MAX_GRID_SIZE
        strides = np.ceil(step_mm / grid.spacing_mm).astype(int)
        coarse = _downsample_labels(label_indices[extent], strides)
        to_ras_normal = np.linalg.inv(grid.voxel_to_ras_mm[:3, :3] * strides)
        for label_index, box in enumerate(ndimage.find_objects(coarse), 1):
            if box is None:
                continue
            binary_mask = np.pad(coarse[box] == label_index, _PADDING)
            # LPS_TO_RAS is its own inverse, so the mesh is in indices of `binary_mask`.
            mesh = extract_surface_mesh(binary_mask, compute_smooth_phi(binary_mask), LPS_TO_RAS)
            index_normals = _compute_normals(np.asarray(mesh.vertices), np.asarray(mesh.faces))
            origin = np.array([span.start - _PADDING for span in box]) * strides + [span.start for span in extent]
            voxels = mesh.vertices * strides + origin + (strides - 1) / 2
            inner_voxels = np.rint(voxels - index_normals * strides).clip(0, np.array(grid.shape) - 1)
            normals = _normalize_rows(index_normals @ to_ras_normal)
            triangles.append(mesh.faces + sum(map(len, vertices)))
            labels = np.full(len(voxels), label_index)
            vertices.append(np.column_stack([inner_voxels, grid.to_ras_mm(voxels), normals, labels]))
    rows = np.concatenate(vertices).astype("<f4")
    return len(rows).to_bytes(4, "little") + rows.tobytes() + np.concatenate(triangles).astype("<u4").tobytes()


def _downsample_labels(label_indices: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """Take the maximum of each block of `strides`, so that small components and thin walls remain visible."""
    coarse = np.where(label_indices == IGNORED, np.uint8(0), label_indices)
    for axis in (2, 1, 0):
        planes, stride = np.moveaxis(coarse, axis, 0), strides[axis]
        maxima = planes[::stride].copy(order="K")
        for offset in range(1, stride):
            others = planes[offset::stride]
            np.maximum(maxima[: len(others)], others, out=maxima[: len(others)])
        coarse = np.moveaxis(maxima, 0, axis)
    return coarse


def _compute_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return unit vertex normals, averaged over a few rings of `faces` so that the shading shows no terraces."""
    first, second, third = vertices[faces.T]
    face_normals, corners = np.cross(second - first, third - first), faces.ravel()
    for _ in range(4):
        sums = [np.bincount(corners, np.repeat(values, 3), len(vertices)) for values in face_normals.T]
        normals = _normalize_rows(np.column_stack(sums))
        face_normals = normals[faces].sum(axis=1)
    return normals


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)
