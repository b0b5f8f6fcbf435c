"""The slice images of reports. Titles and legends are left to the page, so that they stay legible at any size."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from gumpnet.data.labels import IGNORED, Labels
from gumpnet.export.figures import STYLE, SliceView, draw_mask_contours, draw_slice, select_sections
from gumpnet.imaging.intensity import compute_display_window
from gumpnet.imaging.orientation import CanonicalOrientation, select_slice_plane
from gumpnet.imaging.volume import Volume, find_nonzero_extent

# The printed widths, at which the side letters and the scale bar have their nominal font size.
_PANEL_INCHES, _SINGLE_PANEL_INCHES = 2.3, 4.2
_DPI = 240
_DIFFERENCE_RGBA = np.array([255, 38, 38, 140], np.uint8)


class PanelRow(NamedTuple):
    """The PNG of each panel by its title, and the indices of the classes that the panels show."""

    png_by_title: dict[str, bytes]
    class_indices: list[int]


def _render_panels(views: Sequence[SliceView], overlays: Sequence[Callable[[Any], None]]) -> list[bytes]:
    width_inches, images = _PANEL_INCHES if len(views) > 1 else _SINGLE_PANEL_INCHES, []
    with matplotlib.rc_context(STYLE | {"font.size": 8, "lines.linewidth": 0.8}):
        for view, draw_overlay in zip(views, overlays, strict=True):
            figure, buffer = Figure(figsize=(width_inches, width_inches * min(view.aspect_ratio, 1))), io.BytesIO()
            panel = figure.add_axes((0, 0, 1, 1))
            draw_slice(panel, view)
            draw_overlay(panel)
            figure.savefig(buffer, format="png", dpi=_DPI, pil_kwargs={"compress_level": 3})
            images.append(buffer.getvalue())
    return images


def render_section_panels(
    scan: Volume, label_indices: np.ndarray, window: tuple[float, float], labels: Labels
) -> dict[str, bytes]:
    """Render the contours of `label_indices` on the slices of `scan` that the preview shows, as PNGs by title."""
    titles, views, masks = zip(*select_sections(scan, label_indices, window), strict=True)
    overlays = [
        partial(draw_mask_contours, view=view, label_indices=mask, labels=labels)
        for view, mask in zip(views, masks, strict=True)
    ]
    return dict(zip(titles, _render_panels(views, overlays), strict=True))


def render_disagreement_panels(
    scan: Volume | None, reference: Volume, predicted: np.ndarray, labels: Labels
) -> PanelRow:
    """Render `reference`, `predicted` and their difference on the slice where they differ most."""

    def find_differences(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return (expected != actual) & (expected != IGNORED)

    plane = select_slice_plane(reference.grid)
    orientation = CanonicalOrientation.from_grid(reference.grid, plane)
    stacks = orientation.get_view(reference.voxels), orientation.get_view(predicted)
    index = int(np.argmax([np.count_nonzero(find_differences(*pair)) for pair in zip(*stacks, strict=True)]))
    masks = [stack[index] for stack in stacks]
    background = scan or Volume(np.broadcast_to(np.uint8(0), reference.grid.shape), reference.grid)
    foreground = orientation.get_view(background.voxels)[index][(masks[0] > 0) & (masks[0] != IGNORED)]
    window = compute_display_window(background.voxels, float(np.median(foreground)) if len(foreground) else 0)
    view = SliceView.from_scan(background, plane, index, window).zoom_to_extent(
        find_nonzero_extent(masks[0] | masks[1])
    )

    def draw_differences(panel: Any) -> None:
        overlay = view.downsample_mask(find_differences(*masks))[..., None] * _DIFFERENCE_RGBA
        panel.imshow(overlay, extent=view.sample_extent, aspect=panel.get_aspect())

    overlays = [partial(draw_mask_contours, view=view, label_indices=mask, labels=labels) for mask in masks]
    location = f", {plane} slice {orientation.to_stored_slice(index)}" if len(stacks[0]) > 1 else ""
    titles = f"reference{location}", "prediction", "difference"
    images = _render_panels([view] * 3, [*overlays, draw_differences])
    class_indices = sorted({class_index for mask in masks for class_index in labels.find_present_classes(mask)})
    return PanelRow(dict(zip(titles, images, strict=True)), class_indices)
