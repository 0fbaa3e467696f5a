"""One small run with an ensemble, retrieval and DMMCS, for the tests that load, export or serve it."""

import csv
import re

import numpy as np
import pytest

import raycap
from tests.direct import without_ray

TAGGER = {
    "use": "train_tagger",
    "images": "pixels",
    "backbone": "test_resnet",
    "pretrained": False,
    "train": {"epochs": 4, "learning_rate": 5e-3, "schedule": "cosine"},
}
TAGGING = {
    "pixels": {"use": "decode", "size": 32},
    "tagger": TAGGER,
    "scores": {"use": "tag", "model": "tagger", "images": "pixels"},
    "tags": {"use": "threshold", "scores": "scores", "search": "per_label"},
}


def submission(folder, task):
    with open(folder / task / "submission.csv", newline="") as file:
        return dict(list(csv.reader(file))[1:])


def submitted_rows(folder):
    captions, concepts = submission(folder, "captions"), submission(folder, "concepts")
    return {key: (captions[key], concepts[key]) for key in captions}


def word_vectors(corpus, file):
    text = (corpus / "train_captions.csv").read_text() + (corpus / "cui_mapping.csv").read_text()
    words, rng = sorted(set(re.findall(r"[a-z]+", text.lower()))), np.random.default_rng(0)
    lines = [" ".join([word, *map(str, rng.normal(size=8).round(3))]) for word in words]
    file.write_text("\n".join([f"{len(words)} 8", *lines]) + "\n")
    return str(file)


@pytest.fixture(scope="session")
def trained(phantoms, tmp_path_factory):
    """The run's folder and outcome."""
    folder = tmp_path_factory.mktemp("trained")
    captioning = {"use": "caption", "model": "captioner", "features": "vision", "max_tokens": 16}
    steps = TAGGING | {
        "features": {"use": "embed_tagger", "model": "tagger", "images": "pixels"},
        "near": {"use": "knn", "embeddings": "features", "neighbours": 5},
        "near_tags": {"use": "threshold", "scores": "near"},
        "concepts": {"use": "vote", "of": ["tags", "near_tags"], "rule": "union"},
        "similar": {"use": "neighbours", "embeddings": "features", "count": 1},
        "words": {"use": "dmmcs_statistics", "file": word_vectors(phantoms, folder / "words.vec")},
        "base": {"use": "tiny_instructblip", "width": 32, "size": 32},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels", "dtype": "float32"},
        "captioner": {
            "use": "train_captioner",
            "features": "vision",
            "lora": {"rank": 8},
            "train": {"epochs": 8, "learning_rate": 1e-2},
        },
        "plain": captioning | {"beams": 2, "min_tokens": 4, "no_repeat_ngram": 2},
        "captions": captioning
        | {
            "candidates": 2,
            "neighbours": "similar",
            "dmmcs": {"statistics": "words", "tags": "concepts", "alpha": 0.4},
        },
    }
    job = {"device": "cpu", "shard_size": 16, "score_on": ["test"], "steps": steps}
    with without_ray():
        return folder / "run", raycap.run(job, data=phantoms, out=folder / "run", progress=False)


@pytest.fixture(scope="session")
def new_files(phantoms):
    return sorted((phantoms / "test").glob("*.png"))
