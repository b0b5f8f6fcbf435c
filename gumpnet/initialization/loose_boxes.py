"""Initialization without a detector: the same loose box for each class on every slice."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gumpnet.config.plans import Configuration
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.volume import Volume
from gumpnet.initialization.base import Initialization
from gumpnet.initialization.boxes import Box


@dataclass(frozen=True)
class LooseBoxInitializer:
    """Initializes every slice with `corners_px`: one box per class, relative to the preprocessed slice's centre."""

    configuration: Configuration
    corners_px: np.ndarray

    def initialize(self, channels: Sequence[Volume], previous: Sequence[Initialization]) -> list[Initialization]:
        """Replace all of `previous` by the loose boxes on the grid of `channels`."""
        orientation = CanonicalOrientation.from_grid(channels[0].grid, self.configuration.plane)
        transform = self.configuration.levelset.frame.create_transform(orientation)
        native_corners = map(transform.to_native, self.corners_px + np.tile(transform.centre, 2))
        return [Initialization([Box(index, corners) for index, corners in enumerate(native_corners)])] * len(previous)
