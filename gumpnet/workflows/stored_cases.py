"""Compare staged cases with those of a raw dataset, and plan the changes to its scans and masks."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from gumpnet.data.dataset import UNLABELLED_DIRECTORY, LabelledCase, RawDataset
from gumpnet.data.pairing import strip_role_suffix
from gumpnet.errors import GumpError, raise_if_errors
from gumpnet.files import hash_file
from gumpnet.imaging.alignment import align_to_grid
from gumpnet.imaging.io.cases import Case, find_masks, group_channels
from gumpnet.imaging.io.formats import get_volume_stem
from gumpnet.imaging.io.inventory import build_inventory
from gumpnet.imaging.io.reader import list_source_files, read_labels
from gumpnet.imaging.volume import Grid
from gumpnet.transactions import Transaction
from gumpnet.workflows.import_cases import ImportedCase

_SCAN_DIRECTORY, _MASK_DIRECTORY = "imagesTr", "labelsTr"
# Headers store float32. The absolute tolerance is in voxels.
_HEADER_RELATIVE_TOLERANCE, _HEADER_ABSOLUTE_TOLERANCE = 1e-5, 1e-4


def get_mask_path(dataset_directory: Path, case: Case) -> Path:
    """Return the path in `dataset_directory` to which an import writes the mask of `case`."""
    return dataset_directory / _MASK_DIRECTORY / f"{case.name}{case.mask_suffix}"


class StoredCases:
    """The cases of `dataset`, whose changes are planned in `transaction`.

    The masks of `own_names` are as gumpnet wrote them. Replacing or deleting any other is an error that ends with
    `remedy`, or is permitted if `remedy` is None.
    """

    def __init__(
        self, dataset: RawDataset, transaction: Transaction, own_names: Collection[str], remedy: str | None
    ) -> None:
        self._dataset, self._transaction = dataset, transaction
        self._own_names, self._remedy = own_names, remedy
        self._labelled = {case.name: case for case in dataset.cases}
        self._scans = {case.name.casefold(): case for case in self._find_scans(dataset.directory)}
        self._paths_by_name: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for subdirectory in (_SCAN_DIRECTORY, UNLABELLED_DIRECTORY):
            for stem, path in self._list_scan_paths(dataset.directory / subdirectory):
                self._paths_by_name[subdirectory, re.sub(r"(?<=.)_\d{4}$", "", stem).casefold()].append(path)
        if (dataset.directory / _MASK_DIRECTORY).is_dir():
            paired_masks = {case.label_file for case in dataset.cases}
            for stem, path in find_masks(dataset.directory / _MASK_DIRECTORY).list_named_paths():
                for name in {stem, strip_role_suffix(stem)} if path not in paired_masks else ():
                    self._paths_by_name[_MASK_DIRECTORY, name.casefold()].append(path)

    def has_case(self, name: str) -> bool:
        """Return whether the dataset has a labelled or unlabelled case called `name`."""
        return name.casefold() in self._scans

    def plan_additions(self, cases: Sequence[ImportedCase], replace_headers: bool) -> dict[str, Path]:
        """Plan to add the staged files of `cases`, and return by case the staged masks that the dataset will have.

        `replace_headers` permits replacing a scan by one with the same voxels. All conflicts are raised together.
        """
        staged_scans = {case.name: case for case in self._find_scans(self._transaction.staging_directory)}
        mask_by_case, errors = {}, []
        for case in (case for case in cases if case.name in staged_scans):
            try:
                is_header_changed = self._plan_scan(case, staged_scans[case.name], replace_headers)
                if case.masks is not None and (mask := self._plan_mask(case, is_header_changed)):
                    mask_by_case[case.name] = mask
            except GumpError as error:
                errors.append(str(error))
        raise_if_errors(errors, self._dataset.directory)
        return mask_by_case

    def plan_withdrawals(self, names: Iterable[str]) -> None:
        """Plan to delete the masks of the cases in `names`, and to move their scans to imagesUn."""
        errors = []
        for name in names:
            if name in self._labelled and name not in self._own_names and self._remedy:
                errors.append(f"{self._labelled[name].label_file} is no longer approved. {self._remedy}")
            elif name in self._labelled:
                self._remove_images(self._labelled[name].label_file)
            if (stored := self._scans.get(name.casefold())) and stored.name == name:
                self._move_scan(stored, UNLABELLED_DIRECTORY)
        raise_if_errors(errors, self._dataset.directory)

    def _plan_scan(self, case: ImportedCase, staged: Case, replace_headers: bool) -> bool:
        """Plan the scan of `case`, and return whether it replaces one with another header."""
        stored = self._scans.get(case.name.casefold())
        subdirectory = _SCAN_DIRECTORY if case.masks is not None else (stored or staged).source_path.parent.name
        if case.name not in self._labelled:
            self._require_no_other_files(case, stored, subdirectory)
        if stored and stored.name != case.name:
            raise GumpError(f"{case.channels[0]}: the dataset has a case called {stored.name}. Rename this one.")
        if stored and not _has_other_header(case, stored, staged):
            self._move_scan(stored, subdirectory)
            return False
        if stored:
            self._require_replaceable_header(case, stored, replace_headers)
            self._remove_images(*_get_paths(stored))
        for path in _get_paths(staged):
            self._transaction.add_file(path, self._dataset.directory / subdirectory / path.name)
        return stored is not None

    def _require_no_other_files(self, case: ImportedCase, stored: Case | None, subdirectory: str) -> None:
        """Raise if files that form no complete case would be replaced by those of `case`, or be grouped with them."""
        name = case.name.casefold()
        if case.masks is not None and (masks := self._paths_by_name[_MASK_DIRECTORY, name]):
            raise GumpError(f"{masks[0]} has the name of {case.channels[0]}, but no scan. Rename or move one of them.")
        for path in self._paths_by_name[subdirectory, name]:
            if not (stored and path in stored.channels):
                raise GumpError(f"{path} has the case name of {case.channels[0]}. Rename or move one of them.")

    def _require_replaceable_header(self, case: ImportedCase, stored: Case, replace_headers: bool) -> None:
        if case.masks is None and case.name in self._labelled:
            remedy = "Its mask has the old one, so import the scan together with a mask, and add --overwrite."
        elif not all(path.is_file() and get_volume_stem(path) for path in _get_paths(stored)):
            remedy = "A DICOM series is never replaced, so move that case out of the dataset first."
        elif not replace_headers:
            remedy = "Add --overwrite to replace it."
        else:
            return
        raise GumpError(
            f"{stored.channels[0]} has the voxels of {case.channels[0]}, but another spacing, origin or orientation. "
            + remedy
        )

    def _plan_mask(self, case: ImportedCase, is_header_changed: bool) -> Path | None:
        """Plan the mask of `case`. Return its staged file, or None if an equal mask with other bytes is retained."""
        mask = get_mask_path(self._transaction.staging_directory, case)
        if stored := self._labelled.get(case.name):
            if stored.label_file.is_file() and hash_file(stored.label_file) == hash_file(mask):
                return mask
            if case.name not in self._own_names:
                if not is_header_changed and self._is_same_mask(stored, mask):
                    return None
                if self._remedy:
                    raise GumpError(f"{stored.label_file} differs from the new mask. {self._remedy}")
            self._remove_images(stored.label_file)
        self._transaction.add_file(mask, get_mask_path(self._dataset.directory, case))
        return mask

    def _is_same_mask(self, stored: LabelledCase, staged_file: Path) -> bool:
        value_by_name = self._dataset.labels.value_by_name
        staged = read_labels(staged_file, value_by_name)
        try:
            mask = read_labels(stored.label_file, value_by_name, staged.grid)
            return np.array_equal(align_to_grid(mask, staged.grid, allow_cropped=True), staged.voxels)
        except GumpError:
            return False

    def _move_scan(self, case: Case, subdirectory: str) -> None:
        directory = case.source_path.parent
        for path in _list_image_paths(_get_paths(case)) if directory.name != subdirectory else ():
            self._transaction.move_path(path, self._dataset.directory / subdirectory / path.relative_to(directory))

    def _remove_images(self, *image_paths: Path) -> None:
        for path in _list_image_paths(image_paths):
            self._transaction.remove_path(path)

    def _list_scan_paths(self, directory: Path) -> list[tuple[str, Path]]:
        if not directory.is_dir():
            return []
        channel_count = len(self._dataset.channel_names)
        return build_inventory(directory, recursive=False, channel_count=channel_count).list_named_paths()

    def _find_scans(self, directory: Path) -> list[Case]:
        """Return the scans of imagesUn, followed by those of imagesTr, whether or not they have a mask."""
        paths = (self._list_scan_paths(directory / name) for name in (UNLABELLED_DIRECTORY, _SCAN_DIRECTORY))
        return [case for named_paths in paths for case in group_channels(named_paths, len(self._dataset.is_ct))[0]]


def _get_paths(case: Case) -> list[Path]:
    return [source for source in case.channels if isinstance(source, Path)]


def _list_image_paths(image_paths: Iterable[Path]) -> list[Path]:
    """Return `image_paths` and, once each, their data and spacing files that are in or below the same directory."""
    paths = [
        file
        for path in image_paths
        for file in ([path] if path.is_dir() else list_source_files(path))
        if file.is_relative_to(path.parent) and ".." not in file.relative_to(path.parent).parts
    ]
    return list(dict.fromkeys(paths))


def _has_other_header(case: ImportedCase, stored: Case, staged: Case) -> bool:
    """Return whether the grids of `stored` and `staged` differ. Raise if their voxels do."""
    if stored.compute_content_hash() == staged.compute_content_hash():
        return False
    stored_channels, staged_channels = stored.read_channels(), staged.read_channels()
    for first, second in zip(stored_channels, staged_channels, strict=True):
        if not np.array_equal(first.voxels, second.voxels, equal_nan=True):
            raise GumpError(
                f"{case.channels[0]}: the dataset's {stored.channels[0]} is a different scan. Rename one of them."
            )
    return not _is_same_grid(stored_channels[0].grid, staged_channels[0].grid)


def _is_same_grid(first: Grid, second: Grid) -> bool:
    tolerance_mm = _HEADER_ABSOLUTE_TOLERANCE * first.spacing_mm.min()
    return first.oriented == second.oriented and np.allclose(
        first.voxel_to_ras_mm, second.voxel_to_ras_mm, _HEADER_RELATIVE_TOLERANCE, tolerance_mm
    )
