"""The report of a test split of 10,000 images: its size, and the time to write it and to open it.

There is no peer. The limits are 25 MB, and 3 seconds until the first images are drawn.
The split repeats the real sample's images and labels. A prediction is half its gold, and half another's.
"""

import csv
import os
import statistics
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import raycap
from benchmarks.common.browser import launched
from benchmarks.common.timing import TURNS, timed
from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.phantoms import write_phantoms
from raycap.report.write import rebuild_report

IMAGES = 10_000
_DRAWN = """Promise.all([...document.images].map(image => image.decode()))
    .then(() => new Promise(done => requestAnimationFrame(() => setTimeout(done))))"""


def _table(path: Path, header: str, rows: dict[str, str]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows.items()])


def write_run(folder: Path, source: Path, images: int) -> Path:
    corpus, data = open_corpus(source), folder / "corpus"
    split = corpus.splits["train"]
    origins = {f"image_{number}": key for number, key in enumerate(islice(cycle(split.ids), images))}
    (data / "test").mkdir(parents=True)
    for name, key in origins.items():
        (data / "test" / f"{name}{Path(split.files[key].path).suffix}").symlink_to(split.files[key].path)
    concepts, captions = (
        {name: corpus.labels("train", task)[key] for name, key in origins.items()}
        for task in ("concepts", "captions")
    )
    _table(data / "test_concepts.csv", "ID,CUIs", {name: ";".join(own) for name, own in concepts.items()})
    _table(data / "test_captions.csv", "ID,Caption", captions)
    _table(data / "cui_mapping.csv", "CUI,Canonical name", corpus.names)

    names, columns = list(origins), sorted({cui for own in concepts.values() for cui in own})
    scores, written = np.zeros((images, len(columns)), np.float32), {}
    for row, other in enumerate(np.random.default_rng(0).permutation(names)):
        scores[row, np.searchsorted(columns, concepts[names[row]][::2] + concepts[other][1::2])] = 1
        own, theirs = captions[names[row]].split(), captions[other].split()
        written[names[row]] = " ".join(own[: len(own) // 2] + theirs[len(theirs) // 2 :])
    np.savez(folder / "scores.npz", ids=names, cuis=columns, scores=scores)
    _table(folder / "captions.csv", "ID,Caption", written)
    steps = {
        "scores": {"use": "import_scores", "files": [str(folder / "scores.npz")]},
        "concepts": {"use": "threshold", "scores": "scores", "value": 0.5},
        "captions": {"use": "import_captions", "files": [str(folder / "captions.csv")]},
    }
    raycap.run({"steps": steps}, data=data, out=folder / "run", progress=False)
    return folder / "run"


def _open(page: Any, address: str) -> None:
    page.goto(address)
    page.evaluate(_DRAWN)


def measure(images: int = IMAGES, repeats: int = TURNS) -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        if shared := os.environ.get("RAYCAP_SHARED"):
            source = Path(shared, "data/roco-sample")
        else:
            write_phantoms(source := Path(scratch, "phantoms"), {"train": 500})
        run, opening = write_run(Path(scratch), source, images), []
        writing, _ = timed(rebuild_report, run, progress=False)
        with launched() as browser:
            for _ in range(repeats):
                with browser.new_page() as page:
                    opening.append(round(timed(_open, page, (run / "report.html").as_uri())[0], 2))
                    held = page.inner_text("#held").partition(":")[0]
        return {
            "megabytes": round((run / "report.html").stat().st_size / 1e6, 1),
            "seconds_to_open": statistics.median(opening),
            "repeats": opening,
            "seconds_to_write": round(writing, 1),
            "holds": held,
            "inputs": "the ROCO sample" if shared else "phantoms, because RAYCAP_SHARED is not set",
        }
