"""The geometry of an evaluation report's plots, in percent of their axes.

The page draws them as SVG, so their text has the page's fonts and sizes on every screen and on paper.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

_MARGIN_FRACTION = 0.06
_DICE_TICK_INTERVALS, _PANEL_TICK_INTERVALS = 4, 3


class Axis(NamedTuple):
    """A linear axis from `start` at 0% to `end` at 100%, with the values of its ticks."""

    start: float
    end: float
    tick_values: np.ndarray

    @staticmethod
    def from_values(values: np.ndarray, interval_count: int, is_vertical: bool = False) -> Axis:
        """Return an axis that spans the finite `values` with about `interval_count` intervals between ticks."""
        finite = values[np.isfinite(values)]
        low, high = float(finite.min()), float(finite.max())
        if np.isclose(low, high, rtol=1e-4, atol=0):
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
        ticks = np.asarray(MaxNLocator(interval_count, steps=[1, 2, 5, 10]).tick_values(low, high))
        margin = _MARGIN_FRACTION * (ticks[-1] - ticks[0])
        start, end = float(ticks[0] - margin), float(ticks[-1] + margin)
        return Axis(end, start, ticks) if is_vertical else Axis(start, end, ticks)

    def to_percent(self, values: np.ndarray | Sequence[float]) -> list[float]:
        """Return the position of each of `values`."""
        return (100 * (np.asarray(values) - self.start) / (self.end - self.start)).round(2).tolist()

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The position and the label of each tick."""
        return list(zip(self.to_percent(self.tick_values), (f"{v:z,.7g}" for v in self.tick_values), strict=True))


class Strip(NamedTuple):
    """One class of the Dice plot: a point (x, y) for each case, and the x of the median if there is a case."""

    points: list[tuple[float, float]]
    median: float | None


class AgreementPlot(NamedTuple):
    """The Bland-Altman plot of one class."""

    x_axis: Axis
    y_axis: Axis
    points: list[tuple[float, float]]
    lines: list[float]
    """The y of the bias and of both limits of agreement. Empty for a single case."""


def build_dice_plot(dice: np.ndarray) -> tuple[Axis, list[Strip]]:
    """Return the axis and the strip of each class for `dice`, whose shape is (case, class)."""
    axis, rng, strips = Axis.from_values(np.append(dice, (0.99, 1)), _DICE_TICK_INTERVALS), np.random.default_rng(0), []
    for scores in (column[~np.isnan(column)] for column in dice.T):
        points = zip(axis.to_percent(scores), rng.uniform(25, 75, len(scores)).round().tolist(), strict=True)
        strips.append(Strip(list(points), axis.to_percent([np.median(scores)])[0] if len(scores) else None))
    return axis, strips


def build_agreement_plot(size_pairs: np.ndarray, bias_and_limits: np.ndarray) -> AgreementPlot:
    """Return the Bland-Altman plot of `size_pairs`, whose rows are (reference, predicted), with `bias_and_limits`."""
    means, errors = size_pairs.mean(axis=1), size_pairs[:, 1] - size_pairs[:, 0]
    x_axis = Axis.from_values(means, _PANEL_TICK_INTERVALS)
    y_axis = Axis.from_values(np.r_[errors, bias_and_limits, 0], _PANEL_TICK_INTERVALS, is_vertical=True)
    points = list(zip(x_axis.to_percent(means), y_axis.to_percent(errors), strict=True))
    return AgreementPlot(x_axis, y_axis, points, y_axis.to_percent(bias_and_limits) if len(points) > 1 else [])
