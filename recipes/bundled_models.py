"""Train the bundled models `trauma` and `pelvis` with `gump`, and copy them into the package.

python recipes/bundled_models.py --totalsegmentator SUBJECTS --pelvic CT ... --torso CT ... --limb CT ...

Dataset 2 must be PENGWIN, preprocessed. `--pelvic` scans show part of a pelvis and have no labels. `--torso` scans
show neither pelvis nor femur, and `--limb` scans neither pelvis nor spine. docs/pelvis-model.md lists them.

1. Dataset 902 joins PENGWIN and TotalSegmentator through partial labels. Its model is the labeller.
2. In dataset 903 the labeller has completed the labels of many cases. The first round is trained on it, from the
   labeller's detector and the level sets of the default model of dataset 2.
3. Dataset 905 adds thighs, lower legs, heads and upper lumbar spines. `trauma` is trained on it, from the first round.
4. Dataset 906 has the same masks without femurs and spine. `pelvis` is trained on it, from the detector of `trauma`
   and the level sets of the default model.

Running the recipe again resumes it.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cc3d
import nibabel
import numpy as np
from cases import (
    Case,
    Volumes,
    crop_slices,
    derive_case,
    keep_bones_only,
    label_femur,
    read_voxels,
    tilt_volumes,
    write_mask,
)

REPOSITORY = Path(__file__).resolve().parents[1]
PELVIS = {"sacrum": 1, "left_hip": 2, "right_hip": 3}
FEMURS, SPINE = {"left_femur": 4, "right_femur": 5}, {"lumbar_spine": 6}
TRAUMA = PELVIS | FEMURS | SPINE
# TotalSegmentator's hips are about an eighth larger than PENGWIN's, so they are not imported.
STRUCTURES = "left_femur=femur_left,right_femur=femur_right,lumbar_spine=" + "+".join(
    f"vertebrae_L{level}" for level in range(1, 6)
)
# Numbers of PENGWIN's cases. Copies with only the bones keep the masked negatives from suppressing a masked crest.
LABELLER_COUNT, COMPLETED_COUNT, VALIDATION_COUNT = 16, 24, 4
TRAUMA_MASKED_COUNT, PELVIS_MASKED_COUNT = 4, 16
FIRST_ROUND_VALIDATION_SUBJECT = "s0001"
MIN_COMPONENT_FRACTION = 0.05
# The labeller's masks that were wrong in their overlays. These classes stay unlabelled.
REJECTED_CLASSES = dict.fromkeys(("abd_pancreas001", "petct_flt001_lower"), tuple(SPINE)) | dict.fromkeys(
    ("pengwin_027", "sts003", "sts015", "sts020", "sts023", "sts031"), tuple(FEMURS)
)
# Of the `--torso` scans, these end above the lumbar spine. Only `trauma` is told so.
THORACIC_SCANS = ("chest_fcp001", "petct_flt001_upper")
# Ranges of slices, as fractions from the inferior end, that were chosen in the scans' projections.
ALL_SLICES = (0, 1)
THIGH_SLICES = dict.fromkeys((f"sts{n:03}" for n in (4, 9, 16, 22, 24, 27, 33, 39, 41, 43, 45)), ALL_SLICES)
THIGH_SLICES |= {"sts017": (0.15, 1), "sts051": (0.5, 1)}
# These show none of the classes.
EMPTY_SLICES = dict.fromkeys(("sts008", "sts032", "sts037", "sts049", "abd_kits072"), ALL_SLICES)
EMPTY_SLICES |= {"sts028": (0, 0.72), "sts035": (0, 0.88)}
EMPTY_SLICES |= {"chest_nsclc042": (0.35, 1), "abd_pda189": (0.55, 1), "abd_crlm1004": (0.65, 1)}
HEAD_SCAN, HEAD_SLICES, NECK_SUBJECTS = "petct_flt001_upper", (0.3, 0.9), ("s0002", "s0003")
# Each tilted copy has an angle in degrees and a slice spacing in mm. Few subjects show L1, so copies weight them.
HEAD_TILTS = ((-28, 5), (-14, 3), (14, 5), (28, 3))
SPINE_TILTS = dict.fromkeys(("s0001", "s0006", "s0009"), ((-12, 1.5), (-6, 3), (8, 1.5)))
STAGES = ("detector", "levelset")


@dataclass(frozen=True)
class Run:
    """The schedule of one dataset: epochs of 100 steps by stage, and what differs from the plans of dataset 2."""

    dataset: str
    labels: dict[str, int]
    epochs: dict[str, int]
    learning_rate: float
    edge_widths: tuple[int, ...] | None = None


# The labeller starts from the model of release 0.2.0, so it has that model's edge detector.
LABELLER_RUN = Run("Dataset902_Labeller", TRAUMA, {"detector": 45, "levelset": 25}, 0.008, (16, 48, 64))
FIRST_ROUND_RUN = Run("Dataset903_Trauma", TRAUMA, {"detector": 70, "levelset": 20}, 0.006)
TRAUMA_RUN = Run("Dataset905_Trauma", TRAUMA, {"detector": 130, "levelset": 25}, 0.005)
PELVIS_RUN = Run("Dataset906_Pelvis", PELVIS, {"detector": 40, "levelset": 15}, 0.002)


def run_gump(*arguments: object) -> None:
    """Run one `gump` command, and stop the recipe if it fails."""
    subprocess.run([sys.executable, "-m", "gumpnet", *map(str, arguments)], check=True)


class Recipe:
    """The four training runs, in the directories that `gump` uses."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        from gumpnet.paths import DataDirectories

        self.arguments, self.directories = arguments, DataDirectories.from_environment()
        (self.pengwin,) = self.directories.raw.glob("Dataset002_*")
        self.work_directory = self.directories.results / "bundled_models"
        self.split = json.loads((self.pengwin / "splits_final.json").read_bytes())[0]

    def list_pengwin_cases(self, names: list[str]) -> list[Case]:
        """Return the PENGWIN cases of these `names`."""
        images, masks = self.pengwin / "imagesTr", self.pengwin / "labelsTr"
        return [Case(n, images / f"{n}_0000.nii.gz", masks / f"{n}.nii.gz", (*FEMURS, *SPINE)) for n in names]

    def import_totalsegmentator(self) -> list[Case]:
        """Return the subjects with their femurs and spine. The pelvis is unlabelled wherever a subject shows one."""
        dataset, cases = self.directories.raw / "Dataset901_TotalSegmentator", []
        if not dataset.exists():
            run_gump("import", self.arguments.totalsegmentator, "-d", 901, "--structures", STRUCTURES)
        for imported in sorted((dataset / "labelsTr").iterdir()):
            name = imported.name.removesuffix(".nii.gz")
            image, mask = dataset / f"imagesTr/{name}_0000.nii.gz", self.work_directory / "reference" / imported.name
            voxels = read_voxels(imported)
            if not mask.exists():
                write_mask(mask, np.where(voxels, voxels + len(PELVIS), 0), image)
            cases.append(Case(name, image, mask, tuple(PELVIS) if voxels.any() else ()))
        return cases

    def create_empty_cases(self, images: list[Path], unlabelled_classes: dict[str, int]) -> list[Case]:
        """Return a case with an empty mask for each of `images`."""
        cases = []
        for image in images:
            mask = self.work_directory / "reference" / image.name
            if not mask.exists():
                write_mask(mask, np.zeros(nibabel.load(image).shape, np.uint8), image)
            cases.append(Case(image.name.removesuffix(".nii.gz"), image.resolve(), mask, tuple(unlabelled_classes)))
        return cases

    def complete_labels(self, cases: list[Case], model: Path) -> list[Case]:
        """Fill in the unlabelled classes of `cases` from the predictions of `model`. Existing labels take priority."""
        inputs, predictions = self.work_directory / "unlabelled", self.work_directory / "predicted"
        pending = [case for case in cases if not (self.work_directory / "completed" / case.mask.name).exists()]
        inputs.mkdir(parents=True, exist_ok=True)
        for case in pending:
            if not (inputs / case.mask.name).exists():
                shutil.copyfile(case.image, inputs / case.mask.name)
        if pending:
            run_gump("predict", "-m", model, "-i", inputs, "-o", predictions)
        for case in pending:
            voxels, predicted = read_voxels(case.mask).copy(order="F"), read_voxels(predictions / case.mask.name)
            accepted = [name for name in case.unlabelled_classes if name not in REJECTED_CLASSES.get(case.name, ())]
            for value in map(TRAUMA.get, accepted):
                binary_mask = (predicted == value) & (voxels == 0)
                threshold = int(MIN_COMPONENT_FRACTION * np.count_nonzero(binary_mask))
                voxels[cc3d.dust(binary_mask, threshold)] = value
            write_mask(self.work_directory / "completed" / case.mask.name, voxels, case.image)
        completed = self.work_directory / "completed"
        return [Case(c.name, c.image, completed / c.mask.name, REJECTED_CLASSES.get(c.name, ())) for c in cases]

    def create_hard_cases(self, cases: list[Case], subjects: list[Case]) -> list[Case]:
        """Return `cases` with labels for the limbs, and with copies that resemble the errors of the first round.

        Copies of `subjects` keep the pelvis unlabelled, since its model-labelled wings have holes at 1.5 mm.
        """
        by_name, copies = {case.name: case for case in cases + subjects}, []

        def derive(name: str, suffix: str, transform: Callable[..., Volumes], **arguments: object) -> Case:
            copy = derive_case(by_name[name], suffix, self.work_directory, partial(transform, **arguments))
            by_name[copy.name] = copy if name in SPINE_TILTS else replace(copy, unlabelled_classes=())
            return by_name[copy.name]

        for name, fractions in THIGH_SLICES.items():
            cropped = derive(name, "thigh", crop_slices, fractions=fractions)
            copies.append(derive(cropped.name, "labelled", label_femur, left_value=4, right_value=5))
        for name, fractions in EMPTY_SLICES.items():
            copies.append(derive(name, "empty", crop_slices, fractions=fractions))
        head = derive(HEAD_SCAN, "head", crop_slices, fractions=HEAD_SLICES)
        for name, tilts in (dict.fromkeys((head.name, *NECK_SUBJECTS), HEAD_TILTS) | SPINE_TILTS).items():
            copies += [derive(name, f"tilt{a}", tilt_volumes, angle_deg=a, slice_mm=mm) for a, mm in tilts]
        # Without these, any bone in a uniform background is taken for the pelvis, also a skull around a brain.
        copies += [derive(name, "masked", keep_bones_only) for name in (head.name, *NECK_SUBJECTS, *THORACIC_SCANS)]
        replaced = {name for name, fractions in (THIGH_SLICES | EMPTY_SLICES).items() if fractions == ALL_SLICES}
        return [case for case in cases if case.name not in replaced] + copies

    def keep_pelvis_only(self, case: Case) -> Case:
        """Return `case` with femurs and spine as background."""
        mask = self.work_directory / "pelvis_only" / case.mask.name
        if not mask.exists():
            voxels = read_voxels(case.mask)
            write_mask(mask, voxels * (voxels <= len(PELVIS)), case.image)
        return replace(case, mask=mask, unlabelled_classes=tuple(n for n in case.unlabelled_classes if n in PELVIS))

    def write_plans(self, run: Run) -> None:
        """Derive the plans of `run` from those of dataset 2, whose frames small fields of view would change."""
        plans = json.loads((self.directories.preprocessed / self.pengwin.name / "plans.json").read_bytes())
        auto = plans["configurations"]["auto"] | {"atlases": None, "reasons": {}}
        auto["augmentation"]["metal_rate"] = 0.2
        auto["clean_up"] = {name: auto["clean_up"].get(name, auto["clean_up"]["sacrum"]) for name in run.labels}
        auto["levelset"]["loss"]["class_weights"] = dict.fromkeys(run.labels, round(1 / len(run.labels), 3))
        auto["levelset"]["edge"]["widths"] = run.edge_widths or auto["levelset"]["edge"]["widths"]
        for stage, epochs in run.epochs.items():
            auto[stage]["optimiser"]["learning_rate"] = run.learning_rate
            auto[stage]["cpu"]["epochs"] = auto[stage]["gpu"]["epochs"] = epochs
        labels = {"classes": [{"name": name, "values": [value]} for name, value in run.labels.items()]}
        path = self.directories.preprocessed / run.dataset / "plans.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            json.dumps(plans | {"dataset": run.dataset, "labels": labels, "configurations": {"auto": auto}})
        )

    def train_model(self, run: Run, training: list[Case], validation: list[Case], pretrained: dict[str, Path]) -> Path:
        """Train each stage of `run` from its `pretrained` model, and return the directory of the new one."""
        model, raw = self.directories.results / run.dataset / "auto/fold_0", self.directories.raw / run.dataset
        if (model / "model.json").exists():
            return model
        cases = training + validation
        description = {
            "channel_names": {"0": "CT"},
            "labels": {"background": 0} | run.labels,
            "dataset": {case.name: {"images": [str(case.image)], "label": str(case.mask)} for case in cases},
            "unlabelled_classes": {case.name: case.unlabelled_classes for case in cases if case.unlabelled_classes},
        }
        split = {"train": [case.name for case in training], "val": [case.name for case in validation]}
        raw.mkdir(exist_ok=True)
        (raw / "dataset.json").write_text(json.dumps(description, indent=2))
        (raw / "splits_final.json").write_text(json.dumps([split], indent=2))
        self.write_plans(run)
        run_gump("plan_and_preprocess", "-d", run.dataset)
        for stage, pretrained_model in pretrained.items():
            run_gump("train", "-d", run.dataset, "--stage", stage, "-pretrained_weights", pretrained_model)
        return model

    def train_all(self) -> dict[str, Path]:
        """Return the model directories by bundled name."""
        arguments, subjects = self.arguments, self.import_totalsegmentator()
        negatives = self.create_empty_cases(arguments.torso, SPINE) + self.create_empty_cases(arguments.limb, FEMURS)
        labelled = self.list_pengwin_cases(self.split["train"][:LABELLER_COUNT]) + subjects
        released = REPOSITORY / "tests/stored/2/pelvis"
        labeller = self.train_model(LABELLER_RUN, labelled + negatives, [], dict.fromkeys(STAGES, released))

        # Validation cases keep their reference labels alone, so that the predicted Dice is calibrated on those.
        validation = self.list_pengwin_cases(self.split["val"][:VALIDATION_COUNT])
        pengwin = self.list_pengwin_cases(self.split["train"] + self.split["val"][VALIDATION_COUNT:])
        incomplete = pengwin[:COMPLETED_COUNT] + self.create_empty_cases(arguments.pelvic, TRAUMA)
        incomplete += [subject for subject in subjects if subject.name != FIRST_ROUND_VALIDATION_SUBJECT]
        negatives = [replace(c, unlabelled_classes=()) if c.name in THORACIC_SCANS else c for c in negatives]
        training = self.complete_labels([case for case in incomplete if case.unlabelled_classes], labeller)
        training += [case for case in incomplete if not case.unlabelled_classes] + pengwin[COMPLETED_COUNT:] + negatives
        masked = [derive_case(c, "masked", self.work_directory, keep_bones_only) for c in pengwin[:PELVIS_MASKED_COUNT]]
        training += [replace(case, unlabelled_classes=()) for case in masked[:TRAUMA_MASKED_COUNT]]
        held_out = [subject for subject in subjects if subject.name == FIRST_ROUND_VALIDATION_SUBJECT]
        final_training = self.create_hard_cases(training + held_out, subjects)
        if arguments.stop_after_labels:
            return {}

        default_model = self.directories.results / self.pengwin.name / "auto/fold_0"
        if not (default_model / "model.json").exists():
            run_gump("train", "-d", 2)
        pretrained = {"detector": labeller, "levelset": default_model}
        first_round = self.train_model(FIRST_ROUND_RUN, training, validation + held_out, pretrained)
        trauma = self.train_model(TRAUMA_RUN, final_training, validation, dict.fromkeys(STAGES, first_round))
        final_training += masked[TRAUMA_MASKED_COUNT:]
        training, validation = (list(map(self.keep_pelvis_only, cases)) for cases in (final_training, validation))
        training = [case for case in training if not case.unlabelled_classes]
        pelvis = self.train_model(PELVIS_RUN, training, validation, pretrained | {"detector": trauma})
        return {"trauma": trauma, "pelvis": pelvis}


def main() -> None:
    """Train both models, and replace the bundled ones."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--totalsegmentator", type=Path, required=True, help="A directory of subjects to train on.")
    for option in ("--pelvic", "--torso", "--limb"):
        parser.add_argument(option, type=Path, nargs="+", required=True)
    parser.add_argument("--stop-after-labels", action="store_true", help="Stop before step 2, to inspect the masks.")
    for name, model in Recipe(parser.parse_args()).train_all().items():
        target = REPOSITORY / "gumpnet/store" / name
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        for path in model.glob("weights-*"):
            shutil.copyfile(path, target / path.name)
        # Validation cannot decide the post-processing of femurs and spine, since the labeller saw all their labels.
        metadata = json.loads((model / "model.json").read_bytes())
        metadata["cleaned_classes"] = list(metadata["configuration"]["clean_up"])
        (target / "model.json").write_text(json.dumps(metadata, indent=2) + "\n")


if __name__ == "__main__":
    main()
