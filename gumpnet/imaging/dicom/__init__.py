"""DICOM series and DICOM masks as volumes."""
