"""Initialization by the detector: coarse masks, or boxes with optional tracking."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.slice_transform import SliceTransform
from gumpnet.imaging.volume import Volume
from gumpnet.initialization.base import Initialization
from gumpnet.initialization.boxes import Box, apply_nms
from gumpnet.initialization.coarse_masks import initialize_from_logits
from gumpnet.initialization.tracking import track_boxes
from gumpnet.networks.ensembles import DetectorEnsemble, DetectorOutput
from gumpnet.preprocessing.scan import PreprocessedScan, get_context_slice_indices, to_unit_range

_MIN_SLICES_PER_BATCH = 4


@dataclass(frozen=True)
class DetectorInitializer:
    """Initializes all classes with the detector `ensemble`."""

    ensemble: DetectorEnsemble

    def initialize(self, channels: Sequence[Volume], previous: Sequence[Initialization]) -> list[Initialization]:
        """Replace all of `previous` by the detections in `channels`."""
        configuration = self.ensemble.configuration
        scan = PreprocessedScan(channels, configuration, configuration.detector.frame)
        # Each slice is preprocessed once, and stays cached while other slices need it as context.
        cache_size = 64 + int(np.ptp([0, *configuration.detector.frame.neighbours_mm]) / scan.orientation.spacing_mm[0])
        get_slice = lru_cache(cache_size)(scan.get_preprocessed_slice)
        return ScanDetector(self.ensemble, get_slice, scan.orientation).compute_initializations()


@dataclass(frozen=True)
class ScanDetector:
    """Runs the detector `ensemble` on the preprocessed slices that `get_slice` returns for one scan."""

    ensemble: DetectorEnsemble
    get_slice: Callable[[int], np.ndarray]
    orientation: CanonicalOrientation

    @cached_property
    def _transform(self) -> SliceTransform:
        return self.ensemble.configuration.detector.frame.create_transform(self.orientation)

    def detect_boxes(self, indices: Sequence[int], min_confidence: float) -> list[list[Box]]:
        """Return the box head's boxes above `min_confidence` on the slices `indices`, in preprocessed coordinates."""
        return [apply_nms(output.corners, output.confidences, min_confidence) for output in self._run_network(indices)]

    def compute_initializations(self) -> list[Initialization]:
        """Return the initialization of each canonical slice."""
        plan = self.ensemble.configuration.detector
        if plan.dense:
            return list(self._generate_coarse_masks(self._select_slices(plan.dense.slice_step_mm)))
        if plan.tracking is None:
            boxes = self.detect_boxes(range(self.orientation.shape[0]), plan.confidence)
        else:
            indices = self._select_slices(plan.tracking.slice_step_mm)
            detections = dict(zip(indices, self.detect_boxes(indices, plan.tracking.weakest_confidence), strict=True))
            boxes = track_boxes(detections, self.orientation.spacing_mm[0], plan.confidence, plan.tracking)
        return [Initialization(self._to_native(slice_boxes)) for slice_boxes in boxes]

    def _to_native(self, boxes: Sequence[Box]) -> list[Box]:
        return [box.with_corners(self._transform.to_native(box.corners)) for box in boxes]

    def _select_slices(self, step_mm: float) -> list[int]:
        slice_count = self.orientation.shape[0]
        return sorted({*range(0, slice_count, max(1, int(step_mm / self.orientation.spacing_mm[0]))), slice_count - 1})

    def _generate_coarse_masks(self, indices: list[int]) -> Iterator[Initialization]:
        """Run the detector on the slices `indices`, and interpolate its margins between them."""
        configuration, transform, previous = self.ensemble.configuration, self._transform, np.empty(0)
        for distance, output in zip(np.diff([-1, *indices]).tolist(), self._run_network(indices), strict=True):
            assert output.margins is not None
            margins = output.margins[(..., *transform.content.index)]
            for fraction in np.arange(1, distance, dtype=np.float32) / distance:
                yield initialize_from_logits(previous + fraction * (margins - previous), (), transform, configuration)
            boxes = apply_nms(output.corners, output.confidences, configuration.detector.confidence)
            yield initialize_from_logits(margins, self._to_native(boxes), transform, configuration)
            previous = margins

    def _run_network(self, indices: Sequence[int]) -> Iterator[DetectorOutput]:
        neighbours_mm, orientation = self.ensemble.configuration.detector.frame.neighbours_mm, self.orientation
        rows, columns = self._transform.shape
        batch_size = max(_MIN_SLICES_PER_BATCH, 2 * self.ensemble.pixels_per_batch // (rows * columns))

        def run_batch(batch_indices: Sequence[int]) -> list[DetectorOutput]:
            contexts = [
                get_context_slice_indices(index, neighbours_mm, orientation.spacing_mm[0], orientation.shape[0])
                for index in batch_indices
            ]
            batch = np.stack([np.concatenate([self.get_slice(index) for index in context]) for context in contexts])
            return self.ensemble(to_unit_range(batch))

        batches = list(itertools.batched(indices, batch_size, strict=False))
        return itertools.chain.from_iterable(self.ensemble.backend.map(run_batch, batches))
