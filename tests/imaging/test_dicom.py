import re
import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_files import write_multiframe, write_series, write_structure_set

from gumpnet.errors import GumpError
from gumpnet.imaging.io.cases import discover_cases

HU = np.random.default_rng(0).integers(-1000, 1500, (8, 40, 48), np.int16)


def read_single_volume(directory):
    (case,), inventory = discover_cases(directory, 1)
    assert not inventory.errors
    return case.read_channels()[0]


@pytest.mark.parametrize("step_mm", [1, -1], ids=["ascending", "descending"])
def test_slice_order_and_spacing_derive_from_positions(tmp_path, step_mm):
    write_series(tmp_path, HU, np.arange(8) * step_mm, pixel_mm=(0.5, 0.7))
    scan = read_single_volume(tmp_path)
    np.testing.assert_array_equal(scan.voxels.T, HU[::step_mm])
    np.testing.assert_allclose(np.diag(scan.grid.voxel_to_ras_mm), [-0.7, -0.5, 1, 1])


def test_enhanced_multiframe_is_sorted_by_position(tmp_path):
    order = [3, 1, 0, 2, 7, 6, 5, 4]
    write_multiframe(tmp_path / "all.dcm", HU[order], [2.5 * index for index in order])
    for source in (tmp_path, tmp_path / "all.dcm"):
        scan = read_single_volume(source)
        np.testing.assert_array_equal(scan.voxels.T, HU)
        assert scan.grid.spacing_mm[2] == 2.5


def test_gantry_tilt_preserves_slice_positions(tmp_path):
    write_series(tmp_path, HU, np.arange(8) * 3, tilt_deg=18.5)
    tilt = np.deg2rad(18.5)
    expected_ras_mm = [-47, -39 * np.cos(tilt), 21 - 39 * np.sin(tilt)]
    np.testing.assert_allclose(
        read_single_volume(tmp_path).grid.to_ras_mm(np.array([47, 39, 7])), expected_ras_mm, atol=1e-3
    )


@pytest.mark.parametrize("gaps_mm", [[4, 4, 4, 1, 7, 7, 7], [2.5, 2.5, 2.5, 2.5, 5, 5, 5]])
def test_uneven_slices_are_resampled_from_their_true_positions(tmp_path, gaps_mm):
    heights_mm = np.cumsum([0, *gaps_mm])
    write_series(tmp_path, np.zeros_like(HU) + 10 * heights_mm[:, None, None], heights_mm)
    scan = read_single_volume(tmp_path)
    positions_mm = np.arange(scan.grid.shape[2]) * scan.grid.spacing_mm[2]
    assert positions_mm[-1] == pytest.approx(heights_mm[-1])
    np.testing.assert_allclose(scan.voxels[3, 3], 10 * positions_mm, atol=1e-3)


@pytest.mark.parametrize(
    ("heights_mm", "cause"),
    [
        ([0, 1, 2, 3, 5, 6, 7, 8], "slices are missing"),
        ([0, 1, 2, 4, 6, 7, 8, 9], "slices are missing"),
        ([0, 1, 2, 3, 4, 5, 6, 8], "slices are missing"),
        ([0, 1, 2, 3, 205.5, 206.5, 207.5, 208.5], "gap of 202.5 mm"),
        ([0, 5, 10, 15, 20, 32, 44, 56], "gap of 12.0 mm"),
        ([0, 0, 1, 1, 2, 2, 3, 3], "share one position"),
    ],
)
def test_missing_and_duplicate_slices_are_rejected(tmp_path, heights_mm, cause):
    write_series(tmp_path, HU, heights_mm)
    with pytest.raises(GumpError, match=cause):
        read_single_volume(tmp_path)


@pytest.mark.parametrize("byte_count", [0, 140, 500, 2000, -10])
def test_truncated_last_slice_is_rejected(tmp_path, byte_count):
    last = write_series(tmp_path, HU, range(8))[-1]
    last.write_bytes(last.read_bytes()[:byte_count])
    with pytest.raises(GumpError, match=f"{last.name} is truncated"):
        read_single_volume(tmp_path)


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_compressed_slices_are_decoded(tmp_path, compressor):
    for file in write_series(tmp_path / "series", HU, range(8)):
        dataset = pydicom.dcmread(file)
        sitk.WriteImage(sitk.GetImageFromArray(dataset.pixel_array), tmp_path / "one.dcm", True, compressor=compressor)
        compressed = pydicom.dcmread(tmp_path / "one.dcm")
        assert compressed.file_meta.TransferSyntaxUID.is_compressed
        dataset["PixelData"] = compressed["PixelData"]
        dataset.file_meta.TransferSyntaxUID = compressed.file_meta.TransferSyntaxUID
        dataset.save_as(file)
    np.testing.assert_array_equal(read_single_volume(tmp_path / "series").voxels.T, HU)


def test_each_series_is_a_case_and_other_objects_are_skipped(tmp_path):
    study = tmp_path / "export" / "study"
    files = write_series(study, HU, range(8), number=2)
    write_series(study, HU[:5], range(5), number=3)
    write_series(study, HU[:1], [0], number=1, image_type="LOCALIZER")
    write_structure_set(study / "RS.dcm")
    shutil.copy(files[0], study / "copy of a slice")
    for name in ("notes.txt", "README", ".DS_Store"):
        (study / name).write_text("no scan")
    (study / "LOCKFILE").touch()
    cases, inventory = discover_cases(tmp_path / "export", 1)
    assert not inventory.errors
    assert [re.sub("[0-9a-f]{8}$", "HASH", case.name) for case in cases] == ["study_2_HASH", "study_3_HASH"]
    assert [case.read_channels()[0].grid.shape[2] for case in cases] == [8, 5]
