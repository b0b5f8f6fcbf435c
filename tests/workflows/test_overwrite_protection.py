"""An output replaces only an unmodified previous result of the same scan. Corrections survive every command."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from dicom_files import write_multiframe
from helpers import change_voxels, edit_json, load_json, read_voxels, run_gump, start_gump, wait_for_exit, write_scan

from gumpnet.files import write_json
from gumpnet.imaging.io.nifti import save_nifti

SHAPE = (32, 32, 4)
BOXES = [
    {"label": "sacrum", "slices": [1, 2], "box": [10, 16, 20, 24]},
    {"label": "left_hip", "slices": 0, "box": "absent"},
]


@pytest.fixture
def scan(tmp_path):
    write_scan(tmp_path / "in/ct.nii.gz", shape=SHAPE)
    return tmp_path / "in/ct.nii.gz"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_predict(tmp_path, scan, output_directory):
    def predict(*arguments, source=scan.parent, expect=0):
        return run_gump(
            tmp_path, "predict", "-m", "pelvis", "-i", source, "-o", output_directory, *arguments, expect=expect
        )

    return predict


def read_outputs(directory):
    return {file.name: file.read_bytes() for file in directory.glob("ct.*")}


def write_boxes(file, boxes=BOXES, **case_fields):
    write_json(file, {"coordinates": "voxel", "cases": {"ct": {"slice_axis": 2, "boxes": boxes, **case_fields}}})
    return file


def test_different_scan_with_same_name_replaces_nothing(run_predict, scan, output_directory, tmp_path):
    run_predict("--save_probabilities")
    first = read_outputs(output_directory)
    write_scan(tmp_path / "other/ct.nii.gz", 7, SHAPE)
    assert "made from another scan with this name" in run_predict(source=tmp_path / "other", expect=1)
    review = ("review", "-m", "pelvis", "-i", tmp_path / "other", "-o", output_directory, "--no-browser")
    assert "made from another scan" in run_gump(tmp_path, *review, expect=1)
    assert read_outputs(output_directory) == first
    moved = scan.parent.rename(tmp_path / "moved")
    assert "1 up to date" in run_predict(source=moved)
    write_scan(moved / "ct.nii.gz", 8, SHAPE)
    assert "1 written" in run_predict(source=moved)
    assert "1 written" in run_predict("--overwrite", source=tmp_path / "other")


@pytest.mark.parametrize("link", ["ct.nii.gz", "second.nii.gz"])
def test_output_never_replaces_symlinked_scan(run_predict, scan, output_directory, link):
    output_directory.mkdir()
    before = shutil.copy(scan, output_directory / "ct.nii.gz").read_bytes()
    scan.with_name(link).unlink(missing_ok=True)
    scan.with_name(link).symlink_to(output_directory / "ct.nii.gz")
    assert "which is never replaced" in run_predict("--overwrite", expect=1)
    assert (output_directory / "ct.nii.gz").read_bytes() == before


def test_output_never_replaces_symlinked_atlas(scan, output_directory, tmp_path):
    save_nifti(write_scan(tmp_path / "atlas/scan.nii.gz", 1, SHAPE), output_directory / "ct.nii.gz")
    (tmp_path / "atlas/mask.nii.gz").symlink_to(output_directory / "ct.nii.gz")
    atlas, before = (
        ("--atlas", tmp_path / "atlas/scan.nii.gz", "--atlas-labels", tmp_path / "atlas/mask.nii.gz"),
        read_outputs(output_directory),
    )
    assert "never replaced" in run_gump(
        tmp_path, "atlas", *atlas, "-i", scan, "-o", output_directory, "--overwrite", expect=1
    )
    assert read_outputs(output_directory) == before


def test_results_of_corrupted_scan_are_archived(run_predict, scan, output_directory):
    run_predict("--save_probabilities")
    previous = read_outputs(output_directory)
    os.truncate(scan, 500)
    assert "its scan has changed, so ct.nii.gz, ct.npz moved to" in run_predict(expect=1)
    assert (read_outputs(output_directory), read_outputs(output_directory / ".gump/outdated")) == ({}, previous)
    assert "sacrum" not in (output_directory / "measurements.csv").read_text()


def test_results_of_unreadable_series_are_archived(run_predict, scan, output_directory):
    write_multiframe(scan.with_name("all.dcm"), read_voxels(scan).T, [0, 5, 10, 15], 12)
    run_predict()
    os.truncate(scan.with_name("all.dcm"), 300)
    run_predict(expect=1)
    assert [file.name for file in output_directory.glob("*.gz")] == ["ct.nii.gz"]


def test_outputs_of_edited_mask_are_archived(run_predict, output_directory):
    run_predict("--save_probabilities")
    change_voxels(output_directory / "ct.nii.gz", lambda voxels: voxels + 1)
    edited = (output_directory / "ct.nii.gz").read_bytes()
    assert "its mask was edited, so ct.npz moved to" in run_predict(expect=1)
    assert read_outputs(output_directory) == {"ct.nii.gz": edited}
    assert "sacrum" not in (output_directory / "measurements.csv").read_text()


def test_failed_optional_output_does_not_affect_others(run_predict, output_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("gumpnet.export.figures.render_preview_png", lambda *_: 1 / 0)
        assert "ct.png was not written" in run_predict("--preview", "--save_probabilities", expect=1)
    assert sorted(file.name for file in output_directory.iterdir()) == [
        ".gump",
        "ct.nii.gz",
        "ct.npz",
        "measurements.csv",
    ]
    assert "1 written" in run_predict("--preview")


def test_first_release_records_still_identify_generated_files(run_predict, output_directory):
    run_predict()
    with edit_json(output_directory / ".gump/cases/ct.json") as record:
        for key in ("mask_ending", "place", "corrections", "is_set_aside"):
            del record[key]
    assert "1 up to date" in run_predict()
    assert load_json(output_directory / ".gump/cases/ct.json")["place"]


def test_predict_preserves_corrections_from_boxes_file(run_predict, output_directory, tmp_path):
    run_predict("--boxes", write_boxes(tmp_path / "boxes.json"))
    corrected = read_outputs(output_directory)
    assert "holds corrections from --boxes" in run_predict(expect=1)
    assert read_outputs(output_directory) == corrected
    assert "1 written" in run_predict("--boxes", write_boxes(tmp_path / "boxes.json", BOXES[:1]))


def test_export_and_install_remove_temporary_files_of_killed_runs(tmp_path):
    exited_process = subprocess.Popen([sys.executable, "-S", "-c", ""])
    exited_process.wait()
    active_file = tmp_path / f".partial-{os.getppid()}-busy.zip"
    for file in (active_file, tmp_path / f".partial-{exited_process.pid}-other.zip", tmp_path / ".partial-1-model.zip"):
        file.touch()
    run_gump(tmp_path, "export", "-m", "pelvis", "-o", tmp_path / "model.zip")
    assert list(tmp_path.glob(".*")) == [active_file]
    for directory in (".installing-x1/Dataset009_Old", ".installing/Dataset007_New/auto/fold_3"):
        (tmp_path / "results" / directory).mkdir(parents=True)
    run_gump(tmp_path, "install", tmp_path / "model.zip", "-d", 7, "--name", "New")
    assert [entry.name for entry in (tmp_path / "results").iterdir()] == ["Dataset007_New"]
    assert not list(tmp_path.glob("results/*/*/fold_3"))
    same_file_options = ("-m", tmp_path / "model.zip", "-o", tmp_path / "model.zip", "--overwrite")
    assert "cannot be overwritten" in run_gump(tmp_path, "export", *same_file_options, expect=1)


@pytest.mark.skipif(sys.platform != "linux", reason="uses a Linux limit")
@pytest.mark.parametrize("name", ["fold_0/model.json", "fold_0/weights-0.safetensors"])
def test_zip_with_oversized_member_is_rejected_without_extraction(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "model.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("filler.safetensors", bytes(22 << 20), zipfile.ZIP_STORED)
        archive.writestr(name, bytes(1000))
        archive.getinfo(name).file_size = 1300 << 20
    memory_limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))"
    result = wait_for_exit(start_gump(tmp_path, "install", tmp_path / "model.zip", prelude=memory_limit))
    assert result.code == 1
    assert "unpacks to 1,322 MiB" in result.text


@pytest.mark.parametrize("damage", ["a member without a name", "a member before the start"])
def test_zip_with_corrupt_central_directory_is_rejected(tmp_path, damage):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("model.json", "{}")
    content = bytearray((tmp_path / "model.zip").read_bytes())
    if "name" in damage:
        content[content.rindex(b"model.json")] = 0
    else:
        content[-5] = 127  # Within the offset of the directory.
    (tmp_path / "model.zip").write_bytes(content)
    text = run_gump(tmp_path, "install", tmp_path / "model.zip", expect=1)
    assert ("only JSON and safetensors" if "name" in damage else "not a complete") in text
