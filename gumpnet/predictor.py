"""A loaded model and its result for one scan, shared by the commands and `api`."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import nibabel
import numpy as np
from nibabel.spatialimages import SpatialImage

from gumpnet.arguments import (
    ClassNames,
    FilePath,
    Folds,
    Name,
    create_type_error,
    to_class_names,
    to_device_name,
    to_folds,
    to_integer,
    to_name,
    to_path,
)
from gumpnet.config.plans import Configuration
from gumpnet.data.labels import Labels
from gumpnet.data.mask_metadata import MaskMetadata, Origin, save_labelled_mask
from gumpnet.errors import GumpError
from gumpnet.export.masked_scan import MaskedScan
from gumpnet.export.measurements import Measurement, measure_classes
from gumpnet.export.options import Outputs
from gumpnet.export.probabilities import write_probabilities
from gumpnet.files import parse_json, serialize_json, use_temporary_path, write_atomically
from gumpnet.imaging.intensity import BELOW_FAT_HU, compute_percentile_window, require_unclipped_window
from gumpnet.imaging.io.cases import align_channels
from gumpnet.imaging.io.images_2d import is_image_2d
from gumpnet.imaging.io.itk_formats import get_itk_grid, set_itk_geometry
from gumpnet.imaging.io.nifti import get_nifti_grid
from gumpnet.imaging.io.reader import read_channels, read_volume
from gumpnet.imaging.io.writer import MASK_SUFFIXES
from gumpnet.imaging.volume import Grid, Volume
from gumpnet.inference.assembly import LevelSet, merge_class_phi
from gumpnet.inference.class_selection import resolve_classes, restrict_segmentation
from gumpnet.inference.classical import evolve_classically
from gumpnet.inference.evolution import Evolver
from gumpnet.inference.quality import estimate_quality
from gumpnet.inference.segmenter import EvolutionFunction, Segmentation, Segmenter
from gumpnet.initialization.level_sets import get_outer_phi
from gumpnet.initialization.user_boxes import BoxEntry, CaseBoxes
from gumpnet.networks.backends.onnx_backend import may_have_gpu
from gumpnet.networks.errors import translate_runtime_errors
from gumpnet.parallel import limit_library_threads
from gumpnet.paths import DataDirectories
from gumpnet.reporting import NULL_REPORTER, Reporter
from gumpnet.store.calibration import Calibration
from gumpnet.store.model import Model
from gumpnet.store.registry import find_models

if TYPE_CHECKING:
    import SimpleITK as sitk
    import torch

type DeviceName = Literal["cpu", "cuda", "mps"] | torch.device
type Image = FilePath | np.ndarray | SpatialImage | sitk.Image | Volume


@dataclass(frozen=True)
class FoundBox:
    """A box that initialized the class `label` on one slice."""

    label: str
    slice: int
    box: tuple[float, ...]
    """The indices of the first voxel along the two other axes, then those of the last, as in a boxes file."""
    confidence: float


class Result:
    """The segmentation of one scan. Arrays are indexed (i, j, k), as the scan stores them."""

    def __init__(
        self,
        segmentation: Segmentation,
        scan: Volume,
        labels: Labels,
        configuration: Configuration,
        calibrations: Sequence[Calibration] = (),
    ) -> None:
        self.segmentation, self._calibrations = segmentation, calibrations
        self._scan, self._labels, self._configuration = scan, labels, configuration

    @cached_property
    def mask(self) -> np.ndarray:
        """The label value of each voxel."""
        return self._labels.to_values(self.segmentation.label_indices.voxels)

    @property
    def affine(self) -> np.ndarray:
        """The matrix from (i, j, k) to RAS millimetres."""
        return self._scan.grid.voxel_to_ras_mm.copy()

    @property
    def slice_axis(self) -> int:
        """The axis along which the model sliced the scan."""
        return self.segmentation.orientation.stored_axes[0]

    @cached_property
    def boxes(self) -> list[FoundBox]:
        """The initial boxes, ordered by slice."""
        detected = []
        for index, boxes in enumerate(self.segmentation.boxes):
            for box in boxes:
                entry = BoxEntry.from_corners(
                    self._labels.names[box.class_index], index, box.corners, self.segmentation.orientation
                )
                assert entry.box != "absent"
                detected.append(FoundBox(entry.label, entry.slices[0], entry.box, box.confidence))
        return sorted(detected, key=lambda box: box.slice)

    @cached_property
    def measurements(self) -> list[Measurement]:
        """The measurements and the quality estimate of each class."""
        uncertain_slices = defaultdict(list)
        for entry in self.segmentation.uncertain_slices:
            uncertain_slices[entry.class_index].append(self.segmentation.orientation.to_stored_slice(entry.slice_index))
        measurements = measure_classes(
            self._scan, self.segmentation.label_indices.voxels, self._labels, uncertain_slices
        )
        for index, row in enumerate(measurements):
            features = self.segmentation.uncertainty_features.get(index)
            estimate = estimate_quality(self._calibrations, row.name, features, row.volume_ml, row.touches_edge)
            measurements[index] = row.model_copy(update=estimate._asdict())
        return measurements

    @property
    def predicted_dice(self) -> float | None:
        """The mean predicted Dice over the classes that have one."""
        values = [row.predicted_dice for row in self.measurements if row.predicted_dice is not None]
        return round(sum(values) / len(values), 3) if values else None

    @property
    def warnings(self) -> list[str]:
        """The quality warnings of all classes."""
        return [measurement.warning for measurement in self.measurements if measurement.warning]

    @property
    def display_window(self) -> tuple[float, float]:
        """The intensity window for displaying the first channel."""
        channel = self._configuration.channels[0]
        if channel.window_hu is None:
            return compute_percentile_window(self._scan.voxels, channel.percentiles)
        return min(channel.window_hu[0], BELOW_FAT_HU), channel.window_hu[1]

    def level_set(self, label: str) -> np.ndarray:
        """Return phi of `label` before post-processing, as float32 from -1 (inside) to 1, and 0 on the contour."""
        return self._sample_level_set(
            self._get_class_index(label), tuple(slice(0, size) for size in self._scan.grid.shape)
        )

    def to_masked_scan(self) -> MaskedScan:
        """Return the scan with its mask, as the exporters take it."""
        level_set = self._sample_level_set if self.segmentation.level_sets else None
        label_indices = self.segmentation.label_indices.voxels
        return MaskedScan(self._scan, label_indices, self._labels, self.measurements, self.display_window, level_set)

    def to_nibabel(self) -> nibabel.Nifti1Image:
        """Return the mask as a nibabel image."""
        return nibabel.Nifti1Image(self.mask, self.affine)

    def to_image(self) -> sitk.Image:
        """Return the mask as a SimpleITK image."""
        import SimpleITK as sitk

        return set_itk_geometry(sitk.GetImageFromArray(self.mask.T), self.affine)

    def save(self, file: FilePath) -> None:
        """Write the mask to `file`, in the format of its suffix."""
        path = to_path("file", file)
        if not path.name.lower().endswith(MASK_SUFFIXES):
            raise GumpError(
                f"{file}: the file name must end in {', '.join(MASK_SUFFIXES)}. For other formats, use to_image()."
            )
        metadata = MaskMetadata(labels=Labels(classes=self._labels.classes), origin=Origin(source="automatic"))
        save_labelled_mask(Volume(self.mask, self._scan.grid), path, metadata)

    def save_mesh(
        self, label: str, file: FilePath, *, printable: bool = False, max_triangles: int | None = None
    ) -> None:
        """Write the surface of `label` to `file` as binary STL in LPS millimetres."""
        from gumpnet.export.meshes import serialize_stl

        triangle_count = None if max_triangles is None else to_integer("max_triangles", max_triangles)
        style = Outputs(printable=printable, max_triangles=triangle_count)
        with write_atomically(to_path("file", file)) as stream:
            stream.write(serialize_stl(self.to_masked_scan().get_mesh(self._get_class_index(label), style)))

    def save_preview(self, file: FilePath) -> None:
        """Write a PNG preview to `file`."""
        with write_atomically(to_path("file", file)) as stream:
            stream.write(self.to_masked_scan().preview_png)

    def save_probabilities(self, file: FilePath) -> None:
        """Write the class probabilities to `file`."""
        k = self._configuration.levelset.loss.k
        with use_temporary_path(to_path("file", file)) as partial_file:
            write_probabilities(partial_file, self._level_sets, self.segmentation.orientation, self._labels, k)

    @property
    def _level_sets(self) -> list[list[LevelSet]]:
        if not self.segmentation.level_sets:
            raise GumpError("The level sets were not stored. Call segment without level_sets=False.")
        return self.segmentation.level_sets

    def _sample_level_set(self, class_index: int, extent: tuple[slice, ...]) -> np.ndarray:
        orientation, outer_phi = self.segmentation.orientation, get_outer_phi(self._configuration.levelset)
        ends = orientation.from_stored(np.array([(bounds.start, bounds.stop - 1) for bounds in extent]).T)
        slices, rows, columns = map(slice, ends.min(axis=0), ends.max(axis=0) + 1, strict=True)
        phi = np.empty([bounds.stop - bounds.start for bounds in extent], np.float32, order="F")
        for target, level_sets in zip(orientation.get_view(phi), self._level_sets[slices], strict=True):
            plane = np.full(orientation.shape[1:], outer_phi, np.float32)
            merge_class_phi(plane, level_sets, class_index)
            target[:] = (plane[rows, columns] / outer_phi).clip(-1, 1)
        return phi

    def _get_class_index(self, label: str) -> int:
        if label not in self._labels.names:
            raise GumpError(f'The model has no class "{label}". It has {", ".join(self._labels.names)}.')
        return self._labels.names.index(label)


class Predictor:
    """A loaded model. Create one with `load_model`."""

    def __init__(self, folds: Sequence[Model], device: str | None = None, reporter: Reporter = NULL_REPORTER) -> None:
        torch_device = None
        if device != "cpu" and (device or may_have_gpu()):
            from gumpnet.networks.device import Device

            torch_device = Device.choose(device, reporter)
        self.segmenter = Segmenter(folds, torch_device)

    @property
    def labels(self) -> dict[str, int]:
        """The label value of each class, by name."""
        return {label.name: label.values[0] for label in self.segmenter.labels.classes}

    def segment(
        self,
        scan: Image | Sequence[Image],
        affine: np.ndarray | None = None,
        *,
        boxes: Mapping[str, Any] | CaseBoxes | None = None,
        level_sets: bool = True,
        evolution: Literal["learned", "gac", "fi-gac"] = "learned",
        learned_edges: bool = False,
        classes: ClassNames | None = None,
    ) -> Result:
        """Segment `scan`, which is one image or a list with one image per channel. An array needs its `affine`.

        `boxes` is one case of a boxes file. With `classes`, the result has only the classes of these names.
        """
        labels, selected = self.segmenter.labels, resolve_classes(self.segmenter.labels, to_class_names(classes))
        class_indices = None if classes is None else set(map(labels.names.index, selected.names))
        channels = _load_channels(scan, affine, self.segmenter.configuration)
        case_boxes = _to_case_boxes(boxes)
        evolve: EvolutionFunction = Evolver.evolve
        if evolution in ("gac", "fi-gac"):
            evolve = partial(evolve_classically, edges="learned" if learned_edges else evolution)
        elif evolution != "learned":
            raise GumpError(f'evolution must be "learned", "gac" or "fi-gac", not "{evolution}".')
        with translate_runtime_errors("Crop the scan, or use the CPU."), limit_library_threads():
            segmentation = self.segmenter.segment(
                channels, case_boxes, keep_level_sets=level_sets, evolve=evolve, class_indices=class_indices
            )
        if classes is not None:
            segmentation = restrict_segmentation(segmentation, labels, selected)
        calibrations = self.segmenter.calibrations if evolution == "learned" else ()
        return Result(segmentation, channels[0], selected, self.segmenter.configuration, calibrations)


def load_model(
    model: Name | None = None,
    *,
    configuration: str | None = None,
    folds: Folds | None = (),
    device: DeviceName | None = None,
) -> Predictor:
    """Load `model`, as `gump predict -m` does: a bundled name, a dataset id or name, a directory or a zip file."""
    device_name, name = to_device_name(device), to_name("model", model)
    models = find_models(DataDirectories.from_environment(), None, name, configuration, to_folds(folds))
    return Predictor(models, device_name)


def _to_case_boxes(boxes: Any) -> CaseBoxes | None:
    if boxes is None or isinstance(boxes, CaseBoxes):
        return boxes
    if not isinstance(boxes, Mapping):
        raise create_type_error("boxes", "a dict with the keys slice_axis and boxes", boxes)
    try:
        return parse_json(serialize_json(dict(boxes)), CaseBoxes, "boxes")
    except TypeError as error:
        raise GumpError(f"boxes: {error}. Use only dicts, lists, arrays, strings and numbers.") from None


def _load_channels(scan: Any, affine: np.ndarray | None, configuration: Configuration) -> list[Volume]:
    images = list(scan) if isinstance(scan, list | tuple | Iterator) else [scan]
    images = [to_path("scan", image) if isinstance(image, str | bytes | os.PathLike) else image for image in images]
    if len(images) == 1 and isinstance(images[0], Path) and is_image_2d(images[0]):
        images = read_channels(images[0], len(configuration.channels))
    channels = align_channels(
        [_to_volume(image, affine) for image in images], [f"channel {n}" for n in range(len(images))]
    )
    for volume, channel in zip(channels, configuration.channels, strict=False):
        if channel.window_hu is not None:
            require_unclipped_window(volume.voxels, channel.window_hu)
    return channels


def _to_volume(image: Any, affine: np.ndarray | None) -> Volume:
    if isinstance(image, np.ndarray):
        if affine is None or np.shape(affine) != (4, 4):
            raise GumpError("An array needs its affine: the 4 x 4 matrix from (i, j, k) to RAS millimetres.")
        volume = Volume(image, Grid(image.shape, np.array(affine, float)))
    elif affine is not None:
        raise GumpError("Only an array takes an affine; a file or an image has its own geometry.")
    elif isinstance(image, Volume):
        return image
    elif isinstance(image, Path):
        return read_volume(image)
    elif isinstance(image, SpatialImage):
        volume = _from_nibabel(image)
    else:
        import SimpleITK as sitk

        if not isinstance(image, sitk.Image) or image.GetNumberOfComponentsPerPixel() > 1:
            raise GumpError("scan must be a path, a nibabel or SimpleITK image with one value per voxel, or an array.")
        grid = get_itk_grid(image)
        volume = Volume(sitk.GetArrayFromImage(image).reshape(grid.shape[::-1]).T, grid)
    if volume.voxels.dtype.kind not in "iuf":
        raise GumpError(f"The voxels must be real numbers, not {volume.voxels.dtype}.")
    return volume


def _from_nibabel(image: SpatialImage) -> Volume:
    voxels = np.asarray(image.dataobj)
    if set(voxels.shape[3:]) - {1}:
        raise GumpError(f"The image has the shape {voxels.shape}. Pass each channel as a separate image.")
    if isinstance(image, nibabel.Nifti1Pair):
        # A new image synchronizes its header with the affine, without modifying the caller's image.
        grid = get_nifti_grid(nibabel.Nifti1Image(image.dataobj, image.affine, image.header).header, 1)
    else:  # nibabel invents an affine for Analyze, which has none.
        is_oriented = not isinstance(image, nibabel.AnalyzeImage)
        grid = Grid(voxels.shape[:3], np.array(image.affine, float), is_oriented)
    return Volume(voxels.reshape(grid.shape), grid)
