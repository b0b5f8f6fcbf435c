"""Write folds for an imported Task04_Hippocampus that keep each subject in either training or validation.

python benchmarks/hippocampus_folds.py GUMP_RAW/Dataset004_Hippocampus
"""

import sys
from pathlib import Path

from gumpnet.data.splits import SPLITS_FILE, Split, create_default_splits
from gumpnet.files import write_json
from gumpnet.imaging.io.cases import list_volume_files


def get_subject_id(case: str) -> str:
    """Return the subject of `case`. IDs 2k - 1 and 2k appear to be the two hippocampi of one subject."""
    return f"{(int(case.rpartition('_')[2]) + 1) // 2:03d}"


def main(dataset: Path) -> None:
    cases = [name for name, _ in list_volume_files(dataset / "labelsTr")]
    splits = [
        Split(**{subset: [case for case in cases if get_subject_id(case) in subjects] for subset, subjects in fold})
        for fold in create_default_splits(sorted(set(map(get_subject_id, cases))))
    ]
    write_json(dataset / SPLITS_FILE, splits)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
