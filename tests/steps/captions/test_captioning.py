"""Mixer, DMMCS and retrieval in whole jobs, on top of the finished main job."""

import json
import math
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import raycap
from raycap.captions.captioner import Captioner
from raycap.captions.dmmcs.words import words_of
from raycap.corpus.layouts.discover import open_corpus
from raycap.engine import local
from raycap.engine.cluster.runtime import Runtime
from raycap.errors import InputError
from raycap.job.graph import build_graph
from raycap.job.spec.files import overridden
from raycap.job.spec.schema import validate
from raycap.retrieval.neighbours import neighbours_in
from raycap.steps.captions.train_captioner import taught
from raycap.store.shards import parquet_columns
from raycap.sweeping import trials
from raycap.sweeping.searcher import Searcher
from tests.api.test_run import stored


def rows_of(run, step, split="test"):
    shards = [parquet_columns(path.read_bytes()) for path in stored(run, step, split).glob("0*.parquet")]
    return {key: values for shard in shards for key, values in zip(shard["ID"], shard["values"], strict=True)}


def with_steps(job, **steps):
    return overridden(job, {f"steps.{name}": step for name, step in steps.items()})


@pytest.fixture
def corpus(small_job):
    return open_corpus(small_job["data"])


@pytest.fixture
def guided_job(small_job, corpus, tmp_path):
    """Every word has a direction of its own."""
    texts = [*corpus.names.values(), *corpus.labels("train", "captions").values()]
    words = sorted({word for text in texts for word in words_of(text)})
    lines = [f"{word} {' '.join(map(str, row))}" for word, row in zip(words, np.eye(len(words)), strict=True)]
    (tmp_path / "words.vec").write_text("\n".join([f"{len(words)} {len(words)}", *lines]))
    guidance = {"statistics": "statistics", "tags": "gold", "alpha": 0.5}
    return with_steps(
        small_job,
        statistics={"use": "dmmcs_statistics", "file": str(tmp_path / "words.vec")},
        gold={"use": "gold_concepts"},
        guided=small_job["steps"]["captions"] | {"dmmcs": guidance},
    )


def test_gold_tags_raise_how_often_their_names_appear_and_are_marked(direct, guided_job, corpus, copy):
    metrics = raycap.run(guided_job, out=copy)["metrics"]
    gold = corpus.labels("test", "concepts")

    def named(step):
        return sum(
            bool(set(words_of(corpus.names[cui])) & set(words_of(captions[0])))
            for key, captions in rows_of(copy, step).items()
            for cui in gold[key]
        )

    assert named("guided") > named("captions")
    assert metrics["uses_gold"] == ["guided"]
    assert metrics["submitted"] == {"concepts": "concepts", "captions": "captions"}

    plain = rows_of(copy, "captions")
    raycap.run(guided_job, out=copy, overrides={"guided.dmmcs.alpha": 0})
    assert rows_of(copy, "guided") == plain


def test_a_ceiling_is_left_out_where_test_has_no_labels(direct, guided_job, copy, tmp_path):
    data = shutil.copytree(guided_job["data"], tmp_path / "data", ignore=shutil.ignore_patterns("test_*.csv"))
    outcome = raycap.run(guided_job, data=data, out=copy)
    assert list(outcome["metrics"]["steps"]["guided"]) == ["valid"]
    assert "captions" in outcome["submissions"]


def test_a_model_that_goes_on_keeps_its_prompt_unless_it_has_its_own(small_job):
    job = with_steps(small_job, mixer=MIXER, other=MIXER | {"prompt": "Other."})
    nodes = build_graph(validate(overridden(job, {"captioner.prompt": "First."}))).nodes
    assert [taught(nodes[name])[0] for name in ("mixer", "other")] == ["First.", "Other."]


def test_statistics_see_the_training_split_only(direct, guided_job, copy, tmp_path):
    raycap.run(guided_job, out=copy)
    before, data = stored(copy, "statistics", "fit"), shutil.copytree(guided_job["data"], tmp_path / "data")
    for split in ("valid", "test"):
        table = data / f"{split}_captions.csv"
        table.write_text(table.read_text().replace("CT", "nodule"))
    alone = {"steps": {"statistics": guided_job["steps"]["statistics"]}}
    raycap.run(alone, data=data, out=tmp_path / "other")
    after = stored(tmp_path / "other", "statistics", "fit")
    assert after.name == before.name
    assert len({(each / "statistics.safetensors").read_bytes() for each in (before, after)}) == 1


def alpha_sweep(job, alphas):
    return job | {"sweep": {"space": {"guided.dmmcs.alpha": alphas}, "maximize": "guided.rouge1"}}


@pytest.mark.parametrize(("seconds", "here", "times"), [(None, 0, 2), (math.inf, 4, 2), (0, 1, 3)])
def test_a_sweep_of_alpha_loads_the_model_and_reads_each_image_once_in_a_process(
    direct, guided_job, copy, monkeypatch, seconds, here, times
):
    """Trials stay in the calling process while less than `seconds` of them is left."""
    given_to_tune, run_jobs = [], Searcher._run_jobs
    monkeypatch.setattr(
        Searcher, "_run_jobs", lambda *given: given_to_tune.append(given[2]) or run_jobs(*given)
    )
    monkeypatch.setattr(trials, "_loaded", {})
    if seconds is not None:
        monkeypatch.setattr(Runtime, "can_do_without_ray", lambda *given: True)
        monkeypatch.setattr(local, "REPAYS_SECONDS", seconds)
    loads, reads, load, read = [], [], Captioner.load, Captioner.prefix
    monkeypatch.setattr(Captioner, "load", lambda *given: loads.append(1) or load(*given))
    monkeypatch.setattr(
        Captioner,
        "prefix",
        lambda self, images, **prompts: reads.append(len(images)) or read(self, images, **prompts),
    )
    best = raycap.sweep(alpha_sweep(guided_job, [0, 0.2, 0.6, 0.9]), out=copy)["sweep"]["best"]
    # The 23 readable valid images for each process's trials, and then the winner's 23 test images.
    assert (len(loads), sum(reads), sum(given_to_tune)) == (times, 23 * times, 4 - here)
    assert len(best) == 4
    assert len({trial["score"] for trial in best}) > 1
    for trial in best:
        shutil.rmtree(stored(copy, "guided", "valid"))
        outcome = raycap.run(guided_job, out=copy, overrides=trial["values"] | {"guided.batch_size": 5})
        assert outcome["metrics"]["steps"]["guided"]["valid"]["rouge1"] == trial["score"]


def test_tune_searches_alpha(cluster, guided_job, finished, copy):
    best = raycap.sweep(alpha_sweep(guided_job, [0, 0.3, 0.6]), out=copy)["sweep"]["best"]
    scores = {trial["values"]["guided.dmmcs.alpha"]: trial["score"] for trial in best}
    assert scores[0] == finished[1]["metrics"]["valid"]["rouge1"] != scores[0.6]


MIXER = {
    "use": "train_mixer",
    "model": "captioner",
    "features": "vision",
    "reward": {"rouge1": 2, "rouge_l": 1},
    "alpha": 0.8,
    "explore": {"max_tokens": 20},
    "train": {"epochs": 2, "batch_size": 32, "learning_rate": 1e-4},
    "resources": {"cpus": 1},
}


def test_mixer_goes_on_from_a_captioner_with_its_reward_on_an_actor(cluster, small_job, copy):
    greedy = small_job["steps"]["captions"] | {
        "model": "mixer",
        "beams": 1,
        "min_tokens": 5,
        "max_tokens": 20,
    }
    job = with_steps(
        small_job, mixer=MIXER | {"reward_resources": {"workers": 1}, "cut_penalty": 0}, mixed=greedy
    )
    raycap.run(job, out=copy)
    history = json.loads((stored(copy, "mixer", "fit") / "history.json").read_text())
    assert history["figures"]["alpha"] == pytest.approx([0.4] * 4 + [0.8] * 4)
    assert {name: len(values) for name, values in history["figures"].items()} == dict.fromkeys(
        ("reward", "advantage", "length", "alpha"), 8
    )
    # The kept epoch's validation reward is that of the captions which its stored weights write.
    from raycap.metrics.rouge import rouge1, rouge_l

    written, gold = rows_of(copy, "mixed", "valid"), open_corpus(job["data"]).labels("valid", "captions")
    pair = [captions[0] for captions in written.values()], [gold[key] for key in written]
    assert -min(history["start_loss"], *history["valid_losses"]) == pytest.approx(
        np.mean(2 * rouge1(*pair) + rouge_l(*pair))
    )

    with pytest.raises(InputError, match="left beside its actors"):
        raycap.run(job, out=copy, overrides={"mixer.alpha": 0.5, "mixer.reward_resources.workers": 2})


RETRIEVAL = {
    "vectors": {"use": "embed_tagger", "model": "tagger", "images": "pixels"},
    "near": {"use": "neighbours", "embeddings": "vectors", "count": 4},
}


def embeddings(run, split):
    from safetensors import safe_open

    found = {}
    for path in stored(run, "vectors", split).glob("*.safetensors"):
        ids = json.loads(safe_open(path, "np").metadata()["ids"])
        found |= {
            key: row / np.linalg.norm(row) for key, row in zip(ids, load_file(path)["values"], strict=True)
        }
    return found


@pytest.mark.parametrize("index", ["exact", "ivf", "hnsw"])
def test_neighbours_are_the_nearest_training_images_above_the_floor(direct, small_job, corpus, copy, index):
    job = overridden(with_steps(small_job, **RETRIEVAL), {"near.floor": 0.995, "near.index.kind": index})
    raycap.run(job, out=copy)
    pool, captions, counts = embeddings(copy, "train"), corpus.labels("train", "captions"), set()
    for split in ("train", "test"):
        found = rows_of(copy, "near", split)
        for key, vector in embeddings(copy, split).items():
            cosines = {other: pool[other].astype(float) @ vector for other in pool if other != key}
            expected = [each for each in sorted(cosines.values(), reverse=True)[:4] if each >= 0.995]
            near = {each.id: each.caption for each in neighbours_in(found[key])}
            # Two images that are equally near in float32 may come in either order.
            assert [cosines[other] for other in near] == pytest.approx(expected, abs=3e-7)
            assert near == {other: captions[other] for other in near}
            counts.add(len(expected))
    assert len(counts) > 2


def test_prompts_quote_neighbours_in_training_and_in_use(direct, small_job, copy, monkeypatch, tmp_path):
    from raycap.captions.instructblip.text import Text

    seen, prompts = [], Text.prompts
    monkeypatch.setattr(Text, "prompts", lambda self, texts: seen.extend(texts) or prompts(self, texts))
    reader = {"use": "train_captioner", "model": "captioner", "features": "vision", "neighbours": "near"}
    reader |= {"prompt": "Go {{references}}", "quoting": {"template": "{references}|{prompt}", "words": 3}}
    rag = small_job["steps"]["captions"] | {"model": "reader", "neighbours": "near"}
    job = with_steps(small_job, **RETRIEVAL, reader=reader | {"train": {"epochs": 1}}, rag=rag)
    raycap.run(job, out=copy, overrides={"near.count": 1, "near.floor": 0.997})

    def expected(split):
        return [
            f"1. {' '.join(neighbours_in(row)[0].caption.split()[:3])}|Go {{references}}"
            if row
            else "Go {references}"
            for row in rows_of(copy, "near", split).values()
        ]

    assert sorted(seen) == sorted(expected("train") + 2 * expected("valid") + expected("test"))
    assert 0 < seen.count("Go {references}") < len(seen)

    raycap.predict(copy, f"{job['data']}/test", out=tmp_path / "new", device="cpu")
    new, own = (
        set((run / "captions/submission.csv").read_text().splitlines()) for run in (tmp_path / "new", copy)
    )
    assert new == own


def test_a_pool_that_holds_the_valid_split_is_not_scored_on_it(direct, small_job, copy):
    rag = small_job["steps"]["captions"] | {"neighbours": "near"}
    job = overridden(with_steps(small_job, **RETRIEVAL, rag=rag), {"near.pool": ["train", "valid"]})
    assert list(raycap.run(job, out=copy)["metrics"]["steps"]["rag"]) == ["test"]
    assert any("valid" in each.id for row in rows_of(copy, "near").values() for each in neighbours_in(row))
