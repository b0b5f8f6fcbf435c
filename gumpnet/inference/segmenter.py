"""The inference pipeline of a model, which is loaded once and segments any number of scans."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from gumpnet.imaging.io.cases import check_scan
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.volume import Volume
from gumpnet.inference.assembly import LevelSet, paint_labels
from gumpnet.inference.evolution import Evolver, InitializationsBySlice
from gumpnet.inference.postprocessing import RemovedComponent, remove_small_components
from gumpnet.inference.quality import UncertaintyFeatures, compute_uncertainty_features, measure_slice_areas
from gumpnet.inference.uncertain_slices import ContourStatistics, UncertainSlice, find_uncertain_slices
from gumpnet.initialization.base import Initialization, Initializer
from gumpnet.initialization.boxes import Box
from gumpnet.initialization.detector import DetectorInitializer
from gumpnet.initialization.loose_boxes import LooseBoxInitializer
from gumpnet.initialization.user_boxes import CaseBoxes, UserInitializer
from gumpnet.networks.backends.onnx_backend import OnnxBackend
from gumpnet.networks.ensembles import DetectorEnsemble, InferenceBackend, LevelSetEnsemble
from gumpnet.preprocessing.scan import PreprocessedScan
from gumpnet.store.model import ATLASES_PREFIX, Model

if TYPE_CHECKING:
    from gumpnet.networks.device import Device

_SLICES_PER_CHUNK = 16
EvolutionFunction = Callable[[Evolver, InitializationsBySlice], dict[int, list[LevelSet]]]


@dataclass(frozen=True)
class Segmentation:
    """The mask of one scan, with the intermediate results that produced it."""

    label_indices: Volume
    """On the scan's native grid. `Labels.to_values` converts them to the dataset's label values."""
    orientation: CanonicalOrientation
    initializations: list[Initialization]
    """One per canonical slice."""
    level_sets: list[list[LevelSet]]
    """Per canonical slice, before post-processing. Empty without `keep_level_sets`."""
    uncertain_slices: list[UncertainSlice]
    removed_components: list[RemovedComponent]
    uncertainty_features: dict[int, UncertaintyFeatures]
    """By class index, for non-empty classes. They rank results even if the model has no calibration."""

    @property
    def boxes(self) -> list[Sequence[Box]]:
        """The initial boxes of each canonical slice."""
        return [initialization.boxes for initialization in self.initializations]


def _load_networks(folds: Sequence[Model], device: Device | None) -> tuple[InferenceBackend, list[Any]]:
    if device is None or device.is_cpu:
        networks = [fold.load_onnx_networks() for fold in folds]
        if all(by_stage.keys() == set(folds[0].metadata.configuration.stages) for by_stage in networks):
            return OnnxBackend(), networks
    from gumpnet.networks.backends.torch_backend import TorchBackend
    from gumpnet.networks.device import Device

    return TorchBackend(device or Device.choose("cpu")), [fold.load_weights() for fold in folds]


def _create_initializers(folds: Sequence[Model], networks: list[Any], backend: InferenceBackend) -> list[Initializer]:
    """Return the first stage of `folds`: the detector or the loose boxes, followed by the atlases if there are any."""
    configuration, labels = folds[0].metadata.configuration, folds[0].metadata.labels
    initializers: list[Initializer] = []
    if configuration.start == "detector":
        ensemble = DetectorEnsemble([fold["detector"] for fold in networks], configuration, labels, backend)
        initializers.append(DetectorInitializer(ensemble))
    else:
        corners_px = [[fold.metadata.loose_boxes_px[name] for name in labels.names] for fold in folds]
        initializers.append(LooseBoxInitializer(configuration, np.mean(corners_px, axis=0)))
    if any(fold.metadata.atlas_classes for fold in folds):
        from gumpnet.initialization.atlas import AtlasInitializer

        state_dicts = [fold.load_weights().get(ATLASES_PREFIX, {}) for fold in folds]
        if atlas_initializer := AtlasInitializer.from_state_dicts(state_dicts, configuration, labels):
            initializers.append(atlas_initializer)
    return initializers


class Segmenter:
    """The ensemble of `folds`. Without a `device` it uses the CPU, and imports torch only if the model needs it."""

    def __init__(self, folds: Sequence[Model], device: Device | None = None) -> None:
        self.labels, self.configuration = folds[0].metadata.labels, folds[0].metadata.configuration
        self.calibrations = [fold.metadata.calibration for fold in folds if fold.metadata.calibration]
        backend, networks = _load_networks(folds, device)
        level_set_networks = [fold["levelset"] for fold in networks]
        self.level_set_ensemble = LevelSetEnsemble(level_set_networks, self.configuration, self.labels, backend)
        self.initializers = _create_initializers(folds, networks, backend)
        self._postprocessing = {
            name: rule
            for name, rule in self.configuration.clean_up.items()
            if 2 * sum(name in fold.metadata.cleaned_classes for fold in folds) > len(folds)
        }

    def create_evolver(self, channels: Sequence[Volume]) -> Evolver:
        """Validate the scan `channels`, and return the level-set stage for it."""
        check_scan(channels, self.configuration.is_ct, self.labels.has_laterality)
        scan = PreprocessedScan(channels, self.configuration, self.configuration.levelset.frame)
        get_slice = lru_cache(6 * _SLICES_PER_CHUNK)(scan.get_preprocessed_slice)
        return Evolver(self.level_set_ensemble, get_slice, scan.orientation)

    def compute_initializations(
        self, channels: Sequence[Volume], initializers: Sequence[Initializer] | None = None
    ) -> list[Initialization]:
        """Apply `initializers`, by default the model's, in order to the canonical slices of `channels`."""
        slice_count = CanonicalOrientation.from_grid(channels[0].grid, self.configuration.plane).shape[0]
        initializations = [Initialization()] * slice_count
        for initializer in self.initializers if initializers is None else initializers:
            initializations = initializer.initialize(channels, initializations)
        return initializations

    def segment(
        self,
        channels: Sequence[Volume],
        user_boxes: CaseBoxes | None = None,
        *,
        keep_level_sets: bool = False,
        evolve: EvolutionFunction = Evolver.evolve,
        class_indices: Collection[int] | None = None,
    ) -> Segmentation:
        """Initialize the scan `channels`, apply `user_boxes`, run `evolve`, and post-process the mask.

        With `class_indices`, slices that initialize none of those classes are skipped.
        """
        evolver = self.create_evolver(channels)
        orientation, slice_count, class_count = (
            evolver.orientation,
            evolver.orientation.shape[0],
            len(self.labels.names),
        )
        user = UserInitializer(user_boxes.group_by_slice(orientation, self.labels) if user_boxes else {})
        # If the user overrides every class on every slice, the model could only contribute coarse masks.
        needs_model = len(user.boxes) < slice_count * class_count or self.configuration.has_coarse_masks
        initializations = self.compute_initializations(channels, [*self.initializers, user] if needs_model else [user])
        if class_indices is not None:
            for index, initialization in enumerate(initializations):
                if not any(box.class_index in class_indices for box in initialization.boxes):
                    initializations[index] = Initialization()

        mask = Volume(np.zeros(channels[0].grid.shape, np.uint8, order="F"), channels[0].grid)
        mask_slices, k = orientation.get_view(mask.voxels), self.configuration.levelset.loss.k
        backend = self.level_set_ensemble.backend
        # Small chunks spread a short scan over the cores, but leave torch fewer crops of one shape to batch.
        chunk_size = (
            min(_SLICES_PER_CHUNK, 1 + slice_count // 8) if backend.supports_dynamic_shapes else _SLICES_PER_CHUNK
        )

        def evolve_chunk(offset: int) -> list[tuple[list[LevelSet], list[ContourStatistics], np.ndarray]]:
            results, chunk = [], dict(enumerate(initializations[offset : offset + chunk_size], offset))
            for index, evolved in evolve(evolver, chunk).items():
                paint_labels(evolved, mask_slices[index], self.labels)
                areas = measure_slice_areas(initializations[index], evolved, class_count, k)
                results.append((evolved * keep_level_sets, list(map(ContourStatistics.from_level_set, evolved)), areas))
            return results

        chunk_results = backend.map(evolve_chunk, range(0, slice_count, chunk_size))
        level_sets, contours, slice_areas = zip(*itertools.chain.from_iterable(chunk_results), strict=True)
        uncertain = find_uncertain_slices([initialization.boxes for initialization in initializations], contours)
        uncertain = [entry for entry in uncertain if (entry.slice_index, entry.class_index) not in user.boxes]
        protected = user.compute_protected_slices(orientation)
        removed = remove_small_components(mask, self.labels, self._postprocessing, self.configuration.plane, protected)
        if user_boxes and user_boxes.voxels:
            user_boxes.voxels.apply_to(mask.voxels, self.labels)
        stored_level_sets = list(level_sets) if keep_level_sets else []
        features = compute_uncertainty_features(slice_areas)
        return Segmentation(mask, orientation, initializations, stored_level_sets, uncertain, removed, features)
