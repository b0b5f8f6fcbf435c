"""The training cache: the preprocessed slices, labels and convex hulls of each case, as memory-mapped files."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from gumpnet.config.plans import Configuration, FramePlan, Stage
from gumpnet.data.dataset import LabelledCase, RawDataset
from gumpnet.data.labels import IGNORED, Labels
from gumpnet.errors import GumpError
from gumpnet.files import Document, hash_values, read_json, write_atomically, write_json
from gumpnet.imaging.io.cases import Case
from gumpnet.imaging.io.reader import prefix_errors
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.slice_transform import SliceTransform
from gumpnet.preprocessing.hulls import ConvexHull, compute_slice_hulls, pack_hulls, unpack_hulls
from gumpnet.preprocessing.scan import PreprocessedScan

_LABELS_FILE = "labels.npy"


class _CacheManifest(Document):
    """The content of contents.json. It is written last, so a case without it is incomplete."""

    key: str
    slicing: CanonicalOrientation
    slices_with_ignored: list[int]
    bytes_by_file: dict[str, int]


def _get_image_filename(plan: FramePlan) -> str:
    """Return the name of the image file for `plan`. Stages with the same size and spacing share one file."""
    return f"image-{plan.size_px}px-{f'{plan.spacing_mm}mm' if plan.spacing_mm else 'stretched'}.npy"


def _write_slices(path: Path, slices: Iterable[np.ndarray], slice_count: int) -> None:
    with write_atomically(path) as stream:
        for index, pixels in enumerate(slices):
            if index == 0:
                header = {"descr": pixels.dtype.str, "fortran_order": False, "shape": (slice_count, *pixels.shape)}
                np.lib.format.write_array_header_1_0(stream, header)
            stream.write(pixels.data)


@lru_cache(100)  # Each memory map holds a file descriptor, and a large dataset would exhaust them.
def _open_memory_map(file: Path, _key: str) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(file, "r"))
    except ValueError:
        raise GumpError(f"{file} is damaged. Delete it, and run gump plan_and_preprocess again.") from None


class CachedCase:
    """The preprocessed files of one case in `directory`."""

    def __init__(
        self,
        directory: Path,
        configuration: Configuration,
        labels: Labels,
        content_hash: str,
        unlabelled_classes: tuple[int, ...] = (),
    ) -> None:
        self.directory, self.name, self.unlabelled_classes = directory, directory.name, unlabelled_classes
        self.content_hash, self._configuration = content_hash, configuration
        self._plans_by_filename = {
            _get_image_filename(plan): plan
            for plan in (configuration.get_stage_plan(stage).frame for stage in configuration.stages)
        }
        self._key = hash_values(
            content_hash,
            labels,
            configuration.channels,
            configuration.plane,
            configuration.box_gap_mm,
            list(self._plans_by_filename),
        )

    def find_error(self) -> str | None:
        """Return why the cached files cannot be used for training, or None if they are up to date."""
        try:
            manifest = read_json(self.directory / "contents.json", _CacheManifest)
        except FileNotFoundError, GumpError:
            return f"{self.directory} is not preprocessed."
        if manifest.key != self._key:
            return f"{self.directory} was preprocessed before the raw data or the plans changed."
        for name, size in manifest.bytes_by_file.items():
            file = self.directory / name
            if not file.is_file() or file.stat().st_size != size:
                return f"{file} is missing or truncated."
        return None

    def build(self, dataset: RawDataset, case: Case) -> None:
        """Preprocess `case` of `dataset` and replace the cached files."""
        channels, label_indices = (
            dataset.load_case(case) if isinstance(case, LabelledCase) else (dataset.load_scan(case), None)
        )
        (self.directory / "contents.json").unlink(missing_ok=True)
        for outdated_file in self.directory.glob("*.npy"):
            outdated_file.unlink()
        for name, plan in self._plans_by_filename.items():
            with prefix_errors(case.channels[0]):
                scan = PreprocessedScan(channels, self._configuration, plan)
            _write_slices(self.directory / name, map(scan.get_preprocessed_slice, range(len(scan))), len(scan))
        orientation = CanonicalOrientation.from_grid(channels[0].grid, self._configuration.plane)
        ignored_indices = (
            [] if label_indices is None else self._write_labels(label_indices, orientation, dataset.labels)
        )
        manifest = _CacheManifest(
            key=self._key,
            slicing=orientation,
            slices_with_ignored=ignored_indices,
            bytes_by_file={file.name: file.stat().st_size for file in sorted(self.directory.glob("*.npy"))},
        )
        write_json(self.directory / "contents.json", manifest)

    def _write_labels(self, label_indices: np.ndarray, orientation: CanonicalOrientation, labels: Labels) -> list[int]:
        """Write `label_indices` and their hulls, and return the indices of the slices with ignored voxels."""
        stack, gap_mm = orientation.get_view(label_indices), self._configuration.box_gap_mm
        transform = self._configuration.levelset.frame.create_transform(orientation)
        _write_slices(self.directory / _LABELS_FILE, map(transform.resample_labels, stack), len(stack))
        hulls = [compute_slice_hulls(plane, labels, orientation.spacing_mm[1:], gap_mm) for plane in stack]
        with write_atomically(self.directory / "outlines.npy") as stream:
            np.save(stream, pack_hulls(hulls))
        return [index for index, plane in enumerate(stack) if labels.ignore is not None and plane.max() == IGNORED]

    @cached_property
    def _manifest(self) -> _CacheManifest:
        return read_json(self.directory / "contents.json", _CacheManifest)

    @property
    def orientation(self) -> CanonicalOrientation:
        """The canonical orientation of the scan."""
        return self._manifest.slicing

    @property
    def slices_with_ignored(self) -> list[int]:
        """The indices of the slices that contain ignored voxels."""
        return self._manifest.slices_with_ignored

    @property
    def has_labels(self) -> bool:
        """Whether the case has a mask."""
        return _LABELS_FILE in self._manifest.bytes_by_file

    @cached_property
    def unlabelled_slices(self) -> list[int]:
        """The indices of the slices without any labelled voxel."""
        if not self.has_labels:
            return list(range(self.orientation.shape[0]))
        region = self.get_transform("levelset").content.index
        return [i for i in self.slices_with_ignored if self.get_label_indices()[i][region].min() == IGNORED]

    def has_same_pixels(self, other: CachedCase) -> bool:
        """Return whether `other` has identical preprocessed pixels, whatever its name and file format."""
        stage = self._configuration.stages[0]
        return self.orientation.shape == other.orientation.shape and all(
            map(np.array_equal, self.get_images(stage), other.get_images(stage), strict=True)
        )

    @cached_property
    def hulls(self) -> list[list[ConvexHull]]:
        """The convex hulls on each slice."""
        if not self.has_labels:
            return [[] for _ in range(self.orientation.shape[0])]
        return unpack_hulls(np.load(self.directory / "outlines.npy"), self.orientation.shape[0])

    @cached_property
    def slices_by_class(self) -> dict[int, list[int]]:
        """The indices of the slices that contain each class, by class index."""
        slices = defaultdict(list)
        for index, hulls in enumerate(self.hulls):
            for class_index in {hull.class_index for hull in hulls}:
                slices[class_index].append(index)
        return dict(slices)

    @cached_property
    def _transform_by_stage(self) -> dict[Stage, SliceTransform]:
        return {
            stage: self._configuration.get_stage_plan(stage).frame.create_transform(self.orientation)
            for stage in self._configuration.stages
        }

    def get_transform(self, stage: Stage) -> SliceTransform:
        """Return the transform from native slices to the input of `stage`."""
        return self._transform_by_stage[stage]

    def get_images(self, stage: Stage) -> np.ndarray:
        """Return the preprocessed slices for `stage`, as (slice, channel, row, column)."""
        plan = self._configuration.get_stage_plan(stage).frame
        return _open_memory_map(self.directory / _get_image_filename(plan), self._key)

    def get_label_indices(self) -> np.ndarray:
        """Return the label indices at the resolution of the level set stage, as (slice, row, column)."""
        if not self.has_labels:
            shape = (self.orientation.shape[0], *self.get_transform("levelset").shape)
            return np.broadcast_to(np.uint8(IGNORED), shape)
        return _open_memory_map(self.directory / _LABELS_FILE, self._key)
