"""Resolve the classes of user-supplied masks from a model, a dataset or command-line options."""

from collections.abc import Mapping, Sequence

from gumpnet.data.codes import AnatomicalCode
from gumpnet.data.dataset import find_raw_dataset
from gumpnet.data.label_maps import LabelMap
from gumpnet.data.metadata import read_codes, read_unlabelled_classes
from gumpnet.errors import UsageError
from gumpnet.paths import DataDirectories, find_matching_datasets
from gumpnet.store.registry import find_models
from gumpnet.workflows.prediction import read_class_codes


def resolve_classes(
    directories: DataDirectories,
    dataset: str | None,
    model: str | None,
    labels: str | Mapping[str, Sequence[int]] | None,
    structures: str | Mapping[str, Sequence[str]] | None,
) -> tuple[LabelMap | None, dict[str, AnatomicalCode]]:
    """Return the label map and codes of `dataset`, `model` or `labels`, restricted to `structures`.

    If `dataset` is not a raw dataset, it is looked up among the installed models.
    """
    if sum(choice is not None for choice in (dataset, model, labels)) > 1:
        raise UsageError("Give one of -d, -m and --labels.")
    label_map, codes = None if labels is None else LabelMap.from_option(labels), {}
    if dataset is not None and (
        find_matching_datasets(directories.raw, dataset) or not find_matching_datasets(directories.results, dataset)
    ):
        raw_dataset = find_raw_dataset(directories, dataset)
        label_map = LabelMap(raw_dataset.labels, unlabelled_by_case=read_unlabelled_classes(raw_dataset.directory))
        codes = read_codes(raw_dataset.directory)
    elif dataset is not None or model is not None:
        folds = find_models(directories, dataset, model)
        label_map, codes = LabelMap(folds[0].metadata.labels), read_class_codes(folds)
    return LabelMap.from_structures(structures, label_map) if structures else label_map, codes
