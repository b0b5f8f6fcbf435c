"""Clients that drive the review server's routes in this process."""

import time

import numpy as np
from helpers import write_scan

from gumpnet.data.label_maps import LabelMap
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.volume import LPS_TO_RAS, Grid, Volume
from gumpnet.paths import DataDirectories
from gumpnet.reporting import Reporter
from gumpnet.review import learning
from gumpnet.review.command import ReviewOptions, open_worklist
from gumpnet.review.jobs import JobRunner
from gumpnet.review.server import create_app
from gumpnet.store.model import Model

LABELS = "sacrum=1,left_hip=2,right_hip=3"
SAME_ORIGIN_HEADERS = {"Origin": "http://localhost"}


def make_square(x0, y0, x1, y1):
    return [[x0, y0], [x1, y0], [x1, y1], [x0, y1]]


def write_cases(root, names, with_masks=(), shape=(64, 64, 24)):
    """Write phantoms to `root / "in"` and the masks of `with_masks` to `root / "out"`. Return all masks by name."""
    references = {name: write_scan(root / f"in/{name}.nii.gz", seed, shape) for seed, name in enumerate(names)}
    for name in with_masks:
        save_nifti(references[name], root / f"out/{name}.nii.gz")
    return {name: reference.voxels for name, reference in references.items()}


def write_labels(root, name, mask):
    """Write the case `name` with `mask`, which is indexed as displayed, and a scan that is bright where `mask` is."""
    grid = Grid(mask.T.shape, LPS_TO_RAS)
    noise = np.random.default_rng(0).integers(0, 10, grid.shape, np.int16)
    save_nifti(Volume(noise + np.int16(100) * mask.T, grid), root / f"in/{name}.nii.gz")
    save_nifti(Volume(mask.T, grid), root / f"out/{name}.nii.gz")


class ReviewClient(Reporter):
    """A review of the scans in `root / "in"`. Creating another simulates a restart after a crash."""

    def __init__(self, root, model=None, labels=LABELS, **options):
        self.messages = []
        model_options = (
            {"folds": [Model.open(model)]} if model else {"labels": labels and LabelMap.parse(labels).source}
        )
        self.worklist = open_worklist(
            DataDirectories.from_root(root), root / "in", root / "out", ReviewOptions(**model_options, **options), self
        )
        self.jobs = JobRunner(self)
        self.http = create_app(self.worklist, self.jobs, DataDirectories.from_root(root), "secret").test_client()

    def say(self, message):
        self.messages.append(message)

    def get(self, path, expected_status=200):
        return _parse_response(self.http.get(f"/secret/{path}"), expected_status)

    def post(self, path, expected_status=200, **content):
        return _parse_response(
            self.http.post(f"/secret/{path}", json=content, headers=SAME_ORIGIN_HEADERS), expected_status
        )

    def get_rows(self):
        return {row["name"]: row for row in self.get("worklist")["cases"]}

    def open_tab(self, name=None, tab_id="one"):
        return TabClient(self, self.get_rows()[name]["number"] if name else 0, tab_id)

    def create_drafts(self):
        self.jobs.start_job("Drafts", lambda job: learning.create_initial_drafts(self.worklist, job))
        return self.wait_for_job()

    def wait_for_job(self):
        deadline = time.monotonic() + 600
        while (job := self.get("worklist")["job"])["isRunning"]:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        return job


class TabClient:
    def __init__(self, client, case_index, name):
        self.client, self.path, self.name = client, f"cases/{case_index}", name
        self.reload()

    def reload(self):
        self.overview = self.client.get(f"{self.path}/overview?tab={self.name}")
        self.status = self.overview["status"]
        return self.status

    def poll_status(self):
        """Fetch the status as the page does periodically, which does not count as showing another's change."""
        self.status = self.client.get(f"{self.path}/status?tab={self.name}&seen={self.status['revision']}")
        return self.status

    def post_action(self, action, expected_status=200, **content):
        """Post `action` and return the response's message."""
        path = f"{self.path}/{action}?tab={self.name}&seen={self.status['revision']}"
        response = self.client.post(path, expected_status, **content)
        if expected_status != 200:
            return response
        self.response, self.status = response, response["status"]
        return response.get("message")

    def post_edit(self, tool, index, plane="axial", expected_status=200, **fields):
        return self.post_action("edit", expected_status, edit={"tool": tool, "plane": plane, "index": index, **fields})

    def get_label_indices(self, plane="axial"):
        """Return the displayed mask, indexed (slice, row, column)."""
        return self._get_slices(plane, "mask")

    def get_preview(self):
        """Return the previewed edit, indexed (slice, row, column): 1 where it adds, and 2 where it erases."""
        return self._get_slices("axial", f"preview?tab={self.name}")

    def _get_slices(self, plane, route):
        count, *shape = self.overview["planes"][plane]["shape"]
        slices = [self.client.get(f"{self.path}/{plane}/{index}/{route}") for index in range(count)]
        return np.frombuffer(b"".join(slices), np.uint8).reshape(count, *shape)


def _parse_response(response, expected_status):
    assert response.status_code == expected_status, response.text
    return response.json or (response.data if expected_status == 200 else response.text)
