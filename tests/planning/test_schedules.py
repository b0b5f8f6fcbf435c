import pytest

from gumpnet.files import read_json
from gumpnet.planning.fingerprint import Fingerprint
from gumpnet.planning.schedules import Workload
from gumpnet.planning.sizes import DatasetSizes


def test_budget_of_level_sets_is_limited_to_20_minutes(planned, plans):
    (file,) = planned.glob("preprocessed/*/dataset_fingerprint.json")
    fingerprint, frame = read_json(file, Fingerprint), plans.configurations["auto"].levelset.frame

    def plan_workload(pixel_mm):
        coarse, fine = (frame.model_copy(update={"spacing_mm": mm}) for mm in (3 * pixel_mm, pixel_mm))
        return Workload.from_fingerprint(fingerprint, DatasetSizes(fingerprint), coarse, fine, 3)

    small, large, largest = map(plan_workload, (4, 0.1, 0.001))
    assert small.get_stage_minutes("levelset") < large.get_stage_minutes("levelset") == 20
    assert largest.get_stage_minutes("levelset") == 20
    assert small.detector_fraction < large.detector_fraction <= largest.detector_fraction
    assert largest.core_minutes == pytest.approx(20 / (1 - largest.detector_fraction), rel=0.01)
