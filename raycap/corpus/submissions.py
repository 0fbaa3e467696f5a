"""Submission files under the rules of the challenge's 2026 checker, and rejects.csv."""

import csv
import re
import zipfile
from collections.abc import Iterable, Sequence
from io import BytesIO
from types import SimpleNamespace
from typing import Any

from raycap.corpus.tables.labels import Task
from raycap.corpus.tables.rows import cell_text

MAX_CONCEPTS = 100
# An empty caption crashes the challenge's evaluator, so an image with none gets this one.
FALLBACK_CAPTION = "Radiology image."
_FORMULA_STARTS = ("=", "+", "-", "@")
# Control characters, and halves of a surrogate pair, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def is_formula(text: str) -> bool:
    """To a spreadsheet."""
    return text.startswith(_FORMULA_STARTS)


def concepts_of(predicted: Sequence[str] | None) -> list[str]:
    """What is submitted and scored. Predictions come best first, and None is a rejected image's."""
    return list(dict.fromkeys(predicted or ()))[:MAX_CONCEPTS]


def caption_of(candidates: Sequence[str] | None) -> str:
    """The best candidate on one line, with a space before what a spreadsheet would take for a formula."""
    caption = " ".join(_UNPRINTABLE.sub(" ", candidates[0]).split()) if candidates else ""
    return f" {caption}" if is_formula(caption) else caption or FALLBACK_CAPTION


def header_of(task: Task, has_names: bool) -> str:
    """With `has_names`, the concepts are labels of any name, and not only CUIs."""
    return f"ID,{'Caption' if task == 'captions' else 'Labels' if has_names else 'CUIs'}\n"


def lines_of(task: Task, predictions: Iterable[tuple[str, Sequence[str] | None]]) -> list[str]:
    """A submission's line for each ID. An image without a prediction still gets one."""
    cell: Any = caption_of if task == "captions" else lambda concepts: _cell(concepts_of(concepts))
    return _lines((key, cell(predicted)) for key, predicted in predictions)


def zipped(content: bytes) -> bytes:
    archive = BytesIO()
    with zipfile.ZipFile(archive, "w") as opened:
        member = zipfile.ZipInfo("submission.csv")
        member.external_attr = 0o644 << 16
        opened.writestr(member, content, zipfile.ZIP_DEFLATED, compresslevel=1)
    return archive.getvalue()


def rejects_table(rejects: Iterable[tuple[str, str]]) -> bytes:
    rows = ((f"'{key}" if is_formula(key) else key, reason) for key, reason in rejects)
    return "".join(_lines([("ID", "reason"), *rows])).encode()


def _cell(concepts: list[str]) -> str:
    text = cell_text(concepts)
    return f" {text}" if is_formula(text) else text


def _lines(rows: Iterable[Sequence[str]]) -> list[str]:
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append), lineterminator="\n").writerows(rows)
    return lines
