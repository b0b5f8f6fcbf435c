import nibabel
import numpy as np
import pytest
from helpers import ALL_ORIENTATIONS, make_volume
from hypothesis import given
from hypothesis import strategies as st

from gumpnet.errors import GumpError
from gumpnet.imaging.alignment import align_to_grid
from gumpnet.imaging.orientation import AXIS_CODES, CanonicalOrientation
from gumpnet.imaging.slice_transform import PixelRoi, SliceTransform
from gumpnet.imaging.volume import Grid, Volume
from gumpnet.preprocessing.scan import get_context_slice_indices

orientations = st.sampled_from(ALL_ORIENTATIONS)
shapes = st.tuples(*[st.integers(1, 12)] * 3)
spacings = st.tuples(*[st.floats(0.3, 6)] * 3)
slice_transforms = st.builds(
    SliceTransform.from_native_shape,
    st.tuples(st.integers(20, 150), st.integers(20, 150)),
    st.tuples(st.floats(0.6, 2), st.floats(0.6, 2)),
    st.sampled_from([64, 128]),
    st.none() | st.floats(0.6, 1.5),
)


def make_ramp_volume(shape, spacing_mm=(1, 2, 3)):
    return make_volume(np.arange(1, np.prod(shape) + 1, dtype=np.int16).reshape(shape), spacing_mm)


def reorient_volume(source, orientation):
    image = nibabel.Nifti1Image(source.voxels, source.grid.voxel_to_ras_mm).as_reoriented(orientation)
    return Volume(np.asarray(image.dataobj), Grid(image.shape, image.affine))


@given(shapes, spacings, orientations, st.sampled_from(list(AXIS_CODES)))
def test_canonical_slices_are_independent_of_stored_orientation(shape, spacing_mm, orientation, plane):
    original = make_ramp_volume(shape, spacing_mm)
    stored = reorient_volume(original, orientation)
    canonical = CanonicalOrientation.from_grid(stored.grid, plane)
    stack = canonical.get_view(stored.voxels)
    np.testing.assert_array_equal(stack, CanonicalOrientation.from_grid(original.grid, plane).get_view(original.voxels))
    assert canonical.spacing_mm == pytest.approx(
        CanonicalOrientation.from_grid(original.grid, plane).spacing_mm, rel=1e-4
    )
    indices = np.argwhere(stored.voxels)
    np.testing.assert_array_equal(stack[tuple(canonical.from_stored(indices).T)], stored.voxels.ravel())
    restored = np.zeros_like(stored.voxels)
    canonical.get_view(restored)[:] = stack
    np.testing.assert_array_equal(restored, stored.voxels)


def test_axial_slices_are_radiological():
    voxels = np.zeros((3, 3, 3))
    voxels[0, 2, 2] = 1  # In RAS: the patient's left, front and top.
    assert np.argwhere(CanonicalOrientation.from_grid(make_volume(voxels).grid, "axial").get_view(voxels)).tolist() == [
        [2, 0, 2]
    ]


@given(slice_transforms)
def test_slice_transform_round_trips_pixels_and_coordinates(transform):
    rows, columns = transform.native_shape
    centres = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1) + 0.5
    np.testing.assert_allclose(transform.to_native(transform.from_native(centres)), centres, atol=1e-9)
    assert transform.to_native_roi(PixelRoi(0, 0, *transform.shape[::-1])) == PixelRoi(0, 0, columns, rows)
    for axis in (0, 1):
        ramp = np.float32(centres[..., axis])
        restored = transform.resample_to_native(transform.resample_pixels(ramp), transform.content)
        np.testing.assert_allclose(restored[4:-4, 4:-4], ramp[4:-4, 4:-4], atol=0.15)


@given(slice_transforms)
def test_resample_to_native_of_roi_matches_full_slice(transform):
    values = np.float32(np.add.outer(np.arange(transform.shape[0]), 0.5 * np.arange(transform.shape[1])))
    full_values = transform.resample_to_native(values, PixelRoi(0, 0, *transform.shape[::-1]))
    x, y = transform.centre.astype(int).tolist()
    crop = PixelRoi(x - 13, y - 9, x + 11, y + 15)
    roi_values = transform.resample_to_native(crop.crop_pixels(values), crop)
    np.testing.assert_allclose(
        roi_values[2:-2, 2:-2], full_values[transform.to_native_roi(crop).index][2:-2, 2:-2], atol=0.06
    )


def test_slice_transform_pads_and_expands_without_stretching_or_cropping():
    assert SliceTransform.from_native_shape((100, 50), (1, 2), 128, 1).content == PixelRoi(14, 14, 114, 114)
    assert SliceTransform.from_native_shape((512, 512), (1, 1), 512, 0.8).shape == (640, 640)
    with pytest.raises(GumpError, match="above the limit"):
        SliceTransform.from_native_shape((512, 512), (50, 50), 512, 0.8)


def test_resample_labels_creates_no_intermediate_label():
    labels = np.zeros((20, 20), np.uint8)
    labels[5:15, 5:10], labels[5:15, 10:15] = 1, 3
    resampled = SliceTransform.from_native_shape((20, 20), (2, 2), 64, 1).resample_labels(labels)
    assert np.bincount(resampled.ravel())[1:].tolist() == pytest.approx([200, 0, 200], abs=4)


def test_context_slice_offsets_are_in_millimetres():
    assert get_context_slice_indices(10, (-6, -2, 2, 6), 1, 30) == [10, 4, 8, 12, 16]
    assert get_context_slice_indices(10, (-6, -2, 2, 6), 5, 30) == [10, 9, 9, 11, 11]
    assert get_context_slice_indices(0, (-6, 6), 1, 3) == [0, 0, 2]


@given(orientations)
def test_cropped_label_in_another_axis_order_is_aligned(orientation):
    image = make_ramp_volume((6, 7, 8))
    crop = nibabel.Nifti1Image(image.voxels, image.grid.voxel_to_ras_mm).slicer[1:4, 2:7, 3:5]
    label = reorient_volume(Volume(np.asarray(crop.dataobj), Grid(crop.shape, crop.affine + 1e-7)), orientation)
    expected = np.zeros_like(image.voxels)
    expected[1:4, 2:7, 3:5] = image.voxels[1:4, 2:7, 3:5]
    np.testing.assert_array_equal(align_to_grid(label, image.grid, allow_cropped=True), expected)


@pytest.mark.parametrize(("scale", "shift_mm"), [(1, 0.5), (1, 3), (1, 400), (1.1, 0), (2, 0)])
def test_misaligned_label_is_rejected(scale, shift_mm):
    image = make_ramp_volume((6, 7, 8))
    affine = nibabel.affines.from_matvec(np.diag([scale, 2.0, 3.0]), [shift_mm, 0, 0])
    with pytest.raises(GumpError, match="not aligned with its image"):
        align_to_grid(Volume(image.voxels, Grid(image.grid.shape, affine)), image.grid, allow_cropped=True)
