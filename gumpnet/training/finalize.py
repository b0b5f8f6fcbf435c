"""Turn finished checkpoints into a validated model in the directory of its fold."""

import hashlib
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean, stdev

import torch

import gumpnet
from gumpnet.config.plans import Stage
from gumpnet.data.metadata import read_codes
from gumpnet.data.splits import Split
from gumpnet.errors import GumpError
from gumpnet.evaluation.metrics import SCORES
from gumpnet.evaluation.summary import Summary
from gumpnet.networks.device import Device
from gumpnet.networks.onnx_export import convert_to_onnx
from gumpnet.networks.weights import StateDict, pack_tensors
from gumpnet.planning.prepared_dataset import PreparedDataset
from gumpnet.reporting import Reporter
from gumpnet.store.model import ATLASES_PREFIX, ONNX_PREFIX, ClassScores, Model, ModelMetadata
from gumpnet.training.checkpoint import Checkpoint
from gumpnet.training.sampling.level_sets import compute_loose_boxes_px
from gumpnet.training.validation import validate_model

UNFINISHED_DIRECTORY = "unfinished"
_VALIDATION_DIRECTORY = "validation"


def finalize_model(
    prepared: PreparedDataset,
    fold: str,
    split: Split,
    checkpoints: Mapping[Stage, Checkpoint],
    atlases: StateDict,
    directory: Path,
    device: Device,
    reporter: Reporter,
) -> Summary | None:
    """Build a model from `checkpoints` and `atlases`, validate it on `split.val`, and save it in `directory`."""
    labels = prepared.raw.labels
    weights_by_stage = {stage: checkpoint.weights for stage, checkpoint in checkpoints.items()}
    networks = {
        str(stage): torch.frombuffer(
            bytearray(convert_to_onnx(stage, state_dict, prepared.configuration, labels)[0]), dtype=torch.uint8
        )
        for stage, state_dict in weights_by_stage.items()
        if prepared.configuration.has_coarse_masks  # The paper's networks are so large that bfloat16 gains more.
    }
    stage_groups = {str(stage): state_dict for stage, state_dict in weights_by_stage.items()}
    weights = pack_tensors({ATLASES_PREFIX: atlases, ONNX_PREFIX: networks, **stage_groups})
    pretraining_hashes = {scan for checkpoint in checkpoints.values() for scan in checkpoint.config.pretrained_on}
    training_hashes = [prepared.scan_hashes[name] for name in split.train]
    training_hashes += [scan.content_hash for scan in prepared.select_unlabelled_cases(split)]
    metadata = ModelMetadata(
        gumpnet_version=gumpnet.__version__,
        dataset=prepared.raw.directory.name,
        configuration_name=prepared.configuration_name,
        fold=fold,
        labels=labels,
        configuration=prepared.configuration,
        loose_boxes_px=compute_loose_boxes_px([prepared.cached[name] for name in split.train], labels),
        cleaned_classes=(),
        codes=read_codes(prepared.raw.directory) or None,
        training={stage: checkpoint.trained_stage for stage, checkpoint in checkpoints.items()},
        weights_sha256=hashlib.sha256(weights).hexdigest(),
        trained_on=tuple(sorted(pretraining_hashes.union(training_hashes))),
        atlas_classes=tuple(labels.names[index] for index in atlases.get("class_indices", ())),
    )
    scored_names = [name for name in split.val if prepared.scan_hashes[name] not in pretraining_hashes]
    if pretraining_names := [name for name in split.val if name not in scored_names]:
        reporter.say(f"Not validated because the pretrained model had trained on them: {', '.join(pretraining_names)}.")
    training_cases = [prepared.cached[name] for name in split.train]
    if duplicate_names := [
        name for name in scored_names if any(map(prepared.cached[name].has_same_pixels, training_cases))
    ]:
        reporter.say(f"Not validated because training cases have the same pixels: {', '.join(duplicate_names)}.")
        scored_names = [name for name in scored_names if name not in duplicate_names]
    summary, staging_directory = None, directory / UNFINISHED_DIRECTORY / _VALIDATION_DIRECTORY
    shutil.rmtree(staging_directory, ignore_errors=True)
    if scored_names:
        model = Model(metadata, str(directory), lambda _: weights)
        summary, postprocessed_classes, calibration = validate_model(
            model, prepared.raw, scored_names, staging_directory, device, reporter
        )
        dice = _require_nonzero_dice(summary, directory, reporter)
        summary = summary.relocate_predictions(directory / _VALIDATION_DIRECTORY)
        summary.write(staging_directory)
        results = {
            "cleaned_classes": postprocessed_classes,
            "validation_dice": dice,
            "validation_scores": _compute_class_scores(summary),
        }
        metadata = metadata.model_copy(update=results | {"calibration": calibration})
    else:
        reporter.say("There is no held-out case, so validation is skipped and post-processing is disabled.")
    shutil.rmtree(directory / _VALIDATION_DIRECTORY, ignore_errors=True)
    if summary:
        staging_directory.rename(directory / _VALIDATION_DIRECTORY)
    Model(metadata, str(directory), lambda _: weights).save(directory)
    return summary


def _compute_class_scores(summary: Summary) -> dict[str, ClassScores]:
    by_class = {}
    for label in summary.labels.classes:
        if scored := summary.list_scored_metrics(label):
            columns = {key: [metrics[key] for metrics in scored] for key in SCORES}
            by_class[label.name] = ClassScores(
                cases=len(scored),
                mean={key: round(fmean(values), 4) for key, values in columns.items()},
                sd={key: round(stdev(values), 4) for key, values in columns.items() if values[1:]},
            )
    return by_class


def _require_nonzero_dice(summary: Summary, directory: Path, reporter: Reporter) -> dict[str, float]:
    """Return Dice by class. A model with Dice 0 throughout must not count as finished, nor replace a working one."""
    means = {label.name: summary.compute_mean(label) for label in summary.labels.classes}
    dice = {name: round(mean["Dice"], 4) for name, mean in means.items() if not math.isnan(mean["Dice"])}
    missed = [name for name, score in dice.items() if not score and means[name]["n_ref"]]
    if missed and not any(dice.values()):
        raise GumpError(
            f"Validation Dice is 0 for every class, so no model is saved in {directory}. The run was probably too "
            "short: train again with --overwrite and more --minutes or --epochs. Otherwise check in contours/ that "
            "the masks are aligned with their scans."
        )
    if missed:
        reporter.say(f"Validation Dice is 0 for {', '.join(missed)}. Train for longer, or label more cases.")
    return dice
