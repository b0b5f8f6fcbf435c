"""Map a source's masks to classes, by label values as in `sacrum=25+26,background=4` or by structure names."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from gumpnet.data.class_names import match_names
from gumpnet.data.labels import LabelClass, Labels, apply_lookup_table, count_values, require_class_count
from gumpnet.data.mask_metadata import read_previous_labels
from gumpnet.data.metadata import DatasetMetadata
from gumpnet.data.pairing import MaskSource, format_mask_source, list_mask_files
from gumpnet.errors import GumpError, UsageError
from gumpnet.imaging.io.label_volumes import MAX_LABEL_VALUE
from gumpnet.imaging.io.reader import normalize_name, prefix_errors, read_labels, read_segment_values

ValuesByName = Mapping[str, tuple[int, ...]]
"""The class names of one mask, each with its label values. A structure that only its name identifies has none."""


def is_background(name: str) -> bool:
    """Return whether `name` denotes the background."""
    return normalize_name(name) == "background"


def is_named(labels: Labels) -> bool:
    """Return whether `labels` has names, and not only the numbers of `Labels.from_values`."""
    return any(label.name != str(label.values[0]) for label in labels.classes)


@dataclass(frozen=True)
class LabelMap:
    """The rules for reading a source's masks as label indices."""

    source: Labels
    """The classes, with the label values of the source's masks."""
    background_values: tuple[int, ...] = ()
    """Values that become background."""
    selected_structures: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The names of each class's structures. If this is not empty, all other structures are ignored."""
    has_values: bool = True
    """False if the classes are identified by name only."""
    unlabelled_by_case: Mapping[str, tuple[LabelClass, ...]] = field(default_factory=dict)
    """The classes that the source declares unlabelled in each case."""
    is_explicit: bool = False
    """True if the user named the values of these very masks, which may rename the classes that a mask stores."""

    @staticmethod
    def from_values(values_by_name: dict[str, list[int]]) -> LabelMap:
        """Create a map from `values_by_name`, in which no value may belong to two classes."""
        background_values = [
            value for name, values in values_by_name.items() if name.casefold() == "background" for value in values
        ]
        foreground = {name: values for name, values in values_by_name.items() if name.casefold() != "background"}
        labels = DatasetMetadata(channel_names={0: ""}, labels=foreground).to_labels()
        for combination in labels.label_combinations:
            if combination.class_indices[1:]:
                names = " and ".join(f'"{labels.names[index]}"' for index in combination.class_indices[:2])
                raise GumpError(
                    f"the value {combination.values[0]} belongs to both {names}. Import each value as a class, and "
                    "then declare the regions in dataset.json."
                )
        if conflicts := set(background_values) & {value for values in foreground.values() for value in values}:
            raise GumpError(f"the value {min(conflicts)} is both background and a class.")
        return LabelMap(labels, tuple(background_values))

    @staticmethod
    def from_option(labels: str | Mapping[str, Sequence[int]]) -> LabelMap:
        """Create the map that the user gave as `labels`: the text of --labels, or the values of each class."""
        if isinstance(labels, str):
            return LabelMap.parse(labels)
        with prefix_errors("labels"):
            return replace(LabelMap.from_values({n: list(values) for n, values in labels.items()}), is_explicit=True)

    @staticmethod
    def parse(text: str) -> LabelMap:
        """Parse the `text` of --labels, such as `sacrum=1,left_hip=2+3,rib=11-20`."""
        values_by_name: dict[str, list[int]] = {}
        for entry in filter(str.strip, text.split(",")):
            name, _, values = entry.rpartition("=")
            ranges = [re.fullmatch(r"\s*(\d{1,5})\s*(?:-\s*(\d{1,5})\s*)?", term) for term in values.split("+")]
            spans = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in ranges if match]
            if not name.strip() or len(spans) < len(ranges) or not all(s and s[-1] <= MAX_LABEL_VALUE for s in spans):
                raise UsageError(f'--labels: cannot parse "{entry}". Write it like sacrum=1,left_hip=2+3,rib=11-20.')
            values_by_name.setdefault(name.strip(), []).extend(value for span in spans for value in span)
        with prefix_errors("--labels"):
            return replace(LabelMap.from_values(values_by_name), is_explicit=True)

    @staticmethod
    def from_names(masks: Iterable[ValuesByName]) -> LabelMap:
        """Create one numbering for the classes of `masks`. A class keeps its first values unless they are in use."""
        values_by_name: dict[str, tuple[int, ...]] = {}
        for mask in masks:
            matches, used_values = match_names(mask, values_by_name), set[int]().union(*values_by_name.values())
            for name, values in mask.items():
                if name not in matches and not is_background(name):
                    values_by_name[name] = values if used_values.isdisjoint(values) else ()
        require_class_count(len(values_by_name.keys() - {"ignore"}))
        used_values = set[int]().union(*values_by_name.values())
        unused_values = (value for value in itertools.count(1) if value not in used_values)
        numbered = {name: values or (next(unused_values),) for name, values in values_by_name.items()}
        ignore = next((numbered.pop(name)[0] for name in list(numbered) if name.casefold() == "ignore"), None)
        if not numbered:
            raise GumpError("there is no structure other than the background. Check the masks.")
        classes = [LabelClass(name=name, values=values) for name, values in numbered.items()]
        classes.sort(key=lambda label: sorted(label.values))
        return LabelMap(Labels(classes=tuple(classes), ignore=ignore), has_values=False)

    @staticmethod
    def from_structures(selection: str | Mapping[str, Sequence[str]], base_map: LabelMap | None) -> LabelMap:
        """Create a map from the `selection` of --structures, such as `bladder=Vescica,femur=Femur_L+Femur_R,Rectum`.

        A mapping gives the structures of each class. Only the classes of `base_map` that are named are retained.
        """
        entries = _split_structures(selection) if isinstance(selection, str) else selection.items()
        selected_structures: dict[str, tuple[str, ...]] = {}
        for name, structures in entries:
            if not (name and structures and all(structures)) or is_background(name) or name in selected_structures:
                entry = f"{name}={'+'.join(structures)}"
                raise UsageError(f'--structures: cannot parse "{entry}". Example: bladder=Vescica,femur=FemL+FemR.')
            selected_structures[name] = tuple(structures)
        with prefix_errors("--structures"):
            base_map = base_map or LabelMap.from_names([dict.fromkeys(selected_structures, ())])
        class_names = match_names(selected_structures, base_map.source.names)
        if not class_names or len(class_names) < len(selected_structures):
            raise UsageError(f"--structures may name the classes {', '.join(base_map.source.names)}, as in CLASS=NAME.")
        retained = base_map.source.select_classes(class_names.values()).classes
        other_values = {v for label in base_map.source.classes for v in label.values} - {
            v for c in retained for v in c.values
        }
        return replace(
            base_map,
            source=Labels(classes=retained, ignore=base_map.source.ignore),
            background_values=(*base_map.background_values, *sorted(other_values)),
            selected_structures={class_names[name]: structures for name, structures in selected_structures.items()},
        )

    @property
    def target(self) -> Labels:
        """The labels to write: the source's, or values counted from 1 if any class merges several values."""
        if all(len(label.values) == 1 for label in self.source.classes):
            return self.source
        classes = tuple(c.model_copy(update={"values": (n,)}) for n, c in enumerate(self.source.classes, 1))
        return Labels(classes=classes, ignore=self.source.ignore and len(classes) + 1)

    def to_label_indices(self, values: np.ndarray) -> np.ndarray:
        """Convert the source's label `values` to label indices."""
        table = np.arange(np.iinfo(values.dtype).max + 1, dtype=values.dtype)
        table[[value for value in self.background_values if value < len(table)]] = 0
        return self.source.to_label_indices(apply_lookup_table(values, table))

    def has_same_values(self, names: ValuesByName) -> bool:
        """Return whether a mask with the classes `names` numbers them as this map does."""
        values_by_name = {label.name: label.values for label in self.source.classes}
        return all(names[name] == values_by_name[match] for name, match in match_names(names, values_by_name).items())

    def find_structures(self, names: Collection[str]) -> dict[str, list[str]]:
        """Return each class's selected structures among `names`, or else the structure that is named like the class.

        The classes are in order of precedence. If there is an ignore label, "ignore" is the last.
        """
        class_names = [*(self.selected_structures or self.source.names), *["ignore"] * bool(self.source.ignore)]
        by_class_name = match_names(class_names, names)
        requested = {name for structures in self.selected_structures.values() for name in structures}

        def find_requested(name: str) -> list[str]:
            if name in names:
                return [name]
            # The segments of a DICOM mask that have one name are numbered, as in Lesion #1.
            stems = {other: re.sub(r" #\d+$", "", other) for other in names if other not in requested}
            match = match_names([name], {*stems, *stems.values()}).get(name)
            return [other for other, stem in stems.items() if match in (other, stem)]

        structures_by_class = {}
        for class_name in class_names:
            selected = [
                name for entry in self.selected_structures.get(class_name, ()) for name in find_requested(entry)
            ]
            namesakes = [by_class_name[class_name]] if class_name in by_class_name else []
            structures_by_class[class_name] = list(dict.fromkeys(selected)) or namesakes
        return structures_by_class


def _split_structures(text: str) -> Iterator[tuple[str, Sequence[str]]]:
    for entry in filter(str.strip, text.split(",")):
        name, _, joined = entry.rpartition("=")
        structures = [structure.strip() for structure in joined.split("+")]
        yield name.strip() or structures[0], structures


def read_class_names(source: MaskSource) -> ValuesByName:
    """Return the names of the structures or classes in the mask `source`, without reading its voxels."""
    files = list_mask_files(source)
    segments = {name: value for file in files for name, value in read_segment_values(file).items()}
    with prefix_errors(format_mask_source(source)):
        require_class_count(len(segments))
    if segments:
        return {name: (value,) if value else () for name, value in segments.items() if not is_background(name)}
    if not ((labels := read_previous_labels(files[0])) and is_named(labels)):
        return {}
    return {label.name: label.values for label in labels.classes} | (
        {"ignore": (labels.ignore,)} if labels.ignore else {}
    )


def collect_class_names(sources: Iterable[MaskSource]) -> dict[MaskSource, ValuesByName]:
    """Return the class names of each of `sources`. An unreadable mask is omitted, and reported when it is loaded."""
    names_by_source = {}
    for source in sources:
        with suppress(GumpError):
            names_by_source[source] = read_class_names(source)
    return names_by_source


def read_mask_values(source: MaskSource) -> set[int]:
    """Return the positive label values in `source`, which is a mask without names."""
    return set(count_values(read_labels(list_mask_files(source)[0]).voxels))


def infer_label_map(sources: Sequence[MaskSource]) -> LabelMap:
    """Create one map for the masks `sources`, from their class names, or for masks without names from their values."""
    names_by_source = {source: read_class_names(source) for source in sources}
    values = set[int]().union(*(read_mask_values(source) for source, names in names_by_source.items() if not names))
    with prefix_errors(format_mask_source(sources[0])):
        return join_names_and_values(names_by_source, values)


def join_names_and_values(names_by_source: Mapping[MaskSource, ValuesByName], values: Collection[int]) -> LabelMap:
    """Create one map for the masks with names, and for those without, which contain `values`."""
    named = {source: names for source, names in names_by_source.items() if names}
    if not named:
        return LabelMap(Labels.from_values(values))
    label_map = LabelMap.from_names(named.values())
    if len(named) == len(names_by_source):
        return label_map
    labels = label_map.source
    other_values = set(values).difference([labels.ignore], *(label.values for label in labels.classes))
    classes = [*labels.classes, *(Labels.from_values(other_values).classes if other_values else ())]
    return LabelMap(Labels(classes=tuple(sorted(classes, key=lambda c: sorted(c.values))), ignore=labels.ignore))
