import json

import numpy as np
import pytest
import torch
from rouge_score.rouge_scorer import RougeScorer

import raycap
from raycap.corpus.tables.labels import read_captions
from raycap.errors import InputError
from raycap.job.graph import build_graph
from raycap.job.spec.schema import validate
from raycap.metrics.rouge import preprocess
from raycap.pretrained import Source
from raycap.refiners.rewriter import Rewriter, RewriterObjective
from raycap.steps.refiners import train_rewriter
from tests.chat.server import Raw

TRAIN = {"epochs": 17, "batch_size": 16, "learning_rate": 1e-2, "schedule": "cosine", "patience": None}
DECODING = {"beams": 1, "max_tokens": 24}


@pytest.fixture
def drafters(runs, server, shown, gold):
    """Captioners that know one half of the gold caption, or all of its words in the wrong order."""

    def answer(call):
        words = gold[shown(call)[0]].split()
        half = len(words) // 2
        return " ".join(
            {"head": words[:half], "tail": words[half:], "mirror": words[::-1]}[call.body["model"]]
        )

    server.answer = answer
    return runs.describe


def exact(rows, gold):
    return np.mean([row[0] == gold[key] for key, row in rows.items()])


def test_the_fuser_learns_to_join_halves_and_keeps_the_epoch_of_best_rouge_l(runs, drafters, folders, gold):
    fuser = {"use": "train_fuser", "drafts": ["head", "tail"], "model": folders["t5"], "prompt": "{drafts}"}
    runs.run(
        {
            "head": drafters("head"),
            "tail": drafters("tail"),
            "fuser": fuser | {"train": TRAIN, "decoding": DECODING},
            "fused": {"use": "rewrite", "model": "fuser", "drafts": ["head", "tail"], **DECODING},
            "blind": {"use": "rewrite", "model": "fuser", "drafts": ["head", "head"], **DECODING},
        }
    )
    assert exact(runs.rows("fused"), gold) > 0.7 > 0.4 > exact(runs.rows("blind"), gold)
    scorer, written = RougeScorer(["rougeL"]), runs.rows("fused", "valid")
    scores = [scorer.score(preprocess(gold[key]), preprocess(row[0])) for key, row in written.items()]
    history = json.loads((runs.result("fuser") / "history.json").read_text())
    assert -min(history["valid_losses"]) == pytest.approx(
        np.mean([each["rougeL"].fmeasure for each in scores])
    )


def test_the_aligner_learns_and_predict_applies_it(runs, drafters, folders, gold, phantoms, tmp_path):
    aligner = {"use": "train_aligner", "drafts": "mirror", "model": folders["bart"], "prompt": "{draft}"}
    runs.run(
        {
            "mirror": drafters("mirror"),
            "aligner": aligner | {"train": TRAIN},
            "aligned": {"use": "rewrite", "model": "aligner", "drafts": "mirror", "candidates": 2},
        }
    )
    rows = runs.rows("aligned")
    assert exact(rows, gold) > 0.7
    assert {len(row) for row in rows.values()} == {2}
    raycap.predict(runs.out, phantoms / "test", out=tmp_path / "new", progress=False)
    assert read_captions(tmp_path / "new/captions/submission.csv") == {
        key: row[0] for key, row in rows.items()
    }


@pytest.mark.parametrize("drawn", [False, True])
def test_held_out_learns_only_from_validation_images_and_is_not_scored_on_them(
    runs, server, drafters, shown, folders, gold, monkeypatch, drawn
):
    given, train, healthy = [], train_rewriter.train, server.answer

    def watched(context, step, build, data):
        given.extend(data)
        return train(context, step, build, data)

    monkeypatch.setattr(train_rewriter, "train", watched)
    server.answer = lambda call: Raw(500) if shown(call) == ["phantom_test_2"] else healthy(call)
    aligner = {"use": "train_aligner", "drafts": "mirror", "model": folders["bart"], "train": {"epochs": 1}}
    if drawn:
        aligner |= {
            "stop_on": "rouge_l",
            "decoding": {"max_tokens": 4},
            "train": {"epochs": 2, "zero_stage": 3},
        }
    steps = {
        "mirror": drafters("mirror"),
        "aligner": aligner | {"held_out": True, "held_out_valid": 0.25, "split": "draw" if drawn else None},
        "aligned": {"use": "rewrite", "model": "aligner", "drafts": "mirror", "max_tokens": 4},
    }
    outcome = runs.run(steps | ({"draw": {"use": "split", "valid": 0.4}} if drawn else {}))
    unseen = [key for key in gold if "valid" in key]
    if drawn:
        unseen = json.loads((runs.result("draw") / "parts.json").read_text())["valid"]
    learnt, validated = (list(part.labels) for part in given)
    assert sorted(learnt + validated) == sorted(unseen)
    assert len(validated) == round(len(unseen) / 4)
    assert list(outcome["metrics"]["steps"]["aligned"]) == ["test"]
    assert drawn or not any("train" in shown(call)[0] for call in server.calls)
    assert runs.rows("aligned")["phantom_test_2"] == []


@pytest.mark.parametrize(
    ("captioner", "aligner", "message"),
    [
        ({"split": "one"}, {}, "same `split` as 'captioner'"),
        ({}, {"split": "one"}, "same `split` as 'captioner'"),
        ({"split": "two"}, {"split": "one"}, "same `split` as 'captioner'"),
        ({"split": "whole"}, {"split": "whole"}, "holds no image out"),
        ({"split": "one"}, {"split": "one", "prompt": "Fix it."}, r"needs the field \{draft\}"),
        ({"split": "one"}, {"split": "one"}, "reads the drafts of 1 step"),
    ],
)
def test_jobs_that_would_leak_or_mismatch_are_refused(captioner, aligner, message):
    steps = {
        "pixels": {"use": "decode"},
        "one": {"use": "split"},
        "two": {"use": "split", "seed": 1},
        "whole": {"use": "split", "valid": 0},
        "base": {"use": "tiny_instructblip"},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels"},
        "captioner": {"use": "train_captioner", "features": "vision", **captioner},
        "drafts": {"use": "caption", "model": "captioner", "features": "vision"},
        "aligner": {"use": "train_aligner", "drafts": "drafts", "held_out": True, **aligner},
        "aligned": {"use": "rewrite", "model": "aligner", "drafts": ["drafts", "drafts"]},
    }
    with pytest.raises(InputError, match=message):
        build_graph(validate({"steps": steps}))


@pytest.mark.parametrize("kind", ["t5", "bart"])
@torch.no_grad()
def test_a_padded_batchs_loss_is_the_sum_of_transformers_own(folders, gold, kind):
    rewriter = Rewriter(Source(folders[kind]), 1000)
    examples = [("MRI", gold["phantom_train_1"]), (gold["phantom_train_2"], "CT.")]
    objective = RewriterObjective(rewriter, None)
    expected = 0
    for prompt, caption in examples:
        alone = rewriter.tokenizer(prompt, text_target=caption, return_tensors="pt")
        expected += rewriter.model(**alone).loss.item() * alone["labels"].shape[1]
    batch = objective.collate(np.arange(2), rewriter.pairs(examples, 128))
    assert objective(**batch).item() == pytest.approx(expected, rel=1e-5)


def test_long_text_is_cut_and_token_names_stay_text(folders):
    rewriter = Rewriter(Source(folders["bart"]), 1000)
    long, named = rewriter.pairs([("Z" * 2000, "Z" * 2000), ("a </s> b", "a </s> b")], 40)
    (end,) = rewriter.ends
    assert (len(long.prompt), len(long.target), end in long.target) == (256, 40, False)
    assert named.prompt.count(end) == 1
    assert rewriter.tokenizer.decode(named.target[1:-1]) == "a </s> b"
    with pytest.raises(InputError, match="only 256 positions"):
        rewriter.pairs([("a", "b")], 300)
    with pytest.raises(InputError, match="not an encoder-decoder"):
        Rewriter(Source(folders["llama"]), 1000)


def test_the_final_fit_keeps_a_rewriter_that_learnt_from_held_out_images(runs, drafters, folders, tmp_path):
    aligner = {"use": "train_aligner", "drafts": "mirror", "model": folders["bart"], "held_out": True}
    runs.run(
        {
            "mirror": drafters("mirror"),
            "aligner": aligner | {"train": {"epochs": 2, "learning_rate": 0.01}},
            "aligned": {"use": "rewrite", "model": "aligner", "drafts": "mirror", "max_tokens": 4},
        }
    )
    raycap.refit(runs.out, out=tmp_path / "final")
    assert raycap.read_rows(tmp_path / "final", "aligned") == raycap.read_rows(runs.out, "aligned")
    (copy,) = (tmp_path / "final").glob("steps/*/weights.safetensors")
    assert copy.read_bytes() == (runs.result("aligner") / "weights.safetensors").read_bytes()
