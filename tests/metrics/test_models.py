import os
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers as hf

from raycap.errors import InputError, RaycapError
from raycap.metrics.metric import Gain, Pooled
from raycap.metrics.model_based.sentences import plain_splitter
from raycap.metrics.model_based.umls import SEMANTIC_TYPES
from raycap.metrics.registry import METRICS, needs_images
from tests.metrics.conftest import PACK, panel_of

NAMES = [
    name
    for name, metric in METRICS.items()
    if metric.task == "captions" and not isinstance(metric, Pooled | Gain)
]
STAND_INS = {name: other for name, metric in METRICS.items() if (other := getattr(metric, "stand_in", None))}
LONG = "a small mass in the chest " * 334


def test_bleurt_equals_a_plain_pass_through_its_checkpoint(models, texts):
    captions = [*texts[:6], texts[0], LONG, LONG, "CT, 3.5 cm", "..."]
    references = [*texts[6:12], texts[6], texts[0], "cyst " * 900, LONG, "mass"]
    scores = panel_of(["bleurt_custom"], models.named)(captions, references)["bleurt_custom"]
    np.testing.assert_allclose(scores, list(map(models.bleurt, captions, references)), atol=1e-5)
    assert scores.std() > 1e-2


def test_alignscore_takes_each_claims_best_chunk(models):
    # 720 words make three chunks of two sentences, each too long for the model.
    sentences = [f"The {' '.join([word] * 119)}." for word in ("zq", "mass", "qx", "cyst", "liver", "jz")]
    chunks = [" ".join(sentences[start : start + 2]) for start in (0, 2, 4)]
    claims = ["A 3.5 cm mass (arrow).", "The liver is normal."]
    expected = [
        np.mean([max(models.support(chunk, claim) for chunk in chunks) for claim in claims]),
        models.support(" ".join(claims), "MRI"),
        models.support("", "MRI"),
    ]
    panel = panel_of(["alignscore_custom"], models.named)
    scores = panel([" ".join(claims), "MRI", "MRI"], [" ".join(sentences), " ".join(claims), ""])
    np.testing.assert_allclose(scores["alignscore_custom"], expected, atol=1e-5)


def test_sentences_split_without_nltks_data():
    text = "CT by Dr. Li shows a 3.5 cm mass vs. cyst. Is it new? Yes."
    assert plain_splitter()(text) == ["CT by Dr. Li shows a 3.5 cm mass vs. cyst.", "Is it new?", "Yes."]


def test_consistency_is_the_nli_models_entailment_of_the_caption(models, texts):
    classify = hf.pipeline("text-classification", models.named["nli_consistency"], top_k=None, device="cpu")
    claims = ["A mass", "No cyst in the liver", "MRI"]
    labelled = [classify({"text": texts[row], "text_pair": claim}) for row, claim in enumerate(claims)]
    expected = [each["score"] for labels in labelled for each in labels if each["label"] == "ENTAILMENT"]
    scores = panel_of(["nli_consistency"], models.named)(claims, texts[:3])["nli_consistency"]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


@torch.no_grad()
def test_similarity_is_the_scaled_positive_cosine(models):
    panel, rng = panel_of(["similarity_custom"], models.named), np.random.default_rng(0)
    pixels = rng.integers(0, 256, (10, 64, 64, 3), np.uint8)[[*range(10), 0, 0]]
    captions = ["".join(rng.choice(list("abcdefgh "), 9)) for _ in pixels]
    vectors = (
        models.vectors(torch.tensor(image[None]), text) for image, text in zip(pixels, captions, strict=True)
    )
    cosines = np.array([float(torch.cosine_similarity(*pair)) for pair in vectors])
    scores = panel(captions, captions, pixels)["similarity_custom"]
    np.testing.assert_allclose(scores, 2.5 * cosines.clip(0), atol=1e-4)
    panel.scorers["similarity_custom"].matcher.lang_projection.neg_()
    scores = panel(captions, captions, pixels)["similarity_custom"]
    np.testing.assert_allclose(scores, 2.5 * (-cosines).clip(0), atol=1e-4)
    with pytest.raises(InputError, match="needs the images"):
        panel(captions, captions)


def test_umls_f1_keeps_the_evaluators_types_and_reads_a_zip(models, medcat, tmp_path):
    pack = shutil.make_archive(tmp_path / PACK, "zip", models.named["umls_f1"])
    scores = panel_of(["umls_f1"], {"umls_f1": pack})(
        ["The thorax mass", "the", "mass"], ["The chest", "the", ""]
    )
    np.testing.assert_allclose(scores["umls_f1"], [2 / 3, 0, 0])
    assert (len(SEMANTIC_TYPES), os.listdir(tmp_path)) == (127, [f"{PACK}.zip"])


def test_without_medcat_the_extra_is_named(models, monkeypatch):
    monkeypatch.setitem(sys.modules, "medcat.cat", None)
    with pytest.raises(InputError, match=r"\[umls\]"):
        panel_of(["umls_f1"], models.named)


def test_every_metric_scores_empty_punctuation_only_and_2000_word_captions(models, as_official, texts):
    panel = panel_of(NAMES, models.named, [*texts, "", LONG], ["Mass"])
    odd = ["", "?!...", LONG]
    captions, references = zip(*[(a, b) for a in (*odd, texts[0]) for b in (*odd, texts[1])], strict=True)
    scores = panel(captions, references, np.zeros((16, 64, 64, 3), np.uint8))
    assert list(scores) == list(NAMES)
    for name, each in scores.items():
        assert each.shape == (16,)
        assert np.isfinite(each).all()
        assert each[1:4].tolist() == [0, 0, 0]
        both_empty = {"relevance": 0.5, "overall": 0.75}.get(
            name, not name.startswith(("bleu", "similarity", "cider"))
        )
        assert each[0] == both_empty, name
    assert scores["bertscore"][[4, 5, 6, 7, 8, 9, 13]].tolist() == [0] * 7
    assert scores["bertscore"][10] == pytest.approx(1, abs=1e-5)

    relevance = sum(scores[name] for name in ("bertscore", "rouge1", "bleurt", "similarity")) / 4
    np.testing.assert_allclose(
        scores["overall"], (relevance + (scores["umls_f1"] + scores["alignscore"]) / 2) / 2
    )
    assert all(len(each) == 0 for each in panel([], [], np.zeros((0, 64, 64, 3), np.uint8)).values())


def test_a_table_holds_the_score_of_every_pair(models, as_official, texts):
    panel = panel_of(
        [name for name in NAMES if not needs_images([name])], models.named, texts, ["Mass", "Chest"]
    )
    captions, references = [*texts[:3], "..."], [*texts[2:6], "mass in the chest", "?"]
    pairs = panel([each for each in captions for _ in references], references * len(captions))
    for name, table in panel.table(captions, references).items():
        np.testing.assert_allclose(table, pairs[name].reshape(4, 6), atol=1e-5, err_msg=name)


def test_the_gain_of_a_mean_of_models_is_over_the_other_captions_and_images(models, as_official, texts):
    panel = panel_of(["overall", "image_gain/overall"], models.named, texts[3:6], ["Mass"])
    pixels = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8)
    own, *others = (panel(texts[:3], [*np.roll(texts[3:6], by)], np.roll(pixels, by, 0)) for by in range(3))
    expected = own["overall"] - (others[0]["overall"] + others[1]["overall"]) / 2
    np.testing.assert_allclose(own["image_gain/overall"], expected, atol=1e-5)


@pytest.mark.parametrize("name", STAND_INS)
def test_an_official_name_refuses_a_stand_in(models, name, tmp_path):
    named = models.named | {"umls_f1": str(shutil.copytree(models.named["umls_f1"], tmp_path / "snomed"))}
    with pytest.raises(InputError, match=f"cannot be called {name}.*{STAND_INS[name]}"):
        panel_of([name], named)


def test_a_checkpoint_that_would_leave_weights_random_is_refused(models, tmp_path):
    weights = torch.load(f"{models.named['bleurt']}/pytorch_model.bin")
    bleurt = shutil.copytree(models.named["bleurt"], tmp_path / "bleurt")
    torch.save(
        {key: each for key, each in weights.items() if "pooler" not in key}, bleurt / "pytorch_model.bin"
    )
    headless = shutil.copytree(models.named["nli_consistency"], tmp_path / "headless")
    hf.AutoModel.from_pretrained(headless).save_pretrained(headless)
    (tmp_path / "empty.ckpt").write_bytes(b"")
    for name, model, message in (
        ("bleurt_custom", bleurt, "pooler"),
        ("bleurt_custom", headless, "not a BLEURT-20 checkpoint"),
        ("nli_consistency", headless, "classifier"),
        ("nli_consistency", models.named["alignscore"], "not an NLI model"),
        ("alignscore_custom", bleurt / "pytorch_model.bin", "not an AlignScore checkpoint"),
        ("alignscore_custom", tmp_path / "empty.ckpt", "damaged"),
    ):
        with pytest.raises(InputError, match=message):
            panel_of([name], models.named | {name: str(model)})


def test_a_model_that_fails_is_an_error_and_no_score(models):
    panel = panel_of(["bleurt_custom"], models.named)
    panel.scorers["bleurt_custom"].model.classifier.bias.fill_(torch.nan)
    with pytest.raises(RaycapError, match="not a number"):
        panel(["a"], ["b"])
