"""The result of a method for one case, and the files derived from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from gumpnet.data.labels import Labels
from gumpnet.data.mask_metadata import MaskMetadata, save_labelled_mask
from gumpnet.export.measurements import ConnectedComponent, Measurement
from gumpnet.imaging.dicom.series import DicomSeries
from gumpnet.imaging.dicom.volume import SeriesGeometry, compute_series_geometry
from gumpnet.imaging.io.cases import Case
from gumpnet.imaging.regular_grids import remove_shear, select_slice_planes
from gumpnet.imaging.volume import Volume
from gumpnet.workflows.output_directory import Writer
from gumpnet.workflows.output_records import CaseFiles

_SLICER_SUFFIX, _ITK_SNAP_SUFFIX = ".viewers/slicer.nii.gz", ".viewers/itk_snap.nii.gz"


@dataclass(frozen=True)
class CaseResult:
    """The mask of a case, its measurements and the writers of its optional outputs."""

    mask: Volume
    """Contains the values of `labels`."""
    metadata: MaskMetadata
    labels: Labels
    writer_by_suffix: Mapping[str, Writer]
    measurements: Sequence[Measurement]
    messages: Sequence[str] = ()
    components: Sequence[ConnectedComponent] | None = None


def collect_case_files(case: Case, result: CaseResult) -> tuple[CaseFiles, list[str]]:
    """Return the files and messages for `result`. An irregular DICOM series gets an extra mask for each viewer."""
    optional, messages = dict(result.writer_by_suffix), list(result.messages)
    source = case.channels[0]
    if isinstance(source, DicomSeries) and (
        cause := _describe_irregularity(geometry := compute_series_geometry(source))
    ):
        resampled_metadata = result.metadata.model_copy(update={"approval": None})

        def save_for_slicer(file: Path) -> None:
            save_labelled_mask(remove_shear(result.mask), file, resampled_metadata)

        def save_for_itk_snap(file: Path) -> None:
            save_labelled_mask(select_slice_planes(result.mask, geometry), file, resampled_metadata)

        optional |= {_SLICER_SUFFIX: save_for_slicer, _ITK_SNAP_SUFFIX: save_for_itk_snap}
        messages.append(
            f"{cause}. To overlay it on the series, open {case.name}{_SLICER_SUFFIX} in 3D Slicer, or "
            f"{case.name}{_ITK_SNAP_SUFFIX} in ITK-SNAP."
        )
    required = {case.mask_suffix: partial(save_labelled_mask, result.mask, metadata=result.metadata)}
    details = result.metadata, result.labels, result.measurements, result.components
    return CaseFiles(case.mask_suffix, required, optional, *details), messages


def _describe_irregularity(geometry: SeriesGeometry) -> str:
    grid, causes = geometry.grid, []
    if geometry.is_tilted:
        tilt_deg = np.degrees(np.arccos(min(grid.voxel_mm3 / grid.spacing_mm.prod(), 1)))
        causes.append(f"the gantry was tilted by {tilt_deg:.1f} degrees, so the mask's sform is sheared")
    if not geometry.is_even:
        causes.append(
            f"its {len(geometry.slices)} slices are unevenly spaced, so they were interpolated to the mask's "
            f"{grid.shape[2]} planes, {grid.spacing_mm[2]:.2f} mm apart"
        )
    return "; ".join(causes)
