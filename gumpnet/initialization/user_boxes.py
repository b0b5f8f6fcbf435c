"""The boxes file: initial boxes and voxels from the user. Both override the model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt

from gumpnet.data.labels import Labels
from gumpnet.errors import GumpError, raise_if_errors
from gumpnet.files import Document, Record, read_json
from gumpnet.imaging.io.reader import normalize_name
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.volume import Volume
from gumpnet.initialization.base import Initialization
from gumpnet.initialization.boxes import Box
from gumpnet.initialization.user_voxels import UserVoxels


def _to_range(slices: Any) -> Any:
    return slices if isinstance(slices, list | tuple) else (slices, slices)


def _normalize_keyword(value: Any) -> Any:
    return normalize_name(value) if isinstance(value, str) else value


_KEYWORD = BeforeValidator(_normalize_keyword)


class BoxEntry(Record):
    """A box of the class `label` on a range of slices, or the statement that the class is absent there."""

    label: str
    slices: Annotated[tuple[NonNegativeInt, NonNegativeInt], BeforeValidator(_to_range)]
    """One slice index, or the first and the last."""
    box: Annotated[tuple[float, float, float, float] | Literal["absent"], _KEYWORD]
    """The indices of the first voxel along the two other axes, then those of the last."""

    @staticmethod
    def from_corners(label: str, index: int, corners: np.ndarray | None, orientation: CanonicalOrientation) -> BoxEntry:
        """Create the entry of `label` on the canonical slice `index` from native `corners`; None means absent."""
        stored_index = orientation.to_stored_slice(index)
        if corners is None:
            return BoxEntry(label=label, slices=(stored_index, stored_index), box="absent")
        first = corners[:2].clip(0, np.array(orientation.shape[:0:-1]) - 1)
        last = (corners[2:] - 1).clip(first, np.array(orientation.shape[:0:-1]) - 1)
        ends = orientation.to_stored(np.array([[index, *first[::-1]], [index, *last[::-1]]]))
        box = np.sort(np.delete(ends, orientation.stored_axes[0], axis=1), axis=0).ravel()
        return BoxEntry(label=label, slices=(stored_index, stored_index), box=tuple(box.tolist()))


class CaseBoxes(Record):
    """The boxes and voxels of one case."""

    slice_axis: Annotated[int, Field(ge=0, le=2)]
    unlisted: Annotated[Literal["detect", "absent"], _KEYWORD] = "detect"
    boxes: list[BoxEntry]
    # Omitted if None, so that the hashes of stored corrections remain valid.
    voxels: UserVoxels | None = Field(default=None, exclude_if=lambda voxels: voxels is None)

    def group_by_slice(self, orientation: CanonicalOrientation, labels: Labels) -> dict[tuple[int, int], list[Box]]:
        """Validate the entries against `orientation` and `labels`, and return native boxes by (slice, class index).

        An empty list means that the class is absent.
        """
        if self.slice_axis != (axis := orientation.stored_axes[0]):
            message = f"slice_axis is {self.slice_axis}, but the model slices the scan along axis {axis}."
            raise_if_errors([message], "the boxes file")
        errors = []
        normalized_names = [normalize_name(name) for name in labels.names]
        listed: dict[tuple[int, int], list[Box | None]] = defaultdict(list)
        for entry_index, entry in enumerate(self.boxes):
            if error := self._find_error(entry, orientation, labels):
                errors.append(f"boxes.{entry_index}: {error}")
                continue
            is_exact = entry.label in labels.names
            class_index = (
                labels.names.index(entry.label) if is_exact else normalized_names.index(normalize_name(entry.label))
            )
            stored = np.reshape([0] * 4 if entry.box == "absent" else entry.box, (2, 2))
            ends = orientation.from_stored(np.insert(stored, self.slice_axis, entry.slices, axis=1))
            low, high = ends.min(axis=0), ends.max(axis=0) + 1
            box = None if entry.box == "absent" else Box(class_index, np.array([*low[:0:-1], *high[:0:-1]], float))
            for index in range(int(low[0]), int(high[0])):
                listed[index, class_index].append(box)
        conflicting = {class_index for (_, class_index), boxes in listed.items() if None in boxes and any(boxes)}
        errors += [
            f'"{labels.names[index]}" is marked absent and has a box on the same slice.'
            for index in sorted(conflicting)
        ]
        raise_if_errors(errors, "the boxes file")
        unlisted = np.ndindex(orientation.shape[0], len(normalized_names)) if self.unlisted == "absent" else ()
        user_boxes = {key: [box for box in boxes if box] for key, boxes in listed.items()}
        return {(index, class_index): [] for index, class_index in unlisted} | user_boxes

    def _find_error(self, entry: BoxEntry, orientation: CanonicalOrientation, labels: Labels) -> str | None:
        sizes = [orientation.shape[orientation.stored_axes.index(axis)] for axis in range(3)]
        slice_count = sizes.pop(self.slice_axis)
        if normalize_name(entry.label) not in map(normalize_name, labels.names):
            return f'the model has no class "{entry.label}". It has {", ".join(labels.names)}.'
        if not entry.slices[0] <= entry.slices[1] < slice_count:
            return f"slices={list(entry.slices)} must be ascending and in the range 0 to {slice_count - 1}."
        if entry.box != "absent":
            first, last = np.reshape(entry.box, (2, 2))
            if (first > last).any() or (first < -0.5).any() or (last > sizes).any():
                return f"box={list(entry.box)} must be the first voxel, then the last, within {sizes[0]} x {sizes[1]}."
        return None


@dataclass(frozen=True)
class UserInitializer:
    """Overrides single classes on single slices with `boxes`, the result of `CaseBoxes.group_by_slice`."""

    boxes: Mapping[tuple[int, int], Sequence[Box]]

    def initialize(self, channels: Sequence[Volume], previous: Sequence[Initialization]) -> list[Initialization]:
        """Apply the user's boxes to `previous`. `channels` is unused."""
        initializations = list(previous)
        for (index, class_index), boxes in self.boxes.items():
            initializations[index] = initializations[index].apply_user_boxes(class_index, boxes)
        return initializations

    def compute_protected_slices(self, orientation: CanonicalOrientation) -> dict[int, np.ndarray]:
        """Return, by class index, a mask of the overridden slices that broadcasts to the scan of `orientation`."""
        shape = [orientation.shape[0] if axis == orientation.stored_axes[0] else 1 for axis in range(3)]
        masks: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(shape, bool))
        for index, class_index in self.boxes:
            orientation.get_view(masks[class_index])[index] = True
        return dict(masks)


class BoxesFile(Document):
    """The content of a boxes file."""

    coordinates: Annotated[Literal["voxel"], _KEYWORD]
    """Zero-based indices into the scan as it is stored."""
    cases: dict[str, CaseBoxes]


def read_boxes(file: Path | None, case_names: list[str]) -> dict[str, CaseBoxes]:
    """Read the boxes `file`, if any, and require that all its cases are among `case_names`."""
    if file is None:
        return {}
    boxes = read_json(file, BoxesFile).cases
    if unknown := [name for name in boxes if name not in case_names]:
        raise GumpError(
            f"{file}: it has boxes for {', '.join(unknown)}, which the input does not contain. The input cases are "
            f"{', '.join(case_names[:10])}{' and more' * (len(case_names) > 10)}."
        )
    return boxes
