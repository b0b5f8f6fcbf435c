"""The `predict`, `explain` and `atlas` commands."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from gumpnet.cli import options
from gumpnet.cli.outputs import add_output_options, finish_batch
from gumpnet.cli.terminal import open_reporter, print_message
from gumpnet.errors import UsageError
from gumpnet.export.options import Outputs
from gumpnet.paths import DataDirectories

_PROBABILITIES_HELP = "Also write the class probabilities before post-processing to CASE.npz, in nnU-Net's format."
_COLOR_TABLES_HELP = "Also write the class names and colours for 3D Slicer and ITK-SNAP."
_EVOLUTION_HELP = (
    "Contour evolution: the level-set network (learned), or for comparison a classical geodesic active contour (gac) "
    "or a variant for structures that are brighter than their surroundings (fi-gac)."
)
_LEARNED_EDGES_HELP = "Use the model's learned edge function with --evolution gac or fi-gac."
_SLICES_HELP = "Slice indices from 0, such as 40,120. Default: slices spread over the detected anatomy."
_METHOD_HELP = (
    "joint alternates deformable registration and segmentation. registration only fuses the warped atlas labels. "
    "segmentation fits the intensity model with affinely aligned atlases."
)


class EvolutionName(StrEnum):
    """The values of `--evolution`."""

    learned = "learned"
    gac = "gac"
    fi_gac = "fi-gac"


class AtlasMethodName(StrEnum):
    """The values of `--method`."""

    joint = "joint"
    registration = "registration"
    segmentation = "segmentation"


@add_output_options
def run_predict(
    source: options.Scans,
    output_directory: options.MaskOutput,
    outputs: Outputs,
    extra_folds: options.ExtraFolds = None,
    dataset: options.OptionalDataset = None,
    model: options.ModelName = None,
    configuration: options.ModelConfiguration = None,
    folds: options.Folds = None,
    classes: Annotated[list[str] | None, Option(help="Write only these classes, such as sacrum,left_hip.")] = None,
    boxes: options.Boxes = None,
    probabilities: Annotated[bool, Option("--save_probabilities", help=_PROBABILITIES_HELP)] = False,
    color_tables: Annotated[bool, Option("--color-tables", help=_COLOR_TABLES_HELP)] = False,
    evolution: Annotated[EvolutionName, Option(help=_EVOLUTION_HELP)] = EvolutionName.learned,
    learned_edges: Annotated[bool, Option("--learned-edges", help=_LEARNED_EDGES_HELP)] = False,
    device: options.Device = None,
    num_parts: options.NumParts = 1,
    part_id: options.PartId = 0,
    overwrite: options.OverwriteMasks = False,
) -> None:
    """Segment scans with a trained model, or an ensemble of its folds.

    Writes measurements.csv, and for each case a mask on the scan's own grid. The post-processing that was selected
    during validation (removal of small connected components) is applied automatically. Cases that are up to date are
    skipped.

    Without -d or -m, the only finished model is used; if nothing has been planned, trained or installed, the bundled
    pelvis model is. gump models lists them all.
    """
    if learned_edges and evolution == EvolutionName.learned:
        raise UsageError("--learned-edges requires --evolution gac or fi-gac.")
    models = options.resolve_models(dataset, model, configuration, folds, extra_folds)
    from gumpnet.workflows.batch import BatchOptions
    from gumpnet.workflows.prediction import PredictionOptions, predict_scans

    prediction_options = PredictionOptions(
        boxes_file=boxes,
        outputs=outputs,
        probabilities=probabilities,
        color_tables=color_tables,
        evolution=evolution.value,
        learned_edges=learned_edges,
        classes=None if classes is None else ",".join(classes),
        device=device,
        batch=BatchOptions(num_parts, part_id, overwrite),
    )
    with open_reporter() as reporter:
        result = predict_scans(models, source, output_directory, prediction_options, reporter)
    finish_batch(output_directory, result)


def run_explain(
    source: options.SingleScan,
    output_directory: Annotated[Path, Option("-o", "--output", help="Output directory for the figures.")],
    extra_folds: options.ExtraFolds = None,
    slices: Annotated[str | None, Option(help=_SLICES_HELP)] = None,
    dataset: options.OptionalDataset = None,
    model: options.ModelName = None,
    configuration: options.ModelConfiguration = None,
    folds: options.Folds = None,
    boxes: options.Boxes = None,
    device: options.Device = None,
) -> None:
    """Plot the intermediate results of a prediction for selected slices.

    The figures show the detected boxes, the contours after each level-set step, and the edge functions.
    """
    if slices is not None and not re.fullmatch(r"\s*[0-9]+([\s,]+[0-9]+)*[\s,]*", slices):
        raise UsageError(f'--slices takes slice indices from 0, such as 40,120, not "{slices}".')
    models = options.resolve_models(dataset, model, configuration, folds, extra_folds)
    from gumpnet.workflows.explanation import explain_scan

    slice_indices = [int(index) for index in re.findall("[0-9]+", slices or "")]
    with open_reporter() as reporter:
        files = explain_scan(models, source, output_directory, slice_indices, boxes, device, reporter)
    print_message(f"Wrote {len(files)} figures to {output_directory}.")


@add_output_options
def run_atlas(
    source: options.Scans,
    output_directory: options.MaskOutput,
    outputs: Outputs,
    dataset: Annotated[str | None, Option("-d", "--dataset", help="Raw dataset whose cases are the atlases.")] = None,
    images: Annotated[list[Path] | None, Option("--atlas", help="Scan of a single atlas; repeat per channel.")] = None,
    mask: Annotated[Path | None, Option("--atlas-labels", help="Mask of the scan passed to --atlas.")] = None,
    method: Annotated[AtlasMethodName, Option(help=_METHOD_HELP)] = AtlasMethodName.joint,
    atlas_count: Annotated[int, Option("--fuse", min=1, help="Number of most similar atlases to fuse.")] = 5,
    bias: Annotated[bool, Option("--save-bias", help="Also write the bias field and the corrected scan.")] = False,
    transform: Annotated[bool, Option("--save-transform", help="Also write the ITK transform to each atlas.")] = False,
    energy: Annotated[bool, Option("--save-energy", help="Also write a plot of the energy after each update.")] = False,
    device: options.Device = None,
    num_parts: options.NumParts = 1,
    part_id: options.PartId = 0,
    overwrite: options.OverwriteMasks = False,
) -> None:
    """Segment scans by registration to labelled scans (atlases), without training.

    Pass either -d, or --atlas with --atlas-labels.
    """
    from gumpnet.workflows.atlas import AtlasOptions, segment_from_atlases
    from gumpnet.workflows.atlas_cases import resolve_atlases
    from gumpnet.workflows.batch import BatchOptions

    atlases = resolve_atlases(DataDirectories.from_environment(), dataset, images or (), mask)
    batch = BatchOptions(num_parts, part_id, overwrite)
    atlas_options = AtlasOptions(method.value, atlas_count, bias, transform, energy, device, batch, outputs)
    with open_reporter() as reporter:
        result = segment_from_atlases(atlases, source, output_directory, atlas_options, reporter)
    finish_batch(output_directory, result)
