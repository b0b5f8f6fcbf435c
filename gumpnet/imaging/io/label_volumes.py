"""Convert the contents of mask files to one integer label for each voxel."""

from collections.abc import Callable, Iterable

import numpy as np

from gumpnet.errors import GumpError

MAX_LABEL_VALUE = 65535
_INTEGER_TOLERANCE = 0.01


def to_integer_labels(voxels: np.ndarray) -> np.ndarray:
    """Return `voxels` as the smallest unsigned integer type. Raise GumpError if a value is not a valid label."""
    if voxels.dtype == np.uint8:
        return voxels
    min_value, max_value = voxels.min(), voxels.max()
    if not -0.5 < min_value <= max_value < MAX_LABEL_VALUE + 0.5:
        raise GumpError(
            f"its values range from {min_value:g} to {max_value:g}; labels must be from 0 to {MAX_LABEL_VALUE}."
        )
    labels = np.empty(voxels.shape, np.min_scalar_type(round(float(max_value))), order="F")
    for target, plane in zip(labels.T, voxels.T, strict=True):
        target[:] = np.rint(plane) if plane.dtype.kind == "f" else plane
        if plane.dtype.kind == "f" and (error := np.abs(plane - target)).max() > _INTEGER_TOLERANCE:
            raise GumpError(
                f"it contains {plane.flat[error.argmax()]:g}, which is not an integer. Resample labels with "
                "nearest-neighbour interpolation."
            )
    return labels


def merge_segments(
    segments: Iterable[tuple[str, np.ndarray]], shape: tuple[int, ...], get_value: Callable[[str], int | None]
) -> np.ndarray:
    """Merge `segments`, pairs of name and binary mask, into a label array of `shape` with values from `get_value`.

    Empty segments are ignored, whatever their names.
    """
    segment_ids = np.zeros(shape, np.uint16, order="F")
    names: list[str] = []
    overlaps = []
    for name, binary_mask in segments:
        if binary_mask.any():
            previous = [names[other - 1] for other in np.unique(segment_ids.T[binary_mask.T]) if other]
            overlaps += [f'"{other}" and "{name}"' for other in previous if get_value(other) != (get_value(name) or 0)]
            names.append(name)
            segment_ids.T[binary_mask.T] = len(names)
    if overlaps:
        raise GumpError(
            f"segments overlap: {'; '.join(overlaps[:10])}. Assign each voxel to one, or select with --structures."
        )
    if unknown := [f'"{name}"' for name in names if get_value(name) is None]:
        raise GumpError(
            f"the segments {', '.join(unknown)} match no label by name. "
            "Rename, declare or remove them, or select with --structures."
        )
    values = np.array([0, *map(get_value, names)])
    return values.astype(np.min_scalar_type(values.max()))[segment_ids.T].T
