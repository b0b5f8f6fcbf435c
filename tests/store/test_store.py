import hashlib
import json
import pickle
import zipfile

import numpy as np
import pytest
from helpers import read_voxels, run_gump


@pytest.fixture
def archive(trained, tmp_path):
    run_gump(trained, "export", "-d", 1, "-o", tmp_path / "model.zip")
    return tmp_path / "model.zip"


def test_exported_and_installed_models_predict_same_mask(trained, archive, truth, tmp_path):
    assert [name.rsplit(".")[-1] for name in zipfile.ZipFile(archive).namelist()] == ["json", "safetensors"]
    assert "exists" in run_gump(trained, "export", "-o", archive, expect=1)
    run_gump(tmp_path, "install", archive)
    assert "sacrum, hip_left, hip_right" in run_gump(tmp_path, "models")
    for name, root, options in (("a", trained, ()), ("b", tmp_path, ()), ("c", tmp_path / "empty", ("-m", archive))):
        run_gump(root, "predict", "-i", tmp_path / "in", "-o", tmp_path / name, *options)
        np.testing.assert_array_equal(
            read_voxels(tmp_path / name / "scan.nii.gz"), read_voxels(tmp_path / "a/scan.nii.gz")
        )
    assert "1.0000" in run_gump(tmp_path, "evaluate", "-r", tmp_path / "a", "-p", tmp_path / "b", "-d", 1)


def test_install_rejects_existing_id_or_name(archive, tmp_path):
    run_gump(tmp_path, "install", archive)
    for options in ((), ("-d", 2), ("--name", "Other")):
        assert "already" in run_gump(tmp_path, "install", archive, *options, expect=1)
    run_gump(tmp_path, "install", archive, "-d", 2, "--name", "Other")
    assert "Dataset002_Other" in run_gump(tmp_path, "models")


def read_members(archive):
    with zipfile.ZipFile(archive) as zip_file:
        return {name: zip_file.read(name) for name in zip_file.namelist()}


def replace_metadata(members, **changes):
    return members | {"fold_0/model.json": json.dumps(json.loads(members["fold_0/model.json"]) | changes)}


PICKLE = pickle.dumps({"weights": [1, 2, 3]})
PICKLE_HASH = hashlib.sha256(PICKLE).hexdigest()


@pytest.mark.parametrize(
    ("modify_members", "message"),
    [
        (lambda members: members | {"../outside.json": b"{}"}, "points outside the archive"),
        (lambda members: members | {"fold_0/checkpoint.pth": PICKLE}, "only JSON and safetensors"),
        (
            lambda members: (
                replace_metadata(members, weights_sha256=PICKLE_HASH)
                | {f"fold_0/weights-{PICKLE_HASH[:16]}.safetensors": PICKLE}
            ),
            "not safetensors",
        ),
        (lambda members: replace_metadata(members, configuration_name="../up"), "configuration_name"),
        (lambda members: replace_metadata(members, format_version=99), "later release"),
        (lambda members: {name: content[:-1] for name, content in members.items()}, "missing or damaged"),
        (lambda members: {}, "no model.json"),
    ],
)
def test_invalid_archives_are_rejected(archive, truth, tmp_path, modify_members, message):
    members = modify_members(read_members(archive))
    with zipfile.ZipFile(archive, "w") as zip_file:
        for name, content in members.items():
            zip_file.writestr(name, content)
    assert message in run_gump(tmp_path, "install", archive, expect=1)
    assert message in run_gump(
        tmp_path, "predict", "-m", archive, "-i", tmp_path / "in", "-o", tmp_path / "out", expect=1
    )
    assert not list(tmp_path.glob("results/*"))


def test_truncated_archive_is_rejected(archive, tmp_path):
    archive.write_bytes(archive.read_bytes()[:100_000])
    assert "not a complete" in run_gump(tmp_path, "install", archive, expect=1)
