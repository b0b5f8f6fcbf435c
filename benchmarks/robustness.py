"""Score a model on altered copies of one labelled CT: thick slices, coarse and fine pixels, crops, implants.

python benchmarks/robustness.py -m pelvis SCAN MASK [--other SCAN_OF_ANOTHER_BODY_PART ...]

The scan must be stored in axial slices. Each copy's mask is altered with it. Each Dice is followed by the predicted
Dice, the number of connected components, the gaps (empty slices between the first and the last segmented slice), and
the volumes that are spurious or missed over 4 mm from the other mask, such as parts of L5 or holes in a wing.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from scipy import ndimage
from skimage.transform import iradon, radon

from gumpnet.api import load_model
from gumpnet.imaging.io.reader import read_labels, read_volume
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.overlap import compute_dice
from gumpnet.imaging.surface import compute_nearest_distances, extract_surface

ERROR_DISTANCE_MM = 4
ScanVariant = tuple[np.ndarray, np.ndarray, tuple[float, ...]]
"""Hounsfield units and labels as (slice, row, column), and their spacing in mm."""


def resample_scan(scan: ScanVariant, slice_mm: float, pixel_mm: float) -> ScanVariant:
    hu, labels, spacing_mm = scan
    count = round(len(hu) * spacing_mm[0] / slice_mm)
    slice_indices = ((np.arange(count) + 0.5) * len(hu) / count).astype(int)
    hu = ndimage.uniform_filter1d(hu, max(1, round(slice_mm / spacing_mm[0])), axis=0)
    size = [round(size_px * spacing_mm[1] / pixel_mm) for size_px in hu.shape[:0:-1]]
    method = cv2.INTER_AREA if pixel_mm > spacing_mm[1] else cv2.INTER_LINEAR
    return (
        np.stack([cv2.resize(hu[n], size, interpolation=method) for n in slice_indices]),
        np.stack([cv2.resize(labels[n], size, interpolation=cv2.INTER_NEAREST_EXACT) for n in slice_indices]),
        (slice_mm, pixel_mm, pixel_mm),
    )


def add_metal(scan: ScanVariant, metal: np.ndarray) -> ScanVariant:
    """Add `metal` with streaks from simulated beam hardening and photon noise, unlike those of the augmentation."""
    hu, angles_deg, rng = scan[0].astype(np.float32), np.arange(0, 180, 1.0), np.random.default_rng(0)
    for index in np.flatnonzero(metal.any(axis=(1, 2))):
        path_mm = radon(metal[index].astype(float), angles_deg) * scan[2][1]
        error = -20 * path_mm**2 + 150 * path_mm * rng.standard_normal(path_mm.shape)
        hu[index] += iradon(error / scan[2][1], angles_deg) + 4000 * metal[index]
    return hu, scan[1], scan[2]


def generate_implant_variants(scan: ScanVariant) -> Iterator[tuple[str, ScanVariant]]:
    _, labels, spacing_mm = scan
    z, y, x = (axis * mm for axis, mm in zip(np.ogrid[tuple(map(slice, labels.shape))], spacing_mm, strict=True))
    centre_mm = np.array(ndimage.center_of_mass(labels == 1)) * spacing_mm
    screw = (np.hypot(z - centre_mm[0] - 15, y - centre_mm[1] + 10) < 3.7) & (np.abs(x - centre_mm[2]) < 80)
    yield "a screw through both sacroiliac joints", add_metal(scan, screw)
    # The femoral head is the point outside the hip that it encloses most.
    enclosure = ndimage.uniform_filter((labels == 2).astype(np.float32), 60 / np.array(spacing_mm))
    is_clear = ndimage.distance_transform_edt(labels == 0, spacing_mm) > 20
    head_mm = np.multiply(np.unravel_index((enclosure * is_clear).argmax(), labels.shape), spacing_mm)
    ball = (z - head_mm[0]) ** 2 + (y - head_mm[1]) ** 2 + (x - head_mm[2]) ** 2 < 20**2
    yield "a metal femoral head", add_metal(scan, ball)


def generate_variants(scan: ScanVariant, others: list[ScanVariant]) -> Iterator[tuple[str, ScanVariant]]:
    hu, labels, spacing_mm = scan
    yield "unchanged", scan
    for value, box in enumerate(ndimage.find_objects(labels), 1):
        if value > 1:
            yield f"cut to the box of class {value}", (hu[box], labels[box], spacing_mm)
    for slice_mm, pixel_mm in ((3, 3), (0.5, 0.5), (5, spacing_mm[1]), (5, 3)):
        yield f"slices of {slice_mm:g} mm, pixels of {pixel_mm:.2g} mm", resample_scan(scan, slice_mm, pixel_mm)
    half, columns = len(hu) // 2, hu.shape[2] * 11 // 20
    for name, region in {
        "lower half": np.s_[:half],
        "upper half": np.s_[half:],
        "one side": np.s_[..., :columns],
    }.items():
        yield name, (hu[region], labels[region], spacing_mm)
    coarse = resample_scan(scan, 2, 1.5)
    yield "slices of 2 mm, pixels of 1.5 mm", coarse
    yield "rotated by 180 degrees", (coarse[0][:, ::-1, ::-1], coarse[1][:, ::-1, ::-1], coarse[2])
    yield from generate_implant_variants(coarse)
    if others:
        size_px, other_volumes = coarse[0].shape[1], [resample_scan(other, 2, 1.5)[0] for other in others]
        padded = [
            np.pad(region, ((0, 0), (size_px, size_px), (size_px, size_px)), constant_values=-1000)
            for region in other_volumes
        ]
        cropped = [
            p[:, (p.shape[1] - size_px) // 2 :, (p.shape[2] - size_px) // 2 :][:, :size_px, :size_px] for p in padded
        ]
        stacked = np.concatenate([coarse[0], *cropped])
        yield (
            "with the others above it",
            (stacked, np.pad(coarse[1], ((0, len(stacked) - len(coarse[1])), (0, 0), (0, 0))), coarse[2]),
        )


def read_canonical_scan(scan_file: Path, mask_file: Path | None = None) -> ScanVariant:
    scan = read_volume(scan_file)
    orientation = CanonicalOrientation.from_grid(scan.grid, "axial")
    labels = read_labels(mask_file).voxels if mask_file else np.zeros(scan.grid.shape, np.uint8)
    hu = np.ascontiguousarray(orientation.get_view(scan.voxels), np.float32)
    return hu, np.ascontiguousarray(orientation.get_view(labels)), orientation.spacing_mm


def measure_distant_ml(binary_mask: np.ndarray, other_mask: np.ndarray, spacing_mm: tuple[float, ...]) -> float:
    """Return the volume of `binary_mask` that is farther than `ERROR_DISTANCE_MM` from `other_mask`."""
    points_mm, targets_mm = (
        np.argwhere(m) * spacing_mm for m in (binary_mask & ~other_mask, extract_surface(other_mask))
    )
    is_distant = compute_nearest_distances(points_mm, targets_mm) > ERROR_DISTANCE_MM
    return float(is_distant.sum() * np.prod(spacing_mm) / 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", dest="model", required=True)
    parser.add_argument("files", type=Path, nargs=2)
    parser.add_argument("--other", type=Path, nargs="+", default=[])
    parser.add_argument("--first", type=int, help="Score only this many variants.")
    arguments = parser.parse_args()
    model = load_model(arguments.model)
    variants = generate_variants(read_canonical_scan(*arguments.files), list(map(read_canonical_scan, arguments.other)))
    for name, (hu, labels, (slice_mm, row_mm, column_mm)) in itertools.islice(variants, arguments.first):
        result = model.segment(hu.T, np.diag([-column_mm, -row_mm, slice_mm, 1]), level_sets=False)
        print(name, f"({len(result.warnings)} warnings)", flush=True)
        for measurement in result.measurements:
            predicted, reference = (voxels == measurement.value for voxels in (result.mask.T, labels))
            if predicted.any() or reference.any():
                gap_count = np.count_nonzero(~np.trim_zeros(predicted.any(axis=(1, 2))))
                spurious_ml, missed_ml = (
                    measure_distant_ml(*masks, (slice_mm, row_mm, column_mm))
                    for masks in ((predicted, reference), (reference, predicted))
                )
                print(
                    f"    {measurement.name} {compute_dice(predicted, reference):.3f}, predicted "
                    f"{measurement.predicted_dice}, {measurement.pieces} components, {gap_count} gaps, "
                    f"{spurious_ml:.1f} mL spurious, {missed_ml:.1f} mL missed"
                )


if __name__ == "__main__":
    main()
