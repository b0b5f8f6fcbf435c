import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import make_volume

from gumpnet.errors import GumpError
from gumpnet.imaging.intensity import compute_percentile_window, rescale_intensities
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.io.reader import read_labels, read_volume
from gumpnet.imaging.volume import Volume

VOXELS = np.arange(-1000, -1000 + 6 * 7 * 8, dtype=np.int16).reshape(6, 7, 8)
AFFINE = nibabel.affines.from_matvec(np.diag([0.8, 0.9, 2.5]), [10, -20, 30])
OBLIQUE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, 0.2, -0.1)) @ AFFINE
SHEARED = AFFINE + np.outer([0, 0.84, 0, 0], [0, 0, 1, 0])


def make_image(
    voxels=VOXELS, sform=AFFINE, qform=AFFINE, codes=(1, 1), image_class=nibabel.Nifti1Image, order="<", unit="mm"
):
    image = image_class(voxels, None, image_class.header_class(endianness=order), dtype=voxels.dtype)
    image.header.set_qform(qform, codes[1])
    image.header.set_sform(sform, codes[0])
    image.header.set_xyzt_units(unit)
    image.header["descrip"] = b"Zzyzx"
    return image


IN_METRES = np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE
READABLE = {
    "plain": (make_image(), AFFINE),
    "oblique": (make_image(sform=OBLIQUE, qform=OBLIQUE), OBLIQUE),
    "rounded": (make_image(sform=OBLIQUE.round(3), codes=(2, 0)), OBLIQUE.round(3)),
    "sheared": (make_image(sform=SHEARED), SHEARED),
    "sform over qform": (make_image(qform=AFFINE + np.outer([50, 0, 0, 0], [0, 0, 0, 1]), codes=(2, 1)), AFFINE),
    "qform only": (make_image(sform=np.eye(4), codes=(0, 1)), AFFINE),
    "metres": (make_image(sform=IN_METRES, qform=IN_METRES, unit="meter"), AFFINE),
    "big endian": (make_image(order=">"), AFFINE),
    "4d singleton": (make_image(VOXELS[..., None]), AFFINE),
    "nifti2": (make_image(image_class=nibabel.Nifti2Image), AFFINE),
}


@pytest.mark.parametrize("name", READABLE)
def test_nifti_variants_read_identically_and_mask_copies_header_geometry(tmp_path, name):
    stored, affine = READABLE[name]
    nibabel.save(stored, tmp_path / "scan.nii.gz")
    scan = read_volume(tmp_path / "scan.nii.gz")
    np.testing.assert_array_equal(scan.voxels, VOXELS)
    np.testing.assert_allclose(scan.grid.voxel_to_ras_mm, affine, atol=1e-4)

    save_nifti(Volume((VOXELS % 3).astype(np.uint8), scan.grid), tmp_path / "mask.nii.gz")
    before, after = nibabel.load(tmp_path / "scan.nii.gz"), nibabel.load(tmp_path / "mask.nii.gz")
    assert after.shape == before.shape
    np.testing.assert_array_equal(np.asarray(after.dataobj).reshape(VOXELS.shape), VOXELS % 3)
    np.testing.assert_array_equal(after.get_sform(), before.get_sform())
    np.testing.assert_array_equal(after.get_qform(), before.get_qform())
    for field in ("sform_code", "qform_code", "xyzt_units"):
        assert after.header[field] == before.header[field]
    assert b"Zzyzx" not in gzip.decompress((tmp_path / "mask.nii.gz").read_bytes())


def test_uppercase_suffixes_and_same_stem_files_are_read(tmp_path):
    nibabel.save(make_image(), tmp_path / "case.nii.gz")
    nibabel.save(make_image(VOXELS + 1), tmp_path / "case.nii")
    (tmp_path / "UP.NII.GZ").write_bytes((tmp_path / "case.nii.gz").read_bytes())
    for name, voxels in (("case.nii.gz", VOXELS), ("UP.NII.GZ", VOXELS), ("case.nii", VOXELS + 1)):
        np.testing.assert_array_equal(read_volume(tmp_path / name).voxels, voxels)


@pytest.mark.parametrize(
    ("stored", "slope", "intercept", "dtype"),
    [
        (np.uint8([0, 255]), 12, -1000, np.int16),
        (np.uint16([0, 65535]), 1, -32768, np.int16),
        (np.int16([100, 20000]), 2, -8000, np.int16),
        (np.uint16([0, 40000]), 1, -1024, np.float32),
        (np.int16([-32768, 5]), 1, -1024, np.float32),
        (np.float32([0.5, 2]), 1, -1024, np.float32),
    ],
)
def test_rescale_intensities_returns_int16_only_if_values_fit(stored, slope, intercept, dtype):
    values = rescale_intensities(stored.copy(), slope, intercept)
    assert values.dtype == dtype
    assert values.tolist() == [value * slope + intercept for value in stored.tolist()]


def test_slope_and_intercept_are_applied(tmp_path):
    stored = make_image()
    stored.header.set_slope_inter(0.5, -1024)
    nibabel.save(stored, tmp_path / "scan.nii")
    np.testing.assert_array_equal(read_volume(tmp_path / "scan.nii").voxels, VOXELS * 0.5 - 1024)


def test_two_dimensional_file_is_one_slice(tmp_path):
    nibabel.save(make_image(VOXELS[:, :, 0]), tmp_path / "scan.nii")
    np.testing.assert_array_equal(read_volume(tmp_path / "scan.nii").voxels, VOXELS[:, :, :1])


@pytest.mark.parametrize("fraction", [0, 0.5, 0.99])
@pytest.mark.parametrize(
    "name", ["scan.nii", "scan.nii.gz", "scan.nrrd", "scan.mha", "compressed.nrrd", "compressed.mha"]
)
def test_truncated_file_is_rejected(tmp_path, name, fraction):
    noise = np.random.default_rng(0).integers(-1000, 1000, (20, 20, 20), np.int16)
    sitk.WriteImage(sitk.GetImageFromArray(noise), tmp_path / name, useCompression=name.startswith("compressed"))
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(GumpError, match=rf"{name}: .*again"):
        read_volume(tmp_path / name)


def test_flipped_bit_is_detected(tmp_path):
    compressed = bytearray(gzip.compress(make_image().to_bytes(), compresslevel=0))
    compressed[600] ^= 1
    (tmp_path / "scan.nii.gz").write_bytes(compressed)
    with pytest.raises(GumpError, match="damaged"):
        read_volume(tmp_path / "scan.nii.gz")


@pytest.mark.parametrize("factors", [(1000, 1000, 1000), (1, 1, 0.001), (1e-8, 1e-8, 1e-8)])
def test_out_of_range_spacing_is_rejected(tmp_path, factors):
    nibabel.save(make_image(sform=AFFINE @ np.diag([*factors, 1])), tmp_path / "scan.nii")
    with pytest.raises(GumpError, match=r"scan.nii: its spacing"):
        read_volume(tmp_path / "scan.nii")


def test_time_series_is_rejected(tmp_path):
    nibabel.save(make_image(np.stack([VOXELS] * 3, axis=-1)), tmp_path / "scan.nii")
    with pytest.raises(GumpError, match="3 volumes"):
        read_volume(tmp_path / "scan.nii")


def test_inexact_labels_are_rounded_and_interpolated_ones_rejected(tmp_path):
    save_nifti(make_volume(np.float32([[[0, 0.9999999, 1.9999998, 300]]])), tmp_path / "mask.nii.gz")
    assert read_labels(tmp_path / "mask.nii.gz").voxels.ravel().tolist() == [0, 1, 2, 300]
    for invalid_value, cause in (
        (0.5, "not an integer"),
        (-1, "labels must be from 0"),
        (np.nan, "labels must be from 0"),
    ):
        save_nifti(make_volume(np.float32([[[0, invalid_value, 1]]])), tmp_path / "mask.nii.gz")
        with pytest.raises(GumpError, match=cause):
            read_labels(tmp_path / "mask.nii.gz")


@pytest.mark.parametrize("percentiles", [(0.5, 99.5), (0, 100), (12.3, 50)])
def test_compute_percentile_window_matches_numpy(percentiles):
    voxels = np.random.default_rng(0).normal(size=(9, 7, 5)).astype(np.float32)
    before = voxels.copy()
    assert compute_percentile_window(voxels, percentiles) == pytest.approx(np.percentile(voxels, percentiles), rel=1e-5)
    np.testing.assert_array_equal(voxels, before)
