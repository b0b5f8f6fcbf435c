"""Check that third-party programs read DICOM objects and compute metrics as gumpnet does.

python benchmarks/agreement.py dicom SERIES MASK [STRUCTURE_SET]    # plastimatch and dciodvfy
python benchmarks/agreement.py scores DATASET                       # nnU-Net's evaluator and surface-distance
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from gumpnet import api
from gumpnet.data.dataset import find_raw_dataset
from gumpnet.imaging.io.reader import normalize_name, read_labels, read_named_segments
from gumpnet.imaging.overlap import compute_dice
from gumpnet.paths import DataDirectories


def compare_with_plastimatch(structures: Path, mask_file: Path, expected: dict[str, np.ndarray] | None = None) -> None:
    """Compare plastimatch's masks of `structures` with `expected`, or by default with gumpnet's masks of them."""
    with tempfile.TemporaryDirectory() as mask_directory:
        command = [
            "plastimatch",
            "convert",
            "--input",
            structures,
            "--fixed",
            mask_file,
            "--output-prefix",
            f"{mask_directory}/r",
        ]
        subprocess.run(command, capture_output=True, check=True)
        files = {normalize_name(file.stem): file for file in Path(mask_directory, "r").iterdir()}
        for name, gump_mask in (
            expected.items() if expected else read_named_segments(structures, read_labels(mask_file).grid)[1]
        ):
            peer_mask = read_labels(files[normalize_name(name)]).voxels > 0
            dice = compute_dice(gump_mask, peer_mask)
            print(f"{name}: Dice {dice:.5f}, {np.count_nonzero(gump_mask ^ peer_mask)} voxels differ")


def check_dicom(directory: Path, series: str, mask: str, structures: str | None = None) -> None:
    (name,) = api.convert(series, mask, directory, model="pelvis", outputs=api.Outputs(dicom_seg=True, rtstruct=True))
    for file in sorted(directory.glob("*.dcm")):
        errors = subprocess.run(["dciodvfy", file], capture_output=True, text=True).stderr.count("Error")
        print(f"dciodvfy finds {errors} errors in {file.name}")
    mask_file = directory / f"{name}.nii.gz"
    values = read_labels(mask_file).voxels
    bones = {bone: values == value for value, bone in enumerate(("sacrum", "left_hip", "right_hip"), 1)}
    compare_with_plastimatch(directory / f"{name}.rtstruct.dcm", mask_file, bones)
    if structures:
        compare_with_plastimatch(Path(structures), mask_file)


def check_scores(directory: Path, dataset: str) -> None:
    import surface_distance
    from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
    from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

    gump_scores, directories = api.report(dataset, output=directory / "report"), DataDirectories.from_environment()
    raw = find_raw_dataset(directories, dataset)
    for mask in (directories.results / raw.directory.name).glob("auto/fold_*/validation/*.nii.gz"):
        shutil.copy(mask, directory)
    values, references = raw.labels.value_by_name, raw.directory / "labelsTr"
    evaluator_arguments = (str(references), str(directory), None, SimpleITKIO(), ".nii.gz", list(values.values()))
    nnunet_scores = compute_metrics_on_folder(*evaluator_arguments, num_processes=1)
    means = {name: nnunet_scores["mean"][value] for name, value in values.items()} | {
        "mean of classes": nnunet_scores["foreground_mean"]
    }
    max_difference = max(
        abs(mean[key] - gump_scores.summary[name][key].value) for name, mean in means.items() for key in ("Dice", "IoU")
    )
    print(f"{len(gump_scores.cases)} cases. Mean Dice and IoU differ from nnU-Net's by at most {max_difference:.1g}")
    differences = []
    for case, by_class in gump_scores.cases.items():
        reference, predicted = (
            read_labels(mask_directory / f"{case}.nii.gz") for mask_directory in (references, directory)
        )
        for name, value in values.items():
            masks = reference.voxels == value, predicted.voxels == value
            if masks[0].any() and masks[1].any():
                distances = surface_distance.compute_surface_distances(*masks, reference.grid.spacing_mm)
                expected = surface_distance.compute_surface_dice_at_tolerance(distances, 2)
                differences.append(abs(expected - by_class[name]["surface_dice"]))
    print(
        f"Surface Dice at 2 mm differs from surface-distance's by at most {max(differences):.1g}, "
        f"in {len(differences)} masks"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=("dicom", "scores"))
    parser.add_argument("inputs", nargs="+")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        {"dicom": check_dicom, "scores": check_scores}[arguments.check](Path(temporary_directory), *arguments.inputs)
