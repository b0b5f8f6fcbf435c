"""The `models`, `export` and `install` commands."""

from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gumpnet.cli import options
from gumpnet.cli.terminal import open_reporter, print_message, print_table
from gumpnet.paths import DataDirectories

if TYPE_CHECKING:
    from gumpnet.store.model import Model

_WITH_SCANS_HELP = "Allow the export of a model that contains atlases, which are downsampled training scans."


def _print_validation_scores(folds: list[Model]) -> None:
    rows = [
        (fold.metadata.fold, name, str(scores.cases), f"{scores.mean['Dice']:.3f}", f"{scores.mean['HD95']:.2f}")
        for fold in folds
        for name, scores in (fold.metadata.validation_scores or {}).items()
        if {"Dice", "HD95"} <= scores.mean.keys()
    ]
    if rows:
        title = "Validation scores stored in the model (HD95 in mm, or in pixels for images without a spacing)"
        print_table(title, ("Fold", "Class", "Cases", "Dice", "HD95"), rows)


def run_models() -> None:
    """List the trained, installed and bundled models."""
    from gumpnet.store.model import Model
    from gumpnet.store.registry import BUNDLED_DIRECTORIES, find_stored_model_directories

    directories, rows = DataDirectories.from_environment(), []
    for metadata in (Model.open(directory).metadata for directory in find_stored_model_directories(directories)):
        dice = f"{fmean(metadata.validation_dice.values()):.2f}" if metadata.validation_dice else "-"
        class_names = ", ".join(metadata.labels.names)
        rows.append((metadata.dataset, metadata.configuration_name, metadata.fold, dice, class_names))
    print_message(f"{directories.results} holds {len(rows)} finished fold{'s' * (len(rows) != 1)}.")
    if rows:
        print_table("", ("Dataset (-d)", "Configuration (-c)", "Fold (-f)", "Validation Dice", "Classes"), rows)
    for name, directory in BUNDLED_DIRECTORIES.items():
        print_message(f"Bundled: -m {name} segments {', '.join(Model.open(directory).metadata.labels.names)} in CT.")


def run_export(
    archive: Annotated[Path, Option("-o", "--output", help="Path of the zip file to write.")],
    extra_folds: options.ExtraFolds = None,
    dataset: options.OptionalDataset = None,
    model: options.ModelName = None,
    configuration: options.ModelConfiguration = None,
    folds: options.Folds = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the zip file if it exists.")] = False,
    onnx: Annotated[bool, Option("--onnx", help="Export the networks as ONNX, for other runtimes.")] = False,
    with_scans: Annotated[bool, Option("--with-scans", help=_WITH_SCANS_HELP)] = False,
) -> None:
    """Export a model, or an ensemble of folds, as one zip file.

    The model is selected as in gump predict. The zip file contains no case names, and no image data unless you pass
    --with-scans. Use it with gump install, or directly with gump predict -m.
    """
    from gumpnet.store.archive import export_models, require_writable, write_zip

    models = options.resolve_models(dataset, model, configuration, folds, extra_folds)
    if onnx:
        require_writable(archive, models, overwrite)
        from gumpnet.export.onnx_networks import build_onnx_files

        with open_reporter() as reporter:
            write_zip(archive, build_onnx_files(models, reporter))
    else:
        export_models(models, archive, overwrite, with_scans)
    fold_names = ", ".join(fold.metadata.fold for fold in models)
    print_message(f"Wrote {models[0].metadata.name}, fold {fold_names}, to {archive}.")
    _print_validation_scores(models)


def run_install(
    archive: Annotated[Path, Argument(help="A zip file written by gump export.")],
    dataset_id: Annotated[
        int | None, Option("-d", "--dataset", min=1, help="Dataset ID to install under. Default: the model's own.")
    ] = None,
    name: Annotated[str | None, Option(help="Dataset name to install under. Default: the model's own.")] = None,
) -> None:
    """Install an exported model into GUMP_RESULTS."""
    from gumpnet.store.archive import install_archive
    from gumpnet.store.model import Model
    from gumpnet.store.registry import find_model_directories

    directory = install_archive(DataDirectories.from_environment(), archive, dataset_id, name)
    print_message(f"Installed {directory}.")
    _print_validation_scores(list(map(Model.open, find_model_directories(directory))))
