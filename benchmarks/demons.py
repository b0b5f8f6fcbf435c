"""The baseline for `gump atlas`: SimpleITK's affine registration, symmetric demons on a pyramid, and majority voting.

python benchmarks/demons.py DATASET_DIRECTORY CHANNEL IN OUT
"""

import sys
from pathlib import Path

import numpy as np
import SimpleITK as sitk

SHRINK_FACTORS = (4, 2, 1)
DEMONS_ITERATIONS = (40, 30, 15)
FIELD_SMOOTHING_VOXELS = 1.0
MIN_SIZE_VOXELS = 8


def shrink_image(image: sitk.Image, factor: int) -> sitk.Image:
    factors = [factor if size // factor >= MIN_SIZE_VOXELS else 1 for size in image.GetSize()]
    return sitk.BinShrink(image, factors)


def register_affine(scan: sitk.Image, atlas: sitk.Image) -> sitk.Transform:
    method = sitk.ImageRegistrationMethod()
    method.SetInitialTransform(sitk.CenteredTransformInitializer(scan, atlas, sitk.AffineTransform(3)))
    method.SetMetricAsMeanSquares()
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(1.0, 0.01, 60)
    method.SetOptimizerScalesFromPhysicalShift()
    factor = 4 if scan.GetNumberOfPixels() > 10**6 else 2
    return method.Execute(shrink_image(scan, factor), shrink_image(atlas, factor))


def transfer_labels(scan: sitk.Image, atlas: sitk.Image, labels: sitk.Image) -> sitk.Image:
    atlas = sitk.HistogramMatching(atlas, scan, 256, 7)
    affine, field = register_affine(scan, atlas), None
    aligned = sitk.Resample(atlas, scan, affine, useNearestNeighborExtrapolator=True)
    for factor, iterations in zip(SHRINK_FACTORS, DEMONS_ITERATIONS, strict=True):
        demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
        demons.SetNumberOfIterations(iterations)
        demons.SetStandardDeviations(FIELD_SMOOTHING_VOXELS)
        pair = shrink_image(scan, factor), shrink_image(aligned, factor)
        field = demons.Execute(*pair, *([] if field is None else [sitk.Resample(field, pair[0])]))
    composite = sitk.CompositeTransform([affine, sitk.DisplacementFieldTransform(field)])
    return sitk.Resample(labels, scan, composite, sitk.sitkNearestNeighbor)


def main(dataset: Path, channel: int, scans: Path, output: Path) -> None:
    suffix = f"_{channel:04d}.nii.gz"
    atlases = [
        (
            sitk.ReadImage(dataset / "imagesTr" / file.name.replace(".nii.gz", suffix), sitk.sitkFloat32),
            sitk.ReadImage(file, sitk.sitkUInt8),
        )
        for file in sorted((dataset / "labelsTr").glob("*.nii.gz"))
    ]
    output.mkdir(parents=True, exist_ok=True)
    for file in sorted(scans.glob(f"*{suffix}")):
        scan = sitk.ReadImage(file, sitk.sitkFloat32)
        votes = np.stack([sitk.GetArrayFromImage(transfer_labels(scan, *atlas)) for atlas in atlases])
        # A tie goes to a class rather than to the background.
        counts = [(votes == value).sum(axis=0, dtype=np.uint8) * 2 + (value > 0) for value in range(votes.max() + 1)]
        mask = sitk.GetImageFromArray(np.argmax(counts, axis=0).astype(np.uint8))
        mask.CopyInformation(scan)
        sitk.WriteImage(mask, output / file.name.replace(suffix, ".nii.gz"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4]))
