import json
import re
import zipfile
from pathlib import Path

import numpy as np
from cli.test_cli import FORBID_NETWORK
from helpers import compute_dice, start_gump, wait_for_exit

from gumpnet.imaging.io.nifti import read_nifti
from gumpnet.imaging.orientation import CanonicalOrientation


def test_documented_onnx_example_matches_the_predicted_mask(trained, predict, mask, scan_file, tmp_path, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    result = wait_for_exit(start_gump(trained, "export", "--onnx", "-o", tmp_path / "nets.zip", prelude=FORBID_NETWORK))
    assert (result.code, result.text.count("agrees with torch"), "NETWORK" in result.text) == (0, 2, False)
    with zipfile.ZipFile(tmp_path / "nets.zip") as archive:
        assert b"gumpnet/network" not in archive.read("fold_0/levelset.onnx")
        assert json.loads(archive.read("fold_0/model.json"))["validation_scores"]
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    example = {}
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)

    predict()
    (scan,) = read_nifti(scan_file)
    orientation = CanonicalOrientation.from_grid(scan.grid, "axial")
    stack, expected = orientation.get_view(scan.voxels), orientation.get_view(mask())
    actual = np.stack([example["segment"](stack, orientation.spacing_mm, index) for index in range(len(stack))])
    assert min(compute_dice(actual == value, expected == value) for value in (25, 77, 78)) > 0.93
