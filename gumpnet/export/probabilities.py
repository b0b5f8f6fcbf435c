"""Export of class probabilities in nnU-Net's CASE.npz format."""

import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gumpnet.data.labels import Labels
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.inference.assembly import LevelSet, compute_probabilities


def write_probabilities(
    file: Path, level_sets: Sequence[Sequence[LevelSet]], orientation: CanonicalOrientation, labels: Labels, k: float
) -> None:
    """Write the probabilities of `level_sets` to `file`, with the axes (class, k, j, i).

    The maps are assembled on disk, so that memory use does not grow with the number of classes.
    """
    stored_shape = [orientation.shape[orientation.stored_axes.index(axis)] for axis in range(3)]
    shape = (len(labels.classes) + (not labels.has_overlap), *stored_shape[::-1])
    with tempfile.TemporaryFile(dir=file.parent) as scratch:
        for _ in range(shape[0] * shape[1]):  # Not sparse: a full disk crashes a process that uses a memmap.
            scratch.write(bytes(4 * shape[2] * shape[3]))
        scratch.flush()
        maps = np.memmap(scratch, np.float32, "r+", shape=shape)
        for index, slice_level_sets in enumerate(level_sets):
            planes = compute_probabilities(slice_level_sets, orientation.shape[1:], labels, k)
            for volume, plane in zip(maps, planes, strict=True):
                orientation.get_view(volume.T)[index] = plane
        # Equivalent to np.savez_compressed, but with the fastest compression level.
        with (
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            archive.open("probabilities.npy", "w", force_zip64=True) as stream,
        ):
            np.lib.format.write_array(stream, maps)
