"""The data about a case that is sent to the page."""

from contextlib import suppress
from typing import Any

import numpy as np

from gumpnet.data.metadata import DatasetMetadata
from gumpnet.errors import GumpError
from gumpnet.files import read_json
from gumpnet.imaging.intensity import compute_percentile_window, is_in_hounsfield_units
from gumpnet.imaging.orientation import AXIS_CODES, PLANE_ACROSS_AXIS, CanonicalOrientation
from gumpnet.imaging.units import PHYSICAL_UNITS, get_units
from gumpnet.imaging.volume import Volume, find_nonzero_extent
from gumpnet.review.state import CaseReview
from gumpnet.review.uncertain_slices import list_uncertain_ranges
from gumpnet.review.worklist import get_case_state

_OPPOSITE_AXIS_CODE: dict[str, str] = dict(zip("LRAPSI", "RLPAIS", strict=True))
_SOFT_TISSUE_HU, _BELOW_FAT_HU = (-160.0, 240.0), -250.0


def get_overview(review: CaseReview) -> dict[str, Any]:
    """Return the geometry and channels of `review`, which edits do not change, and the initial cursor position."""
    model, planes = review.project.model, {}
    for plane in PLANE_ACROSS_AXIS[::-1]:
        orientation, (_, down, right) = CanonicalOrientation.from_grid(review.grid, plane), tuple(AXIS_CODES[plane])
        letters = _OPPOSITE_AXIS_CODE[right] + right + _OPPOSITE_AXIS_CODE[down] + down
        if min(orientation.shape[1:]) > 1 or plane == review.journal.plane:
            planes[plane] = {
                "shape": orientation.shape,
                "spacingMm": orientation.spacing_mm,
                "storedAxes": orientation.stored_axes,
                "flipped": orientation.flipped,
                "letters": letters if review.grid.oriented else "",
            }
    plans = model.metadata.configuration.channels if model else None
    names = [plan.name for plan in plans] if plans else _infer_channel_names(review)
    channels = [
        _describe_channel(volume, names[n], plans[n].window_hu if plans else None)
        for n, volume in enumerate(review.channels)
    ]
    return {
        "name": review.case.name,
        "planes": planes,
        "mainPlane": review.journal.plane,
        "channels": channels,
        "voxelToRasMm": review.grid.voxel_to_ras_mm[:3].tolist() if review.grid.oriented else None,
        "hasSpacing": get_units(review.grid) == PHYSICAL_UNITS,
        "centre": _find_initial_cursor(review),
    }


def _find_initial_cursor(review: CaseReview) -> list[int]:
    """Return the most central labelled voxel of the mask's middle slice, so that every plane shows the mask."""
    label_indices, orientation = review.layers.label_indices, review.orientation
    extent = find_nonzero_extent(label_indices) or [slice(0, size) for size in review.grid.shape]
    cursor = orientation.from_stored(np.array([(span.start + span.stop) // 2 for span in extent]))
    if len(pixels := np.argwhere(orientation.get_view(label_indices)[cursor[0]])):
        cursor[1:] = pixels[np.square(pixels - cursor[1:]).sum(axis=1).argmin()]
    return orientation.to_stored(cursor).tolist()


def _infer_channel_names(review: CaseReview) -> list[str]:
    """Return the channel names in the dataset.json of the scan's dataset, or else name its colours or its files."""
    case = review.case
    with suppress(GumpError, OSError):
        name_by_index = read_json(case.source_path.parent.parent / "dataset.json", DatasetMetadata).channel_names
        if len(name_by_index) == len(review.channels):
            return [name for _, name in sorted(name_by_index.items())]
    if case.colour_count > 1:
        return ["red", "green", "blue", "alpha"][: case.colour_count]
    return [source.name for source in case.channels]


def _describe_channel(volume: Volume, name: str, window_hu: tuple[float, float] | None) -> dict[str, Any]:
    is_ct = window_hu is not None or is_in_hounsfield_units(volume.voxels)
    if window_hu:
        window = min(window_hu[0], _BELOW_FAT_HU), window_hu[1]
    else:
        window = _SOFT_TISSUE_HU if is_ct else compute_percentile_window(volume.voxels, (0.5, 99.5))
    return {"name": name, "isCt": is_ct, "window": window}


def get_status(review: CaseReview) -> dict[str, Any]:
    """Return the state of `review` that edits, saving and approval change."""
    journal, present_classes = review.journal, set().union(*review.classes_by_slice)
    record = None if journal.unsaved_steps else review.output.read_intact_record()
    return {
        "state": get_case_state(review.mask_file, journal),
        "hasUnsaved": bool(journal.unsaved_steps),
        "doubts": list_uncertain_ranges(review),
        "edited": sorted({index for step in journal.steps for index in step.slices}),
        "approved": sorted(review.approved_slices),
        "missing": [name for index, name in enumerate(review.labels.names) if index not in present_classes],
        "warnings": [m.warning for m in record.measurements if m.warning] if record else [],
    }
