"""Outputs of masks with small parts, very many components, very many pixels, or a resampled grid."""

import io
import itertools
import re
import tracemalloc

import numpy as np
import pytest
from dicom_files import write_series
from helpers import make_volume, read_voxels, run_gump
from PIL import Image

from gumpnet.data.labels import Labels
from gumpnet.export.case_report import describe_grids
from gumpnet.export.colours import get_class_rgb
from gumpnet.export.figures import render_preview_png
from gumpnet.export.report_panels import render_disagreement_panels
from gumpnet.imaging.components import label_components
from gumpnet.imaging.io.cases import discover_cases
from gumpnet.imaging.io.nifti import save_nifti


def convert_mask(tmp_path, mask, *options, spacing_mm=(1, 1, 1), expect=0):
    for directory in ("in", "masks"):
        save_nifti(make_volume(np.uint8(mask), spacing_mm), tmp_path / directory / "a.nii.gz")
    paths = ("-i", tmp_path / "in", "--masks", tmp_path / "masks", "-o", tmp_path / "out")
    return run_gump(tmp_path, "convert", *paths, *options, expect=expect)


@pytest.mark.parametrize("thickness_mm", [1, 2])
def test_printable_mesh_lists_omitted_parts(tmp_path, thickness_mm):
    mask = np.zeros((30, 30, 20), bool)
    mask[2:14, 2:14, 2:14] = mask[20:28, 2:10, 2:10] = True
    mask[5:11, 5:11, 5:11], mask[7:9, 7:9, 7:9] = False, True  # Filling the cavity keeps this island.
    mask[20:23, 20:23, 4:7] = mask[25, 25, 15] = True
    text = convert_mask(tmp_path, mask, "--printable", "--report", spacing_mm=(1, 1, thickness_mm))
    expected = (
        f"omits 2 small parts of {0.028 * thickness_mm:g} mL in total, with centres in LPS mm: "
        f"{0.027 * thickness_mm:g} mL at (-21.0, -21.0, {5 * thickness_mm}.0); {0.001 * thickness_mm:g} mL at"
    )
    assert expected in text
    assert expected in (tmp_path / "out/a.html").read_text("utf-8")
    assert "omits" not in convert_mask(tmp_path, mask, "--mesh", spacing_mm=(1, 1, thickness_mm))


def test_label_components_counts_densest_lattice_of_any_shape():
    for shape in itertools.product(range(1, 7), repeat=3):
        mask = np.zeros(shape, bool)
        mask[::2, ::2, ::2] = True
        assert label_components(mask)[1] == mask.sum()


def test_too_many_components_name_limit_and_keep_mask_and_report(tmp_path):
    mask = np.zeros((1024, 512, 1), bool)
    mask[::2, ::2] = True
    text = convert_mask(tmp_path, mask, "--pieces", "--report", expect=1)
    assert re.search("mask was written.* 131,072 connected components.* at most 65,535", text)
    np.testing.assert_array_equal(read_voxels(tmp_path / "out/a.nii.gz"), mask)
    assert "at most 65,535" in (tmp_path / "out/a.html").read_text("utf-8")


def test_figures_of_large_image_need_few_bytes_per_pixel_and_show_single_pixels():
    mask = np.zeros((6500, 6500, 1), np.uint8, order="F")
    mask[100:3000, 100:6400], mask[6301, 3001] = 1, 2
    image, labels = make_volume(mask), Labels.from_values([1, 2])
    tracemalloc.start()
    try:
        preview = render_preview_png(image, mask, (0, 2), labels)
        render_disagreement_panels(None, image, np.zeros_like(mask), labels)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * mask.size  # One float64 copy.
    pixels = np.asarray(Image.open(io.BytesIO(preview)).convert("RGB"), int)[:-50]
    assert np.abs(pixels - get_class_rgb(1)).max(axis=-1).min() < 60


def test_uneven_series_is_described_with_both_grids(tmp_path):
    write_series(tmp_path / "ct", np.zeros((9, 6, 8), int), [0, 1, 2, 3, 4, 7, 10, 13, 16], (0.5, 0.5))
    (case,), _ = discover_cases(tmp_path / "ct", 1)
    descriptions = {
        heading: text.replace("\N{MULTIPLICATION SIGN}", "x")
        for heading, text in describe_grids(case.read_channels()[0].grid).items()
    }
    assert descriptions["Scan"] == "9 slices of 8 x 6 pixels of 0.50 x 0.50 mm, 1.00 to 3.00 mm apart"
    assert descriptions["Mask"].startswith("8 x 6 x 17 voxels of 0.50 x 0.50 x 1.00 mm")


def test_report_of_png_gives_area_in_pixels(tmp_path):
    for directory in ("in", "masks"):
        (tmp_path / directory).mkdir()
        Image.fromarray(np.pad(np.ones((30, 40), np.uint8), 5)).save(tmp_path / directory / "a.png")
    paths = ("-i", tmp_path / "in", "--masks", tmp_path / "masks", "-o", tmp_path / "out")
    run_gump(tmp_path, "convert", *paths, "--report")
    page = (tmp_path / "out/a.html").read_text("utf-8")
    assert '"Area, px">1,200<' in page
    assert not re.search(r"[ ,](mm|mL)\b", page)
