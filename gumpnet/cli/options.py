"""Options that several commands share."""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gumpnet.cli.process import import_nibabel_without_pydicom
from gumpnet.paths import DataDirectories

if TYPE_CHECKING:
    from gumpnet.store.model import Model


class DeviceName(StrEnum):
    """The values of `-device`."""

    cuda = "cuda"
    cpu = "cpu"
    mps = "mps"


def _parse_fold(fold: str) -> str:
    if not re.fullmatch(r"[0-9]+|all", fold):
        raise typer.BadParameter(f'a fold is a number or "all", not "{fold}".', param_hint="-f")
    return fold if fold == "all" else str(int(fold))


def parse_folds(folds: list[str] | None, extra_folds: list[str] | None) -> list[str]:
    """Merge `folds` with the positional `extra_folds`, so that `-f 0 1`, `-f 0,1` and `-f 0 -f 1` are equivalent."""
    if extra_folds and not folds:
        raise typer.BadParameter(f"unexpected argument {extra_folds[0]}.")
    values = (*(folds or ()), *(extra_folds or ()))
    return list(dict.fromkeys(_parse_fold(fold) for value in values for fold in value.split(",")))


def resolve_models(
    dataset: str | None,
    model: str | None,
    configuration: str | None,
    folds: list[str] | None,
    extra_folds: list[str] | None,
) -> list[Model]:
    """Return one model for each fold that `dataset` or `model`, `configuration`, `folds` and `extra_folds` select."""
    requested_folds = parse_folds(folds, extra_folds)
    import_nibabel_without_pydicom()
    from gumpnet.store.registry import find_models

    return find_models(DataDirectories.from_environment(), dataset, model, configuration, requested_folds)


_DATASET = Option("-d", "--dataset", help="Dataset ID or name: 1, Pelvis or Dataset001_Pelvis.")
_CONFIGURATION_HELP = "Configuration in plans.json: auto (self-configured), paper (the published one) or your own."
_MODEL_HELP = "Model to use instead of -d: a dataset name, a model directory, an exported zip, or a bundled model."
_FOLDS_HELP = "Folds to ensemble, such as -f 0 1 2. Default: fold 'all' if it is trained, else every finished fold."
_LABELS_HELP = "Class names and label values, such as sacrum=25+26,left_hip=11-20. + and - merge values into one class."
_STRUCTURES_HELP = "Named segments or structures to read, optionally renamed, such as bladder=Vescica,Rectum."
_OUTPUT_HELP = "Output directory, or for one scan the mask file, such as seg.nii.gz."
_OVERWRITE_HELP = "Recompute cases that are up to date, and replace edited or approved files and those of other tools."

Dataset = Annotated[str, _DATASET]
OptionalDataset = Annotated[str | None, _DATASET]
Configuration = Annotated[str, Option("-c", "--configuration", help=_CONFIGURATION_HELP)]
ModelConfiguration = Annotated[str | None, Option("-c", "--configuration", help="Configuration of the trained model.")]
ModelName = Annotated[str | None, Option("-m", "--model", help=_MODEL_HELP)]
Folds = Annotated[list[str] | None, Option("-f", "--folds", help=_FOLDS_HELP)]
ExtraFolds = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]
Device = Annotated[DeviceName | None, Option("-device", "--device", help="Default: cuda if available, else cpu.")]
Scans = Annotated[Path, Option("-i", "--input", help="A scan, or a directory of scans or DICOM series.")]
SingleScan = Annotated[Path, Option("-i", "--input", help="A scan, or a directory with one DICOM series.")]
MaskOutput = Annotated[Path, Option("-o", "--output", help=_OUTPUT_HELP)]
OutputDirectory = Annotated[Path, Option("-o", "--output", help="Output directory for the masks and other files.")]
Boxes = Annotated[Path | None, Option("--boxes", help="JSON file with bounding boxes that override the detector's.")]
LabelValues = Annotated[str | None, Option("--labels", help=_LABELS_HELP)]
Structures = Annotated[str | None, Option("--structures", help=_STRUCTURES_HELP)]
NumParts = Annotated[int, Option("-num_parts", min=1, help="Number of separate runs to split the cases among.")]
PartId = Annotated[int, Option("-part_id", min=0, help="Index of this run, from 0 to num_parts - 1.")]
OverwriteMasks = Annotated[bool, Option("--overwrite", help=_OVERWRITE_HELP)]
