"""What names a patient, and the digests that stand for it wherever it is stored or sent."""

import re
from collections.abc import Iterable
from decimal import Decimal
from hashlib import sha256
from typing import Literal, get_args

Kind = Literal["column", "header", "folder", "group", "name", "study", "study_uid"]
"""Where an identifier was found. Each place has a numbering of its own, so 7 in one is not 7 in another."""

KINDS: tuple[Kind, ...] = get_args(Kind)
WEAK: tuple[Kind, ...] = ("name", "study", "study_uid")
"""These count only for an image that has no other identifier."""

_LONGEST = 256
_NOBODY = re.compile(
    r"[\W_]*(?:|n/?a|nan|null|none|unk(?:nown)?|missing|anon(?:ym(?:ous|i[sz]ed)?)?|de-?identified|removed"
    r"|redacted|no ?(?:id|name)|x+)[\W_]*"
)
_WHOLE_NUMBER = re.compile(r"([0-9]+)[.,]0{1,2}")
_THOUSANDS = re.compile(r"[0-9]{1,3}(?:,[0-9]{3})+")
_SCIENTIFIC = re.compile(r"[0-9]\.[0-9]+e\+?[0-9]{1,2}")
_WORDS = r"(?:patient|subject|participant|person|mrn)[ _-]?(?:id[ _-]?)?[0-9]+[a-z]?|sub-[a-z0-9]+"
_FOLDERS = r"(?:p|pt|pat|pid|sub|subj)[ _-]?[0-9]+|(?:patient|subject|mrn)[ _-][a-z-]*[0-9][a-z0-9-]*"
IN_PATH = rf"(?i)(?:^|/)(?:(?:{_FOLDERS})/|(?:{_WORDS})[/ _-])"
"""A patient's folder, or a name that begins with the patient, as in `patient12_left.png`."""
_LAST_IN_PATH = re.compile(rf"(?is)(?:.*/)?(?:({_FOLDERS})/|({_WORDS})[/ _-])")


def spelled(identifier: str) -> str:
    """In lower case, and as it was before a spreadsheet took it for a number. Empty if it names nobody."""
    text = identifier.strip()[:_LONGEST].lower().strip("=\"'")
    if _NOBODY.fullmatch(text):
        return ""
    if _SCIENTIFIC.fullmatch(text):
        return f"{Decimal(text).normalize():f}"
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1]
    return text.replace(",", "") if _THOUSANDS.fullmatch(text) else text


def key_of(name: str) -> str:
    """What the spellings of one patient's name share. A spreadsheet drops leading zeros."""
    return "".join(name.split()).lstrip("0") or "0"


def named_in(path: str) -> str:
    """The deepest match, since MIMIC-CXR has each patient's folder in another, as in `p10/p10000032`."""
    found = _LAST_IN_PATH.match(path.replace("\\", "/"))
    return found[1] or found[2] if found else ""


def digest(kind: Kind | None, key: str) -> str:
    """With no kind, it is of an image's first identifier, by which a table's patient meets a header's."""
    return sha256(f"patient\0{kind or ''}\0{key}".encode(errors="replace")).hexdigest()[:20]


def digests_of(identifiers: Iterable[tuple[Kind, str]]) -> str:
    """Those of a new image, with spaces between them."""
    keys = [(kind, key_of(name)) for kind, each in identifiers if (name := spelled(each))]
    plain = [digest(None, key) for kind, key in keys if kind not in WEAK]
    return " ".join(dict.fromkeys([*plain, *(digest(*each) for each in keys)]))
