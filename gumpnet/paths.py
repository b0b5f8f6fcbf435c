"""The directories of raw datasets, preprocessed data and models."""

import os
import re
from pathlib import Path

from gumpnet.errors import GumpError
from gumpnet.files import Record

_DATASET_DIRECTORY_PATTERN = re.compile(r"Dataset(\d+)_(.+)")


class DataDirectories(Record):
    """The root directories of raw datasets, preprocessed data and training results."""

    raw: Path
    preprocessed: Path
    results: Path

    @staticmethod
    def from_root(root: Path) -> DataDirectories:
        """Return the three directories as subdirectories of `root`."""
        return DataDirectories(raw=root / "raw", preprocessed=root / "preprocessed", results=root / "results")

    @staticmethod
    def from_environment() -> DataDirectories:
        """Read the directories from environment variables, with defaults under ~/gump."""

        def read_path(default: Path, *names: str) -> Path:
            return Path(next(filter(None, map(os.environ.get, names)), default)).expanduser()

        defaults = DataDirectories.from_root(Path("~/gump"))
        return DataDirectories(
            raw=read_path(defaults.raw, "GUMP_RAW", "nnUNet_raw"),
            preprocessed=read_path(defaults.preprocessed, "GUMP_PREPROCESSED"),
            results=read_path(defaults.results, "GUMP_RESULTS"),
        )


def list_dataset_directories(root: Path) -> list[Path]:
    """Return the sorted subdirectories of `root` that are named like Dataset001_Pelvis."""
    return sorted(p for p in root.glob("Dataset*") if p.is_dir() and _DATASET_DIRECTORY_PATTERN.fullmatch(p.name))


def parse_dataset_name(directory_name: str) -> tuple[int, str]:
    """Split `directory_name` into the dataset's id and name."""
    match = _DATASET_DIRECTORY_PATTERN.fullmatch(directory_name)
    if not match:
        raise GumpError(f'"{directory_name}" is not a dataset name. It should look like Dataset001_Pelvis.')
    return int(match[1]), match[2]


def find_matching_datasets(root: Path, dataset: str) -> list[Path]:
    """Return the directories in `root` that match `dataset`: an id (1), a name (Pelvis) or Dataset001_Pelvis."""

    def is_match(directory: Path) -> bool:
        dataset_id, name = parse_dataset_name(directory.name)
        if dataset.isdecimal():
            return int(dataset) == dataset_id
        return dataset.casefold() in (name.casefold(), directory.name.casefold())

    return [directory for directory in list_dataset_directories(root) if is_match(directory)]


def find_dataset(root: Path, dataset: str, remedy: str) -> Path:
    """Return the only directory in `root` that matches `dataset`. If there is none, the error ends with `remedy`."""
    matches = find_matching_datasets(root, dataset)
    if len(matches) > 1:
        names = ", ".join(directory.name for directory in matches)
        raise GumpError(f'{root}: "{dataset}" matches several datasets ({names}). Give the full directory name.')
    if not matches:
        present = ", ".join(directory.name for directory in list_dataset_directories(root)) or "none"
        raise GumpError(f'{root}: there is no dataset "{dataset}" (present: {present}). {remedy}')
    return matches[0]


def require_unused_dataset(roots: list[Path], dataset_id: int, name: str) -> str:
    """Return the directory name of a new dataset. Raise if `dataset_id` or `name` is in use under any of `roots`."""
    if not re.fullmatch(r'[^/\\:*?"<>|\x00-\x1f]+', name) or name.isdecimal():
        raise GumpError(f'"{name}" is not a valid dataset name. Give a --name made of letters, digits, - and _.')
    for root in roots:
        if conflicts := find_matching_datasets(root, str(dataset_id)) + find_matching_datasets(root, name):
            raise GumpError(f"{conflicts[0]} has that id or name already. Choose another with -d and --name.")
    return f"Dataset{dataset_id:03d}_{name}"
