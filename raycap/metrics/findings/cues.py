"""The phrases that deny a finding or doubt it, and how far each reaches.

negspaCy applies them by the NegEx algorithm: a cue covers the findings before or after it in its clause.
Its own phrases are for clinical notes. They are adapted here to radiology, where "free air" denies nothing.
"""

import re
from itertools import product

from negspacy.termsets import termset

Terms = dict[str, list[str]]


def _each(*choices: str) -> list[str]:
    """Every phrase that takes one choice from each group, as in `_each("is|was", "absent")`."""
    return [" ".join(filter(None, words)) for words in product(*(each.split("|") for each in choices))]


_NOTES = termset("en_clinical").get_patterns()
_SEEN = "seen|present|identified|visible|visualized|evident|detected|detectable|demonstrated|noted|observed"
_SEEN += "|appreciated|found|apparent"
_NOT_EXCLUDED = _each("cannot|not", "|be|been", "|entirely|completely", "excluded|ruled out")
_CANNOT_EXCLUDE = _each("cannot|not", "|entirely|completely", "exclude|rule out")
_TO_EXCLUDE = ["rule out", "r/o", "evaluate for", "doubt", "versus"]

DENIED_AFTER = [
    *_each("not|no longer|not clearly|not definitely", _SEEN),
    *_each("is|are|was|were|has been|have been", "excluded|ruled out|removed"),
    *_each("has|have|had|now|completely|is|are", "resolved|cleared|disappeared|gone"),
    *_each("is|are|was|were|:", "absent|negative|unlikely"),
    *_each("absent|resolved|unlikely|: no|: none", ".|,|;"),
]
DOUBTED_AFTER = [
    *_NOT_EXCLUDED,
    *_each("is|are|was|were", "|also|strongly", "suspected|suggested|questioned|favored|favoured", ".|,|;"),
    *_each("is|are|was|were", "|also|most", "possible|probable|likely|a possibility", ".|,|;"),
    *_each("may|might|could", "|also", f"be {_SEEN.replace('|', '|be ')}"),
    *_each("should be|must be", "considered|excluded|ruled out"),
    "?",
]

DENIALS: Terms = {
    "preceding_negations": [
        *(each for each in _NOTES["preceding_negations"] if each not in (*_TO_EXCLUDE, "ro")),
        *_each("resolution|disappearance|removal|lack|clearance|clear|devoid|instead", "of"),
        *_each("neither|nor|absent|resolved|excludes|excluding|ruling out|rather than"),
        *_each("failed|fails", "to", "show|reveal|demonstrate"),
    ],
    "following_negations": DENIED_AFTER,
    "pseudo_negations": [
        *(each for each in _NOTES["pseudo_negations"] if not each.endswith("further")),
        *_NOT_EXCLUDED,
        *_CANNOT_EXCLUDE,
        *_each("no|without", "|significant|interval|significant interval", "change|changes|improvement"),
        *_each("without", "|iv|intravenous|oral", "contrast"),
        *_each("partial|incomplete|near|nearly complete|near complete|almost complete|high", "resolution"),
        *_each("not", "shown|changed|significantly changed|resolved|improved"),
        *_each("may|might|could", "not"),
        *_each("is|are|was|were", "excluded from"),
        "with or without",
        "with and without",
    ],
    "termination": [],
}
DOUBTS: Terms = {
    "preceding_negations": [
        *_TO_EXCLUDE,
        *_each(
            "possible|possibly|probable|probably|likely|presumed|presumably|presumptive|questionable|vs|vs."
        ),
        *_each("suspected|suspect|suspicious|suspicion|suggest|suggests|suggested|suggesting|suggestive"),
        *_each("may|might|could|perhaps|equivocal|potential|suggestion|favoring|favouring|differential"),
        *_each("concern|concerning|worrisome", "for"),
        *_each("possibility|question", "of"),
        *_each("thought|believed|felt", "to"),
        *_CANNOT_EXCLUDE,
        "to exclude",
    ],
    "following_negations": DOUBTED_AFTER,
    "pseudo_negations": ["can be seen", "could be seen", "could not be seen"],
    "termination": [],
}

_NEW_THING = "an?|the|there|mild|moderate|severe|small|large|new|stable|persistent|minimal|multiple|bilateral"
_NEW_THING += "|left|right|only|no|possible|possibly|probable|probably|likely"
_NO_LIST_FOLLOWS = r"(?![^.;]*\b(?:or|nor)\b)"
_TERMINATORS = "|".join(each for each in _NOTES["termination"] if each != "secondary to").replace(" ", "[ ]")
CLAUSE_START = re.compile(
    rf"""
    (?<=;\ )
    | \b(?:{_TERMINATORS}|whereas|while|because|despite|after|following)\b
    | \b(?:shows|showed|showing|reveals|revealed|revealing|demonstrates|demonstrating)\b
    | (?<!consistent\ )(?<!compatible\ )(?<!associated\ )(?<!keeping\ )\bwith\b
    | (?<!likely\ )(?<!bly\ )(?<!be\ )\b(?:due\ to|secondary\ to|caused\ by)\b
    | (?<=,\ )(?:suggest\w*|indicat\w+|consistent|compatible|confirming|representing|in\ keeping|causing)\b
    | (?:(?<=,\ )|(?<=\band\ ))(?:(?:{_NEW_THING})\b{_NO_LIST_FOLLOWS}|(?:no|there)\b)
    """,
    re.IGNORECASE | re.VERBOSE,
)
"""Where a cue's reach ends."""

_AFTER = "|".join(re.escape(each).replace(r"\ ", " ?") for each in (*DENIED_AFTER, *DOUBTED_AFTER))
OWN_SUBJECT = re.compile(
    rf"(?:,|\b(?:{_SEEN}),? and) (?:and )?(?=(?:(?!\b(?:or|and|nor)\b)[^,.;])+? ?(?<!\w)(?:{_AFTER}))",
    re.IGNORECASE,
)
"""Ends where a last part begins that has its own verb, as in "Small effusion, pneumonia is not excluded"."""

TAKEN_FOR_GRANTED = re.compile(
    r"\b(?!(?:absence|resolution|disappearance|removal|clearance|evidence|signs?|suggestive|suspicion)\b)"
    r"\w+ (?:of|in|into|within|from|to|around|at|by|through) (?:the|this|these|his|her) (?:[\w-]+ ){0,3}$"
    r"(?<!\bor )(?<!\band )",
    re.IGNORECASE,
)
"""What comes before a finding that no cue touches: "no filling of the aneurysm" denies only the filling."""

ALTERNATIVE = re.compile(r",? (?:or|and/or|versus|vs\.?) (?:[\w-]+ ){0,3}", re.IGNORECASE)
"""What stands between two findings of which the writer is sure of neither."""
