"""Finds stored pixels that rejected a sound file, or that accepted a study of several patients."""

from contextlib import suppress
from functools import partial

from raycap.corpus.corpus import image_content, in_stored_order
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.views import SeveralPatients, stacks_of
from raycap.corpus.tables.labels import IMAGE_ENDINGS, SCAN_ENDINGS
from raycap.steps.core.corrections import Correction, Stored

_PHOTOS = tuple(set(IMAGE_ENDINGS) - set(SCAN_ENDINGS))


def _rejected_a_sound_file(stored: Stored) -> bool:
    if (split := stored.split) is None:
        return False
    step, rejects = stored.node.step, stored.result.facts.get("rejects", {})
    slots = step.slots("volume" if split.views is None else "study")
    for key in in_stored_order(split.files, (key for key, why in rejects.items() if "damaged" in why)):
        with suppress(Unreadable):
            step.row(split.images_of(key), partial(image_content, stored.fs), slots)
            return True
    return False


def _joined_patients(stored: Stored) -> bool:
    rejects = stored.result.facts.get("rejects", {})
    for key, files in ((stored.split and stored.split.views) or {}).items():
        scans = [each for each in files if not each.shown(stored.fs).lower().endswith(_PHOTOS)]
        try:
            if len(scans) > 1 and key not in rejects:
                stacks_of(scans, partial(image_content, stored.fs))
        except Unreadable as reason:
            if isinstance(reason, SeveralPatients):
                return True
    return False


SHORT_OF_MEMORY = Correction(
    "short-of-memory",
    "rows",
    "an earlier raycap rejected sound files as damaged when it ran out of memory",
    _rejected_a_sound_file,
)
SEVERAL_PATIENTS = Correction(
    "several-patients",
    "rows",
    "an earlier raycap accepted a study whose DICOM files are of several patients",
    _joined_patients,
)
