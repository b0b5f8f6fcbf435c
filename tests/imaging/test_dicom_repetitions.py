"""Series that repeat their slice positions."""

import shutil

import numpy as np
import pydicom
import pytest
from dicom_files import set_tags, write_multiframe, write_series
from dicom_masks import create_item

from gumpnet.errors import GumpError
from gumpnet.imaging.io.cases import discover_cases

# Indexed (volume, slice, row, column). The first slice is blank in every volume.
HU = np.random.default_rng(0).integers(0, 1000, (3, 4, 6, 6)) * (np.arange(4) > 0)[:, None, None]
VOLUMES = {f"volume{number}": volume for number, volume in enumerate(HU, 1)}


def write_volumes(directory, **tags):
    """Write `HU` as one series. Each of `tags` is a function of the volume index and the slice index."""
    files = write_series(directory, HU.reshape(12, 6, 6), np.tile(np.arange(4) * 2, 3), modality="MR")
    return set_tags(files, **{keyword: lambda index, f=f: f(*divmod(index, 4)) for keyword, f in tags.items()})


def read_volumes(directory):
    cases, inventory = discover_cases(directory, 1)
    assert not inventory.errors
    return {"_".join(case.name.split("_")[3:]): case.read_channels()[0].voxels.T for case in cases}


@pytest.mark.parametrize(
    "tags",
    [
        {"TriggerTime": lambda volume, _: 40 * volume},
        {"TriggerTime": lambda volume, index: 45.5 * volume + 30 * index},
        {"TriggerTime": lambda volume, _: 40 * volume, "AcquisitionNumber": lambda _, index: [1, 3, 2, 4][index]},
        {
            "SequenceName": lambda volume, _: f"*ep_b{400 * volume}t",
            "InstanceNumber": lambda v, i: 4 * ((v + i) % 3) + i + 1,
        },
        {"AcquisitionTime": lambda volume, index: f"12{volume}0{index}0"},
        {"InstanceNumber": lambda volume, index: 4 * volume + index},
        {"InstanceNumber": lambda volume, index: 3 * index + volume},
    ],
    ids=["cine", "cine per slice", "breath holds", "sequence name", "time", "volume-major", "slice-major"],
)
def test_each_repetition_is_a_case(tmp_path, tags):
    write_volumes(tmp_path / "in", **tags)
    volumes = read_volumes(tmp_path / "in")
    assert list(volumes) == list(VOLUMES)
    if "SequenceName" in tags:  # The instance numbers are shuffled, so the order is arbitrary.
        assert sorted(v.tolist() for v in volumes.values()) == sorted(HU.tolist())
    else:
        np.testing.assert_equal(volumes, VOLUMES)


def test_private_tag_splits_a_series_with_a_copied_file_and_an_aborted_volume(tmp_path):
    files = write_volumes(tmp_path / "in", InstanceNumber=lambda volume, index: 4 * volume + index)
    for index, file in enumerate(files):
        dataset = pydicom.dcmread(file)
        dataset.private_block(0x0019, "SIEMENS MR HEADER", create=True).add_new(0x0C, "IS", index // 4 * 400)
        dataset.save_as(file)
    shutil.copy(files[1], tmp_path / "in/copy")
    files[-1].unlink()
    np.testing.assert_equal(read_volumes(tmp_path / "in"), VOLUMES | {"volume3": HU[2, :3]})


def test_missing_slice_is_rejected_if_only_the_order_distinguishes_volumes(tmp_path):
    write_volumes(tmp_path / "in", InstanceNumber=lambda volume, index: 4 * volume + index)[1].unlink()
    with pytest.raises(GumpError, match="share one position"):
        read_volumes(tmp_path / "in")


@pytest.mark.parametrize(
    ("tags", "names"),
    [
        ({"AcquisitionNumber": lambda volume, index: 4 * volume + index + 1}, ["acq1", "acq5", "acq9"]),
        (
            {"TemporalPositionIdentifier": lambda v, _: v + 1, "TriggerTime": lambda v, _: v},
            ["time1", "time2", "time3"],
        ),
        (
            {"EchoNumbers": lambda v, _: 1 + v // 2, "TriggerTime": lambda v, _: v},
            ["echo1_volume1", "echo1_volume2", "echo2"],
        ),
    ],
)
def test_standard_dimensions_appear_in_case_names(tmp_path, tags, names):
    write_volumes(tmp_path / "in", **tags)
    np.testing.assert_equal(read_volumes(tmp_path / "in"), dict(zip(names, HU, strict=True)))


def test_frames_of_enhanced_file_are_split_by_any_functional_group(tmp_path):
    (tmp_path / "in").mkdir()
    write_multiframe(tmp_path / "in/all.dcm", HU.reshape(12, 6, 6)[::-1], [6, 4, 2, 0] * 3)
    dataset = pydicom.dcmread(tmp_path / "in/all.dcm")
    for frame, groups in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        groups.CardiacSynchronizationSequence = [create_item(NominalCardiacTriggerDelayTime=100.0 - frame // 4)]
    dataset.save_as(tmp_path / "in/all.dcm")
    np.testing.assert_equal(read_volumes(tmp_path / "in"), VOLUMES)


@pytest.mark.parametrize(("step_mm", "pixel_mm"), [(23, 1), (0.009, 0.009)])
def test_evenly_spaced_ct_is_read_at_any_spacing(tmp_path, step_mm, pixel_mm):
    write_series(tmp_path, HU[0], np.arange(4) * step_mm, (pixel_mm, pixel_mm))
    (case,), _ = discover_cases(tmp_path, 1)
    np.testing.assert_allclose(case.read_channels()[0].grid.spacing_mm, [pixel_mm, pixel_mm, step_mm])
