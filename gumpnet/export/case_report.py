"""The HTML report of one mask. It uses only voxels and names, so it contains no patient tags and no paths."""

import heapq

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.export.masked_scan import MaskedScan
from gumpnet.export.measurements import format_slice_ranges
from gumpnet.export.options import Outputs
from gumpnet.export.pages import render_page
from gumpnet.export.provenance import Provenance
from gumpnet.export.rendering import render_shaded_views
from gumpnet.export.report_panels import render_section_panels
from gumpnet.imaging.units import PHYSICAL_UNITS, format_measure, get_units
from gumpnet.imaging.volume import Grid

_MAX_LISTED_COMPONENTS = 30
_TIMES = " \N{MULTIPLICATION SIGN} "


def describe_grids(grid: Grid) -> dict[str, str]:
    """Describe the scan that was read as `grid`, and the mask's grid too if the scan was resampled, by heading."""
    axis_count = 2 if grid.shape[2] == 1 and not grid.oriented else 3
    spacings = [format_measure(mm, 2) for mm in grid.spacing_mm]
    voxels = f"{_TIMES.join(map(str, grid.shape[:axis_count]))} {'pixels' if axis_count == 2 else 'voxels'}"
    if get_units(grid) != PHYSICAL_UNITS:
        return {"Scan": f"{voxels}, with no spacing or orientation, so laterality is unknown"}
    voxels += f" of {_TIMES.join(spacings[:axis_count])} mm"
    if not grid.oriented:
        return {"Scan": f"{voxels}, with no orientation, so laterality is unknown and sizes may be nominal"}
    cosine = min(grid.voxel_mm3 / grid.spacing_mm.prod(), 1)
    is_tilted = grid.series is not None and grid.qform_to_ras_mm is not None
    tilt = f", with a gantry tilt of {np.degrees(np.arccos(cosine)):.1f}\N{DEGREE SIGN}" if is_tilted else ""
    if grid.series is None or grid.series.slice_heights is None:
        return {"Scan": voxels + tilt}
    gaps_mm = np.diff(grid.series.slice_heights) * grid.spacing_mm[2]
    return {
        "Scan": f"{len(gaps_mm) + 1} slices of {grid.shape[0]}{_TIMES}{grid.shape[1]} pixels of "
        f"{_TIMES.join(spacings[:2])} mm, {format_measure(gaps_mm.min(), 2)} to {format_measure(gaps_mm.max(), 2)} mm "
        f"apart{tilt}",
        "Mask": f"{voxels}, to which the scan was resampled. Volumes and slice indices refer to this grid",
    }


def render_case_report(
    name: str, masked: MaskedScan, provenance: Provenance, messages: list[str], with_components: bool
) -> bytes:
    """Render the report of `masked` for the case `name`, with a component table if `with_components` is set."""
    grid, views = masked.scan.grid, []
    if masked.patches and min(grid.shape) > 1:
        views = render_shaded_views({index: masked.get_mesh(index, Outputs()) for index in masked.patches})
    try:
        components = [component for component, _ in masked.components] if with_components else []
    except GumpError as error:  # There are too many, and the rest of the report is still valid.
        components, messages = [], [*messages, f"Connected components are not listed: {error}"]
    return render_page(
        "case.html",
        name=name,
        grid=grid,
        grid_descriptions=describe_grids(grid),
        units=get_units(grid),
        provenance=provenance,
        messages=messages,
        names=masked.labels.names,
        classes=[
            (measurement, format_slice_ranges(measurement.doubtful_slices)) for measurement in masked.measurements
        ],
        components=heapq.nlargest(_MAX_LISTED_COMPONENTS, components, key=lambda component: component.volume_ml),
        component_count=len(components),
        present_indices=list(masked.patches),
        views=views,
        sections=render_section_panels(masked.scan, masked.label_indices, masked.display_window, masked.labels),
    )
