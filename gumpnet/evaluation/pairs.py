"""Pair each reference mask with its prediction, and load both on one grid."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gumpnet.data.class_names import match_names
from gumpnet.data.label_maps import LabelMap, collect_class_names, join_names_and_values, read_mask_values
from gumpnet.data.labels import IGNORED, LabelClass, Labels
from gumpnet.data.laterality import find_mask_side_errors
from gumpnet.data.masks import load_mask, read_mask
from gumpnet.data.metadata import read_unlabelled_classes
from gumpnet.data.pairing import (
    MaskSource,
    Pairing,
    find_scans,
    find_structure_case,
    match_masks,
    pair_masks,
    strip_role_suffix,
)
from gumpnet.errors import GumpError, raise_if_errors
from gumpnet.imaging.alignment import matches_qform
from gumpnet.imaging.io.cases import Case, find_masks
from gumpnet.imaging.io.formats import get_volume_stem
from gumpnet.imaging.io.inventory import is_results_directory
from gumpnet.imaging.io.reader import is_dicom_mask, prefix_errors, read_channels
from gumpnet.imaging.volume import Volume
from gumpnet.parallel import get_scan_thread_count, map_in_order
from gumpnet.reporting import Reporter

# The values that programs write for the foreground of a binary mask.
_BINARY_VALUES = {1, 255, 65535}


class LoadedPair(NamedTuple):
    """A reference and its prediction, as label indices of `labels` on the reference's grid."""

    reference: Volume
    predicted: np.ndarray
    labels: Labels
    """They have an ignore label if the reference has unlabelled voxels."""
    unlabelled_classes: tuple[LabelClass, ...]


@dataclass(frozen=True)
class MaskPair:
    """The reference and predicted mask of one case, with its scan if one was given."""

    name: str
    reference: Path
    prediction: Path
    scan: Case | None = None
    unlabelled_classes: tuple[LabelClass, ...] = ()
    """The classes that a dataset declares unlabelled in the reference."""
    split_masks: Mapping[Path, MaskSource] = field(default_factory=dict)
    """All files of a mask that has several, by the first."""

    @property
    def sources(self) -> tuple[MaskSource, MaskSource]:
        """The reference and the prediction, each with all its files."""
        return self.split_masks.get(self.reference, self.reference), self.split_masks.get(
            self.prediction, self.prediction
        )

    def read_scan(self) -> Volume | None:
        """Read the first channel of the scan, or return None without a scan."""
        return read_channels(self.scan.channels[0])[0] if self.scan else None

    def load(self, label_map: LabelMap, log: Callable[[str], object] = lambda _: None) -> LoadedPair:
        """Load both masks with `label_map`, and pass remarks to `log`.

        A DICOM mask takes the grid of the scan, or else that of the other mask. A prediction on the wrong side is
        scored, because omitting it would bias the mean.
        """
        reference_source, prediction_source = self.sources
        needs_grid = [is_dicom_mask(file) for file in (self.reference, self.prediction)]
        scan = self.read_scan() if any(needs_grid) else None
        grid = scan.grid if scan else read_mask(prediction_source, label_map, None).grid if needs_grid[0] else None
        reference = load_mask(reference_source, label_map, grid if needs_grid[0] else None)
        prediction = read_mask(prediction_source, label_map, grid or reference.grid)
        if matches_qform(reference.grid, prediction.grid):  # The reference was saved by an ITK-based program.
            prediction = replace(prediction, grid=reference.grid)
        with prefix_errors(self.prediction):
            predicted = prediction.align_to(reference.grid).label_indices
        labels, expected, approval = label_map.source, reference.labelled_indices, reference.metadata.approval
        messages = [*reference.messages, *prediction.messages]
        messages += [
            f"in the prediction, {e}" for e in find_mask_side_errors(Volume(predicted, reference.grid), labels)
        ]
        if approval and approval.slices is not None:
            messages.append(f"only the {len(approval.slices)} approved slices of its reference are scored.")
        if reference.unlabelled_classes:
            messages.append(f"not scored, as unlabelled in its reference: {', '.join(reference.unlabelled_classes)}.")
        for message in messages:
            log(f"{self.name}: {message}")
        unlabelled = (label for label in labels.classes if label.name in reference.unlabelled_classes)
        return LoadedPair(
            Volume(expected, reference.grid),
            predicted,
            labels.add_ignore_label() if expected.max() == IGNORED else labels,
            (*self.unlabelled_classes, *unlabelled),
        )


def resolve_label_map(pairs: Sequence[MaskPair], label_map: LabelMap | None) -> LabelMap:
    """Return `label_map`, or else one map for all masks of `pairs`, from their class names and values."""
    if label_map:
        return label_map
    names_by_source = collect_class_names(dict.fromkeys(pair.sources[side] for side in (0, 1) for pair in pairs))

    def read_values(source: MaskSource) -> set[int]:
        if names := names_by_source[source]:
            return {value for name, values in names.items() if name != "ignore" for value in values}
        with suppress(GumpError):  # The error is reported when the pair is scored.
            return read_mask_values(source)
        return set()

    values_by_source = dict(
        zip(names_by_source, map_in_order(read_values, names_by_source, get_scan_thread_count()), strict=True)
    )
    values = set[int]().union(*(values for source, values in values_by_source.items() if not names_by_source[source]))
    with prefix_errors(pairs[0].reference.parent):
        label_map = join_names_and_values(names_by_source, values)
    value_pairs = []
    for pair in pairs:
        if not all(source in names_by_source for source in pair.sources):
            continue
        expected, actual = (names_by_source[source] for source in pair.sources)
        if not (expected and actual):
            if not label_map.has_same_values(expected or actual):
                named, unnamed = (pair.reference, pair.prediction) if expected else (pair.prediction, pair.reference)
                raise GumpError(
                    f"{named}: its segments are identified by name, and those of {unnamed} only by value. Add -d, -m "
                    "or --labels to map names to values."
                )
            value_pairs.append((pair, values_by_source[pair.sources[0]], values_by_source[pair.sources[1]]))
        elif not match_names(expected, actual):
            raise GumpError(
                f"{pair.prediction} and {pair.reference} have no segment name in common. Use the same names."
            )
    _require_common_values(value_pairs)
    return label_map


def _require_common_values(value_pairs: Sequence[tuple[MaskPair, set[int], set[int]]]) -> None:
    """Raise if references and predictions evidently number their classes differently, which would score as Dice 0."""
    for directory in {pair.prediction.parent for pair, _, _ in value_pairs}:
        entries = [entry for entry in value_pairs if entry[0].prediction.parent == directory]
        is_disjoint = set[int]().union(*(e[1] for e in entries)).isdisjoint(value for e in entries for value in e[2])
        for pair, expected, actual in entries:
            is_binary = len(expected) == len(actual) == 1 and expected != actual and expected | actual <= _BINARY_VALUES
            if expected and actual and (is_disjoint or is_binary):
                expected_text, actual_text = (", ".join(map(str, sorted(values)[:10])) for values in (expected, actual))
                raise GumpError(
                    f"{pair.reference} has the label values {expected_text}, but {pair.prediction} has {actual_text}. "
                    f"If they denote one class, merge them, as in --labels foreground={min(expected)}+{min(actual)}. "
                    "Otherwise name each with --labels."
                )


def find_mask_pairs(
    references: Path, predictions: Path, scans: Path | None, reporter: Reporter, label_map: LabelMap | None = None
) -> list[MaskPair]:
    """Pair the masks in `references` and `predictions`, through the cases in `scans` if given.

    Every reference must have a prediction, because omitting failed cases would bias the mean. Unlabelled classes are
    those of the dataset that contains `references`, or else those of `label_map`.
    """
    for path in (references, predictions):
        if not path.exists():
            raise GumpError(f"{path} is not a file or directory. Give the directory that contains the masks.")
    cases = {case.name: case for case in find_scans(scans, references)} if scans else {}
    if scans:
        expected, actual = (pair_masks(list(cases.values()), scans, path) for path in (references, predictions))
        unmatched = [f"{file} has no scan in {scans}. Add it." for file in expected.unmatched_masks]
        raise_if_errors(expected.errors + unmatched, references)
        unscored = [name for name in actual.source_by_case if name not in expected.source_by_case]
    else:
        expected, actual = _pair_by_name(references, predictions, reporter)
        unscored = [get_volume_stem(file) or file.name for file in actual.unmatched_masks]
    reference_files, prediction_files = expected.mask_by_case, actual.mask_by_case
    if not reference_files:
        raise GumpError(f"{references} contains no mask. Check the path.")
    missing = [file for name, file in reference_files.items() if name not in prediction_files]
    missing_errors = [f"{file} has no prediction. Predict it, or remove it from the references." for file in missing]
    raise_if_errors(missing_errors + actual.errors, predictions)
    if unscored:
        reporter.say(f"Not scored, for lack of a reference: {', '.join(unscored)}.")
    dataset_directory = next(iter(reference_files.values())).absolute().parent.parent
    unlabelled = read_unlabelled_classes(dataset_directory) or (label_map.unlabelled_by_case if label_map else {})
    sources = [*expected.source_by_case.values(), *actual.source_by_case.values()]
    split_masks: dict[Path, MaskSource] = {source[0]: source for source in sources if isinstance(source, tuple)}
    return [
        MaskPair(name, file, prediction_files[name], cases.get(name), unlabelled.get(name, ()), split_masks)
        for name, file in reference_files.items()
    ]


def _pair_by_name(references: Path, predictions: Path, reporter: Reporter) -> tuple[Pairing, Pairing]:
    """Return the references and the predictions by case. The references take the role of the scans."""
    expected, actual = find_masks(references), find_masks(predictions)
    # The predictions, or other gump results, may be in a subdirectory of the references.
    expected.directories = [d for d in expected.directories if not (d.samefile(predictions) or is_results_directory(d))]
    raise_if_errors(expected.errors, references)
    for message in expected.messages:
        reporter.say(message)
    prediction_files = dict(actual.list_named_paths())
    reference_files = _name_references(expected.list_named_paths(), prediction_files, reporter)
    if references.is_file() and predictions.is_file():
        pairing = Pairing(dict.fromkeys(reference_files, predictions))
    elif predictions.is_file() and (name := find_structure_case(references, expected, prediction_files)):
        reference_files = {name: references}
        pairing = match_masks(reference_files, prediction_files.items())
    elif name := find_structure_case(predictions, actual, reference_files):
        pairing = match_masks(reference_files, [(name, predictions)])
    else:
        pairing = match_masks(reference_files, prediction_files.items())
    pairing.errors[:0] = actual.errors
    return Pairing(dict(reference_files)), pairing


def _name_references(
    named_files: Sequence[tuple[str, Path]], prediction_names: Collection[str], reporter: Reporter
) -> dict[str, Path]:
    """Return `named_files` by case name, which lacks a role suffix unless the prediction has it too."""
    references: dict[str, tuple[str, Path]] = {}
    for name, file in named_files:  # They are sorted, so a scan `a` precedes its mask `a_seg`.
        case_name = name if name in prediction_names else strip_role_suffix(name)
        if case_name in references:
            previous_name, previous_file = references[case_name]
            if previous_name != case_name:
                raise GumpError(f"{previous_file} and {file} are masks of one scan. Keep or give only one.")
            reporter.say(f"Skipped {previous_file}: it is taken for the scan of {file.name}.")
        references[case_name] = name, file
    return {case_name: file for case_name, (_, file) in references.items()}
