"""Vision-language models in whole jobs."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import raycap
from raycap.captions.settings import DEFAULT_PROMPT
from raycap.captions.vlm.chat_text import ChatText
from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.phantoms import write_phantoms
from raycap.corpus.tables.labels import read_captions
from raycap.decoding.engine import Engine
from raycap.errors import InputError
from raycap.job.spec.files import overridden, read_job
from raycap.predicting.predictor import Predictor
from raycap.retrieval.neighbours import neighbours_in
from raycap.turns import Turns
from tests.matching.checkpoints import siglip
from tests.predicting.trained import submission
from tests.steps.captions.test_captioning import rows_of, with_steps
from tests.tiny_vlms import SIDE, tiny_vlm

TRAIN = {"epochs": 1, "batch_size": 8, "learning_rate": 5e-3}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    write_phantoms(folder := tmp_path_factory.mktemp("few"), {"train": 16, "valid": 4, "test": 4})
    return folder


def job_of(corpus, model):
    steps = {
        "pixels": {"use": "decode", "size": SIDE},
        "base": {"use": "vlm", "model": model},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels", "dtype": "float32"},
        "captioner": {"use": "train_captioner", "features": "vision", "max_tokens": 24, "train": TRAIN},
        "captions": {"use": "caption", "model": "captioner", "features": "vision", "max_tokens": 8},
    }
    return {"data": str(corpus), "device": "cpu", "steps": steps}


@pytest.fixture
def job(corpus, tmp_path_factory):
    return job_of(corpus, tiny_vlm("idefics3", tmp_path_factory))


def test_a_server_decodes_concurrent_calls_together_and_gives_the_submissions_captions(
    direct, job, corpus, tmp_path
):
    steps = job["steps"] | {"captions": job["steps"]["captions"] | {"model": "base", "min_tokens": 8}}
    del steps["captioner"]
    raycap.run(job | {"steps": steps}, out=tmp_path)
    predictor, files = Predictor(tmp_path, turns=(turns := Turns(4))), sorted((corpus / "test").glob("*.png"))
    with (
        ThreadPoolExecutor(4) as pool,
        patch.object(Engine, "step", autospec=True, side_effect=Engine.step) as step,
    ):
        with turns.taken():
            calls = [pool.submit(predictor.predict, [file]) for file in files]
            while len(turns._asking) < 4 and not any(each.done() for each in calls):
                time.sleep(0.01)
        found = {record.id: record.caption for each in calls for record in each.result()}
    assert found == submission(tmp_path, "captions")
    # Alone, each would take 8 steps. The first call has made one when the others join it.
    assert turns.may_overlap and step.call_count == 9


def history_of(run, step):
    fit = json.loads((run / "run.json").read_text())["steps"][step]["fit"]
    return json.loads(next(run.rglob(f"{fit}/history.json")).read_text())


def grpo(**more):
    step = {"use": "train_grpo", "features": "vision", "model": "captioner", "samples": 2, "updates": 2}
    return (
        step | {"explore": {"max_tokens": 6}, "reward": {"tests.steps.captions.length_reward:size": 1}} | more
    )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_vl", {"recipe": "full"}),
        pytest.param("gemma3", {"quantize": "nf4"}, marks=pytest.mark.slow),
        pytest.param("blip", {"precision": "bf16"}, marks=pytest.mark.slow),
    ],
)
def test_zero_3_with_the_tower_inside_trains_as_zero_1_does_on_stored_tokens(
    direct, family, changes, corpus, tmp_path_factory, tmp_path
):
    job = job_of(corpus, tiny_vlm(family, tmp_path_factory))
    job["steps"]["captioner"] |= changes
    job = with_steps(job, rewarded=grpo(train=TRAIN, **changes))
    for stage in (1, 3):
        overrides = {f"{step}.train.zero_stage": stage for step in ("captioner", "rewarded")}
        overrides |= {"vision.store": stage == 1, "vision.precision": changes.get("precision", "auto")}
        raycap.run(job, out=tmp_path / str(stage), overrides=overrides | {"captions.model": "rewarded"})
    for step in ("captioner", "rewarded")[: 1 if "precision" in changes else 2]:
        first, other = (history_of(tmp_path / stage, step)["losses"] for stage in "13")
        assert first == pytest.approx(other, rel=2e-2 if "precision" in changes else 1e-3, abs=1e-4)
    assert history_of(tmp_path / "3", "rewarded")["figures"]["kl"][1] != 0
    assert len(rows_of(tmp_path / "3", "captions")) == 4


@pytest.mark.parametrize(
    ("name", "family"), [("vlm-cpu", "idefics3"), ("medgemma", "gemma3"), ("vlm-retrieval", "qwen3_vl")]
)
def test_a_bundled_job_captions_every_image_with_tiny_models(
    direct, name, family, corpus, tmp_path_factory, tmp_path
):
    (encoder := tmp_path / "siglip").mkdir()
    siglip(encoder)
    briefly = {"train.epochs": 1, "train.batch_size": 16, "train.accumulation": 1, "resources.workers": 1}
    small = {
        "decode": {"size": SIDE},
        "vlm": {"model": tiny_vlm(family, tmp_path_factory), "tile": None},
        "embed": {"model": str(encoder)},
        "train_captioner": briefly | {"max_tokens": 12},
        "train_grpo": briefly | {"explore.max_tokens": 6},
        "caption": {"min_tokens": 3, "max_tokens": 6},
    }
    job = read_job(name)
    changes = {
        f"{step}.{setting}": value
        for step, settings in job["steps"].items()
        for setting, value in small.get(settings["use"], {}).items()
    }
    job = overridden(job, changes | {"device": "cpu", "data": str(corpus)})
    if "rewarded" in job["steps"]:
        job["steps"]["rewarded"]["reward"] = {"rouge1": 1}
    raycap.run(job, out=tmp_path / "run")
    written = {key: row[0] for key, row in rows_of(tmp_path / "run", "captions").items()}
    assert read_captions(tmp_path / "run/captions/submission.csv").keys() == written.keys()
    assert len(written) == 4
    assert all(written.values())


def test_mixer_trains_it_and_dmmcs_steers_it(direct, job, tmp_path):
    names = open_corpus(job["data"]).names
    vectors = tmp_path / "words.vec"
    words = sorted({"ct", "scan", "head", "nodule", "chest", *" ".join(names.values()).lower().split()})
    rows = np.random.default_rng(0).normal(size=(len(words), 4))
    lines = [" ".join([word, *map(str, row)]) for word, row in zip(words, rows, strict=True)]
    vectors.write_text("\n".join([f"{len(words)} 4", *lines]))
    caption = job["steps"]["captions"] | {"model": "captioner", "min_tokens": 8, "beams": 8}
    guide = {"statistics": "statistics", "tags": "gold"}
    job = with_steps(
        job,
        gold={"use": "gold_concepts"},
        statistics={"use": "dmmcs_statistics", "file": str(vectors), "format": "text"},
        captions=caption,
        unsteered=caption | {"dmmcs": guide | {"alpha": 0}},
        steered=caption | {"dmmcs": guide | {"alpha": 0.9}},
    )
    job["steps"]["captioner"] |= {"use": "train_mixer", "alpha": 0.5, "explore": {"max_tokens": 6}}
    raycap.run(job, out=(run := tmp_path / "run"))
    assert history_of(run, "captioner")["figures"]["alpha"] == [0.5, 0.5]
    assert rows_of(run, "unsteered") == rows_of(run, "captions") != rows_of(run, "steered")


def test_the_saved_folder_writes_the_runs_captions_with_transformers_alone(direct, job, tmp_path):
    from raycap.api.pinning import pin
    from raycap.job.graph import build_graph
    from raycap.job.spec.schema import validate
    from raycap.steps.captions.export import save_captioner
    from raycap.store.folder import Folder
    from tests.api.test_run import stored

    raycap.run(job, out=tmp_path / "run", overrides={"captions.beams": 1, "keep_rows": ["pixels"]})
    node = build_graph(validate(job)).nodes["captioner"]
    pin(Folder(tmp_path / "run"), json.loads((tmp_path / "run/run.json").read_text()), node.lineage())
    pixels = safetensors.numpy.load_file(
        next(stored(tmp_path / "run", "pixels", "test").glob("0*.safetensors"))
    )
    for adapter in (False, True):
        save_captioner(node, folder := tmp_path / str(adapter), adapter)
        model, processor = (
            kind.from_pretrained(folder) for kind in (AutoModelForImageTextToText, AutoProcessor)
        )
        for image, (caption,) in zip(
            pixels["values"], rows_of(tmp_path / "run", "captions").values(), strict=True
        ):
            parts = [
                {"type": "image", "image": Image.fromarray(image)},
                {"type": "text", "text": DEFAULT_PROMPT},
            ]
            inputs = processor.apply_chat_template(
                [{"role": "user", "content": parts}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
            with torch.no_grad():
                tokens = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
            assert processor.decode(tokens, skip_special_tokens=True).split() == caption.split()


def test_prompts_hold_neighbours_and_held_out_concepts_in_training_and_on_new_images(
    direct, job, corpus, tmp_path, monkeypatch
):
    asked, prompts = [], ChatText.prompts
    monkeypatch.setattr(
        ChatText, "prompts", lambda self, texts, images: asked.extend(texts) or prompts(self, texts, images)
    )
    job = with_steps(
        job,
        embeddings={"use": "embed_tokens", "features": "vision"},
        similar={"use": "neighbours", "embeddings": "embeddings", "count": 1},
        scores={"use": "knn", "embeddings": "embeddings", "neighbours": 3},
        tags={"use": "threshold", "scores": "scores", "value": 0.3},
    )
    for step in ("captioner", "captions"):
        job["steps"][step] |= {"neighbours": "similar", "concepts": "tags"}
    assert not raycap.run(job, out=tmp_path / "run")["metrics"].get("uses_gold")
    names = open_corpus(str(corpus)).names

    def expected(split):
        found = rows_of(tmp_path / "run", "similar", split)
        return {
            f"{DEFAULT_PROMPT} It may show: {'; '.join(names[cui] for cui in tags)}. "
            f"Similar images have these captions:\n1. {neighbours_in(found[key])[0].caption}"
            for key, tags in rows_of(tmp_path / "run", "tags", split).items()
        }

    assert set(asked) == expected("train") | expected("valid") | expected("test")
    asked.clear()
    raycap.predict(tmp_path / "run", corpus / "test", out=tmp_path / "new")
    assert set(asked) == expected("test")


@pytest.mark.parametrize(
    ("steps", "changes", "message"),
    [
        ({}, {"captioner.recipe": "bridge"}, "a vlm has no Q-Former"),
        (
            {
                "tagger": {"use": "train_tagger", "images": "pixels"},
                "scores": {"use": "tag", "model": "tagger", "images": "pixels"},
                "tags": {"use": "threshold", "scores": "scores"},
            },
            {"captioner.concepts": "tags"},
            "'tagger', which learnt them from the same images",
        ),
        (
            {
                "why": {
                    "use": "explain",
                    "captioner": "captioner",
                    "features": "vision",
                    "captions": "captions",
                    "images": "pixels",
                }
            },
            {},
            "cannot place a vlm's words",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(job, steps, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        raycap.run(with_steps(job, **steps), out=tmp_path, overrides=changes)
