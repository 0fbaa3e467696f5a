"""Gives a submission file the verdict of the challenge's 2026 checker, and warns of what that lets through.

That checker reads a file twice: as CSV, and as the lines of `str.splitlines`, which also ends one at a form
feed, U+0085 or U+2028. It then takes the n-th of those lines for the text of the n-th row.
"""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raycap.corpus.layouts.archives import members_of
from raycap.corpus.layouts.listing import Tree, is_zip
from raycap.corpus.submissions import MAX_CONCEPTS
from raycap.corpus.tables.labels import Task, image_id
from raycap.corpus.tables.rows import Lines, Source, open_text
from raycap.errors import sample
from raycap.files import Place, reading

MAX_FAULTS = 1000
HEADERS: dict[str, Task] = {"ID,CUIs": "concepts", "ID,Caption": "captions"}
_MEMBER = "submission.csv"
_CUI = re.compile(r"C\d+")

Fault = tuple[int | None, str]
Order = Callable[[Task], Sequence[str]]


class _Record(NamedTuple):
    line: int
    fields: list[str]
    text: str
    """As it stands in the file."""

    @property
    def inner_break(self) -> str | None:
        """The name of the first thing inside it that the checker takes for the end of a line."""
        first, *others = self.text.splitlines()
        if not others:
            return None
        mark = self.text[len(first)]
        return "a line break" if mark in "\r\n" else f"U+{ord(mark):04X}"


@dataclass
class _Verdict:
    faults: list[Fault] = field(default_factory=list)
    advice: list[Fault] = field(default_factory=list)
    task: Task | None = None
    rows: dict[str, int] = field(default_factory=dict)
    """Each ID's line."""


def check_submission(place: Place, order: Order | None = None) -> dict[str, Any]:
    """`findings` are why it would be refused, and `advice` is what is unwise but accepted.

    `order` gives the ground truth's IDs. Without it, missing and unknown IDs and their order pass.
    """
    source: Source | None = place
    verdict = _Verdict()
    if is_zip(str(place)):
        source, verdict.faults = _unzipped(place)
    if source is not None:
        with reading(str(source)), open_text(source, "utf-8") as file:
            is_whole = _read(_records(Lines(source, file), verdict.faults), verdict)
        if verdict.task and order and is_whole:
            verdict.faults += _against(verdict.rows, order(verdict.task))
        elif verdict.task and not verdict.rows and not verdict.faults:
            verdict.faults.append((None, "there are no rows"))
    findings, advice = (
        [{"file": str(source or place), "line": line, "message": text} for line, text in found[:MAX_FAULTS]]
        for found in (verdict.faults, verdict.advice)
    )
    about = {"submission": str(place), "task": verdict.task, "rows": len(verdict.rows)}
    return about | {"findings": findings, "advice": advice}


def _unzipped(place: Place) -> tuple[Source | None, list[Fault]]:
    tree = Tree(place)
    names = sorted(member.name for member, _ in members_of(tree.fs, tree.root))
    wrong = f"the zip must hold only {_MEMBER}, and holds {sample(map(repr, names)) or 'nothing'}"
    file = tree.below().get(_MEMBER)
    return file and tree.source(file), [] if names == [_MEMBER] else [(None, wrong)]


def _records(lines: Lines, faults: list[Fault]) -> Iterator[_Record]:
    taken: list[str] = []

    def taking() -> Iterator[str]:
        for text in lines:
            taken.append(text)
            yield text

    line = 1
    try:
        for fields in csv.reader(taking()):
            yield _Record(line, fields, "".join(taken))
            line, lines.in_row = line + len(taken), 0
            taken.clear()
    except csv.Error as error:
        faults.append((line, f"{error}. Is a quote left open?"))


def _read(records: Iterator[_Record], verdict: _Verdict) -> bool:
    """Whether it came to the end, and did not stop at the limit of faults."""
    verdict.task, in_header = _header(next(records, _Record(1, [], "")))
    verdict.faults += in_header
    if not (task := verdict.task):
        return False
    unpaired: deque[tuple[_Record, str]] = deque()
    for record in records:
        if len(verdict.faults) >= MAX_FAULTS:
            return False
        faults = [(record.line, fault) for fault in _row_faults(record, task)]
        if task == "captions":
            unpaired.extend((record, text) for text in record.text.splitlines())
            faults += _quoting_faults(*unpaired.popleft())
        key = image_id(record.fields[0]) if record.fields else ""
        if key and verdict.rows.setdefault(key, record.line) != record.line:
            faults.append((record.line, f"the ID {key[:100]!r} is on line {verdict.rows[key]} already"))
        verdict.faults += faults
        if not faults and len(verdict.advice) < MAX_FAULTS:
            verdict.advice += ((record.line, text) for text in _advice(record, task))
    return True


def _header(record: _Record) -> tuple[Task | None, list[Fault]]:
    """A header that is nearly right still tells the task, so that the rows are checked too."""
    faults: list[Fault] = []
    if (text := record.text.removeprefix("\ufeff")) != record.text:
        faults.append((1, "the file starts with a BOM. Save it as plain UTF-8"))
    fields = next(csv.reader([text]), [])
    if len(fields) != 2 or ",".join(fields) not in HEADERS:
        shown = text.rstrip("\r\n")[:60]
        faults.append((1, f"the header must be exactly {' or '.join(HEADERS)}, not {shown!r}"))
    loosely = "".join(text.lower().replace('"', "").split())
    return next((task for header, task in HEADERS.items() if header.lower() == loosely), None), faults


def _row_faults(record: _Record, task: Task) -> Iterator[str]:
    if not record.text.strip():
        yield "the line is blank"
        return
    if not all(map(str.strip, record.text.splitlines())):
        yield f"the checker ends a line at {record.inner_break}, and then finds a blank one"
    if len(record.fields) != 2:
        yield f"{len(record.fields)} fields where there must be 2. Put quotes around text with commas"
        return
    name, value = record.fields
    if not name.strip():
        yield "the ID is empty"
    elif name != name.strip():
        yield "there is whitespace around the ID"
    if image_id(name) != name.strip():
        yield "the ID has a file ending"
    if task == "concepts":
        yield from _concept_faults(value)


def _quoting_faults(record: _Record, text: str) -> Iterator[tuple[int, str]]:
    caption = text.partition(",")[2]
    if "," not in caption or caption[0] == caption[-1] == '"' or len(record.fields) != 2:
        return
    if record.inner_break:
        yield record.line, f"the checker ends a line at {record.inner_break}, and then finds a comma unquoted"
    else:
        yield record.line, "a caption with a comma must begin and end with a quote"


def _cuis(value: str) -> list[str]:
    return [cui.strip() for cui in value.split(";")] if value.strip() else []


def _concept_faults(value: str) -> Iterator[str]:
    if value != value.strip():
        yield "there is whitespace around the CUIs"
    if "" in (cuis := _cuis(value)):
        yield "the CUIs have an empty entry"
    if wrong := next((cui for cui in cuis if cui and not _CUI.fullmatch(cui)), None):
        yield f"{wrong[:40]!r} is not a CUI, which is C and then digits"
    if len(set(named := list(filter(None, cuis)))) < len(named):
        yield "a CUI is repeated"


def _advice(record: _Record, task: Task) -> Iterator[str]:
    """For a row that the checker accepts."""
    value = record.fields[1]
    if record.inner_break:
        yield f"the row holds {record.inner_break}, at which the checker ends a line. Use a space"
    try:
        next(csv.reader([record.text], strict=True))
    except csv.Error:
        yield "a quote is left open, or one inside the text is not doubled"
    if task == "captions":
        if not value.strip():
            yield "the caption is empty, which crashes the evaluator"
        return
    if ";".join(cuis := _cuis(value)) != value:
        yield "there is whitespace between the CUIs"
    if not "".join(cuis).isascii():
        yield "a CUI has digits other than 0 to 9, so it matches none of the ground truth"
    if len(cuis) > MAX_CONCEPTS:
        yield f"{len(cuis)} CUIs, where the evaluator allows at most {MAX_CONCEPTS}"


def _against(rows: dict[str, int], order: Sequence[str]) -> Iterator[Fault]:
    known = set(order)
    if missing := [key for key in order if key not in rows]:
        yield None, f"{len(missing):,} IDs of the ground truth are missing: {sample(missing)}"
    given, wanted = (key for key in rows if key in known), (key for key in order if key in rows)
    for key, due in zip(given, wanted, strict=True):
        if key != due:
            yield rows[key], f"the rows leave the ground truth's order: {due} comes here, not {key}"
            break
    for key, line in rows.items():
        if key not in known:
            yield line, f"the ground truth has no ID {key[:100]!r}"
