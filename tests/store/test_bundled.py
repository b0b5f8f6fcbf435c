"""The bundled models, and the paper's ankle configuration. Scores on real scans are in docs/pelvis-model.md."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
from helpers import (
    compute_dice,
    edit_json,
    get_fold_directory,
    get_plans_file,
    load_json,
    make_dataset,
    plan_short_training,
    read_voxels,
    run_gump,
)

from gumpnet.api import load_model
from gumpnet.data.dataset import write_dataset_metadata
from gumpnet.data.phantoms import create_pelvis_phantom
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.io.reader import read_volume
from gumpnet.imaging.volume import Grid, Volume
from gumpnet.store.model import Model
from gumpnet.store.registry import BUNDLED_DIRECTORIES

pytestmark = pytest.mark.slow


def test_bundled_models_are_small_and_keep_their_label_values():
    assert sum(file.stat().st_size for directory in BUNDLED_DIRECTORIES.values() for file in directory.iterdir()) < 25e6
    pelvis_labels = {"sacrum": 1, "left_hip": 2, "right_hip": 3}
    assert load_model("pelvis").labels == pelvis_labels
    assert load_model("trauma").labels == pelvis_labels | {"left_femur": 4, "right_femur": 5, "lumbar_spine": 6}
    for directory in BUNDLED_DIRECTORIES.values():
        assert list(Model.open(directory).load_weights()) == ["detector", "levelset"]


@pytest.mark.parametrize("name", BUNDLED_DIRECTORIES)
def test_level_sets_of_bundled_model_improve_hips_of_real_scan(test_data, name):
    segmenter, scan = load_model(name).segmenter, read_volume(test_data / "pelvis/real/colon3.nii.gz")
    reference = read_voxels(test_data / "pelvis/real/colon3_label.nii.gz")

    def skip_evolution(evolver, initializations):
        return {index: evolver.trace_steps(index, value)[0] for index, value in initializations.items()}

    initial, final = (
        min(compute_dice(segmentation.label_indices.voxels == value, reference == value) for value in (2, 3))
        for segmentation in (segmenter.segment([scan], evolve=skip_evolution), segmenter.segment([scan]))
    )
    assert final > max(0.955, initial + 0.01)


def test_trauma_model_finds_femurs_below_hips_and_spine_above_sacrum(test_data):
    result = load_model("trauma").segment(test_data / "pelvis/real/ref2.nii.gz", level_sets=False)
    centres = [nibabel.affines.apply_affine(result.affine, np.argwhere(result.mask == v).mean(0)) for v in range(1, 7)]
    (_, left_hip_x, right_hip_x, left_femur_x, right_femur_x, _), _, heights = np.transpose(centres)
    assert left_femur_x < left_hip_x < right_hip_x < right_femur_x
    assert heights[3:5].max() < heights[1:3].min() < heights[0] < heights[5]
    assert min(measurement.volume_ml for measurement in result.measurements) > 50


def test_bundled_model_segments_hips_of_phantom():
    scan, truth = create_pelvis_phantom(1, (256, 256, 40))
    predicted = load_model("pelvis").segment(scan, level_sets=False).mask
    assert min(compute_dice(predicted == value, truth.voxels == value) for value in (2, 3)) > 0.6


def test_bundled_model_is_default_until_a_dataset_is_planned(predict, mask, truth, tmp_path):
    assert "Model pelvis (bundled): segments sacrum (1), left_hip (2), right_hip (3) in CT." in predict(root=tmp_path)
    assert mask().shape == truth.grid.shape
    assert all(f"-m {name}" in run_gump(tmp_path, "models") for name in ("pelvis", "trauma"))
    (tmp_path / "preprocessed/Dataset001_Pelvis").mkdir(parents=True)
    assert "no finished model" in predict(root=tmp_path, expect=1)
    assert "1 up to date" in predict("-m", "pelvis", root=tmp_path)


@pytest.mark.parametrize(
    "model", ["pelvis", Path(__file__).parents[1] / "stored/1/pelvis"], ids=["current", "first release"]
)
def test_bundled_model_can_be_fine_tuned_to_other_classes(tmp_path, model):
    make_dataset(tmp_path, 1, {"bone": 5}, (0, 5, 5, 5), shape=(160, 160, 6))
    plan_short_training(tmp_path, steps_per_epoch=1)
    assert ("--like" in run_gump(tmp_path, "train", "-d", 1, "-pretrained_weights", model)) == (model != "pelvis")
    run_gump(tmp_path, "plan_and_preprocess", "-d", 1, "--like", model)
    plan_short_training(tmp_path, steps_per_epoch=1)
    text = run_gump(tmp_path, "train", "-d", 1, "-pretrained_weights", model, "--overwrite")
    percentages = [int(line.split(": ")[1].split("%")[0]) for line in text.splitlines() if "of the weights" in line]
    assert len(percentages) == 2
    assert all(85 < percentage <= 100 for percentage in percentages)


def test_paper_ankle_configuration_trains_and_predicts(tmp_path):
    """The slices are 768 x 768, and the two bones have no laterality, so mirroring is enabled."""
    raw = tmp_path / "raw/Dataset001_Phantoms"
    x, y = np.ogrid[-384:384, -384:384]
    for name, side in (("left", 1), ("right", -1)):
        tibia, fibula = np.hypot(x + side * 40, y) < 70, np.hypot(x - side * 90, y - 30) < 25
        labels = np.repeat((tibia + 2 * fibula).astype(np.uint8)[..., None], 3, axis=2)
        hu = np.where(labels, 700, np.where(np.hypot(x, y) < 200, 40, -1000)[..., None]).astype(np.int16)
        grid = Grid(labels.shape, np.diag([0.3, 0.3, 1, 1]))
        save_nifti(Volume(hu, grid), raw / f"imagesTr/{name}_0000.nii.gz")
        save_nifti(Volume(labels, grid), raw / f"labelsTr/{name}.nii.gz")
    write_dataset_metadata(raw, ["CT"], {"background": 0, "tibia": 1, "fibula": 2})
    plan_short_training(tmp_path, steps_per_epoch=1)
    with edit_json(get_plans_file(tmp_path)) as plans:
        paper = plans["configurations"]["paper"]
        for stage in ("detector", "levelset"):
            paper[stage]["frame"]["size_px"] = 768
            paper[stage]["cpu"].update(epochs=1, batch_size=1)
        paper["levelset"]["unit_px"] = 768
    assert (paper["augmentation"]["mirror"], paper["augmentation"]["rotation_deg"]) == (True, 15)
    run_gump(tmp_path, "plan_and_preprocess", "-d", 1, "-c", "paper")
    run_gump(tmp_path, "train", "-d", 1, "-c", "paper", "-f", "all", "-device", "cpu")
    assert (
        load_json(get_fold_directory(tmp_path, "all", "paper") / "model.json")["configuration"]["levelset"]["frame"][
            "size_px"
        ]
        == 768
    )
    box = {"label": "tibia", "slices": 1, "box": [270, 310, 420, 460]}
    (tmp_path / "boxes.json").write_text(
        json.dumps({"coordinates": "voxel", "cases": {"left": {"slice_axis": 2, "unlisted": "absent", "boxes": [box]}}})
    )
    run_gump(
        tmp_path,
        "predict",
        "-i",
        raw / "imagesTr/left_0000.nii.gz",
        "-o",
        tmp_path / "out",
        "--boxes",
        tmp_path / "boxes.json",
    )
    assert read_voxels(tmp_path / "out/left.nii.gz")[[345, 600], 384, 1].tolist() == [1, 0]
