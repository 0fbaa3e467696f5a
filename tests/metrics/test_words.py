import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from raycap.metrics.concept_names import NameFinder
from raycap.metrics.panel import PanelRecipe
from raycap.metrics.registry import reported
from raycap.metrics.rouge import preprocess, rouge1, rouge_l

WORDS = st.sampled_from(["a", "CT", "ct", "of", "T2-w", "3.5", "number", "é", "…", "naïve", "(", "٣", "İ"])
TEXTS = st.lists(WORDS | st.text(max_size=3), min_size=1, max_size=80).map(" ".join).filter(str.strip)


@given(st.lists(TEXTS, min_size=1, max_size=3), st.lists(TEXTS, min_size=1, max_size=3))
def test_rouge_is_rouge_scores_to_the_last_bit(captions, references):
    table, oracle = (
        PanelRecipe(["rouge1", "rouge_l"])().table(captions, references),
        RougeScorer(["rouge1", "rougeL"]),
    )
    for name, theirs, paired in (("rouge1", "rouge1", rouge1), ("rouge_l", "rougeL", rouge_l)):
        for row, caption in enumerate(captions):
            expected = [
                oracle.score(preprocess(each), preprocess(caption))[theirs].fmeasure for each in references
            ]
            assert (
                table[name][row].tolist()
                == paired([caption] * len(references), references).tolist()
                == expected
            )


def test_names_are_found_whole_and_longest_first():
    find = NameFinder(
        ["Lung", "Structure of left lung", "Artery", "Mass", "Renal stone (substance)", "X-Ray", "?"]
    )
    found = find("Left lung masses, two arteries and renal stones on x ray. Massive lunge. Left")
    assert {" ".join(each) for each in found} == {"left lung", "mass", "artery", "renal stone", "x ray"}


def test_name_f1_is_0_without_concepts_unless_both_texts_are_empty():
    panel = PanelRecipe(["name_f1"], concept_names=["Lung", "Cyst", "Liver"])()
    scores = panel(["lung cyst, cyst", "nothing", "", " "], ["Cyst", "nothing", "", "lung"])["name_f1"]
    np.testing.assert_allclose(scores, [2 / 3, 0, 1, 0])


@pytest.mark.parametrize(
    ("asked", "means"),
    [
        (["official"], {"relevance", "factuality", "overall"}),
        (["rouge1", "bertscore", "bleurt", "similarity", "alignscore"], {"relevance"}),
        (["open", "bleurt", "similarity", "umls_f1", "alignscore"], {"factuality"}),
        (["rouge1", "bertscore", "bleurt", "similarity_custom", "umls_f1", "alignscore_custom"], set()),
    ],
)
def test_a_mean_is_reported_only_when_all_its_official_parts_are(asked, means):
    assert {"relevance", "factuality", "overall"} & set(reported(asked)) == means
