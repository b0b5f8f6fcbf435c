"""The editing tools that need no model. Each returns a patch."""

from collections.abc import Sequence

import numpy as np

from gumpnet.data.labels import IGNORED
from gumpnet.errors import GumpError
from gumpnet.imaging.components import label_components
from gumpnet.imaging.volume import find_nonzero_extent
from gumpnet.review.edits import ClassRangeEdit, DrawEdit, RemoveComponentEdit, RevertEdit
from gumpnet.review.layers import Patch, SliceStack
from gumpnet.review.scribbles import Scribble, ScribbleRegion, propagate_scribble
from gumpnet.review.shapes import rasterize_brush, rasterize_lasso


def draw_shape(stack: SliceStack, edit: DrawEdit, label_index: int, channels: Sequence[np.ndarray]) -> Patch:
    """Paint or erase `label_index` in the shape of `edit`. A scribble is also propagated, guided by `channels`."""
    shape, spacing_mm = stack.orientation.shape, stack.orientation.spacing_mm
    if edit.tool == "lasso":
        drawn = rasterize_lasso(edit.points, shape[1:])
    else:
        drawn = rasterize_brush(edit.points, edit.radius_mm, shape[1:], spacing_mm[1:])
    roi = stack.get_slice_roi(edit.index)
    current = stack.label_indices[roi]
    if edit.erase:
        patch = stack.create_patch(roi, drawn & ((current == label_index) | (current == 0)), 0, label_index)
    else:
        patch = stack.create_patch(roi, drawn[None], label_index, label_index)
    if edit.tool != "stroke" or not drawn.any():
        return patch
    scribble = Scribble(edit.index, drawn, max(edit.radius_mm, min(spacing_mm[1:]) / 2), spacing_mm)
    return Patch.concatenate([patch, _propagate_stroke(stack, scribble, label_index, edit.erase, channels)])


def _propagate_stroke(
    stack: SliceStack, scribble: Scribble, label_index: int, erase: bool, channels: Sequence[np.ndarray]
) -> Patch:
    """Propagate `scribble`. It replaces the labels, and overrides the drawings, under more than a quarter of it."""
    labels_under = stack.label_indices[scribble.index][scribble.binary_mask]
    contradicted = stack.user_labels[scribble.index][scribble.binary_mask][(labels_under == label_index) == erase]
    overridden = np.flatnonzero(np.bincount(contradicted, minlength=1) > len(labels_under) / 4).tolist()
    may_change = np.zeros(IGNORED + 1, bool)
    if erase:
        may_change[label_index] = True
    else:
        may_change = np.bincount(labels_under, minlength=IGNORED + 1) > len(labels_under) / 4
        may_change[[0, IGNORED, label_index]] = True, True, False
    region = ScribbleRegion(scribble, channels)
    sampled = stack.label_indices[region.sampling_grid]
    is_editable = may_change[sampled] & ~stack.is_protected(region.sampling_grid, label_index, overridden)
    roi, changes = propagate_scribble(region, (sampled == label_index) != erase, is_editable)
    changes &= may_change[stack.label_indices[roi]] & ~stack.is_protected(roi, label_index, overridden)
    changes[scribble.index - roi[0].start] &= ~scribble.binary_mask[roi[1:]]
    return stack.create_patch(roi, changes, 0 if erase else label_index)


def remove_component(stack: SliceStack, edit: RemoveComponentEdit) -> Patch:
    """Erase the 3D connected component at the point of `edit`."""
    seed = np.floor([edit.index, *edit.point[::-1]]).astype(int)
    is_in_bounds = (seed >= 0).all() and (seed < stack.orientation.shape).all()
    if not is_in_bounds or not (label_index := int(stack.label_indices[tuple(seed)])):
        raise GumpError("There is no connected component at this point. Click inside the component to remove.")
    binary_mask = stack.label_indices == label_index
    roi = find_nonzero_extent(binary_mask) or ()
    component_ids, _ = label_components(binary_mask[roi])
    selected_id = component_ids[tuple(seed - [span.start for span in roi])]
    return stack.create_patch(roi, component_ids == selected_id, 0, 0)


def clear_slices(stack: SliceStack, edit: ClassRangeEdit, label_index: int) -> Patch:
    """Erase `label_index` in the slice range of `edit`, except on approved slices."""
    roi = stack.get_slice_roi(edit.index, edit.last)
    return stack.create_patch(roi, (stack.label_indices[roi] == label_index) & ~stack.is_approved[roi], 0, 0)


def revert_slices(stack: SliceStack, edit: RevertEdit, unedited_mask: np.ndarray) -> Patch:
    """Reset the slice range of `edit` to `unedited_mask`, the model's or the draft's label indices as stored."""
    roi = stack.get_slice_roi(edit.index, edit.last)
    label_indices = stack.orientation.get_view(unedited_mask)[roi]
    differs = (stack.label_indices[roi] != label_indices) | (stack.user_labels[roi] > 0)
    return stack.create_patch(roi, differs & ~stack.is_approved[roi], label_indices, 0)


def restrict_patch(patch: Patch, current: np.ndarray, label_index: int) -> Patch:
    """Return the part of `patch` that changes no label but `label_index`. `current` has the labels that it replaces."""
    is_hidden = np.ones(IGNORED + 1, bool)
    is_hidden[[0, label_index, IGNORED]] = False
    label_indices = np.where(is_hidden[patch.label_indices], np.uint8(0), patch.label_indices)
    return Patch(patch.flat_indices, label_indices, patch.user_labels).select_voxels(~is_hidden[current])
