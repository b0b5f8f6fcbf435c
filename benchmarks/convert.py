"""Time `gump convert` with every output, on a scan and its mask stored as a DICOM series.

python benchmarks/convert.py Dataset001_Pelvis/imagesTs/colon3_0000.nii.gz Dataset001_Pelvis/labelsTs/colon3.nii.gz
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from processes import measure_median_cost, measure_process

from gumpnet.imaging.alignment import align_to_grid
from gumpnet.imaging.io.cases import find_single_case
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.io.reader import read_labels, read_volume
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.volume import Volume

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from dicom_files import write_series

ALL_OUTPUT_OPTIONS = ("--mesh", "--pieces", "--dicom-seg", "--rtstruct", "--preview", "--report")


def store_as_dicom(scan_file: Path, mask_file: Path, directory: Path) -> None:
    scan = read_volume(scan_file)
    orientation = CanonicalOrientation.from_grid(scan.grid, "axial")
    heights_mm = np.arange(orientation.shape[0]) * orientation.spacing_mm[0]
    write_series(directory / "ct", orientation.get_view(scan.voxels), heights_mm, orientation.spacing_mm[1:])
    mask = orientation.get_view(align_to_grid(read_labels(mask_file), scan.grid, allow_cropped=True))
    save_nifti(Volume(mask.T, find_single_case(directory / "ct", 1).read_channels()[0].grid), directory / "mask.nii.gz")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path)
    parser.add_argument("mask", type=Path, help="a mask with the label values of the bundled model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        with ProcessPoolExecutor(1) as executor:  # A child's peak memory starts from that of its parent.
            executor.submit(store_as_dicom, arguments.scan, arguments.mask, directory).result()
        command = (
            "convert",
            "-i",
            directory / "ct",
            "--masks",
            directory / "mask.nii.gz",
            "-o",
            directory / "out",
            "-m",
            "pelvis",
        )
        for options in ((), ALL_OUTPUT_OPTIONS, (*ALL_OUTPUT_OPTIONS, "--printable", "--mirror", "left")):
            cost = measure_median_cost(
                lambda options=options: measure_process("gump", *command, "--overwrite", *options)
            )
            print(f"{' '.join(options) or 'measurements only'}: {cost}")


if __name__ == "__main__":
    main()
