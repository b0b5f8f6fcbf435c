"""The printed table, and the comparison of two directories of predictions."""

import re

import numpy as np
import pytest
from helpers import load_json, make_volume, read_csv_rows, run_gump
from PIL import Image

from gumpnet import api
from gumpnet.imaging.io.nifti import save_nifti


def write_masks(directory, masks, spacing_mm=(1, 1, 1)):
    for index, mask in enumerate(masks):
        save_nifti(make_volume(np.uint8(mask), spacing_mm), directory / f"case{index}.nii.gz")
    return directory


def make_bars(*lengths):
    """Return a mask with a bar of each of `lengths`, whose values count from 1."""
    mask = np.zeros((12, 9, 4), np.uint8)
    for index, length in enumerate(lengths):
        mask[:length, 3 * index : 3 * index + 2, 1:3] = index + 1
    return mask


def read_comparison(directory):
    return {(row["class"], row["measure"]): row for row in read_csv_rows(directory / "report/comparison.csv")}


def test_png_distances_are_those_of_outlines_in_pixels(tmp_path):
    rows, columns = np.indices((400, 400))
    for name, centre in (("reference", 200), ("predicted", 205)):
        Image.fromarray(np.uint8(np.hypot(rows - 200, columns - centre) <= 150)).save(tmp_path / f"{name}.png")
    text = run_gump(
        tmp_path, "evaluate", "-r", tmp_path / "reference.png", "-p", tmp_path / "predicted.png", "--report"
    )
    assert re.search(r"HD95 px +ASSD px *\n.* 5\.00 +5\.00 +3\.04", text)
    assert load_json(tmp_path / "summary.json")["distance_unit"] == "px"
    page = (tmp_path / "report/report.html").read_text("utf-8")
    assert "HD95, px" in page
    assert not re.search(r"[ ,](mm|mL)\b", page)


def test_per_slice_table_is_printed_only_on_request(tmp_path):
    references = write_masks(tmp_path / "reference", [make_bars(8, 4), make_bars(8, 0), make_bars(8, 0)], [1e-3] * 3)
    predictions = write_masks(tmp_path / "predicted", [make_bars(6, 0), make_bars(6, 2), make_bars(6, 0)], [1e-3] * 3)
    text = run_gump(tmp_path, "evaluate", "-r", references, "-p", predictions)
    headings, first, second = (line.split() for line in text.splitlines()[-3:])
    assert (headings[1], headings[-2:]) == ("Cases", ["Missed", "Spurious"])
    assert (first[1], first[4], first[-2:], second[1], second[-2:]) == ("3", "0.002", ["0", "0"], "2", ["1", "1"])
    assert "Per slice" not in text
    assert "Per slice" in run_gump(tmp_path, "evaluate", "-r", references, "-p", predictions, "--per-slice")


@pytest.mark.parametrize("is_swapped", [False, True])
def test_comparison_counts_false_positives(tmp_path, is_swapped):
    # The first directory is slightly better where the class exists, and invents it in the other six cases.
    references = write_masks(tmp_path / "reference", [make_bars(9, 10)] * 6 + [make_bars(9)] * 6 + [make_bars()])
    worse = write_masks(tmp_path / "worse", [make_bars(9, 10)] * 6 + [make_bars(9, 5, 2)] * 6 + [make_bars()])
    better = write_masks(tmp_path / "better", [make_bars(9, 9)] * 6 + [make_bars(9)] * 6 + [make_bars()])
    first, second = (better, worse) if is_swapped else (worse, better)
    run_gump(tmp_path, "evaluate", "-r", references, "-p", first, "--against", second)
    rows, order = read_comparison(first), ("second", "first") if is_swapped else ("first", "second")
    assert [float(rows["2", "Dice"][key]) for key in ("cases", *order)] == pytest.approx([12, 0.5, 37 / 38], 1e-5)
    assert [float(rows["2", "HD95"][key]) for key in order] == pytest.approx([np.sqrt(241) / 2, 0.5], 1e-5)
    # No reference has class 3, and only one directory does.
    assert [float(rows["3", "Dice"][key]) for key in ("cases", *order)] == [6, 0, 1]
    assert (float(rows["mean of classes", "Dice"]["difference"]) > 0) == is_swapped
    comparison = (first / "report/report.html").read_text("utf-8").partition("<h2>Against")[2].partition("<h2>")[0]
    assert re.findall(r'"Cases">(\d+)<', comparison) == ["12"] * 8 + ["6"] * 4 + ["12"] * 4


def test_equal_directory_names_and_reserved_class_name_are_told_apart(tmp_path):
    references = write_masks(tmp_path / "reference", [make_bars(9, 9)] * 2)
    first = write_masks(tmp_path / "gump/fold/pred", [make_bars(9, 3)] * 2)
    second = write_masks(tmp_path / "nnunet/fold/pred", [make_bars(3, 3)] * 2)
    summary = api.evaluate(references, first, labels="mean of classes=1,other=2", against=second).summary
    assert {name: estimates["Dice"].value for name, estimates in summary.items()} == pytest.approx(
        {"mean of classes": 1, "other": 0.5, "mean of classes (overall)": 0.75}
    )
    rows = read_comparison(first)
    assert [float(rows[name, "Dice"]["difference"]) for name in summary] == [0.5, 0, 0.25]
    page = (first / "report/report.html").read_text("utf-8")
    assert all(f">{title}</th>" in page.replace("<wbr>", "") for title in ("gump/fold/pred", "nnunet/fold/pred"))
    assert str(tmp_path) not in page
