"""The `plan_and_preprocess`, `train` and `demo` commands."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from gumpnet.cli import options
from gumpnet.cli.process import restart_under_torchrun
from gumpnet.cli.terminal import format_command, open_reporter, print_message, print_summary
from gumpnet.errors import GumpError, UsageError
from gumpnet.paths import DataDirectories

_REPLAN_HELP = "Replace the existing plans and cross-validation splits, and keep backups of them."
_LIKE_HELP = "Copy the network plans of this model, so that gump train -pretrained_weights can fine-tune it."
_FOLDS_HELP = "Cross-validation folds to train in turn, such as -f 0 1 2 3 4, or 'all' to use every case. Default: 0."
_EPOCHS_HELP = "Epochs of the level-set network; the detector's are scaled in proportion. Default: from plans.json."
_WORKERS_HELP = "Number of data loader processes. Default: 0 on a CPU, and up to 12 with a GPU."
_PRETRAINED_HELP = (
    "Model to fine-tune: a name, a directory or an exported zip. Its classes may differ. If its networks differ, "
    "first run gump plan_and_preprocess --like MODEL."
)
_OVERWRITE_HELP = "Retrain a finished fold. The old model stays in use until the new one is finished."


class StageName(StrEnum):
    """The values of `--stage`."""

    detector = "detector"
    levelset = "levelset"


def run_plan_and_preprocess(
    datasets: Annotated[list[str], Option("-d", "--dataset", help="One or more dataset IDs or names.")],
    configuration: options.Configuration = "auto",
    thread_count: Annotated[int | None, Option("-np", min=1, help="Number of scans to process in parallel.")] = None,
    replan: Annotated[bool, Option("--replan", help=_REPLAN_HELP)] = False,
    like: Annotated[str | None, Option(help=_LIKE_HELP)] = None,
) -> None:
    """Verify a raw dataset, extract its fingerprint, plan and preprocess it.

    Writes dataset_fingerprint.json, plans.json, the cross-validation splits in splits_final.json, and the preprocessed
    slices to GUMP_PREPROCESSED. A second run keeps edited plans and existing splits, and processes only what changed.
    """
    from gumpnet.planning.prepared_dataset import PLANS_FILE, plan_and_preprocess
    from gumpnet.store.registry import find_models

    directories, errors = DataDirectories.from_environment(), []
    template = find_models(directories, model=like)[0].metadata.configuration if like else None
    for dataset in dict.fromkeys(datasets):
        try:
            with open_reporter() as reporter:
                path = plan_and_preprocess(
                    directories, dataset, configuration, thread_count, replan, reporter, template
                )
        except GumpError as error:
            errors.append(str(error))
        else:
            fine_tuning = ("-pretrained_weights", like) if like else ()
            command = format_command("train", "-d", dataset, "-c", configuration, *fine_tuning)
            print_message(f"The plans are in {path / PLANS_FILE}. Next: {command}")
    if errors:
        raise GumpError("\n".join(errors))


def run_train(
    dataset: options.Dataset,
    extra_folds: options.ExtraFolds = None,
    configuration: options.Configuration = "auto",
    folds: Annotated[list[str] | None, Option("-f", "--fold", help=_FOLDS_HELP)] = None,
    stage: Annotated[StageName | None, Option(help="Train only this stage. Default: both.")] = None,
    epochs: Annotated[int | None, Option(min=1, help=_EPOCHS_HELP)] = None,
    minutes: Annotated[float | None, Option(min=0.001, help="Training time per fold, instead of --epochs.")] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="Random seed. Default: 0.")] = None,
    device: options.Device = None,
    num_gpus: Annotated[int, Option("-num_gpus", min=1, help="Number of GPUs to split each batch across (DDP).")] = 1,
    workers: Annotated[int | None, Option("-np", min=0, help=_WORKERS_HELP)] = None,
    pretrained: Annotated[str | None, Option("-pretrained_weights", help=_PRETRAINED_HELP)] = None,
    overwrite: Annotated[bool, Option("--overwrite", help=_OVERWRITE_HELP)] = False,
) -> None:
    """Train or fine-tune a model on cross-validation folds.

    Trains the detector and then the level-set network, validates, and selects the post-processing. The model is written
    to GUMP_RESULTS. The same command resumes an interrupted run from its last checkpoint. Afterwards, gump report pools
    the folds' scores, and gump predict uses the folds as an ensemble.

    nnU-Net's positional form is accepted too: gump train 1 2d 0.
    """
    if epochs is not None and minutes is not None:
        raise UsageError("Use --epochs or --minutes, not both.")
    requested_folds = options.parse_folds(folds, extra_folds) or ["0"]
    if num_gpus > 1:
        restart_under_torchrun(num_gpus)
    from gumpnet.store.registry import find_models
    from gumpnet.training.run import train_folds
    from gumpnet.training.run_config import TrainingOptions

    directories = DataDirectories.from_environment()
    training_options = TrainingOptions(
        stage=stage.value if stage else None,
        epochs=epochs,
        minutes=minutes,
        seed=seed,
        device=device,
        workers=workers,
        pretrained=find_models(directories, model=pretrained)[0] if pretrained else None,
        overwrite=overwrite,
    )
    with open_reporter() as reporter:
        for result in train_folds(directories, dataset, configuration, training_options, requested_folds, reporter):
            if result.validation:
                print_summary(result.validation)


def run_demo(
    directory: Annotated[Path, Option("-o", "--output", help="Directory for all of its files.")] = Path("gump-demo"),
    epochs: Annotated[int, Option(min=1, help="Epochs of the level-set network.")] = 8,
    device: options.Device = None,
) -> None:
    """Plan, train, predict and evaluate on synthetic pelvis phantoms."""
    from gumpnet.workflows import demo

    with open_reporter() as reporter:
        summary = demo.run_demo(directory, epochs, device, reporter)
    print_summary(summary)
    print_message(f"These scores are on held-out phantoms. Their masks are in {directory / 'predictions'}.")
