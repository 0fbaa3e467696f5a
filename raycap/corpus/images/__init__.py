"""Turns image files, DICOM included, into arrays."""
