"""Run the whole workflow on phantoms, in a separate directory."""

from collections.abc import Iterable
from pathlib import Path

from gumpnet.data.dataset import write_dataset_metadata
from gumpnet.data.phantoms import PELVIS_LABELS, create_pelvis_phantom
from gumpnet.errors import GumpError, raise_if_errors
from gumpnet.evaluation.scoring import evaluate_predictions
from gumpnet.evaluation.summary import Summary
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.paths import DataDirectories
from gumpnet.planning.prepared_dataset import plan_and_preprocess
from gumpnet.reporting import NULL_REPORTER, Reporter
from gumpnet.store.registry import find_models
from gumpnet.training.run import train
from gumpnet.training.run_config import TrainingOptions
from gumpnet.workflows.prediction import PredictionOptions, predict_scans

DATASET_NAME = "Dataset001_Phantoms"


def _write_phantoms(image_directory: Path, mask_directory: Path, seeds: Iterable[int]) -> None:
    for seed in seeds:
        scan, mask = create_pelvis_phantom(seed)
        save_nifti(scan, image_directory / f"phantom{seed}_0000.nii.gz")
        save_nifti(mask, mask_directory / f"phantom{seed}.nii.gz")


def run_demo(root: Path, epochs: int, device: str | None = None, reporter: Reporter = NULL_REPORTER) -> Summary:
    """Train for `epochs` on phantoms under `root`, and return the scores on held-out test phantoms."""
    directories = DataDirectories.from_root(root)
    raw = directories.raw / DATASET_NAME
    if root.exists() and any(root.iterdir()) and not raw.is_dir():
        raise GumpError(f"{root} contains other files. Give -o a new or empty directory.")
    reporter.say(f"Creating phantoms in {raw}.")
    _write_phantoms(raw / "imagesTr", raw / "labelsTr", range(12))
    _write_phantoms(raw / "imagesTs", raw / "labelsTs", range(100, 103))
    write_dataset_metadata(raw, ["CT"], PELVIS_LABELS)
    plan_and_preprocess(directories, DATASET_NAME, reporter=reporter)
    train(directories, DATASET_NAME, "auto", TrainingOptions(epochs=epochs, device=device), reporter)
    models, predictions = find_models(directories, DATASET_NAME), root / "predictions"
    result = predict_scans(models, raw / "imagesTs", predictions, PredictionOptions(device=device), reporter)
    raise_if_errors(result.errors, root)
    return evaluate_predictions(raw / "labelsTs", predictions, models[0].metadata.labels, reporter)
