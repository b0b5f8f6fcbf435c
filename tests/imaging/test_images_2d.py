"""2D datasets of PNG, TIFF and colour images."""

import json

import cv2
import numpy as np
import pytest
from helpers import load_json, make_volume, plan_short_training, run_gump
from PIL import Image, ImageOps

from gumpnet.api import load_model
from gumpnet.errors import GumpError
from gumpnet.files import write_json
from gumpnet.imaging.io.images_2d import find_palette_conflicts, read_image_text, save_image_2d
from gumpnet.imaging.io.reader import read_channels, read_labels, read_volume

RNG = np.random.default_rng(0)
LABELS = np.zeros((40, 56), np.uint8)
LABELS[5:20, 30:50] = 7
BLACK, WHITE = (0, 0, 0), (255, 255, 255)
RGB = np.uint8(RNG.integers(0, 50, (40, 56, 3)) + LABELS[..., None] * [25, 10, 0])


def stack_channels(volumes):
    return np.dstack([volume.voxels[..., 0].T for volume in volumes])


@pytest.mark.parametrize("suffix", [".png", ".tif", ".BMP"])
@pytest.mark.parametrize("pixels", [RGB[..., :1], RGB, RGB[..., :1] * np.uint16(200), RGB * np.uint16(200)])
def test_read_channels_preserves_pixel_values_and_positions(tmp_path, suffix, pixels):
    pixels = pixels.astype(np.uint8) if suffix == ".BMP" else pixels
    cv2.imwrite(str(tmp_path / f"a{suffix}"), pixels[..., ::-1])
    np.testing.assert_array_equal(stack_channels(read_channels(tmp_path / f"a{suffix}")), pixels)


def test_colour_bands_are_selected_by_channel_count(tmp_path):
    Image.fromarray(RGB[..., 0]).convert("RGBA").save(tmp_path / "grey.png")
    assert [len(read_channels(tmp_path / "grey.png", count)) for count in (1, 3, 4)] == [1, 3, 4]
    Image.fromarray(RGB).save(tmp_path / "colour.png")
    for reader in (read_volume, read_labels):
        with pytest.raises(GumpError, match="it is in colour"):
            reader(tmp_path / "colour.png")


def test_read_labels_returns_palette_indices(tmp_path):
    mask = Image.fromarray(LABELS)
    mask.putpalette(RNG.integers(0, 255, 768).tolist())
    mask.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_labels(tmp_path / "a.png").voxels[..., 0].T, LABELS)


def save_indexed(path, indices, colours, **options):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.ravel(colours).tolist())
    image.save(path, **options)
    return path


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
def test_palette_with_white_before_black_is_rejected(tmp_path, suffix):
    usual = save_indexed(tmp_path / f"a{suffix}", LABELS > 0, [BLACK, WHITE])
    np.testing.assert_array_equal(stack_channels([read_labels(usual)])[..., 0], LABELS > 0)
    with pytest.raises(GumpError, match=rf"b{suffix}: its palette has a lighter grey before a darker one"):
        read_labels(save_indexed(tmp_path / f"b{suffix}", LABELS == 0, [WHITE, BLACK]))


def test_colour_palette_with_black_last_is_rejected(tmp_path):
    save_indexed(tmp_path / "a.png", LABELS == 0, [(255, 0, 0), BLACK])
    with pytest.raises(GumpError, match="a colour at index 0 and black at another"):
        read_labels(tmp_path / "a.png")


def test_import_rejects_mask_whose_palette_differs_from_the_others(tmp_path):
    for directory in ("images", "masks"):
        (tmp_path / "source" / directory).mkdir(parents=True)
    for name, step in (("a", 1), ("b", -1), ("c", 1)):
        Image.fromarray(RGB).save(tmp_path / f"source/images/{name}.png")
        colours = [BLACK, *[(255, 0, 0), (0, 255, 0)][::step]]
        save_indexed(tmp_path / f"source/masks/{name}.png", RGB[..., 2] % 3, colours)
    text = run_gump(tmp_path, "import", tmp_path / "source", "-d", 1, "--labels", "red=1,green=2", expect=1)
    assert [f"{name}.png: its palette has" in " ".join(text.split()) for name in "abc"] == [False, True, False]


def test_inverting_lookup_table_in_png_keeps_indices(tmp_path):
    file = save_indexed(tmp_path / "a.png", (LABELS > 0) * 255, np.repeat(np.arange(255, -1, -1), 3))
    np.testing.assert_array_equal(read_labels(file).voxels[..., 0].T, (LABELS > 0) * 255)


def test_find_palette_conflicts_names_masks_that_renumber_a_colour(tmp_path):
    red, green, blue, indices = (255, 0, 0), (0, 255, 0), (0, 0, 255), np.arange(12).reshape(3, 4) % 3
    consistent = [
        save_indexed(tmp_path / "a.png", indices, [BLACK, red, green]),
        save_indexed(tmp_path / "b.tif", indices, [BLACK, red, green]),
        save_indexed(tmp_path / "other_colour.png", indices, [BLACK, red, blue]),
        save_indexed(tmp_path / "repeated_colour.png", indices + (indices == 2), [BLACK, red, green, red]),
    ]
    swapped = save_indexed(tmp_path / "swapped.png", indices, [BLACK, green, red])
    compacted = save_indexed(tmp_path / "compacted.bmp", indices == 2, [BLACK, green])
    assert not find_palette_conflicts(consistent)
    conflicts = find_palette_conflicts([*consistent, consistent[0].copy(tmp_path / "c.png"), swapped, compacted])
    assert set(conflicts) == {swapped, compacted}
    assert "#00ff00 at index 1, but a.png has it at index 2" in conflicts[compacted]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("band_count", [2, 4])
def test_transparent_pixels_of_mask_are_background(tmp_path, suffix, band_count):
    def read_mask(grey, alpha):
        pixels = np.dstack([np.broadcast_to(band, LABELS.shape) for band in (*[grey] * (band_count - 1), alpha)])
        Image.fromarray(np.uint8(pixels)).save(tmp_path / f"a{suffix}")
        return read_labels(tmp_path / f"a{suffix}").voxels[..., 0].T

    opaque_on_structure = (LABELS > 0) * 255
    np.testing.assert_array_equal(read_mask(255, opaque_on_structure), opaque_on_structure)
    assert not read_mask(255, 0).any()
    for alpha in (255, 0, opaque_on_structure, opaque_on_structure // 2):
        np.testing.assert_array_equal(read_mask(LABELS, alpha), LABELS)
    with pytest.raises(GumpError, match="black on a transparent ground"):
        read_mask(0, opaque_on_structure)
    with pytest.raises(GumpError, match="only in its alpha channel"):
        read_mask(255, LABELS + 1)


def test_transparency_chunk_of_mask_is_honoured(tmp_path):
    Image.fromarray(np.where(LABELS, LABELS, 255)).save(tmp_path / "a.png", transparency=255)
    for file in (tmp_path / "a.png", save_indexed(tmp_path / "b.png", LABELS, [WHITE] * 8, transparency=0)):
        np.testing.assert_array_equal(read_labels(file).voxels[..., 0].T, LABELS)
    with pytest.raises(GumpError, match="makes index 1 transparent"):
        read_labels(save_indexed(tmp_path / "c.png", LABELS == 0, [WHITE] * 2, transparency=1))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_image_is_read_as_its_exif_orientation_displays_it(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(tmp_path / f"a{suffix}", exif=exif)
    channels = read_channels(tmp_path / f"a{suffix}")
    with Image.open(tmp_path / f"a{suffix}") as image:
        displayed = np.asarray(ImageOps.exif_transpose(image))
    assert displayed.shape[:2] == (LABELS.shape if orientation < 5 else LABELS.T.shape)
    np.testing.assert_array_equal(stack_channels(channels), displayed)
    save_image_2d(channels[0], tmp_path / "mask.png")
    with Image.open(tmp_path / "mask.png") as mask:
        np.testing.assert_array_equal(ImageOps.exif_transpose(mask), displayed[..., 0])


@pytest.mark.parametrize(("suffix", "stores_text"), [(".png", True), (".tif", True), (".bmp", False)])
@pytest.mark.parametrize("text", [None, "a", '{"names": ["仙骨"]}' * 500], ids=["none", "short", "long"])
def test_text_is_stored_in_mask(tmp_path, suffix, stores_text, text):
    save_image_2d(make_volume(LABELS.T[..., None]), tmp_path / f"a{suffix}", text)
    assert read_image_text(tmp_path / f"a{suffix}") == (text if stores_text else None)
    np.testing.assert_array_equal(read_labels(tmp_path / f"a{suffix}").voxels[..., 0].T, LABELS)


def test_animated_and_truncated_images_are_rejected(tmp_path):
    Image.fromarray(LABELS).save(tmp_path / "a.png", save_all=True, append_images=[Image.fromarray(LABELS + 1)])
    Image.fromarray(RGB).save(tmp_path / "b.png")
    (tmp_path / "b.png").write_bytes((tmp_path / "b.png").read_bytes()[:999])
    for name, cause in (("a.png", "2 frames"), ("b.png", "truncated")):
        with pytest.raises(GumpError, match=cause):
            read_channels(tmp_path / name)


def test_2d_pipeline_writes_masks_in_input_format(tmp_path):
    """The model trains for only a few steps, so a user box determines the position of the mask."""
    source, names = tmp_path / "source", ("a.png", "b.tif")
    for subdirectory, pixels in (("images", RGB), ("labels", LABELS)):
        (source / subdirectory).mkdir(parents=True)
        for shift, name in enumerate(names):
            Image.fromarray(np.roll(pixels, shift, 0)).save(source / subdirectory / name)
    run_gump(tmp_path, "import", source, "-d", 1, "--name", "Phantoms", "--labels", "spot=7")
    metadata = load_json(tmp_path / "raw/Dataset001_Phantoms/dataset.json")
    assert (len(metadata["channel_names"]), metadata["file_ending"]) == (3, ".png")
    plan_short_training(tmp_path, steps_per_epoch=1)
    run_gump(tmp_path, "train", "-d", 1, "-f", "all")
    case = {"slice_axis": 2, "unlisted": "absent", "boxes": [{"label": "spot", "slices": 0, "box": [30, 5, 49, 19]}]}
    write_json(tmp_path / "boxes.json", {"coordinates": "voxel", "cases": {"a": case, "b": case}})
    output_directory = tmp_path / "out"
    run_gump(
        tmp_path,
        "predict",
        "-i",
        source / "images",
        "-o",
        output_directory,
        "--boxes",
        tmp_path / "boxes.json",
        "--preview",
    )
    assert sorted(file.name for file in output_directory.glob("[ab].*")) == ["a.png", "a.preview.png", "b.png", "b.tif"]
    mask = np.asarray(Image.open(output_directory / "a.png"))
    assert (mask.shape, mask[12, 40], mask[30, 10]) == (LABELS.shape, 7, 0)
    result = load_model(tmp_path / "results/Dataset001_Phantoms").segment(source / "images/a.png", boxes=case)
    np.testing.assert_array_equal(result.mask[..., 0].T, mask)
    run_gump(tmp_path, "evaluate", "-r", source / "labels", "-p", output_directory, "-d", 1)
    summary = json.loads((output_directory / "summary.json").read_text())
    assert len(summary["metric_per_case"]) == 2
    assert summary["mean"]["7"]["Dice"] > 0.6
