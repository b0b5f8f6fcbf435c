"""PET series are read in SUV, and a series of another modality is never taken for CT."""

import numpy as np
import pytest
from dicom_files import set_tags, write_series
from dicom_masks import create_item

from gumpnet.errors import GumpError
from gumpnet.imaging.dicom.volume import require_standardized_uptake
from gumpnet.imaging.io.cases import check_scan
from gumpnet.imaging.io.reader import read_volume

STORED = np.random.default_rng(0).integers(0, 4000, (4, 16, 16))
DRUG = {"RadionuclideTotalDose": 2.8e8, "RadionuclideHalfLife": 3600, "RadiopharmaceuticalStartTime": "110000"}
# After one half-life, 1.4e8 Bq in 70 kg are 2000 Bq/mL.
TAGS = {"Units": "BQML", "PatientWeight": 70, "SeriesTime": "120000", "DecayCorrection": "START"}


def write_pet(directory, drug=None, **tags):
    files = write_series(directory, STORED, np.arange(4) * 2, modality="PT")
    set_tags(files, RadiopharmaceuticalInformationSequence=[create_item(**DRUG | (drug or {}))], **TAGS | tags)
    return directory


@pytest.mark.parametrize(
    ("drug", "tags", "values_per_suv"),
    [
        ({}, {}, 2000),
        ({}, {"DecayCorrection": "ADMIN"}, 4000),
        ({}, {"Units": "GML"}, 1),
        ({}, {"SeriesTime": "150000", "AcquisitionTime": lambda index: f"12{3 - index}000"}, 2000),
        ({"RadiopharmaceuticalStartTime": "233000"}, {"SeriesTime": "003000"}, 2000),
        ({"RadiopharmaceuticalStartDateTime": "19990101110000"}, {"SeriesDate": "20200101"}, 2000),
        (
            {"RadiopharmaceuticalStartDateTime": "20200101120000", "RadionuclideHalfLife": 259200},
            {"SeriesDate": "20200104"},
            2000,
        ),
    ],
    ids=["start", "administration", "SUV", "postprocessed", "midnight", "shifted date", "three days"],
)
def test_pet_is_read_in_suv(tmp_path, drug, tags, values_per_suv):
    volume = read_volume(write_pet(tmp_path, drug, **tags))
    np.testing.assert_allclose(volume.voxels.T, STORED / values_per_suv, atol=1e-6)
    require_standardized_uptake(volume, (0, 15))
    with pytest.raises(GumpError, match="other Units"):
        require_standardized_uptake(volume, (0, 30000))


@pytest.mark.parametrize(
    ("drug", "tags", "cause"),
    [
        ({}, {"PatientWeight": ""}, "PatientWeight"),
        ({"RadionuclideTotalDose": 280}, {}, "RadionuclideTotalDose"),
        ({"RadiopharmaceuticalStartTime": "130000"}, {}, "RadiopharmaceuticalStartTime"),
        ({}, {"DecayCorrection": "NONE"}, "DecayCorrection"),
        ({}, {"Units": "CNTS"}, "Units are CNTS"),
        ({}, {"Units": "GML", "SUVType": "LBM"}, "SUVType LBM"),
    ],
)
def test_unconvertible_pet_keeps_its_values_and_is_rejected_for_a_fixed_window(tmp_path, drug, tags, cause):
    volume = read_volume(write_pet(tmp_path, drug, **tags))
    np.testing.assert_array_equal(volume.voxels.T, STORED)
    with pytest.raises(GumpError, match=cause):
        require_standardized_uptake(volume, (0, 15))


@pytest.mark.parametrize("modality", ["PT", "MR"])
def test_series_of_another_modality_is_rejected_as_ct_whatever_its_values(tmp_path, modality):
    files = write_series(tmp_path, np.where(STORED > 2000, 40, -1000), np.arange(4) * 2)
    check_scan([read_volume(tmp_path)], [True], False)
    set_tags(files, Modality=modality)
    with pytest.raises(GumpError, match=f"its Modality is {modality}"):
        check_scan([read_volume(tmp_path)], [True], False)
