"""Conversion of a trained network to ONNX, verified against torch."""

import io
import warnings

import numpy as np
import torch

from gumpnet.config.plans import Configuration, Stage
from gumpnet.data.labels import Labels
from gumpnet.errors import GumpError
from gumpnet.networks.backends.onnx_backend import OnnxBackend
from gumpnet.networks.ensembles import get_input_channels
from gumpnet.networks.graphs import DetectorGraph, build_inference_graph
from gumpnet.networks.weights import StateDict

# (slice, row, column). The two shapes differ on every axis, to verify that all axes are dynamic.
_TRACED_SHAPE, _CHECKED_SHAPE = (2, 64, 96), (3, 160, 128)
_TOLERANCE = 1e-3


def _sample_inputs(channels: dict[str, int], shape: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    lower_bounds = {"slices": 0, "phi_0": -1}
    return [
        rng.uniform(lower_bounds[name], 1, (shape[0], channel_count, *shape[1:])).astype(np.float32)
        for name, channel_count in channels.items()
    ]


def convert_to_onnx(
    stage: Stage, weights: StateDict, configuration: Configuration, labels: Labels
) -> tuple[bytes, float]:
    """Return the ONNX file of `stage` with `weights`, and its maximum error relative to an output's maximum."""
    graph = build_inference_graph(stage, weights, configuration, labels)
    if isinstance(graph, DetectorGraph):
        graph.network.yolo.model[-1].dynamic = True  # Otherwise it caches the anchors of the first input size.
    channels, stream = get_input_channels(stage, configuration, labels), io.BytesIO()
    inputs = _sample_inputs(channels, _CHECKED_SHAPE)
    expected = {name: value.numpy() for name, value in graph(*map(torch.from_numpy, inputs)).items()}
    image_axes, anchor_axes = {0: "slice", 2: "row", 3: "column"}, {0: "slice", 1: "anchor"}
    with warnings.catch_warnings(action="ignore"):  # The exporter warns about its own internals.
        torch.onnx.export(
            graph,
            tuple(map(torch.from_numpy, _sample_inputs(channels, _TRACED_SHAPE))),
            stream,  # type: ignore[arg-type]
            input_names=list(channels),
            output_names=list(expected),
            opset_version=18,
            dynamic_axes=dict.fromkeys(channels, image_axes)
            | {name: image_axes if value.ndim == 4 else anchor_axes for name, value in expected.items()},
            dynamo=False,  # Tracing takes under a second, and the newer exporter twenty times as long.
        )
    actual = OnnxBackend().load_network(stage, stream.getvalue(), configuration, labels)(list(expected), *inputs)
    errors = [np.abs(a - b).max() / max(np.abs(a).max(), 1) for a, b in zip(expected.values(), actual, strict=True)]
    if not np.max(errors) <= _TOLERANCE:
        raise GumpError(
            f"The {stage} network has a relative error of {np.max(errors):.2g} in onnxruntime (limit {_TOLERANCE}), "
            "so nothing was written. Upgrade torch, onnx and onnxruntime, and run the command again."
        )
    return stream.getvalue(), float(np.max(errors))
