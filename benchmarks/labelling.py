"""Simulate a user of `gump review` through the server's routes, with strokes derived from the reference masks.

python benchmarks/labelling.py strokes RAW/Dataset001_Pelvis [-m MODEL]    # ref2's sacrum, against a plain brush
python benchmarks/labelling.py waits RAW/Dataset001_Pelvis [-m MODEL]      # in Chromium, on colon3
python benchmarks/labelling.py learn RAW/Dataset038_CHAOST2 --work EMPTY_DIRECTORY
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import psutil
from true_strokes import simulate_stroke, trace_lassos

from gumpnet.data.dataset import open_dataset
from gumpnet.imaging.io.reader import read_labels
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.overlap import compute_dice
from gumpnet.store.model import Model

GUMP = [sys.executable, "-u", "-m", "gumpnet"]
STROKE_COUNT, INITIAL_SCAN_COUNT, INITIAL_SLICE_COUNT, SCANS_PER_ROUND, STROKES_PER_CLASS = 40, 3, 5, 2, 5


class ReviewServer:
    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process
        self.url = next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
        threading.Thread(target=process.stdout.read, daemon=True).start()

    def send_request(self, path: str, content: dict | None = None):
        data = None if content is None else json.dumps(content).encode()
        request = urllib.request.Request(self.url + path, data, {"Origin": "/".join(self.url.split("/")[:3])})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return json.load(response) if "json" in response.headers["Content-Type"] else response.read()
        except urllib.error.HTTPError as error:
            sys.exit(f"{path}: {error.read().decode()}")

    def wait_for_job(self) -> list[dict]:
        """Wait until the background job ends, and return the worklist."""
        while (response := self.send_request("worklist"))["job"]["isRunning"]:
            time.sleep(2)
        if response["job"]["hasFailed"]:
            sys.exit(response["job"]["message"])
        return response["cases"]

    def get_cpu_seconds(self) -> float:
        return sum(psutil.Process(self.process.pid).cpu_times()[:4])


@contextmanager
def run_server(scans: Path, output: Path, *options: str):
    command = [*GUMP, "review", "-i", scans, "-o", output, "--no-browser", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield ReviewServer(process)
        finally:
            process.terminate()


class OpenCase:
    def __init__(self, server: ReviewServer, case_index: int, reference_file: Path, names: list[str]) -> None:
        self.server, self.path, self.names, self.reference = (
            server,
            f"cases/{case_index}",
            names,
            read_labels(reference_file),
        )
        overview = server.send_request(f"{self.path}/overview?tab=user")
        self.plane, self.revision = overview["mainPlane"], overview["status"]["revision"]
        self.orientation = CanonicalOrientation.from_grid(self.reference.grid, self.plane)

    def post_action(self, action: str, **content) -> dict:
        return self.server.send_request(f"{self.path}/{action}?tab=user&seen={self.revision}", content)

    def fetch_mask(self) -> np.ndarray:
        mask = np.empty(self.reference.grid.shape, np.uint8, order="F")
        for index, plane in enumerate(self.orientation.get_view(mask)):
            plane[:] = np.frombuffer(
                self.server.send_request(f"{self.path}/{self.plane}/{index}/mask"), np.uint8
            ).reshape(plane.shape)
        return mask

    def apply_strokes(self, label_index: int, tool: str, count: int) -> list[float]:
        """Apply up to `count` strokes of `tool`, and return the class's Dice initially and after each."""
        reference, predicted = self.reference.voxels == label_index, self.fetch_mask() == label_index
        scores = [compute_dice(predicted, reference)]
        while len(scores) <= count and (stroke := simulate_stroke(predicted, reference, self.reference.grid)):
            self.post_action("edit", edit={"tool": tool, "label": self.names[label_index - 1], **asdict(stroke)})
            predicted = self.fetch_mask() == label_index
            scores.append(compute_dice(predicted, reference))
        return scores

    def trace_slices(self, indices) -> int:
        """Correct the slices at `indices` exactly with the lasso, and return the number of lassos."""
        reference, predicted, count = (
            self.orientation.get_view(self.reference.voxels),
            self.orientation.get_view(self.fetch_mask()),
            0,
        )
        for index in indices:
            for label_index, name in enumerate(self.names, 1):
                if not np.array_equal(predicted[index] == label_index, reference[index] == label_index):
                    location = {"plane": self.plane, "index": index, "label": name}
                    self.post_action("edit", edit={"tool": "clear", "last": index, **location})
                    for erase, points in trace_lassos(reference[index] == label_index):
                        self.post_action("edit", edit={"tool": "lasso", "erase": erase, "points": points, **location})
                        count += 1
        assert np.array_equal(self.orientation.get_view(self.fetch_mask())[list(indices)], reference[list(indices)])
        return count


def compare_tools(dataset: Path, model: str, work_directory: Path) -> None:
    names = open_dataset(dataset).labels.names
    with run_server(dataset / "imagesTs/ref2_0000.nii.gz", work_directory, "-m", model) as server:
        case = OpenCase(server, 0, dataset / "labelsTs/ref2.nii.gz", names)
        for tool in ("stroke", "brush"):
            print(
                tool, *(f"{score:.3f}" for score in case.apply_strokes(names.index("sacrum") + 1, tool, STROKE_COUNT))
            )
            while case.post_action("undo")["status"]["canUndo"]:
                pass


def measure_latency(dataset: Path, model: str, work_directory: Path) -> None:
    """Time the page from a mouse release, or the key for the next case, until it has drawn all three planes."""
    from playwright.sync_api import sync_playwright

    names, scans = open_dataset(dataset).labels.names, work_directory / "scans"
    scans.mkdir()
    for name in ("first", "second"):
        (scans / f"{name}.nii.gz").symlink_to((dataset / "imagesTs/colon3_0000.nii.gz").resolve())
    with run_server(scans, work_directory / "out", "-m", model) as server, sync_playwright() as playwright:
        server.wait_for_job()
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(server.url)

        def time_action(action) -> float:
            page.wait_for_selector("main[aria-busy=false]")
            page.evaluate(_START_TIMER_JS)
            action()
            return page.evaluate("window.latencyMs") / 1000

        page.wait_for_selector("main[aria-busy=false]")
        case, durations_s = OpenCase(server, 0, dataset / "labelsTs/colon3.nii.gz", names), []
        for label_index in (1, 2, 3) * 2:
            stroke = simulate_stroke(
                case.fetch_mask() == label_index, case.reference.voxels == label_index, case.reference.grid
            )
            page.keyboard.press(str(label_index))
            page.fill("#radius", f"{stroke.radius_mm:.1f}")
            page.locator(f"[data-plane={stroke.plane}] input").fill(str(stroke.index))
            page.check("#erase" if stroke.erase else "#add")
            page.wait_for_selector("main[aria-busy=false]")
            first, *others = page.evaluate(_TO_SCREEN_JS, [stroke.plane, stroke.points])
            page.mouse.move(*first)
            page.mouse.down()
            for point in others:
                page.mouse.move(*point)
            durations_s.append(time_action(page.mouse.up))
        print(f"A stroke: median {np.median(durations_s):.2f} s, longest {max(durations_s):.2f} s")
        print(f"The next case, prefetched: {time_action(lambda: page.keyboard.press('.')):.2f} s")
    with run_server(scans, work_directory / "out", "-m", model) as server:
        start_s = time.perf_counter()
        server.send_request("cases/1/overview")
        print(f"A case that was not prefetched: {time.perf_counter() - start_s:.2f} s more")


_START_TIMER_JS = """() => { window.latencyMs = new Promise((resolve) => {
    let startMs;
    for (const kind of ["pointerup", "keydown"]) addEventListener(kind, (e) => (startMs ??= e.timeStamp), true);
    new MutationObserver(([{ target }]) => target.ariaBusy === "false" && startMs &&
        requestAnimationFrame(() => resolve(performance.now() - startMs))
    ).observe(document.querySelector("main"), { attributeFilter: ["aria-busy"] });
}); }"""
_TO_SCREEN_JS = """async ([plane, points]) => {
    const view = (await import("./views.js")).views[plane], { left, top } = view.canvas.getBoundingClientRect();
    return points.map((point) => view.toScreen(point)).map(([x, y]) => [x + left, y + top]);
}"""


def benchmark_learning(dataset: Path, minutes: float, work_directory: Path) -> None:
    """Annotate and train on fold 0's training scans for three rounds. Its validation scans are only scored."""
    raw, split = open_dataset(dataset), json.loads((dataset / "splits_final.json").read_text())[0]
    os.environ.update(
        {f"GUMP_{kind.upper()}": str(work_directory / kind) for kind in ("raw", "preprocessed", "results")}
    )
    by_name, names = {case.name: case for case in raw.cases}, raw.labels.names
    for subset in ("train", "val"):
        (work_directory / subset).mkdir()
        for file in (file for name in split[subset] for file in by_name[name].channels):
            (work_directory / subset / file.name).symlink_to(file.resolve())
    labels = ",".join(f"{name}={value}" for name, value in raw.labels.value_by_name.items())
    with run_server(work_directory / "train", work_directory / "out", "--labels", labels) as server:
        rows = server.wait_for_job()
        for round_index in range(3):
            for row in rows[: SCANS_PER_ROUND if round_index else INITIAL_SCAN_COUNT]:
                case = OpenCase(server, row["number"], by_name[row["name"]].label_file, names)
                print(f"{row['name']}: {correct_case(case) if round_index else label_slices(case)}", flush=True)
            start_s, cpu_s = time.monotonic(), server.get_cpu_seconds()
            server.send_request("learn", {"minutes": minutes})
            rows = server.wait_for_job()
            (fold,) = (work_directory / "results").glob("*/auto/fold_all")
            steps = {stage: record.progress.steps for stage, record in Model.open(fold).metadata.training.items()}
            cost = f"{time.monotonic() - start_s:.0f} s, {server.get_cpu_seconds() - cpu_s:.0f} CPU s, steps {steps}"
            predictions = work_directory / f"round{round_index}"
            subprocess.run(
                [*GUMP, "predict", "-m", fold, "-i", work_directory / "val", "-o", predictions],
                check=True,
                stdout=subprocess.DEVNULL,
            )
            pairs = [
                [read_labels(f).voxels for f in (predictions / f"{n}.nii.gz", by_name[n].label_file)]
                for n in split["val"]
            ]
            scores = [
                np.mean([compute_dice(a == value, b == value) for a, b in pairs])
                for value in raw.labels.value_by_name.values()
            ]
            print(f"Round {round_index}: mean Dice {np.mean(scores):.3f} {np.round(scores, 3)}; {cost}", flush=True)


def label_slices(case: OpenCase) -> str:
    """Label and approve slices of `case` that are evenly spread over its foreground."""
    foreground_indices = np.flatnonzero(case.orientation.get_view(case.reference.voxels).any(axis=(1, 2)))
    indices = foreground_indices[
        ((np.arange(INITIAL_SLICE_COUNT) + 0.5) * len(foreground_indices) / INITIAL_SLICE_COUNT).astype(int)
    ].tolist()
    count = case.trace_slices(indices)
    for index in indices:
        case.post_action("approve", index=index)
    return f"slices {indices} with {count} lassos"


def correct_case(case: OpenCase) -> str:
    curves = [
        case.apply_strokes(label_index, "stroke", STROKES_PER_CLASS) for label_index in range(1, len(case.names) + 1)
    ]
    count = case.trace_slices(range(case.orientation.shape[0]))
    case.post_action("approve")
    before, after = (np.mean([curve[end] for curve in curves]) for end in (0, -1))
    return f"Dice {before:.3f}, {after:.3f} after strokes, then exact with {count} lassos"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("strokes", "waits", "learn"))
    parser.add_argument("dataset", type=Path)
    parser.add_argument("-m", "--model", default="pelvis")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--work", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = arguments.work or Path(temporary)
        directory.mkdir(parents=True, exist_ok=True)
        if arguments.job == "learn":
            benchmark_learning(arguments.dataset, arguments.minutes, directory)
        else:
            {"strokes": compare_tools, "waits": measure_latency}[arguments.job](
                arguments.dataset, arguments.model, directory
            )
