"""Structure sets and SEG files of other programs: contour combination, gaps, frames of reference and other grids."""

import subprocess

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import join_series, set_tags, write_series
from dicom_masks import (
    create_circle,
    create_item,
    create_rectangle,
    create_segmentation,
    create_structure_set,
    read_masks,
    save_dataset,
)
from helpers import compute_dice, require_tool
from pydicom import dcmread, uid

from gumpnet.errors import GumpError
from gumpnet.imaging.dicom import polygons
from gumpnet.imaging.dicom.mask_sources import find_source_series
from gumpnet.imaging.dicom.masks import read_segment_names, read_segments
from gumpnet.imaging.io.inventory import build_inventory
from gumpnet.imaging.io.reader import read_volume
from gumpnet.imaging.volume import LPS_TO_RAS, Grid

SHAPE = (13, 32, 32)
Z, Y, X = np.indices(SHAPE)
HU = np.zeros(SHAPE)
BOX_CONTOURS = [create_rectangle(4, 6, 14, 12, 2 * index) for index in range(3, 9)]
OUTER, INNER, ISLAND = (2, 2, 22, 22), (6, 6, 18, 18), (10, 10, 14, 14)


def create_box_mask(x0, y0, x1, y1, slice_indices=(1,)):
    return (x0 <= X) & (x1 > X) & (y0 <= Y) & (y1 > Y) & np.isin(Z, slice_indices)


BOX = create_box_mask(4, 6, 14, 12, range(3, 9))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A series with slices 2 mm apart, which no test modifies."""
    return write_series(tmp_path_factory.mktemp("source") / "ct", HU, 2 * np.arange(len(HU)))


@pytest.fixture
def read_contours(files):
    def read_structure(contours, **options):
        masks, messages = read_masks(create_structure_set(files, [("a", contours)], **options), files[0].parent)
        return masks["a"], messages

    return read_structure


def create_box_dataset(kind, files, binary_mask=BOX):
    if kind == "SEG":
        return create_segmentation(files, [("a", binary_mask)])
    return create_structure_set(
        files, [("a", [create_rectangle(4, 6, 14, 12, 2 * z) for z in np.unique(Z[binary_mask])])]
    )


def write_related_series(directory, files, heights_mm, **options):
    """Write another series in the frame of reference of `files`."""
    related = write_series(directory, np.zeros((len(heights_mm), 32, 32)), heights_mm, **options)
    return set_tags(related, FrameOfReferenceUID=dcmread(files[0]).FrameOfReferenceUID)


@pytest.mark.parametrize(
    ("boxes", "combine"),
    [
        ([OUTER, OUTER], lambda a, _: a),
        ([OUTER, (12, 12, 30, 30)], lambda a, b: a | b),
        ([INNER, OUTER], lambda a, b: b & ~a),
        ([OUTER, (2, 6, 10, 12)], lambda a, b: a & ~b),
        ([ISLAND, OUTER, INNER], lambda a, b, c: a | (b & ~c)),
        ([OUTER, INNER, INNER, OUTER], lambda a, b, *_: a & ~b),
        ([OUTER, (4, 4, 12, 12), (8, 8, 16, 16)], lambda a, b, c: a & ~b & ~c),
        ([OUTER, INNER, (14, 8, 28, 12)], lambda a, b, c: (a & ~b) | c),
    ],
    ids=["copy", "crossing", "hole", "touching hole", "island", "copied ring", "crossing holes", "crossing a ring"],
)
def test_closed_planar_contours_are_united_unless_nested(read_contours, boxes, combine):
    binary_mask, messages = read_contours([create_rectangle(*box, 2) for box in boxes])
    np.testing.assert_array_equal(binary_mask, combine(*(create_box_mask(*box) for box in boxes)))
    assert not messages


def test_copy_with_other_rounding_and_direction_is_not_a_hole(read_contours):
    circle = create_circle(15, 15, 9.5, 2)
    np.testing.assert_array_equal(
        read_contours([circle, create_circle(15, 15, 9.48, 2)[::-1]])[0], read_contours([circle])[0]
    )


def test_contour_that_bridges_a_concavity_is_not_a_hole(read_contours):
    corners = [(2, 2), (22, 2), (22, 22), (16, 22), (16, 8), (8, 8), (8, 22), (2, 22)]
    u_shape = np.array([(x - 0.5, y - 0.5, 2) for x, y in corners])
    expected = (create_box_mask(*OUTER) & ~create_box_mask(8, 8, 16, 22)) | create_box_mask(4, 14, 20, 18)
    np.testing.assert_array_equal(read_contours([u_shape, create_rectangle(4, 14, 20, 18, 2)])[0], expected)


def test_island_in_the_hole_of_a_keyhole_contour_is_filled(read_contours):
    outer, inner = create_rectangle(*OUTER, 2), create_rectangle(*INNER, 2)
    keyhole = np.concatenate([outer, outer[:1], inner[:1], inner[::-1]])
    expected = create_box_mask(*OUTER) ^ create_box_mask(*INNER) ^ create_box_mask(*ISLAND)
    np.testing.assert_array_equal(read_contours([keyhole, create_rectangle(*ISLAND, 2)])[0], expected)


def test_xor_contours_cancel_wherever_they_overlap(read_contours):
    boxes = [OUTER, (12, 12, 30, 30), ISLAND]
    binary_mask, _ = read_contours([create_rectangle(*box, 2) for box in boxes], contour_type="CLOSEDPLANAR_XOR")
    np.testing.assert_array_equal(binary_mask, np.logical_xor.reduce([create_box_mask(*box) for box in boxes]))


@pytest.mark.parametrize(
    ("circles", "options"),
    [
        ([(12, 12, 8.3), (19, 17, 7.6), (12, 12, 8.3)], []),
        ([(15, 15, r) for r in (12.3, 8.3, 3.3)], ["--xor-contours"]),
    ],
    ids=["crossing and copied", "nested"],
)
def test_contours_agree_with_plastimatch(files, tmp_path, circles, options):
    dataset = create_structure_set(files, [("a", [create_circle(*circle, 2) for circle in circles])])
    fixed = sitk.GetImageFromArray(HU)
    fixed.SetSpacing((1, 1, 2))
    sitk.WriteImage(fixed, tmp_path / "fixed.mha")
    arguments = ["--input", save_dataset(dataset, tmp_path / "rs.dcm"), "--fixed", tmp_path / "fixed.mha", *options]
    subprocess.run([require_tool("plastimatch"), "convert", *arguments, "--output-prefix", tmp_path], check=True)
    expected = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "a.mha"))
    np.testing.assert_array_equal(read_masks(dataset, files[0].parent)[0]["a"], expected)


def test_work_for_many_holes_is_proportional_to_the_plane(monkeypatch):
    rows, columns = np.mgrid[1:80:2, 1:100:2].reshape(2, -1)
    contours = [
        create_rectangle(0, 0, 81, 101, 0),
        *map(create_rectangle, rows, columns, rows + 1, columns + 1, 0 * rows, strict=True),
    ]
    sizes, rasterize_polygon = [], polygons.rasterize_polygon
    monkeypatch.setattr(
        polygons, "rasterize_polygon", lambda v, shape: sizes.append(np.prod(shape)) or rasterize_polygon(v, shape)
    )
    section = polygons.rasterize_contours(
        [c[:, :2] for c in contours], [False] * len(contours), np.array([[0, 0], [81, 101]])
    )
    np.testing.assert_array_equal(np.nonzero(~section.binary_mask), (rows, columns))
    assert sum(sizes) < 3 * section.binary_mask.size


@pytest.mark.parametrize("slice_indices", [range(0, 13, 2), range(0, 13, 4), [0, 1, 2, 4, 7, 9, 12]])
def test_skipped_slices_are_interpolated_and_reported(read_contours, slice_indices):
    contours = [create_circle(10 + index / 2, 15, 4 + index / 2, 2 * index) for index in range(13)]
    expected = read_contours(contours)[0]
    binary_mask, messages = read_contours([contours[index] for index in slice_indices])
    np.testing.assert_array_equal(binary_mask[slice_indices], expected[slice_indices])
    assert compute_dice(binary_mask, expected) > 0.98
    assert binary_mask.sum() == pytest.approx(expected.sum(), rel=0.02)
    assert f"on {13 - len(slice_indices)} slices" in messages
    assert "is interpolated" in messages


@pytest.mark.parametrize("slice_indices", [[1, 2, 3, 5, 6], [1, 2, 3, 7], [2, 9]])
def test_gap_between_separate_objects_stays_empty_and_is_reported(read_contours, slice_indices):
    binary_mask, messages = read_contours([create_rectangle(*INNER, 2 * index) for index in slice_indices])
    np.testing.assert_array_equal(binary_mask, create_box_mask(*INNER, slice_indices))
    assert "left empty" in messages


@pytest.mark.parametrize("is_gumpnet", [False, True])
def test_contours_traced_from_voxels_are_not_interpolated(files, is_gumpnet):
    dataset = create_structure_set(files, [("a", BOX_CONTOURS[::2])])
    if is_gumpnet:
        dataset.Manufacturer = "gumpnet"
    else:
        dataset.ROIContourSequence[0].SourcePixelPlanesCharacteristicsSequence = [create_item(SpacingBetweenSlices=2)]
    np.testing.assert_equal(read_masks(dataset, files[0].parent), ({"a": BOX & (Z % 2 == 1)}, ""))


@pytest.mark.parametrize("is_declared", [False, True])
def test_structure_in_another_frame_of_reference_is_rejected_unless_unselected(files, is_declared):
    dataset = create_structure_set(files, [("on_mr", BOX_CONTOURS), ("a", BOX_CONTOURS), ("b", [])])
    dataset.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = "1.2.3"
    if is_declared:
        dataset.ReferencedFrameOfReferenceSequence.insert(0, create_item(FrameOfReferenceUID="1.2.3"))
    with pytest.raises(GumpError, match='"on_mr" was drawn on another scan'):
        read_masks(dataset, files[0].parent)
    np.testing.assert_equal(read_masks(dataset, files[0].parent, "a".__eq__), ({"a": BOX}, ""))
    grid = Grid(SHAPE[::-1], LPS_TO_RAS @ np.diag([1, 1, 2, 1]))
    with pytest.raises(GumpError, match="frames of reference differ"):
        list(read_segments(files[0].parent.with_name("mask.dcm"), grid, bool))


def test_structure_set_without_observations_that_lists_another_frame_first_is_paired_and_read(files, tmp_path):
    other_files = write_series(tmp_path / "mr", HU[:3], [0, 2, 4])
    dataset = create_structure_set(files, [("a", BOX_CONTOURS)])
    other_frame = create_structure_set(other_files, []).ReferencedFrameOfReferenceSequence[0]
    dataset.ReferencedFrameOfReferenceSequence.insert(0, other_frame)
    del dataset.RTROIObservationsSequence
    np.testing.assert_equal(read_masks(dataset, files[0].parent), ({"a": BOX}, ""))
    inventory = build_inventory(files[0].parent.parent)
    candidates = build_inventory(tmp_path).series + inventory.series
    assert find_source_series(*inventory.dicom_masks.values(), candidates) == inventory.series


@pytest.mark.parametrize("has_undefined_length", [False, True])
def test_structure_set_truncated_within_its_contours_is_rejected(files, tmp_path, has_undefined_length):
    dataset = create_structure_set(files, [("a", BOX_CONTOURS[:1]), ("b", BOX_CONTOURS[:1])])
    del dataset.RTROIObservationsSequence
    dataset["ROIContourSequence"].is_undefined_length = has_undefined_length
    content = save_dataset(dataset, tmp_path / "rs.dcm").read_bytes()
    for size in range(len(content) - 340, len(content), 2):
        (tmp_path / "rs.dcm").write_bytes(content[:size])
        with pytest.raises(Exception, match=r"truncated|No tag to read|unpack requires"):
            read_segment_names(tmp_path / "rs.dcm")


@pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT"])
def test_replaced_frame_of_reference_is_accepted_if_the_slices_are_referenced(tmp_path, kind):
    files = write_series(tmp_path / "ct", HU, 2 * np.arange(len(HU)))
    dataset = create_box_dataset(kind, files)
    set_tags(files, FrameOfReferenceUID="1.2.3")
    masks, messages = read_masks(dataset, tmp_path / "ct")
    np.testing.assert_array_equal(masks["a"], BOX)
    assert "FrameOfReferenceUID" in messages
    set_tags(files, SOPInstanceUID=lambda _: uid.generate_uid())
    with pytest.raises(GumpError, match="drawn on another scan"):
        read_masks(dataset, tmp_path / "ct")


@pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT"])
def test_mask_past_its_series_is_cropped_and_reported(tmp_path, kind):
    files = write_series(tmp_path / "ct", HU, 2 * np.arange(len(HU)))
    dataset = create_box_dataset(kind, files)
    for file in files[8:]:
        file.unlink()
    masks, messages = read_masks(dataset, tmp_path / "ct")
    np.testing.assert_array_equal(masks["a"], BOX[:8])
    assert "is cropped" in messages
    for file in files[3:8]:
        file.unlink()
    with pytest.raises(GumpError, match="outside the scan"):
        read_masks(dataset, tmp_path / "ct")


@pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT"])
@pytest.mark.parametrize(
    ("heights_mm", "options"),
    [
        (np.arange(8) * 3.27, {"pixel_mm": (1.3, 0.9)}),
        (np.arange(30) * 0.7 + 0.2, {}),
        (np.arange(4) * 8, {"pixel_mm": (0.6, 0.6)}),
        (np.arange(16) * 1.7 + 0.1, {"tilt_deg": 25}),
        (np.arange(16) * 3.3 + 0.1, {"tilt_deg": 70}),
    ],
    ids=["PET", "thinner", "thicker", "oblique", "nearly coronal"],
)
def test_mask_is_resampled_to_another_series_in_its_frame_of_reference(files, tmp_path, kind, heights_mm, options):
    write_related_series(tmp_path / "pet", files, heights_mm, **options)
    masks, messages = read_masks(create_box_dataset(kind, files), tmp_path / "pet")
    grid = read_volume(tmp_path / "pet").grid
    centres_mm = grid.to_ras_mm(np.indices(grid.shape).T) * [-1, -1, 1]
    depths_mm = np.minimum(centres_mm - [3.5, 5.5, 5], [13.5, 11.5, 17] - centres_mm).min(axis=-1)
    # Contours are rasterized once more between oblique planes, which can move an edge by half a pixel.
    is_certain = np.abs(depths_mm) > (0.6 if kind == "RTSTRUCT" and "tilt_deg" in options else 1e-3)
    np.testing.assert_array_equal(masks["a"][is_certain], depths_mm[is_certain] > 0)
    assert masks["a"].any()
    assert "resampled" in messages
    inventory = build_inventory(tmp_path)
    assert find_source_series(*inventory.dicom_masks.values(), inventory.series) == inventory.series


@pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT"])
def test_series_with_the_same_slices_needs_no_resampling(files, tmp_path, kind):
    write_related_series(tmp_path / "other", files, 2 * np.arange(len(HU)))
    np.testing.assert_equal(read_masks(create_box_dataset(kind, files), tmp_path / "other"), ({"a": BOX}, ""))


@pytest.mark.parametrize("directions", [[0, 1, 0, 1, 0, 0], [-1, 0, 0, 0, 1, 0], [0, -1, 0, 1, 0, 0]])
def test_seg_with_transposed_or_flipped_frames_is_aligned(files, directions):
    binary_mask = BOX | create_box_mask(4, 12, 6, 20, [4])
    dataset = create_segmentation(files, [("a", binary_mask)])
    dataset.SharedFunctionalGroupsSequence[0].PlaneOrientationSequence[0].ImageOrientationPatient = directions
    origin = 31 * (np.reshape(directions, (2, 3)).sum(axis=0)[:2] < 0)
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        position = groups.PlanePositionSequence[0]
        position.ImagePositionPatient = [*origin.tolist(), position.ImagePositionPatient[2]]
    z, rows, columns = np.nonzero(binary_mask)
    x, y = (origin + np.column_stack([columns, rows]) @ np.reshape(directions, (2, 3))[:, :2]).T
    expected = np.zeros(SHAPE, bool)
    expected[z, y, x] = True
    np.testing.assert_equal(read_masks(dataset, files[0].parent), ({"a": expected}, ""))


@pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT"])
def test_mask_pairs_with_the_echo_whose_instances_it_references(tmp_path, kind):
    first, second = (
        set_tags(write_series(tmp_path / f"echo{echo}", HU + echo, 2 * np.arange(len(HU))), EchoNumbers=echo)
        for echo in (1, 2)
    )
    save_dataset(create_box_dataset(kind, join_series(second, first)), tmp_path / "mask.dcm")
    inventory = build_inventory(tmp_path)
    (series,) = find_source_series(*inventory.dicom_masks.values(), inventory.series)
    assert series.name.endswith("_echo2")


def test_repeated_segment_labels_get_their_laterality_or_a_number(files):
    segments = [create_box_mask(4 * index, 0, 4 * index + 2, 2) for index in range(4)]
    dataset = create_segmentation(files, list(zip(["Hip", "Hip", "Lesion", "Lesion"], segments, strict=True)))
    for segment, meaning in zip(dataset.SegmentSequence, ("Right", "Left"), strict=False):
        segment.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [
            create_item(CodeMeaning=meaning)
        ]
    expected = dict(zip(["Hip right", "Hip left", "Lesion #1", "Lesion #2"], segments, strict=True))
    np.testing.assert_equal(read_masks(dataset, files[0].parent)[0], expected)


def test_repeated_roi_names_are_numbered_unless_the_others_are_empty(files):
    structures = [("Bladder", []), ("Bladder", BOX_CONTOURS), ("GTV", BOX_CONTOURS), ("GTV", BOX_CONTOURS)]
    masks, _ = read_masks(create_structure_set(files, structures), files[0].parent)
    np.testing.assert_equal(masks, dict.fromkeys(["Bladder", "GTV #1", "GTV #2"], BOX))
