"""Every command pairs masks with scans, matches their classes and checks their sides in the same way."""

import shutil

import numpy as np
import pydicom
import pytest
from dicom_files import write_series
from helpers import load_json, make_volume, read_csv_rows, read_voxels, run_gump
from PIL import Image
from reviewing import ReviewClient

from gumpnet.data.class_names import match_names
from gumpnet.data.label_maps import LabelMap
from gumpnet.data.mask_metadata import Approval, MaskMetadata, save_labelled_mask
from gumpnet.imaging.io.nifti import save_nifti

MASK = np.zeros((12, 10, 4), np.uint8)
MASK[1:4, 2:6], MASK[7:11, 2:6] = 1, 2  # In RAS, the value 1 is on the patient's left.


def write_volumes(root, **voxels_by_path):
    for path, voxels in voxels_by_path.items():
        save_nifti(make_volume(np.uint8(voxels)), root / f"{path}.nii.gz")


def write_image(path, pixels):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.uint8(pixels)).save(path)


def write_dicom_mask(root, patient, voxels, labels, kind="rtstruct", name="RS.dcm"):
    """Write a series to `root / "source" / patient` if there is none, and beside it `voxels` as a DICOM mask."""
    directory, staging = root / "source" / patient, root / "staging"
    if not directory.exists():
        write_series(directory, MASK.T.astype(int) * 100, range(4), (1, 1))
    save_nifti(make_volume(np.uint8(voxels), (-1, -1, 1)), staging / "mask.nii.gz")
    arguments = ("-i", directory, "--masks", staging / "mask.nii.gz", "-o", staging / "out", "--labels", labels)
    run_gump(root, "convert", *arguments, "--rtstruct" if kind == "rtstruct" else "--dicom-seg")
    file = shutil.move(next(staging.glob("out/*.dcm")), directory / name)
    shutil.rmtree(staging)
    return file


def run_convert(root, scans, masks, *options, expect=0):
    arguments = ("-i", root / scans, "--masks", root / masks, "-o", root / "out")
    return run_gump(root, "convert", *arguments, *options, expect=expect)


def run_evaluate(root, references, predictions, *options, expect=0):
    return run_gump(root, "evaluate", "-r", root / references, "-p", root / predictions, *options, expect=expect)


def read_volumes_mm3(root):
    rows = read_csv_rows(root / "out/measurements.csv")
    return [(row["class"], int(row["value"]), round(1000 * float(row["volume_ml"]))) for row in rows]


def read_dataset(root):
    (dataset,) = root.glob("raw/Dataset*")
    return load_json(dataset / "dataset.json"), sorted(dataset.glob("labelsTr/*"))


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (["Left Hip", "hip_r"], ["hip_right", "left-hip"], {"Left Hip": "left-hip", "hip_r": "hip_right"}),
        (["Lung-GTV", "Lung_GTV"], ["Lung_GTV"], {"Lung_GTV": "Lung_GTV"}),
        (["lung gtv"], ["Lung-GTV", "Lung_GTV"], {}),
        (["PTV+5"], ["PTV-5"], {}),
    ],
)
def test_match_names_is_one_to_one(source, target, expected):
    assert match_names(source, target) == expected


def test_swapped_sides_are_rejected_by_every_command(tmp_path):
    write_volumes(tmp_path, **{"in/a": MASK, "masks/a": MASK})
    labels, message = ("--labels", "right_hip=1,left_hip=2"), "lies on the patient's right"
    assert message in run_convert(tmp_path, "in", "masks", *labels, expect=1)
    assert not list(tmp_path.glob("out/a*"))
    assert message in run_evaluate(tmp_path, "masks", "in", *labels, expect=1)
    shutil.copy(tmp_path / "masks/a.nii.gz", tmp_path / "out")
    assert message in ReviewClient(tmp_path, labels=labels[1]).get("cases/0/overview", 409)
    write_volumes(tmp_path, **{"masks/a": (3 - MASK) % 3})
    assert f'in the prediction, "left_hip" {message}' in run_evaluate(tmp_path, "masks", "in", *labels)


def test_structure_sets_share_one_numbering_and_keep_their_names(tmp_path):
    write_dicom_mask(tmp_path, "p1", MASK, "Bladder=1,Rectum=2")
    write_dicom_mask(tmp_path, "p2", (3 - MASK) % 3, "rectum=1,bladder=2")
    run_convert(tmp_path, "source", "source")
    assert read_volumes_mm3(tmp_path) == [("Bladder", 1, 48), ("Rectum", 2, 64)] * 2
    run_gump(
        tmp_path, "import", tmp_path / "source", "--masks", tmp_path / "out", "-d", 1, "--labels", "Rectum=1,Bladder=2"
    )
    assert [np.bincount(read_voxels(file).ravel())[1:].tolist() for file in read_dataset(tmp_path)[1]] == [[64, 48]] * 2


@pytest.mark.parametrize("labels", ["Bladder=1,Rectum=2", "Bladder=1"], ids=["empty", "omitted"])
def test_structure_without_contours_is_unlabelled(tmp_path, labels):
    write_dicom_mask(tmp_path, "p1", MASK, "Bladder=1,Rectum=2")
    write_dicom_mask(tmp_path, "p2", MASK == 1, labels)
    assert "Rectum in p2" in run_gump(tmp_path, "import", tmp_path / "source", "-d", 1)
    assert list(read_dataset(tmp_path)[0]["unlabelled_classes"].values()) == [["Rectum"]]
    assert "not measured: Rectum" in run_convert(tmp_path, "source", "source")
    for file in tmp_path.glob("out/*.nii.gz"):
        save_nifti(make_volume(MASK, (-1, -1, 1)), tmp_path / "predicted" / file.name)
    assert "unlabelled in its reference: Rectum" in run_evaluate(tmp_path, "out", "predicted")
    assert load_json(tmp_path / "predicted/summary.json")["mean"]["2"]["Dice"] == 1


def test_names_that_differ_in_separator_stay_apart(tmp_path):
    write_dicom_mask(tmp_path, "p1", MASK, "Lung-GTV=1,Lung_GTV=2")
    run_convert(tmp_path, "source", "source")
    assert read_volumes_mm3(tmp_path) == [("Lung-GTV", 1, 48), ("Lung_GTV", 2, 64)]
    run_convert(tmp_path, "source", "source", "--structures", "Lung_GTV")
    assert read_volumes_mm3(tmp_path) == [("Lung_GTV", 1, 64)]


def test_dicom_masks_with_distinct_structures_are_one_mask(tmp_path):
    for value, name in enumerate(("Bladder", "Rectum"), 1):
        write_dicom_mask(tmp_path, "p1", value == MASK, f"{name}=1", "seg", f"{name}.dcm")
    run_gump(tmp_path, "import", tmp_path / "source", "-d", 1)
    np.testing.assert_array_equal(read_voxels(read_dataset(tmp_path)[1][0]), MASK)
    run_convert(tmp_path, "source", "source")
    assert read_volumes_mm3(tmp_path) == [("Bladder", 1, 48), ("Rectum", 2, 64)]
    run_evaluate(tmp_path, "source", "out", "-i", tmp_path / "source")
    assert [scores["TP"] for scores in load_json(tmp_path / "out/summary.json")["mean"].values()] == [48, 64]


def test_outputs_contain_no_name_of_mask_file(tmp_path):
    file = write_dicom_mask(tmp_path, "p1", MASK, "a=1,b=2", name="RS.DOE_JANE.dcm")
    header = pydicom.dcmread(file)
    header.ROIContourSequence[1].ContourSequence = header.ROIContourSequence[0].ContourSequence
    header.save_as(file)
    run_convert(tmp_path, "source", "source", "--structures", "a,b", "--report")
    assert "48 voxels of b stay with" in next(tmp_path.glob("out/*.html")).read_text("utf-8")
    assert not [path for path in tmp_path.glob("out/**/*") if path.is_file() and b"DOE_JANE" in path.read_bytes()]


def test_too_many_structures_name_the_limit(tmp_path):
    write_volumes(tmp_path, **{"in/a": MASK, "masks/a/s0": MASK == 1})
    for index in range(1, 300):
        shutil.copy(tmp_path / "masks/a/s0.nii.gz", tmp_path / f"masks/a/s{index}.nii.gz")
    message = "300 classes or structures, and the limit is 254"
    assert message in run_convert(tmp_path, "in", "masks", expect=1)
    assert message in run_convert(
        tmp_path, "in", "masks", "--labels", ",".join(f"s{n}={n + 1}" for n in range(300)), expect=1
    )
    run_convert(tmp_path, "in", "masks", "--structures", "s299")


def test_role_suffix_is_paired_by_every_command(tmp_path):
    write_volumes(tmp_path, **{"flat/a": MASK * 99, "flat/a_label": MASK, "in/a": MASK, "out/a_seg": MASK})
    for references, predictions, options in (
        ("flat", "in", ()),
        ("out", "in", ()),
        ("in", "out", ()),
        ("flat", "out", ("-i", tmp_path / "flat")),
    ):
        assert "1.0000" in run_evaluate(tmp_path, references, predictions, *options)
    run_gump(tmp_path, "import", tmp_path / "flat", "-d", 1, "--labels", "x=1,y=2")
    assert [file.name for file in read_dataset(tmp_path)[1]] == ["a.nii.gz"]
    assert ReviewClient(tmp_path, labels="x=1,y=2").open_tab().get_label_indices().any()


def test_numbered_frames_with_own_masks_are_cases(tmp_path):
    for index in range(4):
        write_image(tmp_path / f"in/frame_{index:04d}.png", np.full((8, 8, 3), (index, 9, 99)))
        write_image(tmp_path / f"masks/frame_{index:04d}.png", np.arange(64).reshape(8, 8) <= index)

    def read_intensities():
        return {row["case"]: row["mean_intensity"] for row in read_csv_rows(tmp_path / "out/measurements.csv")}

    run_convert(tmp_path, "in", "masks/frame_0002.png")
    assert read_intensities() == {"frame_0002": "2"}
    run_convert(tmp_path, "in", "masks")
    assert read_intensities() == {f"frame_{index:04d}": str(index) for index in range(4)}
    assert "1.0000" in run_evaluate(tmp_path, "masks", "out", "-i", tmp_path / "in")
    assert len(ReviewClient(tmp_path, labels="x=1").get_rows()) == 4
    run_gump(tmp_path, "import", tmp_path / "in", "--masks", tmp_path / "masks", "-d", 1, "--labels", "x=1")
    assert [np.asarray(Image.open(file)).sum() for file in read_dataset(tmp_path)[1]] == [1, 2, 3, 4]


def test_directory_with_file_for_each_structure_is_one_mask(tmp_path):
    write_volumes(tmp_path, **{"in/a": MASK, "in/b": MASK, "ts/a/hip_left": MASK == 1, "ts/a/hip_right": MASK == 2})
    run_convert(tmp_path, "in", "ts/a")
    assert read_volumes_mm3(tmp_path) == [("hip_left", 1, 48), ("hip_right", 2, 64)]
    for paths in (("ts/a", "out/a.nii.gz"), ("out", "ts/a")):
        assert "1.0000" in run_evaluate(tmp_path, *paths)
    run_gump(tmp_path, "import", tmp_path / "in", "--masks", tmp_path / "ts/a", "-d", 1)
    np.testing.assert_array_equal(read_voxels(read_dataset(tmp_path)[1][0]), MASK)
    (tmp_path / "ts/a").rename(tmp_path / "segmentations")
    run_convert(tmp_path, "in/b.nii.gz", "segmentations", "--labels", "left_hip=5,right_hip=6")
    assert read_volumes_mm3(tmp_path)[2:] == [("left_hip", 5, 48), ("right_hip", 6, 64)]


def test_each_supplied_fragment_is_one_component(tmp_path):
    fragments = np.uint8(MASK == 1) * 11
    fragments[4:6, 2:6], fragments[10, 9, 0], fragments[8, 0], fragments[10, 0] = 12, 11, 1, 1
    write_volumes(tmp_path, **{"in/a": MASK, "masks/a": fragments})
    run_convert(tmp_path, "in", "masks", "--labels", "lesion=1,hip=11-20", "--pieces")
    assert np.bincount(read_voxels(tmp_path / "out/a.pieces/mask.nii.gz").ravel())[1:].tolist() == [4, 4, 49, 32]
    assert [row["pieces"] for row in read_csv_rows(tmp_path / "out/measurements.csv")] == ["2", "2"]
    ReviewClient(tmp_path, labels="lesion=1,hip=11-20").open_tab().post_action("approve")
    assert [row["volume_ml"] for row in read_csv_rows(tmp_path / "out/pieces.csv")][2:] == ["0.049", "0.032"]


@pytest.mark.parametrize(("reference_values", "value"), [((255, 255), 1), ((1, 255), 1), ((25, 25), 2)])
def test_evaluate_rejects_different_numberings(tmp_path, reference_values, value):
    for name, reference_value in zip("ab", reference_values, strict=True):
        write_image(tmp_path / f"references/{name}.png", (MASK[..., 0] > 0) * reference_value)
        write_image(tmp_path / f"predictions/{name}.png", (MASK[..., 0] > 0) * value)
    text = run_evaluate(tmp_path, "references", "predictions", expect=1)
    assert f"label values {reference_values[1]}, but" in text and f".png has {value}." in text
    assert "1.0000" in run_evaluate(
        tmp_path, "references", "predictions", "--labels", f"x={value}+{reference_values[1]}"
    )


def test_evaluate_scores_only_approved_slices_of_reference(tmp_path):
    metadata = MaskMetadata(labels=LabelMap.parse("x=1,y=2").source, approval=Approval(slice_axis=2, slices=(1,)))
    save_labelled_mask(make_volume(MASK * (np.arange(4) == 1)), tmp_path / "references/a.nii.gz", metadata)
    write_volumes(tmp_path, **{"predictions/a": MASK})
    assert "1 approved slices" in run_evaluate(tmp_path, "references", "predictions")
    summary = load_json(tmp_path / "predictions/summary.json")
    assert (summary["names"], summary["foreground_mean"]["Dice"]) == ({"1": "x", "2": "y"}, 1)
