"""Restrict a segmentation to some of its model's classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from gumpnet.data.class_names import match_names
from gumpnet.data.labels import IGNORED, Labels, apply_lookup_table
from gumpnet.errors import UsageError
from gumpnet.imaging.volume import Volume
from gumpnet.initialization.base import Initialization

if TYPE_CHECKING:
    from gumpnet.inference.segmenter import Segmentation


def resolve_classes(labels: Labels, requested: str | Sequence[str] | None) -> Labels:
    """Return the `requested` classes of `labels`, given as a list or separated by commas; all of them for None."""
    if requested is None:
        return labels
    if isinstance(requested, str):
        requested = [requested] if requested in labels.names else requested.split(",")
    available, selected = ", ".join(labels.names), set()
    for name in filter(None, map(str.strip, requested)):
        if not (match := match_names([name], labels.names).get(name)):
            raise UsageError(f'--classes: the model has no class "{name}". It has {available}.')
        selected.add(match)
    if not selected:
        raise UsageError(f"--classes is empty. Name one or more of {available}.")
    return labels.select_classes(selected)


def restrict_segmentation(segmentation: Segmentation, labels: Labels, selected: Labels) -> Segmentation:
    """Turn the other classes of `labels` into background, and index the remaining ones as `selected` does."""
    new_index = {labels.names.index(name): index for index, name in enumerate(selected.names)}
    index_by_value = {
        value: index for index, combination in enumerate(selected.label_combinations, 1) for value in combination.values
    }
    table = np.zeros(IGNORED + 1, np.uint8)
    table[1 : len(labels.label_combinations) + 1] = [
        index_by_value.get(combination.values[0], 0) for combination in labels.label_combinations
    ]
    initializations = [
        Initialization(
            [
                replace(box, class_index=new_index[box.class_index])
                for box in item.boxes
                if box.class_index in new_index
            ],
            {new_index[index]: mask for index, mask in item.masks.items() if index in new_index},
        )
        for item in segmentation.initializations
    ]
    return replace(
        segmentation,
        label_indices=Volume(
            apply_lookup_table(segmentation.label_indices.voxels, table), segmentation.label_indices.grid
        ),
        initializations=initializations,
        level_sets=[
            [replace(phi, class_index=new_index[phi.class_index]) for phi in level_sets if phi.class_index in new_index]
            for level_sets in segmentation.level_sets
        ],
        uncertain_slices=[
            replace(entry, class_index=new_index[entry.class_index])
            for entry in segmentation.uncertain_slices
            if entry.class_index in new_index
        ],
        removed_components=[
            component for component in segmentation.removed_components if component.class_name in selected.names
        ],
        uncertainty_features={
            new_index[index]: item for index, item in segmentation.uncertainty_features.items() if index in new_index
        },
    )
