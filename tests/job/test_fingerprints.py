"""Which steps a change reaches. No step has to run for that."""

import shutil

import pytest

from raycap.corpus.layouts.discover import open_corpus
from raycap.job.fingerprints import Fingerprints
from raycap.job.graph import build_graph
from raycap.job.plan import make_plan, whole_job
from raycap.job.spec.files import overridden
from raycap.job.spec.schema import validate
from raycap.store.digests import Digests
from raycap.store.folder import Folder
from tests.main_job import main_job

DEMO = main_job()
CAPTIONS = {"captions", "captions:score"}
CONCEPTS = {"concepts", "concepts:score"}


def keys(data, values=None, document=DEMO):
    job, corpus, store = (
        validate(overridden(document, values or {})),
        open_corpus(data),
        Folder("memory://unused"),
    )
    graph = build_graph(job)
    plan = make_plan(job, graph, whole_job(graph, corpus), Fingerprints(corpus, Digests(store, False)), store)
    plan.sound()
    parts = [
        (node.name, part, result)
        for node in plan.nodes
        for part, result in [("fit", node.fitted), *node.rows.items()]
    ]
    return {(name, part): result.name for name, part, result in parts if result}


def differing(one, other):
    return {place for place in one.keys() | other.keys() if one.get(place) != other.get(place)}


@pytest.mark.parametrize(
    ("values", "reached"),
    [
        ({"captions.beams": 5}, CAPTIONS),
        ({"captioner.train.seed": 1}, {"captioner", *CAPTIONS}),
        ({"base.width": 32}, {"base", "vision", "captioner", *CAPTIONS}),
        ({"concepts.grid_step": 0.1}, CONCEPTS),
        ({"tagger.backbone": "resnet18"}, {"tagger", "scores", *CONCEPTS}),
        (
            {
                "captions.batch_size": 3,
                "captions.resources.workers": 7,
                "device": "cuda",
                "scores.compile": True,
            },
            set(),
        ),
        ({"captioner.train.zero_stage": 3, "captioner.train.accumulation": 2, "captions.top_k": 0}, set()),
    ],
)
def test_a_setting_reaches_only_what_depends_on_it(phantoms, values, reached):
    assert {name for name, _ in differing(keys(phantoms), keys(phantoms, values))} == reached


def test_names_and_places_do_not_count(phantoms, tmp_path):
    shutil.copytree(phantoms, tmp_path / "moved")
    steps = {"images" if name == "pixels" else name: step for name, step in DEMO["steps"].items()}
    renamed = {f"{name}.images": "images" for name, step in steps.items() if "images" in step}
    assert set(keys(tmp_path / "moved", renamed, DEMO | {"steps": steps}).values()) == set(
        keys(phantoms).values()
    )


def test_test_labels_reach_only_the_test_scores(phantoms, tmp_path):
    shutil.copytree(phantoms, tmp_path, dirs_exist_ok=True)
    for table, old, new in (("test_captions.csv", "chest", "head"), ("test_concepts.csv", "C0817096", "C1")):
        (tmp_path / table).write_text((tmp_path / table).read_text().replace(old, new))
    assert differing(keys(phantoms), keys(tmp_path)) == {
        ("captions:score", "test"),
        ("concepts:score", "test"),
    }


@pytest.mark.parametrize(
    ("split", "refitted"), [("test", set()), ("valid", {"tagger", "concepts", "captioner"})]
)
def test_a_changed_image_refits_only_what_saw_it(phantoms, tmp_path, split, refitted):
    shutil.copytree(phantoms, tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "train/phantom_train_0.png", tmp_path / split / f"phantom_{split}_0.png")
    changed = differing(keys(phantoms), keys(tmp_path))
    assert {name for name, part in changed if part == "fit"} == refitted
    assert {("pixels", split), ("captions", split)} <= changed


def test_a_model_folders_content_counts(phantoms, tiny, tmp_path):
    shutil.copytree(tiny["t5"].name, tmp_path / "model")

    def with_model(folder):
        return keys(phantoms, {"base": {"use": "instructblip", "model": str(folder)}})

    original = with_model(tiny["t5"].name)
    assert with_model(tmp_path / "model") == original
    shutil.copy(f"{tiny['llama'].name}/model.safetensors", tmp_path / "model")
    assert ("captioner", "fit") in differing(with_model(tmp_path / "model"), original)
