"""The predicted Dice, and warnings."""

import csv

import numpy as np
import pytest
from helpers import change_voxels, compute_dice, get_fold_directory
from scipy.stats import spearmanr

from gumpnet.api import load_model
from gumpnet.data.phantoms import create_pelvis_phantom
from gumpnet.inference.quality import estimate_quality
from gumpnet.training.augmentation.corruptions import CORRUPTION_TYPES, corrupt_case
from gumpnet.training.calibration import CalibrationSample, fit_calibration


def add_body_noise(hu, noise_hu):
    return np.where(hu > -500, hu + np.random.default_rng(0).normal(0, noise_hu, hu.shape), hu).astype(hu.dtype)


def make_sample(name, uncertainty, error, is_corrupted, is_present=True):
    return CalibrationSample(
        name,
        {"informative": uncertainty, "uninformative": 0.2 - uncertainty / 3},
        1 - error,
        10.0,
        is_present,
        is_corrupted,
    )


@pytest.fixture
def calibration():
    uncertainties = np.geomspace(0.01, 0.4, 20)
    samples = [
        make_sample(name, d, gain * d, d > 0.03) for name, gain in (("easy", 1), ("hard", 2)) for d in uncertainties
    ]
    return fit_calibration([*samples, CalibrationSample("hard", None, 0, 0, False, False)])


def test_calibration_fits_informative_feature_and_class_offsets(calibration):
    features = {"informative": 0.2, "uninformative": 0.2 - 0.2 / 3}
    assert calibration.predict_dice("easy", features) == pytest.approx(0.8, abs=0.03)
    assert calibration.predict_dice("hard", features) == pytest.approx(0.6, abs=0.06)
    assert fit_calibration([CalibrationSample("easy", None, 0, 0, True, False)]) is None


def test_estimate_quality_warns_about_outliers(calibration):
    confident, uncertain = ({"informative": uncertainty, "uninformative": 0.19} for uncertainty in (0.02, 0.3))
    assert estimate_quality([calibration], "easy", confident, 12, False).warning is None
    assert "predicted Dice" in estimate_quality([calibration], "easy", uncertain, 12, False).warning
    assert "100 mL" in estimate_quality([calibration], "easy", confident, 100, True).warning
    assert "1 mL" in estimate_quality([calibration], "easy", confident, 1, False).warning
    assert estimate_quality([calibration], "easy", confident, 1, True).warning is None
    assert "was not found" in estimate_quality([calibration], "easy", None, 0, False).warning
    assert (
        estimate_quality([calibration], "hard", None, 0, False)
        == estimate_quality([], "easy", uncertain, 100, False)
        == (None, None)
    )


@pytest.mark.parametrize("kind", CORRUPTION_TYPES)
def test_corrupted_case_stays_aligned_with_its_mask(kind):
    scan, reference = create_pelvis_phantom(0, (64, 64, 12))
    (copy,), label_indices = corrupt_case([scan], reference.voxels, "axial", kind, np.random.default_rng(0))
    assert not np.array_equal(copy.voxels, scan.voxels)
    assert copy.voxels[label_indices > 0].mean() > 150
    assert (compute_dice(label_indices > 0, reference.voxels > 0) == 1) == (kind in ("noise", "blur", "contrast"))


def test_predicted_dice_correlates_with_true_dice(trained):
    model, (scan, reference), pairs = (
        load_model(get_fold_directory(trained)),
        create_pelvis_phantom(100, (64, 64, 24)),
        [],
    )
    for noise_hu in (0, 100, 200, 300, 450):
        noisy = add_body_noise(scan.voxels, noise_hu)
        result = model.segment(noisy, scan.grid.voxel_to_ras_mm)
        true_dice = np.mean(
            [compute_dice(result.mask == value, reference.voxels == n) for n, value in enumerate((25, 77, 78), 1)]
        )
        pairs.append((result.predicted_dice or 0, true_dice))
    assert pairs[0][0] == pytest.approx(pairs[0][1], abs=0.1)
    assert spearmanr(pairs).statistic > 0.6
    assert result.warnings


def test_predict_reports_quality_in_terminal_and_csv(predict, scan_file, tmp_path):
    def read_rows():
        with (tmp_path / "out/measurements.csv").open(encoding="utf-8-sig") as stream:
            return list(csv.DictReader(stream))

    text = predict()
    assert "predicted Dice" in text
    assert "Warning" not in text
    assert all(0.5 < float(row["predicted_dice"]) <= 1 and not row["warning"] for row in read_rows())
    change_voxels(scan_file, lambda hu: add_body_noise(hu, 450))
    assert "Warning:" in predict()
    assert any(row["warning"] for row in read_rows())
