"""Rasterize the closed contours of one structure in one plane, as DICOM PS3.3 C.8.8.6.3 defines them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gumpnet.imaging.dicom.sections import Section

# A vertex this close to another contour touches it. The margin covers coordinates that a file stores rounded.
_TOUCH_TOLERANCE_PX = 0.1


def rasterize_polygon(vertices: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return a mask of `shape` with the pixels whose centres are inside the polygon `vertices`.

    Drawing libraries would also include every pixel that the outline touches.
    """
    start, end = vertices.round(3), np.roll(vertices, -1, axis=0).round(3)
    # Sort the ends of each edge, so that the two edges of a keyhole channel cancel exactly.
    low, high = np.where(start[:, :1] < end[:, :1], [start, end], [end, start])
    first, last = (np.ceil(point[:, 0]).clip(0, shape[0]).astype(int) for point in (low, high))
    edges = np.repeat(np.arange(len(low)), last - first)
    rows = last[edges] + np.arange(len(edges)) - np.cumsum(last - first)[edges]
    fraction = (rows - low[edges, 0]) / (high - low)[edges, 0]
    columns = np.ceil(low[edges, 1] + fraction * (high - low)[edges, 1]).clip(0, shape[1]).astype(int)
    crossings = np.zeros((shape[0], shape[1] + 1), np.uint8)
    np.bitwise_xor.at(crossings, (rows, columns), 1)
    return np.bitwise_xor.accumulate(crossings, axis=1)[:, :-1].view(bool)


def rasterize_contours(polygons: Sequence[np.ndarray], is_xor: Sequence[bool], limits: np.ndarray) -> Section:
    """Combine `polygons` into a section that is clipped to `limits`, the first and the end pixel index of each axis.

    Those marked in `is_xor` are combined by XOR. The others are united, except that a nested one is a hole.
    """
    parts = []
    for vertices in polygons:
        start, end = np.array([np.floor(vertices.min(axis=0)), np.ceil(vertices.max(axis=0))]).clip(*limits).astype(int)
        parts.append(Section(start, rasterize_polygon(vertices - start, end - start)))
    section = Section.create_enclosing(parts)
    united = [index for index in range(len(parts)) if not is_xor[index]]
    for outer, holes in _find_holes([polygons[index] for index in united]).items():
        solid = parts[united[outer]]
        for hole in (parts[united[index]] for index in holes):
            solid.get_overlap(hole)[...] &= ~hole.get_overlap(solid)
        section.get_overlap(solid)[...] |= solid.binary_mask
    for index in np.flatnonzero(is_xor):
        section.get_overlap(parts[index])[...] ^= parts[index].binary_mask
    return section


def _find_holes(polygons: Sequence[np.ndarray]) -> dict[int, list[int]]:
    """Map the index of each outer contour or island in `polygons` to the indices of its holes."""
    nested_pairs = _find_nested_pairs(polygons)
    containers: list[list[int]] = [[] for _ in polygons]
    for outer, inner in nested_pairs:
        if (inner, outer) not in nested_pairs:  # Copies contain each other, and neither is a hole.
            containers[inner].append(outer)
    depths = [0] * len(polygons)
    holes: dict[int, list[int]] = {}
    for index in sorted(range(len(polygons)), key=lambda index: len(containers[index])):
        depths[index] = max((depths[outer] + 1 for outer in containers[index]), default=0)
        if depths[index] % 2 == 0:
            holes.setdefault(index, [])
        else:
            for outer in (outer for outer in containers[index] if depths[outer] == depths[index] - 1):
                holes.setdefault(outer, []).append(index)
    return holes


def _find_nested_pairs(polygons: Sequence[np.ndarray]) -> set[tuple[int, int]]:
    """Return the index pairs (outer, inner) of `polygons` for which the whole path of inner is within outer."""
    if not polygons[1:]:
        return set()
    import shapely

    ring_indices = np.repeat(range(len(polygons)), list(map(len, polygons)))
    rings: Any = shapely.linearrings(np.concatenate(polygons), indices=ring_indices)
    bounds = shapely.bounds(rings) + np.multiply(_TOUCH_TOLERANCE_PX, [-1, -1, 1, 1])
    pairs = shapely.STRtree(rings).query(shapely.box(*bounds.T), predicate="contains")
    outers, inners = pairs[:, pairs[0] != pairs[1]]
    if not len(outers):
        return set()
    # Test points along the path: overlay operations reject keyholes, which are not valid polygons.
    areas: Any = shapely.polygons(rings)
    shapely.prepare(areas[np.unique(outers)])
    sample_step_px = np.maximum(shapely.length(rings[inners]) / 256, 1)
    points, pair_indices = shapely.get_coordinates(shapely.segmentize(rings[inners], sample_step_px), return_index=True)
    is_inside = shapely.dwithin(areas[outers[pair_indices]], shapely.points(points), _TOUCH_TOLERANCE_PX)
    is_nested = np.bincount(pair_indices[~is_inside], minlength=len(outers)) == 0
    return set(zip(outers[is_nested].tolist(), inners[is_nested].tolist(), strict=True))
