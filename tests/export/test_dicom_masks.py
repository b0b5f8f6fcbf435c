"""DICOM SEG and RTSTRUCT: interoperability of exported files, and import."""

import shutil
import subprocess

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_files import set_tags, write_multiframe, write_series
from helpers import edit_json, load_json, make_dataset, read_csv_rows, read_voxels, require_tool, run_gump
from scipy import ndimage

from gumpnet.imaging.dicom.polygons import rasterize_polygon
from gumpnet.imaging.io.cases import find_single_case
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.volume import Volume

LABELS = ("--labels", "sacrum=1,left_hip=2,é\\x=3")
EVEN_MM, UNEVEN_MM = np.arange(8) * 3.0, np.cumsum([0, 2, 2, 2, 2, 5, 5, 5])
HU = np.pad(np.full((8, 30, 22), 40), ((0, 0), (3, 3), (3, 3)), constant_values=-1000)


def make_irregular_mask(shape):
    """Return a mask with holes, islands in holes, diagonally adjacent voxels, and foreground on all four edges."""
    mask = np.uint8(ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), (0.7, 0.7, 0)) > -0.1)
    for inset, value in enumerate((2, 0, 2, 0, 2)):
        mask[16 + inset : 27 - inset, 20 + inset : 31 - inset, 2:6] = value
    return mask


@pytest.fixture
def export_masks(tmp_path):
    """Return a function that runs `convert` and returns the mask and the exported files by suffix."""

    def run_convert(*options, make_mask=make_irregular_mask, **series):
        if not (tmp_path / "ct").exists():
            write_series(tmp_path / "ct", HU, **{"heights_mm": EVEN_MM, "pixel_mm": (0.7, 0.9)} | series)
        grid = find_single_case(tmp_path / "ct", 1).read_channels()[0].grid
        save_nifti(Volume(make_mask(grid.shape), grid), tmp_path / "mask.nii.gz")
        arguments = ("-i", tmp_path / "ct", "--masks", tmp_path / "mask.nii.gz", "-o", tmp_path / "out")
        run_gump(tmp_path, "convert", *arguments, *(options or LABELS), "--dicom-seg", "--rtstruct")
        return make_mask(grid.shape), {
            suffix: next(tmp_path.glob(f"out/*.{suffix}.dcm")) for suffix in ("seg", "rtstruct")
        }

    return run_convert


@pytest.fixture
def read_back(tmp_path):
    def run_convert(file, *options, scans="ct", expect=0):
        arguments = ("-i", tmp_path / scans, "--masks", file, "-o", tmp_path / "back", "--overwrite")
        run_convert.text = run_gump(tmp_path, "convert", *arguments, *options, expect=expect)
        return None if expect else read_voxels(next(tmp_path.glob("back/*.nii.gz")))

    return run_convert


def test_plastimatch_reproduces_holes_and_islands_exactly(export_masks, tmp_path):
    mask, files = export_masks()
    arguments = ["convert", "--input", files["rtstruct"], "--fixed", tmp_path / "mask.nii.gz"]
    subprocess.run([require_tool("plastimatch"), *arguments, "--output-prefix", tmp_path / "read"], check=True)
    for value, name in enumerate(("sacrum", "left_hip"), 1):
        np.testing.assert_array_equal(
            sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / f"read/{name}.mha")).T, mask == value
        )


@pytest.mark.parametrize("tilt_deg", [0, 15])
def test_dciodvfy_finds_no_error_and_anatomy_is_coded(export_masks, tmp_path, tilt_deg):
    raw = make_dataset(tmp_path, 1, {"sacrum": 1, "left_hip": 2, "left_cyst": 3, "left_ventricle": 4, "é\\x": 5})
    with edit_json(raw / "dataset.json") as metadata:
        metadata["codes"] = {
            "left_cyst": {"value": 367643001, "meaning": "Cyst", "category": "abnormal"},
            "left_ventricle": {"value": "87878005", "meaning": "Left ventricle"},
        }
    _, files = export_masks("-d", 1, tilt_deg=tilt_deg)
    seg, structure_set = map(pydicom.dcmread, files.values())
    for property_types in (
        [segment.SegmentedPropertyTypeCodeSequence[0] for segment in seg.SegmentSequence],
        [observation.RTROIIdentificationCodeSequence[0] for observation in structure_set.RTROIObservationsSequence],
    ):
        assert [entry.CodeValue for entry in property_types] == [
            "54735007",
            "29836001",
            "367643001",
            "87878005",
            "91723000",
        ]
        modifiers = [
            [modifier.CodeValue for modifier in entry.get("SegmentedPropertyTypeModifierCodeSequence", ())]
            for entry in property_types
        ]
        assert modifiers == [[], ["7771000"], ["7771000"], [], []]
    assert seg.SegmentSequence[2].SegmentedPropertyCategoryCodeSequence[0].CodeValue == "49755003"
    assert structure_set.StructureSetROISequence[4].ROIName == "é x"
    heights_mm = {s.SOPInstanceUID: s.ImagePositionPatient[2] for s in map(pydicom.dcmread, tmp_path.glob("ct/*"))}
    for contour in structure_set.ROIContourSequence[0].ContourSequence:
        _, y_mm, z_mm = contour.ContourData[:3]
        height_mm = heights_mm[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]
        assert z_mm + y_mm * np.tan(np.deg2rad(tilt_deg)) == pytest.approx(height_mm, abs=1e-3)
    for file, iod_name in zip(files.values(), ("Segmentation", "RTStructureSet"), strict=True):
        lines = subprocess.run([require_tool("dciodvfy"), file], capture_output=True, text=True).stderr.splitlines()
        assert iod_name in lines
        assert [line for line in lines if "Error" in line] == []


@pytest.mark.parametrize("series", [{}, {"tilt_deg": 18.5}, {"heights_mm": EVEN_MM[::-1]}, "multiframe"])
def test_exported_dicom_masks_round_trip(export_masks, read_back, tmp_path, series):
    if series == "multiframe":
        (tmp_path / "ct").mkdir()
        write_multiframe(tmp_path / "ct/all.dcm", HU, EVEN_MM[::-1].tolist())
    mask, files = export_masks(**({} if series == "multiframe" else series))
    for file in files.values():
        np.testing.assert_array_equal(read_back(file), mask)
        assert [row["class"] for row in read_csv_rows(tmp_path / "back/measurements.csv")] == [
            "sacrum",
            "left_hip",
            "é x",
        ]


def test_planes_between_uneven_slices_are_filled(export_masks, read_back, tmp_path):
    mask, files = export_masks(
        heights_mm=UNEVEN_MM, make_mask=lambda shape: make_irregular_mask((*shape[:2], 1)).repeat(shape[2], axis=2)
    )
    assert mask.shape[2] > len(UNEVEN_MM)
    for file in files.values():
        np.testing.assert_array_equal(read_back(file), mask)
    arguments = ("evaluate", "-r", tmp_path / "mask.nii.gz", "-p", files["rtstruct"], *LABELS)
    assert "drawn on fewer slices" in run_gump(tmp_path, *arguments, expect=1)
    assert "1.0000" in run_gump(tmp_path, *arguments, "-i", tmp_path / "ct")


def test_overlapping_regions_round_trip(export_masks, read_back, tmp_path):
    make_dataset(tmp_path, 1, {"whole": [1, 2], "core": [2]})
    mask, files = export_masks("-d", 1)
    for file in files.values():
        np.testing.assert_array_equal(read_back(file, "-d", 1), mask)
        read_back(file, expect=1)
        assert '"whole" and "core"' in read_back.text
        np.testing.assert_array_equal(read_back(file, "--structures", "inner=CORE,whole"), (3 - mask) % 3)
        assert f"{np.count_nonzero(mask == 2)} voxels of whole" in read_back.text


@pytest.mark.parametrize("kind", ["LABELMAP", "FRACTIONAL"])
def test_reads_labelmap_and_fractional_seg(export_masks, read_back, tmp_path, kind):
    mask, files = export_masks()
    sources = sorted(map(pydicom.dcmread, tmp_path.glob("ct/*")), key=lambda source: source.ImagePositionPatient[2])
    for source in sources:
        source.update(dict.fromkeys(("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"), ""))
        source.StudyTime = ""
    pixels = np.stack([mask.T == 1, mask.T == 2], -1) * 0.6 + 0.2 if kind == "FRACTIONAL" else mask.T
    segments = list(highdicom.seg.segread(files["seg"]).SegmentSequence[:2])
    identifiers = (highdicom.UID(), 1, highdicom.UID(), 1, *["other"] * 4)
    highdicom.seg.Segmentation(sources, pixels, kind, segments, *identifiers).save_as(tmp_path / "other.dcm")
    np.testing.assert_array_equal(read_back(tmp_path / "other.dcm"), mask)


def test_rasterize_polygon_includes_enclosed_pixel_centres():
    triangle = np.array([[-2, -0.5], [3.7, -0.5], [-2, 5.2]])
    np.testing.assert_array_equal(rasterize_polygon(triangle, (5, 3)), np.indices((5, 3)).sum(axis=0) <= 3)


def test_evaluate_selects_and_renames_structures(export_masks, tmp_path):
    mask, files = export_masks()
    shutil.copytree(tmp_path / "ct", tmp_path / "export/patient1")
    reference_file = shutil.copy(files["rtstruct"], tmp_path / "export/patient1/RS1.2.3")
    selection = ("--labels", "bone=1,ring=2", "--structures", "ring=left_hip")
    run_gump(tmp_path, "evaluate", "-r", reference_file, "-p", tmp_path / "mask.nii.gz", *selection)
    summary = load_json(tmp_path / "summary.json")
    assert (summary["names"], summary["mean"]["2"]["TP"]) == ({"2": "ring"}, np.count_nonzero(mask == 2))
    next(tmp_path.glob("out/*.nii.gz")).unlink()
    arguments = ("evaluate", "-r", tmp_path / "export", "-p", tmp_path / "out", "-i", tmp_path / "export")
    run_gump(tmp_path, *arguments)
    assert load_json(tmp_path / "out/summary.json")["foreground_mean"]["Dice"] == 1
    assert "Pass its scan with -i" in run_gump(tmp_path, "evaluate", "-r", reference_file, "-p", files["seg"], expect=1)


@pytest.mark.parametrize("kind", ["seg", "rtstruct"])
def test_mask_of_another_scan_or_truncated_mask_is_rejected(export_masks, read_back, tmp_path, kind):
    file = export_masks()[1][kind]
    slices = write_series(tmp_path / "other", HU, EVEN_MM + 1.4, (0.7, 0.9))
    read_back(file, scans="other", expect=1)
    assert "drawn on another scan" in read_back.text
    set_tags(slices, FrameOfReferenceUID=pydicom.dcmread(file).FrameOfReferenceUID)
    set_tags(slices, PatientID="another")
    read_back(file, scans="other", expect=1)
    assert "is not aligned with the scan's slices" in read_back.text
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 9 // 10])
    read_back(file, expect=1)
    assert "is truncated" in read_back.text
    assert not list(tmp_path.glob("back/*.nii.gz"))


def test_import_selects_and_renames_structures_in_series_directory(export_masks, tmp_path):
    mask, files = export_masks()
    shutil.copytree(tmp_path / "ct", tmp_path / "export/patient1")
    shutil.copy(files["rtstruct"], tmp_path / "export/patient1/RS1.2.3")
    assert "It has: sacrum, left_hip" in run_gump(
        tmp_path, "import", tmp_path / "export", "-d", 1, "--structures", "S1", expect=1
    )
    run_gump(tmp_path, "import", tmp_path / "export", "-d", 1, "--structures", "ring=Left Hip+hip_l")
    (imported,) = tmp_path.glob("raw/*/labelsTr/*")
    np.testing.assert_array_equal(read_voxels(imported), mask == 2)
    assert load_json(imported.parents[1] / "dataset.json")["labels"] == {"background": 0, "ring": 1}
    shutil.copy(files["seg"], tmp_path / "export")
    assert "masks of one scan" in run_gump(tmp_path, "import", tmp_path / "export", "-d", 2, expect=1)
