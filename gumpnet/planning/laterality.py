"""Laterality checks: whether classes lie on the side that their names state, and whether mirroring is valid."""

import numpy as np

from gumpnet.data.labels import Labels
from gumpnet.data.laterality import find_side_errors
from gumpnet.planning.fingerprint import CaseFingerprint, ClassFingerprint, Fingerprint

_MAX_CONTRALATERAL_RATIO = 1.5
# Both are relative to the left-right distance between the two contralateral classes.
_MAX_OFF_AXIS_RATIO, _MAX_OFF_MIDLINE_RATIO = 0.4, 0.3


def _find_contralateral_pairs(case: CaseFingerprint, labels: Labels) -> list[tuple[str, str]]:
    """Return the names of the (left, right) classes that are both present in `case`."""
    names = labels.names
    pairs = [
        (names[index], names[other_index])
        for index, other_index in labels.get_contralateral_classes().items()
        if labels.classes[index].laterality == "left"
    ]
    return [pair for pair in pairs if set(pair) <= set(case.classes)]


def _get_left_offset_mm(case: CaseFingerprint, name: str) -> float:
    return float(np.mean(case.classes[name].left_of_centre_mm))


def find_laterality_errors(case: CaseFingerprint, labels: Labels) -> list[str]:
    """Return an error for each class of `labels` that lies on the wrong side in `case`."""
    offsets_by_name = {name: entry.left_of_centre_mm for name, entry in case.classes.items()}
    return find_side_errors(offsets_by_name, case.extent_mm[0], labels)


def _compute_left_fraction(fingerprint: Fingerprint, name: str) -> float:
    signs = []
    for case in fingerprint.cases.values():
        if name in case.classes:
            paired = [
                _get_left_offset_mm(case, member)
                for pair in _find_contralateral_pairs(case, fingerprint.labels)
                for member in pair
            ]
            midline_mm = np.mean(paired) if paired else 0.0
            signs.append(np.mean(np.sign(np.array(case.classes[name].left_of_centre_mm) - midline_mm)))
    return float(np.mean(signs) + 1) / 2


def _describe_asymmetry(pairs: list[tuple[ClassFingerprint, ClassFingerprint]]) -> str | None:
    """Return why `pairs` are not mirror images, or None if they are.

    The two cardiac ventricles, for example, have contralateral names and similar volumes, but differ in shape and
    position.
    """
    sizes = np.array([[(entry.volume_ml, *entry.box_mm, *entry.pieces.chord_mm) for entry in pair] for pair in pairs])
    if np.abs(np.median(np.log(sizes[:, 0] / sizes[:, 1]), axis=0)).max() > np.log(_MAX_CONTRALATERAL_RATIO):
        return "differ too much in size or shape"
    first, second = np.array([[entry.centre_mm for entry in pair] for pair in pairs]).transpose(1, 0, 2)
    separation_mm = np.abs(np.median(first - second, axis=0))
    if separation_mm[1:].max() > _MAX_OFF_AXIS_RATIO * separation_mm[0]:
        return "do not lie side by side"
    if abs(np.median(first[:, 0] + second[:, 0])) / 2 > _MAX_OFF_MIDLINE_RATIO * separation_mm[0]:
        return "are not symmetric about the body's midline"
    return None


def plan_mirroring(fingerprint: Fingerprint) -> tuple[bool, str]:
    """Return whether mirroring is a valid augmentation for `fingerprint`, and a clause that gives the reason."""
    labels, cases = fingerprint.labels, fingerprint.cases.values()
    if any(case.orientation == "none" for case in cases):
        return False, "some scans have no orientation, so their left-right axis is unknown."
    if labels.has_overlap and labels.has_laterality:
        return False, "the regions overlap, so left and right labels cannot be swapped."
    contralateral_classes = labels.get_contralateral_classes()
    for index, label in enumerate(labels.classes):
        if index in contralateral_classes:
            pair = (label.name, labels.names[contralateral_classes[index]])
            paired_cases = [case.classes for case in cases if set(pair) <= set(case.classes)]
            if not paired_cases:
                return False, f'no scan contains both "{pair[0]}" and "{pair[1]}" to confirm their laterality.'
            if cause := _describe_asymmetry([(entry[pair[0]], entry[pair[1]]) for entry in paired_cases]):
                return False, f'"{pair[0]}" and "{pair[1]}" {cause}, so they are not mirror images.'
        elif label.laterality:
            return False, f'"{label.name}" has no contralateral class.'
        elif not 0.25 <= _compute_left_fraction(fingerprint, label.name) <= 0.75:
            return False, f'"{label.name}" lies mostly on one side.'
    return True, "each class is bilateral or has a contralateral class, with which it swaps labels."
