"""`predict --classes`, and fine-tuning with other classes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_csv_rows, read_voxels, run_gump, write_scan

from gumpnet.api import load_model
from gumpnet.data.labels import LabelClass, Labels
from gumpnet.networks.detector import Detector
from gumpnet.networks.level_sets import LevelSetNetwork
from gumpnet.store.model import Model
from gumpnet.training.pretrained import load_pretrained_weights

MODEL = Path(__file__).parents[1] / "stored/2/pelvis"


@pytest.fixture
def scan_path(tmp_path):
    write_scan(tmp_path / "scan.nii.gz", 1, (192, 192, 16))
    return tmp_path / "scan.nii.gz"


def test_predict_writes_selected_classes_as_in_full_mask(tmp_path, scan_path):
    arguments = ("predict", "-m", MODEL, "-i", scan_path, "-o", tmp_path / "out")
    run_gump(tmp_path, *arguments)
    full_mask = read_voxels(tmp_path / "out/scan.nii.gz")
    assert {2, 3} <= set(np.unique(full_mask))
    assert "segments right_hip (3) in CT" in run_gump(tmp_path, *arguments, "--classes", "Hip R", "--mesh")
    np.testing.assert_array_equal(read_voxels(tmp_path / "out/scan.nii.gz"), full_mask * (full_mask == 3))
    assert [path.name for path in tmp_path.rglob("*.stl") if "right_hip" not in path.name] == []
    assert [row["class"] for row in read_csv_rows(tmp_path / "out/measurements.csv")] == ["right_hip"]
    assert 'no class "femur"' in run_gump(tmp_path, *arguments, "--classes", "sacrum,femur", expect=2)


def test_segment_returns_only_selected_classes(scan_path):
    model = load_model(MODEL)
    full, selected = model.segment(scan_path), model.segment(scan_path, classes=["right_hip"])
    assert selected.measurements == full.measurements[2:]
    assert selected.boxes == [box for box in full.boxes if box.label == "right_hip"]
    np.testing.assert_array_equal(selected.level_set("right_hip"), full.level_set("right_hip"))


def test_pretrained_weights_follow_classes_by_name():
    pretrained = Model.open(MODEL)
    configuration, source_labels = pretrained.metadata.configuration, pretrained.metadata.labels
    names = ["hip_right", "femur", "sacrum", "hip_left"]
    labels = Labels(classes=tuple(LabelClass(name=name, values=(value,)) for value, name in enumerate(names, 1)))
    generator = torch.Generator().manual_seed(0)
    slices, phi_0 = torch.rand(1, 7, 64, 64, generator=generator), torch.rand(1, 4, 64, 64, generator=generator)
    phi_0[:, 1] = 0
    outputs = []
    for network_labels, order in ((source_labels, [2, 3, 0]), (labels, [0, 1, 2, 3])):
        networks = {
            "detector": Detector(configuration, network_labels).eval(),
            "levelset": LevelSetNetwork(configuration, len(order)).eval(),
        }
        for stage, network in networks.items():
            assert load_pretrained_weights(network, stage, configuration, network_labels, pretrained) > 0.98
        logits, g = networks["detector"](slices)["logits"], networks["levelset"].edge(slices[:, :5], phi_0[:, order])
        outputs.append((logits, g))
    torch.testing.assert_close(outputs[1][0][:, [0, 3, 4, 1]], outputs[0][0], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(outputs[1][1][:, [2, 3, 0]], outputs[0][1], atol=1e-3, rtol=1e-3)
