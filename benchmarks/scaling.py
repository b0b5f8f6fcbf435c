"""Measure the time and memory of each way to use a model, on small and large inputs.

python benchmarks/scaling.py -m MODEL --scan SCAN.nii.gz --work EMPTY_DIRECTORY [--count 50] [--lengths 3 10]
    [--other SCAN ...] [--parts options long folder dicom]
"""

import argparse
from pathlib import Path

from processes import measure_process

# In a process of its own: a child's peak memory starts from that of its parent.
STACK_SCRIPT = """
import sys, pathlib, numpy as np
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.io.reader import read_volume
from gumpnet.imaging.volume import Grid, Volume
scan = read_volume(pathlib.Path(sys.argv[1]))
voxels = np.concatenate([scan.voxels.T] * int(sys.argv[3])).T
save_nifti(Volume(voxels, Grid(voxels.shape, scan.grid.voxel_to_ras_mm)), pathlib.Path(sys.argv[2]))
"""


DICOM_SCRIPT = """
import sys, pathlib, numpy as np, pydicom
from pydicom.uid import generate_uid
from gumpnet.imaging.io.reader import read_volume
from gumpnet.imaging.orientation import CanonicalOrientation
scan = read_volume(pathlib.Path(sys.argv[1]))
orientation = CanonicalOrientation.from_grid(scan.grid, "axial")
for series_index in range(int(sys.argv[3])):
    (directory := pathlib.Path(sys.argv[2], str(series_index))).mkdir(parents=True)
    file = pydicom.Dataset()
    file.SOPClassUID, file.Modality, file.PatientID = pydicom.uid.CTImageStorage, "CT", str(series_index)
    file.StudyInstanceUID, file.SeriesInstanceUID, file.FrameOfReferenceUID = (generate_uid() for _ in range(3))
    file.ImageOrientationPatient, file.PixelSpacing = [1, 0, 0, 0, 1, 0], list(orientation.spacing_mm[1:])
    file.RescaleSlope, file.RescaleIntercept = 1, -1024
    for index, hu in enumerate(orientation.get_view(scan.voxels)):
        file.ImagePositionPatient = [0, 0, round(index * orientation.spacing_mm[0], 4)]
        file.set_pixel_data(np.ascontiguousarray(hu + 1024, np.int16), "MONOCHROME2", 16)
        file.save_as(directory / f"{index}.dcm", enforce_file_format=True)
"""
PARTS = ("options", "long", "folder", "dicom")

API_SCRIPT = """
import sys, time
from gumpnet.api import load_model
model = load_model(sys.argv[1], device="cpu")
for _ in range(2):
    start_s = time.perf_counter()
    model.segment(sys.argv[2]).mask
print(f"{time.perf_counter() - start_s:.2f} s")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", dest="model", required=True)
    for option in ("--scan", "--work"):
        parser.add_argument(option, type=Path, required=True)
    parser.add_argument("--count", type=int, default=50, help="Copies of the scan in one directory.")
    parser.add_argument("--lengths", type=int, nargs="*", default=[3, 10], help="Copies of the scan end to end.")
    parser.add_argument("--other", type=Path, nargs="+", default=[], help="More scans, each timed once.")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    work_directory, scan = arguments.work, arguments.scan

    def time_command(title: str, command: str, source: Path, *options: str) -> None:
        cost = measure_process(
            "gump",
            command,
            "-m",
            arguments.model,
            "-i",
            source,
            "-o",
            work_directory / title,
            "-device",
            "cpu",
            *options,
        )
        print(f"{title}: {cost}", flush=True)

    for other in arguments.other:
        time_command(other.name, "predict", other)
    if "options" in arguments.parts:
        for options in ((), ("--mesh",), ("--preview",), ("--save_probabilities",), ("--evolution", "fi-gac")):
            time_command(" ".join(("predict", *options)), "predict", scan, *options)
        time_command("explain", "explain", scan)
        print(
            f"a second call of the API: {measure_process('python', '-c', API_SCRIPT, arguments.model, scan).output}",
            end="",
        )
    for length in arguments.lengths if "long" in arguments.parts else ():
        measure_process("python", "-c", STACK_SCRIPT, scan, work_directory / "long/scan.nii.gz", length)
        time_command(f"{length} times as long", "predict", work_directory / "long")
    if "folder" in arguments.parts:
        (work_directory / "many").mkdir(parents=True)
        for index in range(arguments.count):
            (work_directory / f"many/{index}.nii.gz").symlink_to(scan.resolve())
        for _ in ("first", "up to date"):
            time_command(f"{arguments.count} scans", "predict", work_directory / "many")
    if "dicom" in arguments.parts:
        measure_process("python", "-c", DICOM_SCRIPT, scan, work_directory / "dicom", arguments.count)
        time_command(f"{arguments.count} series", "predict", work_directory / "dicom")


if __name__ == "__main__":
    main()
