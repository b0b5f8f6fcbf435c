"""Ensembles that average the networks of several folds, on numpy arrays. This module does not import torch."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from gumpnet.config.plans import Configuration, Stage
from gumpnet.data.labels import Labels
from gumpnet.errors import GumpError
from gumpnet.imaging.slice_transform import SIZE_STEP_PX, round_up

Network = Callable[..., list[np.ndarray]]
"""A function that takes the names of the requested outputs, then the input arrays."""
MAX_INFERENCE_THREADS = 4
_MIN_SIZE_MULTIPLE_PX = 8
_MAX_TILE_PIXELS, _TILE_OVERLAP_PX = 1 << 20, 2 * SIZE_STEP_PX


class InferenceBackend(Protocol):
    """A library that runs networks: `TorchBackend` loads state dicts, and `OnnxBackend` loads ONNX files."""

    @property
    def is_cpu(self) -> bool:
        """Whether the networks run on the CPU."""
        ...

    @property
    def supports_dynamic_shapes(self) -> bool:
        """Whether a new input shape is free. If not, each one costs a compilation or a separate batch."""

    def load_network(self, stage: Stage, stored: Any, configuration: Configuration, labels: Labels) -> Network:
        """Load the network of `stage` from `stored`, which is in the backend's format."""
        ...

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Apply `function` to `items` in the backend's worker threads, and yield the results in order."""
        ...


def get_step_names(configuration: Configuration) -> list[str]:
    """Return the output names of phi_1 to phi_N for `configuration`. The last is "phi"."""
    return [*(f"phi_{step}" for step in range(1, configuration.levelset.iteration.steps)), "phi"]


class Signature(NamedTuple):
    """The inputs and outputs of a stage's network."""

    extra_input_channels: dict[str, int]
    """The channel count of each input besides "slices", by name."""
    output_names: list[str]


STAGE_SIGNATURES: dict[Stage, Callable[[Configuration, Labels], Signature]] = {
    "detector": lambda configuration, _: Signature(
        {}, ["corners", "confidences", *(["logits"] if configuration.detector.dense else [])]
    ),
    "levelset": lambda configuration, labels: Signature(
        {"phi_0": configuration.levelset.count_level_sets(labels)}, ["g", *get_step_names(configuration)]
    ),
}


def get_input_channels(stage: Stage, configuration: Configuration, labels: Labels) -> dict[str, int]:
    """Return the channel count of each input of the network of `stage`, by input name."""
    extra_channels = STAGE_SIGNATURES[stage](configuration, labels).extra_input_channels
    return {"slices": configuration.count_input_channels(stage)} | extra_channels


class WeightsMismatchError(GumpError):
    """A model's weights do not match the networks that its configuration describes."""

    def __init__(self, message: str = "The model's weights do not fit its plans. Undo any edit of model.json.") -> None:
        super().__init__(message)


class _Ensemble:
    stage: Stage

    def __init__(
        self, folds: Sequence[Any], configuration: Configuration, labels: Labels, backend: InferenceBackend
    ) -> None:
        self.configuration, self.labels, self.backend = configuration, labels, backend
        # On a CPU a batch should fit in the cache; on a GPU it should saturate the device.
        self.pixels_per_batch = 1 << (15 if backend.supports_dynamic_shapes else 17 if backend.is_cpu else 22)
        self._networks = [backend.load_network(self.stage, fold, configuration, labels) for fold in folds]

    def _run_folds(self, output_names: Sequence[str], *inputs: np.ndarray) -> list[Sequence[np.ndarray]]:
        """Return, for each of `output_names`, the output of every fold."""
        return list(zip(*(network(output_names, *inputs) for network in self._networks), strict=True))


class DetectorOutput(NamedTuple):
    """The detector's prediction for one slice, before non-maximum suppression."""

    corners: np.ndarray
    confidences: np.ndarray
    """Both have one row per anchor."""
    margins: np.ndarray | None
    """(class, row, column): the class's logit minus the highest logit outside the class. None without a dense head."""


class DetectorEnsemble(_Ensemble):
    """The detectors of one or more folds."""

    stage: Stage = "detector"

    def __call__(self, slices: np.ndarray) -> list[DetectorOutput]:
        """Return the averaged prediction for each of `slices`. Corners are weighted by each fold's confidence."""
        output_names = STAGE_SIGNATURES[self.stage](self.configuration, self.labels).output_names
        corners, confidences, *logits = self._run_folds(output_names, slices)
        weights = np.max(confidences, axis=-1, keepdims=True) + 1e-9
        mean_corners = (np.stack(corners) * weights).sum(axis=0) / weights.sum(axis=0)
        margins: Any = compute_class_margins(_average_folds(logits[0]), self.labels) if logits else [None] * len(slices)
        return list(map(DetectorOutput, mean_corners, _average_folds(confidences), margins, strict=True))


def compute_class_margins(logits: np.ndarray, labels: Labels) -> np.ndarray:
    """Convert `logits` (slice, background and label combinations, row, column) to `DetectorOutput.margins`."""
    if labels.has_overlap:
        margins = [
            logits[:, list(indices)].max(axis=1) - np.delete(logits, list(indices), axis=1).max(axis=1)
            for indices in labels.label_indices_by_class
        ]
        return np.stack(margins, axis=1)
    best, second = logits[:, 0].copy(), np.full_like(logits[:, 0], -np.inf)
    for plane in logits.swapaxes(0, 1)[1:]:
        np.maximum(second, np.minimum(best, plane), out=second)
        np.maximum(best, plane, out=best)
    return logits[:, 1:] - np.where(logits[:, 1:] == best[:, None], second[:, None], best[:, None])


class LevelSetEnsemble(_Ensemble):
    """The level set networks of one or more folds."""

    stage: Stage = "levelset"

    @cached_property
    def size_multiple_px(self) -> int:
        """The number that the height and width of a crop must be multiples of."""
        plan = self.configuration.levelset
        min_multiple_px = max(_MIN_SIZE_MULTIPLE_PX, plan.edge.stride_px, plan.iteration.stride_px)
        return min_multiple_px if self.backend.supports_dynamic_shapes else SIZE_STEP_PX

    def __call__(self, slices: np.ndarray, phi_0: np.ndarray, step_count: int = 1) -> list[np.ndarray]:
        """Return the last `step_count` of phi_0 to phi_N, each as (slice, level set, row, column)."""
        return [phi_0, *self._run_tiled(get_step_names(self.configuration)[-step_count:], slices, phi_0)][-step_count:]

    def compute_edge_function(self, slices: np.ndarray, phi_0: np.ndarray) -> np.ndarray:
        """Return g for `slices` and `phi_0`, from 0 to 1, as (slice, row, column).

        It is the minimum over the classes if `edge.per_class` is set, and otherwise the mean over the image channels.
        """
        (g,) = self._run_tiled(["g"], slices, phi_0)
        return g.min(axis=1) if self.configuration.levelset.edge.per_class else g.mean(axis=1)

    def _run_tiled(self, output_names: Sequence[str], *inputs: np.ndarray) -> list[np.ndarray]:
        """Run the folds, recursively splitting very large `inputs` into overlapping halves to bound memory."""
        axis = 2 + int(np.argmax(inputs[0].shape[2:]))
        size_px = inputs[0].shape[axis]
        if math.prod(inputs[0].shape[2:]) <= _MAX_TILE_PIXELS or not self.configuration.levelset.narrow_band:
            return list(map(_average_folds, self._run_folds(output_names, *inputs)))
        middle = round_up(size_px / 2, SIZE_STEP_PX)
        first, second = (
            self._run_tiled(output_names, *(np.take(array, indices, axis) for array in inputs))
            for indices in (range(middle + _TILE_OVERLAP_PX), range(middle - _TILE_OVERLAP_PX, size_px))
        )
        return [
            np.concatenate([np.split(head, [middle], axis)[0], np.split(tail, [_TILE_OVERLAP_PX], axis)[1]], axis)
            for head, tail in zip(first, second, strict=True)
        ]


def _average_folds(folds: Sequence[np.ndarray]) -> np.ndarray:
    return np.mean(folds, axis=0) if folds[1:] else folds[0]
