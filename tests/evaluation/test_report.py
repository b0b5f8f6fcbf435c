"""Training several folds, and the report that pools them."""

import shutil

import numpy as np
import pytest
import surface_distance
from helpers import change_voxels, edit_json, get_fold_directory, load_json, make_volume, read_csv_rows, run_gump
from scipy import ndimage, stats

from gumpnet.evaluation.metrics import ClassMasks, compute_surface_dice
from gumpnet.evaluation.statistics import compute_intraclass_correlation, estimate_mean
from gumpnet.imaging.io.nifti import save_nifti


def read_rows_by_class_and_measure(file):
    return {(row["class"], row["measure"]): row for row in read_csv_rows(file)}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("spacing_mm", [(1, 1, 1), (3, 0.7, 0.9), (0.6, 1.1)])
def test_surface_dice_matches_reference_implementation(spacing_mm):
    rng, shape = np.random.default_rng(0), (24, 40, 36)[-len(spacing_mm) :]
    common_noise = ndimage.gaussian_filter(rng.normal(size=shape), 2)
    masks = [common_noise + 0.7 * ndimage.gaussian_filter(rng.normal(size=shape), 2) > 0 for _ in range(2)]
    distances = surface_distance.compute_surface_distances(*masks, spacing_mm)
    stacks = [np.array(mask, ndmin=3) for mask in masks]
    class_masks = ClassMasks(*stacks, np.diag([1, *spacing_mm][-3:]), stacks[0].shape)
    for tolerance_mm in (0, 1, 2):
        expected = surface_distance.compute_surface_dice_at_tolerance(distances, tolerance_mm)
        assert compute_surface_dice(class_masks, tolerance_mm) == pytest.approx(expected, abs=1e-6)


def test_interval_matches_scipy_and_icc_matches_definition():
    scores = np.random.default_rng(1).beta(8, 2, 40)
    estimate, expected = (
        estimate_mean(scores[:, None]),
        stats.bootstrap([scores], np.mean, method="percentile", random_state=0),
    )
    assert (estimate.low, estimate.high) == pytest.approx(expected.confidence_interval, abs=2e-3)
    assert estimate_mean(np.array([[1, 0.2], [1, np.nan], [1, np.nan]])).value == pytest.approx(0.6)
    # The cases' variance is 5/3, and a constant offset of 1 adds the raters' variance of 1/2.
    assert compute_intraclass_correlation(np.array([[1, 2], [2, 3], [3, 4], [4, 5.0]])) == pytest.approx(10 / 13)


def test_evaluate_reports_lesions_volumes_and_paired_comparison(tmp_path):
    for index in range(6):
        reference, predicted, other = np.zeros((3, 30, 12, 12), np.uint8)
        reference[: 4 + index, :5, :5] = predicted[: 3 + index, :5, :5] = other[:2, :5, :5] = 1
        reference[20, 0, 0] = predicted[28, 9, 9] = predicted[25, 9, 9] = 1
        for directory, mask in (("reference", reference), ("predicted", predicted), ("other", other)):
            save_nifti(make_volume(mask, (10, 10, 10)), tmp_path / directory / f"=<b>{index}.nii.gz")
    arguments = ("evaluate", "-r", tmp_path / "reference", "-p", tmp_path / "predicted", "--labels", "<i>spot=1")
    run_gump(tmp_path, *arguments, "--against", tmp_path / "other")
    directory = tmp_path / "predicted/report"
    summary = read_rows_by_class_and_measure(directory / "summary.csv")
    keys = ("lesion_recall", "lesion_precision", "false_lesions", "reference_ml", "volume_bias_ml")
    assert [float(summary["<i>spot", key]["value"]) for key in keys] == pytest.approx(
        [1 / 2, 1 / 3, 2, 163.5, -24], 1e-5
    )
    lengths = np.arange(4, 10)
    dice = [2 * 25 * (lengths - 1) / (50 * lengths - 22), 100 / (25 * lengths + 51)]
    assert [float(row["Dice"]) for row in read_csv_rows(directory / "cases.csv")] == pytest.approx(dice[0], 1e-5)
    assert read_csv_rows(directory / "cases.csv")[0]["case"] == "'=<b>0"
    assert float(summary["<i>spot", "Dice"]["sd"]) == pytest.approx(np.std(dice[0], ddof=1), 1e-4)
    paired = read_rows_by_class_and_measure(directory / "comparison.csv")["<i>spot", "Dice"]
    expected = [np.mean(dice[0] - dice[1]), 6, 0, 2 / 2**6]
    assert [float(paired[key]) for key in ("difference", "higher", "lower", "p")] == pytest.approx(expected, 1e-5)
    page = (directory / "report.html").read_text("utf-8")
    assert "<i>" not in page
    assert page.partition("The worst cases")[2].count("<img") == 3 * 3
    assert page.partition("The worst cases")[2].partition("<b>")[2].startswith("=&lt;b&gt;0")

    run_gump(tmp_path, *arguments, "--report")
    assert not (directory / "comparison.csv").exists()
    (directory / "summary.csv").write_text("my notes")
    assert "summary.csv was edited" in run_gump(tmp_path, *arguments, "--report", expect=1)
    assert (directory / "summary.csv").read_text() == "my notes"


def test_train_runs_requested_folds(planned):
    arguments = ("train", "-d", 1, "-device", "cpu", "--epochs", 1, "-f")
    assert "no fold 7" in run_gump(planned, *arguments, 0, 7, expect=1)
    assert not get_fold_directory(planned, 0).exists()
    run_gump(planned, *arguments, 2, 0)
    assert [load_json(file)["fold"] for file in sorted(planned.glob("results/*/auto/*/model.json"))] == ["0", "2"]
    assert "no finished fold with validation" in run_gump(planned, "report", "-d", 1, expect=1)


def test_report_pools_folds_and_compares_configurations(trained, own_model, tmp_path):
    raw = shutil.copytree(trained / "raw", tmp_path / "raw") / "Dataset001_Phantoms"
    second = shutil.copytree(own_model, get_fold_directory(tmp_path, 1))
    with edit_json(second / "model.json") as model:
        model["fold"] = "1"
    assert "both validate" in run_gump(tmp_path, "report", "-d", 1, expect=1)
    masks = sorted(second.glob("validation/*.nii.gz"))
    others = [file for file in sorted(raw.glob("labelsTr/*")) if not (second / "validation" / file.name).exists()]
    for mask, perfect in zip(masks, others, strict=False):
        mask.unlink()
        assert "Restore the directory" in run_gump(tmp_path, "report", "-d", 1, expect=1)
        shutil.copy(perfect, mask.parent)
    worse = shutil.copytree(own_model, get_fold_directory(tmp_path, 0, "worse"))
    with edit_json(worse / "model.json") as model:
        model["configuration_name"] = "worse"
    for mask in worse.glob("validation/*.nii.gz"):
        change_voxels(mask, lambda voxels: voxels * (voxels != 25))

    assert "2 of the dataset's 6 cases" in run_gump(tmp_path, "report", "-d", 1, "--against", "worse")
    directory, fold = own_model.with_name("report"), load_json(own_model / "validation/summary.json")
    pooled = read_rows_by_class_and_measure(directory / "summary.csv")["mean of classes", "Dice"]
    assert (pooled["cases"], float(pooled["value"])) == (
        "4",
        pytest.approx((fold["foreground_mean"]["Dice"] + 1) / 2, 1e-5),
    )
    assert sorted(row["fold"] for row in read_csv_rows(directory / "cases.csv")) == ["0"] * 6 + ["1"] * 6
    paired = read_rows_by_class_and_measure(directory / "comparison.csv")["sacrum", "Dice"]
    assert (paired["cases"], float(paired["difference"])) == ("2", pytest.approx(fold["mean"]["25"]["Dice"], 1e-5))
    assert "neither a trained configuration" in run_gump(tmp_path, "report", "-d", 1, "--against", "none", expect=2)
