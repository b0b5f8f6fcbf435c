"""What users have stored must open in every later release. Add samples for a new version; never edit the old."""

from pathlib import Path

import numpy as np
import pytest
from helpers import get_fold_directory, get_plans_file, load_json, read_voxels, run_gump

from gumpnet.api import load_model
from gumpnet.config.plans import Plans
from gumpnet.data.phantoms import create_pelvis_phantom
from gumpnet.files import hash_values, parse_json, read_json, serialize_json
from gumpnet.networks.detector import Detector
from gumpnet.networks.level_sets import LevelSetNetwork
from gumpnet.store.model import Model, ModelMetadata

VERSIONS = sorted((Path(__file__).parents[1] / "stored").iterdir())
FIRST_MODEL = VERSIONS[0] / "pelvis"


def hash_tensor_layout(network):
    return hash_values({key: list(tensor.shape) for key, tensor in network.state_dict().items()})


def contains_values(opened, stored):
    """Return whether `opened` contains every value of `stored`, except the format version and the plan hashes."""
    if isinstance(stored, dict):
        keys = stored.keys() - {"format_version", "as_planned", "plans_hash"}
        return all(contains_values(opened[key], stored[key]) for key in keys)
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(contains_values, opened, stored, strict=True))
    return opened == stored


@pytest.mark.parametrize("directory", VERSIONS, ids=lambda directory: directory.name)
def test_plans_and_models_load_without_losing_values(directory):
    for name, document_type in (("plans.json", Plans), ("model.json", ModelMetadata)):
        opened = read_json(directory / name, document_type)
        assert contains_values(opened.model_dump(mode="json"), load_json(directory / name))
        assert parse_json(serialize_json(opened), document_type, name) == opened


def test_migration_preserves_hash_validity_and_edit_detection():
    stored = load_json(VERSIONS[0] / "plans.json")
    stored["as_planned"] = hash_values(stored["configurations"])
    assert not Plans.model_validate(stored).is_edited
    stored["configurations"]["auto"]["levelset"]["unit_px"] += 1
    assert Plans.model_validate(stored).is_edited
    model = Model.open(FIRST_MODEL).metadata
    assert model.training["levelset"].request.plans_hash == model.configuration.compute_hash("levelset")


def test_the_first_releases_model_keeps_its_mask(monkeypatch):
    """The stored mask was predicted by the first release."""
    monkeypatch.setenv("GUMP_FLOAT32", "1")
    assert load_json(FIRST_MODEL / "model.json")["weights_sha256"].startswith("796b62afb47af063")
    actual = load_model(FIRST_MODEL, device="cpu").segment(create_pelvis_phantom(0, (256, 256, 40))[0]).mask
    stored = read_voxels(VERSIONS[0] / "phantom_mask.nii.gz")
    # Processors round differently, which may flip a voxel on a contour.
    assert np.count_nonzero(actual != stored) < 1e-4 * np.count_nonzero(stored)


def test_plans_of_the_first_release_still_train(planned):
    stored = load_json(VERSIONS[0] / "plans.json")
    stored["labels"], auto = load_json(get_plans_file(planned))["labels"], stored["configurations"]["auto"]
    for stage in ("detector", "levelset"):
        auto[stage]["cpu"].update(epochs=1, steps_per_epoch=2, batch_size=2)
    get_plans_file(planned).write_bytes(serialize_json(stored))
    assert "Keeping the edited" in run_gump(planned, "plan_and_preprocess", "-d", 1)
    run_gump(planned, "train", "-d", 1, "-device", "cpu")
    assert Model.open(get_fold_directory(planned)).metadata.configuration.detector.architecture == "yolov8n"


@pytest.mark.parametrize("directory", VERSIONS, ids=lambda directory: directory.name)
def test_stored_weights_still_fit_the_networks(directory):
    plans = read_json(directory / "plans.json", Plans)
    layouts = {
        f"{name} {type(network).__name__}": hash_tensor_layout(network)
        for name, configuration in plans.configurations.items()
        for network in (Detector(configuration, plans.labels), LevelSetNetwork(configuration, 3))
    }
    assert layouts == load_json(directory / "tensor_layouts.json")
