"""Cross-validation splits, in nnU-Net's splits_final.json format."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from gumpnet.errors import GumpError, raise_if_errors
from gumpnet.files import read_json

SPLITS_FILE = "splits_final.json"


class Split(BaseModel):
    """The training and validation case names of one fold."""

    train: list[str] = Field(min_length=1)
    val: list[str]


def create_default_splits(case_names: list[str]) -> list[Split]:
    """Return nnU-Net's five folds of `case_names`, or one fold per case if there are fewer than five."""
    names = sorted(case_names)
    if len(names) == 1:
        return [Split(train=names, val=[])]
    # The permutation of scikit-learn's KFold(shuffle=True, random_state=12345), which nnU-Net calls.
    order = np.random.RandomState(12345).permutation(len(names))
    held_out = [{names[index] for index in indices} for indices in np.array_split(order, min(5, len(names)))]
    return [Split(train=sorted(set(names) - val), val=sorted(val)) for val in held_out]


def keep_classes_in_training(splits: list[Split], classes_by_case: Mapping[str, set[str]]) -> list[Split]:
    """Return `splits` with a validation case moved to training wherever a class would have no training case."""
    adjusted = []
    for split in splits:
        train = set(split.train)
        for name in split.val:
            if classes_by_case[name].difference(*(classes_by_case[other] for other in train)):
                train.add(name)
        adjusted.append(Split(train=sorted(train), val=[name for name in split.val if name not in train]))
    return adjusted


def find_user_splits_file(dataset_directory: Path) -> Path | None:
    """Return the splits file in `dataset_directory`, or else the one in nnUNet_preprocessed, or None."""
    nnunet_root = os.environ.get("nnUNet_preprocessed")  # noqa: SIM112
    directories = [
        dataset_directory,
        *([Path(nnunet_root).expanduser() / dataset_directory.name] if nnunet_root else []),
    ]
    return next((directory / SPLITS_FILE for directory in directories if (directory / SPLITS_FILE).is_file()), None)


def read_splits(file: Path, hash_by_case: Mapping[str, str], remedy: str) -> list[Split]:
    """Read `file` and validate it against `hash_by_case`. Errors about unknown cases end with `remedy`."""
    splits = read_json(file, list[Split])
    errors = [] if splits else ["it lists no fold."]
    for fold, split in enumerate(splits):
        if unknown := sorted({*split.train, *split.val} - set(hash_by_case)):
            errors.append(f"fold {fold} names cases that the dataset lacks: {', '.join(unknown)}. {remedy}")
            continue
        training_hashes = {hash_by_case[name] for name in split.train}
        if leaked := [name for name in split.val if hash_by_case[name] in training_hashes]:
            errors.append(
                f"fold {fold} would validate on {', '.join(leaked)}, but trains on the same files. Keep each "
                "scan in either train or val, and remove copies from the dataset."
            )
    raise_if_errors(errors, file)
    return splits


def choose_split(splits: list[Split], fold: str, case_names: list[str]) -> Split:
    """Return the split of `fold`. The fold "all" trains on all `case_names`."""
    if fold == "all":
        return Split(train=sorted(case_names), val=[])
    if int(fold) >= len(splits):
        raise GumpError(f"There is no fold {fold}. Choose 0 to {len(splits) - 1}, or all.")
    return splits[int(fold)]
