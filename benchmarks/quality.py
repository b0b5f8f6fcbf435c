"""Measure how well the predicted Dice correlates with the actual Dice, on a fold's validation cases.

python benchmarks/quality.py -d 27 38 4 [-f 0]

Each case is scored by a calibration that was fitted on the other cases only.
"""

import argparse

import numpy as np
from scipy.stats import spearmanr

from gumpnet.inference.segmenter import Segmenter
from gumpnet.networks.device import Device
from gumpnet.paths import DataDirectories
from gumpnet.planning.prepared_dataset import open_prepared_dataset
from gumpnet.store.registry import find_models
from gumpnet.training.calibration import collect_corrupted_samples, collect_samples, fit_calibration


def evaluate_calibration(dataset: str, fold: int) -> None:
    directories = DataDirectories.from_environment()
    prepared = open_prepared_dataset(directories, dataset, "auto")
    segmenter = Segmenter(find_models(directories, dataset, None, "auto", [str(fold)]), Device.choose())
    cases, by_case, rows = [c for c in prepared.raw.cases if c.name in prepared.splits[fold].val], [], []
    for case_index, case in enumerate(cases):
        channels, reference = prepared.raw.load_case(case)
        corrupted_samples = collect_corrupted_samples(segmenter, channels, reference, case_index, len(cases))
        by_case.append([*collect_samples(segmenter.segment(channels), reference, segmenter.labels), *corrupted_samples])
    for held_out in by_case:
        calibration = fit_calibration([sample for other in by_case if other is not held_out for sample in other])
        rows += [
            (sample.dice, calibration.predict_dice(sample.class_name, sample.features), sample.is_corrupted)
            for sample in held_out
            if sample.features
        ]
    actual, predicted, is_corrupted = np.transpose(rows)
    for title, selected in (
        ("validation cases", is_corrupted == 0),
        ("with their corrupted copies", is_corrupted >= 0),
    ):
        print(
            f"{prepared.raw.directory.name}, {title}: {selected.sum()} pairs of case and class, Spearman "
            f"{spearmanr(actual[selected], predicted[selected]).statistic:.2f}, mean error "
            f"{np.abs(actual - predicted)[selected].mean():.3f}, SD of true Dice {actual[selected].std():.3f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-d", dest="datasets", nargs="+", required=True)
    parser.add_argument("-f", dest="fold", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.datasets:
        evaluate_calibration(name, arguments.fold)
