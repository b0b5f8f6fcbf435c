"""The onnxruntime and torch backends."""

from typing import get_args

import numpy as np
import onnx
import pytest
from helpers import compute_dice, edit_json, get_fold_directory, start_gump, wait_for_exit

from gumpnet.config.plans import Stage
from gumpnet.data.phantoms import create_pelvis_phantom
from gumpnet.errors import GumpError
from gumpnet.inference.segmenter import Segmenter
from gumpnet.networks.backends.onnx_backend import OnnxBackend
from gumpnet.networks.ensembles import STAGE_SIGNATURES
from gumpnet.networks.graphs import GRAPH_CLASSES
from gumpnet.parallel import count_usable_cores, get_compute_thread_count
from gumpnet.store.model import Model

LIST_IMPORTS = """
import atexit, sys
slow_modules = {"torch", "ultralytics", "pydicom", "onnxruntime"}
atexit.register(lambda: print("IMPORTED", sorted(slow_modules & set(sys.modules))))
"""


def test_prediction_on_a_cpu_imports_no_torch(trained, scan_file, tmp_path):
    arguments = ("predict", "-i", scan_file, "-o", tmp_path / "out", "-device", "cpu")
    result = wait_for_exit(start_gump(trained, *arguments, prelude=LIST_IMPORTS))
    assert (result.code, result.text.split("IMPORTED")[1].strip()) == (0, "['onnxruntime']")


def test_onnx_and_torch_backends_produce_the_same_mask(trained, monkeypatch):
    monkeypatch.setenv("GUMP_FLOAT32", "1")
    monkeypatch.setattr(OnnxBackend, "supports_dynamic_shapes", False)  # So that both get the same crops.
    model, (scan, _) = Model.open(get_fold_directory(trained)), create_pelvis_phantom(100, (96, 96, 24))
    onnx_mask = Segmenter([model]).segment([scan]).label_indices.voxels
    monkeypatch.setattr(Model, "load_onnx_networks", lambda _: {})
    torch_mask = Segmenter([model]).segment([scan]).label_indices.voxels
    assert min(compute_dice(onnx_mask == label_index, torch_mask == label_index) for label_index in (1, 2, 3)) > 0.9995


def test_onnx_backend_rejects_plans_that_mismatch_the_network(own_model):
    with edit_json(own_model / "model.json") as metadata:
        metadata["configuration"]["levelset"]["iteration"]["steps"] += 1
    with pytest.raises(GumpError, match="do not fit its plans"):
        Segmenter([Model.open(own_model)])


def test_onnx_backend_rejects_external_data_and_invalid_files(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Model.open(get_fold_directory(trained))
    network = onnx.load_from_string(model.load_onnx_networks()["levelset"])
    onnx.save(network, "network.onnx", save_as_external_data=True, location="private.bin")
    load_arguments = model.metadata.configuration, model.metadata.labels
    for content in ((tmp_path / "network.onnx").read_bytes(), np.arange(99).tobytes()):
        with pytest.raises(GumpError, match="levelset network cannot be loaded"):
            OnnxBackend().load_network("levelset", content, *load_arguments)


@pytest.mark.parametrize(
    ("value", "thread_count"), [("1", 1), ("", count_usable_cores()), ("9999", count_usable_cores())]
)
def test_omp_num_threads_limits_the_thread_count(monkeypatch, value, thread_count):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert get_compute_thread_count() == thread_count


def test_every_stage_has_a_signature_and_a_graph_class():
    assert set(STAGE_SIGNATURES) == set(GRAPH_CLASSES) == set(get_args(Stage))
