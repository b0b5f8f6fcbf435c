"""Compare gumpnet with its peers, as whole processes. Needs `pip install ".[benchmarks]"` and an idle machine.

python benchmarks/side_by_side.py -d 1 --scan SCAN_0000.nii.gz --truth MASK.nii.gz --work EMPTY_DIRECTORY [-device cuda]
python benchmarks/side_by_side.py -d 27 --work EMPTY_DIRECTORY --parts plan predict

Without --scan it takes fold 0's validation cases. -m names the model, which is otherwise the dataset's fold 0.
nnU-Net's time hardly depends on its weights, so it gets random ones that predict only background, and its fastest fair
setting: 2d, one fold, no mirroring. The script fails if the device's mask scores over 0.002 Dice below that of the CPU
in float32. On a GPU it also times both tools' training.
"""

import argparse
import json
import re
import shutil
import sys
from pathlib import Path

from processes import Cost, measure_median_cost, measure_process

from gumpnet.data.dataset import find_raw_dataset
from gumpnet.data.splits import SPLITS_FILE, Split
from gumpnet.files import read_json
from gumpnet.paths import DataDirectories, parse_dataset_name

BENCHMARK_DIRECTORY = Path(__file__).parent
PARTS = ("plan", "predict", "precision", "paper", "evaluate", "train")
MAX_DICE_LOSS = 0.002

SURFACE_DISTANCE_SCRIPT = """
import sys, nibabel, numpy as np, surface_distance as sd
images = [nibabel.load(file) for file in sys.argv[1:]]
truth, predicted = (np.asarray(image.dataobj) for image in images)
for value in range(1, truth.max() + 1):
    pair = truth == value, predicted == value
    dice = sd.compute_dice_coefficient(*pair)
    distances = sd.compute_surface_distances(*pair, images[0].header.get_zooms())
    hausdorff = [sd.compute_robust_hausdorff(distances, percent) for percent in (100, 95)]
    print(dice, dice / (2 - dice), hausdorff, sd.compute_average_surface_distance(distances))
"""

# Slice 0 is left to the detector, so that it runs on the whole scan.
REFERENCE_BOXES_SCRIPT = """
import sys, json, nibabel, numpy as np
truth, labels, boxes = np.asarray(nibabel.load(sys.argv[1]).dataobj), json.load(open(sys.argv[2]))["labels"], []
for index in range(1, truth.shape[2]):
    for label, value in labels.items():
        coordinates = np.argwhere(truth[:, :, index] == value) if value else None
        if value:
            box = np.r_[coordinates.min(axis=0), coordinates.max(axis=0)].tolist() if coordinates.size else "absent"
            boxes.append({"label": label, "slices": index, "box": box})
json.dump({"coordinates": "voxel", "cases": {"scan": {"slice_axis": 2, "boxes": boxes}}}, open(sys.argv[3], "w"))
"""


def print_comparison(task: str, gump_cost: Cost, peer: str, peer_cost: Cost) -> None:
    print(
        f"{task}: gumpnet {gump_cost}; {peer} {peer_cost}; {peer_cost.seconds / gump_cost.seconds:.1f} times as fast",
        flush=True,
    )


class Comparison:
    def __init__(self, raw: Path, work_directory: Path, device: str, model: str | None) -> None:
        self.raw, self.work, self.device, self.dataset = raw, work_directory, device, parse_dataset_name(raw.name)[0]
        self.model = ("-m", model) if model else ("-d", self.dataset, "-f", 0)
        self.env = {
            "GUMP_PREPROCESSED": str(work_directory / "preprocessed"),
            "nnUNet_raw": str(raw.parent),
            "nnUNet_preprocessed": str(work_directory / "nnunet_preprocessed"),
            "nnUNet_results": str(work_directory / "nnunet_results"),
        }
        self.training_env = self.env | {"GUMP_RESULTS": str(work_directory / "results")}
        self.nnunet_prediction: Cost | None = None

    def run_gump_predict(self, output: str, *options: object, env: dict[str, str] | None = None) -> Cost:
        files = ("-i", self.work / "in", "-o", self.work / output, "--overwrite")
        return measure_process("gump", "predict", *files, "-device", self.device, *options, env=env)

    def run_nnunet_training(self, minutes: float) -> Cost:
        env = self.env | ({"nnUNet_n_proc_DA": "0"} if self.device == "cpu" else {})
        return measure_process(
            "python", BENCHMARK_DIRECTORY / "nnunet_training.py", self.dataset, minutes, self.device, env=env
        )

    def compare_plan(self) -> None:
        def run_gump_plan() -> Cost:
            shutil.rmtree(self.work / "preprocessed", ignore_errors=True)
            return measure_process("gump", "plan_and_preprocess", "-d", self.dataset, "-np", 2, env=self.env)

        command = ("nnUNetv2_plan_and_preprocess", "-d", self.dataset, "-c", "2d", "-np", 2, "-npfp", 2)
        print_comparison(
            "plan_and_preprocess",
            measure_median_cost(run_gump_plan),
            "nnU-Net",
            measure_process(*command, env=self.env),
        )

    def compare_predict(self) -> None:
        self.run_nnunet_training(0)
        files = ("-d", self.dataset, "-f", 0, "-i", self.work / "in", "-o", self.work / "nnunet_out")
        fastest = ("-c", "2d", "-tr", "nnUNetTrainerNoMirroring", "--disable_tta", "-npp", 1, "-nps", 1)
        peer_cost = self.nnunet_prediction = measure_process(
            "nnUNetv2_predict", *files, *fastest, "-device", self.device, env=self.env
        )
        print_comparison(
            "predict", measure_median_cost(lambda: self.run_gump_predict("out", *self.model)), "nnU-Net", peer_cost
        )

    def compare_precision(self) -> None:
        scores = []
        for output, options, env in (("out", (), None), ("exact", ("-device", "cpu"), {"GUMP_FLOAT32": "1"})):
            cost = self.run_gump_predict(output, *self.model, *options, env=env)
            measure_process("gump", "evaluate", "-r", self.work / "truth", "-p", self.work / output)
            means = json.loads((self.work / output / "summary.json").read_bytes())["mean"]
            scores.append([metrics["Dice"] for metrics in means.values()])
        loss = max(exact - fast for fast, exact in zip(*scores, strict=True))
        print(f"precision: the CPU in float32 takes {cost}, and is at most {loss:.5f} Dice better", flush=True)
        if loss > MAX_DICE_LOSS:
            sys.exit(f"That is more than {MAX_DICE_LOSS}.")

    def compare_paper(self) -> None:
        """Time the paper configuration. With reference boxes, its time does not depend on its weights either."""
        model_options = ("-d", self.dataset, "-c", "paper")
        measure_process("gump", "plan_and_preprocess", *model_options, env=self.env)
        measure_process(
            "gump",
            "train",
            *model_options,
            "-f",
            "all",
            "--minutes",
            0.3,
            "-device",
            self.device,
            env=self.training_env,
        )
        boxes = self.work / "boxes.json"
        measure_process(
            "python", "-c", REFERENCE_BOXES_SCRIPT, self.work / "truth/scan.nii.gz", self.raw / "dataset.json", boxes
        )
        gump_cost = self.run_gump_predict("paper", *model_options, "--boxes", boxes, env=self.training_env)
        if self.nnunet_prediction:
            print_comparison("predict -c paper", gump_cost, "nnU-Net", self.nnunet_prediction)
        else:
            print(f"predict -c paper: gumpnet {gump_cost}")

    def compare_evaluate(self) -> None:
        gump_cost = measure_median_cost(
            lambda: measure_process("gump", "evaluate", "-r", self.work / "truth", "-p", self.work / "out")
        )
        pair = (self.work / directory / "scan.nii.gz" for directory in ("truth", "out"))
        print_comparison(
            "evaluate", gump_cost, "surface-distance", measure_process("python", "-c", SURFACE_DISTANCE_SCRIPT, *pair)
        )

    def compare_train(self) -> None:
        """Compare training throughput in units of 512 x 512 pixels, since gumpnet trains on patches."""
        minutes = 1 if self.device == "cpu" else 7
        command = (
            "train",
            "-d",
            self.dataset,
            "-f",
            "all",
            "--minutes",
            minutes,
            "-device",
            self.device,
            "--overwrite",
        )
        log = measure_process("gump", *command, env=self.training_env).output
        model = json.loads((self.work / "results" / self.raw.name / "auto/fold_all/model.json").read_bytes())
        stage, plan = model["training"]["levelset"], model["configuration"]["levelset"]
        pixels = stage["progress"]["steps"] * stage["request"]["schedule"]["batch_size"] * plan["patch_px"] ** 2
        gump_rate = pixels / stage["progress"]["seconds"] / 512**2
        nnunet_rate = (
            float(re.findall(r"pixels per second: (\d+)", self.run_nnunet_training(minutes / 3).output)[0]) / 512**2
        )
        speedup = gump_rate / nnunet_rate
        print(f"train: gumpnet {gump_rate:.3g}, nnU-Net {nnunet_rate:.3g} slices/s; {speedup:.1f} times as fast")
        print(*re.findall(r".*(?:of the time|compile).*", log), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-d", dest="dataset", required=True)
    parser.add_argument("-device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="Each needs what the earlier ones left in --work.")
    parser.add_argument("-m", dest="model")
    for option in ("--scan", "--truth", "--work"):
        parser.add_argument(option, type=Path, required=option == "--work")
    arguments = parser.parse_args()
    raw, work_directory = (
        find_raw_dataset(DataDirectories.from_environment(), arguments.dataset),
        arguments.work.resolve(),
    )
    pairs = {"scan": ([arguments.scan], arguments.truth)}
    if not arguments.scan:
        held_out = read_json(raw.directory / SPLITS_FILE, list[Split])[0].val
        pairs = {case.name: (case.channels, case.label_file) for case in raw.cases if case.name in held_out}
    for directory in ("in", "truth"):
        (work_directory / directory).mkdir(parents=True, exist_ok=True)
    for name, (channels, truth) in pairs.items():
        shutil.copyfile(truth, work_directory / "truth" / f"{name}.nii.gz")
        for channel_index, file in enumerate(channels):
            shutil.copyfile(file, work_directory / "in" / f"{name}_{channel_index:04d}.nii.gz")
    comparison = Comparison(raw.directory, work_directory, arguments.device, arguments.model)
    for part in arguments.parts or [p for p in PARTS if arguments.device != "cpu" or p not in ("precision", "train")]:
        getattr(comparison, f"compare_{part}")()


if __name__ == "__main__":
    main()
