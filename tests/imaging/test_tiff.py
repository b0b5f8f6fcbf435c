"""TIFF images and stacks, as tifffile, ImageJ, OME and nnU-Net write them."""

import os

import numpy as np
import pytest
import tifffile
from helpers import make_volume
from PIL import Image

from gumpnet.errors import GumpError
from gumpnet.files import write_json
from gumpnet.imaging.io.formats import get_volume_stem
from gumpnet.imaging.io.images_2d import save_image_2d
from gumpnet.imaging.io.reader import hash_source, list_source_files, read_channels, read_labels, read_volume

STACK = np.random.default_rng(0).integers(0, 200, (5, 20, 28), np.uint8)
MASK = STACK[0] > 100


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a_0000.tif"


def read_bands(file, channel_count=None):
    return np.squeeze([volume.voxels.T for volume in read_channels(file, channel_count)])


def write_imagej(file, pixels=STACK, pixel_size=(0.5, 0.25), **fields):
    resolution = tuple(1 / size for size in pixel_size)
    tifffile.imwrite(file, pixels, imagej=True, resolution=resolution, metadata={"axes": "ZYX"} | fields)


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (MASK, {}),
        (MASK * np.uint8(255), {"photometric": "miniswhite", "description": "ImageJ=1.54f\n", "metadata": None}),
        (MASK * np.uint8(2), {"imagej": True, "colormap": np.tile(np.arange(65535, 0, -256, np.uint16), (3, 1))}),
        (MASK.astype(np.int64), {}),
        (MASK.astype(np.float64), {"compression": "lzw"}),
        (MASK.astype(np.uint16), {"byteorder": ">", "bigtiff": True}),
        (MASK.astype(np.int8), {"compression": "zstd", "tile": (16, 16)}),
    ],
)
def test_stored_values_are_read(file, pixels, options):
    tifffile.imwrite(file, pixels, **options)
    for reader in (read_volume, read_labels):
        np.testing.assert_array_equal(reader(file).voxels.T[0], pixels)


def test_16_bit_planar_rgb_is_read(file):
    bands = STACK[:3] * np.uint16(300)
    tifffile.imwrite(file, bands, photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(read_bands(file), bands)


@pytest.mark.parametrize(
    ("mode", "compression"), [("CMYK", None), ("YCbCr", None), ("YCbCr", "jpeg"), ("P", None), ("RGBA", "tiff_lzw")]
)
def test_other_colour_spaces_are_read_as_rgb(file, mode, compression):
    Image.new("RGB", (28, 20), (204, 102, 51)).convert(mode).save(file, compression=compression)
    np.testing.assert_allclose(read_bands(file)[:, 10, 10], (204, 102, 51), atol=3)


def test_content_decides_the_format(tmp_path):
    for name, file_format in (("a.tif", "PNG"), ("b.png", "TIFF")):
        Image.fromarray(STACK[0]).save(tmp_path / name, file_format)
        np.testing.assert_array_equal(read_bands(tmp_path / name), STACK[0])


def write_slice_by_slice(file):
    for plane in STACK:
        tifffile.imwrite(file, plane, append=True)


def write_with_thumbnail(file):
    with tifffile.TiffWriter(file) as writer:
        writer.write(STACK)
        writer.write(STACK[0, ::3, ::3], subfiletype=1)


OME_SPACING = {"axes": "ZYX", "PhysicalSizeX": 50, "PhysicalSizeY": 25, "PhysicalSizeZ": 0.2, "PhysicalSizeZUnit": "mm"}


@pytest.mark.parametrize(
    ("write", "spacing_mm"),
    [
        (lambda file: tifffile.imwrite(file, STACK, resolution=(72, 72)), (1, 1, 1)),
        (write_slice_by_slice, (1, 1, 1)),
        (write_with_thumbnail, (1, 1, 1)),
        (lambda file: write_imagej(file, spacing=2, unit="mm"), (0.5, 0.25, 2)),
        (lambda file: write_imagej(file, pixel_size=(50, 25), spacing=200, unit="µm"), (0.05, 0.025, 0.2)),
        (lambda file: write_imagej(file, unit="cm"), (5, 2.5, 10)),
        (lambda file: tifffile.imwrite(file, STACK, ome=True, metadata=OME_SPACING), (0.05, 0.025, 0.2)),
    ],
)
def test_stack_is_read_with_its_spacing(file, write, spacing_mm):
    write(file)
    volume = read_volume(file)
    np.testing.assert_array_equal(volume.voxels.T, STACK)
    assert volume.grid.spacing_mm == pytest.approx(spacing_mm)
    assert not volume.grid.oriented


def test_2d_image_ignores_spacing_tags_and_json(file):
    write_imagej(file, STACK[:1], unit="mm")
    file.with_name("a.json").write_text("annotations of another program")
    assert read_volume(file).grid.spacing_mm.tolist() == [1, 1, 1]
    assert list_source_files(file) == [file]


def test_spacing_file_overrides_tags_and_is_hashed(file):
    write_imagej(file, pixel_size=(50, 50), unit="um")
    hashes = {hash_source(file)}
    for listed, expected_mm in (([3, 0.5, 0.25], [0.25, 0.5, 3]), ([300, 50, 50], [0.05, 0.05, 0.3])):
        write_json(file.with_name("a.json"), {"spacing": listed})
        assert read_volume(file).grid.spacing_mm == pytest.approx(expected_mm)
        hashes.add(hash_source(file))
    assert len(hashes) == 3
    assert list_source_files(file) == [file, file.with_name("a.json")]
    write_json(file.with_name("a.json"), {"spacing": [0, 1]})
    with pytest.raises(GumpError, match=r"(?s)a\.json.*spacing"):
        read_volume(file)


@pytest.mark.parametrize(("axes", "cause"), [("TYX", "not one volume"), ("CYX", "5 volumes")])
def test_time_points_and_channels_are_slices_only_with_spacing_file(file, axes, cause):
    write_imagej(file, axes=axes)
    with pytest.raises(GumpError, match=cause):
        read_volume(file)
    write_json(file.with_name("a.json"), {"spacing": [2, 1, 1]})
    np.testing.assert_array_equal(read_volume(file).voxels.T, STACK)


def test_channels_of_hyperstack_are_not_taken_for_alpha(file):
    channels = np.stack([STACK, STACK + 1])
    write_imagej(file, channels.swapaxes(0, 1), axes="ZCYX")
    np.testing.assert_array_equal(read_bands(file), channels)


def test_unrelated_images_in_one_file_are_rejected(file):
    for pixels in (STACK[0], STACK[0].T):
        tifffile.imwrite(file, pixels, append=True)
    with pytest.raises(GumpError, match="2 separate images"):
        read_volume(file)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "zlib", "metadata": None},
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"ome": True},
    ],
)
@pytest.mark.parametrize("fraction", [0.001, 0.3, 0.7])
def test_truncated_stack_is_rejected_without_log_output(file, options, fraction, caplog):
    tifffile.imwrite(file, STACK, **{"metadata": {"axes": "ZYX"}} | options)
    os.truncate(file, int(file.stat().st_size * fraction))
    with pytest.raises(GumpError, match="truncated or damaged"):
        read_volume(file)
    assert not caplog.records


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float64])
def test_saved_stack_keeps_voxels_and_spacing(file, dtype):
    pixels = STACK[:3, :, :4].astype(dtype)  # Both sizes could be taken for colours.
    save_image_2d(make_volume(pixels.T, (0.03, 0.07, 2.5)), file, "text")
    np.testing.assert_array_equal(tifffile.imread(file), pixels, strict=True)
    np.testing.assert_array_equal(read_volume(file).voxels.T, pixels)
    assert read_volume(file).grid.spacing_mm == pytest.approx((0.03, 0.07, 2.5))


def test_ome_suffix_is_not_part_of_case_name(tmp_path):
    assert get_volume_stem(tmp_path / "a_0000.OME.tif") == "a_0000"
