"""Every input is part of a case, is rejected or skipped with a message, or is not an image."""

import errno
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import edit_json, load_json, make_dataset, read_voxels, run_gump, write_scan
from PIL import Image

from gumpnet.data.dataset import open_dataset
from gumpnet.errors import GumpError

LABELS = np.zeros((4, 6, 6), np.uint8)
LABELS[:, :2], LABELS[:, 3:] = 1, 2
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses the names that Linux allows")


@pytest.fixture
def scan(tmp_path):
    write_scan(tmp_path / "in/a.nii.gz", shape=(32, 32, 4))
    return tmp_path / "in/a.nii.gz"


@pytest.fixture
def run_predict(tmp_path, scan):
    def predict(*arguments, expect=0, output=tmp_path / "out"):
        return run_gump(tmp_path, "predict", "-m", "pelvis", "-i", scan.parent, "-o", output, *arguments, expect=expect)

    return predict


def list_mask_names(tmp_path):
    return sorted(file.name.removesuffix(".nii.gz") for file in (tmp_path / "out").glob("*.nii.gz"))


def write_mask(path, labels=LABELS, names=()):
    image = sitk.GetImageFromArray(np.uint8(labels))
    for index, name in enumerate(names):
        for key, value in {"Name": name, "Layer": 0, "LabelValue": index + 1}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def test_each_scan_in_batch_is_segmented_or_reported(run_predict, scan, tmp_path):
    (tmp_path / "in/deeper").mkdir()
    for name in ("b.mhd", "c.nhdr", "d.hdr", "deeper/e.nii.gz"):
        sitk.WriteImage(sitk.ReadImage(scan), tmp_path / "in" / name)
    for name in ("f.mgz", "g.nii.bz2", "h.tar.gz", "orphan.raw", "notes.txt", "list.csv"):
        (tmp_path / "in" / name).write_text("something")
    (tmp_path / "in/i.nii.gz").symlink_to("nowhere")
    Image.new("L", (9, 9)).save(tmp_path / "in/slice.png")
    Image.new("RGB", (9, 9), "red").save(tmp_path / "in/screenshot.png")
    text = run_predict(expect=1)
    assert list_mask_names(tmp_path) == ["a", "b", "c"]
    rejected = {Path(line.split(": ")[1]).name for line in text.splitlines() if line.startswith("Error")}
    assert rejected == {
        "d.hdr",
        "d.img",
        "e.nii.gz",
        "f.mgz",
        "g.nii.bz2",
        "h.tar.gz",
        "orphan.raw",
        "i.nii.gz",
        "slice.png",
    }
    assert f"Skipped {tmp_path / 'in/screenshot.png'}" in text


def test_results_inside_input_directory_are_skipped(run_predict, tmp_path):
    run_predict(output=tmp_path / "in/first")
    assert "1 up to date" in run_predict(output=tmp_path / "in/first")
    assert "first: it contains results of gump" in run_predict()


@on_linux
def test_invalid_file_names_do_not_affect_other_cases(run_predict, scan, tmp_path):
    for name in ("x" * 240 + ".nii.gz", os.fsdecode(b"caf\xe9.nii.gz")):
        shutil.copy(scan, scan.with_name(name))
    sitk.WriteImage(sitk.ReadImage(scan), scan.with_name("y" * 251 + ".nii"))
    text = run_predict(expect=1)
    assert list_mask_names(tmp_path) == ["a", "x" * 240]
    assert r"caf\udce9.nii.gz: its name is not UTF-8" in text
    assert "y.nii: File name too long" in text
    assert (tmp_path / "out/measurements.csv").read_text().count(",sacrum,") == 2


@on_linux
def test_directory_with_non_utf8_name_is_accepted(tmp_path):
    write_mask(tmp_path / "plain/a.nrrd")
    directory = (tmp_path / "plain").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    run_gump(tmp_path, "evaluate", "-r", directory, "-p", directory)
    assert load_json(directory / "summary.json")["metric_per_case"][0]["reference_file"] == str(directory / "a.nrrd")


def test_unreadable_directory_does_not_affect_other_cases(run_predict, tmp_path, monkeypatch):
    iterdir = Path.iterdir

    def iterdir_with_permission_error(directory):
        if directory.name in ("lost+found", "locked"):
            raise PermissionError(errno.EACCES, "Permission denied", str(directory))
        return iterdir(directory)

    monkeypatch.setattr(Path, "iterdir", iterdir_with_permission_error)
    (tmp_path / "in/lost+found").mkdir()
    assert "1 written" in run_predict()
    (tmp_path / "in/locked").mkdir()
    assert "locked: the directory cannot be read" in run_predict(expect=1)


def test_adding_scan_between_shards_omits_no_case(run_predict, scan, tmp_path):
    for name in "cdef":
        shutil.copy(scan, scan.with_name(f"{name}.nii.gz"))
    run_predict("-num_parts", 2, "-part_id", 0)
    assert 0 < len(list_mask_names(tmp_path)) < 5
    shutil.copy(scan, scan.with_name("0.nii.gz"))
    assert " 0 up to date" in run_predict("-num_parts", 2, "-part_id", 1)
    assert set(list_mask_names(tmp_path)) >= set("acdef")
    run_predict("-num_parts", 2, "-part_id", 2, expect=2)


@pytest.fixture
def run_evaluate(tmp_path):
    def evaluate(*arguments, expect=0):
        return run_gump(
            tmp_path, "evaluate", "-r", tmp_path / "reference", "-p", tmp_path / "prediction", *arguments, expect=expect
        )

    for directory in ("reference", "prediction"):
        write_mask(tmp_path / directory / "a.nii.gz")
    return evaluate


def test_evaluate_scores_every_pair_or_none(run_evaluate, tmp_path):
    write_mask(tmp_path / "reference/b.mhd")
    write_mask(tmp_path / "prediction/b.mhd", 0 * LABELS)
    for name in ("a.npz", "a.pkl", "a.png", "plans.json"):
        (tmp_path / "prediction" / name).touch()
    (tmp_path / "reference/logs").mkdir()
    Image.new("RGB", (9, 9), "red").save(tmp_path / "reference/plot.png")
    run_evaluate()
    assert load_json(tmp_path / "prediction/summary.json")["foreground_mean"]["Dice"] == 0.5
    write_mask(tmp_path / "reference/c.hdr")
    assert "c.hdr: this format is not supported" in run_evaluate(expect=1)


def test_evaluate_matches_segments_by_name_without_a_dataset(run_evaluate, tmp_path):
    swapped = np.array([0, 2, 1])[LABELS]
    write_mask(tmp_path / "reference/b.seg.nrrd", LABELS, ["front", "back"])
    write_mask(tmp_path / "prediction/b.seg.nrrd", swapped, ["Back", "Front"])
    for value, name in enumerate(["front", "back"], 1):
        write_mask(tmp_path / f"reference/c/{name}.nii.gz", np.equal(LABELS, value))
    write_mask(tmp_path / "prediction/c.seg.nrrd", swapped, ["back", "front"])
    run_evaluate()
    summary = load_json(tmp_path / "prediction/summary.json")
    assert (summary["foreground_mean"]["Dice"], summary["names"]) == (1, {"1": "front", "2": "back"})
    assert len(summary["metric_per_case"]) == 3
    write_mask(tmp_path / "reference/d.seg.nrrd", swapped, ["back", "front"])
    write_mask(tmp_path / "prediction/d.nii.gz")
    assert "only by value. Add -d" in run_evaluate(expect=1)


def test_summary_of_other_tool_is_not_overwritten(run_evaluate, tmp_path):
    (tmp_path / "prediction/summary.json").write_text('{"mean": {}}')
    text = run_evaluate(expect=1)
    assert "1.0000" in text
    assert "summary.json was not written by gump" in text
    assert load_json(tmp_path / "prediction/summary.json") == {"mean": {}}
    run_evaluate("--overwrite")
    run_evaluate()


@pytest.fixture
def raw_directory(tmp_path):
    return make_dataset(tmp_path, 2, shape=(32, 32, 8))


def load_label_indices(directory):
    dataset = open_dataset(directory)
    assert not dataset.errors
    return [dataset.load_case(case)[1] for case in dataset.cases]


def test_dataset_case_in_other_format_is_loaded_or_rejected(raw_directory, tmp_path):
    expected = load_label_indices(raw_directory)
    for suffix in (".mhd", ".hdr"):
        for file in ("imagesTr/case1_0000", "labelsTr/case1"):
            sitk.WriteImage(
                sitk.ReadImage(raw_directory / f"{file}.nii.gz"),
                raw_directory / f"{file.replace('1', suffix[2])}{suffix}",
            )
        if suffix == ".mhd":
            np.testing.assert_array_equal(load_label_indices(raw_directory), [*expected, expected[1]])
    assert "cased_0000.hdr: this format is not supported" in run_gump(
        tmp_path, "plan_and_preprocess", "-d", 1, expect=1
    )


def test_per_structure_files_are_merged_by_name(raw_directory):
    expected, file = load_label_indices(raw_directory), raw_directory / "labelsTr/case0.nii.gz"
    mask = sitk.ReadImage(file)
    file.unlink()
    (raw_directory / "labelsTr/case0").mkdir()
    for value, name in enumerate(("Sacrum.nii.gz", "left hip.nrrd", "right_hip.mha", "unused.nii.gz"), 1):
        sitk.WriteImage((mask == value)[:, :, 1 if value == 1 else 0 :] * 255, raw_directory / "labelsTr/case0" / name)
    np.testing.assert_array_equal(load_label_indices(raw_directory), expected)
    sitk.WriteImage(mask > 0, raw_directory / "labelsTr/case0/right_hip.mha")
    with pytest.raises(GumpError, match="segments overlap"):
        load_label_indices(raw_directory)


def test_empty_segment_needs_no_label(raw_directory):
    expected, file = load_label_indices(raw_directory), raw_directory / "labelsTr/case0.nii.gz"
    image = sitk.ReadImage(file)
    file.unlink()
    for index, name in enumerate(("sacrum", "left_hip", "right_hip", "Segment_4")):
        for key, value in {"Name": name, "Layer": 0, "LabelValue": index + 1}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    sitk.WriteImage(image, raw_directory / "labelsTr/case0.seg.nrrd")
    np.testing.assert_array_equal(load_label_indices(raw_directory), expected)


def test_variables_in_listed_paths_are_expanded(raw_directory, monkeypatch):
    monkeypatch.setenv("SCANS", str(raw_directory))
    with edit_json(raw_directory / "dataset.json") as content:
        content["dataset"] = {
            "x": {"images": ["$SCANS/imagesTr/case1_0000.nii.gz"], "label": "${SCANS}/labelsTr/case1.nii.gz"}
        }
    np.testing.assert_array_equal(
        load_label_indices(raw_directory), [read_voxels(raw_directory / "labelsTr/case1.nii.gz")]
    )


def test_nan_in_dataset_json_is_reported_as_non_finite(raw_directory):
    with edit_json(raw_directory / "dataset.json") as content:
        content["labels"]["background"] = float("nan")
    with pytest.raises(GumpError, match=r"labels.background.*finite number"):
        open_dataset(raw_directory)
