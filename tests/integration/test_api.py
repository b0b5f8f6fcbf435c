import os
import re
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import get_environment, get_fold_directory, load_json, make_dataset, read_csv_rows, write_scan

from gumpnet import api
from gumpnet.api import GumpError, load_model


@pytest.fixture(scope="module")
def model(trained):
    return load_model(get_fold_directory(trained))


def test_segment_matches_cli_for_path_image_and_array(model, predict, mask, scan_file, capfd):
    nibabel.save(nibabel.load(scan_file).as_reoriented(np.array([[2, -1], [0, 1], [1, -1]])), scan_file)
    predict()
    stored, image = nibabel.load(scan_file), sitk.ReadImage(scan_file)
    array = stored.get_fdata()
    array.flags.writeable = False
    for result in (
        model.segment(str(scan_file)),
        model.segment([image]),
        model.segment(stored),
        model.segment(array, stored.affine),
    ):
        np.testing.assert_array_equal(result.mask, mask())
        np.testing.assert_allclose(result.affine, stored.affine, atol=1e-4)
    np.testing.assert_array_equal(
        sitk.GetArrayFromImage(sitk.Mask(image, result.to_image())) != 0, (mask() * array).T != 0
    )
    assert capfd.readouterr() == ("", "")


def test_boxes_and_level_sets_use_native_voxel_coordinates(model, scan_file):
    nibabel.save(nibabel.load(scan_file).as_reoriented(np.array([[1, -1], [2, -1], [0, -1]])), scan_file)
    result = model.segment(scan_file)
    binary_mask = result.mask == model.labels["hip_left"]
    assert np.mean((result.level_set("hip_left") < 0) != binary_mask) < 1e-3
    largest = binary_mask.sum(axis=(1, 2)).argmax()
    (box,) = [box for box in result.boxes if (box.label, box.slice) == ("hip_left", largest)]
    coordinates = np.argwhere(binary_mask[largest])
    assert result.slice_axis == 0
    np.testing.assert_allclose(box.box, [*coordinates.min(axis=0), *coordinates.max(axis=0)], atol=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, file: model.segment(np.zeros((9, 9, 9))), "needs its affine"),
        (lambda model, file: model.segment(np.zeros((9, 9)), np.eye(4)), "not one 3D volume"),
        (lambda model, file: model.segment(np.zeros((9, 9, 9), bool), np.eye(4)), "real numbers"),
        (lambda model, file: model.segment(file, np.eye(4)), "Only an array"),
        (lambda model, file: model.segment(nibabel.Nifti1Image(np.zeros((9, 9, 9)), None)), "no orientation"),
        (lambda model, file: model.segment(nibabel.Nifti1Image(np.zeros((9, 9, 9, 2)), np.eye(4))), "each channel"),
        (lambda model, file: api.train(1, "first"), "A fold is a number"),
        (lambda model, file: api.train(1, epochs=1, minutes=1), "not both"),
        (lambda model, file: api.atlas(file, "out"), "Give either"),
        (lambda model, file: api.Outputs(mirror="up"), "mirror must be"),
        (lambda model, file: model.segment(7), "scan must be a path"),
        (lambda model, file: model.segment([file, file]), "2 channels"),
        (lambda model, file: model.segment("nowhere.nii"), "nowhere.nii"),
        (lambda model, file: model.segment(file, boxes={"boxes": []}), "slice_axis"),
        (lambda model, file: model.segment(file, evolution="snake"), "snake"),
        (lambda model, file: model.segment(file).level_set("femur"), 'no class "femur"'),
        (lambda model, file: model.segment(file, level_sets=False).level_set("sacrum"), "not stored"),
        (lambda model, file: model.segment(file).save(file.with_name("mask.nrrd")), ".nii.gz"),
    ],
)
def test_invalid_arguments_raise_gump_error(model, scan_file, call, message):
    with pytest.raises(GumpError, match=message):
        call(model, scan_file)


def test_api_plans_trains_runs_atlas_converts_and_evaluates(planned, monkeypatch, capfd):
    for name, directory in get_environment(planned).items():
        monkeypatch.setenv(name, directory)
    assert "auto" in load_json(api.plan(1))["configurations"]
    (fold,) = api.train("Phantoms", [1], epochs=1, device="cpu")
    assert load_json(fold / "model.json")["fold"] == "1"
    raw = make_dataset(planned, 1, shape=(32, 32, 12), name="Dataset002_Small")
    scans, masks, drafts = raw / "imagesTr", raw / "labelsTr", planned / "drafts"
    assert api.atlas(scans, drafts, 2, method="registration") == ["case0"]
    scores = api.evaluate(masks, drafts, dataset=2)
    assert scores.summary["sacrum"]["Dice"].value == scores.cases["case0"]["sacrum"]["Dice"] > 0.6
    api.convert(scans, drafts, planned / "sent", outputs=api.Outputs(pieces=True))
    assert {row["class"] for row in read_csv_rows(planned / "sent/pieces.csv")} == {"sacrum", "left_hip", "right_hip"}
    with pytest.raises(GumpError, match="must refer to a DICOM series"):
        api.convert(scans, drafts, planned / "sent", outputs=api.Outputs(rtstruct=True))
    assert capfd.readouterr() == ("", "")


def test_documented_examples_run_without_changing_global_state(trained, tmp_path):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    examples = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    write_scan(tmp_path / "ct.nii.gz")
    program = f"""
import os, random, cv2, numpy, torch, matplotlib, SimpleITK, scipy.spatial, warnings
def get_state():
    seeds = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    settings = torch.get_num_threads(), torch.is_grad_enabled(), cv2.getNumThreads(), matplotlib.rcParams["text.color"]
    return seeds, settings, dict(os.environ), os.getcwd()
before = get_state()
{examples.replace('load_model("pelvis")', 'load_model("Phantoms")')}
assert get_state() == before
"""
    env = os.environ | get_environment(trained)
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert {file.name for file in tmp_path.iterdir()} >= {"mask.nii.gz", "sacrum.stl", "preview.png", "mask.nrrd"}
