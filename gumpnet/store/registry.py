"""Resolve dataset, model, configuration and fold arguments to stored models."""

from collections.abc import Sequence
from pathlib import Path

from gumpnet.errors import GumpError, UsageError
from gumpnet.paths import DataDirectories, find_dataset, find_matching_datasets, list_dataset_directories
from gumpnet.store.archive import open_archive
from gumpnet.store.model import MODEL_FILE, Model

DEFAULT_MODEL_NAME = "pelvis"
BUNDLED_DIRECTORIES = {name: Path(__file__).parent / name for name in (DEFAULT_MODEL_NAME, "trauma")}


def find_model_directories(root: Path) -> list[Path]:
    """Return the finished folds under `root`, which is the directory of a fold, a configuration or a dataset."""
    for pattern in (MODEL_FILE, f"fold_*/{MODEL_FILE}", f"*/fold_*/{MODEL_FILE}"):
        if files := sorted(root.glob(pattern)):
            return [file.parent for file in files]
    return []


def find_stored_model_directories(directories: DataDirectories) -> list[Path]:
    """Return all finished folds under `directories.results`."""
    return [
        fold for dataset in list_dataset_directories(directories.results) for fold in find_model_directories(dataset)
    ]


def _find_candidates(directories: DataDirectories, dataset: str | None, model: str | None) -> list[Model]:
    if dataset is not None and model is not None:
        raise UsageError("Pass -d or -m, not both.")
    # A user who has datasets must never get the bundled model by mistake.
    has_user_datasets = list_dataset_directories(directories.preprocessed) or list_dataset_directories(
        directories.results
    )
    if model in BUNDLED_DIRECTORIES or (dataset is None and model is None and not has_user_datasets):
        return [Model.open(BUNDLED_DIRECTORIES[model or DEFAULT_MODEL_NAME])]
    if model is not None:
        path = Path(model).expanduser()
        if path.is_file():
            return [Model.open(path.parent)] if path.name == MODEL_FILE else open_archive(path)
        if model_directories := find_model_directories(path):
            return [Model.open(directory) for directory in model_directories]
        if not find_matching_datasets(directories.results, model):
            raise GumpError(
                f'"{model}" is neither a model directory or zip archive, nor a name that gump models lists.'
            )
        dataset = model
    if dataset is None:
        root, model_directories = directories.results, find_stored_model_directories(directories)
    else:
        root = find_dataset(directories.results, dataset, "Run gump train, or set GUMP_RESULTS.")
        model_directories = find_model_directories(root)
    if not model_directories:
        raise GumpError(
            f"{root} contains no finished model. Run gump train (it resumes), or pass -m {DEFAULT_MODEL_NAME}."
        )
    return [Model.open(directory) for directory in model_directories]


def find_models(
    directories: DataDirectories,
    dataset: str | None = None,
    model: str | None = None,
    configuration: str | None = None,
    folds: Sequence[str] = (),
) -> list[Model]:
    """Return the ensemble for `dataset` or `model`: the `folds`, else fold `all` if it exists, else all finished."""
    models = _find_candidates(directories, dataset, model)
    available = ", ".join(sorted({fold.metadata.name for fold in models}))
    is_named = dataset is not None or model is not None
    if configuration is None and is_named and any(m.metadata.configuration_name == "auto" for m in models):
        configuration = "auto"
    models = [m for m in models if configuration in (None, m.metadata.configuration_name)]
    if not models:
        raise GumpError(
            f'There is no finished model with the configuration "{configuration}" (available: {available}).'
        )
    if len({fold.metadata.name for fold in models}) > 1:
        raise GumpError(f"There are several finished models: {available}. Choose one with -d and -c.")

    by_fold = {fold.metadata.fold: fold for fold in models}
    name = models[0].metadata.name
    if missing := [fold for fold in folds if fold not in by_fold]:
        raise GumpError(f"{name}: fold {', '.join(missing)} is not finished (finished: {', '.join(by_fold)}).")
    selected = [by_fold[fold] for fold in sorted(set(folds) or (["all"] if "all" in by_fold else by_fold))]
    if len({(m.metadata.configuration.compute_hash(), m.metadata.labels) for m in selected}) > 1:
        raise GumpError(
            f"{name}: folds {', '.join(m.metadata.fold for m in selected)} were trained with different plans, so "
            "they cannot form an ensemble. Select folds with -f, or train the older ones again."
        )
    return selected
