"""Assignment of classes to shared level sets by greedy graph colouring: adjacent classes get different ones."""

import numpy as np

from gumpnet.planning.fingerprint import Fingerprint

MAX_UNSHARED_CLASS_COUNT, SHARED_LEVEL_SET_COUNT = 32, 8


def _compute_proximity(fingerprint: Fingerprint) -> np.ndarray:
    """Return the proximity of each pair of classes, summed over the scans. It decays fast with their distance."""
    names = fingerprint.labels.names
    proximity = np.zeros((len(names), len(names)))
    for case in (case for case in fingerprint.cases.values() if case.classes):
        centres_mm, boxes_mm = np.transpose(
            [(entry.centre_mm, entry.box_mm) for entry in case.classes.values()], (1, 0, 2)
        )
        # In units of the distance at which the two boxes touch.
        distances = (np.abs(centres_mm[:, None] - centres_mm) / (boxes_mm[:, None] + boxes_mm) * 2).max(axis=-1)
        indices = list(map(names.index, case.classes))
        proximity[np.ix_(indices, indices)] += 1 / (1 + distances**4)
    return proximity


def plan_shared_level_sets(fingerprint: Fingerprint) -> tuple[tuple[str, ...], ...]:
    """Return the class names of each level set, or () if every class of `fingerprint` gets its own.

    In order of decreasing total proximity, each class joins the level set to whose classes it has the lowest proximity.
    """
    names = fingerprint.labels.names
    if len(names) <= MAX_UNSHARED_CLASS_COUNT or fingerprint.labels.has_overlap:
        return ()
    proximity = _compute_proximity(fingerprint)
    groups: list[list[int]] = [[] for _ in range(SHARED_LEVEL_SET_COUNT)]
    for index in np.argsort(-proximity.sum(axis=1), kind="stable").tolist():
        min(groups, key=lambda group: (proximity[index, group].sum(), len(group))).append(index)
    return tuple(tuple(names[index] for index in sorted(group)) for group in groups)
