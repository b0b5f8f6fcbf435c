"""The optional outputs of `predict`, and the figures of `explain`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import trimesh
from dicom_files import write_multiframe, write_series
from helpers import change_voxels, make_volume, read_csv_rows, read_voxels, run_gump
from PIL import Image
from scipy import ndimage

from gumpnet.export.colours import get_class_rgb
from gumpnet.export.measurements import measure_classes, serialize_measurements
from gumpnet.export.meshes import extract_surface_mesh

NAMES = {25: "sacrum", 77: "hip_left", 78: "hip_right"}


def read_measurements(tmp_path):
    return read_csv_rows(tmp_path / "out/measurements.csv")


def find_class_columns(file, class_index):
    """Return the columns of `file` with the colour of `class_index` as fractions of its width, ignoring the legend."""
    pixels = np.asarray(Image.open(file).convert("RGB"), int)
    return np.nonzero(np.abs(pixels[:-50] - get_class_rgb(class_index)).max(axis=-1) < 25)[1] / pixels.shape[1]


def rename_classes(model_directory, names):
    text = (model_directory / "model.json").read_text()
    for old, new in names.items():
        text = text.replace(json.dumps(old), json.dumps(new))
    (model_directory / "model.json").write_text(text)


def test_measure_classes_matches_analytic_values(plans):
    label_indices = np.zeros((10, 10, 10), np.uint8)
    label_indices[1:3, 1:3, 1:3] = label_indices[6:8, 6:8, 6:8] = 1
    label_indices[9, 4, 4] = 2
    scan = np.where(np.arange(10)[:, None, None] < 5, 100.0, 300.0) * np.ones((10, 10, 10))
    measurements = measure_classes(make_volume(scan, (5, 5, 5)), label_indices, plans.labels, {0: [7, 3, 4, 5]})
    assert serialize_measurements({"a": measurements}, {"a": "draft"}).decode("utf-8-sig").splitlines()[1:] == [
        "a,sacrum,1,2,200,2,no,3..5 | 7,,,draft",
        "a,left_hip,2,0.125,300,1,yes,,,,draft",
        "a,right_hip,3,0,,0,no,,,,draft",
    ]


def test_measurements_table_covers_all_parts_and_omits_edited_masks(predict, mask, scan_file, tmp_path):
    shutil.copy(scan_file, scan_file.with_name("=1+1.nii.gz"))
    for part in (0, 1):
        predict("-num_parts", 2, "-part_id", part)
    rows = read_measurements(tmp_path)
    assert [(row["case"], row["class"]) for row in rows] == [(c, n) for c in ("'=1+1", "scan") for n in NAMES.values()]
    for row in rows:
        binary_mask = mask() == int(row["value"])
        assert float(row["volume_ml"]) == pytest.approx(binary_mask.sum() * 6 * 6 * 256 / 24 / 1000, rel=1e-4)
        assert float(row["mean_intensity"]) == pytest.approx(read_voxels(scan_file)[binary_mask].mean(), rel=1e-4)
    assert "2 up to date" in predict()
    assert read_measurements(tmp_path) == rows
    change_voxels(tmp_path / "out/scan.nii.gz", lambda voxels: voxels * 0)
    predict(expect=1)
    assert read_measurements(tmp_path) == rows[:3]


def test_edited_measurements_table_is_preserved(predict, tmp_path):
    predict()
    (tmp_path / "out/measurements.csv").write_text("my notes")
    assert "measurements.csv was edited" in predict(expect=1)
    assert (tmp_path / "out/measurements.csv").read_text() == "my notes"
    predict("--overwrite")
    assert len(read_measurements(tmp_path)) == 3


@pytest.mark.parametrize("orientation", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, 1]]])
def test_meshes_are_watertight_and_match_mask_in_lps(predict, scan_file, tmp_path, orientation):
    nibabel.save(nibabel.load(scan_file).slicer[:, :, :15].as_reoriented(np.array(orientation)), scan_file)
    predict("--mesh")
    image = sitk.ReadImage(tmp_path / "out/scan.nii.gz")
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(image)
    for value, name in NAMES.items():
        file = tmp_path / f"out/scan.{value}_{name}.stl"
        mesh = trimesh.load_mesh(file)
        assert b"SPACE=LPS" in file.read_bytes()[:80]
        assert mesh.is_volume
        assert mesh.volume == pytest.approx(shapes.GetPhysicalSize(value), rel=0.05)
        np.testing.assert_allclose(mesh.center_mass, shapes.GetCentroid(value), atol=2.5)


def test_mesh_follows_level_set_with_subvoxel_accuracy():
    distance = np.linalg.norm(np.indices((24, 24, 24)) - 11.3, axis=0) - 8.2
    mesh = extract_surface_mesh(distance < 0, distance / 4, np.diag([-1, -1, 1, 1.0]))
    assert np.abs(np.linalg.norm(mesh.vertices - 11.3, axis=1) - 8.2).max() < 0.15


@pytest.mark.parametrize("shape", [(1, 1, 1), (20, 20, 1), (30, 1, 2), None])
def test_small_thin_and_irregular_meshes_preserve_volume(shape):
    irregular = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(20, 20, 20)), 1) > 0.1
    binary_mask = np.ones(shape, bool) if shape else irregular
    mesh = extract_surface_mesh(binary_mask, np.where(binary_mask, -0.1, 1), np.diag([1, 1, 5, 1.0]))
    assert mesh.is_watertight
    assert mesh.volume == pytest.approx(5 * binary_mask.sum(), rel=0.05)


def test_optional_outputs_accumulate_and_are_removed_with_stale_mask(predict, scan_file, tmp_path):
    def list_suffixes():
        return {file.suffix for file in (tmp_path / "out").glob("scan.*")}

    predict("--mesh")
    assert "1 written" in predict("--preview")
    assert "1 up to date" in predict("--mesh")
    assert list_suffixes() == {".gz", ".stl", ".png"}
    (tmp_path / "out/scan.25_sacrum.stl").write_text("repaired by hand")
    assert "sacrum.stl was edited" in predict("--mesh", expect=1)
    change_voxels(scan_file, lambda voxels: voxels + 1)
    predict()
    assert sorted(file.name for file in (tmp_path / "out").glob("scan.*")) == ["scan.25_sacrum.stl", "scan.nii.gz"]


@pytest.mark.parametrize("kind", ["slices", "uneven", "multiframe"])
def test_dicom_seg_references_source_series(trained, scan_file, tmp_path, kind):
    hu, heights_mm = read_voxels(scan_file).T.repeat(2, axis=0), np.arange(48) * 256 / 48
    slice_indices = np.r_[:24, 24:48:2] if kind == "uneven" else np.arange(48)
    if kind == "multiframe":
        (tmp_path / "ct").mkdir()
        write_multiframe(tmp_path / "ct/all.dcm", hu[::-1], heights_mm[::-1].round(4).tolist(), 6)
    else:
        write_series(tmp_path / "ct", hu[slice_indices], heights_mm[slice_indices], (6, 6), modality="OT")
    run_gump(trained, "predict", "-i", tmp_path / "ct", "-o", tmp_path / "out", "--dicom-seg")
    (file,), (mask_file,) = (list((tmp_path / "out").glob(pattern)) for pattern in ("*.seg.dcm", "*.nii.gz"))
    seg, sources = pydicom.dcmread(file), [pydicom.dcmread(source) for source in (tmp_path / "ct").iterdir()]
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == sources[0].SeriesInstanceUID
    assert (seg.FrameOfReferenceUID, seg.PatientID) == (sources[0].FrameOfReferenceUID, sources[0].PatientID)
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == list(NAMES.values())

    reader = Path(sys.executable).with_name("segimage2itkimage")  # dcmqi, which 3D Slicer uses.
    subprocess.run([reader, "--inputDICOM", file, "--outputDirectory", tmp_path, "-t", "nrrd"], check=True)
    expected = sitk.ReadImage(mask_file)
    for segment_number, value in enumerate(NAMES, 1):
        actual = sitk.Resample(
            sitk.ReadImage(tmp_path / f"{segment_number}.nrrd"), expected, interpolator=sitk.sitkNearestNeighbor
        )
        assert sitk.GetArrayFromImage(actual).any()
        np.testing.assert_array_equal(
            sitk.GetArrayFromImage(actual)[slice_indices] > 0, sitk.GetArrayFromImage(expected)[slice_indices] == value
        )


def test_dicom_seg_requires_dicom_input_and_may_be_empty(predict, scan_file, tmp_path):
    without_bone = np.where(read_voxels(scan_file).T[:3] > -500, 0, -1000)
    write_series(tmp_path / "in/ct", without_bone, [0, 5, 10], (6, 6))
    text = predict("--dicom-seg", "--mesh", "--preview", expect=1)
    assert "scan.seg.dcm was not written: a DICOM SEG must refer to a DICOM series" in text
    assert (tmp_path / "out/scan.nii.gz").exists()
    assert not pydicom.dcmread(next((tmp_path / "out").glob("ct_*.seg.dcm"))).pixel_array.any()


def test_special_characters_in_class_names_are_escaped(predict, own_model, tmp_path):
    rename_classes(own_model, {"sacrum": '../$\\frac{ "é"', "hip_left": "=left", "hip_right": "_right"})
    predict("--mesh", "--preview", "--color-tables", root=tmp_path)
    assert [row["class"] for row in read_measurements(tmp_path)] == ['../$\\frac{ "é"', "'=left", "_right"]
    assert len(list((tmp_path / "out").glob("*.stl"))) == 3
    slicer, snap = (
        (tmp_path / f"out/labels.{suffix}").read_text("utf-8").splitlines()[2] for suffix in ("ctbl", "label")
    )
    assert slicer == '25 ../$\\frac{_"é" 240 228 66 255'
    assert snap == "25 240 228 66 1 1 1 \"../$\\frac{ 'é'\""


def test_preview_uses_radiological_orientation(predict, tmp_path):
    predict("--preview")
    left, right = (find_class_columns(tmp_path / "out/scan.png", index) for index in (1, 2))
    assert right[right < 1 / 3].mean() < 1 / 6 < left[left < 1 / 3].mean()


def test_explain_figures_are_independent_of_storage_orientation(trained, scan_file, tmp_path):
    reoriented = tmp_path / "reoriented/scan.nii.gz"
    reoriented.parent.mkdir()
    nibabel.save(nibabel.load(scan_file).as_reoriented(np.array([[1, -1], [2, 1], [0, -1]])), reoriented)
    assert "Drew slice 14" in run_gump(trained, "explain", "-i", scan_file, "-o", tmp_path / "a", "--slices", "14, 0")
    run_gump(trained, "explain", "-i", reoriented, "-o", tmp_path / "b", "--slices", 9)
    for kind in ("boxes", "evolution", "edges"):
        files = tmp_path / f"a/scan.slice0014.{kind}.png", tmp_path / f"b/scan.slice0009.{kind}.png"
        np.testing.assert_array_equal(*(np.asarray(Image.open(file))[35:] for file in files))
    left, right = (find_class_columns(tmp_path / "a/scan.slice0014.boxes.png", index) for index in (1, 2))
    assert right.mean() < 0.5 < left.mean()
    assert set((find_class_columns(tmp_path / "a/scan.slice0014.evolution.png", 0) * 4).astype(int)) == {0, 1, 2, 3}
    assert not len(find_class_columns(tmp_path / "a/scan.slice0000.evolution.png", 0))


def test_explain_selects_slices_and_rejects_invalid_input(trained, truth, scan_file, tmp_path):
    arguments = ("explain", "-i", tmp_path / "in", "-o", tmp_path / "out")
    run_gump(trained, *arguments)
    selected = [int(file.name[10:14]) for file in (tmp_path / "out").glob("*.edges.png")]
    assert truth.voxels.any(axis=(0, 1))[selected].sum() >= 3
    assert "from 0 to 23" in run_gump(trained, *arguments, "--slices", 24, expect=1)
    shutil.copy(scan_file, scan_file.with_name("other.nii.gz"))
    assert "contains 2 scans" in run_gump(trained, *arguments, expect=1)
