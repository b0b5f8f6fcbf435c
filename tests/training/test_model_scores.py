"""The validation scores that a run and its model report."""

from pathlib import Path

import numpy as np
import pytest
from helpers import get_fold_directory, load_json, run_gump
from PIL import Image

from gumpnet.export.validation_scores import pool_validation_scores
from gumpnet.files import read_json
from gumpnet.store.model import ClassScores, ModelMetadata


def test_progress_shows_validation_dice(trained):
    directory = get_fold_directory(trained)
    final = load_json(directory / "validation/summary.json")["foreground_mean"]["Dice"]
    curves, stages = (
        load_json(directory / "progress.json")["dice_by_step"],
        load_json(directory / "model.json")["training"],
    )
    detector, levelset = (curves[name][str(stages[name]["progress"]["steps"])] for name in ("detector", "levelset"))
    assert detector > 0.5
    assert levelset == pytest.approx(final, abs=0.07)
    figure = np.asarray(Image.open(directory / "progress.png").convert("RGB"))
    assert all((half == (255, 127, 14)).all(axis=-1).any() for half in np.array_split(figure, 2, axis=1))


def test_exported_model_contains_validation_scores(trained, tmp_path):
    run_gump(trained, "export", "-o", tmp_path / "model.zip")
    text = run_gump(tmp_path, "install", tmp_path / "model.zip")
    cases = load_json(get_fold_directory(trained) / "validation/summary.json")["metric_per_case"]
    hd95_mm = [case["metrics"]["77"]["HD95"] for case in cases]
    scores = load_json(get_fold_directory(tmp_path) / "model.json")["validation_scores"]["hip_left"]
    expected = (2, np.mean(hd95_mm), np.std(hd95_mm, ddof=1))
    assert (scores["cases"], scores["mean"]["HD95"], scores["sd"]["HD95"]) == pytest.approx(expected, abs=1e-4)
    assert f"{scores['mean']['Dice']:.3f}" in text


def test_stored_model_hash_is_stable():
    """A changed hash would make all existing predictions outdated."""
    assert (
        read_json(Path(__file__).parents[1] / "stored/2/model.json", ModelMetadata).compute_content_hash()[:16]
        == "8f570aee14591f67"
    )


def test_case_report_gives_validation_dice_with_case_count(predict, trained, tmp_path):
    predict("--report")
    dice = load_json(get_fold_directory(trained) / "model.json")["validation_dice"]["sacrum"]
    page = (tmp_path / "out/scan.html").read_text("utf-8")
    assert f"{dice:.2f} (2 cases)" in page
    assert "held out from its\ntraining" in page


def test_validation_scores_are_pooled_by_case():
    metadata = read_json(Path(__file__).parents[1] / "stored/2/model.json", ModelMetadata)
    name = metadata.labels.names[0]

    def make_fold(dice, case_count):
        scores = {name: ClassScores(cases=case_count, mean={"Dice": dice}, sd={})} if case_count else None
        return metadata.model_copy(update={"validation_dice": {name: dice}, "validation_scores": scores})

    assert pool_validation_scores([make_fold(1, 3), make_fold(0.5, 1)]) == {name: (0.875, 4)}
    assert pool_validation_scores([make_fold(1, 3), make_fold(0.5, None)]) == {name: (0.75, None)}
