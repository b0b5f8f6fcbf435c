"""Datasets at microscopic scales, TIFF stacks, and the normalization that a channel's name selects."""

import nibabel
import numpy as np
import pytest
import tifffile
from helpers import (
    change_voxels,
    edit_json,
    get_plans_file,
    load_json,
    make_dataset,
    make_volume,
    plan_short_training,
    read_csv_rows,
    run_gump,
)

from gumpnet.api import load_model
from gumpnet.config.plans import Plans
from gumpnet.data.phantoms import create_pelvis_phantom
from gumpnet.errors import GumpError
from gumpnet.files import read_json, write_json
from gumpnet.imaging.io.reader import read_labels
from gumpnet.preprocessing.scan import PreprocessedScan, to_unit_range

PLAN = ("plan_and_preprocess", "-d", 1)
SHAPE = (48, 48, 12)


def scale_geometry(files, factor):
    for file in list(files):
        image = nibabel.load(file)
        nibabel.save(nibabel.Nifti1Image(np.asarray(image.dataobj), np.diag([*[factor] * 3, 1]) @ image.affine), file)


def plan_configuration(root):
    run_gump(root, *PLAN)
    return read_json(get_plans_file(root), Plans).configurations["auto"]


def list_values_in_units(content, factor, key=""):
    """Return the numbers in `content`, with lengths divided by `factor` and volumes by its cube."""
    if isinstance(content, dict):
        return [value for name, entry in content.items() for value in list_values_in_units(entry, factor, name)]
    if isinstance(content, list | tuple):
        return [value for entry in content for value in list_values_in_units(entry, factor, key)]
    return [content / factor ** {"_mm": 1, "_ml": 3}.get(key[-3:], 0)] if isinstance(content, int | float) else []


@pytest.mark.parametrize("factor", [1e-3, 1e-5])
def test_plans_scale_with_the_voxels(tmp_path, factor):
    raw = make_dataset(tmp_path, 2, shape=SHAPE)
    clinical = plan_configuration(tmp_path).model_dump()
    scale_geometry(raw.rglob("*.nii.gz"), factor)
    micro = plan_configuration(tmp_path).model_dump()
    assert [plan["augmentation"].pop("metal_rate") for plan in (clinical, micro)] == [0.1, 0]
    assert list_values_in_units(micro, factor) == pytest.approx(list_values_in_units(clinical, 1), rel=0.02)


def test_case_in_another_unit_than_its_dataset_is_rejected(tmp_path):
    scale_geometry(make_dataset(tmp_path, 3, shape=SHAPE).rglob("case1*"), 1e-3)
    text = " ".join(run_gump(tmp_path, *PLAN, expect=1).split())
    assert "case1_0000.nii.gz: its pixels are 0.008 mm, but the dataset's median is 8 mm" in text
    assert "case0" not in text


@pytest.mark.parametrize("spacing_mm", [(0.0008, 0.0008, 0.001), (0.008, 0.008, 0.02), (0.8, 0.8, 0.003)])
def test_scan_in_another_unit_than_its_model_is_rejected(spacing_mm):
    with pytest.raises(GumpError, match="Correct the spacing or its unit"):
        load_model("pelvis").segment(create_pelvis_phantom(0, SHAPE)[0].voxels, np.diag([*spacing_mm, 1]))


def test_microscopic_tiff_stacks_are_imported_trained_predicted_and_evaluated(tmp_path):
    """The model trains for only a few steps, so a user box determines the position of the mask."""
    source, output_directory = tmp_path / "source", tmp_path / "out"
    labels = np.zeros((6, 40, 56), np.uint8)
    labels[1:5, 5:20, 30:50] = 1
    pixels = np.uint16(np.random.default_rng(0).integers(0, 50, labels.shape) + labels * 200)
    for offset, name in enumerate("ab"):
        write_json(source / f"images/{name}.json", {"spacing": [0.002, 0.0005, 0.0005]})
        tifffile.imwrite(source / f"images/{name}.tif", pixels + offset)
        (source / "labels").mkdir(exist_ok=True)
        tifffile.imwrite(source / f"labels/{name}.tif", labels)
    run_gump(tmp_path, "import", source, "-d", 1, "--name", "Phantoms", "--labels", "cell=1")
    plan_short_training(tmp_path, steps_per_epoch=1)
    assert read_json(get_plans_file(tmp_path), Plans).configurations["auto"].levelset.frame.spacing_mm == 0.0005
    run_gump(tmp_path, "train", "-d", 1, "-f", "all")
    boxes = [{"label": "cell", "slices": [1, 4], "box": [30, 5, 49, 19]}]
    case = {"slice_axis": 2, "unlisted": "absent", "boxes": boxes}
    write_json(tmp_path / "boxes.json", {"coordinates": "voxel", "cases": {"a": case, "b": case}})
    run_gump(tmp_path, "predict", "-i", source / "images", "-o", output_directory, "--boxes", tmp_path / "boxes.json")
    mask = tifffile.imread(output_directory / "a.tif")
    assert (mask.shape, mask[2, 12, 40], mask[2, 30, 10]) == (labels.shape, 1, 0)
    assert read_labels(output_directory / "a.tif").grid.spacing_mm == pytest.approx([0.0005, 0.0005, 0.002])
    volume_ml = float(read_csv_rows(output_directory / "measurements.csv")[0]["volume_ml"])
    assert volume_ml == pytest.approx(mask.sum() * 5e-13, rel=1e-4, abs=0)
    run_gump(tmp_path, "evaluate", "-r", tmp_path / "raw/Dataset001_Phantoms/labelsTr", "-p", output_directory, "-d", 1)
    scores = load_json(output_directory / "summary.json")["mean"]["1"]
    assert scores["Dice"] > 0.6
    assert scores["HD"] < 0.01


def plan_channel(root, name, change):
    raw = make_dataset(root, 1, shape=SHAPE)
    change_voxels(raw / "imagesTr/case0_0000.nii.gz", change)
    with edit_json(raw / "dataset.json") as metadata:
        metadata["channel_names"] = {"0": name}
    configuration = plan_configuration(root)

    def normalize_voxels(voxels):
        frame = configuration.levelset.frame
        scan = PreprocessedScan([make_volume(voxels, [frame.spacing_mm] * 3)], configuration, frame)
        return np.unique(to_unit_range(scan.get_preprocessed_slice(0)[0][scan.transform.content.index]))

    return normalize_voxels


def test_rgb_to_0_1_divides_by_255_and_rejects_other_ranges(tmp_path):
    normalize_voxels = plan_channel(tmp_path, "RGB_to_0_1", lambda voxels: np.uint8((voxels / 5).clip(0, 255)))
    dark = np.resize(np.uint8([10, 51, 102]), (30, 30, 1))
    for voxels in (dark, np.float32(dark)):
        assert normalize_voxels(voxels) == pytest.approx([10 / 255, 0.2, 0.4], abs=1e-4)
    with pytest.raises(GumpError, match="from 1000 to 10200, but a channel named rgb_to_0_1"):
        normalize_voxels(dark * np.uint16(100))


def test_rescale_to_0_1_uses_the_extremes_of_each_scan(tmp_path):
    voxels = np.full((128, 128, 128), 300, np.float32)
    voxels[0, 0, 64], voxels[2, 2, 64], voxels[4, 4, 64] = 100, 900, np.nan
    assert plan_channel(tmp_path, "rescale_to_0_1", np.abs)(voxels) == pytest.approx([0.25], abs=1e-4)


def test_pet_channel_named_ct_is_rejected_with_a_remedy_that_works(tmp_path):
    raw = make_dataset(tmp_path, 1, shape=SHAPE)
    pet = (raw / "imagesTr/case0_0000.nii.gz").copy(raw / "imagesTr/case0_0001.nii.gz")
    change_voxels(pet, lambda voxels: np.float32(voxels.clip(0) / 100))
    with edit_json(raw / "dataset.json") as metadata:
        metadata["channel_names"] = {"0": "CT", "1": "CT"}
    text = " ".join(run_gump(tmp_path, *PLAN, expect=1).split())
    assert "channel 1 of the scan is not in Hounsfield units" in text
    assert "rename the channel to noNorm" in text
    with edit_json(raw / "dataset.json") as metadata:
        metadata["channel_names"]["1"] = "noNorm"
    assert plan_configuration(tmp_path).is_ct == [True, False]
