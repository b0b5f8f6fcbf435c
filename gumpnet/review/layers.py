"""A mask during editing: its label indices, and the label that the user painted or erased at each voxel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gumpnet.imaging.orientation import CanonicalOrientation

Roi = tuple[slice, ...]


@dataclass(frozen=True)
class Patch:
    """New values of both layers for a set of voxels."""

    flat_indices: np.ndarray
    """Indices into the scan as it is stored, in Fortran order."""
    label_indices: np.ndarray
    user_labels: np.ndarray
    base_labels: np.ndarray | None = None
    """The label indices that the patch replaced when it was created. None applies it unconditionally."""

    def select_voxels(self, is_selected: np.ndarray) -> Patch:
        """Return an unconditional patch of the voxels that `is_selected` marks."""
        return Patch(self.flat_indices[is_selected], self.label_indices[is_selected], self.user_labels[is_selected])

    @staticmethod
    def concatenate(patches: Sequence[Patch]) -> Patch:
        """Combine `patches`, which must not overlap."""
        empty = Patch(np.empty(0, np.int64), np.empty(0, np.uint8), np.empty(0, np.uint8))
        keys = "flat_indices", "label_indices", "user_labels"
        return Patch(*(np.concatenate([getattr(patch, key) for patch in (empty, *patches)]) for key in keys))


class MaskLayers:
    """The draft and the two editable layers, in the scan's stored orientation."""

    def __init__(self, draft: np.ndarray) -> None:
        self.draft, self.label_indices = draft, draft.copy(order="F")
        self.user_labels = np.zeros(draft.shape, np.uint8, order="F")
        """The label index that the user painted or erased at each voxel, or 0 where they did neither."""

    def get_labels(self, flat_indices: np.ndarray) -> np.ndarray:
        """Return the current label indices at `flat_indices`."""
        return self.label_indices.T.reshape(-1)[flat_indices]

    def apply_patch(self, patch: Patch) -> Patch:
        """Apply `patch` and return its inverse.

        An undo in another tab, or another program, may have put a label under `patch` that its author never saw. Only
        painted voxels replace such a label.
        """
        if patch.base_labels is not None:
            current = self.get_labels(patch.flat_indices)
            is_painted = (patch.user_labels > 0) & (patch.user_labels == patch.label_indices)
            patch = patch.select_voxels(is_painted | (current == patch.base_labels) | (current == 0))
        label_indices, user_labels = self.label_indices.T.reshape(-1), self.user_labels.T.reshape(-1)
        inverse = Patch(patch.flat_indices, label_indices[patch.flat_indices], user_labels[patch.flat_indices])
        label_indices[patch.flat_indices], user_labels[patch.flat_indices] = patch.label_indices, patch.user_labels
        return inverse


@dataclass(frozen=True)
class SliceStack:
    """Views of the layers as the slices of one plane."""

    orientation: CanonicalOrientation
    label_indices: np.ndarray
    user_labels: np.ndarray
    is_approved: np.ndarray

    def get_slice_roi(self, first: int, last: int | None = None) -> Roi:
        """Return the ROI of slice `first`, or of the slices from `first` to `last`, inclusive."""
        return slice(first, (first if last is None else last) + 1), *(slice(0, n) for n in self.orientation.shape[1:])

    def is_protected(self, roi: Roi, label_index: int, overridden: Sequence[int] = ()) -> np.ndarray:
        """Return the voxels of `roi` that only a manual edit may add to or remove from `label_index`.

        These are approved slices, and what the user painted or erased with any label that is not `overridden`.
        """
        user_labels = self.user_labels[roi]
        is_painted = (user_labels > 0) & (user_labels == self.label_indices[roi])
        is_drawn = is_painted | (user_labels == label_index)
        for user_label in overridden:
            is_drawn &= user_labels != user_label
        return is_drawn | self.is_approved[roi]

    def create_patch(
        self, roi: Roi, where: np.ndarray, values: np.ndarray | int, user_label: int | None = None
    ) -> Patch:
        """Return a patch that sets the label indices `values` at `where`, and sets `user_label` unless it is None.

        `where`, and `values` if it is an array, have the shape of `roi`.
        """
        coordinates = np.unravel_index(np.flatnonzero(where), where.shape)
        stored = self.orientation.to_stored(np.column_stack(coordinates) + [span.start for span in roi])
        shape = np.array(self.orientation.shape)[np.argsort(self.orientation.stored_axes)]
        return Patch(
            np.ravel_multi_index(tuple(stored.T), tuple(shape), order="F"),
            np.broadcast_to(values, where.shape)[coordinates].astype(np.uint8),
            self.user_labels[roi][coordinates] if user_label is None else np.full(len(stored), user_label, np.uint8),
        )
