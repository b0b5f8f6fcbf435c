"""Plan and train with default plans on each dataset, and compare with a plain U-Net that gets the same CPU time.

python benchmarks/suite.py --work DIRECTORY [--baseline plain_unet.py] [--rows ACDC Thigh ...] [--scale 1 | --default]

GUMP_RAW must hold the datasets of docs/accuracy.md, each with its splits_final.json. Each run has one thread, float32
and a clock that counts CPU time, so several may share a machine. Finished runs are kept in --work, and not repeated.
The baseline is any script that takes DATASET SPLITS CPU_SECONDS FRAME_PX, and ends its output with fold 0's mean Dice.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from steps import compute_dice_by_step

from gumpnet.cli.process import configure_allocator, configure_libraries
from gumpnet.data.splits import SPLITS_FILE
from gumpnet.inference.segmenter import Segmenter
from gumpnet.networks.device import Device
from gumpnet.paths import DataDirectories, find_dataset
from gumpnet.planning.prepared_dataset import open_prepared_dataset, plan_and_preprocess
from gumpnet.reporting import Reporter
from gumpnet.store.model import Model
from gumpnet.training.run import train
from gumpnet.training.run_config import TrainingOptions


class Row(NamedTuple):
    dataset: str
    folds: int
    cpu_minutes: float
    """The CPU time of each fold."""
    preparation_minutes: float
    """The time that --minutes excludes: atlas selection, the level sets' initializations and the detector's mAP."""
    baseline_frame_px: int = 160


ROWS = {
    "ACDC": Row("27", 1, 10, 0.5),
    "CHAOS": Row("38", 1, 10, 0.4),
    "MS": Row("202", 5, 3, 1.05),
    "Thigh": Row("5", 3, 4, 1.5),
    "Hippocampus": Row("4", 1, 6, 0.45),
    "AxonSEM": Row("204", 1, 6, 0.5, 768),
    "Pelvis": Row("1", 1, 24, 0.6, 256),
}


class _TrainingTimer(Reporter):
    """A reporter that measures the CPU time until the last training step."""

    def __init__(self) -> None:
        self._started_s, self.minutes = time.process_time(), 0.0

    def advance(self, task: str, fraction: float, detail: str = "") -> None:
        if task == "Level sets":
            self.minutes = (time.process_time() - self._started_s) / 60


def run_gumpnet(directories: DataDirectories, dataset: str, fold: int, minutes: float | None) -> dict:
    plan_and_preprocess(directories, dataset, threads=1)
    timer, options = _TrainingTimer(), TrainingOptions(fold=str(fold), minutes=minutes, device="cpu")
    with mock.patch("gumpnet.training.loop.time", SimpleNamespace(monotonic=time.process_time, sleep=time.sleep)):
        result = train(directories, dataset, "auto", options, timer)
    prepared, model = open_prepared_dataset(directories, dataset, "auto"), Model.open(result.output_directory)
    segmenter, by_case = Segmenter([model], Device.choose("cpu")), []
    for case in prepared.raw.cases:
        if case.name in prepared.splits[fold].val:
            by_case.append(compute_dice_by_step(segmenter, *prepared.raw.load_case(case)))
    steps = np.nanmean(by_case, axis=0)
    return {
        "cpu_minutes": timer.minutes,
        "start": steps[0].tolist(),
        "final": steps[-1].tolist(),
        "cleaned": list(model.metadata.validation_dice.values()),
        "atlas_classes": model.metadata.atlas_classes,
    }


def run_baseline(script: Path, dataset: Path, fold: int, minutes: float, frame_px: int, work_directory: Path) -> str:
    splits = work_directory / f"{dataset.name}-fold{fold}.json"
    splits.write_text(json.dumps(json.loads((dataset / SPLITS_FILE).read_text())[fold:]))
    command = [sys.executable, script, dataset, splits, str(60 * minutes), str(frame_px)]
    return subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--scale", type=float, default=1, help="Factor for the minutes of each row.")
    parser.add_argument("--default", action="store_true", help="Use the planned schedules for both methods' time.")
    arguments = parser.parse_args()
    os.environ["GUMP_FLOAT32"] = "1"
    configure_allocator()
    configure_libraries()
    torch.set_num_threads(1)
    work_directory = arguments.work / ("default" if arguments.default else f"scale-{arguments.scale:g}")
    directories = DataDirectories.from_root(work_directory).model_copy(
        update={"raw": DataDirectories.from_environment().raw}
    )
    for name in arguments.rows:
        row, runs, baselines = ROWS[name], [], []
        for fold in range(row.folds):
            gump_file, baseline_file = (
                work_directory / f"{name}-{fold}.json",
                work_directory / f"{name}-{fold}-baseline.txt",
            )
            minutes = None if arguments.default else row.cpu_minutes * arguments.scale
            if not gump_file.is_file():
                scores = run_gumpnet(
                    directories,
                    row.dataset,
                    fold,
                    minutes and minutes - row.preparation_minutes * max(1, arguments.scale),
                )
                gump_file.write_text(json.dumps(scores))
            runs.append(json.loads(gump_file.read_text()))
            if arguments.baseline and not baseline_file.is_file():
                dataset, minutes = find_dataset(directories.raw, row.dataset, ""), minutes or runs[-1]["cpu_minutes"]
                baseline_file.write_text(
                    run_baseline(arguments.baseline, dataset, fold, minutes, row.baseline_frame_px, work_directory)
                )
            baselines.append(float(baseline_file.read_text().split()[-1]) if baseline_file.is_file() else np.nan)
        mean = {
            key: np.nanmean([run[key] for run in runs], axis=0) for key in ("cpu_minutes", "start", "final", "cleaned")
        }
        print(
            f"{name}: {mean['cpu_minutes']:.1f} CPU minutes; initial {mean['start'].mean():.4f}, level sets "
            f"{mean['final'].mean():.4f} {mean['final'].round(3).tolist()}, "
            f"post-processed {mean['cleaned'].mean():.4f}; plain U-Net {np.mean(baselines):.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
