"""Small test inputs, and helpers that run the command in this process or in a subprocess."""

import contextlib
import csv
import io
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from unittest import mock

import nibabel
import numpy as np
import pytest

from gumpnet.cli.app import main
from gumpnet.data.phantoms import PELVIS_LABELS, create_pelvis_phantom
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.overlap import compute_dice  # noqa: F401
from gumpnet.imaging.volume import Grid, Volume

SHAPE = (64, 64, 24)
ALL_ORIENTATIONS = [
    np.column_stack([axes, np.where(flips, -1, 1)])
    for axes in ((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0))
    for flips in np.ndindex(2, 2, 2)
]


@dataclass
class ProcessResult:
    code: int
    text: str


def get_environment(root):
    return {f"GUMP_{name.upper()}": str(root / name) for name in ("raw", "preprocessed", "results")}


def run_gump(root, *arguments, expect=0):
    """Run the command in this process with its data directories under `root`. Assert that it exits with `expect`."""
    output = io.StringIO()
    with (
        mock.patch.dict(os.environ, get_environment(root) | {"COLUMNS": "200"}),
        mock.patch.object(sys, "argv", ["gump", *map(str, arguments)]),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        try:
            main()
        except SystemExit as exit_exception:
            code = exit_exception.code
    assert code == expect, output.getvalue()
    return output.getvalue()


def start_gump(root, *arguments, prelude="", env=None):
    """Start the command in a subprocess, after the Python statements in `prelude`."""
    return subprocess.Popen(
        [sys.executable, "-c", f"{prelude}\nfrom gumpnet.cli.app import main; main()", *map(str, arguments)],
        env=(os.environ if env is None else env) | get_environment(root),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_exit(process):
    try:
        text, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    return ProcessResult(process.returncode, text)


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, wait_for_exit(process).text
        assert time.monotonic() < deadline
        time.sleep(0.02)


def make_volume(voxels, spacing_mm=(1, 1, 1)):
    return Volume(np.asarray(voxels), Grid(np.shape(voxels), np.diag([*spacing_mm, 1.0])))


def read_voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def change_voxels(path, change):
    image = nibabel.load(path)
    nibabel.save(nibabel.Nifti1Image(change(np.asarray(image.dataobj).copy()), image.affine), path)


def load_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


@contextlib.contextmanager
def edit_json(path):
    content = load_json(path)
    yield content
    path.write_text(json.dumps(content), encoding="utf-8")


def write_scan(path, seed=100, shape=SHAPE):
    """Write a phantom scan to `path` and return its reference mask."""
    scan, mask = create_pelvis_phantom(seed, shape)
    save_nifti(scan, path)
    return mask


def make_dataset(root, count=3, labels=PELVIS_LABELS, values=(0, 1, 2, 3), shape=SHAPE, name="Dataset001_Phantoms"):
    """Write a raw dataset of `count` phantoms. `values` are those of background, sacrum, left hip and right hip."""
    directory = root / "raw" / name
    for seed in range(count):
        mask = write_scan(directory / "imagesTr" / f"case{seed}_0000.nii.gz", seed, shape)
        label_values = np.array(values, np.min_scalar_type(max(values)))[mask.voxels]
        save_nifti(Volume(label_values, mask.grid), directory / "labelsTr" / f"case{seed}.nii.gz")
    metadata = {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": count, "file_ending": ".nii.gz"}
    (directory / "dataset.json").write_text(json.dumps(metadata))
    return directory


def get_plans_file(root):
    return root / "preprocessed" / "Dataset001_Phantoms" / "plans.json"


def get_fold_directory(root, fold=0, configuration="auto"):
    return root / "results" / "Dataset001_Phantoms" / configuration / f"fold_{fold}"


def plan_short_training(root, steps_per_epoch=3):
    """Plan dataset 1 with schedules of a few steps, which suffices to test everything but accuracy.

    Validation would reject such a model, so the folds have no validation cases.
    """
    run_gump(root, "plan_and_preprocess", "-d", 1)
    with edit_json(get_plans_file(root).with_name("splits_final.json")) as splits:
        for split in splits:
            split["val"] = []
    with edit_json(get_plans_file(root)) as plans:
        for configuration in plans["configurations"].values():
            configuration["atlases"] = None
            for stage in ("detector", "levelset"):
                for schedule in ("cpu", "gpu"):
                    configuration[stage][schedule] = {"epochs": 2, "steps_per_epoch": steps_per_epoch, "batch_size": 2}


def read_csv_rows(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def require_tool(name):
    """Return `name`, or skip the test if that program is missing. CI installs it, so there its absence is a failure."""
    if not shutil.which(name) and not os.environ.get("GUMP_TEST_BROWSER"):
        pytest.skip(f"{name} is not installed")
    return name
