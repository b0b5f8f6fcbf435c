"""Reports and previews with many classes and long or Japanese names, on a phone and on paper."""

import io
import os
import re
import shutil

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from helpers import make_volume
from matplotlib import font_manager
from PIL import Image
from playwright.sync_api import sync_playwright
from pypdf import PdfReader

from gumpnet import api
from gumpnet.data.labels import LabelClass, Labels
from gumpnet.export.figure_text import FontSelection
from gumpnet.export.figures import render_preview_png
from gumpnet.imaging.io.nifti import save_nifti

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
LONG_NAME = "gluteus_medius_and_minimus_including_the_tendinous_insertion_on_the_femur_part"
NAMES = [f"{LONG_NAME}_a", f"{LONG_NAME}_b", "仙骨", "x" * 80, "lumbar_spine", *(f"vertebra_{n}" for n in range(6))]
# Words of up to 12 letters that wrap, and the smallest font in points.
MEASURE_TEXT_JS = """() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
    const broken = [], sizes = [];
    for (let node; (node = walker.nextNode()); ) {
        for (const word of node.data.matchAll(/(?<![a-z])[a-z]{2,12}(?![a-z])/gi)) {
            range.setStart(node, word.index);
            range.setEnd(node, word.index + word[0].length);
            if (range.getClientRects().length > 1) broken.push(word[0]);
            sizes.push(parseFloat(getComputedStyle(node.parentElement).fontSize) * 0.75);
        }
    }
    return [broken, Math.min(...sizes), document.documentElement.scrollWidth];
}"""


def make_stripes():
    mask = np.zeros((26, 12, 1), np.uint8)
    mask[2:-2, 2:-2] = np.arange(1, 12).repeat(2)[:, None, None]
    return mask


def make_labels(names):
    return Labels(classes=tuple(LabelClass(name=name, values=(value,)) for value, name in enumerate(names, 1)))


@pytest.mark.skipif(not CHROMIUM and "GUMP_TEST_BROWSER" not in os.environ, reason="Chromium is not on PATH")
def test_reports_are_legible_on_phone_and_paper(tmp_path):
    mask = make_stripes()
    mask[:, 5] = 0
    for directory, voxels in (("in", mask), ("masks", mask), ("predicted", np.roll(mask, 1, 1))):
        save_nifti(make_volume(voxels), tmp_path / directory / "case_7.nii.gz")
    labels = ",".join(f"{name}={value}" for value, name in enumerate(NAMES, 1))
    outputs = api.Outputs(report=True, pieces=True)
    api.convert(tmp_path / "in", tmp_path / "masks", tmp_path / "out", labels=labels, outputs=outputs)
    api.evaluate(tmp_path / "masks", tmp_path / "predicted", labels=labels, against=tmp_path / "masks")
    headers = {
        "out/case_7.html": ("Segmentation of case_7", "Draft, not approved"),
        "predicted/report/report.html": ("Evaluation of predicted", "1 case"),
    }
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        page = browser.new_page()
        for file, header in headers.items():
            page.goto((tmp_path / file).as_uri())
            assert all(name in page.inner_text("main") for name in NAMES)
            for media, width_px in (("screen", 360), ("screen", 720), ("print", 688)):  # A4 less its margins.
                page.emulate_media(media=media)
                page.set_viewport_size({"width": width_px, "height": 800})
                broken_words, min_font_pt, content_width_px = page.evaluate(MEASURE_TEXT_JS)
                assert (broken_words, content_width_px) == ([], width_px)
                assert min_font_pt >= 8
            sheets = [
                " ".join(p.extract_text().split())
                for p in PdfReader(io.BytesIO(page.pdf(width="210mm", height="130mm"))).pages
            ]
            assert len(sheets) > 2
            for number, text in enumerate(sheets, 1):
                assert all(part in text for part in (*header, page.text_content("time"), f"Page {number} of"))
                assert "Centre, LPS" in text or not re.search(r"\d; -?\d", text)  # Rows of components have headings.


def write_font(file, characters):
    pen, builder, glyph_names = TTGlyphPen(None), FontBuilder(1000), [".notdef", "triangle"]
    pen.moveTo((0, 0))
    pen.lineTo((400, 800))
    pen.lineTo((800, 0))
    pen.closePath()
    builder.setupGlyphOrder(glyph_names)
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    builder.setupGlyf(dict.fromkeys(glyph_names, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(glyph_names, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(file)
    return str(file)


def render_preview(names):
    mask = make_stripes() * (make_stripes() <= len(names))
    return np.asarray(Image.open(io.BytesIO(render_preview_png(make_volume(mask), mask, (0, 11), make_labels(names)))))


@pytest.mark.filterwarnings("error:Glyph")
def test_preview_uses_installed_font_or_label_value_for_missing_glyphs(tmp_path, monkeypatch):
    (tmp_path / "damaged.ttf").write_bytes(b"no font")
    files = [str(tmp_path / "damaged.ttf")]
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: files)
    substituted = render_preview(["label value 1"])
    np.testing.assert_array_equal(render_preview(["仙骨"]), substituted)
    files.append(write_font(tmp_path / "triangles.ttf", "仙骨"))
    assert FontSelection.from_texts(["仙骨 1"]) == (["DejaVu Sans", "Triangles"], set())
    assert not np.array_equal(render_preview(["仙骨"]), substituted)


def test_preview_legend_fits_long_names():
    pixels = render_preview([f"left_{LONG_NAME}", f"right_{LONG_NAME}", "W" * 120, "a", "b"])
    assert not pixels[:, [0, 1, -2, -1], :3].any()
    assert not pixels[-2:, :, :3].any()
