import re
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    change_voxels,
    compute_dice,
    edit_json,
    get_fold_directory,
    get_plans_file,
    load_json,
    make_dataset,
    plan_short_training,
    read_voxels,
    run_gump,
    start_gump,
    wait_for_exit,
    write_scan,
)

from gumpnet.api import load_model
from gumpnet.initialization.boxes import Box
from gumpnet.store.model import Model
from gumpnet.training import loop
from gumpnet.training.checkpoint import Checkpoint
from gumpnet.training.optimizers import CombinedOptimizer
from gumpnet.training.validation import compute_mean_average_precision

pytestmark = pytest.mark.slow
TRAIN = ("train", "-d", 1, "-device", "cpu")


def read_metadata(root, fold=0):
    return load_json(get_fold_directory(root, fold) / "model.json")


def test_finished_fold_has_logs_figures_and_scores(trained):
    directory = get_fold_directory(trained)
    assert (directory / "progress.png").read_bytes().startswith(b"\x89PNG")
    assert (directory / "contours/epoch_0005.png").read_bytes().startswith(b"\x89PNG")
    assert not (directory / "unfinished").exists()
    log = (directory / "training.log").read_text()
    assert float(log.split("mAP@0.5 is ")[1].split()[0]) > 0.8
    assert "schedule, 5 epochs" in log
    summary = load_json(directory / "validation/summary.json")
    assert min(summary["mean"][value]["Dice"] for value in ("25", "77", "78")) > 0.8
    case = summary["metric_per_case"][0]
    overlap = compute_dice(read_voxels(case["reference_file"]) == 77, read_voxels(case["prediction_file"]) == 77)
    assert case["metrics"]["77"]["Dice"] == pytest.approx(overlap)
    assert not re.search(r"case\d", (directory / "model.json").read_text())
    assert "Training should take about" in log.partition("Detector")[0]
    assert f"{summary['foreground_mean']['Dice']:.2f}" in run_gump(trained, "models")


def test_seed_determines_weights(planned):
    hashes = []
    for seed, workers in ((1, 0), (1, 1), (2, 0)):
        run_gump(planned, *TRAIN, "--seed", seed, "-np", workers, "--overwrite", "-f", "all", "--c")
        hashes.append(read_metadata(planned, "all")["weights_sha256"])
    assert hashes[0] == hashes[1] != hashes[2]


def test_epochs_scale_both_stages_and_minutes_cover_both(planned):
    with edit_json(get_plans_file(planned)) as plans:
        plans["configurations"]["auto"]["detector"]["cpu"]["epochs"] = 1
        plans["configurations"]["auto"]["detector"]["share_of_minutes"] = 0.25
    run_gump(planned, *TRAIN, "--epochs", 4)
    assert [stage["progress"]["steps"] for stage in read_metadata(planned)["training"].values()] == [6, 12]
    run_gump(planned, *TRAIN, "--minutes", 0.04, "--overwrite")
    stages = read_metadata(planned)["training"].values()
    assert [stage["request"]["minutes"] for stage in stages] == pytest.approx([0.01, 0.03])
    assert all(stage["progress"]["seconds"] >= 60 * stage["request"]["minutes"] for stage in stages)


def test_stages_can_be_trained_and_replaced_separately(planned):
    assert "--stage detector first" in run_gump(planned, *TRAIN, "--stage", "levelset", expect=1)
    run_gump(planned, *TRAIN, "--stage", "detector")
    assert not (get_fold_directory(planned) / "model.json").exists()
    run_gump(planned, *TRAIN, "--stage", "levelset")
    before = Model.open(get_fold_directory(planned)).load_weights()
    run_gump(planned, *TRAIN, "--stage", "levelset", "--seed", 5, "--overwrite")
    after = Model.open(get_fold_directory(planned)).load_weights()
    is_unchanged = {
        stage: all(torch.equal(before[stage][key], after[stage][key]) for key in before[stage]) for stage in before
    }
    assert is_unchanged == {"detector": True, "levelset": False}
    assert len(list(get_fold_directory(planned).glob("weights-*"))) == 1


def test_finished_model_is_kept_until_replacement_is_finished(planned, monkeypatch):
    run_gump(planned, *TRAIN)
    finished_metadata = read_metadata(planned)
    assert "finished already" in run_gump(planned, *TRAIN)
    assert "--overwrite" in run_gump(planned, *TRAIN, "--epochs", 3, expect=1)
    with monkeypatch.context() as patch:
        patch.setattr(
            "gumpnet.training.stages.compute_anatomy_weighted_loss", lambda steps, *_: steps[-1].sum() * np.nan
        )
        assert "NaN" in run_gump(planned, *TRAIN, "--epochs", 3, "--overwrite", expect=1)
    assert read_metadata(planned) == finished_metadata
    assert Model.open(get_fold_directory(planned)).load_weights()
    assert "Detector: epoch" not in run_gump(planned, *TRAIN, "--overwrite")
    assert read_metadata(planned)["training"]["levelset"]["progress"]["steps"] == 9


@pytest.mark.parametrize("change", ["the plans", "the split", "the data"])
def test_resume_is_rejected_after_change(planned, change):
    run_gump(planned, *TRAIN, "--stage", "detector")
    with (
        edit_json(get_plans_file(planned)) as plans,
        edit_json(get_plans_file(planned).with_name("splits_final.json")) as splits,
    ):
        if change == "the plans":
            plans["configurations"]["auto"]["detector"]["optimiser"]["learning_rate"] /= 2
        elif change == "the split":
            splits[0]["val"] = sorted({"case0", "case1", "case2"} - set(splits[0]["train"]))
        else:
            change_voxels(
                planned / f"raw/Dataset001_Phantoms/imagesTr/{splits[0]['train'][0]}_0000.nii.gz", lambda v: v + 1
            )
    run_gump(planned, "plan_and_preprocess", "-d", 1)
    assert f"after a change of {change}." in run_gump(planned, *TRAIN, expect=1)
    run_gump(planned, *TRAIN, "--overwrite", "--stage", "detector")


def test_nan_loss_keeps_last_valid_checkpoint(planned, monkeypatch):
    losses = iter([1, 1, np.nan])
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(
        "gumpnet.networks.detector.Detector.compute_loss", lambda _, raw, *__: raw["scores"].mean() * next(losses)
    )
    assert "NaN or infinite at step 3" in run_gump(planned, *TRAIN, expect=1)
    checkpoint = Checkpoint.load(get_fold_directory(planned) / "unfinished/detector.safetensors")
    assert checkpoint.progress.steps == 2
    assert all(tensor.isfinite().all() for tensor in checkpoint.weights.values())


def test_out_of_memory_error_suggests_lower_batch_size(planned, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(CombinedOptimizer, "step", raise_out_of_memory)
    assert "Lower batch_size" in run_gump(planned, *TRAIN, expect=1)


@pytest.mark.parametrize("count", [1, 2])
def test_tiny_dataset_with_two_channels_region_and_ignore_label(tmp_path, count):
    raw = make_dataset(tmp_path, count, {"hips": [300, 2], "ignore": 7}, (0, 7, 300, 2))
    for file in list((raw / "imagesTr").iterdir()):
        change_voxels(shutil.copy(file, str(file).replace("_0000", "_0001")), lambda voxels: voxels * -1e3)
    with edit_json(raw / "dataset.json") as content:
        content["channel_names"]["1"] = "T2"
    plan_short_training(tmp_path)
    with edit_json(get_plans_file(tmp_path)) as plans:
        plans["configurations"]["auto"]["detector"]["cpu"].update(steps_per_epoch=40)
    run_gump(tmp_path, *TRAIN)
    assert "hips (300) in CT + T2" in run_gump(tmp_path, "predict", "-i", raw / "imagesTr", "-o", tmp_path / "out")
    assert set(np.unique(read_voxels(tmp_path / "out/case0.nii.gz"))) == {0, 300}
    (raw / "imagesTr/case0_0001.nii.gz").unlink()
    assert "needs [0, 1]" in run_gump(tmp_path, "predict", "-i", raw / "imagesTr", "-o", tmp_path / "out", expect=1)


def set_validation_split(root):
    with edit_json(get_plans_file(root).with_name("splits_final.json")) as splits:
        splits[0].update(train=["case1", "case2"], val=["case0"])


def test_loose_boxes_need_no_detector(planned):
    set_validation_split(planned)
    with edit_json(get_plans_file(planned)) as plans:
        plans["configurations"]["auto"]["start"] = "loose"
        plans["configurations"]["auto"]["levelset"]["cpu"].update(epochs=3, steps_per_epoch=100, batch_size=4)
    run_gump(planned, "plan_and_preprocess", "-d", 1)
    assert "Detector" not in run_gump(planned, *TRAIN)
    assert list(Model.open(get_fold_directory(planned)).load_weights()) == ["levelset"]
    assert read_metadata(planned)["loose_boxes_px"]["left_hip"][0] > 0
    assert load_json(get_fold_directory(planned) / "validation/summary.json")["foreground_mean"]["Dice"] > 0.7


def test_paper_configuration_trains_and_predicts(planned):
    with edit_json(get_plans_file(planned)) as plans:
        for stage in ("detector", "levelset"):
            plans["configurations"]["paper"][stage]["frame"]["size_px"] = 64
    assert "-c paper" in run_gump(planned, *TRAIN, "-c", "paper", expect=1)
    run_gump(planned, "plan_and_preprocess", "-d", 1, "-c", "paper")
    run_gump(planned, *TRAIN, "-c", "paper", "--epochs", 1)
    reference = write_scan(planned / "in/scan.nii.gz", shape=(50, 70, 5))
    assert "Phantoms/paper" in run_gump(planned, "predict", "-i", planned / "in", "-o", planned / "out")
    assert read_voxels(planned / "out/scan.nii.gz").shape == reference.grid.shape
    # After such a short run, the contour stays close to its initialization.
    box = {"label": "sacrum", "slices": 2, "box": [10, 20, 29, 49]}
    case = {"slice_axis": 2, "unlisted": "absent", "boxes": [box]}
    predicted = load_model(get_fold_directory(planned, 0, "paper")).segment(planned / "in/scan.nii.gz", boxes=case).mask
    assert predicted[10:30, 20:50, 2].mean() > 0.8
    assert not predicted[..., [0, 1, 3, 4]].any()


def test_pretrained_weights_are_loaded_and_their_scans_are_not_validated(planned, trained):
    split = load_json(get_plans_file(trained).with_name("splits_final.json"))[0]
    pretraining_case, held_out_case = split["train"][0], split["val"][0]
    shutil.copytree(trained / "raw", planned / "raw", dirs_exist_ok=True)
    with edit_json(get_plans_file(planned).with_name("splits_final.json")) as splits:
        splits[:] = [{"train": split["train"][1:], "val": [pretraining_case, held_out_case]}]
    shutil.copy(get_plans_file(trained), get_plans_file(planned))
    with edit_json(get_plans_file(planned)) as plans:
        for stage in ("detector", "levelset"):
            plans["configurations"]["auto"][stage]["optimiser"]["learning_rate"] = 1e-6
            plans["configurations"]["auto"][stage]["cpu"].update(epochs=1, steps_per_epoch=3)
    run_gump(planned, "plan_and_preprocess", "-d", 1)
    text = run_gump(planned, *TRAIN, "-pretrained_weights", get_fold_directory(trained))
    assert "100% of the weights" in text
    assert f"had trained on them: {pretraining_case}." in text
    summary = load_json(get_fold_directory(planned) / "validation/summary.json")
    assert len(summary["metric_per_case"]) == 1
    assert summary["foreground_mean"]["Dice"] > 0.7


def test_model_with_zero_dice_is_not_saved(planned):
    set_validation_split(planned)
    with edit_json(get_plans_file(planned)) as plans:
        plans["configurations"]["auto"]["detector"]["optimiser"]["learning_rate"] = 1e-6
    assert "Validation Dice is 0" in run_gump(planned, *TRAIN, expect=1)
    assert not (get_fold_directory(planned) / "model.json").exists()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_support_each_start_method_and_low_shared_memory(planned, method):
    run_gump(planned, *TRAIN)
    expected_hash = read_metadata(planned)["weights_sha256"]
    prelude = f"import multiprocessing; multiprocessing.set_start_method('{method}')"
    if method == "forkserver":
        prelude += "\nfrom gumpnet.training import loop; loop._MIN_SHARED_MEMORY_BYTES = 1 << 60"
    result = wait_for_exit(start_gump(planned, *TRAIN, "-np", 1, "--overwrite", prelude=prelude))
    assert result.code == 0, result.text
    assert read_metadata(planned)["weights_sha256"] == expected_hash


def test_mean_average_precision():
    corners, shifted_corners = np.array([0, 0, 10, 10]), np.array([6, 0, 16, 10])
    expected = [[Box(0, corners), Box(1, corners)]]
    assert compute_mean_average_precision(expected, expected) == pytest.approx(1, abs=0.01)
    assert compute_mean_average_precision([[Box(0, corners), Box(1, shifted_corners)]], expected) == pytest.approx(
        0.5, abs=0.01
    )
    false_positive_first = [[Box(0, shifted_corners, 0.9), Box(0, corners, 0.8), Box(1, corners)]]
    assert compute_mean_average_precision(false_positive_first, expected) == pytest.approx(0.75, abs=0.01)
