"""Classes, their label values in files, their label indices in memory, and the laterality in their names."""

import re
from collections.abc import Collection
from functools import cached_property
from itertools import combinations, permutations
from typing import Annotated, Literal, NamedTuple, Self

import cv2
import numpy as np
from pydantic import Field, model_validator

from gumpnet.errors import GumpError
from gumpnet.files import Record

IGNORED = 255
"""The label index of unlabelled voxels. Index 0 is background, and 1 to 254 are the label combinations in order."""

Laterality = Literal["left", "right"]
LabelValue = Annotated[int, Field(ge=1, le=65535)]
_LATERALITY_BY_WORD: dict[str, Laterality] = {
    **dict.fromkeys(("left", "lt", "l"), "left"),
    **dict.fromkeys(("right", "rt", "r"), "right"),
}


def parse_laterality(name: str) -> tuple[Laterality | None, str]:
    """Split `name` into laterality and structure.

    `hip_left`, `Left Hip`, `L_hip`, `HipL` and `lefthip` all give ("left", "hip"). `L5` has no laterality.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).casefold()
    words = re.findall(r"[^\W_]+", re.sub(r"\b(left|right)(?=[a-z]{3})", r"\1 ", spaced))
    lateralities = {_LATERALITY_BY_WORD[word] for word in words if word in _LATERALITY_BY_WORD}
    structure = " ".join(word for word in words if word not in _LATERALITY_BY_WORD)
    return lateralities.pop() if len(lateralities) == 1 else None, structure


def require_class_count(class_count: int) -> None:
    """Raise GumpError if `class_count` classes do not fit in label indices."""
    if class_count >= IGNORED:
        raise GumpError(
            f"there are {class_count:,} classes or structures, and the limit is {IGNORED - 1}. Select fewer with "
            "--structures, or merge values with --labels."
        )


class LabelClass(Record):
    """A class's name and its label values."""

    name: str
    values: tuple[LabelValue, ...] = Field(min_length=1)
    """A region has several values. Masks are written with the first."""

    @property
    def laterality(self) -> Laterality | None:
        """The laterality in the class's name, if any."""
        return parse_laterality(self.name)[0]


class LabelCombination(NamedTuple):
    """A set of classes that a voxel can belong to, with its label values. Without overlap, each class is one."""

    class_indices: tuple[int, ...]
    values: tuple[int, ...]


class Labels(Record):
    """The classes of a dataset or model, and the label value of voxels to ignore."""

    classes: tuple[LabelClass, ...] = Field(min_length=1)
    ignore: LabelValue | None = None

    @model_validator(mode="after")
    def _validate_values(self) -> Self:
        require_class_count(len(self.classes))
        for label in self.classes:
            if self.ignore in label.values:
                raise ValueError(f'the value {self.ignore} belongs to both "ignore" and "{label.name}"')
        for first, second in combinations(self.classes, 2):
            if set(first.values) == set(second.values):
                raise ValueError(f'the value {first.values[0]} belongs to both "{first.name}" and "{second.name}"')
        if len(self.label_combinations) >= IGNORED:
            raise ValueError(f"the regions overlap in more than {IGNORED - 1} ways")
        return self

    @cached_property
    def label_combinations(self) -> tuple[LabelCombination, ...]:
        """The distinct combinations of classes, in the order of their label indices."""
        classes_by_value: dict[int, tuple[int, ...]] = {}
        for index, label in enumerate(self.classes):
            classes_by_value |= {value: (*classes_by_value.get(value, ()), index) for value in label.values}
        return tuple(
            LabelCombination(indices, tuple(value for value in classes_by_value if classes_by_value[value] == indices))
            for indices in dict.fromkeys(classes_by_value.values())
        )

    @property
    def has_overlap(self) -> bool:
        """Whether any label value belongs to several classes."""
        return any(combination.class_indices[1:] for combination in self.label_combinations)

    @cached_property
    def label_indices_by_class(self) -> tuple[tuple[int, ...], ...]:
        """For each class, the label indices that belong to it."""
        return tuple(
            tuple(label_index for label_index, c in enumerate(self.label_combinations, 1) if index in c.class_indices)
            for index in range(len(self.classes))
        )

    def get_class_mask(self, label_indices: np.ndarray, class_index: int) -> np.ndarray:
        """Return the binary mask of the class `class_index` in `label_indices`."""
        first, *others = self.label_indices_by_class[class_index]
        binary_mask = label_indices == first
        for label_index in others:
            binary_mask |= label_indices == label_index
        return binary_mask

    def find_present_classes(self, label_indices: np.ndarray) -> list[int]:
        """Return the indices of the classes that occur in the slice `label_indices`."""
        counts = cv2.calcHist([np.ascontiguousarray(label_indices)], [0], None, [256], [0, 256]).ravel()
        return [index for index, members in enumerate(self.label_indices_by_class) if any(counts[i] for i in members)]

    def merge_unlabelled(self, unlabelled_indices: Collection[int]) -> np.ndarray:
        """Map each label index to the lowest one that a mask without `unlabelled_indices` cannot tell from it."""
        labelled = [set(), *(set(c.class_indices).difference(unlabelled_indices) for c in self.label_combinations)]
        return np.array([labelled.index(class_indices) for class_indices in labelled])

    def select_classes(self, names: Collection[str]) -> Labels:
        """Return the classes in `names`, with their label values and in their present order."""
        return Labels(classes=tuple(label for label in self.classes if label.name in names), ignore=self.ignore)

    def add_ignore_label(self) -> Labels:
        """Return these labels with an ignore label, which follows the highest value unless there is one already."""
        if self.ignore:
            return self
        return Labels(classes=self.classes, ignore=max(value for label in self.classes for value in label.values) + 1)

    @staticmethod
    def from_values(values: Collection[int]) -> Labels:
        """Create one class for each of `values`, for masks without a dataset."""
        if len(values) >= IGNORED:
            raise GumpError(
                f"there are {len(values)} distinct values, too many for labels: the limit is {IGNORED - 1}. "
                "Give masks, not scans, or merge values with --labels."
            )
        return Labels(classes=tuple(LabelClass(name=str(v), values=(v,)) for v in sorted(values) or [1]))

    @property
    def names(self) -> list[str]:
        """The class names, in order."""
        return [label.name for label in self.classes]

    @property
    def has_laterality(self) -> bool:
        """Whether any class name specifies left or right."""
        return any(label.laterality for label in self.classes)

    @property
    def value_by_name(self) -> dict[str, int]:
        """The label value that is written for each class name, and for "ignore" if it is declared."""
        values = {label.name: label.values[0] for label in self.classes}
        return values if self.ignore is None else values | {"ignore": self.ignore}

    def get_contralateral_classes(self) -> dict[int, int]:
        """Map each class index to that of the same structure on the opposite side, where there is one."""
        parsed = [parse_laterality(name) for name in self.names]
        return {
            index: other
            for (index, (side, structure)), (other, (other_side, other_structure)) in permutations(enumerate(parsed), 2)
            if structure == other_structure and {side, other_side} == {"left", "right"}
        }

    def to_label_indices(self, values: np.ndarray) -> np.ndarray:
        """Convert the label `values` of a file to label indices. Raise if a value is not declared."""
        index_by_value = {v: index for index, c in enumerate(self.label_combinations, 1) for v in c.values} | {0: 0}
        if self.ignore is not None:
            index_by_value[self.ignore] = IGNORED
        undeclared = [(v, count) for v, count in count_values(values).items() if v not in index_by_value]
        if undeclared:
            summary = ", ".join(f"{v} ({n:,} voxel{'s' * (n > 1)})" for v, n in undeclared[:10])
            raise GumpError(f"it contains undeclared label values: {summary}. Declare or erase them.")
        table = np.zeros(65536, np.uint8)
        table[list(index_by_value)] = list(index_by_value.values())
        return apply_lookup_table(values, table)

    def to_values(self, label_indices: np.ndarray) -> np.ndarray:
        """Convert `label_indices` to the label values that are written to files."""
        values = [0, *(combination.values[0] for combination in self.label_combinations)]
        table = np.zeros(IGNORED + 1, np.min_scalar_type(max(*values, self.ignore or 0)))
        table[: len(values)] = values
        table[IGNORED] = self.ignore or 0
        return apply_lookup_table(label_indices, table)


def _get_planes(volume: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return `volume` as planes in the memory order of `reference`. Iterating them keeps temporary arrays small."""
    return volume.transpose(np.argsort(np.abs(reference.strides))[::-1])


def count_values(values: np.ndarray) -> dict[int, int]:
    """Return the voxel count of each positive value in `values`."""
    counts = np.zeros(int(values.max()) + 1, np.int64)
    for plane in _get_planes(values, values):
        counts += np.bincount(plane[plane > 0], minlength=len(counts))
    return {int(value): int(counts[value]) for value in np.flatnonzero(counts)}


def apply_lookup_table(values: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return `table[values]`, which may share memory with `values` if `table` is the identity."""
    if np.array_equal(table[: int(values.max()) + 1], np.arange(int(values.max()) + 1)):
        return values.astype(table.dtype, copy=False)
    result = np.empty_like(values, table.dtype)
    for target, plane in zip(_get_planes(result, values), _get_planes(values, values), strict=True):
        target[:] = cv2.LUT(plane, table[:256]) if plane.dtype == np.uint8 else table[plane]
    return result
