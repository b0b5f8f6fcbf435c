"""The only module that imports ultralytics. It keeps that import offline and undoes its side effects."""

import os
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from importlib import resources
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
import torch
import yaml

from gumpnet.config.plans import DenseYoloPlan


@contextmanager
def _isolate_import() -> Generator[None]:
    environment, save, cv2_threads = dict(os.environ), torch.save, cv2.getNumThreads()
    with tempfile.TemporaryDirectory(prefix="gumpnet-") as settings_directory, np.printoptions():
        os.environ.update(
            YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=settings_directory
        )
        os.environ.update(RANK="-1", LOCAL_RANK="-1")  # Otherwise the import waits for the other ranks of a run.
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
        try:
            yield
        finally:
            for name in set(os.environ) - set(environment):
                del os.environ[name]
            os.environ.update(environment)
            torch.save = save
            cv2.setNumThreads(cv2_threads)


with _isolate_import():
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils.loss import v8DetectionLoss
    from ultralytics.utils.metrics import compute_ap

_BOX_LEVEL, _BOX_HEAD_WIDTH = 2, 24
_LOSS_GAINS = {"box": 7.5, "cls": 0.5, "dfl": 1.5}


def _load_stock_layers(architecture: str) -> dict[str, Any]:
    """Load the layers of `architecture` from the ultralytics package, never from a user's file."""
    family, scale = architecture[:-1], architecture[-1]
    layers = resources.files("ultralytics") / "cfg" / "models" / family.removeprefix("yolo") / f"{family}.yaml"
    # YOLO26's second, NMS-free head is left out: boxes are averaged over folds before suppression.
    return dict(yaml.safe_load(layers.read_bytes()), scale=scale, end2end=False)


def _describe_dense_layers(plan: DenseYoloPlan) -> dict[str, Any]:
    """Describe, in ultralytics' format, a backbone, a neck that upsamples to its first level, and one box head."""
    layers: list[list[Any]] = []

    def add_layer(module: str, *arguments: Any, source: int | list[int] = -1) -> int:
        layers.append([source, 1, module, list(arguments)])
        return len(layers) - 1

    levels = []
    for level, width in enumerate(plan.widths):
        add_layer("Conv", width, 3, 2 if level else plan.stem_stride)
        # Coarse levels are cheap, and enlarge the receptive field.
        levels.append(
            add_layer("Bottleneck", width, True, 1, (3, 3), 1.0) if level >= 2 else add_layer("Conv", width, 3)
        )
    for level in reversed(range(len(levels) - 1)):
        add_layer("Conv", plan.widths[level], 1)
        add_layer("nn.Upsample", None, 2, "nearest")
        add_layer("Concat", 1, source=[-1, levels[level]])
        levels[level] = add_layer("Conv", plan.widths[level], 3)
    add_layer("Conv", _BOX_HEAD_WIDTH, 1, source=levels[min(_BOX_LEVEL, len(levels) - 1)])
    add_layer("Detect", "nc", source=[-1])
    return {"backbone": layers, "head": [], "reg_max": 1, "activation": "torch.nn.ReLU(inplace=True)"}


def build_yolo(architecture: str | DenseYoloPlan, input_channels: int, class_count: int) -> Any:
    """Build a randomly initialized YOLO of `architecture` for `input_channels` and `class_count`."""
    layers = _load_stock_layers(architecture) if isinstance(architecture, str) else _describe_dense_layers(architecture)
    model: Any = DetectionModel(layers | {"nc": class_count}, input_channels, verbose=False)
    model.args = SimpleNamespace(**_LOSS_GAINS)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.1  # With the default 0.03, the running statistics lag in short runs.
    return model


def predict_with_features(model: Any, slices: torch.Tensor) -> tuple[Any, torch.Tensor]:
    """Run a dense YOLO `model` on `slices`, and return its output and the features at the end of its neck."""
    outputs: list[Any] = [slices]
    for layer in model.model:
        sources = [outputs[index if index < 0 else index + 1] for index in np.ravel(layer.f)]
        outputs.append(layer(sources[0] if isinstance(layer.f, int) else sources))
    return outputs[-1], outputs[-3]


def build_yolo_loss(model: Any) -> Any:
    """Build ultralytics' detection loss for `model`."""
    return v8DetectionLoss(model)


def compute_average_precision(recall: np.ndarray, precision: np.ndarray) -> float:
    """Compute the area under the curve of `precision` against `recall`, as ultralytics does."""
    return float(compute_ap(recall.tolist(), precision.tolist())[0])
