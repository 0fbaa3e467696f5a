"""Two small hospitals, whose labels show as bright corners, and a job that needs no model."""

import numpy as np

from tests.corpus.images.test_dicom import dicom
from tests.corpus.saving import saved, table

LABELS = ("Lung Nodule", "Effusion", "Fracture")
JOB = {
    "device": "cpu",
    "holdout": {"valid": 0.2, "test": 0.3},
    "metrics": ["bleu4"],
    "subgroups": ["Sex"],
    "steps": {
        "pixels": {"use": "decode", "size": 16},
        "embeddings": {"use": "tests.corpus.greys:Greys", "images": "pixels"},
        "scores": {"use": "knn", "embeddings": "embeddings", "neighbours": 9},
        "concepts": {"use": "threshold", "scores": "scores"},
        "near": {"use": "neighbours", "embeddings": "embeddings"},
        "captions": {"use": "compose", "neighbours": "near", "embeddings": "embeddings"},
        "unused": {"use": "blind_caption"},
    },
}


def write_site(folder, patients, seed, headers=LABELS, noise=60):
    """Each patient has three images, which are alike. Returns each image's row, as the table has it."""
    rng, files, rows = np.random.default_rng(seed), {}, []
    for patient in range(patients):
        has, own = rng.random(len(headers)) < 0.4, rng.normal(100, noise, (8, 8))
        for label in np.flatnonzero(has):
            own[label // 2 * 4 :, label % 2 * 4 :][:4, :4] += 45
        for visit in range(3):
            key, maker = f"s{seed}_{patient}_{visit}", "Rare <b>" if patient < 2 else "AB"[patient % 2]
            pixels = (own + rng.normal(0, 15, own.shape)).clip(0, 255).astype(np.uint8)
            files[f"{key}.dcm"] = dicom(pixels, Manufacturer=maker, PatientID="")
            report = " and ".join(name for name, flag in zip(LABELS, has, strict=False) if flag) or "Clear"
            about = {"ID": key, "MRN": f"P{seed}-{patient}", "Report": f"The chest shows this: {report}"}
            about |= {"Sex": "FM"[patient % 3 == 0], "Age": 20 + patient}
            rows.append(about | dict(zip(headers, has.astype(int).tolist(), strict=True)))
    saved(folder, files)
    write_table(folder, rows)
    return rows


def write_table(folder, rows, name="all.csv"):
    saved(folder, {name: table(rows[0], (row.values() for row in rows))})
