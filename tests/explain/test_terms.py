import sys
from types import SimpleNamespace

import pytest

from raycap.errors import InputError
from raycap.explain.terms import SCISPACY, TermFinder, other_words

NAMES = {
    "C1": "Pleural effusion (disorder)",
    "C2": "effusion",
    "C3": "Pancreatitis, Acute",
    "C4": "Bone structure of cranium",
    "C5": "Cyst",
    "C6": "Structure of renal artery",
    "C0040405": "X-Ray Computed Tomography",
}


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        (
            "Cysts and a pleural effusion on a CT scan.",
            ["CT scan C0040405", "Cysts C5", "pleural effusion C1"],
        ),
        (
            "Acute pancreatitis; renal arteries, cranium",
            ["Acute pancreatitis C3", "renal arteries C6", "cranium C4"],
        ),
        ("X-ray computed tomography (CT), cyst, cyst", ["X-ray computed tomography C0040405", "cyst C5"]),
        ("PET/CT and a chest x-ray", ["PET/CT C1699633", "x-ray C1306645"]),
        ("No 2.5 cm cyst or effusion, but acute pancreatitis", ["acute pancreatitis C3"]),
        ("MRI without contrast showing a cyst", ["MRI C0024485", "cyst C5"]),
        ("This tells us about a pet's cystic duct.", []),
        ("", []),
    ],
)
def test_terms_are_the_names_and_modalities_that_a_caption_asserts(caption, expected):
    terms = TermFinder(NAMES)(caption)
    assert [f"{term.text} {term.cui}" for term in terms] == expected
    assert all(caption[slice(*term.span)] == term.text for term in terms)


def test_predicted_concepts_follow_the_captions_own():
    terms = TermFinder(NAMES)("A cyst.", ["C2", "C5", "C9", "C0040405"])
    assert [(term.text, term.span, term.is_modality) for term in terms] == [
        ("X-Ray Computed Tomography", None, True),
        ("cyst", (2, 6), False),
        ("effusion", None, False),
        ("C9", None, False),
    ]


def test_other_words_leave_out_terms_denials_and_grammar():
    caption = "CT showing a fluid-filled cyst on the left, and a 20 mm cyst with no septum."
    assert [word.text for word in other_words(caption, TermFinder(NAMES)(caption))] == [
        "fluid-filled",
        "left",
    ]


def test_scispacy_gives_the_terms_and_names_give_their_concepts(monkeypatch):
    def read(caption):
        places = ((text, caption.index(text)) for text in ("CT", "large cyst", "hilum", "effusion"))
        return SimpleNamespace(
            ents=[SimpleNamespace(text=text, start_char=at, end_char=at + len(text)) for text, at in places]
        )

    monkeypatch.setitem(sys.modules, SCISPACY, SimpleNamespace(load=lambda: read))
    terms = TermFinder(NAMES, scispacy=True)("CT of a large cyst at the hilum, no effusion.")
    assert [(term.text, term.cui) for term in terms] == [
        ("CT", "C0040405"),
        ("large cyst", "C5"),
        ("hilum", None),
    ]
    monkeypatch.setitem(sys.modules, SCISPACY, None)
    with pytest.raises(InputError, match="terms: names"):
        TermFinder(NAMES, scispacy=True)
