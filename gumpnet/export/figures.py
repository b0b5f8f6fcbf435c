"""Figures of slices with boxes, contours and edge functions, in radiological orientation."""

import io
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from gumpnet.data.labels import Labels
from gumpnet.export.colours import get_class_hex
from gumpnet.export.figure_text import DEFAULT_FAMILY, FontSelection
from gumpnet.files import write_atomically
from gumpnet.imaging.intensity import apply_window
from gumpnet.imaging.orientation import AXIS_CODES, CanonicalOrientation, Plane, get_side_letters
from gumpnet.imaging.slice_transform import PixelRoi
from gumpnet.imaging.volume import Volume, find_nonzero_extent
from gumpnet.inference.assembly import LevelSet, extract_contours
from gumpnet.initialization.boxes import Box

_PANEL_INCHES = 4.5
# About twice the pixels of a panel. A larger slice is subsampled before any conversion to floating point.
_MAX_SAMPLE_COUNT = 1600
_MAX_LEGEND_COLUMNS, _LEGEND_KEY_INCHES, _LINE_INCHES = 4, 0.7, 0.25
_MAX_BOX_LABEL_LENGTH = 31
# For the left, right, top and bottom letter: its anchor on the axes, its offset in points, and its alignment.
_LETTER_POSITIONS = (
    ((0, 0.5), (2, 0), "left", "center"),
    ((1, 0.5), (-2, 0), "right", "center"),
    ((0.5, 1), (0, -2), "center", "top"),
    ((0.5, 0), (0, 2), "center", "bottom"),
)
_VERTICAL_LETTERS = {"axial": "AP", "coronal": "SI", "sagittal": "SI"}
_LETTER_STYLE = {
    "family": DEFAULT_FAMILY,
    "weight": "bold",
    "bbox": {"facecolor": "black", "edgecolor": "none", "pad": 2},
}
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "text.color": "white",
    "figure.facecolor": "black",
    "lines.linewidth": 1.2,
}


@dataclass(frozen=True)
class SliceView:
    """A slice prepared for display."""

    pixels: np.ndarray
    """The native slice in canonical orientation."""
    pixel_mm: tuple[float, ...]
    letters: str
    """The anatomical directions at the left, right, top and bottom of the figure. Empty if they are unknown."""
    zoom_roi: PixelRoi | None = None
    window: tuple[float, float] = (0, 1)

    @staticmethod
    def from_scan(scan: Volume, plane: Plane, index: int, window: tuple[float, float]) -> SliceView:
        """Extract slice `index` of `scan` in `plane` for display with the intensity `window`."""
        orientation = CanonicalOrientation.from_grid(scan.grid, plane)
        pixels = orientation.get_view(scan.voxels)[index]
        letters = get_side_letters(plane) + _VERTICAL_LETTERS[plane]
        return SliceView(pixels, orientation.spacing_mm[1:], letters if scan.grid.oriented else "", window=window)

    def zoom_to_boxes(self, boxes: Sequence[Box]) -> SliceView:
        """Return a view zoomed to the union of `boxes` plus a margin."""
        if not boxes:
            return self
        corners = np.array([box.corners for box in boxes]).astype(int)
        union = PixelRoi(*corners[:, :2].min(axis=0).tolist(), *corners[:, 2:].max(axis=0).tolist())
        zoom_roi = union.expand_by(max(self.pixels.shape) // 12, self.pixels.shape)
        return replace(self, zoom_roi=zoom_roi)

    def zoom_to_extent(self, extent: Sequence[slice] | None) -> SliceView:
        """Return a view zoomed to `extent`, whose last two axes are rows and columns."""
        if extent is None:
            return self
        *_, rows, columns = extent
        return self.zoom_to_boxes([Box(0, np.array([columns.start, rows.start, columns.stop, rows.stop]))])

    @property
    def roi(self) -> PixelRoi:
        """The displayed region."""
        return self.zoom_roi or PixelRoi(0, 0, *self.pixels.shape[::-1])

    @property
    def aspect_ratio(self) -> float:
        """The physical height of the displayed region divided by its width, clipped to the range 0.3 to 2."""
        height_mm, width_mm = np.multiply(self.roi.shape, self.pixel_mm)
        return float(np.clip(height_mm / width_mm, 0.3, 2))

    @property
    def steps(self) -> list[int]:
        """The number of rows and of columns that one displayed sample covers."""
        return [-(-size // _MAX_SAMPLE_COUNT) for size in self.roi.shape]

    @property
    def sample_extent(self) -> tuple[int, int, int, int]:
        """The left, right, bottom and top edge of the samples, in pixels of the slice."""
        roi = self.roi
        height, width = (-(-size // step) * step for size, step in zip(roi.shape, self.steps, strict=True))
        return roi.left, roi.left + width, roi.top + height, roi.top

    def downsample_mask(self, binary_mask: np.ndarray) -> np.ndarray:
        """Return the samples of the slice `binary_mask`. Each is true if any of its pixels is, so nothing vanishes."""
        samples = binary_mask[self.roi.index]
        for axis, step in enumerate(self.steps):
            if step > 1:
                samples = np.logical_or.reduceat(samples, range(0, samples.shape[axis], step), axis)
        return samples


@contextmanager
def _create_panels(
    stream: BinaryIO,
    views: Sequence[SliceView],
    title: str,
    names: Sequence[str],
    rows: int = 1,
    substitutes: Sequence[str] = (),
) -> Generator[tuple[list[Any], list[str]]]:
    """Yield one panel per view with its slice drawn, and the drawable `names`. Save the figure to `stream` on exit.

    A name that no installed font can draw is replaced by its entry in `substitutes`, or else by its position.
    """
    columns, scale = -(-len(views) // rows), 1.6 if len(views) == 1 else 1
    width, fonts = _PANEL_INCHES * scale * columns, FontSelection.from_texts([title, *names])
    substitutes = substitutes or [f"class {index + 1}" for index in range(len(names))]
    names = list(map(fonts.get_drawable, names, substitutes, strict=True))
    title = fonts.wrap_text(fonts.get_drawable(title), width / 1.25)  # A title's font is larger.
    legend = [fonts.wrap_text(name, width - _LEGEND_KEY_INCHES) for name in names]
    column_inches = fonts.measure_inches("\n".join(legend).splitlines()) + _LEGEND_KEY_INCHES
    legend_columns = int(np.clip(width / column_inches, 1, _MAX_LEGEND_COLUMNS))
    line_count = -(-sum(name.count("\n") + 1 for name in legend) // legend_columns) + title.count("\n")
    height = rows * (_PANEL_INCHES * scale * max(view.aspect_ratio for view in views) + 0.3)
    with matplotlib.rc_context(STYLE | {"font.family": fonts.families}):
        figure = Figure(figsize=(width, height + 0.45 + _LINE_INCHES * line_count), layout="constrained")
        figure.suptitle(title)
        panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(views))]
        for panel, view in zip(panels, views, strict=True):
            draw_slice(panel, view)
        yield panels, names
        if legend:
            lines = [Line2D([], [], color=get_class_hex(index), linewidth=3) for index in range(len(legend))]
            figure.legend(lines, legend, loc="outside lower center", ncols=legend_columns, frameon=False)
        figure.savefig(stream, format="png", dpi=110, pil_kwargs={"compress_level": 3})


def draw_slice(panel: Any, view: SliceView) -> None:
    """Draw `view` on the axes `panel`, with its side letters and a scale bar."""
    aspect, roi, (row_step, column_step) = view.pixel_mm[0] / view.pixel_mm[1], view.roi, view.steps
    samples = apply_window(view.pixels[roi.index][::row_step, ::column_step], view.window)
    panel.imshow(samples, cmap="gray", vmin=0, vmax=1, extent=view.sample_extent, aspect=aspect)
    panel.set(xlim=(roi.left, roi.right), ylim=(roi.bottom, roi.top), autoscale_on=False)
    panel.set_axis_off()
    for letter, (anchor, offset, ha, va) in zip(view.letters, _LETTER_POSITIONS, strict=False):
        panel.annotate(letter, anchor, offset, "axes fraction", "offset points", ha=ha, va=va, **_LETTER_STYLE)
    if view.letters:  # Without an orientation, the spacing may also be a placeholder.
        width_mm = roi.shape[1] * view.pixel_mm[1]
        decade_mm = 10 ** np.floor(np.log10(width_mm / 4))
        length_mm = max(step * decade_mm for step in (1, 2, 5) if step * decade_mm <= width_mm / 4 * 1.001)
        length_px, text = length_mm / view.pixel_mm[1], f"{length_mm:g} mm"
        bar = AnchoredSizeBar(panel.transData, length_px, text, "lower right", pad=0.2, borderpad=0.3, sep=3, color="w")
        bar.patch.set(facecolor="black", edgecolor="none")
        panel.add_artist(bar)


def _draw_contours(panel: Any, level_sets: Sequence[LevelSet]) -> None:
    for level_set in level_sets:
        for line in extract_contours(level_set):
            panel.plot(*line.T, color=get_class_hex(level_set.class_index))


def draw_mask_contours(panel: Any, view: SliceView, label_indices: np.ndarray, labels: Labels) -> None:
    """Draw the outline of each class of the slice `label_indices` on `panel`, which shows `view`."""
    # A dark border keeps the light colours visible on bone.
    border = [withStroke(linewidth=1.8 * matplotlib.rcParams["lines.linewidth"], foreground="black", alpha=0.6)]
    for index in labels.find_present_classes(label_indices):
        samples = view.downsample_mask(labels.get_class_mask(label_indices, index))
        if extent := find_nonzero_extent(samples):
            y, x = (
                origin + (np.arange(bounds.start - 1, bounds.stop + 1) + 0.5) * step
                for origin, bounds, step in zip((view.roi.top, view.roi.left), extent, view.steps, strict=True)
            )
            panel.contour(x, y, np.pad(samples[extent], 1), [0.5], colors=get_class_hex(index), path_effects=border)


def _truncate_name(name: str) -> str:
    """Shorten `name` in the middle, since its side is at the start or the end."""
    half = _MAX_BOX_LABEL_LENGTH // 2
    return name if len(name) <= _MAX_BOX_LABEL_LENGTH else f"{name[:half]}\N{HORIZONTAL ELLIPSIS}{name[-half:]}"


def draw_boxes(file: Path, title: str, view: SliceView, boxes: Sequence[Box], names: Sequence[str]) -> None:
    """Write a PNG `file` that shows `boxes` on `view`, labelled with the class `names` and confidences."""
    with write_atomically(file) as stream, _create_panels(stream, [view], title, names) as ((panel,), drawable_names):
        for box in boxes:
            colour, (x0, y0, x1, y1) = get_class_hex(box.class_index), box.corners
            style = "dashed" if box.bridges_gap else "solid"
            panel.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, edgecolor=colour, linestyle=style))
            text = f"{_truncate_name(drawable_names[box.class_index])} {box.confidence:.2f}"
            panel.text(x0, y0, text, color=colour, size=9, va="bottom", clip_on=True)


def draw_evolution(
    file: Path, title: str, view: SliceView, steps: Sequence[Sequence[LevelSet]], names: Sequence[str]
) -> None:
    """Write a PNG `file` with one panel of contours on `view` for each of `steps`."""
    with (
        write_atomically(file) as stream,
        _create_panels(stream, [view] * len(steps), title, names, rows=-(-len(steps) // 4)) as (panels, _),
    ):
        for step, (panel, level_sets) in enumerate(zip(panels, steps, strict=True)):
            panel.set_title(f"step {step}" if step else "initialization")
            _draw_contours(panel, level_sets)


def draw_edge_functions(file: Path, title: str, view: SliceView, g_by_name: Mapping[str, np.ndarray]) -> None:
    """Write a PNG `file` that shows `view` next to each edge function in `g_by_name`."""
    views = [view, *(replace(view, pixels=g, window=(0, 1)) for g in g_by_name.values())]
    with write_atomically(file) as stream, _create_panels(stream, views, title, ()) as (panels, _):
        for panel, name in zip(panels, ["scan", *g_by_name], strict=True):
            panel.set_title(name)


class Section(NamedTuple):
    """A slice of a scan and of its mask."""

    title: str
    view: SliceView
    label_indices: np.ndarray


def select_sections(scan: Volume, label_indices: np.ndarray, window: tuple[float, float]) -> list[Section]:
    """Return for each plane of `scan` the slice with the most classes. Ties go to the most labelled pixels."""
    sections = []
    for plane in AXIS_CODES:
        orientation = CanonicalOrientation.from_grid(scan.grid, plane)
        if min(orientation.shape[1:]) == 1 and sorted(orientation.shape)[1] > 1:  # A 2D image, viewed edge-on.
            continue
        stack = orientation.get_view(label_indices)
        index, extent = len(stack) // 2, find_nonzero_extent(stack)
        if extent and len(stack) > 1:
            step = max(1, (extent[0].stop - extent[0].start) // 24)
            counts = {n: np.bincount(stack[n][extent[1:]].ravel())[1:] for n in range(len(stack))[extent[0]][::step]}
            index = max(counts, key=lambda n: (np.count_nonzero(counts[n]), counts[n].sum()))
        title = (
            f"{plane}, slice {orientation.to_stored_slice(index)}" if scan.grid.oriented or len(stack) > 1 else "image"
        )
        sections.append(
            Section(title, SliceView.from_scan(scan, plane, index, window).zoom_to_extent(extent), stack[index])
        )
    return sections


def render_preview_png(scan: Volume, label_indices: np.ndarray, window: tuple[float, float], labels: Labels) -> bytes:
    """Render the contours of `label_indices` on one slice of `scan` per plane."""
    sections, buffer = select_sections(scan, label_indices, window), io.BytesIO()
    views, substitutes = [s.view for s in sections], [f"label value {label.values[0]}" for label in labels.classes]
    with _create_panels(buffer, views, "", labels.names, substitutes=substitutes) as (panels, _):
        for panel, section in zip(panels, sections, strict=True):
            panel.set_title(section.title)
            draw_mask_contours(panel, section.view, section.label_indices, labels)
    return buffer.getvalue()
