"""The trained detector's initializations for cached cases, on which the level sets are trained."""

from collections.abc import Mapping, Sequence

from gumpnet.initialization.base import Initialization
from gumpnet.initialization.detector import ScanDetector
from gumpnet.networks.ensembles import DetectorEnsemble
from gumpnet.preprocessing.cache import CachedCase

InitializationsByCase = Mapping[str, Sequence[Initialization]]
# Limits time and memory. These slices contain more patches than the training of the level sets samples.
_MAX_SLICE_COUNT = 20_000


def predict_initializations(ensemble: DetectorEnsemble, cases: Sequence[CachedCase]) -> InitializationsByCase:
    """Run `ensemble` on `cases`. A very large dataset is subsampled evenly, with every class included."""
    if len({case.has_labels for case in cases}) > 1:  # Subsample separately, or few labelled cases would remain.
        groups = ([case for case in cases if case.has_labels == has_labels] for has_labels in (True, False))
        return dict(item for group in groups for item in predict_initializations(ensemble, group).items())
    stride = 1 + sum(case.orientation.shape[0] for case in cases) // _MAX_SLICE_COUNT
    initializations: dict[str, list[Initialization]] = {}
    class_indices: set[int] = set()
    for case_index, case in enumerate(cases):
        if case_index % stride == 0 or not class_indices.issuperset(case.slices_by_class):
            class_indices.update(case.slices_by_class)
            detector = ScanDetector(ensemble, case.get_images("detector").__getitem__, case.orientation)
            initializations[case.name] = detector.compute_initializations()
    return initializations
