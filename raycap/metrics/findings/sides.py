"""On which side of the patient a clause puts a finding."""

import re
from typing import Literal

Side = Literal["left", "right"]

_SIDES = re.compile(
    r"""\b(?:
      (?P<other>  # These speak of a direction, of a view or of the figure, or use the verb.
        (?:left|right)[ -]to[ -](?:left|right) | (?:is|was|were|been|if)\ left(?!\ (?:\w+al|lower|upper)\b)
        | (?:left|right)\ (?:lateral\ radiograph|(?:lateral\ )?decubitus|panel|image|arrow)
        | (?:left|right)\ (?:anterior|posterior)\ oblique
        | (?:left|right)(?:[ -]\w+){0,3}\ view | (?<=\()(?:left|right)(?=\))
      )
      | (?P<both>
        (?:left|right)\ (?:and|(?:greater|more|larger|worse)\ than)\ (?:the\ )?(?:left|right)
        | bilateral(?:ly)? | bi-?(?:basal|basilar|apical) | both(?=\ \w+(?:\ \w+)?s\b)
      )
      | (?P<left>left|l[ul]l) | (?P<right>right|r[uml]l)
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)
_MEANT: dict[str | None, tuple[Side, ...]] = {
    "both": ("left", "right"),
    "left": ("left",),
    "right": ("right",),
}
_ANOTHER_THING = re.compile(
    r"[,;:]|\b(?:and|or|with|without|no|causing|compressing|displacing|extending|to|towards?|than)\b", re.I
)
_PLACING = re.compile(
    r"\b(?:in|of|on|at|within|from|involv\w+|over|overlying|along|affect\w+|occupying|inside|is|are)\b",
    re.IGNORECASE,
)
_LOCATED = re.compile(r"[^,;:]* (?:is|are|was|were) (?:located|situated|seen|noted) (?:in|at|on) [\w ]*")
"""It goes back to the sentence's subject, over whatever describes that."""
_OWNING = re.compile(r"\b(?:show|reveal|demonstrat|contain)\w*\b|\bha[sd]\b|:", re.IGNORECASE)
_ASIDES = re.compile(r" ?\([^()]*\)")


def sides_of(before: str, after: str, opening: str) -> tuple[Side, ...]:
    """From the words between a finding and its neighbours, and else from the start of its sentence.

    It reads "left lower lobe pneumonia", then "pneumonia in the left lung", then "The left lung shows".
    """
    for match in reversed(_said(before)[-1:]):
        gap = _ASIDES.sub("", before[match.end() :])
        if not (_ANOTHER_THING.search(gap) or _OWNING.search(gap)):
            return _MEANT[match.lastgroup]
    for match in _said(after)[:1]:
        gap = _ASIDES.sub("", after[: match.start()])
        stands_alone = match[0].endswith("ly") or after[match.end() :].lstrip()[:1] in (",", ".", ";")
        is_placed = not _ANOTHER_THING.search(gap) and (_PLACING.search(gap) or stands_alone)
        if is_placed or (gap.startswith(" with ") and _LOCATED.fullmatch(gap)):
            return _MEANT[match.lastgroup]
    if (verb := _OWNING.search(opening)) and (said := _said(opening[: verb.start()].rpartition(",")[2])):
        return _MEANT[said[-1].lastgroup]
    return ()


def _said(text: str) -> list[re.Match[str]]:
    return [match for match in _SIDES.finditer(text) if match.lastgroup != "other"]
