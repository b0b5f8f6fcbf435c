"""Score a trained fold on its validation cases, with the same pipeline as prediction."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gumpnet.config.plans import Configuration
from gumpnet.data.dataset import LabelledCase, RawDataset
from gumpnet.data.labels import IGNORED, Labels
from gumpnet.evaluation.metrics import pair_scores
from gumpnet.evaluation.summary import CaseScores, Summary, score_case
from gumpnet.imaging.io.reader import read_labels
from gumpnet.imaging.io.writer import get_mask_suffix, save_mask
from gumpnet.imaging.overlap import compute_dice
from gumpnet.imaging.volume import Volume
from gumpnet.inference.postprocessing import remove_small_components
from gumpnet.inference.segmenter import Segmenter
from gumpnet.initialization.boxes import Box, compute_iou
from gumpnet.initialization.detector import ScanDetector
from gumpnet.networks.backends.torch_backend import TorchBackend
from gumpnet.networks.device import Device
from gumpnet.networks.ensembles import DetectorEnsemble
from gumpnet.networks.weights import StateDict
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.reporting import Reporter
from gumpnet.store.calibration import Calibration
from gumpnet.store.model import Model
from gumpnet.training.calibration import collect_corrupted_samples, collect_samples, fit_calibration

_MIN_CONFIDENCE_FOR_MAP = 0.01


def compute_mean_average_precision(predicted: Sequence[Sequence[Box]], expected: Sequence[Sequence[Box]]) -> float:
    """Return mAP@0.5 over the classes in `expected`. It and `predicted` contain one list of boxes for each slice."""
    from gumpnet.networks.yolo import compute_average_precision

    scores = []
    for class_index in {box.class_index for boxes in expected for box in boxes}:
        unmatched = [
            np.reshape([b.corners for b in boxes if b.class_index == class_index], (-1, 4)) for boxes in expected
        ]
        reference_count = sum(map(len, unmatched))
        ranked = [(n, box) for n, boxes in enumerate(predicted) for box in boxes if box.class_index == class_index]
        is_true_positive = []
        for index, box in sorted(ranked, key=lambda entry: -entry[1].confidence):
            ious = compute_iou(box.corners, unmatched[index])
            is_true_positive.append(ious.max(initial=0) >= 0.5)
            if is_true_positive[-1]:
                unmatched[index] = np.delete(unmatched[index], ious.argmax(), axis=0)
        true_positives = np.cumsum(is_true_positive)
        recall, precision = true_positives / reference_count, true_positives / np.arange(1, len(ranked) + 1)
        scores.append(compute_average_precision(recall, precision) if ranked else 0)
    return float(np.mean(scores)) if scores else float("nan")


def compute_detector_map50(
    weights: StateDict, cases: Sequence[CachedCase], configuration: Configuration, labels: Labels, device: Device
) -> float:
    """Return mAP@0.5 of the detector with `weights` on the slices of `cases`, before box tracking."""
    ensemble = DetectorEnsemble([weights], configuration, labels, TorchBackend(device))
    predicted, expected = [], []
    for case in cases:
        transform, images = case.get_transform("detector"), case.get_images("detector")
        indices = sorted(set(range(len(images))) - set(case.slices_with_ignored))
        detector = ScanDetector(ensemble, images.__getitem__, case.orientation)
        if configuration.detector.dense:
            initializations = detector.compute_initializations()
            detected = [
                [box.with_corners(transform.from_native(box.corners)) for box in initializations[n].boxes]
                for n in indices
            ]
        else:
            detected = detector.detect_boxes(indices, _MIN_CONFIDENCE_FOR_MAP)
        predicted += [[box for box in boxes if box.class_index not in case.unlabelled_classes] for boxes in detected]
        expected += [
            [Box(hull.class_index, transform.from_native(hull.box)) for hull in case.hulls[n]] for n in indices
        ]
    return compute_mean_average_precision(predicted, expected)


def _compute_dice_gain(reference: np.ndarray, before: Volume, after: Volume, labels: Labels, class_index: int) -> float:
    expected, valid_mask = labels.get_class_mask(reference, class_index), reference != IGNORED
    dice = [compute_dice(labels.get_class_mask(m.voxels, class_index) & valid_mask, expected) for m in (before, after)]
    dice_before, dice_after = pair_scores(np.array(dice[0]), np.array(dice[1]), "Dice")
    return float(np.nan_to_num(dice_after - dice_before))


def validate_model(
    model: Model, raw: RawDataset, case_names: Sequence[str], output_directory: Path, device: Device, reporter: Reporter
) -> tuple[Summary, tuple[str, ...], Calibration | None]:
    """Segment `case_names` into `output_directory`. Return the scores, the classes to post-process and the calibration.

    Each case is scored with the post-processing that the other cases select, so that its score is unbiased.
    """
    labels, postprocessing = raw.labels, model.metadata.configuration.clean_up
    plane, segmenter = model.metadata.configuration.plane, Segmenter([model], device)
    cases = [case for case in raw.cases if case.name in case_names]
    files = {case.name: output_directory / f"{case.name}{get_mask_suffix(case.channels[0])}" for case in cases}
    dice_gains = np.zeros((len(cases), len(labels.names)))

    def write_mask(file: Path, mask: Volume) -> None:
        save_mask(Volume(labels.to_values(mask.voxels), mask.grid), file)

    def score_mask(case: LabelledCase, reference: np.ndarray, mask: Volume) -> CaseScores:
        unlabelled = [labels.classes[index] for index in case.unlabelled_classes]
        paths = case.label_file, files[case.name]
        return score_case(Volume(reference, mask.grid), mask.voxels, labels, *paths, unlabelled_classes=unlabelled)

    scores, samples = [], []
    for case_index, case in enumerate(cases):
        channels, reference = raw.load_case(case)
        prediction = segmenter.segment(channels)
        mask, file = prediction.label_indices, files[case.name]
        unlabelled_names = {labels.names[index] for index in case.unlabelled_classes}
        corrupted = collect_corrupted_samples(segmenter, channels, reference, case_index, len(cases))
        case_samples = *collect_samples(prediction, reference, labels), *corrupted
        samples += [sample for sample in case_samples if sample.class_name not in unlabelled_names]
        write_mask(file, mask)
        scores.append(score_mask(case, reference, mask))
        postprocessed = Volume(mask.voxels.copy(order="K"), mask.grid)
        removed = remove_small_components(postprocessed, labels, postprocessing, plane)
        for index in map(labels.names.index, {component.class_name for component in removed} - unlabelled_names):
            dice_gains[case_index, index] = _compute_dice_gain(reference, mask, postprocessed, labels, index)
        reporter.advance("Validating", (case_index + 1) / len(cases))

    def select_improved_classes(gains_by_case: np.ndarray) -> list[str]:
        totals, contralateral = gains_by_case.sum(axis=0), labels.get_contralateral_classes()
        return [name for n, name in enumerate(labels.names) if totals[n] + totals[contralateral.get(n, n)] > 0]

    if improved := select_improved_classes(dice_gains):
        reporter.say(f"Post-processing increased validation Dice and is enabled for: {', '.join(improved)}.")
    for case_index, case in enumerate(cases):
        class_names = select_improved_classes(np.delete(dice_gains, case_index, axis=0))
        if selected := {name: postprocessing[name] for name in class_names}:
            file = files[case.name]
            stored = read_labels(file)
            mask = Volume(labels.to_label_indices(stored.voxels), stored.grid)
            if remove_small_components(mask, labels, selected, plane):
                write_mask(file, mask)
                scores[case_index] = score_mask(case, raw.load_case(case)[1], mask)
    return Summary(labels, scores), tuple(improved), fit_calibration(samples)
