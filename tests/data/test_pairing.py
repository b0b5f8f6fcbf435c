"""The name matching that import, convert, evaluate and raw datasets share."""

from pathlib import Path

import pytest

from gumpnet.data.pairing import match_masks


def match_names(stems_by_case, *mask_names):
    return match_masks(stems_by_case, [(name, Path(name)) for name in mask_names], stems_by_case)


@pytest.mark.parametrize(("scan", "mask"), [("a", "a"), ("a", "a_seg"), ("a_0000", "a"), ("a_ct", "a-Mask")])
def test_match_masks_ignores_role_and_channel_suffixes(scan, mask):
    assert match_names({scan: [scan]}, mask).mask_by_case == {scan: Path(mask)}


def test_match_masks_applies_same_rule_without_stems():
    pairing = match_masks(["a", "b", "c"], [(name, Path(name)) for name in ("a_seg", "b", "c_0000", "d")])
    assert pairing.mask_by_case == {"a": Path("a_seg"), "b": Path("b"), "c": Path("c_0000")}
    assert pairing.unmatched_masks == [Path("d")]


def test_match_masks_prefers_equal_name():
    assert match_names({"a": ["a"], "a_ct": ["a_ct"]}, "a").mask_by_case == {"a": Path("a")}


def test_match_masks_reports_ambiguous_and_duplicate_masks():
    pairing = match_names({"a_2": ["a_2", "a"], "a_3": ["a_3", "a"], "b": ["b"]}, "a", "a_2", "b", "b_seg")
    assert pairing.mask_by_case == {"a_2": Path("a_2")}
    ambiguous, duplicate = pairing.errors
    assert "a matches the scans a_2 and a_3" in ambiguous
    assert "b and b_seg are masks of one scan" in duplicate
