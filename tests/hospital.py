"""Phantoms, as a hospital would hand them over: nested DICOM, a report for each study, and named labels."""

from typing import NamedTuple

import numpy as np
from pydicom import uid

from tests.corpus.images.test_dicom import dicom
from tests.corpus.images.test_misread import bare, without_pixels
from tests.corpus.saving import saved, table

SIDE = 64
NODULE, EFFUSION = LABELS = ("Lung Nodule", "Pleural Effusion")
_DOWN, _ACROSS = np.mgrid[:SIDE, :SIDE]
_FILLER = (
    "The cardiomediastinal silhouette, the hila and the pulmonary vessels are within normal limits.",
    "The trachea is midline, and there is no pneumothorax, consolidation or oedema.",
    "The visible ribs, clavicles and vertebrae show no acute abnormality.",
    "The upper abdomen, as far as it is included, is unremarkable.",
)


class Study(NamedTuple):
    patient: str
    images: int
    shown_in: dict
    """For each of its labels, the only image that shows it."""

    @property
    def impression(self):
        return f"{' and '.join(self.shown_in).capitalize() or 'Clear lungs'}."


def _chest(rng, labels):
    """In 12 bits."""
    levels = rng.normal(1500, 60, (SIDE, SIDE))
    for middle in (18, 46):
        levels[((_ACROSS - middle) / 12) ** 2 + ((_DOWN - 30) / 24) ** 2 < 1] -= 900
    if NODULE in labels:
        down, across = rng.integers(14, 24), rng.choice([18, 46]) + rng.integers(-3, 4)
        levels[np.hypot(_DOWN - down, _ACROSS - across) < 10] = 4000
    if EFFUSION in labels:
        levels[rng.integers(40, 46) :] = 2800
    return levels.clip(0, 4095).astype(np.uint16)


def _from_some_scanner(rng, levels):
    """The same picture, in one of the forms that a misreading would turn into another."""
    window = {"WindowCenter": 2048, "WindowWidth": 4096, "Modality": "DX", "bits": 12}
    match rng.integers(4):
        case 0:
            return dicom(4095 - levels, "MONOCHROME1", **window)
        case 1:
            return dicom(4095 - levels, PresentationLUTShape="INVERSE", **window)
        case 2:
            return bare(dicom(levels, syntax=uid.ImplicitVRLittleEndian, **window))
    return dicom(levels, **window)


def _report(rng, study):
    findings = " ".join([*rng.choice(_FILLER, 12), study.impression])
    return f"INDICATION: Cough, query nodule.\n\nFINDINGS:\n{findings}\n\nIMPRESSION: {study.impression}\n"


def write_hospital(folder, count, seed=0, labelled=True):
    """Returns the studies by their accession numbers. Every fifth has a structured report among its files."""
    rng, studies, files = np.random.default_rng(seed), {}, {}
    for number in range(count):
        images = 1 + number % 4
        shown_in = {label: int(rng.integers(images)) for label in LABELS if rng.random() < 0.5}
        study = studies[key := f"ACC{seed}{number:04}"] = Study(f"P{seed}{number // 2:03}", images, shown_in)
        for view in range(images):
            levels = _chest(rng, [label for label, where in shown_in.items() if where == view])
            files[f"pacs/{study.patient}/{key}/SE{view + 1}/IM0001"] = _from_some_scanner(rng, levels)
        if not number % 5:
            files[f"pacs/{study.patient}/{key}/SE99/IM0001"] = without_pixels()
    if labelled:
        reports = [(key, study.patient, _report(rng, study)) for key, study in studies.items()]
        flags = [
            (key, *("1.0" if label in study.shown_in else rng.choice(["0.0", ""]) for label in LABELS))
            for key, study in studies.items()
        ]
        files["reports.csv"] = table(("Accession Number", "MRN", "Report"), reports)
        files["labels.csv"] = table(("Accession Number", *LABELS), flags)
    saved(folder, files)
    return studies
