"""Turns image files, DICOM included, into arrays."""

from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import upright

__all__ = ["Unreadable", "upright"]
