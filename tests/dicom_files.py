"""Write DICOM series for the tests."""

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

PATIENT = "Zzyzx^Testpatient"


def create_dataset(sop_class=uid.CTImageStorage, series_uid=None, number=2, modality="CT"):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SOPInstanceUID = sop_class, uid.generate_uid()
    dataset.SeriesInstanceUID, dataset.SeriesNumber = series_uid or uid.generate_uid(), number
    dataset.Modality, dataset.PatientName, dataset.PatientID, dataset.SeriesDescription = modality, *[PATIENT] * 3
    dataset.StudyInstanceUID = uid.generate_uid(entropy_srcs=[dataset.SeriesInstanceUID, "study"])
    dataset.FrameOfReferenceUID = uid.generate_uid(entropy_srcs=[dataset.SeriesInstanceUID, "frame"])
    return dataset


def _add_pixels(dataset, hu):
    dataset.set_pixel_data((hu + 1200).astype(np.uint16), "MONOCHROME2", 16)


def write_series(directory, hu, heights_mm, pixel_mm=(1, 1), tilt_deg=0, number=2, image_type="AXIAL", modality="CT"):
    """Write `hu`, indexed (slice, row, column). The file names have no suffix and are not in slice order."""
    directory.mkdir(parents=True, exist_ok=True)
    series_uid, tilt, files = uid.generate_uid(), np.deg2rad(tilt_deg), []
    for pixels, height_mm, name in zip(hu, heights_mm, np.random.default_rng(0).permutation(len(hu)), strict=True):
        dataset = create_dataset(series_uid=series_uid, number=number, modality=modality)
        dataset.ImageType = ["ORIGINAL", "PRIMARY", image_type]
        dataset.ImagePositionPatient = [0, 0, round(float(height_mm), 4)]
        dataset.ImageOrientationPatient = np.round([1, 0, 0, 0, np.cos(tilt), -np.sin(tilt)], 7).tolist()
        dataset.PixelSpacing, dataset.SliceThickness = list(pixel_mm), 2
        dataset.RescaleSlope, dataset.RescaleIntercept = 1, -1200
        _add_pixels(dataset, pixels)
        files.append(directory / f"S{number}I{name}")
        pydicom.dcmwrite(files[-1], dataset, enforce_file_format=True)
    return files


def set_tags(files, **tags):
    """Set `tags` in `files`. None deletes a tag; a function is called with the index of the file."""
    for index, file in enumerate(files):
        dataset = pydicom.dcmread(file)
        for keyword, value in tags.items():
            if value is None:
                delattr(dataset, keyword)
            else:
                setattr(dataset, keyword, value(index) if callable(value) else value)
        dataset.save_as(file)
    return files


def join_series(files, series_files):
    """Move `files` into the directory and the series of `series_files`."""
    first = pydicom.dcmread(series_files[0])
    set_tags(files, **{key: first.get(key) for key in ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID")})
    return [file.rename(series_files[0].with_name(f"{file.parent.name}{file.name}")) for file in files]


def _create_sequence(**values):
    dataset = Dataset()
    dataset.update(values)
    return [dataset]


def write_multiframe(file, hu, heights_mm, pixel_mm=1):
    dataset = create_dataset(uid.EnhancedCTImageStorage)
    dataset.SharedFunctionalGroupsSequence = _create_sequence(
        PlaneOrientationSequence=_create_sequence(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
        PixelMeasuresSequence=_create_sequence(PixelSpacing=[pixel_mm] * 2, SliceThickness=2),
        PixelValueTransformationSequence=_create_sequence(RescaleSlope=1, RescaleIntercept=-1200),
    )
    dataset.PerFrameFunctionalGroupsSequence = [
        _create_sequence(PlanePositionSequence=_create_sequence(ImagePositionPatient=[0, 0, height_mm]))[0]
        for height_mm in heights_mm
    ]
    _add_pixels(dataset, hu)
    pydicom.dcmwrite(file, dataset, enforce_file_format=True)


def write_structure_set(file):
    pydicom.dcmwrite(file, create_dataset(uid.RTStructureSetStorage, modality="RTSTRUCT"), enforce_file_format=True)
