"""Finds out which images are of one patient, from tables, DICOM headers and folders."""
