"""The onnxruntime backend, on the CPU. It needs no warm-up for each crop shape, and avoids importing torch."""

import ctypes.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from gumpnet.config.plans import Configuration, Stage
from gumpnet.data.labels import Labels
from gumpnet.errors import GumpError
from gumpnet.networks.ensembles import (
    MAX_INFERENCE_THREADS,
    STAGE_SIGNATURES,
    Network,
    WeightsMismatchError,
    get_input_channels,
)
from gumpnet.parallel import get_compute_thread_count, map_in_order

_LOG_SEVERITY_FATAL = 4


def may_have_gpu() -> bool:
    """Return False if no GPU driver is installed, in which case torch need not be imported to check."""
    if sys.platform == "win32":
        return any(map(ctypes.util.find_library, ("nvcuda", "amdhip64", "amdhip64_6", "amdhip64_7")))
    return any(Path("/dev", node).exists() for node in ("nvidiactl", "dxg", "kfd", "nvmap"))


class OnnxBackend:
    """The `InferenceBackend` that runs ONNX files."""

    is_cpu = supports_dynamic_shapes = True

    def __init__(self) -> None:
        self._thread_count = get_compute_thread_count()
        self._worker_count = min(self._thread_count, MAX_INFERENCE_THREADS)

    def load_network(self, stage: Stage, stored: bytes, configuration: Configuration, labels: Labels) -> Network:
        """Load the ONNX file `stored` of `stage`, and check its inputs and outputs against `configuration`."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime
        from onnxruntime.capi import onnxruntime_pybind11_state as onnx_errors

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_SEVERITY_FATAL
        options.intra_op_num_threads = 1 + self._thread_count - self._worker_count  # Each worker also computes.
        options.enable_mem_pattern = options.enable_cpu_mem_arena = False  # Both retain memory for each shape.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # A model is untrusted input, so it gets no directory from which to load external data.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        try:
            session = onnxruntime.InferenceSession(stored, options, ["CPUExecutionProvider"])
        except (
            onnx_errors.Fail,
            onnx_errors.InvalidArgument,
            onnx_errors.InvalidGraph,
            onnx_errors.InvalidProtobuf,
        ) as error:
            raise GumpError(f"The model's {stage} network cannot be loaded ({error}). Copy it again.") from None
        channels = get_input_channels(stage, configuration, labels)
        outputs = {output.name for output in session.get_outputs()}
        inputs = {node.name: node.shape[1] for node in session.get_inputs()}
        if inputs != channels or outputs != set(STAGE_SIGNATURES[stage](configuration, labels).output_names):
            raise WeightsMismatchError()

        def run_network(output_names: Sequence[str], *inputs: np.ndarray) -> list[np.ndarray]:
            return list(map(np.asarray, session.run(output_names, dict(zip(channels, inputs, strict=True)))))

        return run_network

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Apply `function` to `items` in worker threads, and yield the results in order."""
        return map_in_order(function, items, self._worker_count)
