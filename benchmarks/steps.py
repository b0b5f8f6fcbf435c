"""Print the volume Dice of the initialization and after each evolution step, before post-processing.

python benchmarks/steps.py -m MODEL SCAN MASK [SCAN MASK ...]
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gumpnet.api import load_model
from gumpnet.imaging.alignment import align_to_grid
from gumpnet.imaging.io.reader import read_labels, read_volume
from gumpnet.imaging.overlap import compute_dice_from_counts, count_overlap
from gumpnet.imaging.volume import Volume
from gumpnet.inference.assembly import paint_labels
from gumpnet.inference.evolution import Evolver
from gumpnet.inference.segmenter import Segmenter
from gumpnet.initialization.base import Initialization


def compute_evolution_dice(
    evolver: Evolver, initializations: Sequence[Initialization], reference: np.ndarray
) -> np.ndarray:
    """Return Dice as (step, class), NaN where neither mask has the class. `reference` is canonical label indices."""
    labels = evolver.ensemble.labels
    counts = np.zeros((evolver.ensemble.configuration.levelset.iteration.steps + 1, len(labels.classes), 3))
    for index, plane in enumerate(map(np.ascontiguousarray, reference)):
        for step, level_sets in enumerate(evolver.trace_steps(index, initializations[index])):
            paint_labels(level_sets, label_indices := np.zeros_like(plane), labels)
            for class_index in {*labels.find_present_classes(label_indices), *labels.find_present_classes(plane)}:
                masks = labels.get_class_mask(label_indices, class_index), labels.get_class_mask(plane, class_index)
                counts[step, class_index] += count_overlap(*masks)
    return compute_dice_from_counts(counts)


def compute_dice_by_step(segmenter: Segmenter, channels: Sequence[Volume], reference: np.ndarray) -> np.ndarray:
    evolver = segmenter.create_evolver(channels)
    return compute_evolution_dice(
        evolver, segmenter.compute_initializations(channels), evolver.orientation.get_view(reference)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", dest="model", required=True)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()
    segmenter, scores = load_model(arguments.model).segmenter, []
    for scan_file, mask_file in zip(arguments.files[::2], arguments.files[1::2], strict=True):
        scan = read_volume(scan_file)
        reference = segmenter.labels.to_label_indices(
            align_to_grid(read_labels(mask_file), scan.grid, allow_cropped=True)
        )
        scores.append(compute_dice_by_step(segmenter, [scan], reference))
    for step, dice in enumerate(np.mean(scores, axis=0)):
        print(f"step {step}:", *(f"{name} {d:.4f}" for name, d in zip(segmenter.labels.names, dice, strict=True)))


if __name__ == "__main__":
    main()
