import re

from hypothesis import given
from hypothesis import strategies as st

from raycap.metrics.rouge import rouge1, words_of
from raycap.retrieval.composing.phrases import phrases_of
from raycap.retrieval.composing.sentence import compose, worths_in

CAPTIONS = [
    "Axial CT of the abdomen with contrast showing a large mass in the liver (arrow). The patient died.",
    "Chest radiograph demonstrates an opacity in the left lower lobe with a right effusion.",
    "Coronal MRI of the brain showing a 3 cm cyst in the pons, as in Figure 2.",
    "Ultrasound image showing a stone in the right kidney",
] * 2


def test_phrases_of_several_captions_make_the_wanted_one():
    wanted = "Axial CT of the abdomen showing a stone in the right kidney (arrow)."
    assert compose(CAPTIONS, worths_in(wanted)) == [wanted]
    assert rouge1(CAPTIONS, [wanted] * 8).max() < 0.8


def test_a_phrase_that_only_one_caption_has_is_not_used():
    odd = "Axial CT of the abdomen showing a mass in the tank."
    assert "tank" not in compose([*CAPTIONS, odd], worths_in(odd))[0]
    assert compose([*CAPTIONS, odd, odd], worths_in(odd)) == [odd]


def test_what_was_true_of_one_patient_only_is_dropped():
    said = " ".join(phrase.text for caption in CAPTIONS for phrase in phrases_of(caption))
    assert "coronal MRI" in said
    assert not re.search(r"\d|Figure|died", said)


@given(st.dictionaries(st.sampled_from(sorted(set(words_of(" ".join(CAPTIONS))))), st.floats(0, 0.1)))
def test_whatever_the_worths_it_writes_sentences_that_repeat_nothing(worths):
    sentences = compose(CAPTIONS, worths, 3)
    assert len(set(sentences)) == 3
    for sentence in sentences:
        assert re.fullmatch(r"(Axial|Chest|Coronal|Ultrasound) .*(showing|demonstrates) an? .*\.", sentence)
        words = [word for word in words_of(sentence) if word not in ("the", "of", "a", "an", "in")]
        assert len(set(words)) == len(words)
        assert not {"left", "right"} <= set(words)


def test_captions_in_another_language_are_taken_whole():
    captions = ["Scanner abdominal: masse du foie", "Radiographie du thorax de face"]
    assert compose(captions, worths_in("thorax de profil")) == captions[1:]
    assert compose([], {}) == []


@given(st.lists(st.text("aA (),.;-/1\n") | st.sampled_from(["showing", "of", "the", "with", "in", "CT"])))
def test_any_text_gives_a_caption(parts):
    assert len(compose([" ".join(parts)], {})) == 1
