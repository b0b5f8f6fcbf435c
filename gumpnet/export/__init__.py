"""Outputs derived from a mask: tables, meshes, DICOM objects and figures."""
