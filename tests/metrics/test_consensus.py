import pytest
from hypothesis import given
from hypothesis import strategies as st

from raycap.metrics.consensus import MOST_SPLICED, by_consensus, spliced
from raycap.metrics.panel import PanelRecipe
from raycap.metrics.rouge import rouge1

TEXTS = st.lists(st.lists(st.sampled_from("abcde"), max_size=4).map(" ".join), max_size=7)


def table(captions, references):
    return PanelRecipe(["rouge1"])().table(captions, references)["rouge1"]


@given(TEXTS, st.none() | TEXTS)
def test_the_order_is_that_of_a_plain_loop(candidates, references):
    def utility(index):
        others = candidates[:index] + candidates[index + 1 :] if references is None else references
        if not candidates[index]:
            return -1
        return round(sum(rouge1([candidates[index]], [other])[0] for other in others if other), 8)

    expected = sorted(range(len(candidates)), key=lambda index: -utility(index))
    assert by_consensus(candidates, references, table) == [candidates[index] for index in expected]


@pytest.mark.parametrize("references", [None, ["mass"]])
def test_the_candidate_is_the_first_argument_of_the_metric(references):
    def longer(captions, references):
        return [[len(own) - len(true) - 10 for true in references] for own in captions]

    assert by_consensus(["a", " ", "ccc", "bb"], references, longer) == ["ccc", "bb", "a", " "]


def test_splicing_offers_finished_sentences_alone_and_in_pairs_with_openings_first():
    drawn = ["CT of a 2.5 cm mass. It is round. It lies in the", "MRI. It is round.", ""]
    assert spliced(drawn) == [
        *drawn,
        "CT of a 2.5 cm mass.",
        "MRI.",
        "It is round.",
        "CT of a 2.5 cm mass. MRI.",
        "CT of a 2.5 cm mass. It is round.",
    ]


def test_past_the_limit_later_sentences_are_left_out_before_openings():
    drawn = [f"Opening {number}. Later {number}." for number in range(MOST_SPLICED)]
    added = spliced(drawn)[len(drawn) :]
    assert len(added) == MOST_SPLICED * (MOST_SPLICED + 1) // 2
    assert not any("Later" in each for each in added)
