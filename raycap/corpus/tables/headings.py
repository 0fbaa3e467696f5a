"""What a heading in a radiology report means."""

import re
from difflib import get_close_matches
from functools import lru_cache

FINDINGS, IMPRESSION = "finding", "impression"
PART = "a view or a part of the body"
"""It heads the findings, or one of their paragraphs."""
OTHER = "another section"

# In the singular. The first of each is the meaning of the rest.
_SYNONYMS = (
    (FINDINGS, "observation", "description", "interpretation", "result", "report"),
    (IMPRESSION, "conclusion", "opinion", "assessment", "summary", "imp"),
    ("indication", "clinical indication", "reason for exam", "reason for examination", "reason for study"),
    ("history", "clinical history", "clinical information", "clinical detail", "patient history"),
    ("comparison", "comparison study", "comparison exam", "reference exam", "prior study"),
    ("examination", "exam", "procedure", "study", "type of examination"),
    ("technique", "protocol"),
    ("recommendation", "follow-up", "plan"),
    ("notification", "communication"),
    ("addendum", "final addendum"),
    (OTHER, "wet read", "final report", "end of impression", "end of report", "comment", "narrative"),
    (OTHER, "signed by", "electronically signed by", "dictated by", "reported by"),
)
MEANINGS = {name: names[0] for names in _SYNONYMS for name in names}
_OF_OTHERS = """
    accession addendum admitting approved attending attestation clinical comment communicated comparison
    critical date dictated disclaimer discussed dose end history indication note notification physician
    preliminary provisional radiologist reason recommendation reference referring signature signed technique
    transcribed wet
"""
_OF_PARTS = """
    ap contrast ct cta cxr decubitus erect film frontal lat lateral mammogram mr mri oblique pa portable
    radiograph supine ultrasound upright view x-ray
    abdomen abdominal adrenal airway alignment ankle aorta appendix arterie artery biliary bladder bone bony
    bowel brain breast cardiac cardiomediastinal cardiovascular cartilage catheter chest colon cord device
    diaphragm disc duct elbow esophagu extremitie fluid foot gallbladder gastrointestinal gi gland hand
    hardware head heart hepatobiliary hila hilum hip implant joint kidney knee left ligament line liver lung
    lymph mediastinal mediastinum menisci mesentery miscellaneou muscle musculoskeletal neck node nodule
    orbit organ osseou other ovarie pancrea parenchyma pelvi pelvic pericardium peritoneum pleura pleural
    prostate pulmonary renal reproductive retroperitoneum rib right shoulder sinuse skeleton skull spine
    spleen stomach tendon thoracic thorax thyroid tissue trachea tube ureter uteru vascular vasculature vein
    ventricle vertebrae vessel wall wrist bi-rad birad li-rad lung-rad pi-rad ti-rad
"""
_QUALIFIERS = "additional final imaging incidental key of overall pertinent radiographic radiological the"
_OTHERS, _PARTS, _FILLERS = (frozenset(each.split()) for each in (_OF_OTHERS, _OF_PARTS, _QUALIFIERS))
_JOINT = re.compile(r"/|&|\band\b")
_MISSPELT = (FINDINGS, IMPRESSION, "conclusion", "comparison", "indication")


def singular(name: str) -> str:
    return " ".join(name.lower().split()).removesuffix("(s)").removesuffix("s")


def names_in(heading: str) -> list[str]:
    """`Findings and impression` has two."""
    return list(map(singular, _JOINT.split(heading.lower())))


@lru_cache(2**12)
def meaning_by_words(heading: str) -> str | None:
    """For a heading that is none of the `MEANINGS`. None if it is not understood."""
    words = set(map(singular, re.findall(r"[a-z]+(?:-[a-z]+)?", heading.lower())))
    if words & _OTHERS:
        return OTHER
    if len(rest := words - _PARTS - _FILLERS) == 1:
        (word,) = rest
        meaning = MEANINGS.get(word) or next(
            map(MEANINGS.get, get_close_matches(word, _MISSPELT, 1, 0.8)), None
        )
        if meaning and (meaning in (FINDINGS, IMPRESSION) or words.isdisjoint(_PARTS)):
            return meaning
    return PART if words & _PARTS else None
