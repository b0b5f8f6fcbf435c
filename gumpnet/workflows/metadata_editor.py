"""Edit a raw dataset's dataset.json and splits in memory, for the cases that an import adds."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gumpnet.data.dataset import LabelledCase
from gumpnet.data.metadata import METADATA_FILE
from gumpnet.data.splits import SPLITS_FILE, Split, create_default_splits, find_user_splits_file
from gumpnet.files import hash_file, read_json, write_json
from gumpnet.reporting import Reporter
from gumpnet.workflows.import_cases import ImportedCase


class _ImportRecords(BaseModel):
    drafts: set[str] = set()
    replaceable_masks: dict[str, str] | None = None
    """The SHA-256 of each mask that gumpnet wrote and may replace unasked. Earlier releases recorded none."""


class MetadataEditor:
    """The dataset.json of `directory`. Keys that gumpnet does not know are retained."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.original_content = self.read_content()
        self.content = copy.deepcopy(self.original_content)
        self._records = read_json(directory / METADATA_FILE, _ImportRecords)
        self._splits: list[Split] | None = None

    def read_content(self) -> dict[str, Any]:
        """Return the content that the file has now."""
        return read_json(self._directory / METADATA_FILE, dict[str, Any])

    @property
    def drafts(self) -> set[str]:
        """The cases that were drafts before any edit."""
        return self._records.drafts

    def hash_unchanged_masks(self, cases: Iterable[LabelledCase]) -> dict[str, str]:
        """Return by name the mask hashes of those `cases` whose masks are still as gumpnet wrote them."""
        recorded = self._records.replaceable_masks
        hashes = {case.name: hash_file(case.label_file) for case in cases if case.label_file.is_file()}
        return {name: sha256 for name, sha256 in hashes.items() if recorded is None or recorded.get(name) == sha256}

    def record_masks(self, hash_by_case: Mapping[str, str], excluded_names: Collection[str] = ()) -> None:
        """Add `hash_by_case` to the replaceable masks, and remove those of `excluded_names`."""
        merged = (self._records.replaceable_masks or {}) | dict(hash_by_case)
        recorded = {name: sha256 for name, sha256 in sorted(merged.items()) if name not in excluded_names}
        if recorded or self._records.replaceable_masks is not None:
            self.content["replaceable_masks"] = recorded

    def add_labels(self, value_by_name: Mapping[str, int]) -> None:
        """Add `value_by_name` to `labels`, which may be keyed by value as in the Decathlon."""
        is_by_value = all(key.isdecimal() and isinstance(name, str) for key, name in self.content["labels"].items())
        for name, value in value_by_name.items():
            self.content["labels"] |= {str(value): name} if is_by_value else {name: value}

    def declare_unlabelled_classes(self, names_by_case: Mapping[str, list[str]], reporter: Reporter) -> None:
        """Replace the `unlabelled_classes` of the cases in `names_by_case`, and report them."""
        merged = self.content.pop("unlabelled_classes", {}) | dict(names_by_case)
        if declared := {case_name: names for case_name, names in sorted(merged.items()) if names}:
            self.content["unlabelled_classes"] = declared
        cases_by_classes = defaultdict(list)
        for case_name, names in sorted(names_by_case.items()):
            cases_by_classes[", ".join(names)].append(case_name)
        cases_by_classes.pop("", None)
        for classes, case_names in cases_by_classes.items():
            reporter.say(
                f"Unlabelled classes, which count neither as background nor in scores: {classes} in "
                f"{', '.join(case_names)}. They are listed under unlabelled_classes in dataset.json."
            )

    def exclude_drafts_from_validation(
        self, added: Sequence[ImportedCase], previous_names: Collection[str], names: Collection[str]
    ) -> None:
        """Update `drafts` and the splits, as `added` changes the labelled cases from `previous_names` to `names`.

        A score against a draft measures agreement with a model, not accuracy. A user's splits are otherwise preserved.
        """
        labelled = {case.name: case.is_draft for case in added if case.masks is not None}
        drafts = {name for name in names if labelled.get(name, name in self.drafts)}
        if not drafts and not self.drafts:
            return
        file = find_user_splits_file(self._directory)
        stored_splits = read_json(file, list[Split]) if file else None
        if stored_splits is None or stored_splits == _create_splits(previous_names, self.drafts):
            splits = _create_splits(names, drafts)
        else:
            splits = [
                Split(train=sorted({*split.train, *drafts}), val=[name for name in split.val if name not in drafts])
                for split in stored_splits
            ]
        self._splits = None if splits == stored_splits else splits
        self.content["drafts"] = sorted(drafts)

    def write_files(self, directory: Path) -> None:
        """Write dataset.json to `directory`, and splits_final.json if it has changed."""
        write_json(directory / METADATA_FILE, self.content)
        if self._splits is not None:
            write_json(directory / SPLITS_FILE, self._splits)


def _create_splits(names: Collection[str], drafts: Collection[str]) -> list[Split]:
    if not (checked := sorted({*names} - {*drafts})):
        return [Split(train=sorted(drafts), val=[])] if drafts else []
    return [Split(train=sorted([*split.train, *drafts]), val=split.val) for split in create_default_splits(checked)]
