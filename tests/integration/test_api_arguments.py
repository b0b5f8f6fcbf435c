"""The argument types that a Python programmer would try, and a training script without a main guard."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import get_environment, get_fold_directory, make_volume, read_csv_rows, write_scan

from gumpnet import api
from gumpnet.arguments import to_folds, to_label_values, to_structures
from gumpnet.imaging.io.nifti import save_nifti


@pytest.fixture
def set_directories(monkeypatch):
    def set_environment(root):
        for name, directory in get_environment(root).items():
            monkeypatch.setenv(name, directory)

    return set_environment


@pytest.mark.parametrize(
    ("folds", "expected"),
    [
        (0, ["0"]),
        (np.int64(1), ["1"]),
        (np.array(1), ["1"]),
        ("all", ["all"]),
        ("10", ["10"]),
        ("0, 1", ["0", "1"]),
        (range(2), ["0", "1"]),
        (np.arange(2), ["0", "1"]),
        ([0, "0", "all"], ["0", "all"]),
        (None, []),
    ],
)
def test_to_folds(folds, expected):
    assert to_folds(folds) == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"a": 1, "b, c": [2, np.uint8(3)], "d": range(5, 7)}, {"a": [1], "b, c": [2, 3], "d": [5, 6]}),
        ({1: "a", 2: "b", 3: "b"}, {"a": [1], "b": [2, 3]}),
        ({"0": "background", "1": "a"}, {"background": [0], "a": [1]}),
        (["a=1", "b=2-3"], "a=1,b=2-3"),
    ],
)
def test_to_label_values(labels, expected):
    assert to_label_values(labels) == expected


def test_to_structures():
    assert to_structures(["PTV+5mm", "femur=L+R"]) == {"PTV+5mm": ["PTV+5mm"], "femur": ["L", "R"]}
    assert to_structures({"bladder": "Vescica", "femur": ("L", "R")}) == {"bladder": ["Vescica"], "femur": ["L", "R"]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.load_model(1.5), "model must be an id, a name or a path, not 1.5"),
        (lambda: api.load_model("pelvis", folds=-1), "A fold is a number"),
        (lambda: api.load_model("pelvis", device="gpu"), "device must be"),
        (lambda: api.plan(None), "dataset must be"),
        (lambda: api.plan(1, reporter=print), "reporter must be"),
        (lambda: api.train(1, []), "folds is empty"),
        (lambda: api.train(1, epochs="many"), "epochs must be an integer"),
        (lambda: api.train(1, minutes=float("nan")), "positive value"),
        (lambda: api.predict([], "out"), "scans is empty"),
        (lambda: api.predict(np.zeros((2, 2, 2)), "out"), "scans must be a path"),
        (lambda: api.predict("in", None), "output must be a path"),
        (lambda: api.predict("in", "out", classes=[1]), "classes must be a string"),
        (lambda: api.predict("in", "out", outputs=["mesh"]), "outputs must be an Outputs"),
        (lambda: api.predict("in", "out", outputs={"stl": True}), "unknown key 'stl'"),
        (lambda: api.evaluate("a", "b", labels={"a": 1.5}), "must be an integer"),
        (lambda: api.evaluate("a", "b", structures=[]), "structures has an empty"),
        (lambda: api.evaluate("a", "b", tolerance_mm="2"), "tolerance_mm must be a number"),
    ],
)
def test_unusable_argument_raises_gump_error_that_names_it(call, message):
    with pytest.raises(api.GumpError, match=message):
        call()


def test_load_model_and_segment_take_numbers_and_collections(trained, set_directories, scan_file, monkeypatch):
    set_directories(trained)
    monkeypatch.setenv("HOME", str(scan_file.parent))
    model = api.load_model(1, folds=0, device=torch.device("cpu"))
    result = model.segment(iter([f"~/{scan_file.name}"]), classes=(name for name in model.labels if "hip" in name))
    assert set(np.unique(result.mask)) == {0, 77, 78}
    for boxes, message in ((Path("boxes.json"), "must be a dict"), ({"boxes": result.boxes}, "FoundBox")):
        with pytest.raises(api.GumpError, match=message):
            model.segment(scan_file, boxes=boxes)


def test_predict_takes_a_list_of_scans_or_one_output_file(trained, set_directories, tmp_path):
    set_directories(trained)
    files = [tmp_path / name for name in ("x/a.nii.gz", "y/b_0000.nii.gz", "y/a.nii.gz")]
    for file in files:
        write_scan(file)
    names = api.predict([str(files[0]), [files[1]]], tmp_path / "out", np.int64(1), folds=0, classes={"sacrum"})
    assert names == [row["case"] for row in read_csv_rows(tmp_path / "out/measurements.csv")] == ["a", "b"]
    with pytest.raises(api.GumpError, match="same case name"):
        api.predict(files, tmp_path / "conflict", 1)
    assert not (tmp_path / "conflict").exists()
    api.predict([files[0]], tmp_path / "seg.nii.gz", 1, classes=["sacrum"], reporter=None)
    assert (tmp_path / "seg.nii.gz").is_file()


def test_evaluate_and_convert_take_mappings_and_lists(tmp_path):
    values = np.arange(64, dtype=np.uint8).reshape(4, 4, 4) // 16
    for name in ("scans/a", "references/a", "predictions/a"):
        save_nifti(make_volume(values), tmp_path / f"{name}.nii.gz")
    labels = {"background": 0, "liver, whole": [1, 2], "cyst": 3}
    scores = api.evaluate(tmp_path / "references", tmp_path / "predictions", labels=labels)
    assert {name: row["n_ref"] for name, row in scores.cases["a"].items()} == {"liver, whole": 32, "cyst": 16}
    for name, value in (("PTV+5mm", 1), ("Rectum", 2), ("Body", 3)):
        save_nifti(make_volume(np.uint8(values == value)), tmp_path / f"structures/a/{name}.nii.gz")
    scans, masks = [tmp_path / "scans/a.nii.gz"], tmp_path / "structures"
    api.convert(scans, masks, tmp_path / "out", structures=["PTV+5mm", "Rectum"], outputs={"pieces": True})
    assert [row["class"] for row in read_csv_rows(tmp_path / "out/pieces.csv")] == ["PTV+5mm", "Rectum"]


@pytest.mark.slow
def test_training_script_needs_no_main_guard_with_loader_processes(planned):
    (planned / "script.py").write_text(f"""
import functools, pathlib, sys
from gumpnet import api
from gumpnet.training import run_config
print("started", flush=True)
run_config.TrainingOptions = functools.partial(run_config.TrainingOptions, workers=1, stage="detector")  # As on a GPU.
api.train(pathlib.Path({str(planned / "raw/Dataset001_Phantoms")!r}), epochs=1.0, device="cpu")
assert sys.modules["__main__"].__file__ == __file__
""")
    environment = os.environ | get_environment(planned)
    result = subprocess.run([sys.executable, planned / "script.py"], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "started\n"), result.stderr
    assert (get_fold_directory(planned) / "unfinished/detector.safetensors").is_file()
