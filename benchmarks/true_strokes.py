"""The strokes and lassos of a simulated user, derived from the reference mask."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage.graph import MCP_Geometric
from skimage.measure import find_contours
from skimage.morphology import skeletonize

from gumpnet.imaging.orientation import PLANE_ACROSS_AXIS, CanonicalOrientation, Plane
from gumpnet.imaging.volume import Grid, find_nonzero_extent

_IN_PLANE_CONNECTIVITY = np.pad(np.ones((1, 3, 3), bool), [(1, 1), (0, 0), (0, 0)])


@dataclass(frozen=True)
class SimulatedStroke:
    plane: Plane
    index: int
    erase: bool
    points: list[list[float]]
    radius_mm: float


def simulate_stroke(predicted: np.ndarray, reference: np.ndarray, grid: Grid, planes=PLANE_ACROSS_AXIS, width=0.5):
    """Return a stroke along the centreline of the largest 2D error component, with `width` times its radius."""
    best, missing, extra = None, reference > predicted, predicted > reference
    for plane in planes:
        orientation = CanonicalOrientation.from_grid(grid, plane)
        for erase, errors in ((False, missing), (True, extra)):
            stack, pixel_mm = orientation.get_view(errors), orientation.spacing_mm[1:]
            if extent := find_nonzero_extent(stack):
                # A user would not correct a rim that is one pixel thin.
                components, count = ndimage.label(
                    ndimage.binary_opening(stack[extent], np.ones((1, 2, 2))), _IN_PLANE_CONNECTIVITY
                )
                areas_mm2 = np.bincount(components.ravel())[1:] * np.prod(pixel_mm)
                if count and (best is None or areas_mm2.max() > best[0]):
                    best = areas_mm2.max(), plane, erase, pixel_mm, extent, components == areas_mm2.argmax() + 1
    if best is None:
        return None
    _, plane, erase, pixel_mm, extent, component = best
    slice_index = int(component.any(axis=(1, 2)).argmax())
    depth_mm = ndimage.distance_transform_edt(np.pad(component[slice_index], 1), pixel_mm)[1:-1, 1:-1]
    path = _find_longest_path(depth_mm > width * depth_mm.max()) + np.array([extent[1].start, extent[2].start])
    points = (np.r_[path[:-1:2], path[-1:]][:, ::-1] + 0.5).tolist()
    return SimulatedStroke(plane, extent[0].start + slice_index, erase, points, float(width * depth_mm.max()))


def _find_longest_path(core: np.ndarray) -> np.ndarray:
    components = ndimage.label(core, np.ones((3, 3)))[0]
    skeleton = skeletonize(components == np.bincount(components.ravel())[1:].argmax() + 1)
    end = np.argwhere(skeleton)[0]
    for _ in range(2):
        search = MCP_Geometric(np.where(skeleton, 1.0, np.inf))
        lengths = search.find_costs([end])[0]
        end = np.unravel_index(np.where(skeleton, lengths, -1).argmax(), core.shape)
    return np.array(search.traceback(end))


def trace_lassos(reference: np.ndarray) -> Iterator[tuple[bool, list[list[float]]]]:
    """Yield (erase, points) for each contour of the slice `reference`: outer contours first, then their holes."""
    lines = [line[:, ::-1] - 0.5 for line in find_contours(np.pad(reference, 1), 0.5)]
    areas = [np.sum(x[:-1] * y[1:] - x[1:] * y[:-1]) for x, y in (line.T for line in lines)]
    for area, line in sorted(zip(areas, lines, strict=True), key=lambda pair: -abs(pair[0])):
        yield bool(area * max(areas, key=abs) < 0), line.tolist()
