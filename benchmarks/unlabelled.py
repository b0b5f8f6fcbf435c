"""Train a fold on a few labelled subjects, with or without its other training cases as unlabelled scans.

python benchmarks/unlabelled.py -d 27 --people 3 [--fold 0] [--without] [-- OPTIONS OF gump train]

A subject is a case's name up to its last underscore, and the labelled ones are spread evenly over the sorted names.
It makes a dataset of symbolic links in GUMP_RAW, with the id 900 + 10 * fold, or 1 more for --without.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from gumpnet.data.dataset import UNLABELLED_DIRECTORY, RawDataset, find_raw_dataset
from gumpnet.data.splits import SPLITS_FILE, Split
from gumpnet.files import read_json, write_json
from gumpnet.paths import DataDirectories


def get_subject_id(case_name: str) -> str:
    return case_name.rpartition("_")[0]


def link_file(file: Path, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / file.name).symlink_to(file.resolve())


def create_dataset(target: Path, source: RawDataset, split: Split, subject_count: int, with_unlabelled: bool) -> None:
    subjects = sorted(set(map(get_subject_id, split.train)))
    selected = {subjects[(2 * index + 1) * len(subjects) // (2 * subject_count)] for index in range(subject_count)}
    labelled = [name for name in split.train if get_subject_id(name) in selected]
    for case in source.cases:
        has_label = case.name in (*labelled, *split.val)
        if has_label:
            link_file(case.label_file, target / "labelsTr")
        for file in case.channels if has_label or with_unlabelled else ():
            link_file(file, target / ("imagesTr" if has_label else UNLABELLED_DIRECTORY))
    write_json(target / SPLITS_FILE, [Split(train=labelled, val=split.val)])
    link_file(source.directory / "dataset.json", target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-d", dest="dataset", required=True)
    parser.add_argument("--people", type=int, required=True)
    parser.add_argument("--fold", type=int, default=0)
    parser.add_argument("--without", action="store_true")
    parser.add_argument("options", nargs="*")
    arguments, directories = parser.parse_args(), DataDirectories.from_environment()
    source, dataset_id = find_raw_dataset(directories, arguments.dataset), 900 + 10 * arguments.fold + arguments.without
    target = directories.raw / f"Dataset{dataset_id}_{arguments.people}Of{source.directory.name.partition('_')[2]}"
    if not (target / "dataset.json").exists():
        split = read_json(source.directory / SPLITS_FILE, list[Split])[arguments.fold]
        create_dataset(target, source, split, arguments.people, not arguments.without)
    for command in (["plan_and_preprocess"], ["train", *arguments.options]):
        subprocess.run([sys.executable, "-m", "gumpnet", *command, "-d", target.name], check=True)


if __name__ == "__main__":
    main()
