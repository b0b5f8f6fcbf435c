"""The model's part in reviewing one scan: its prediction, its boxes, and contours evolved from the user's boxes."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from gumpnet.imaging.volume import Volume
from gumpnet.inference.assembly import extract_contours, paint_labels
from gumpnet.initialization.base import Initialization
from gumpnet.initialization.boxes import Box
from gumpnet.initialization.user_boxes import CaseBoxes
from gumpnet.review.box_edits import UserBoxes, UserBoxesByKey, merge_user_boxes, to_box_entries
from gumpnet.review.edits import BoxEdit, Edit
from gumpnet.review.layers import Patch, SliceStack
from gumpnet.review.project import LoadedModel
from gumpnet.review.shapes import select_components

if TYPE_CHECKING:
    from gumpnet.inference.evolution import Evolver
    from gumpnet.inference.segmenter import Segmentation


def _rasterize_changed_boxes(
    old_boxes: Sequence[Box], new_boxes: Sequence[Box], class_index: int, shape: tuple[int, ...]
) -> np.ndarray:
    """Return masks of the boxes of `class_index` that are only old and only new, or of all if none has changed."""
    limits = np.tile(shape[::-1], 2)
    old, new = (
        {
            tuple(np.floor(box.corners + 0.5).clip(0, limits).astype(int))
            for box in boxes
            if box.class_index == class_index
        }
        for boxes in (old_boxes, new_boxes)
    )
    masks = np.zeros((2, *shape), bool)
    for mask, boxes in zip(masks, (old, new) if old == new else (old - new, new - old), strict=True):
        for x0, y0, x1, y1 in boxes:
            mask[y0:y1, x0:x1] = True
    return masks


class ModelAssistant:
    """Runs a model on one scan. Inference is lazy, so a review without box edits never waits for it."""

    def __init__(self, model: LoadedModel, channels: Sequence[Volume], inherited: CaseBoxes | None) -> None:
        self.model, self._channels, self._inherited = model, channels, inherited
        self.plane, self._labels = model.metadata.configuration.plane, model.metadata.labels
        self._cached_result: tuple[CaseBoxes, np.ndarray] | None = None

    @cached_property
    def prediction(self) -> Segmentation:
        """The model's segmentation without corrections."""
        return self.model.get_method().predictor.segment(self._channels, level_sets=False).segmentation

    @cached_property
    def _evolver(self) -> Evolver:
        return self.model.get_method().predictor.segmenter.create_evolver(self._channels)

    def build_case_boxes(self, edits: Sequence[Edit]) -> CaseBoxes:
        """Return the boxes that result from `edits`, in the format of a boxes file."""
        orientation, unlisted = self._evolver.orientation, self._inherited.unlisted if self._inherited else "detect"
        entries = to_box_entries(self._merge_boxes(edits), orientation, self._labels)
        return CaseBoxes(slice_axis=orientation.stored_axes[0], unlisted=unlisted, boxes=entries)

    def predict_with_boxes(self, boxes: CaseBoxes) -> np.ndarray:
        """Return the label indices that `gump predict --boxes` produces with `boxes`."""
        if not boxes.boxes and boxes.unlisted == "detect":
            return self.prediction.label_indices.voxels
        if self._cached_result is None or self._cached_result[0] != boxes:
            result = self.model.get_method().predictor.segment(self._channels, boxes=boxes, level_sets=False)
            self._cached_result = boxes, result.segmentation.label_indices.voxels
        return self._cached_result[1]

    def create_box_patch(
        self, stack: SliceStack, previous: Sequence[Edit], edit: BoxEdit, *, replaces_slices: bool = False
    ) -> tuple[Patch, list[int]]:
        """Return the patch of `edit` after the `previous` edits, and the slices whose boxes produced no contour.

        Only the class of `edit` changes, on the edited slice and the slices whose boxes changed. Unless
        `replaces_slices` is set, only its components that touch a changed box do.
        """
        before, after = self._resolve_boxes(previous), self._resolve_boxes([*previous, edit])
        class_index, labels = self._labels.names.index(edit.label), self._labels

        def get_corners(boxes: UserBoxesByKey, index: int) -> list[Any] | None:
            return boxes[index, class_index].corners.tolist() if (index, class_index) in boxes else None

        changed = [n for n in range(len(stack.label_indices)) if get_corners(before, n) != get_corners(after, n)]
        initializations = {n: self._initialize_slice(n, after) for n in sorted({edit.index, *changed})}
        patches, empty_slices = [], []
        for index, level_sets in self._evolver.evolve(initializations).items():
            roi = stack.get_slice_roi(index)
            evolved = np.zeros(stack.label_indices[roi].shape, np.uint8)
            paint_labels(level_sets, evolved[0], labels)
            class_mask = labels.get_class_mask(evolved, class_index)
            if get_corners(after, index) and not class_mask.any():
                empty_slices.append(index)
            current_mask = labels.get_class_mask(stack.label_indices[roi], class_index)
            old_boxes, new_boxes = self._initialize_slice(index, before).boxes, initializations[index].boxes
            in_old, in_new = _rasterize_changed_boxes(old_boxes, new_boxes, class_index, evolved.shape[1:])
            changes = class_mask != current_mask
            if edit.boxes and not replaces_slices:
                changes &= select_components((class_mask | current_mask)[0], in_old | in_new)
            # A box overrides what the user erased inside it, and what they painted in the area that it has left.
            is_overridden = np.where(current_mask, in_old & ~in_new, in_new) & (index == edit.index)
            label_indices = labels.label_indices_by_class[class_index]
            for label_index in label_indices:
                is_protected = stack.is_protected(roi, label_index)
                changes &= ~np.where(is_overridden, stack.is_protected(roi, label_index, label_indices), is_protected)
            patches.append(stack.create_patch(roi, changes, evolved if labels.has_overlap else evolved * class_mask))
        return Patch.concatenate(patches), empty_slices

    def trace_evolution(self, index: int, edits: Sequence[Edit]) -> dict[str, Any]:
        """Return the boxes of slice `index` after `edits`, and the contours at each evolution step."""
        user_boxes = self._resolve_boxes(edits)
        initialization = self._initialize_slice(index, user_boxes)

        def describe_box(box: Box) -> dict[str, Any]:
            user = user_boxes.get((index, box.class_index))
            origin = ("filled" if user.is_interpolated else "yours") if user else "gap" if box.bridges_gap else "found"
            label, corners = self._labels.names[box.class_index], box.corners.tolist()
            return {"label": label, "corners": corners, "confidence": box.confidence, "origin": origin}

        steps = [
            [
                {"label": self._labels.names[level_set.class_index], "points": contour.round(2).ravel().tolist()}
                for level_set in level_sets
                for contour in extract_contours(level_set)
            ]
            for level_sets in self._evolver.trace_steps(index, initialization)
        ]
        return {"boxes": list(map(describe_box, initialization.boxes)), "steps": steps}

    def compute_edge_function(self, index: int, edits: Sequence[Edit]) -> np.ndarray:
        """Return the edge function g of slice `index` after `edits`, in native pixels and scaled to 0-255."""
        transform, initialization = self._evolver.transform, self._initialize_slice(index, self._resolve_boxes(edits))
        g = self._evolver.compute_edge_function(index, initialization)
        return np.rint(255 * transform.resample_to_native(g, transform.full_roi).clip(0, 1)).astype(np.uint8)

    def _merge_boxes(self, edits: Sequence[Edit]) -> UserBoxesByKey:
        edits = [edit for edit in edits if edit.plane == self.plane]
        return merge_user_boxes(self._inherited, edits, self._evolver.orientation, self._labels, self.prediction.boxes)

    def _resolve_boxes(self, edits: Sequence[Edit]) -> UserBoxesByKey:
        """Merge the boxes of `edits`, and add empty entries if the inherited boxes mark unlisted classes as absent."""
        all_keys = product(range(self._evolver.orientation.shape[0]), range(len(self._labels.classes)))
        absent = all_keys if self._inherited and self._inherited.unlisted == "absent" else ()
        return dict.fromkeys(absent, UserBoxes(np.empty((0, 4)), is_interpolated=False)) | self._merge_boxes(edits)

    def _initialize_slice(self, index: int, user_boxes: UserBoxesByKey) -> Initialization:
        initialization = self.prediction.initializations[index]
        for class_index in range(len(self._labels.classes)):
            if entry := user_boxes.get((index, class_index)):
                boxes = [Box(class_index, row.astype(float)) for row in entry.corners]
                initialization = initialization.apply_user_boxes(class_index, boxes)
        return initialization
