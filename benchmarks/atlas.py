"""Compare `gump atlas` with SimpleITK's demons, as whole processes: Dice and seconds for each target.

python benchmarks/atlas.py --hippocampus Task04_Hippocampus --thigh Dataset005_Thigh --work EMPTY_DIRECTORY

Hippocampus has its first five cases as atlases, and the next 40 of other subjects as targets. Each thigh is segmented
from the other two, in a process of its own.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
from hippocampus_folds import get_subject_id
from processes import measure_process

from gumpnet.data.dataset import write_dataset_metadata

METHODS = ("joint", "registration", "segmentation", "demons")
WATER_CHANNEL = 1


def copy_file(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, target)


def create_experiment(
    experiment: Path, images: dict[str, list[Path]], masks: Path, atlases: list[str], targets: list[str]
) -> Path:
    dataset = experiment / "Dataset001_Atlases"
    for names, scans, labels in (
        (atlases, dataset / "imagesTr", dataset / "labelsTr"),
        (targets, experiment / "in", experiment / "truth"),
    ):
        for name in names:
            copy_file(masks / f"{name}.nii.gz", labels / f"{name}.nii.gz")
            for channel, file in enumerate(images[name]):
                copy_file(file, scans / f"{name}_{channel:04d}.nii.gz")
    return dataset


def create_hippocampus_experiments(source: Path, work_directory: Path) -> list[Path]:
    images = {file.name.removesuffix(".nii.gz"): [file] for file in sorted((source / "imagesTr").glob("h*.nii.gz"))}
    atlases = list(images)[:5]
    targets = [name for name in images if get_subject_id(name) not in map(get_subject_id, atlases)][:40]
    dataset = create_experiment(work_directory / "hippocampus", images, source / "labelsTr", atlases, targets)
    write_dataset_metadata(dataset, ["MRI"], {"background": 0, "anterior": 1, "posterior": 2})
    return [dataset.parent]


def create_thigh_experiments(source: Path, work_directory: Path) -> list[Path]:
    names = sorted(file.name.removesuffix(".nii.gz") for file in (source / "labelsTr").glob("*.nii.gz"))
    images = {name: sorted((source / "imagesTr").glob(f"{name}_*")) for name in names}
    for target in names:
        dataset = create_experiment(
            work_directory / target, images, source / "labelsTr", [n for n in names if n != target], [target]
        )
        copy_file(source / "dataset.json", dataset / "dataset.json")
    return [work_directory / name for name in names]


def run_method(experiment: Path, method: str, demons_channel: int) -> tuple[float, float]:
    scans, output = experiment / "in", experiment / method
    if method == "demons":
        script = Path(__file__).with_name("demons.py")
        cost = measure_process("python", script, experiment / "Dataset001_Atlases", demons_channel, scans, output)
    else:
        command = ("atlas", "-d", 1, "-i", scans, "-o", output, "--method", method, "-device", "cpu", "--overwrite")
        cost = measure_process("gump", *command, env={"GUMP_RAW": str(experiment)})
    measure_process("gump", "evaluate", "-r", experiment / "truth", "-p", output)
    summary = json.loads((output / "summary.json").read_bytes())
    return summary["foreground_mean"]["Dice"], cost.seconds / len(summary["metric_per_case"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option in ("--hippocampus", "--thigh", "--work"):
        parser.add_argument(option, type=Path, required=option == "--work")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    for source, create_experiments, channel in (
        (arguments.hippocampus, create_hippocampus_experiments, 0),
        (arguments.thigh, create_thigh_experiments, WATER_CHANNEL),
    ):
        experiments = create_experiments(source, arguments.work) if source else []
        for method in arguments.methods if experiments else ():
            dice, seconds = np.transpose([run_method(experiment, method, channel) for experiment in experiments])
            print(
                f"{source.name}, {method}: Dice {dice.mean():.4f} {dice.round(3)}, {seconds.mean():.2f} s", flush=True
            )


if __name__ == "__main__":
    main()
