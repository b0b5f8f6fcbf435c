"""The `convert` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gumpnet.cli import options
from gumpnet.cli.outputs import add_output_options, finish_batch
from gumpnet.cli.terminal import open_reporter
from gumpnet.export.options import Outputs
from gumpnet.paths import DataDirectories


@add_output_options
def run_convert(
    source: options.Scans,
    masks: Annotated[Path, Option(help="A mask, or a directory of masks. DICOM SEG and RTSTRUCT are accepted.")],
    output_directory: options.OutputDirectory,
    outputs: Outputs,
    dataset: options.OptionalDataset = None,
    model: options.ModelName = None,
    labels: options.LabelValues = None,
    structures: options.Structures = None,
    num_parts: options.NumParts = 1,
    part_id: options.PartId = 0,
    overwrite: options.OverwriteMasks = False,
) -> None:
    """Convert existing masks to measurements, meshes, DICOM objects and reports.

    The masks may come from any program, and are not modified. -d, -m or --labels supplies the class names; no model is
    run. The output directory gets measurements.csv and a copy of each mask on its scan's grid.
    """
    from gumpnet.workflows.batch import BatchOptions
    from gumpnet.workflows.classes import resolve_classes
    from gumpnet.workflows.conversion import ConversionOptions, convert_masks

    label_map, codes = resolve_classes(DataDirectories.from_environment(), dataset, model, labels, structures)
    conversion_options = ConversionOptions(label_map, codes, outputs, BatchOptions(num_parts, part_id, overwrite))
    with open_reporter() as reporter:
        result = convert_masks(source, masks, output_directory, conversion_options, reporter)
    finish_batch(output_directory, result)
