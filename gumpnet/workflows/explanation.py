"""The `explain` workflow: the paper's figures for a user's scan."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.export.figures import SliceView, draw_boxes, draw_edge_functions, draw_evolution
from gumpnet.imaging.io.cases import find_single_case
from gumpnet.imaging.io.reader import prefix_errors
from gumpnet.inference.classical import compute_fi_gac_edge_function, compute_gac_edge_function
from gumpnet.inference.segmenter import Segmentation
from gumpnet.initialization.user_boxes import read_boxes
from gumpnet.predictor import Predictor
from gumpnet.preprocessing.scan import to_unit_range
from gumpnet.reporting import NULL_REPORTER, Reporter
from gumpnet.store.model import Model
from gumpnet.workflows.prediction import describe_model

_SLICE_QUANTILES = (0.2, 0.5, 0.8)


def _select_slices(segmentation: Segmentation) -> list[int]:
    """Select three slices across the anatomy, and the most uncertain slice."""
    with_boxes = [index for index, boxes in enumerate(segmentation.boxes) if boxes] or [len(segmentation.boxes) // 2]
    quantiles = np.quantile(with_boxes, _SLICE_QUANTILES, method="nearest")
    return sorted({*map(int, quantiles), *(uncertain.slice_index for uncertain in segmentation.uncertain_slices[:1])})


def explain_scan(
    folds: Sequence[Model],
    source: Path,
    output_directory: Path,
    slices: Sequence[int] = (),
    boxes_file: Path | None = None,
    device: str | None = None,
    reporter: Reporter = NULL_REPORTER,
) -> list[Path]:
    """Draw the boxes, contour evolution and edge functions of `source`, and return the paths of the figures.

    `slices` are indices in the scan's storage order. If it is empty, representative slices are selected.
    """
    reporter.say(describe_model(folds))
    configuration, names = folds[0].metadata.configuration, folds[0].metadata.labels.names
    case = find_single_case(source, len(configuration.channels), reporter)
    user_boxes, channels = read_boxes(boxes_file, [case.name]).get(case.name), case.read_channels()
    predictor = Predictor(folds, device, reporter)
    with prefix_errors(case.channels[0]):
        evolver = predictor.segmenter.create_evolver(channels)
        orientation, transform = evolver.orientation, evolver.transform
        if out_of_range := [stored_index for stored_index in slices if stored_index >= orientation.shape[0]]:
            raise GumpError(f"it has no slice {out_of_range[0]}. Choose --slices from 0 to {orientation.shape[0] - 1}.")
        result = predictor.segment(channels, boxes=user_boxes, level_sets=False)
    files = []
    requested = [orientation.to_stored_slice(n) for n in dict.fromkeys(slices)]
    for index in requested or _select_slices(result.segmentation):
        initialization, stored_index = result.segmentation.initializations[index], orientation.to_stored_slice(index)
        boxes = initialization.boxes
        view = SliceView.from_scan(channels[0], configuration.plane, index, result.display_window)
        image = to_unit_range(evolver.get_slice(index)[0])
        g_by_name = {
            "GAC": compute_gac_edge_function(image),
            "FI-GAC": compute_fi_gac_edge_function(image, evolver.transform_boxes(boxes)),
            "learned": evolver.compute_edge_function(index, initialization),
        }
        edge_functions = {name: transform.resample_to_native(g, transform.full_roi) for name, g in g_by_name.items()}
        title = f"{case.name}, slice {stored_index}"
        stem, zoomed = f"{case.name}.slice{stored_index:04d}", view.zoom_to_boxes(boxes)
        files += [output_directory / f"{stem}.{kind}.png" for kind in ("boxes", "evolution", "edges")]
        draw_boxes(files[-3], title, view, boxes, names)
        draw_evolution(files[-2], title, zoomed, evolver.trace_steps(index, initialization), names)
        draw_edge_functions(files[-1], f"{title}: contours stop where g is dark", zoomed, edge_functions)
        uncertain = [u for u in result.segmentation.uncertain_slices if u.slice_index == index]
        reasons = "; ".join(f"{names[u.class_index]}: {u.reason}" for u in uncertain)
        reporter.say(f"Drew slice {stored_index}." + (f" It is uncertain ({reasons})." if reasons else ""))
    return files
