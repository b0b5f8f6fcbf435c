import os
import shutil
from pathlib import Path

import pytest
from helpers import (
    edit_json,
    get_fold_directory,
    get_plans_file,
    make_dataset,
    plan_short_training,
    read_voxels,
    run_gump,
    write_scan,
)
from hypothesis import settings

from gumpnet.config.plans import Plans
from gumpnet.files import read_json

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # Tests that share a fixture run in one process, so that it is built once.
        item.add_marker(pytest.mark.xdist_group("trained" if "trained" in item.fixturenames else item.path.stem))
        if {"trained", "test_data"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Data directories with a model trained to convergence on the phantoms. Tests must not modify them."""
    root = tmp_path_factory.mktemp("trained")
    labels = {"background": 0, "sacrum": 25, "hip_left": 77, "hip_right": 78}
    make_dataset(root, 6, labels, values=(0, 25, 77, 78))
    run_gump(root, "plan_and_preprocess", "-d", 1)
    with edit_json(get_plans_file(root)) as plans:
        plans["configurations"]["auto"]["atlases"] = None
        for schedule in ("cpu", "gpu"):
            plans["configurations"]["auto"]["detector"][schedule].update(epochs=7, batch_size=8)
            plans["configurations"]["auto"]["levelset"][schedule].update(epochs=5, batch_size=4)
    run_gump(root, "train", "-d", 1)
    return root


@pytest.fixture
def own_model(trained, tmp_path):
    """A copy of the trained fold in this test's results directory."""
    shutil.copytree(get_fold_directory(trained), get_fold_directory(tmp_path))
    return get_fold_directory(tmp_path)


@pytest.fixture
def truth(tmp_path):
    """The reference mask of an unseen phantom, whose scan is in `tmp_path / "in"`."""
    return write_scan(tmp_path / "in" / "scan.nii.gz")


@pytest.fixture(scope="session")
def _planned(tmp_path_factory):
    root = tmp_path_factory.mktemp("planned")
    make_dataset(root)
    plan_short_training(root)
    return root


@pytest.fixture
def planned(_planned, tmp_path):
    """This test's data directories, with a preprocessed dataset and very short schedules."""
    shutil.copytree(_planned, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.fixture(scope="session")
def plans(_planned):
    return read_json(get_plans_file(_planned), Plans)


@pytest.fixture(scope="session")
def test_data():
    if not os.environ.get("GUMP_TEST_DATA"):
        pytest.skip("GUMP_TEST_DATA is not set")
    return Path(os.environ["GUMP_TEST_DATA"])


@pytest.fixture
def predict(trained, tmp_path, truth):
    def run_predict(*arguments, expect=0, root=trained):
        return run_gump(root, "predict", "-i", tmp_path / "in", "-o", tmp_path / "out", *arguments, expect=expect)

    return run_predict


@pytest.fixture
def scan_file(tmp_path, truth):
    return tmp_path / "in/scan.nii.gz"


@pytest.fixture
def mask(tmp_path):
    return lambda name="scan": read_voxels(tmp_path / "out" / f"{name}.nii.gz")
