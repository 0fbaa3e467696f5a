"""The gain from looking, blind baselines and n-gram metrics, against plain loops and pycocoevalcap."""

from itertools import combinations, combinations_with_replacement

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider

from raycap.metrics.concept_f1 import f1, f1_secondary
from raycap.metrics.controls.blind import blind_concepts, blind_words, typical_captions
from raycap.metrics.controls.others import other_images
from raycap.metrics.intervals import bootstrap_interval
from raycap.metrics.ngrams.bleu import bleu4_shares
from raycap.metrics.panel import PanelRecipe
from raycap.metrics.rouge import rouge1, rouge_l

WORDS = ["ct", "of", "mass", "the"]
sentences = st.lists(st.sampled_from(WORDS), min_size=1, max_size=9).map(" ".join)
pairs = st.lists(st.tuples(sentences, sentences), min_size=2, max_size=8).map(
    lambda rows: [*zip(*rows, strict=True)]
)


def scored(names, captions, references, others=None):
    return PanelRecipe(names, references=others or references)()(captions, references)


@given(pairs)
def test_cider_and_bleu_are_pycocoevalcaps(sides):
    captions, references = ({row: [text] for row, text in enumerate(side)} for side in sides)
    scores = scored(["cider", "bleu4", "bleu4_sentence"], *sides)
    pooled, each = Bleu(4).compute_score(references, captions, verbose=0)
    assert scores["cider"] == pytest.approx(Cider().compute_score(references, captions)[1])
    assert scores["bleu4"].mean() == pytest.approx(pooled[3], rel=1e-9)
    assert scores["bleu4_sentence"] == pytest.approx(each[3], rel=1e-9)


def test_bleus_interval_is_that_of_pooling_each_resample():
    rng = np.random.default_rng(0)
    captions, references = (
        np.array([" ".join(rng.choice(WORDS, rng.integers(4, most))) for _ in range(150)])
        for most in (12, 20)
    )
    draws = rng.integers(0, 150, (150, 150))
    resampled = [bleu4_shares(captions[rows], references[rows]).mean() for rows in draws]
    low, high = bootstrap_interval(bleu4_shares(captions, references))
    assert (high - low) / 2 == pytest.approx(1.96 * np.std(resampled), rel=0.2)


@given(pairs)
def test_the_gain_is_the_own_score_less_the_mean_against_the_others(sides):
    captions, references = sides
    table = np.array([rouge1([text] * len(references), references) for text in captions])
    expected = table.diagonal() - (table.sum(1) - table.diagonal()) / (len(table) - 1)
    assert scored(["image_gain"], *sides)["image_gain"] == pytest.approx(expected)


def test_a_gain_that_samples_its_others_is_exact_among_few_and_zero_for_a_blind_caption():
    rng = np.random.default_rng(0)
    texts = list(dict.fromkeys(" ".join(rng.choice(WORDS, 7)) for _ in range(50)))
    table = np.array([rouge_l([text] * 6, texts[6:12]) for text in texts[:6]])
    expected = table.diagonal() - (table.sum(1) - table.diagonal()) / 5
    assert scored(["image_gain/rouge_l"], texts[:6], texts[6:12])["image_gain/rouge_l"] == pytest.approx(
        expected
    )
    for gains in scored(["image_gain", "image_gain/cider"], [texts[0]] * len(texts), texts).values():
        assert gains.mean() == pytest.approx(0, abs=1e-12) and gains.std() > 0


def test_as_a_reward_the_gain_pays_for_the_rare_word_and_not_for_the_common_one():
    training = ["the ct", "the mass", "the cyst"]
    gains = scored(["image_gain"], ["the", "liver"], ["the liver"] * 2, training)["image_gain"]
    assert gains == pytest.approx([0, 2 / 3])


@given(st.lists(st.sets(st.sampled_from("abcd")), min_size=1, max_size=8))
def test_no_set_of_concepts_beats_the_blind_one(gold):
    every = (each for size in range(5) for each in combinations("abcd", size))
    best = max(f1([each] * len(gold), gold).mean() for each in every)
    assert f1([blind_concepts(gold)["f1"]] * len(gold), gold).mean() == pytest.approx(best)


def test_the_secondary_score_has_a_blind_set_of_its_own():
    manual = [["C0040405", "C9"], ["C0040405"], ["C9"]]
    blind = blind_concepts([["C1"]] * 3, manual)
    assert (blind["f1"], np.nanmean(f1_secondary([blind["f1_secondary"]] * 3, manual))) == (["C1"], 1)


@given(st.lists(sentences, min_size=1, max_size=4))
def test_no_short_text_beats_the_blind_words_and_no_caption_the_typical_one(captions):
    def mean(text):
        return rouge1([text] * len(captions), captions).mean()

    every = (" ".join(each) for size in range(1, 4) for each in combinations_with_replacement(WORDS, size))
    assert mean(blind_words(captions)) >= max(map(mean, [*every, *captions])) - 1e-12
    assert mean(typical_captions(captions, 1)[0]) == pytest.approx(max(map(mean, captions)))


def test_a_report_that_most_images_have_gains_little_and_samples_share_their_others():
    rng = np.random.default_rng(0)
    texts = [
        "no acute findings" if rng.random() < 0.6 else " ".join(rng.choice(WORDS, 7)) for _ in range(400)
    ]
    gains = scored(["image_gain/rouge_l"], ["no acute findings"] * 400, texts)["image_gain/rouge_l"]
    assert abs(gains.mean()) < 0.02
    samples = np.repeat(np.arange(3), 4)
    assert [each.tolist() for each in other_images(samples)] == [
        ((samples - steps) % 3).tolist() for steps in (1, 2)
    ]
