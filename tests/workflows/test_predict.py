import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import PATIENT, write_series
from helpers import (
    ALL_ORIENTATIONS,
    change_voxels,
    compute_dice,
    edit_json,
    get_fold_directory,
    read_voxels,
    run_gump,
    write_scan,
)

from gumpnet.files import write_json

VALUES = (25, 77, 78)


def test_unseen_scan_gets_dataset_label_values(predict, mask, truth):
    first_line = predict("--continue_prediction").splitlines()[0]
    assert (
        first_line
        == "Model Dataset001_Phantoms/auto, fold 0: segments sacrum (25), hip_left (77), hip_right (78) in CT."
    )
    assert np.unique(mask()).tolist() == [0, *VALUES]
    assert min(compute_dice(mask() == value, truth.voxels == index) for index, value in enumerate(VALUES, 1)) > 0.8


def test_mask_is_on_native_grid_at_other_resolution(predict, mask, tmp_path):
    truth = write_scan(tmp_path / "in/fine.nii.gz", shape=(100, 75, 30))
    predict()
    assert compute_dice(mask("fine") > 0, truth.voxels > 0) > 0.75


def test_all_48_orientations_give_same_mask_in_world_space(predict, scan_file, tmp_path):
    """The orientations include prone and feet-first scans with a correct header."""
    for index, orientation in enumerate(ALL_ORIENTATIONS):
        nibabel.save(nibabel.load(scan_file).as_reoriented(orientation), tmp_path / f"in/turned{index}.nii")
    predict()
    baseline = nibabel.load(tmp_path / "out/scan.nii.gz")
    for index, orientation in enumerate(ALL_ORIENTATIONS):
        actual, expected = nibabel.load(tmp_path / f"out/turned{index}.nii.gz"), baseline.as_reoriented(orientation)
        np.testing.assert_array_equal(actual.dataobj, expected.dataobj)
        np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-3)


def test_all_formats_give_same_mask_without_patient_tags(predict, mask, scan_file, tmp_path):
    for name in ("ünï côde 1.2_0000.nrrd", "b.mha"):
        sitk.WriteImage(sitk.ReadImage(scan_file), tmp_path / "in" / name)
    write_series(tmp_path / "in/export/ct", read_voxels(scan_file).T, np.arange(24) * 256 / 24, (6, 6), modality="OT")
    for name in ("._scan.nii.gz", ".DS_Store", "notes.txt"):
        (tmp_path / "in" / name).write_text("no scan")
    text = predict()
    (from_dicom,) = (tmp_path / "out").glob("ct_2_*.nii.gz")
    for name in ("ünï côde 1.2", "b", from_dicom.name.removesuffix(".nii.gz")):
        np.testing.assert_array_equal(mask(name), mask())
    np.testing.assert_allclose(nibabel.load(from_dicom).affine, nibabel.load(scan_file).affine, atol=1e-3)
    written = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert PATIENT[:5] not in text + "".join(str(file) + str(file.read_bytes()) for file in written)


def test_extreme_voxel_values_do_not_change_mask(predict, mask, scan_file, tmp_path):
    def write_variant(name, value, select_voxels):
        copy = shutil.copy(scan_file, tmp_path / f"in/{name}.nii.gz")
        change_voxels(copy, lambda voxels: np.where(select_voxels(voxels), np.float32(value), voxels))

    for name, value in {"nan": np.nan, "minus_inf": -np.inf, "padded": -2048, "padded_more": -3024}.items():
        write_variant(name, value, lambda voxels: voxels < -900)
    for name, value in {"metal": 30000, "inf": np.inf, "dense": 3000}.items():
        write_variant(name, value, lambda voxels: voxels == voxels.max())
    predict()
    for name in ("nan", "minus_inf", "padded", "padded_more"):
        np.testing.assert_array_equal(mask(name), mask())
    for name in ("metal", "inf"):
        np.testing.assert_array_equal(mask(name), mask("dense"))
    assert compute_dice(mask("metal") > 0, mask() > 0) > 0.99


def test_invalid_scans_are_listed_and_others_complete(predict, scan_file, tmp_path):
    not_hounsfield = {
        "unit": lambda v: (v + 1000) / 2000,
        "bytes": lambda v: np.uint8(np.clip(v + 200, 0, 1020) / 4),
        "shifted": lambda v: v + 1024,
        "shifted_padded": lambda v: np.where(np.arange(64)[:, None, None] < 10, np.int16(-2000), v + 1024),
        "mri": lambda v: np.abs(v + 1000) // 3,
    }
    for name, change in not_hounsfield.items():
        change_voxels(shutil.copy(scan_file, tmp_path / f"in/{name}.nii.gz"), change)
    nibabel.save(nibabel.Nifti1Image(read_voxels(scan_file), None), tmp_path / "in/lost.nii")
    (tmp_path / "in/half.nii.gz").write_bytes(scan_file.read_bytes()[:9000])
    text = predict(expect=1)
    for name in not_hounsfield:
        assert f"{name}.nii.gz: the scan is not in Hounsfield units" in text
    assert "lost.nii: its header has no orientation" in text
    assert "half.nii.gz: the file is truncated" in text
    assert [file.name for file in (tmp_path / "out").glob("*.gz")] == ["scan.nii.gz"]


def test_scan_without_anatomy_gives_empty_mask(predict, mask, scan_file):
    change_voxels(scan_file, lambda voxels: np.where(voxels > 100, 45, voxels))
    assert "nothing was found" in predict()
    assert not mask().any()


def test_single_file_with_single_slice(trained, tmp_path, scan_file, truth, mask):
    nibabel.save(nibabel.load(scan_file).slicer[:, :, 14:15], tmp_path / "in/one_0007.nii")
    run_gump(trained, "predict", "-i", tmp_path / "in/one_0007.nii", "-o", tmp_path / "out")
    assert compute_dice(mask("one_0007") > 0, truth.voxels[:, :, 14:15] > 0) > 0.7


def test_conflicting_names_and_directories_are_rejected_before_writing(predict, trained, scan_file, tmp_path):
    for source in (tmp_path / "in", scan_file):
        assert "holds the input" in run_gump(trained, "predict", "-i", source, "-o", tmp_path / "in/../in", expect=2)
    shutil.copy(scan_file, tmp_path / "in/Scan_0000.nii.gz")
    assert "same case name" in predict(expect=1)
    assert not (tmp_path / "out").exists()


def test_only_stale_output_is_recomputed_and_edits_are_preserved(predict, mask, scan_file, tmp_path):
    output = tmp_path / "out/scan.nii.gz"
    assert "1 written" in predict()
    assert "1 up to date" in predict()
    change_voxels(scan_file, lambda voxels: voxels + 1)
    assert "1 written" in predict()
    assert "1 written" in predict("--save_probabilities")
    output.with_name("scan.npz").unlink()
    assert "1 written" in predict("--save_probabilities")
    change_voxels(output, lambda voxels: voxels * 0)
    assert "was edited" in predict(expect=1)
    assert not mask().any()
    change_voxels(scan_file, lambda voxels: voxels + 1)
    predict("--overwrite")
    assert mask().any()
    assert not output.with_name("scan.npz").exists()
    shutil.rmtree(tmp_path / "out/.gump")
    assert "not written by gump" in predict(expect=1)


def test_changed_model_invalidates_output_and_postprocessing_is_reported(predict, own_model, mask, scan_file, tmp_path):
    change_voxels(scan_file, lambda voxels: np.concatenate([voxels, voxels[:, :, :14]], axis=2))
    with edit_json(own_model / "model.json") as model:
        model["cleaned_classes"] = []
    predict(root=tmp_path)
    before = mask()
    with edit_json(own_model / "model.json") as model:
        model["cleaned_classes"] = ["sacrum"]
        model["configuration"]["clean_up"]["sacrum"] |= {"smaller_than_ml": 1e4, "farther_than_mm": 1}
    assert "mL of sacrum at voxel" in predict(root=tmp_path)
    assert (mask() == 25).sum() < (before == 25).sum()


def test_probabilities_use_nnunet_format_and_match_mask(predict, mask, own_model, tmp_path):
    with edit_json(own_model / "model.json") as model:
        model["cleaned_classes"] = []  # Probabilities are computed before post-processing.
    predict("--save_probabilities", root=tmp_path)
    probabilities = np.load(tmp_path / "out/scan.npz")["probabilities"]
    assert (probabilities.shape, probabilities.dtype) == ((4, 24, 64, 64), np.float32)
    np.testing.assert_allclose(probabilities.sum(axis=0), 1, atol=1e-5)
    np.testing.assert_array_equal(np.array([0, *VALUES])[probabilities.argmax(axis=0)], mask().T)


def write_boxes(directory, boxes, name="scan", slice_axis=2, **case_fields):
    case = {"slice_axis": slice_axis, "boxes": boxes, **case_fields}
    write_json(directory / "boxes.json", {"format_version": 1, "coordinates": "voxel", "cases": {name: case}})
    return directory / "boxes.json"


def compute_reference_boxes(binary_mask, label, slice_axis=2):
    planes = [(n, np.argwhere(plane)) for n, plane in enumerate(np.moveaxis(binary_mask, slice_axis, 0)) if plane.any()]
    return [
        {"label": label, "slices": n, "box": [*coordinates.min(0).tolist(), *coordinates.max(0).tolist()]}
        for n, coordinates in planes
    ]


def test_absent_box_clears_class_on_its_slices_only(predict, mask, tmp_path):
    predict()
    detected = mask()
    predict("--boxes", write_boxes(tmp_path, [{"label": "Hip Left", "slices": [10, 12], "box": "absent"}]))
    assert (detected[:, :, 10:13] == 77).any()
    assert not (mask()[:, :, 10:13] == 77).any()
    others = np.r_[:10, 13:24]
    assert compute_dice(mask()[:, :, others] == 77, detected[:, :, others] == 77) > 0.999


def test_user_boxes_use_native_voxel_coordinates(predict, mask, truth, scan_file, tmp_path):
    orientation = np.array([[2, -1], [1, -1], [0, -1]])
    nibabel.save(nibabel.load(scan_file).as_reoriented(orientation), scan_file)
    binary_mask = nibabel.orientations.apply_orientation(truth.voxels == 2, orientation)
    predict(
        "--boxes",
        write_boxes(tmp_path, compute_reference_boxes(binary_mask, "hip_left", 0), slice_axis=0, unlisted="absent"),
    )
    assert np.unique(mask()).tolist() == [0, 77]
    assert compute_dice(mask() == 77, binary_mask) > 0.8


def test_tracking_and_postprocessing_preserve_user_boxes(mask, truth, scan_file, tmp_path):
    """Tracking runs only for a detector without coarse masks, and only if the boxes leave some slices to it."""
    model_directory = shutil.copytree(Path(__file__).parents[1] / "stored/1/pelvis", tmp_path / "model")
    with edit_json(model_directory / "model.json") as model:
        detector = model["configuration"]["detector"]
        # No detection reaches confidence 1, so tracking drops every track. It would drop the user's two boxes too.
        detector["confidence"] = 1
        detector["tracking"] |= {"fewest_sure_boxes": 3, "slice_step_mm": 0}
        model["cleaned_classes"] = ["left_hip"]
        model["configuration"]["clean_up"]["left_hip"] |= {"smaller_than_ml": 1e4, "farther_than_mm": 1}
    isolated_boxes = [
        entry for entry in compute_reference_boxes(truth.voxels == 2, "left_hip") if entry["slices"] in (9, 15)
    ]
    boxes_file = write_boxes(tmp_path, isolated_boxes)
    run_gump(tmp_path, "predict", "-i", scan_file, "-o", tmp_path / "out", "-m", model_directory, "--boxes", boxes_file)
    assert np.flatnonzero(mask().any(axis=(0, 1))).tolist() == [9, 15]


@pytest.mark.parametrize(
    ("changes", "case", "message"),
    [
        ({"label": "femur"}, {}, 'no class "femur"'),
        ({"slices": 24}, {}, "0 to 23"),
        ({"box": [9, 9, 3, 3]}, {}, "first voxel, then the last"),
        ({"box": [0, 0, 300, 30]}, {}, "within 64 x 64"),
        ({"box": "absent"}, {}, "marked absent and has a box"),
        ({"box": [1, 2, 3]}, {}, "boxes.1.box"),
        ({}, {"slice_axis": 0}, "slices the scan along axis 2"),
        ({}, {"name": "other"}, "boxes for other"),
    ],
)
def test_invalid_boxes_are_rejected(predict, tmp_path, changes, case, message):
    entry = {"label": "sacrum", "slices": 3, "box": [1, 1, 9, 9]}
    assert message in predict("--boxes", write_boxes(tmp_path, [entry, entry | changes], **case), expect=1)
    assert not (tmp_path / "out/scan.nii.gz").exists()


def test_boxes_file_tolerates_encodings_and_quoted_numbers(predict, tmp_path):
    file = write_boxes(tmp_path, [{"label": "sacrum", "slices": 3, "box": [1, 1, 9, 9]}])
    predict("--boxes", file)
    text = file.read_text().replace('"slices": 3', '"slices": ["3", 3.0]').replace("9", '"9"')
    text = text.replace('"slice_axis": 2', '"slice_axis": "2"').replace('"voxel"', '"Voxel "')
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(text, encoding=encoding, newline="\r\n")
        assert "1 up to date" in predict("--boxes", file)
    file.write_text(text.replace('"label"', '"label": "hip_left", "label"'))
    assert "occurs twice" in predict("--boxes", file, expect=1)


def add_fold(root, fold, configuration="auto"):
    directory = shutil.copytree(get_fold_directory(root), get_fold_directory(root, fold, configuration))
    with edit_json(directory / "model.json") as model:
        model.update(fold=str(fold), configuration_name=configuration)
    return directory


def test_fold_selection(predict, own_model, mask, tmp_path):
    predict(root=tmp_path)
    single = mask()
    add_fold(tmp_path, 2)
    (get_fold_directory(tmp_path, 1) / "unfinished").mkdir(parents=True)
    assert "fold 0, 2:" in predict(root=tmp_path)
    assert compute_dice(mask() > 0, single > 0) > 0.999
    assert "fold 0, 2:" in predict("-f", 0, 2, root=tmp_path)
    assert "fold 1 is not finished" in predict("-f", "0,1", root=tmp_path, expect=1)
    with edit_json(add_fold(tmp_path, 3) / "model.json") as model:
        model["configuration"]["levelset"]["box_shift_px"] = 77
    assert "different plans" in predict(root=tmp_path, expect=1)
    add_fold(tmp_path, "all")
    assert "fold all:" in predict(root=tmp_path)
    for fold in (0, 3, "all"):
        shutil.rmtree(get_fold_directory(tmp_path, fold))
    assert "fold 2:" in predict(root=tmp_path)


def test_ambiguous_model_is_rejected(predict, own_model, tmp_path):
    add_fold(tmp_path, 0, "mine")
    assert "Phantoms/auto, Dataset001_Phantoms/mine" in predict(root=tmp_path, expect=1)
    assert "Phantoms/auto," in predict("-d", 1, root=tmp_path)
    assert "Phantoms/mine," in predict("-m", "phantoms", "-c", "mine", root=tmp_path)


def test_ensemble_averages_level_sets_of_folds(trained):
    from gumpnet.networks.backends.torch_backend import TorchBackend
    from gumpnet.networks.device import Device
    from gumpnet.networks.ensembles import LevelSetEnsemble
    from gumpnet.store.model import Model

    model = Model.open(get_fold_directory(trained))
    weights, configuration = model.load_weights()["levelset"], model.metadata.configuration
    shifted_weights = weights | {"blocks.1.cnn.head.bias": weights["blocks.1.cnn.head.bias"] + 1}
    inputs = (
        np.zeros((1, configuration.count_input_channels("levelset"), 64, 64), np.float32),
        np.zeros((1, 3, 64, 64), np.float32),
    )
    single, ensemble = (
        LevelSetEnsemble(folds, configuration, model.metadata.labels, TorchBackend(Device.choose()))(*inputs)[0]
        for folds in ([weights], [weights, shifted_weights])
    )
    np.testing.assert_allclose(ensemble - single, 0.5, atol=0.02)


def test_memory_and_computation_grow_at_most_linearly(trained, monkeypatch):
    import tracemalloc

    from gumpnet.data.phantoms import create_pelvis_phantom
    from gumpnet.imaging.volume import Grid, Volume
    from gumpnet.inference.segmenter import Segmenter
    from gumpnet.networks.device import Device
    from gumpnet.networks.ensembles import LevelSetEnsemble
    from gumpnet.store.model import Model

    segmenter, (scan, _) = (
        Segmenter([Model.open(get_fold_directory(trained))], Device.choose()),
        create_pelvis_phantom(100, (64, 64, 24)),
    )
    original_call, pixels = LevelSetEnsemble.__call__, []
    monkeypatch.setattr(
        LevelSetEnsemble,
        "__call__",
        lambda self, *inputs: pixels.append(inputs[0].size) or original_call(self, *inputs),
    )

    def measure_cost(repeats):
        voxels = np.tile(scan.voxels, repeats)
        pixels.clear()
        tracemalloc.start()
        segmenter.segment([Volume(voxels, Grid(voxels.shape, scan.grid.voxel_to_ras_mm))])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([peak, sum(pixels)])

    assert (measure_cost(20) <= 11 * measure_cost(2)).all()


def test_case_name_is_not_interpreted_as_markup(predict, scan_file, tmp_path):
    scan_file.rename(scan_file.with_name("=1+1 <b>x [red]y.nii.gz"))
    assert "=1+1 <b>x [red]y: sacrum" in predict()
