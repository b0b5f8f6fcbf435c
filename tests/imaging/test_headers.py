"""Validation of header geometry and of CT intensities."""

import os

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import make_volume

from gumpnet.api import load_model
from gumpnet.data.phantoms import create_pelvis_phantom
from gumpnet.errors import GumpError
from gumpnet.imaging.alignment import align_to_grid
from gumpnet.imaging.intensity import require_hounsfield_units, require_unclipped_window
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.io.reader import hash_source, read_labels, read_volume
from gumpnet.imaging.orientation import get_orientation_code

VOXELS = np.arange(24, dtype="<i2").reshape(2, 3, 4)
SPACING, IDENTITY = "ElementSpacing = 1 2 3", "TransformMatrix = 1 0 0 0 1 0 0 0 1"
DIRECTIONS = "space directions: (1,0,0) (0,2,0) (0,0,3)"


def write_meta(path, *lines, data="LOCAL"):
    text = "\n".join(["NDims = 3", *lines, "DimSize = 4 3 2", "ElementType = MET_SHORT", f"ElementDataFile = {data}\n"])
    path.write_bytes(text.encode() + (VOXELS.tobytes() if data == "LOCAL" else b""))
    return path


def write_nrrd(path, *lines):
    text = "\n".join(
        ["NRRD0004", "type: short", "dimension: 3", "sizes: 4 3 2", "endian: little", "encoding: raw", *lines]
    )
    path.write_bytes(text.encode() + b"\n\n" + VOXELS.tobytes())
    return path


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        ([], "none"),
        (["AnatomicalOrientation = ???"], "none"),
        (["AnatomicalOrientation = RLI"], "none"),
        (["AnatomicalOrientation = LAI"], "RPS"),
        (["AnatomicalOrientation = ASR"], "PIL"),
        ([IDENTITY], "LPS"),
        ([IDENTITY, "AnatomicalOrientation = LAI"], "none"),
        (["Orientation = -1 0 0 0 1 0 0 0 1", "AnatomicalOrientation = RAI"], "RPS"),
    ],
)
def test_metaimage_orientation_matches_header(tmp_path, lines, code):
    grid = read_volume(write_meta(tmp_path / "a.mha", SPACING, *lines)).grid
    assert (get_orientation_code(grid), grid.spacing_mm.tolist()) == (code, [1, 2, 3])


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        (["space: RAS", DIRECTIONS], "RAS"),
        (["space: left-anterior-superior", DIRECTIONS], "LAS"),
        (["space: scanner-xyz", DIRECTIONS], "none"),
        (["space: 3D-right-handed", DIRECTIONS], "none"),
        (["space dimension: 3", DIRECTIONS], "none"),
        (["spacings: 1 2 3"], "none"),
    ],
)
def test_nrrd_is_oriented_only_in_patient_space(tmp_path, lines, code):
    assert get_orientation_code(read_volume(write_nrrd(tmp_path / "a.nrrd", *lines)).grid) == code


def test_spacing_is_required_and_converted_to_millimetres(tmp_path):
    with pytest.raises(GumpError, match="no ElementSpacing"):
        read_volume(write_meta(tmp_path / "a.mha", IDENTITY))
    in_cm = write_nrrd(tmp_path / "a.nrrd", "space: RAS", DIRECTIONS, 'space units: "cm" "cm" "cm"')
    assert read_volume(in_cm).grid.spacing_mm.tolist() == [10, 20, 30]


@pytest.mark.parametrize(
    ("unit", "mm"), [("microns", 1e-3), ("um", 1e-3), ("nm", 1e-6), ("µm", 1e-3), ("Micrometers", 1e-3), ("", 1)]
)
def test_nrrd_and_metaimage_units_are_converted(tmp_path, unit, mm):
    units = f'"{unit}" ' * 3
    directions = "space directions: (30,0,0) (0,30,0) (0,0,60)"
    files = (
        write_nrrd(tmp_path / "a.nrrd", "space: LPS", directions, f"space units: {units}"),
        write_nrrd(tmp_path / "b.nrrd", "spacings: 30 30 60", f"units: {units}"),
        write_meta(tmp_path / "c.mha", "ElementSpacing = 30 30 60", f"DistanceUnits = {unit or '?'}"),
    )
    for file in files:
        assert read_volume(file).grid.spacing_mm == pytest.approx([30 * mm, 30 * mm, 60 * mm])


def test_nrrd_units_apply_to_each_axis_and_must_be_known(tmp_path):
    lines = "space: RAS", "space directions: (30,0,0) (0,30,0) (0,0,1)", "space origin: (1000,0,2)"
    grid = read_volume(write_nrrd(tmp_path / "a.nrrd", *lines, 'space units: "um" "um" "mm"')).grid
    np.testing.assert_allclose(grid.to_ras_mm(np.ones(3)), [1.03, 0.03, 3])
    with pytest.raises(GumpError, match='unknown unit "ms"'):
        read_volume(write_nrrd(tmp_path / "a.nrrd", *lines, 'space units: "ms" "ms" "ms"'))


@pytest.mark.parametrize("name", ["a.mhd", "a.nhdr", "größe.mhd", "größe.nhdr", "größe.nrrd"])
@pytest.mark.parametrize("compressed", [False, True])
def test_itk_receives_only_ascii_paths(tmp_path, monkeypatch, name, compressed):
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS), tmp_path / name, compressed)
    set_name, names = sitk.ImageFileReader.SetFileName, []
    monkeypatch.setattr(sitk.ImageFileReader, "SetFileName", lambda self, n: names.append(n) or set_name(self, n))
    np.testing.assert_array_equal(read_volume(tmp_path / name).voxels.T, VOXELS)
    assert [name.isascii() for name in names] == [True]


@pytest.mark.parametrize("data", ["LIST\ns0.raw\ns1.raw", "s%d.raw 0 1 1"])
def test_detached_data_files_are_read_hashed_and_validated(tmp_path, data):
    header = write_meta(tmp_path / "a.mhd", SPACING, IDENTITY, data=data)
    for index, plane in enumerate(VOXELS):
        plane.tofile(tmp_path / f"s{index}.raw")
    np.testing.assert_array_equal(read_volume(header).voxels.T, VOXELS)
    before = hash_source(header)
    VOXELS[0].tofile(tmp_path / "s1.raw")
    assert hash_source(header) != before
    os.truncate(tmp_path / "s1.raw", 10)
    with pytest.raises(GumpError, match="truncated"):
        read_volume(header)
    (tmp_path / "s1.raw").unlink()
    with pytest.raises(GumpError, match=r'"s1.raw" is missing'):
        read_volume(header)


def test_data_files_outside_header_directory_are_rejected(tmp_path):
    VOXELS.tofile(tmp_path / "other.raw")
    (tmp_path / "in").mkdir()
    for data in ("../other.raw", tmp_path / "other.raw"):
        files = write_meta(tmp_path / "in/a.mha", data=data), write_nrrd(tmp_path / "in/a.nhdr", f"data file: {data}")
        for file in files:
            with pytest.raises(GumpError, match="outside its directory"):
                read_volume(file)


def test_truncated_metaimage_is_not_reported_as_missing(tmp_path):
    file = write_meta(tmp_path / "a.mha", SPACING)
    os.truncate(file, file.stat().st_size - 9)
    with pytest.raises(GumpError, match=r"truncated or damaged \(its voxels end early"):
        read_volume(file)


@pytest.mark.parametrize(
    ("old", "new"), [(b"NDims = 3", b"NDims = 32767"), (b"4 3 2", b"4 -3 2"), (b"LOCAL\n", b"LIST\n")]
)
def test_metaimage_with_invalid_sizes_is_rejected_before_itk_reads_it(tmp_path, old, new):
    """ITK crashes the process on the invalid NDims."""
    file = write_meta(tmp_path / "a.mha", SPACING)
    file.write_bytes(file.read_bytes()[: -VOXELS.nbytes].replace(old, new))
    with pytest.raises(GumpError, match=r"NDims or DimSize is invalid|0 data files for 2 slices"):
        read_volume(file)


def test_nan_intercept_and_minimum_spacing_are_accepted(tmp_path):
    header = nibabel.Nifti1Image(VOXELS, np.diag([1e-6, 1e-6, 1e-6, 1])).header
    header["scl_slope"], header["scl_inter"], header["vox_offset"] = 2, np.nan, 352
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4) + VOXELS.tobytes("F"))
    np.testing.assert_array_equal(read_volume(tmp_path / "a.nii").voxels, 2 * VOXELS)


def test_thickness_of_999_marks_2d_in_any_format(tmp_path):
    image = sitk.GetImageFromArray(VOXELS[:1])
    image.SetSpacing((0.5, 0.5, 999))
    for name in ("a.nii.gz", "a.nrrd"):
        sitk.WriteImage(image, tmp_path / name)
        assert read_volume(tmp_path / name).grid.spacing_mm == pytest.approx([0.5] * 3)


@pytest.mark.parametrize("qform", [np.diag([-1.0, 1, 1, 1]), nibabel.affines.from_matvec(np.eye(3), [1, 0, 50.5])])
def test_mask_written_by_itk_with_scan_qform_is_aligned(tmp_path, qform):
    scan = nibabel.Nifti1Image(VOXELS, np.eye(4))
    scan.set_qform(qform, 1)
    scan.set_sform(np.eye(4), 2)
    nibabel.save(scan, tmp_path / "scan.nii")
    sitk.WriteImage(sitk.ReadImage(tmp_path / "scan.nii"), tmp_path / "mask.nii")
    grid = read_volume(tmp_path / "scan.nii").grid
    np.testing.assert_array_equal(align_to_grid(read_labels(tmp_path / "mask.nii"), grid, allow_cropped=True), VOXELS)


@pytest.fixture(scope="module")
def ct():
    return create_pelvis_phantom(0, (64, 64, 12))[0].voxels


@pytest.mark.parametrize("shift_hu", [-1024, -1000])
def test_ct_with_negative_shift_is_rejected_but_padding_is_accepted(ct, shift_hu):
    require_hounsfield_units(np.where(ct < -900, -2048, ct))
    with pytest.raises(GumpError, match="shifted, with its soft tissue near -1024"):
        require_hounsfield_units(ct + shift_hu)


def test_ct_without_air_is_distinguished_from_other_images():
    rng = np.random.default_rng(0)
    bone = np.pad(rng.gamma(3, 120, (20, 20, 20)) - 40, 20)
    require_hounsfield_units(bone)
    ringing_mri = np.where(bone, np.abs(bone), rng.normal(4, 5, bone.shape))
    for other in (ringing_mri, bone + 1024, bone / 100, bone.clip(0, 255), bone * 10 + 380):
        with pytest.raises(GumpError, match="not in Hounsfield units"):
            require_hounsfield_units(other)


@pytest.mark.parametrize(("gain", "cupping"), [(0.8, 0.1), (0.7, 0), (0.55, 0.15)])
def test_uncalibrated_cone_beam_ct_is_rejected(ct, gain, cupping):
    radius = np.hypot(*(np.indices(ct.shape)[:2] - 32) / 32)
    degraded = (ct + 1000) * (gain + cupping * radius**2) - 1000
    with pytest.raises(GumpError, match=r"grey values peak at -\d+, below fat"):
        load_model("pelvis").segment(degraded, np.diag([6, 6, 6, 1]))


def test_ct_that_is_mostly_fat_or_lung_is_accepted(ct):
    rng = np.random.default_rng(0)
    fat, lung = rng.normal(-115, 60, ct.shape), rng.gamma(3, 70, ct.shape) - 1000
    low_energy_fat = np.where(ct < 0, fat - 70, ct)
    for voxels in (fat, lung, lung.clip(-500), lung.clip(-250), low_energy_fat, np.where(ct > 150, ct, -1000)):
        require_hounsfield_units(voxels)


def test_ct_clipped_inside_model_window_is_rejected(ct, tmp_path):
    save_nifti(make_volume(ct.clip(-160, 240), (6, 6, 6)), tmp_path / "a.nii.gz")
    with pytest.raises(GumpError, match="clipped at 240 HU, inside the model's window"):
        load_model("pelvis").segment(tmp_path / "a.nii.gz")
    require_unclipped_window(ct.clip(-160, 240), (-120, 340))
    require_unclipped_window(ct, (-200, 3000))
    with pytest.raises(GumpError, match="clipped at -100 HU"):
        require_unclipped_window(ct.clip(-100), (-1000, 400))
