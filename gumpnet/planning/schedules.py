"""Training schedules: a time budget that grows slowly with the labelled data, divided by the cost of a step."""

from dataclasses import dataclass

import numpy as np

from gumpnet.config.plans import FramePlan, Schedule, Stage
from gumpnet.planning.fingerprint import Fingerprint
from gumpnet.planning.sizes import DatasetSizes, round_significant

_STEPS_PER_EPOCH = 100
_CORE_MINUTES_AT_ONE_MEGAPIXEL, _GROWTH_EXPONENT, _CORE_MINUTES_RANGE = 14, 0.3, (3, 60)
# Contours are learned from local evidence, so their accuracy saturates long before the detector's.
_MAX_LEVEL_SET_MINUTES = 20
# Seconds on one AVX2 core in float32: for each step, for each pixel, and for each pixel and class.
_COSTS_S: dict[Stage, tuple[float, float, float]] = {
    "detector": (0.03, 0.8e-6, 0.045e-6),
    "levelset": (0.025, 1.5e-6, 0.18e-6),
}


@dataclass(frozen=True)
class Workload:
    """The amount of labelled data, and how its training budget is divided between the stages."""

    megapixels: float
    """The sum over the scans of the largest class bounding box, at the resolution of the level set stage."""
    class_count: int
    level_set_count: int
    minutes_by_stage: dict[Stage, float]
    """The training budget, in minutes on one CPU core."""

    @staticmethod
    def from_fingerprint(
        fingerprint: Fingerprint, sizes: DatasetSizes, coarse: FramePlan, fine: FramePlan, level_set_count: int
    ) -> Workload:
        """Measure `fingerprint` for the detector input `coarse` and the level set input `fine`."""
        assert coarse.spacing_mm and fine.spacing_mm
        boxes_mm3 = [
            [float(np.prod(entry.box_mm)) for entry in case.classes.values()] for case in fingerprint.cases.values()
        ]
        pixel_count = sum(max(boxes, default=0) for boxes in boxes_mm3) / (sizes.slice_mm * fine.spacing_mm**2)
        # The finer the level set spacing relative to the detector's, the more the level sets must refine.
        fraction = round_significant(max(0.7 * (fine.spacing_mm / coarse.spacing_mm) ** 0.6, 0.3))
        megapixels = pixel_count / 1e6
        minutes = float(np.clip(_CORE_MINUTES_AT_ONE_MEGAPIXEL * megapixels**_GROWTH_EXPONENT, *_CORE_MINUTES_RANGE))
        minutes_by_stage: dict[Stage, float] = {
            "detector": minutes * fraction,
            "levelset": min(minutes * (1 - fraction), _MAX_LEVEL_SET_MINUTES),
        }
        return Workload(megapixels, len(sizes.classes), level_set_count, minutes_by_stage)

    @property
    def core_minutes(self) -> float:
        """The training budget of all stages, in minutes on one CPU core."""
        return sum(self.minutes_by_stage.values())

    @property
    def detector_fraction(self) -> float:
        """The detector's fraction of the training budget."""
        return round_significant(self.minutes_by_stage["detector"] / self.core_minutes)

    def get_stage_minutes(self, stage: Stage) -> float:
        """Return the training budget of `stage`, in minutes on one CPU core."""
        return self.minutes_by_stage[stage]

    def plan_schedules(self, stage: Stage, batch_size: int, patch_px: int, cost: float = 1) -> dict[str, Schedule]:
        """Return the CPU and GPU schedules of `stage`. `cost` is the step time relative to the default network's."""
        fixed_s, pixel_s, class_pixel_s = _COSTS_S[stage]
        output_count = {"detector": self.class_count, "levelset": self.level_set_count}[stage]
        step_s = cost * (fixed_s + batch_size * patch_px**2 * (pixel_s + output_count * class_pixel_s))
        epochs = max(1, round(60 * self.get_stage_minutes(stage) / step_s / _STEPS_PER_EPOCH))
        return {
            "cpu": Schedule(epochs=epochs, steps_per_epoch=_STEPS_PER_EPOCH, batch_size=batch_size),
            "gpu": Schedule(epochs=3 * epochs, steps_per_epoch=_STEPS_PER_EPOCH, batch_size=4 * batch_size),
        }
