"""Checks a submission file against the rules of the challenge's 2026 checker, line by line."""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from raycap.corpus.layouts.archives import members_of
from raycap.corpus.layouts.listing import Tree, is_zip
from raycap.corpus.submissions import MAX_CONCEPTS
from raycap.corpus.tables.labels import CUI, Task, image_id
from raycap.corpus.tables.rows import Lines, Source, open_text
from raycap.errors import sample
from raycap.files import Place, reading

MAX_FAULTS = 1000
HEADERS: dict[str, Task] = {"ID,CUIs": "concepts", "ID,Caption": "captions"}
_MEMBER = "submission.csv"

Fault = tuple[int | None, str]
Order = Callable[[Task], Sequence[str]]


def check_submission(place: Place, order: Order | None = None) -> dict[str, Any]:
    """`order` gives the ground truth's IDs. Without it, missing and unknown IDs and their order pass."""
    source: Source | None = place
    faults: list[Fault] = []
    if is_zip(str(place)):
        source, faults = _unzipped(place)
    task, rows = None, dict[str, int]()
    if source is not None:
        with reading(str(source)), open_text(source, "utf-8") as file:
            lines = Lines(source, file)
            texts = _texts(lines)
            task, in_header = _header(next(texts, ""))
            faults += in_header
            if task:
                faults += islice(_rows(texts, task, rows), MAX_FAULTS)
        if task and order and len(faults) < MAX_FAULTS:
            faults += _against(rows, order(task))
        elif task and not rows:
            faults.append((None, "there are no rows"))
    findings = [
        {"file": str(source or place), "line": line, "message": message}
        for line, message in faults[:MAX_FAULTS]
    ]
    return {"submission": str(place), "task": task, "rows": len(rows), "findings": findings}


def _unzipped(place: Place) -> tuple[Source | None, list[Fault]]:
    tree = Tree(place)
    names = sorted(member.name for member, _ in members_of(tree.fs, tree.root))
    wrong = f"the zip must hold only {_MEMBER}, and holds {sample(map(repr, names)) or 'nothing'}"
    file = tree.below().get(_MEMBER)
    return file and tree.source(file), [] if names == [_MEMBER] else [(None, wrong)]


def _texts(lines: Lines) -> Iterator[str]:
    for line in lines:
        lines.in_row = 0
        yield line.rstrip("\r\n")


def _header(text: str) -> tuple[Task | None, list[Fault]]:
    """A header that is nearly right still tells the task, so that the rows are checked too."""
    faults: list[Fault] = []
    if text != (text := text.removeprefix("\ufeff")):
        faults.append((1, "the file starts with a BOM. Save it as plain UTF-8"))
    if text not in HEADERS:
        faults.append((1, f"the header must be exactly {' or '.join(HEADERS)}, not {text[:60]!r}"))
    loosely = text.lower().replace(" ", "").replace('"', "")
    return next((task for header, task in HEADERS.items() if header.lower() == loosely), None), faults


def _rows(texts: Iterator[str], task: Task, rows: dict[str, int]) -> Iterator[Fault]:
    """Fills `rows` with each ID's line."""
    for line, text in enumerate(texts, 2):
        if not text.strip():
            yield line, "the line is blank"
            continue
        try:
            fields = next(csv.reader([text], strict=True))
        except csv.Error as error:
            yield line, f"{error}. A row must be on one line, with its own quotes doubled"
            fields = [text.partition(",")[0], "" if task == "concepts" else text]
        key = image_id(fields[0])
        if len(fields) != 2:
            yield line, f"{len(fields)} fields where there must be 2. Put quotes around text with commas"
        else:
            yield from ((line, fault) for fault in _id_faults(fields[0]))
            yield from ((line, fault) for fault in _value_faults(fields[1], task))
        if key and rows.setdefault(key, line) != line:
            yield line, f"the ID {key[:100]!r} is on line {rows[key]} already"


def _id_faults(name: str) -> Iterator[str]:
    if not name.strip():
        yield "the ID is empty"
    elif name != name.strip():
        yield "there is whitespace around the ID"
    if image_id(name) != name.strip():
        yield "the ID has a file ending"


def _value_faults(value: str, task: Task) -> Iterator[str]:
    if task == "captions":
        if not value.strip():
            yield "the caption is empty, which crashes the evaluator"
        return
    if value != value.strip():
        yield "there is whitespace around the CUIs"
    cuis = value.strip().split(";") if value.strip() else []
    if "" in cuis:
        yield "the CUIs have an empty entry"
    if wrong := next((cui for cui in cuis if cui and not CUI.fullmatch(cui)), None):
        yield f"{wrong[:40]!r} is not a CUI, which is C and then digits"
    if len(set(named := list(filter(None, cuis)))) < len(named):
        yield "a CUI is repeated"
    if len(named) > MAX_CONCEPTS:
        yield f"{len(named)} CUIs, where at most {MAX_CONCEPTS} are allowed"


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
