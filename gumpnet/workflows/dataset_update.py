"""Add cases to a raw dataset, or replace their masks, in one transaction."""

from collections.abc import Collection, Sequence
from pathlib import Path

from gumpnet.data.class_names import match_names
from gumpnet.data.dataset import open_dataset
from gumpnet.data.label_maps import LabelMap
from gumpnet.data.labels import LabelClass, Labels
from gumpnet.data.metadata import METADATA_FILE
from gumpnet.data.splits import SPLITS_FILE
from gumpnet.errors import GumpError, raise_if_errors
from gumpnet.files import hash_file
from gumpnet.parallel import get_scan_thread_count, map_collecting_errors
from gumpnet.reporting import Reporter
from gumpnet.transactions import Transaction, open_transaction
from gumpnet.workflows.import_cases import CaseConverter, ImportedCase
from gumpnet.workflows.metadata_editor import MetadataEditor
from gumpnet.workflows.stored_cases import StoredCases


def add_cases(
    directory: Path, cases: Sequence[ImportedCase], label_map: LabelMap, overwrite: bool, reporter: Reporter
) -> None:
    """Add `cases` to the dataset in `directory`, or change nothing if a labelled one is invalid.

    A draft that is still as gumpnet wrote it is replaced. `overwrite` permits replacing any mask, and a scan's header.
    A class that only the dataset or only `label_map` has is declared unlabelled in the cases of the other.
    """
    with open_transaction(directory) as transaction:
        update = _DatasetUpdate(transaction, reporter)
        drafts = [case for case in update.dataset.cases if case.name in update.metadata.drafts]
        own_hashes = update.metadata.hash_unchanged_masks(drafts)
        remedy = None if overwrite else "Add --overwrite to replace it."
        stored = StoredCases(update.dataset, transaction, own_hashes, remedy)
        converter = update.stage_cases(cases, label_map)
        mask_by_case = stored.plan_additions(cases, replace_headers=overwrite)
        own_hashes |= {name: hash_file(mask) for name, mask in mask_by_case.items()}
        checked_names = {case.name for case in cases if case.masks is not None and not case.is_draft}
        update.metadata.record_masks(own_hashes, excluded_names=checked_names)
        update.commit_cases(cases, converter)


def synchronize_cases(directory: Path, cases: Sequence[ImportedCase], reporter: Reporter) -> None:
    """Make the dataset in `directory` agree with `cases`, in which a case without a mask loses its stored one.

    The masks have the dataset's label values. Only those that this function wrote are replaced or deleted.
    """
    with open_transaction(directory) as transaction:
        update = _DatasetUpdate(transaction, reporter)
        own_hashes = update.metadata.hash_unchanged_masks(update.dataset.cases)
        remedy = "It was changed outside the review page, so it is kept. Move it out of the dataset, and train again."
        stored = StoredCases(update.dataset, transaction, own_hashes, remedy)
        withdrawn_names = {case.name for case in cases if case.masks is None}
        stored.plan_withdrawals(sorted(withdrawn_names))
        added = [case for case in cases if case.masks is not None or not stored.has_case(case.name)]
        converter = update.stage_cases(added, LabelMap(update.dataset.labels))
        mask_by_case = stored.plan_additions(added, replace_headers=True)
        own_hashes |= {name: hash_file(mask) for name, mask in mask_by_case.items()}
        update.metadata.record_masks(own_hashes, excluded_names=withdrawn_names)
        update.commit_cases(added, converter, withdrawn_names)


class _DatasetUpdate:
    """A dataset as read under the lock of `transaction`, and the steps that all updates share."""

    def __init__(self, transaction: Transaction, reporter: Reporter) -> None:
        self._transaction, self._reporter = transaction, reporter
        self.dataset, self.metadata = open_dataset(transaction.directory), MetadataEditor(transaction.directory)
        if self.metadata.content.get("dataset") is not None:
            raise GumpError(
                f'{transaction.directory / METADATA_FILE} lists its cases under "dataset". Add the new ones there.'
            )

    def stage_cases(self, cases: Sequence[ImportedCase], label_map: LabelMap) -> CaseConverter:
        """Validate `cases` and write them to the staging directory."""
        dataset, staging_directory = self.dataset, self._transaction.staging_directory
        labels = add_ignore_label_if_needed(_join_classes(dataset.labels, label_map.target), label_map, cases)
        converter = CaseConverter(label_map, labels, dataset.channel_names, staging_directory, self._reporter)
        known_names = convert_cases(converter, cases, dataset.directory) | set(dataset.labels.names)
        absent = [name for name in labels.names if name not in known_names]
        errors = [f'no mask contains the new class "{name}". Correct --labels.' for name in absent]
        raise_if_errors(errors, dataset.directory)
        return converter

    def commit_cases(
        self, cases: Sequence[ImportedCase], converter: CaseConverter, withdrawn_names: Collection[str] = ()
    ) -> None:
        """Describe the staged `cases` in dataset.json and the splits, and commit all planned changes."""
        dataset, metadata, transaction = self.dataset, self.metadata, self._transaction
        self._declare_classes(cases, converter, withdrawn_names)
        previous_names = {case.name for case in dataset.cases}
        names = previous_names.difference(withdrawn_names) | {case.name for case in cases if case.masks is not None}
        metadata.exclude_drafts_from_validation(cases, previous_names, names)
        metadata.content["numTraining"] = len(names)
        metadata.write_files(transaction.staging_directory)
        if (staged_splits := transaction.staging_directory / SPLITS_FILE).is_file():
            if (dataset.directory / SPLITS_FILE).is_file():
                transaction.remove_path(dataset.directory / SPLITS_FILE)
            transaction.add_file(staged_splits, dataset.directory / SPLITS_FILE)
        if metadata.read_content() != metadata.original_content:
            raise GumpError(f"{dataset.directory / METADATA_FILE} was edited during the import. Run it again.")
        if not transaction.is_empty or metadata.content != metadata.original_content:
            transaction.commit(METADATA_FILE)

    def _declare_classes(
        self, cases: Sequence[ImportedCase], converter: CaseConverter, withdrawn_names: Collection[str]
    ) -> None:
        previous, value_by_name = self.dataset.labels, converter.labels.value_by_name
        new_names = [name for name in converter.labels.names if name not in previous.names]
        for source_name, name in match_names(converter.label_map.source.names, converter.labels.names).items():
            if name in new_names:
                self._reporter.say(f"New class: {name} ({value_by_name[name]}).")
            elif name != source_name:
                self._reporter.say(f"{source_name} is imported as {name}.")
        self.metadata.add_labels({n: value for n, value in value_by_name.items() if n not in previous.value_by_name})
        # Unless the new classes are declared unlabelled, they would count as background in the existing masks.
        names_by_case = {
            case.name: [previous.names[index] for index in case.unlabelled_classes] + new_names
            for case in (self.dataset.cases if new_names else ())
        }
        names_by_case |= {name: [] for name in withdrawn_names} | converter.unlabelled_by_case
        self.metadata.declare_unlabelled_classes(names_by_case, self._reporter)


def convert_cases(converter: CaseConverter, cases: Sequence[ImportedCase], source: Path) -> set[str]:
    """Convert `cases` and return the names of the classes that occur. Invalid unlabelled scans are skipped."""
    errors: list[str] = []
    skipped: list[str] = []
    present_classes: set[str] = set()
    labelled, unlabelled = (
        [case for case in cases if (case.masks is None) == is_unlabelled] for is_unlabelled in (False, True)
    )
    for group, group_errors, task in ((labelled, errors, "Importing"), (unlabelled, skipped, "Unlabelled scans")):
        for done_count, class_names in enumerate(
            map_collecting_errors(converter.convert, group, get_scan_thread_count(), group_errors), 1
        ):
            present_classes |= class_names
            converter.reporter.advance(task, done_count / len(group))
        raise_if_errors(errors, source)
    for error in skipped:
        converter.reporter.say(f"Left out {error}")
    return present_classes


def add_ignore_label_if_needed(labels: Labels, label_map: LabelMap, cases: Sequence[ImportedCase]) -> Labels:
    """Return `labels`, with an ignore label if `label_map` or a partly approved mask of `cases` needs one."""
    needs_ignore_label = label_map.source.ignore or any(case.is_sparse for case in cases)
    return labels.add_ignore_label() if needs_ignore_label else labels


def _join_classes(dataset_labels: Labels, source_labels: Labels) -> Labels:
    """Append the classes that only `source_labels` has. Each keeps its label value unless that is in use."""
    classes, matches = list(dataset_labels.classes), match_names(source_labels.names, dataset_labels.names)
    for label in (label for label in source_labels.classes if label.name not in matches):
        used_values = {dataset_labels.ignore or 0, *(value for other in classes for value in other.values)}
        value = max(used_values) + 1 if label.values[0] in used_values else label.values[0]
        classes.append(LabelClass(name=label.name, values=(value,)))
    return Labels(classes=tuple(classes), ignore=dataset_labels.ignore)
