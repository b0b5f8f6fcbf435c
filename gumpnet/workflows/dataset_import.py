"""`import`: validate and convert every case, then create a dataset or add to one. The source is never modified."""

import re
import shutil
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gumpnet.data.dataset import find_raw_dataset, is_ct, write_dataset_metadata
from gumpnet.data.label_maps import LabelMap
from gumpnet.data.layouts import ImportOptions, SourceDataset, detect_layout, open_source
from gumpnet.errors import GumpError, raise_if_errors
from gumpnet.files import hash_file, lock_directory
from gumpnet.imaging.io.cases import find_name_conflicts, group_channels
from gumpnet.imaging.io.formats import get_volume_stem
from gumpnet.paths import DataDirectories, parse_dataset_name, require_unused_dataset
from gumpnet.reporting import NULL_REPORTER, Reporter
from gumpnet.workflows.dataset_update import (
    add_cases,
    add_ignore_label_if_needed,
    convert_cases,
)
from gumpnet.workflows.import_cases import (
    CaseConverter,
    ImportedCase,
    MaskAcceptancePolicy,
    infer_channel_names,
)
from gumpnet.workflows.metadata_editor import MetadataEditor
from gumpnet.workflows.stored_cases import get_mask_path


@dataclass(frozen=True)
class CaseSelection:
    """Which masks and scans of the source are imported."""

    policy: MaskAcceptancePolicy = "checked"
    include_unlabelled: bool = False
    """Whether scans without an accepted mask go to imagesUn."""


def import_dataset(
    directories: DataDirectories,
    root: Path,
    dataset_id: int,
    name: str | None,
    options: ImportOptions,
    reporter: Reporter = NULL_REPORTER,
    selection: CaseSelection = CaseSelection(),
) -> Path:
    """Import `root` atomically as a new dataset with `dataset_id` and `name`, and return its directory."""
    source, cases = _select_cases(root, _resolve_layout(root, options), options, selection, reporter)
    if source.label_map.source.has_overlap:
        raise GumpError(
            f"{root} has overlapping regions, which a new dataset cannot import. Copy it to {directories.raw}."
        )
    name = name or re.sub(r"\W+", "_", source.name).strip("_")
    roots = [directories.raw, directories.preprocessed, directories.results]
    target = directories.raw / require_unused_dataset(roots, dataset_id, name)
    channel_names = options.channel.split(",") if options.channel else source.channel_names
    channel_names = channel_names or infer_channel_names(cases[0].channels[0], cases[0].read_all_channels())
    labels = add_ignore_label_if_needed(source.label_map.target, source.label_map, cases)
    reporter.say(
        f"{sum(case.masks is not None for case in cases)} cases of {' + '.join(channel_names)}, with "
        f"{', '.join(f'{label} ({value})' for label, value in labels.value_by_name.items())}."
    )
    with _use_staging_directory(target) as staging_directory:
        converter = CaseConverter(source.label_map, labels, channel_names, staging_directory, reporter)
        present_classes = convert_cases(converter, cases, root)
        absent = [name for name in labels.names if name not in present_classes]
        raise_if_errors([f'no mask contains "{name}". Name the values with --labels.' for name in absent], root)
        write_dataset_metadata(staging_directory, channel_names, {"background": 0} | labels.value_by_name)
        _describe_cases(converter, cases)
        require_unused_dataset(roots, dataset_id, name)  # Another import may have finished before this one's lock.
        staging_directory.rename(target)
    return target


def add_to_dataset(
    directories: DataDirectories,
    root: Path,
    dataset_id: int,
    options: ImportOptions,
    selection: CaseSelection,
    overwrite: bool,
    reporter: Reporter = NULL_REPORTER,
) -> Path:
    """Add the cases in `root` to the dataset `dataset_id`, and return its directory."""
    dataset, layout = find_raw_dataset(directories, str(dataset_id)), _resolve_layout(root, options)
    options = replace(options, default_label_map=LabelMap(dataset.labels))
    source, cases = _select_cases(root, layout, options, selection, reporter)
    label_map = source.label_map
    if label_map.source.classes != dataset.labels.classes and (
        dataset.labels.has_overlap or label_map.source.has_overlap
    ):
        raise GumpError(
            f"{dataset.directory} has the classes {', '.join(dataset.labels.names)}. Overlapping regions can only be "
            "added with the dataset's own classes and values, so leave out --labels."
        )
    if source.channel_names and list(map(is_ct, source.channel_names)) != dataset.is_ct:
        raise GumpError(
            f"{root} has the channels {', '.join(source.channel_names)}, but {dataset.directory} has "
            f"{', '.join(dataset.channel_names)}. Import it as a separate dataset."
        )
    add_cases(dataset.directory, cases, label_map, overwrite, reporter)
    return dataset.directory


def _describe_cases(converter: CaseConverter, cases: Sequence[ImportedCase]) -> None:
    """Record the unlabelled classes and the drafts of `cases` in the new dataset that `converter` wrote."""
    metadata, labelled = MetadataEditor(converter.directory), [case for case in cases if case.masks is not None]
    metadata.declare_unlabelled_classes(converter.unlabelled_by_case, converter.reporter)
    metadata.exclude_drafts_from_validation(cases, (), [case.name for case in labelled])
    drafts = {case.name: get_mask_path(converter.directory, case) for case in labelled if case.is_draft}
    metadata.record_masks({name: hash_file(mask) for name, mask in drafts.items()})
    metadata.write_files(converter.directory)


def _resolve_layout(root: Path, options: ImportOptions) -> str:
    for directory in (root, options.masks or root):
        if not directory.is_dir():
            raise GumpError(f"{directory} is not a directory. Give the unpacked dataset.")
    return options.layout or detect_layout(root, options)


def _select_cases(
    root: Path, layout: str, options: ImportOptions, selection: CaseSelection, reporter: Reporter
) -> tuple[SourceDataset, list[ImportedCase]]:
    source = open_source(root, layout, options)
    raise_if_errors(source.errors + ["it has no scan with a mask."] * (not source.cases), root)
    for message in (f"Layout {layout}.", *source.messages):
        reporter.say(message)
    cases = [
        replace(case, is_draft=case.name in source.drafts).apply_policy(selection.policy)
        for case in _list_cases(source, root)
    ]
    if all(case.masks is None for case in cases):
        raise GumpError(
            f"{options.masks or root}: none of its masks has been checked. Correct or approve some with gump review, "
            "or add --drafts to train on gumpnet's own drafts."
        )
    action = "Unlabelled" if selection.include_unlabelled else "Left out"
    missing_reason = "for lack of an approved mask" if selection.policy == "approved" else "for lack of a mask"
    for is_draft, cause in ((True, "as unchecked drafts"), (False, missing_reason)):
        if names := [case.name for case in cases if case.masks is None and case.is_draft == is_draft]:
            reporter.say(f"{action}, {cause}: {', '.join(names)}.")
    return source, [case for case in cases if case.masks is not None or selection.include_unlabelled]


def _list_cases(source: SourceDataset, root: Path) -> list[ImportedCase]:
    """Return the cases of `source`. A layout lists one file per scan, so CASE_0001 and so on are grouped here."""
    labelled = [ImportedCase(case.name, (case.scan,), case.masks) for case in source.cases]
    unlabelled = [(get_volume_stem(s) or s.name if isinstance(s, Path) else s.name, s) for s in source.unlabelled]
    channel_count = 1 + sum(
        bool(re.fullmatch(rf"{re.escape(labelled[0].name)}_\d{{4}}", stem)) for stem, _ in unlabelled
    )
    if channel_count == 1:
        cases = labelled + [ImportedCase(stem.removesuffix("_0000"), (scan,)) for stem, scan in unlabelled]
    else:
        scans = [*(case.scan for case in source.cases), *source.unlabelled]
        grouped, errors = group_channels(
            [(get_volume_stem(Path(str(s))) or "", Path(str(s))) for s in scans], channel_count
        )
        raise_if_errors(errors, root)
        masks = {case.name: case.masks for case in source.cases}
        cases = [ImportedCase(case.name, case.channels, masks.get(case.name)) for case in grouped]
    raise_if_errors(find_name_conflicts([(case.name, case.channels[0]) for case in cases]), root)
    return cases


@contextmanager
def _use_staging_directory(target: Path) -> Generator[Path]:
    lock_root = target.with_name(f".importing-{parse_dataset_name(target.name)[0]}")
    with lock_directory(lock_root):
        shutil.rmtree(lock_root / target.name, ignore_errors=True)
        try:
            yield lock_root / target.name
        finally:
            shutil.rmtree(lock_root, ignore_errors=True)
