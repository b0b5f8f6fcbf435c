"""Files written by release 0.2.0 (commit 6f273e0) keep their meaning.

The samples in tests/stored/2 were written by that release from synthetic phantoms. Never regenerate them with later
code. These tests use only `gumpnet.api`, the command line and the review server's routes, and match no message text,
so a refactoring must not require a change here.
"""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import nibabel
import numpy as np
import pytest

from gumpnet import api

SAMPLES = Path(__file__).parents[1] / "stored/2"
MODEL = SAMPLES / "pelvis"
DATASET_NAME = "Dataset001_Phantoms"
SCAN = SAMPLES / "dataset/imagesTr/phantom_0000.nii.gz"
MASK_NAME = "phantom.nii.gz"
GUMP_COMMAND = [sys.executable, "-m", "gumpnet"]
MAX_MISMATCH_FRACTION = 1e-4  # Processors differ in floating-point rounding.
TIMEOUT_S = 120


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    for name in ("raw", "preprocessed", "results"):
        monkeypatch.setenv(f"GUMP_{name.upper()}", str(tmp_path / name))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def read_safetensors(path):
    """Return the JSON header and the data section of the safetensors file at `path`."""
    content = path.read_bytes()
    data_offset = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:data_offset]), content[data_offset:]


def install_dataset(root, plans):
    """Copy the stored dataset under `root`, write `plans` as its plans.json, and return the path of that file."""
    shutil.copytree(SAMPLES / "dataset", root / "raw" / DATASET_NAME)
    plans_path = root / "preprocessed" / DATASET_NAME / "plans.json"
    plans_path.parent.mkdir(parents=True)
    plans_path.write_text(json.dumps(plans), encoding="utf-8")
    return plans_path


def test_stored_model_predicts_the_stored_mask(tmp_path):
    api.predict(SCAN, tmp_path / "output", MODEL, device="cpu")
    actual, expected = (nibabel.load(path / MASK_NAME) for path in (tmp_path / "output", SAMPLES / "prediction"))
    assert np.unique(expected.dataobj).tolist() == [0, 1, 2, 3]
    assert (actual.shape, actual.get_data_dtype()) == (expected.shape, expected.get_data_dtype())
    np.testing.assert_allclose(actual.affine, expected.affine)
    assert np.mean(np.asarray(actual.dataobj) != np.asarray(expected.dataobj)) <= MAX_MISMATCH_FRACTION


@pytest.mark.parametrize("is_edited", [False, True], ids=["unedited", "edited"])
def test_plans_hash_distinguishes_unedited_from_edited_plans(tmp_path, is_edited):
    """The stored plans are for other phantoms, so planning replaces them unless they count as edited."""
    plans = read_json(SAMPLES / "unedited_plans.json")
    assert (plans["format_version"], plans["as_planned"][:16]) == (2, "a44ea06691a36230")
    if is_edited:
        plans["configurations"]["auto"]["detector"]["cpu"]["epochs"] += 1
    plans_path = install_dataset(tmp_path, plans)
    api.plan(1)
    assert (read_json(plans_path)["as_planned"] == plans["as_planned"]) == is_edited
    assert plans_path.with_name("plans.backup1.json").exists() != is_edited


def replace_first_epoch_loss(checkpoint_path, loss):
    """Store `loss` as the checkpoint's first epoch loss, and return the checkpoint's request and progress."""
    header, data = read_safetensors(checkpoint_path)
    metadata = json.loads(header["__metadata__"]["training"])
    metadata["stage"]["progress"]["epoch_losses"][:1] = [loss] * bool(metadata["stage"]["progress"]["steps"])
    header["__metadata__"]["training"] = json.dumps(metadata)
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    checkpoint_path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
    return metadata["stage"]


@pytest.mark.parametrize("interrupted_stage", ["detector", "levelset"])
def test_interrupted_training_resumes(tmp_path, interrupted_stage):
    """Each stage has 2 epochs of 2 steps, and `interrupted_stage` was interrupted after step 3."""
    install_dataset(tmp_path, read_json(SAMPLES / "checkpoints/plans.json"))
    api.plan(1)
    checkpoint_directory = tmp_path / "results" / DATASET_NAME / "auto/fold_all/unfinished"
    shutil.copytree(SAMPLES / "checkpoints" / interrupted_stage, checkpoint_directory)
    # A restart with the same seed would reproduce the real losses, but not this sentinel.
    sentinel_loss = 123.0
    stored = {path.stem: replace_first_epoch_loss(path, sentinel_loss) for path in checkpoint_directory.iterdir()}
    assert stored[interrupted_stage]["progress"]["steps"] == 3

    (model_directory,) = api.train(1, "all", device="cpu")

    trained = read_json(model_directory / "model.json")["training"]
    assert trained.keys() == stored.keys() == {"detector", "levelset"}
    for stage, checkpoint in stored.items():
        for key in ("plans_hash", "split_hash", "data_hash", "seed"):
            assert trained[stage]["request"][key] == checkpoint["request"][key]
        progress = trained[stage]["progress"]
        assert (progress["steps"], progress["finished"], len(progress["epoch_losses"])) == (4, True, 2)
        assert (progress["epoch_losses"][0] == sentinel_loss) == (checkpoint["progress"]["steps"] > 0)


def test_prediction_record_is_up_to_date(tmp_path):
    """The record's options hash covers the package version, so this holds only while that is 0.2.0."""
    output_directory = shutil.copytree(SAMPLES / "prediction", tmp_path / "output")
    before = (output_directory / MASK_NAME).stat()
    command = [*GUMP_COMMAND, "predict", "-i", SCAN, "-o", output_directory, "-m", MODEL]
    subprocess.run(command, check=True, timeout=TIMEOUT_S)
    after = (output_directory / MASK_NAME).stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    record_name = ".gump/cases/phantom.json"
    actual, expected = (read_json(path / record_name) for path in (output_directory, SAMPLES / "prediction"))
    assert actual["recipe"] == expected["recipe"]


class ReviewClient:
    """An HTTP client for the first case of the review server at `url`."""

    def __init__(self, url):
        self.url = url
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send_request(self, route, body=None):
        """GET `route`, or POST `body` to it as JSON, and return the response body."""
        headers = {"Origin": "/".join(self.url.split("/")[:3]), "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}cases/0/{route}", data, headers)
        with self.opener.open(request, timeout=TIMEOUT_S) as response:
            return response.read()

    def get_status(self):
        return json.loads(self.send_request("overview"))["status"]

    def post_action(self, action, **body):
        self.send_request(f"{action}?tab=test&seen={self.get_status()['revision']}", body)


@contextlib.contextmanager
def serve_review(output_directory, log_path):
    """Run `gump review` for `output_directory` on a free loopback port, and yield a client."""
    command = [*GUMP_COMMAND, "review", "-i", SCAN, "-o", output_directory, "-m", MODEL, "--no-browser"]
    with log_path.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + TIMEOUT_S
            while not (match := re.search(rb"http://127\.0\.0\.1:\d+/[\w-]+/", log_path.read_bytes())):
                assert process.poll() is None and time.monotonic() < deadline, log_path.read_bytes()
                time.sleep(0.05)
            yield ReviewClient(match[0].decode())
        finally:
            process.kill()


def test_review_journal_opens_with_its_edits_and_approval(tmp_path):
    """The journal has a lasso, a brush, a clear and a boxes edit, all saved and approved, and an undone lasso."""
    output_directory = shutil.copytree(SAMPLES / "review", tmp_path / "output")
    mask_path = output_directory / MASK_NAME
    with serve_review(output_directory, tmp_path / "review.log") as client:
        status = client.get_status()
        assert (status["state"], status["edited"], status["approved"]) == ("approved", [3, 5, 9, 10, 12], [])
        assert (status["canUndo"], status["canRedo"], status["hasUnsaved"]) == (True, True, False)
        np.testing.assert_array_equal(read_voxels(mask_path), read_voxels(SAMPLES / "review" / MASK_NAME))

        client.post_action("redo")
        client.post_action("save")
        assert client.get_status()["state"] == "edited"
        np.testing.assert_array_equal(read_voxels(mask_path), read_voxels(SAMPLES / "review_after_redo.nii.gz"))

        for _ in range(5):
            client.post_action("undo")
        assert not client.get_status()["canUndo"]
        client.post_action("save")
        np.testing.assert_array_equal(read_voxels(mask_path), read_voxels(SAMPLES / "prediction" / MASK_NAME))
