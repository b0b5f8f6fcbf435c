"""What all cases of a review share: the output directory, the classes, and the model if there is one."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gumpnet.data.labels import Labels
from gumpnet.data.pairing import match_masks
from gumpnet.export.options import Outputs
from gumpnet.files import RECORDS_DIRECTORY, Document, read_json, write_json
from gumpnet.imaging.io.cases import Case
from gumpnet.imaging.io.formats import get_volume_stem
from gumpnet.imaging.io.writer import VOLUME_MASK_SUFFIX
from gumpnet.reporting import NULL_REPORTER, Reporter
from gumpnet.review.journal import JournalDirectory
from gumpnet.store.model import Model
from gumpnet.workflows.output_directory import OutputDirectory
from gumpnet.workflows.output_records import CacheKey
from gumpnet.workflows.prediction import PredictionMethod, PredictionOptions, compute_prediction_cache_key


class ReviewSettings(Document):
    """The settings that an output directory keeps between reviews."""

    labels: Labels | None = None
    """The classes passed with --labels."""
    dataset: str | None = None
    """The name of the dataset that the page created for training."""

    @staticmethod
    def from_directory(output_directory: Path) -> ReviewSettings:
        """Read the settings of `output_directory`, or return the defaults if it has none."""
        file = output_directory / RECORDS_DIRECTORY / "review.json"
        return read_json(file, ReviewSettings) if file.is_file() else ReviewSettings()

    @staticmethod
    def update_file(output_directory: Path, **changes: object) -> None:
        """Apply `changes` to the stored settings of `output_directory`."""
        settings = ReviewSettings.from_directory(output_directory).model_copy(update=changes)
        write_json(output_directory / RECORDS_DIRECTORY / "review.json", settings)


class LoadedModel:
    """A model whose networks are loaded on first use."""

    def __init__(self, folds: Sequence[Model], device: str | None, reporter: Reporter) -> None:
        self.folds, self.metadata = folds, folds[0].metadata
        self._method = PredictionMethod(folds, PredictionOptions(device=device), reporter)
        self._method.prepare_cases(())
        self._lock, self._is_loaded = threading.Lock(), False

    def get_method(self) -> PredictionMethod:
        """Return the prediction method, loading its networks if necessary."""
        with self._lock:
            if not self._is_loaded:
                self._method.load_model()
                self._is_loaded = True
        return self._method

    def compute_cache_key(self, input_hash: str) -> CacheKey:
        """Return the cache key of this model's draft of the scan with `input_hash`."""
        return compute_prediction_cache_key(input_hash, self.folds, None, PredictionOptions())


@dataclass
class Project:
    """The output directory, cases, classes, model and options of a review."""

    directory: OutputDirectory
    cases: Sequence[Case]
    labels: Labels
    model: LoadedModel | None
    overwrite: bool = False
    device: str | None = None
    reporter: Reporter = NULL_REPORTER
    outputs: Outputs = field(default_factory=Outputs)
    """The outputs that saving and approving write in addition to the mask."""
    _cached_masks: tuple[Sequence[str], dict[str, Path]] = field(default_factory=lambda: ([], {}), init=False)

    @property
    def label_names(self) -> list[str]:
        """The names of the paintable labels: the classes, or their combinations where regions overlap."""
        names, combinations = self.labels.names, self.labels.label_combinations
        return [" + ".join(names[index] for index in combination.class_indices) for combination in combinations]

    def find_masks(self) -> dict[str, Path]:
        """Return the mask files by case name, in any format but preferring the one that gumpnet writes."""
        names = sorted(os.listdir(self.directory.path))
        if (cached := self._cached_masks)[0] != names:
            cached = self._cached_masks = names, self._pair_masks(names)
        return cached[1]

    def find_mask(self, case: Case) -> Path | None:
        """Return the mask file of `case`, or None if it has none."""
        default_file = self.directory.path / f"{case.name}{case.mask_suffix}"
        return default_file if default_file.is_file() else self.find_masks().get(case.name)

    def _pair_masks(self, file_names: Sequence[str]) -> dict[str, Path]:
        suffix_by_case = {case.name: case.mask_suffix for case in self.cases}
        # A 2D image among the masks of 3D cases is a preview.
        has_2d_cases = any(suffix != VOLUME_MASK_SUFFIX for suffix in suffix_by_case.values())
        file_by_stem: dict[str, Path] = {}
        for file in map(self.directory.path.joinpath, file_names):
            if (stem := get_volume_stem(file)) and file.is_file():
                suffix = suffix_by_case.get(stem)
                is_preview = file.suffix == ".png" and (suffix == VOLUME_MASK_SUFFIX or not has_2d_cases)
                if not is_preview and (stem not in file_by_stem or file.name == f"{stem}{suffix}"):
                    file_by_stem[stem] = file
        exact = {stem: file for stem, file in file_by_stem.items() if stem in suffix_by_case}
        return match_masks(suffix_by_case, file_by_stem.items()).mask_by_case | exact

    def get_stamp(self, case: Case) -> tuple[object, object]:
        """Return the file stamps of the mask and the journal of `case`."""
        journal_file = JournalDirectory(self.directory.path, case.name).file
        return get_file_stamp(self.find_mask(case)), get_file_stamp(journal_file)


def get_file_stamp(file: Path | None) -> tuple[int, ...] | None:
    """Return a value that changes whenever `file` is written, or None if it does not exist."""
    if file is None or not file.is_file():
        return None
    status = file.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size
