"""The logs and figures of a run: training.log, progress.png and the contour figures."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from gumpnet.files import write_atomically
from gumpnet.imaging.orientation import get_side_letters
from gumpnet.inference.evolution import Evolver
from gumpnet.initialization.base import Initialization
from gumpnet.initialization.boxes import Box
from gumpnet.networks.ensembles import LevelSetEnsemble
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.preprocessing.scan import to_unit_range
from gumpnet.reporting import Reporter
from gumpnet.store.model import StageProgress


class LoggingReporter(Reporter):
    """A reporter that appends each message to `file` and forwards it to `delegate`."""

    def __init__(self, file: Path, delegate: Reporter) -> None:
        self._file, self._delegate = file, delegate

    def _append_line(self, message: str) -> None:
        with self._file.open("a", encoding="utf-8") as log:
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")

    def log_debug(self, message: str) -> None:
        """Log and forward the debug `message`."""
        self._append_line(message)
        self._delegate.log_debug(message)

    def say(self, message: str) -> None:
        """Log and forward `message`."""
        self._append_line(message)
        self._delegate.say(message)

    def advance(self, task: str, fraction: float, detail: str = "") -> None:
        """Forward the progress of `task` without logging it."""
        self._delegate.advance(task, fraction, detail)


def plot_progress(file: Path, stages: Mapping[str, tuple[StageProgress, Mapping[int, float]]]) -> None:
    """Plot loss and Dice to `file`. `stages` maps each title to the progress and the validation Dice by step."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(stages), 3.6), layout="constrained")
    panels = figure.subplots(1, len(stages), squeeze=False)[0]
    for panel, (title, (progress, dice_by_step)) in zip(panels, stages.items(), strict=True):
        losses = progress.epoch_losses
        panel.plot(range(1, len(losses) + 1), losses, marker=".")
        panel.set(title=title, xlabel="epoch", yscale="log" if losses else "linear")
        panel.set_ylabel("training loss", color="C0")
        panel.grid(which="both", alpha=0.3)
        if dice_by_step and progress.steps:
            twin, epochs = panel.twinx(), [step / progress.steps * max(len(losses), 1) for step in dice_by_step]
            twin.plot(epochs, list(dice_by_step.values()), color="C1", marker="o", markersize=4)
            twin.set_ylim(0, 1)
            twin.set_ylabel("validation Dice, on a few slices", color="C1")
    with write_atomically(file) as stream:
        figure.savefig(stream, format="png")


def is_contour_figure_due(directory: Path, epoch: int) -> bool:
    """Return whether `epoch` is at least twice that of the last figure in `directory`; contours change most early."""
    epochs = [int(file.stem.removeprefix("epoch_")) for file in directory.glob("epoch_[0-9][0-9][0-9][0-9].png")]
    return not epochs or epoch >= 2 * max(epochs)


def draw_contour_figure(
    directory: Path,
    epoch: int,
    ensemble: LevelSetEnsemble,
    case: CachedCase,
    initializations: Sequence[Initialization] | None,
) -> None:
    """Draw the paper's figure 8 for the middle one of the slices of `case` that have the most classes.

    The contours evolve from `initializations`, or from the reference boxes if that is None.
    """
    from gumpnet.export.figures import SliceView, draw_evolution

    counts = [len({hull.class_index for hull in hulls}) for hulls in case.hulls]
    max_count = max(counts)
    candidates = [index for index, count in enumerate(counts) if count == max_count]
    index, images, transform = (
        candidates[len(candidates) // 2],
        case.get_images("levelset"),
        case.get_transform("levelset"),
    )
    boxes = [Box(hull.class_index, hull.box) for hull in case.hulls[index]]
    pixels = transform.resample_to_native(to_unit_range(images[index, 0]), transform.full_roi)
    view = SliceView(
        pixels, case.orientation.spacing_mm[1:], get_side_letters(ensemble.configuration.plane)
    ).zoom_to_boxes(boxes)
    steps = Evolver(ensemble, images.__getitem__, case.orientation).trace_steps(
        index, initializations[index] if initializations else Initialization(boxes)
    )
    draw_evolution(directory / f"epoch_{epoch:04d}.png", f"epoch {epoch}", view, steps, ensemble.labels.names)
