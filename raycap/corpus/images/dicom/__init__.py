"""Reads DICOM files. These modules import pydicom, so they are imported with the first such file."""
