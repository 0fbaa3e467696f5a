"""A corpus with hostile text, and a job that reaches every section without training a model."""

import csv
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import raycap
from raycap.corpus.layouts.discover import open_corpus
from raycap.explain import regions
from raycap.retrieval import neighbours
from raycap.steps.kinds import KINDS
from tests.direct import without_ray
from tests.report.browser import browser_page, visiting
from tests.report.canned import Canned
from tests.report.planted import Planted, PlantedBoxes

SCRIPT = "<script>console.error('caption')</script>"
TAG = '"><img src=x onerror=console.error(1)> {{ 7 * 7 }} &amp;'
HOSTILE_ID = "<b onload=x>&'id"
URL = "https://me:secret@models.invalid/v1?key=secret"
NAME = "</style><svg onload=console.error(2)>"


class CannedCaptions(Canned):
    kind, yields = "canned_captions", "captions"

    url: str

    def row(self, key):
        return [f"Axial CT scan of the chest {TAG}"]

    def facts(self, context, split):
        failed = dict.fromkeys(context.corpus.splits[split].ids[:2], f"HTTP 500: {SCRIPT}")
        context.node.rows[split].write("000000.notes.json", json.dumps({"failed": failed}).encode())
        return {"failed": len(failed)}


class CannedNeighbours(Canned):
    kind, yields = "canned_neighbours", "neighbours"

    def fit_splits(self):
        return ("train",)

    def row(self, key):
        near = [("phantom_train_1", 0.9, SCRIPT), ("phantom_train_7", 0.8, "W" * 5000)]
        return neighbours.stored(neighbours.Neighbour(*each) for each in near)


class CannedBoxes(Canned):
    kind, yields = "canned_boxes", "explanations"

    def row(self, key):
        whole = regions.Region("CT", (0, 0, 1, 1), modality=True)
        return regions.stored([whole, regions.Region(SCRIPT, (0.25, 0.5, 0.75, 0.875), uncertain=True)])


@pytest.fixture(scope="package", autouse=True)
def canned_kinds():
    with mock.patch.dict(
        KINDS, {each.kind: each for each in (CannedCaptions, CannedNeighbours, CannedBoxes)}
    ):
        yield


@pytest.fixture(scope="package")
def hostile(phantoms, tmp_path_factory):
    """Every test image is twice as wide as it is high, and one is unreadable."""
    folder = shutil.copytree(phantoms, tmp_path_factory.mktemp("hostile") / "corpus")
    for path in (folder / "test").iterdir():
        Image.open(path).resize((128, 64)).save(path)
    (folder / "train/phantom_train_7.png").write_bytes(b"")
    (folder / "test/phantom_test_5.png").unlink()
    for path in folder.glob("*.csv"):
        header, *rows = csv.reader(path.read_text().replace("phantom_test_5,", f"{HOSTILE_ID},").splitlines())
        if path.name.endswith("captions.csv"):
            rows = [(key, f"{text} {SCRIPT} {'M' * 300}") for key, text in rows]
        if path.name == "cui_mapping.csv":
            rows = [(cui, f"{name} {NAME}") for cui, name in rows]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows])
    return folder


@pytest.fixture(scope="package")
def job(hostile):
    corpus, rng, file = open_corpus(hostile), np.random.default_rng(0), hostile.parent / "scores.npz"
    labels = {key: cuis for split in corpus.splits.values() for key, cuis in split.concepts.items()}
    truth = np.array([[cui in cuis for cui in corpus.names] for cuis in labels.values()])
    scores = (0.3 * truth + 0.7 * rng.random(truth.shape)).astype(np.float32)
    np.savez(file, ids=list(labels), cuis=list(corpus.names), scores=scores)
    steps = {
        "pixels": {"use": "decode", "size": 16},
        "scores": {"use": "import_scores", "files": [str(file)]},
        "strict": {"use": "threshold", "scores": "scores", "value": 0.9},
        "each": {"use": "threshold", "scores": "scores", "search": "per_label"},
        "gold": {"use": "gold_concepts"},
        "helped": {"use": "vote", "of": ["gold", "strict"], "level": 1},
        "concepts": {"use": "threshold", "scores": "scores"},
        "near": {"use": "canned_neighbours", "images": "pixels"},
        "boxes": {"use": "canned_boxes", "images": "pixels"},
        "captions": {"use": "canned_captions", "images": "pixels", "url": URL},
    }
    return {"data": str(hostile), "shard_size": 10, "steps": steps}


@pytest.fixture(scope="package")
def reported(canned_kinds, job, tmp_path_factory):
    """The folder and outcome of that job."""
    out = tmp_path_factory.mktemp("reported") / "run"
    with without_ray():
        return out, raycap.run(job, out=out, progress=False)


@pytest.fixture
def run(reported, tmp_path):
    """A copy of that folder, to go on from."""
    return shutil.copytree(reported[0], tmp_path / "run")


@pytest.fixture(scope="module")
def planted(phantoms, tmp_path_factory):
    planted = Planted(phantoms, tmp_path_factory.mktemp("planted"))
    with mock.patch.dict(KINDS, planted_boxes=PlantedBoxes), without_ray():
        job, changes = {"steps": planted.steps}, {"concepts.value": 0.5}
        raycap.run(job, data=planted.data, out=planted.run, overrides=changes, progress=False)
        yield planted


@pytest.fixture(scope="module")
def context():
    with browser_page() as page:
        yield page.context.browser.new_context()


@pytest.fixture
def blank(context):
    with context.new_page() as page:
        yield page


@pytest.fixture
def page(blank, planted):
    with visiting(blank, planted.run / "report.html") as page:
        yield page
