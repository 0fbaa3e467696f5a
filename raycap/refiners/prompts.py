"""The default prompts, and captions and tags as they go into one."""

import re
from collections.abc import Iterable

DESCRIBE = "Briefly describe this radiology image in one sentence: its modality, body part and main finding."

_EVIDENCE = "Captions of similar radiology images, which may differ in their findings:\n{references}\n\n"
_DRAFT = "Draft caption of this image: {draft}\n\n"
_TASK = (
    "Write a better one-sentence caption for this image. Name the imaging modality, the body part and the "
    "main finding. Reply with the caption only."
)
SYNTHESIZE = _EVIDENCE + _DRAFT + _TASK
MULTISYNTHESIZE = _EVIDENCE + "Concepts detected in this image: {tags}\n\n" + _DRAFT + _TASK
WITH_NEIGHBOURS_IMAGES = "This image is the first one shown. The others are the similar images, in order.\n\n"
STUDY_WITH_NEIGHBOURS = (
    "This study's images are the first {} shown. Each other is of a similar one, in order.\n\n"
)

REFINE = (
    _EVIDENCE
    + _DRAFT
    + "Edit the draft. Keep its findings, correct its wording and medical terms by the captions above, and "
    "add nothing that it does not support. Use at most 80 words. Reply with the caption only."
)

FUSE = "Merge these captions of one radiology image into a single caption.\n{drafts}"
ALIGN = "Correct this radiology caption: {draft}"

_NOTHING = "none"
_LABEL = re.compile(r"\A[*#\s]*(?:(?:better|final|figure|edited|improved|refined) )?caption\**:[*\s]*", re.I)
_QUOTED = re.compile(r'["“]([^"“”]*)["”]')


def one_line(text: str, words: int | None = None) -> str:
    return " ".join(text.split()[:words])


def numbered(texts: Iterable[str], words: int | None = None) -> str:
    """A line for each, so that no caption can pass for two."""
    return "\n".join(f"{number}. {one_line(text, words)}" for number, text in enumerate(texts, 1)) or _NOTHING


def listed(names: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(map(one_line, names))) or _NOTHING


def caption_in(reply: str) -> str:
    """Without the label and the quotes that chat models put around an answer."""
    caption = _LABEL.sub("", one_line(reply))
    return quoted[1].strip() if (quoted := _QUOTED.fullmatch(caption)) else caption
