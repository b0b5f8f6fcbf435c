"""The marching-cubes surface of a 2D or 3D mask, as one weighted element for each cell between voxels."""

import itertools
from functools import lru_cache

import numpy as np

from gumpnet.imaging.surface import find_nonzero_indices


@lru_cache(512)
def _get_element_vertices(code: int, dimension_count: int) -> np.ndarray:
    """Return the marching-cubes triangles (lines in 2D) of a cell whose foreground corners are the bits of `code`."""
    from skimage.measure import find_contours, marching_cubes

    cell = (code >> np.arange(2**dimension_count) & 1).reshape((2,) * dimension_count)
    if cell.min() == cell.max():
        return np.empty((0, dimension_count, dimension_count))
    if dimension_count == 2:
        return np.array(find_contours(cell, 0.5))
    vertices, faces, _, _ = marching_cubes(1 - cell if cell.sum() > 4 else cell, 0.5, method="lorensen")
    return vertices[faces]


def _compute_cell_codes(binary_mask: np.ndarray) -> np.ndarray:
    padded, codes = np.pad(binary_mask, 1).view(np.uint8), np.zeros(np.add(binary_mask.shape, 1), np.uint8)
    for bit, corner in enumerate(itertools.product((0, 1), repeat=binary_mask.ndim)):
        codes |= padded[tuple(map(slice, corner, np.add(corner, codes.shape), strict=True))] << bit
    return codes


def compute_surface_elements(
    binary_mask: np.ndarray, index_to_mm: np.ndarray, ignored: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the position and the area (length in 2D) of the surface of `binary_mask` in each cell that it crosses.

    Cells whose background corners are all `ignored` are omitted.
    """
    sizes = np.zeros(2**2**binary_mask.ndim)
    for code in range(len(sizes)):
        edges_mm = np.diff(_get_element_vertices(code, binary_mask.ndim), axis=1) @ index_to_mm.T
        spans = np.cross(edges_mm[:, 0], edges_mm[:, 1]) / 2 if binary_mask.ndim == 3 else edges_mm[:, 0]
        sizes[code] = np.linalg.norm(spans, axis=1).sum()
    codes = _compute_cell_codes(binary_mask)
    covered_codes = codes if ignored is None else _compute_cell_codes(binary_mask | ignored)
    cells = find_nonzero_indices((codes > 0) & (covered_codes < len(sizes) - 1))
    return cells @ index_to_mm.T, sizes[codes[tuple(cells.T)]]
