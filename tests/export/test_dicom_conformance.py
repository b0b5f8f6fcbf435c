"""Exported DICOM objects are valid whatever the source's tags, and keyhole contours are exact."""

import subprocess

import numpy as np
import pydicom
import pytest
from dicom_files import write_series
from dicom_masks import create_item
from helpers import require_tool
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from gumpnet.data.labels import Labels
from gumpnet.export.dicom_seg import build_dicom_seg
from gumpnet.export.provenance import Provenance
from gumpnet.export.rtstruct import build_structure_set, trace_keyhole_contours
from gumpnet.imaging.dicom.polygons import rasterize_polygon
from gumpnet.imaging.io.cases import find_single_case
from gumpnet.imaging.volume import Volume

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DESCRIPTION = "Компьютерная томография органов малого таза и брюшной полости"
NAME = "Константинопольский^Константин^Константинович"
CODE = {"CodeValue": "1", "CodingSchemeDesignator": "99X", "CodeMeaning": "Pelvis"}


def export_objects(directory, tags, class_name="bone"):
    """Export both objects from a series with `tags`, where bytes are stored unchecked. Assert that both are valid."""
    for file in write_series(directory / "ct", np.zeros((2, 4, 4)), [0, 2]):
        dataset = pydicom.dcmread(file)
        dataset.update({keyword: value for keyword, value in tags.items() if not isinstance(value, bytes)})
        dataset.save_as(file)
        dataset = pydicom.dcmread(file)
        for keyword, value in ((keyword, value) for keyword, value in tags.items() if isinstance(value, bytes)):
            vr, padded = pydicom.datadict.dictionary_VR(keyword), value + b" " * (len(value) % 2)
            dataset[keyword] = RawDataElement(Tag(keyword), vr, len(padded), padded, 0, False, True)
        dataset.save_as(file)
    case = find_single_case(directory / "ct", 1)
    grid, labels = case.read_channels()[0].grid, Labels(classes=[{"name": class_name, "values": (1,)}])
    for build in (build_dicom_seg, build_structure_set):
        file = directory / f"{build.__name__}.dcm"
        build(case.channels[0], Volume(np.ones(grid.shape, np.uint8), grid), labels, Provenance()).save_as(file)
        report = subprocess.run([require_tool("dciodvfy"), file], capture_output=True).stderr.decode(errors="replace")
        assert [line for line in report.splitlines() if "Error" in line] == []
        yield pydicom.dcmread(file)


def test_invalid_values_are_repaired_or_omitted(tmp_path):
    tags = {
        "PatientAge": b"45",
        "PatientWeight": b"70,5",
        "PatientSize": b"1.7999999523162841797",
        "PatientID": b"7" * 70,
        "PatientName": b"a^b^c^d^e^f",
        "PatientSex": b"f",
        "PatientBirthDate": b"19701345",
        "PatientBirthTime": b"noon",
        "StudyDate": b"2020-01-31",
        "StudyTime": b"12:30:00",
        "StudyID": b"a study ID of 27 characters",
        "StudyDescription": b"pelvis\\abdomen\tnative",
        "Occupation": b"Radiation therapist",
        "SmokingStatus": b"SOMETIMES",
        "PregnancyStatus": 0,
        "PatientComments": b"two\r\nlines\x07",
        "Manufacturer": b"m" * 80,
        "StationName": b"s" * 20,
        "InstitutionName": b"M\xfcnchen",
        "SeriesNumber": b"2.0",
        "PositionReferenceIndicator": b"p" * 70,
        "LossyImageCompression": b"NO",
        "ImageOrientationPatient": b"1.00000000000000000001\\0\\0\\0\\1\\0",
        "PixelSpacing": b"0.976562500000000001\\0.976562500000000001",
    }
    for exported in export_objects(tmp_path, tags):
        assert "PatientAge" not in exported
        assert (exported.PatientID, exported.PatientSex, exported.StudyDate) == ("", "F", "20200131")
        assert exported.StudyDescription == "pelvis abdomen native"
        assert exported.PatientSize == pytest.approx(1.8)


def test_incomplete_sequences_and_modules_are_completed_or_omitted(tmp_path):
    tags = {
        "ProcedureCodeSequence": [create_item(**CODE), create_item(CodeValue="2"), create_item()],
        "RequestingServiceCodeSequence": [create_item(**CODE), create_item(**CODE)],
        "AdmittingDiagnosesCodeSequence": [create_item(**CODE | {"CodeMeaning": "m" * 90})],
        "ReferencedStudySequence": [create_item(ReferencedSOPClassUID="1.2.3", ReferencedSOPInstanceUID="1.02.x")],
        "ReferencedPatientSequence": [],
        "OtherPatientIDsSequence": [create_item(PatientID="7")],
        "IssuerOfAccessionNumberSequence": [create_item(UniversalEntityID="1.2.3")],
        "ReferringPhysicianIdentificationSequence": [create_item(InstitutionName="Clinic")],
        "ReferencedPatientPhotoSequence": [create_item(**CODE)],
        "ContainerIdentifier": "7",
        "PatientIdentityRemoved": "YES",
        "ClinicalTrialSubjectID": "7",
        "ClinicalTrialTimePointDescription": "Baseline",
        "LongitudinalTemporalOffsetFromEvent": 3.0,
        "ResponsiblePerson": "Owner",
        "PatientSpeciesDescription": "Mus musculus",
    }
    for exported in export_objects(tmp_path, tags):
        assert [item.CodeMeaning for item in exported.ProcedureCodeSequence] == ["Pelvis"]
        assert (exported.PatientSpeciesDescription, exported.PatientIdentityRemoved) == ("Mus musculus", "YES")


@pytest.mark.parametrize(
    ("character_set", "class_name", "is_complete"),
    [("ISO_IR 192", "bone", False), ("ISO_IR 144", "骨", False), ("ISO_IR 144", "кость", True)],
)
def test_cyrillic_text_is_truncated_only_if_utf8_is_required(tmp_path, character_set, class_name, is_complete):
    tags = {"SpecificCharacterSet": character_set, "StudyDescription": DESCRIPTION, "PatientName": NAME}
    seg, structure_set = export_objects(tmp_path, tags, class_name)
    assert seg.SegmentSequence[0].SegmentLabel == structure_set.StructureSetROISequence[0].ROIName == class_name
    for exported in (seg, structure_set):
        for text, source in ((exported.StudyDescription, DESCRIPTION), (str(exported.PatientName), NAME)):
            assert source.startswith(text)
            assert len(text) == len(source) if is_complete else len(text) >= 32


@pytest.mark.parametrize("seed", range(5))
def test_keyhole_contours_reproduce_random_masks(seed):
    binary_mask = np.random.default_rng(seed).random((40, 50)) < 0.5 + seed / 10
    parts = [rasterize_polygon(line[:, ::-1], binary_mask.shape) for line in trace_keyhole_contours(binary_mask)]
    np.testing.assert_array_equal(np.sum(parts, axis=0), binary_mask)


def test_keyhole_contour_of_20000_holes_copies_each_point_a_bounded_number_of_times(monkeypatch):
    binary_mask = np.ones((201, 401), bool)
    binary_mask[1::2, 1::2] = False
    sizes, concatenate = [], np.concatenate

    def record_size(*arguments, **options):
        result = concatenate(*arguments, **options)
        sizes.append(result.size)
        return result

    monkeypatch.setattr(np, "concatenate", record_size)
    (line,) = trace_keyhole_contours(binary_mask)
    assert sum(sizes) < 10 * line.size
    np.testing.assert_array_equal(rasterize_polygon(line[:, ::-1], binary_mask.shape), binary_mask)
