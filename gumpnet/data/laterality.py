"""Check that each class lies on the side that its name states."""

from collections.abc import Mapping, Sequence

import numpy as np

from gumpnet.data.labels import Labels
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.volume import Volume, find_nonzero_extent

# A scan this wide shows both halves of the body, so its centre is near the midline.
_WHOLE_BODY_WIDTH_MM = 300.0
_MIDLINE_TOLERANCE_MM = 20.0
_REMEDY = "Swap the names or values, or correct the scan's orientation."


def find_side_errors(offsets_by_name: Mapping[str, Sequence[float]], width_mm: float, labels: Labels) -> list[str]:
    """Return an error for each class of `labels` that lies on the wrong side of a scan of `width_mm`.

    `offsets_by_name` has, for each class that is present, the deciles of its offsets in mm from the scan's centre
    towards the patient's left.
    """
    errors, names, contralateral_classes = [], labels.names, labels.get_contralateral_classes()
    for index, label in enumerate(labels.classes):
        if not label.laterality or label.name not in offsets_by_name:
            continue
        offsets_mm = np.array(offsets_by_name[label.name])
        if index in contralateral_classes and (other := names[contralateral_classes[index]]) in offsets_by_name:
            if label.laterality == "left" and offsets_mm.mean() < np.mean(offsets_by_name[other]):
                errors.append(f'"{label.name}" lies on the patient\'s right of "{other}". {_REMEDY}')
        elif width_mm >= _WHOLE_BODY_WIDTH_MM:
            ipsilateral_offsets_mm = offsets_mm if label.laterality == "left" else -offsets_mm
            if ipsilateral_offsets_mm.max() < -_MIDLINE_TOLERANCE_MM:
                errors.append(f'"{label.name}" does not lie on the patient\'s {label.laterality}. {_REMEDY}')
    return errors


def find_mask_side_errors(label_indices: Volume, labels: Labels) -> list[str]:
    """Return an error for each class that lies on the wrong side in `label_indices`, if its grid is oriented."""
    if not (label_indices.grid.oriented and labels.has_laterality):
        return []
    orientation = CanonicalOrientation.from_grid(label_indices.grid, "axial")
    stack, column_count, column_mm = (
        orientation.get_view(label_indices.voxels),
        orientation.shape[2],
        orientation.spacing_mm[2],
    )
    if not (extent := find_nonzero_extent(stack)):
        return []
    offsets_by_name = {}
    for index, label in enumerate(labels.classes):
        if label.laterality:
            cumulative_counts = np.count_nonzero(labels.get_class_mask(stack[extent], index), axis=(0, 1)).cumsum()
            if cumulative_counts[-1]:
                columns = np.searchsorted(cumulative_counts, np.arange(1, 10) / 10 * cumulative_counts[-1])
                offsets_by_name[label.name] = (
                    (columns + extent[2].start - (column_count - 1) / 2) * column_mm
                ).tolist()
    return find_side_errors(offsets_by_name, column_count * column_mm, labels)
