"""The one loader of users' masks. It matches classes, aligns the mask with its scan, and checks sides."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from gumpnet.data.label_maps import LabelMap, is_background, is_named
from gumpnet.data.labels import IGNORED, LabelClass, Labels, apply_lookup_table, count_values
from gumpnet.data.laterality import find_mask_side_errors
from gumpnet.data.mask_metadata import MaskMetadata, read_mask_metadata, read_previous_labels
from gumpnet.data.pairing import MaskSource, format_mask_source, list_mask_files
from gumpnet.errors import GumpError
from gumpnet.imaging.alignment import align_to_grid
from gumpnet.imaging.io.label_volumes import MAX_LABEL_VALUE, merge_segments
from gumpnet.imaging.io.reader import prefix_errors, read_labels, read_named_segments, read_segment_values
from gumpnet.imaging.volume import Grid, Volume

_Segments = Iterator[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class LoadedMask:
    """A mask as label indices of a label map's classes, with what its file states about it."""

    label_indices: np.ndarray
    grid: Grid
    metadata: MaskMetadata = field(default_factory=MaskMetadata)
    """The slices of its approval refer to `grid`."""
    unlabelled_classes: tuple[str, ...] = ()
    """The classes that the file does not annotate. Their absence is no evidence of background."""
    messages: tuple[str, ...] = ()
    """Remarks for the user. Reports show them, so they contain no file name."""
    fragment_values: np.ndarray | None = None
    """The file's label values, if a class has several."""

    @property
    def labelled_indices(self) -> np.ndarray:
        """`label_indices`, but IGNORED outside the approved slices if only some slices are approved."""
        approval = self.metadata.approval
        if approval is None or approval.slices is None:
            return self.label_indices
        label_indices = self.label_indices.copy(order="F")
        slices = np.moveaxis(label_indices, approval.slice_axis, 0)
        slices[np.setdiff1d(range(len(slices)), approval.slices)] = IGNORED
        return label_indices

    def find_fragments(self, label_map: LabelMap) -> np.ndarray | None:
        """Return the file's values where they number the fragments of a class, and 0 elsewhere; None if none do.

        A model writes one value for a region, so without explicit values a class needs several in the file.
        """
        if self.fragment_values is None:
            return None
        present, table = count_values(self.fragment_values).keys(), np.zeros(MAX_LABEL_VALUE + 1, np.uint16)
        for label in label_map.source.classes:
            if len(label.values if label_map.is_explicit else present & set(label.values)) > 1:
                table[list(label.values)] = label.values
        return apply_lookup_table(self.fragment_values, table)

    def align_to(self, grid: Grid) -> LoadedMask:
        """Return this mask on `grid`, or raise GumpError if their voxels do not coincide."""

        def align_voxels(voxels: np.ndarray) -> np.ndarray:
            return align_to_grid(Volume(voxels, self.grid), grid, allow_cropped=True)

        label_indices, approval = align_voxels(self.label_indices), self.metadata.approval
        return replace(
            self,
            label_indices=label_indices,
            grid=grid,
            metadata=self.metadata.model_copy(update={"approval": approval and approval.to_grid(self.grid, grid)}),
            fragment_values=None if self.fragment_values is None else align_voxels(self.fragment_values),
        )


def load_mask(
    source: MaskSource,
    label_map: LabelMap,
    grid: Grid | None = None,
    *,
    allow_missing: bool = False,
    check_sides: bool = True,
) -> LoadedMask:
    """Read the mask `source` as label indices of `label_map.source`, on the scan's `grid` if that is given.

    A selected class without a structure is an error unless `allow_missing`, because its name may be misspelt.
    """
    mask = read_mask(source, label_map, grid, allow_missing=allow_missing)
    with prefix_errors(format_mask_source(source)):
        mask = mask.align_to(grid) if grid else mask
        if check_sides and (errors := find_mask_side_errors(Volume(mask.label_indices, mask.grid), label_map.source)):
            raise GumpError(" ".join(errors))
    return mask


def read_mask(source: MaskSource, label_map: LabelMap, grid: Grid | None, *, allow_missing: bool = False) -> LoadedMask:
    """Read `source` as `load_mask` does, but unchecked, and on its own grid. `grid` is for masks that have none."""
    files = list_mask_files(source)
    if names := [name for file in files for name in read_segment_values(file)]:
        with prefix_errors(format_mask_source(source)):
            return _read_structures(files, names, label_map, grid, allow_missing)
    values = read_labels(files[0])
    metadata = read_mask_metadata(files[0], values)
    # After an edit by another program the previous names are only a default, which any given values override.
    stored_labels = metadata.labels or (None if label_map.has_values else read_previous_labels(files[0]))
    with prefix_errors(files[0]):
        if stored_labels and is_named(stored_labels):
            mask = _map_named_values(values, stored_labels, metadata.unlabelled_classes, label_map, allow_missing)
        elif label_map.has_values:
            mask = _map_values(values, label_map)
        else:
            raise GumpError("it has label values but no structure names. Name the values with --labels.")
    return replace(mask, metadata=metadata)


def _map_values(values: Volume, label_map: LabelMap) -> LoadedMask:
    labels = label_map.source
    has_fragments = not labels.has_overlap and any(label.values[1:] for label in labels.classes)
    fragment_values = values.voxels if has_fragments else None
    return LoadedMask(label_map.to_label_indices(values.voxels), values.grid, fragment_values=fragment_values)


def _map_named_values(
    values: Volume, stored: Labels, stored_unlabelled: Collection[str], label_map: LabelMap, allow_missing: bool
) -> LoadedMask:
    """Map `values`, whose classes are `stored`, by name. Explicit values may rename or merge the other classes."""
    labels, structures = label_map.source, label_map.find_structures(stored.names)
    stored_by_name = {label.name: label for label in stored.classes}
    is_consistent = all(
        set(stored_by_name[name].values) <= set(label.values)
        for label in labels.classes
        for name in structures.get(label.name, ())
    )
    if label_map.is_explicit and is_consistent:
        return _rename_values(values, stored, stored_unlabelled, label_map, structures)
    _require_selected_structures(label_map, structures, stored.names, allow_missing)
    stored_indices = stored.to_label_indices(values.voxels)
    present, table = count_values(stored_indices), np.zeros(IGNORED + 1, np.uint8)
    table[IGNORED] = IGNORED
    class_by_structure = {name: class_name for class_name, names in reversed(structures.items()) for name in names}
    for label_index, combination in enumerate(stored.label_combinations, 1):
        for label in (stored.classes[index] for index in combination.class_indices if label_index in present):
            if label.name in class_by_structure:
                merged = _build_merge_table(labels, class_by_structure[label.name])[table[label_index]]
                table[label_index] = merged or table[label_index]
            elif not (label_map.selected_structures or set(label.values) <= set(label_map.background_values)):
                raise GumpError(
                    f'it names its value {label.values[0]} "{label.name}", which is none of the classes '
                    f"{', '.join(labels.names)}. Select with --structures, or rename it with gump convert --labels."
                )
    messages = tuple(
        f"{name} has the value {stored_by_name[name].values[0]} in its mask, and is read by name as {label.values[0]}."
        for label in labels.classes
        for name in structures.get(label.name, ())
        if label_map.is_explicit and stored_by_name[name].values[0] not in label.values
    )
    unlabelled = tuple(name for name in labels.names if set(structures.get(name, ())).issubset(stored_unlabelled))
    return LoadedMask(apply_lookup_table(stored_indices, table), values.grid, MaskMetadata(), unlabelled, messages)


def _rename_values(
    values: Volume,
    stored: Labels,
    stored_unlabelled: Collection[str],
    label_map: LabelMap,
    structures: Mapping[str, list[str]],
) -> LoadedMask:
    def list_stored_names(label: LabelClass) -> list[str]:
        return [other.name for other in stored.classes if {*other.values} & {*label.values}]

    classes, matched = label_map.source.classes, {name for names in structures.values() for name in names}
    messages = tuple(
        f"its mask's {name} is read as {label.name}."
        for label in classes
        for name in list_stored_names(label)
        if name not in matched
    )
    unlabelled = tuple(label.name for label in classes if set(list_stored_names(label)).issubset(stored_unlabelled))
    is_ignored = None if stored.ignore is None else values.voxels == stored.ignore
    mask = _map_values(values if is_ignored is None else Volume(values.voxels * ~is_ignored, values.grid), label_map)
    if is_ignored is not None:
        mask.label_indices[is_ignored] = IGNORED
    return LoadedMask(mask.label_indices, mask.grid, MaskMetadata(), unlabelled, messages)


def _require_selected_structures(
    label_map: LabelMap, structures: Mapping[str, list[str]], names: Collection[str], allow_missing: bool
) -> None:
    missing = [name for name in label_map.selected_structures if not structures[name]]
    if missing and (not allow_missing or len(missing) == len(label_map.selected_structures)):
        expected = " or ".join(label_map.selected_structures[missing[0]])
        raise GumpError(f"it has no structure {expected}. It has: {', '.join(names)}.")


def _read_structures(
    files: tuple[Path, ...], names: list[str], label_map: LabelMap, grid: Grid | None, allow_missing: bool
) -> LoadedMask:
    """Read the named structures in `files`. An empty one is unlabelled, unless it is a file of its own."""
    labels, structures = label_map.source, label_map.find_structures(names)
    _require_selected_structures(label_map, structures, names, allow_missing)
    class_by_structure = {name: class_name for class_name, members in structures.items() for name in members}
    is_requested: Callable[[str], bool] = class_by_structure.__contains__ if label_map.selected_structures else bool
    messages, drawn_counts = list[str](), Counter[str]()
    opened = [read_named_segments(file, grid, is_requested, messages.append) for file in files]
    grid = opened[0][0]

    def iterate_drawn_segments() -> _Segments:
        for name, binary_mask in (segment for _, segments in opened for segment in segments):
            if binary_mask.any() and not is_background(name):
                drawn_counts[name] += 1
                yield name, binary_mask

    if label_map.selected_structures or labels.has_overlap:
        label_indices = _merge_structures(iterate_drawn_segments(), structures, labels, grid, messages.append)
    else:
        index_by_class = {name: index for index, name in enumerate(labels.names, 1)} | {"ignore": IGNORED}
        index_by_structure = {name: index_by_class[class_name] for name, class_name in class_by_structure.items()}
        label_indices = merge_segments(iterate_drawn_segments(), grid.shape, index_by_structure.get)
    messages += [f"its {count} segments named {name} were merged." for name, count in drawn_counts.items() if count > 1]
    labelled = set(names if files[0].is_dir() else drawn_counts)
    unlabelled = tuple(name for name in labels.names if labelled.isdisjoint(structures.get(name, ())))
    return LoadedMask(label_indices, grid, MaskMetadata(), unlabelled, tuple(messages))


def _merge_structures(
    segments: _Segments, structures: Mapping[str, list[str]], labels: Labels, grid: Grid, log: Callable[[str], object]
) -> np.ndarray:
    """Merge `segments`. Where classes that are not regions overlap, the first one in `structures` wins."""
    packed = [(name, np.packbits(mask.T)) for name, mask in segments]
    if unknown := sorted({name for name, _ in packed}.difference(*structures.values())):
        raise GumpError(f'the segment "{unknown[0]}" matches no label by name. Select with --structures.')
    label_indices = np.zeros(grid.shape, np.uint8, order="F")
    for class_name, structure_names in structures.items():
        for bits in (bits for name, bits in packed if name in structure_names):
            binary_mask = np.unpackbits(bits, count=label_indices.size).view(bool).reshape(label_indices.T.shape)
            previous = label_indices.T[binary_mask]
            merged = _build_merge_table(labels, class_name)[previous]
            label_indices.T[binary_mask] = np.where(merged, merged, previous)
            if overlap_count := np.count_nonzero(merged == 0):
                log(f"{overlap_count:,} voxels of {class_name} stay with an earlier structure.")
    return label_indices


def _build_merge_table(labels: Labels, name: str) -> np.ndarray:
    """Map each label index to the one that also includes the class `name`, or to 0 if they cannot overlap."""
    table = np.zeros(IGNORED + 1, np.uint8)
    if name == "ignore":
        table[0] = IGNORED
        return table
    class_index = labels.names.index(name)
    combinations = [set(combination.class_indices) for combination in labels.label_combinations]
    candidates = [(n, indices) for n, indices in enumerate(combinations, 1) if class_index in indices]
    for label_index, class_indices in enumerate([set[int](), *combinations]):
        supersets = [(len(indices), n) for n, indices in candidates if class_indices <= indices]
        table[label_index] = min(supersets, default=(0, 0))[1]
    return table
