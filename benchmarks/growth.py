"""Measure how run time grows with the number of classes, and with the number of boxes or components on a slice.

python benchmarks/growth.py --work EMPTY_DIRECTORY [--classes 3 100] [--boxes 100 400 1600]

The scans are synthetic: rods of random brightness in a square array, each class with a rod of its own.
"""

import argparse
import math
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
from processes import measure_process

from gumpnet.config.plans import Configuration, Plans, PostprocessingPlan
from gumpnet.data.dataset import write_dataset_metadata
from gumpnet.data.labels import Labels
from gumpnet.files import read_json
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.volume import Grid, Volume
from gumpnet.inference.crops import plan_crops
from gumpnet.inference.postprocessing import remove_small_components
from gumpnet.initialization.boxes import apply_nms
from gumpnet.initialization.coarse_masks import initialize_from_logits
from gumpnet.initialization.level_sets import compute_box_level_sets

DATASET, SIZE_PX = "Dataset001_Rods", 320

TIME_STEPS_SCRIPT = """
import sys
from gumpnet.cli.process import configure_allocator
from gumpnet.paths import DataDirectories
from gumpnet.networks.device import Device
from gumpnet.planning.prepared_dataset import open_prepared_dataset
from gumpnet.training.stages import set_up_stage
from gumpnet.training.timing import measure_seconds_per_step
configure_allocator()
prepared = open_prepared_dataset(DataDirectories.from_environment(), "1", "auto")
for stage in prepared.configuration.stages:
    setup = set_up_stage(stage, list(prepared.cached.values()), prepared.configuration, prepared.raw.labels, 0)
    batch_size = prepared.configuration.get_stage_plan(stage).cpu.batch_size
    print(stage, f"{measure_seconds_per_step(setup, batch_size, Device.choose('cpu'), 0):.3f} s", end="; ")
"""


def create_rod_labels(count: int, pitch_px: int, size_px: int) -> np.ndarray:
    """Return a slice with `count` squares, labelled from 1."""
    label_indices, per_row = np.zeros((size_px, size_px), np.uint16), math.ceil(math.sqrt(count))
    for rod_index in range(count):
        row, column = (pitch_px * cell_index + pitch_px // 4 for cell_index in divmod(rod_index, per_row))
        label_indices[row : row + pitch_px * 2 // 3, column : column + pitch_px * 2 // 3] = rod_index + 1
    return label_indices


def time_steps(count: int, work_directory: Path) -> Configuration:
    env = {f"GUMP_{name.upper()}": str(work_directory / name) for name in ("raw", "preprocessed", "results")}
    raw, rng = work_directory / "raw" / DATASET, np.random.default_rng(0)
    label_indices = np.repeat(create_rod_labels(count, SIZE_PX // 10, SIZE_PX)[..., None], 24, axis=2).astype(np.uint8)
    for case in range(2):
        image = np.r_[0, rng.uniform(50, 200, count)][label_indices] + rng.normal(0, 5, label_indices.shape)
        save_nifti(
            Volume(image.astype(np.float32), grid := Grid(label_indices.shape, np.eye(4))),
            raw / f"imagesTr/{case}_0000.nii.gz",
        )
        save_nifti(Volume(label_indices, grid), raw / f"labelsTr/{case}.nii.gz")
    write_dataset_metadata(raw, ["MRI"], {"background": 0} | {f"rod_{n}": n for n in range(1, count + 1)})
    measure_process("gump", "plan_and_preprocess", "-d", 1, env=env)
    cost = measure_process("python", "-c", TIME_STEPS_SCRIPT, env=env)
    print(f"a step with {count} classes: {cost.output}{cost.peak_gb:.2f} GB", flush=True)
    return read_json(work_directory / "preprocessed" / DATASET / "plans.json", Plans).configurations["auto"]


def time_boxes(count: int, configuration: Configuration) -> None:
    """Time each inference step on `count` boxes. The image grows with `count`, so the components keep their size."""
    size_px = 32 * math.ceil(math.sqrt(count))
    binary_mask, grid = create_rod_labels(count, 32, size_px) > 0, Grid((size_px, size_px, 1), np.eye(4))
    configuration = configuration.model_copy(update={"box_gap_mm": 4})
    transform = configuration.detector.frame.model_copy(
        update={"spacing_mm": None, "size_px": size_px}
    ).create_transform(CanonicalOrientation.from_grid(grid, "axial"))
    margins = np.where(binary_mask, 8, -8).astype(np.float32)[None]
    initialization = initialize_from_logits(margins, (), transform, configuration)
    corners, labels = np.array([box.corners for box in initialization.boxes]), Labels.from_values([1])
    rule = {"1": PostprocessingPlan(smaller_than_ml=1, farther_than_mm=5, thinner_than_mm=0.5)}
    voxels = binary_mask[..., None].astype(np.uint8)
    voxels[:40, :40] = 1
    stages: dict[str, Callable[[], object]] = {
        "suppression": lambda: apply_nms(corners, np.full((count, 1), 0.9), 0.5),
        "initialization": lambda: initialize_from_logits(margins, (), transform, configuration),
        "phi_0": lambda: compute_box_level_sets(
            initialization.boxes, [0], transform.full_roi, transform.centre, configuration.levelset
        ),
        "crops": lambda: plan_crops(initialization.boxes, transform.shape, configuration.levelset),
        "post-processing": lambda: remove_small_components(Volume(voxels.copy(), grid), labels, rule, "axial"),
    }
    times = [
        f"{name} {1000 * min(timeit.repeat(function, number=1, repeat=3)):.1f} ms" for name, function in stages.items()
    ]
    print(f"{len(initialization.boxes)} boxes: {', '.join(times)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--classes", type=int, nargs="+", default=[3, 100])
    parser.add_argument("--boxes", type=int, nargs="*", default=[100, 400, 1600])
    arguments = parser.parse_args()
    configurations = [time_steps(count, arguments.work / str(count)) for count in arguments.classes]
    for count in arguments.boxes:
        time_boxes(count, configurations[0])


if __name__ == "__main__":
    main()
