import json
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import write_series
from helpers import (
    change_voxels,
    edit_json,
    get_plans_file,
    load_json,
    make_dataset,
    make_volume,
    read_voxels,
    run_gump,
)
from hypothesis import given
from hypothesis import strategies as st

from gumpnet.config.plans import Plans
from gumpnet.data.labels import Labels, parse_laterality
from gumpnet.data.metadata import DatasetMetadata
from gumpnet.data.splits import create_default_splits, keep_classes_in_training
from gumpnet.files import hash_file, hash_values, parse_json, read_json, write_json
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.paths import DataDirectories
from gumpnet.planning.fingerprint import Fingerprint
from gumpnet.planning.planner import create_plans
from gumpnet.planning.prepared_dataset import lock_prepared_dataset, open_prepared_dataset
from gumpnet.preprocessing.hulls import compute_slice_hulls
from gumpnet.preprocessing.scan import compress_highlights

PLAN = ("plan_and_preprocess", "-d", 1)


def read_auto_configuration(root):
    return load_json(get_plans_file(root))["configurations"]["auto"]


def get_fingerprint_file(root):
    return get_plans_file(root).with_name("dataset_fingerprint.json")


def test_fingerprint_plans_and_cache(tmp_path):
    raw = make_dataset(tmp_path)
    before = {file: hash_file(file) for file in raw.rglob("*.*")}
    run_gump(tmp_path, "plan_and_preprocess", "-d", "phantoms", "-np", 2, "--verify_dataset_integrity")
    assert {file: hash_file(file) for file in raw.rglob("*.*")} == before
    case, mask = load_json(get_fingerprint_file(tmp_path))["cases"]["case0"], read_voxels(raw / "labelsTr/case0.nii.gz")
    assert (case["shape"], case["orientation"]) == ([64, 64, 24], "LPS")
    assert case["classes"]["sacrum"]["volume_ml"] == pytest.approx((mask == 1).sum() * 6 * 6 * 256 / 24 / 1000, 1e-3)
    assert case["classes"]["sacrum"]["box_mm"][0] == 6 * (mask == 1).any(axis=(1, 2)).sum()
    plans = read_auto_configuration(tmp_path)
    assert (plans["levelset"]["frame"]["size_px"], plans["levelset"]["frame"]["spacing_mm"]) == (64, 6)
    assert plans["augmentation"]["mirror"]
    assert set(plans) - {"reasons"} <= {key.split(".")[0] for key in plans["reasons"]}
    cached = open_prepared_dataset(DataDirectories.from_root(tmp_path), "1", "auto").cached["case0"]
    np.testing.assert_array_equal(cached.get_label_indices(), mask.T)
    assert not cached.get_images("levelset").flags.writeable


def replace_geometry(fingerprint, shape, spacing_mm):
    cases = {n: c.model_copy(update={"shape": shape, "spacing_mm": spacing_mm}) for n, c in fingerprint.cases.items()}
    return fingerprint.model_copy(update={"cases": cases})


@pytest.mark.parametrize(
    ("shape", "spacing_mm", "plane", "size_px"),
    [
        ((512, 512, 345), (0.78, 0.78, 0.8), "axial", 512),
        ((768, 768, 260), (0.3, 0.3, 0.4), "axial", 512),
        ((20, 256, 256), (4, 0.6, 0.6), "sagittal", 256),
        ((35, 50, 36), (1, 1, 1), "axial", 64),
    ],
)
def test_frame_and_plane_follow_the_data(_planned, shape, spacing_mm, plane, size_px):
    fingerprint = replace_geometry(read_json(get_fingerprint_file(_planned), Fingerprint), shape, spacing_mm)
    configuration = create_plans("Dataset001_A", fingerprint, [True]).configurations["auto"]
    assert (configuration.plane, configuration.levelset.frame.size_px) == (plane, size_px)


@given(shape=st.tuples(*[st.integers(1, 1200)] * 3), spacing_mm=st.tuples(*[st.floats(0.05, 30)] * 3))
def test_any_geometry_gives_plans_that_survive_a_round_trip(_planned, tmp_path_factory, shape, spacing_mm):
    fingerprint = replace_geometry(read_json(get_fingerprint_file(_planned), Fingerprint), shape, spacing_mm)
    plans, file = create_plans("Dataset001_A", fingerprint, [True]), tmp_path_factory.getbasetemp() / "plans.json"
    write_json(file, plans)
    parsed = parse_json(file.read_bytes(), Plans, file)
    assert parsed == plans
    assert not parsed.is_edited


@pytest.mark.parametrize("name", ["hip_left", "Left Hip", "L_hip", "HipL", "LeftHip", "lefthip", "hip (L)", "LT-HIP"])
def test_parse_laterality_finds_the_side_in_a_name(name):
    assert parse_laterality(name) == ("left", "hip")


@pytest.mark.parametrize("name", ["liver", "vertebrae_L5", "cleft", "bright", "left and right hip"])
def test_parse_laterality_returns_none_without_a_side(name):
    assert parse_laterality(name)[0] is None


@pytest.mark.parametrize(
    ("labels", "values", "mirror"),
    [
        ({"sacrum": 1, "R hip": 2, "L hip": 3}, (0, 1, 3, 2), True),
        ({"sacrum": 1, "hips": [2, 3]}, (0, 1, 2, 3), True),
        ({"sacrum": 1, "one": 2, "other": 3}, (0, 1, 2, 3), False),
        ({"sacrum": 1, "left_hip": 2}, (0, 1, 2, 0), False),
    ],
)
def test_mirroring_requires_contralateral_or_bilateral_classes(tmp_path, labels, values, mirror):
    make_dataset(tmp_path, 2, labels, values)
    run_gump(tmp_path, *PLAN)
    assert read_auto_configuration(tmp_path)["augmentation"]["mirror"] == mirror


def test_paper_configuration_selects_pelvis_or_ankle_augmentation(tmp_path, plans):
    pelvis = plans.configurations["paper"].augmentation
    assert (pelvis.rotation_deg, pelvis.mirror, pelvis.scanner) == (10, False, False)
    make_dataset(tmp_path, 2, {"one": 1, "both": [2, 3]})
    run_gump(tmp_path, *PLAN)
    ankle = read_json(get_plans_file(tmp_path), Plans).configurations["paper"].augmentation
    assert (ankle.rotation_deg, ankle.mirror) == (15, True)


@pytest.mark.parametrize(
    ("labels", "values"),
    [({"sacrum": 1, "left_hip": 2, "right_hip": 3}, (0, 1, 3, 2)), ({"sacrum": 1, "left_hip": 2}, (0, 1, 0, 2))],
)
def test_left_label_on_the_right_is_rejected(tmp_path, labels, values):
    make_dataset(tmp_path, 1, labels, values)
    assert 'case0.nii.gz: "left_hip"' in run_gump(tmp_path, *PLAN, expect=1)


def test_default_splits_match_nnunet():
    # From nnU-Net's generate_crossval_split.
    splits = create_default_splits([f"c{index}" for index in reversed(range(10))])
    assert [split.val for split in splits] == [["c0", "c7"], ["c3", "c9"], ["c4", "c6"], ["c1", "c8"], ["c2", "c5"]]
    assert [len(create_default_splits(list("abcd")[:count])) for count in (1, 2, 4)] == [1, 2, 4]


def test_raw_splits_are_used_and_leakage_is_rejected(tmp_path):
    raw = make_dataset(tmp_path)
    user_splits = [{"train": ["case0", "case2"], "val": ["case1"]}]
    write_json(raw / "splits_final.json", user_splits)
    run_gump(tmp_path, *PLAN)
    assert load_json(get_plans_file(tmp_path).with_name("splits_final.json")) == user_splits
    write_json(raw / "splits_final.json", [{"train": ["case0"], "val": ["case2"]}])
    assert "splits_final.json" in run_gump(tmp_path, "train", "-d", 1, expect=1)
    assert "--replan" in run_gump(tmp_path, *PLAN, expect=1)
    run_gump(tmp_path, *PLAN, "--replan")
    write_json(raw / "splits_final.json", [{"train": ["case0"], "val": ["case0"]}, {"train": ["case9"], "val": []}])
    text = run_gump(tmp_path, *PLAN, expect=1)
    assert "trains on the same files" in text
    assert "case9" in text


def test_edited_plans_and_splits_are_kept_until_replan(planned):
    splits_file = get_plans_file(planned).with_name("splits_final.json")
    write_json(splits_file, [{"train": ["case0"], "val": ["case1"]}])
    edited = get_plans_file(planned).read_bytes(), splits_file.read_bytes()
    assert "only -f all uses them: case2" in run_gump(planned, *PLAN)
    assert (get_plans_file(planned).read_bytes(), splits_file.read_bytes()) == edited
    run_gump(planned, *PLAN, "--replan")
    assert read_auto_configuration(planned)["levelset"]["cpu"]["steps_per_epoch"] == 100
    assert tuple(f.with_suffix(".backup1.json").read_bytes() for f in (get_plans_file(planned), splits_file)) == edited


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("unit_pix", 3, "unit_pix"), ("patch_px", 50, "multiple of 32"), ("unit_px", -1, "greater than 0")],
)
def test_plans_are_validated(planned, key, value, message):
    with edit_json(get_plans_file(planned)) as plans:
        plans["configurations"]["auto"]["levelset"][key] = value
    assert message in run_gump(planned, "train", "-d", 1, expect=1)


def test_newer_format_version_is_reported(planned):
    with edit_json(get_plans_file(planned)) as plans:
        plans["format_version"] += 1
    assert "Upgrade gumpnet" in run_gump(planned, *PLAN, expect=1)


def test_a_stale_or_truncated_cache_is_never_trained_on(planned):
    def assert_rejected_until_preprocessed(cause):
        assert cause in run_gump(planned, "train", "-d", 1, expect=1)
        text = run_gump(planned, *PLAN)
        assert open_prepared_dataset(DataDirectories.from_root(planned), "1", "auto")
        return text

    change_voxels(planned / "raw/Dataset001_Phantoms/imagesTr/case1_0000.nii.gz", lambda voxels: voxels + 1)
    assert_rejected_until_preprocessed("changed after preprocessing (case1)")
    with edit_json(get_plans_file(planned)) as plans:
        plans["configurations"]["auto"]["channels"][0]["window_hu"] = [-500, 900]
    assert_rejected_until_preprocessed("plans changed")
    file = get_plans_file(planned).parent / "auto/case2/labels.npy"
    file.write_bytes(file.read_bytes()[:1000])
    assert str(file) in assert_rejected_until_preprocessed(f"{file} is missing or truncated")


def test_all_errors_are_listed_in_one_run(tmp_path):
    raw = make_dataset(tmp_path, 5)

    def add_unknown_label(voxels):
        voxels[0, 0, 0] = 9
        return voxels

    change_voxels(raw / "labelsTr/case0.nii.gz", add_unknown_label)
    change_voxels(raw / "imagesTr/case0_0000.nii.gz", lambda voxels: voxels + 1024)
    (raw / "labelsTr/case1.nii.gz").unlink()
    (raw / "imagesTr/case2_0000.nii.gz").write_bytes(b"")
    nibabel.save(
        nibabel.Nifti1Image(read_voxels(raw / "labelsTr/case3.nii.gz"), np.eye(4)), raw / "labelsTr/case3.nii.gz"
    )
    (raw / "imagesTr/case4_0000.nii.gz").unlink()
    text = run_gump(tmp_path, *PLAN, expect=1)
    for cause in ("9 (1 voxel)", "Hounsfield", "no mask named case1", "empty", "is not aligned with", "has no scan"):
        assert cause in text
    assert not (tmp_path / "preprocessed").exists()


def test_irregular_file_names_and_formats_give_the_same_plans(tmp_path):
    clean, irregular = tmp_path / "clean", tmp_path / "messy"
    make_dataset(clean)
    raw = make_dataset(irregular)
    labels = {"right_hip": "3", "background": "0", "sacrum": 1.0, "left_hip": [2]}
    text = json.dumps({"channel_names": {"0": "ct"}, "labels": labels, "numTraining": "99", "note": 1}, indent=1)
    (raw / "dataset.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for name in ("._case0_0000.nii.gz", ".DS_Store", "notes.txt"):
        (raw / "imagesTr" / name).write_text("no scan")
    (raw / "imagesTr/case0_0000.nii.gz").rename(raw / "imagesTr/Müller 1.2.nii.gz")
    (raw / "labelsTr/case0.nii.gz").rename(raw / "labelsTr/Müller 1.2.nii.gz")
    for old, new in (
        ("imagesTr/case1_0000.nii.gz", "imagesTr/case1_0000.mha"),
        ("labelsTr/case1.nii.gz", "labelsTr/case1.nrrd"),
    ):
        sitk.WriteImage(sitk.ReadImage(raw / old), raw / new)
        (raw / old).unlink()
    scan = raw / "imagesTr/case2_0000.nii.gz"
    write_series(raw / "imagesTr/case2_0000", read_voxels(scan).T, np.arange(24) * 256 / 24, (6, 6), modality="OT")
    scan.unlink()
    for root in (clean, irregular):
        run_gump(root, *PLAN)
    expected = read_auto_configuration(clean)
    expected["channels"][0]["name"] = "ct"
    assert read_auto_configuration(irregular) == expected


def test_cases_may_be_listed_in_dataset_json(tmp_path):
    raw = make_dataset(tmp_path, 1)
    shutil.move(raw / "imagesTr", tmp_path / "elsewhere")
    with edit_json(raw / "dataset.json") as metadata:
        metadata["dataset"] = {"a": {"images": ["../../elsewhere/case0_0000.nii.gz"], "label": "labelsTr/case0.nii.gz"}}
    run_gump(tmp_path, *PLAN)
    assert list(load_json(get_fingerprint_file(tmp_path))["cases"]) == ["a"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"all": [1, 2, 3], "again": [3, 2, 1]}, "belongs to both"),
        ({"background": 1, "a": 2, "b": 3}, "background must be 0"),
        ({"a": 1, "b": 2, "c": 3, "d": 4}, 'no mask contains "d"'),
    ],
)
def test_invalid_labels_are_rejected(tmp_path, labels, message):
    make_dataset(tmp_path, 1, labels)
    assert message in run_gump(tmp_path, *PLAN, expect=1)


def test_distant_components_get_separate_hulls():
    label_indices = np.zeros((30, 100), np.uint8)
    label_indices[5:10, 5:10] = label_indices[12:20, 12:20] = label_indices[5:9, 80:90] = 1

    def compute_boxes(gap_mm):
        return sorted(
            hull.box.tolist() for hull in compute_slice_hulls(label_indices, Labels.from_values([1]), (1, 1), gap_mm)
        )

    assert compute_boxes(20) == [[5, 5, 20, 20], [80, 5, 90, 9]]
    assert compute_boxes(None) == [[5, 5, 90, 20]]


@pytest.mark.parametrize(
    ("left", "right", "cause"),
    [
        (np.s_[10:20, 20:30], np.s_[40:50, 20:30], None),
        (np.s_[18:28, 15:25], np.s_[32:42, 30:40], "side by side"),
        (np.s_[5:15, 20:30], np.s_[17:27, 20:30], "midline"),
        (np.s_[10:20, 20:30], np.s_[42:47, 15:35], "shape"),
    ],
)
def test_mirroring_requires_symmetric_contralateral_classes(tmp_path, left, right, cause):
    """Each pair has contralateral names and equal volumes."""
    raw, mask = tmp_path / "raw/Dataset001_Phantoms", np.zeros((60, 60, 6), np.uint8)
    mask[left], mask[right] = 1, 2
    save_nifti(make_volume(np.pad(np.ones((56, 56, 6)), ((2, 2), (2, 2), (0, 0)))), raw / "imagesTr/a_0000.nii.gz")
    save_nifti(make_volume(mask), raw / "labelsTr/a.nii.gz")
    write_json(
        raw / "dataset.json", {"channel_names": {"0": "MR"}, "labels": {"left_ventricle": 1, "right_ventricle": 2}}
    )
    run_gump(tmp_path, *PLAN)
    assert read_auto_configuration(tmp_path)["augmentation"]["mirror"] == (cause is None)
    assert (cause or "contralateral") in read_auto_configuration(tmp_path)["reasons"]["augmentation.mirror"]
    assert (
        read_auto_configuration(tmp_path)["augmentation"]["ct_anatomy"],
        read_auto_configuration(tmp_path)["augmentation"]["metal_rate"],
    ) == (False, 0)
    assert read_auto_configuration(tmp_path)["augmentation"]["bias_field"] > 0


def test_thin_structures_get_finer_pixels_and_many_classes_wider_networks(_planned):
    fingerprint = replace_geometry(
        read_json(get_fingerprint_file(_planned), Fingerprint), (512, 512, 100), (0.7, 0.7, 2)
    )
    case = fingerprint.cases["case0"]

    def plan_detector(chord_mm, class_count):
        labels, sacrum = Labels.from_values(range(1, 1 + class_count)), case.classes["sacrum"]
        class_fingerprint = sacrum.model_copy(
            update={"pieces": sacrum.pieces.model_copy(update={"chord_mm": (chord_mm,) * 3})}
        )
        cases = {"a": case.model_copy(update={"classes": dict.fromkeys(labels.names, class_fingerprint)})}
        plans = create_plans("Dataset001_A", fingerprint.model_copy(update={"labels": labels, "cases": cases}), [True])
        return plans.configurations["auto"].detector

    assert (
        plan_detector(2, 1).frame.spacing_mm
        == 0.7
        < plan_detector(8, 1).frame.spacing_mm
        < plan_detector(40, 1).frame.spacing_mm
    )
    assert plan_detector(8, 30).dense.widths[0] > plan_detector(8, 3).dense.widths[0]


def test_compress_highlights_is_monotonic():
    values = compress_highlights(np.float32([-5, np.nan, 50, 100, 200, 2000, 5000, np.inf]), (0, 100))
    np.testing.assert_allclose(values[:5], [0, 0, 0.25, 0.5, 0.75], atol=1e-6)
    assert (np.diff(values[2:]) > 0.005).all()
    assert values[-1] <= 1


def test_nonorm_channel_uses_one_window_for_all_scans(tmp_path):
    raw = make_dataset(tmp_path, 2)
    for subdirectory, suffix in (("imagesTr", "_0000.nii.gz"), ("labelsTr", ".nii.gz")):
        shutil.copy(raw / subdirectory / f"case0{suffix}", raw / subdirectory / f"case1{suffix}")
    change_voxels(raw / "imagesTr/case1_0000.nii.gz", lambda voxels: voxels * 2)
    with edit_json(raw / "dataset.json") as metadata:
        metadata["channel_names"] = {"0": "noNorm"}
    run_gump(tmp_path, *PLAN)
    original, doubled = (
        case.get_images("levelset")
        for case in open_prepared_dataset(DataDirectories.from_root(tmp_path), "1", "auto").cached.values()
    )
    assert doubled.max() > 1.2 * original.max()


def test_regions_class_order_sets_output_values():
    def get_output_values(labels, order):
        metadata = DatasetMetadata(channel_names={0: "CT"}, labels=labels, regions_class_order=order)
        return metadata.to_labels().value_by_name

    assert get_output_values({"b": [3, 4], "a": [1, 2]}, [4, 2]) == {"a": 2, "b": 4}
    assert get_output_values({"hip": 77, "sacrum": [25, 26]}, [1, 2]) == {"hip": 1, "sacrum": 2}
    assert get_output_values({"kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2}, [1, 3, 2]) == {
        "kidney": 1,
        "masses": 3,
        "tumor": 2,
    }


def test_nnunet_splits_are_used_and_fold_without_a_class_is_reported(tmp_path, monkeypatch):
    raw, file = make_dataset(tmp_path), tmp_path / "nnunet/Dataset001_Phantoms/splits_final.json"
    change_voxels(raw / "labelsTr/case0.nii.gz", lambda voxels: voxels * (voxels != 1))
    write_json(file, [{"train": ["case0"], "val": ["case1", "case2"]}])
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "nnunet"))
    text = run_gump(tmp_path, *PLAN)
    assert str(file) in text
    assert "Fold 0 cannot be trained" in text
    assert load_json(get_plans_file(tmp_path).with_name("splits_final.json")) == load_json(file)
    text = run_gump(tmp_path, "train", "-d", 1, expect=1)
    assert 'contains "sacrum"' in text
    assert "Detector" not in text


def test_generated_folds_train_on_every_class():
    classes = {f"c{index}": {"liver", "cyst"} if index in (0, 7) else {"liver"} for index in range(10)}
    splits = keep_classes_in_training(create_default_splits(list(classes)), classes)
    assert [split.val for split in splits[:2]] == [["c7"], ["c3", "c9"]]
    assert "c0" in splits[0].train


def test_cache_is_not_rebuilt_during_training(planned):
    with lock_prepared_dataset(DataDirectories.from_root(planned), "1", "auto"):
        run_gump(planned, *PLAN)
        with edit_json(get_plans_file(planned)) as plans:
            plans["configurations"]["auto"]["channels"][0]["window_hu"] = [-500, 900]
        assert "gump train that is running" in run_gump(planned, *PLAN, expect=1)
    run_gump(planned, *PLAN)


def test_reasons_name_their_parameters_and_values(plans):
    reasons = plans.configurations["auto"].reasons
    assert reasons["levelset.patch_px"].startswith("patch_px=64: ")
    assert reasons["augmentation.mirror"].startswith("mirror=true: ")
    assert reasons["plane"].startswith('plane="axial": ')


def test_unedited_plans_are_replaced_only_if_a_parameter_differs(tmp_path):
    make_dataset(tmp_path, 2)
    run_gump(tmp_path, *PLAN)
    file = get_plans_file(tmp_path)
    original = read_json(file, Plans).configurations["auto"]

    def replan_after_storing(**changes):
        with edit_json(file) as plans:
            plans["configurations"]["auto"].update(changes)
            plans["as_planned"] = hash_values(plans["configurations"])
        assert not read_json(file, Plans).is_edited
        run_gump(tmp_path, *PLAN)
        return read_json(file, Plans).configurations["auto"]

    retained = replan_after_storing(reasons={"plane": "The wording of an earlier release."})
    assert retained.reasons != original.reasons
    assert not list(file.parent.glob("*.backup*"))
    assert all(retained.compute_hash(stage) == original.compute_hash(stage) for stage in original.stages)
    assert replan_after_storing(box_gap_mm=1.0) == original
    assert file.with_suffix(".backup1.json").is_file()
