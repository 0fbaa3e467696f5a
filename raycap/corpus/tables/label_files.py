"""Labels that come in no plain table: Excel workbooks, JSON Lines, and JSON such as COCO's."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Any
from zipfile import ZipFile

from raycap.corpus.images.blame import raise_if_machines_fault
from raycap.corpus.tables.concept_cells import MISSING
from raycap.corpus.tables.conversations import Record, without_chats
from raycap.corpus.tables.rows import (
    HEADER_LINES,
    MAX_LINES,
    MAX_ROW,
    Lines,
    NoHeader,
    Row,
    Rows,
    Source,
    Wanted,
    cell_text,
    open_binary,
    open_text,
)
from raycap.errors import InputError, sample
from raycap.files import reading

MAX_DOCUMENT = 2**29
MAX_COLUMNS = 1000
_RECORDS_FOR_HEADER = 1000

Reader = Callable[[Source, Wanted], Any]


def reader_of(place: Source) -> Reader | None:
    """None for a file that is of none of these kinds."""
    name = str(place).lower().removesuffix(".gz")
    if name.endswith((".xlsx", ".xlsm")):
        return _workbook
    return _json_lines if name.endswith((".jsonl", ".ndjson")) else _json if name.endswith(".json") else None


@contextmanager
def label_file_rows(place: Source, wanted: Wanted) -> Iterator[Rows]:
    reader = reader_of(place)
    assert reader
    with reading(str(place)), reader(place, wanted) as rows:
        yield rows


@contextmanager
def _workbook(place: Source, wanted: Wanted) -> Iterator[Rows]:
    """The first sheet that has the header. A formula gives the value that was saved with it."""
    from openpyxl import load_workbook

    with open_binary(place) as file, warnings.catch_warnings(action="ignore"):
        with _as_workbook(place):
            if sum(member.file_size for member in ZipFile(file).infolist()) > MAX_DOCUMENT:
                raise InputError(f"{place} unpacks to more than {MAX_DOCUMENT:,} bytes. Save it as CSV.")
            book = load_workbook(file, read_only=True, data_only=True)
        with closing(book):
            seen: list[list[str]] = []
            for sheet in book.worksheets:
                rows = _sheet_rows(place, sheet)
                for line, names in islice(rows, HEADER_LINES):
                    seen.append(names := [name.strip() for name in names])
                    if at := wanted.match(place, line, names):
                        others = ", ".join(name for name in book.sheetnames if name != sheet.title)
                        notes = [f"Of {place}, the sheet '{sheet.title}' is read, and not {others}."]
                        body = ((line, row + [""] * (len(names) - len(row))) for line, row in rows)
                        yield Rows(names, names, at, body, notes if others else [])
                        return
            raise wanted.refusal(place, max(seen, key=lambda names: sum(map(bool, names)), default=[]))


@contextmanager
def _as_workbook(place: Source) -> Iterator[None]:
    """openpyxl has no error of its own for a damaged file."""
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:
        raise_if_machines_fault(error)
        raise InputError(f"{place} is not a whole Excel workbook: {error}.") from error


def _sheet_rows(place: Source, sheet: Any) -> Iterator[Row]:
    # Some programs write a wrong size for a sheet, which would cut it short.
    sheet.reset_dimensions()
    with _as_workbook(place):
        for line, cells in enumerate(sheet.iter_rows(), 1):
            if line > MAX_LINES:
                raise InputError(f"{place} is past a table's limit of {MAX_LINES:,} rows.")
            fields = list(map(_as_shown, cells[:MAX_COLUMNS]))
            if "".join(fields).strip():
                yield line, fields


def _as_shown(cell: Any) -> str:
    """The ID 007 is the number 7 in the format 000."""
    if type(cell.value) is int and re.fullmatch("0+", cell.number_format or ""):
        return f"{cell.value:0{len(cell.number_format)}}"
    return cell_text(cell.value)


@contextmanager
def _json_lines(place: Source, wanted: Wanted) -> Iterator[Rows]:
    def records(lines: Lines) -> Iterator[Record]:
        for number, line in enumerate(lines, 1):
            lines.in_row = 0
            if line.strip():
                if not isinstance(record := _parsed(place, line, number), dict):
                    raise InputError(f"{place}, line {number}: this is not a JSON object.")
                yield number, record

    with open_text(place) as file:
        yield _record_rows(place, wanted, records(Lines(place, file)), [])


@contextmanager
def _json(place: Source, wanted: Wanted) -> Iterator[Rows]:
    """COCO's form, a list of records, such a list for each split, or JSON Lines under this ending."""
    if _has_a_record_a_line(place):
        with _json_lines(place, wanted) as rows:
            yield rows
        return
    with open_text(place) as file:
        text = file.read(MAX_DOCUMENT + 1)
    if len(text) > MAX_DOCUMENT:
        raise InputError(f"{place} has more than {MAX_DOCUMENT:,} characters. Save it as JSON Lines or CSV.")
    document, notes = _parsed(place, text, 1), list[str]()
    if isinstance(document, dict) and document.keys() >= {"images", "annotations"}:
        try:
            records = _coco(place, document, notes)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{place} is not in COCO's form: {error!r}.") from None
    elif isinstance(document, dict) and document and all(map(_are_records, document.values())):
        records = [{"split": split} | record for split, each in document.items() for record in each]
    elif _are_records(document):
        records = document
    else:
        raise NoHeader(f"{place} is neither in COCO's form nor a list of records.")
    yield _record_rows(place, wanted, enumerate(records, 1), notes)


def _has_a_record_a_line(place: Source) -> bool:
    """In one document, no line that is a whole object is followed by another."""
    with open_text(place) as file:
        return bool(re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", file.read(MAX_ROW + 2)))


def _parsed(place: Source, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}, line {line + error.lineno - 1}: this is not JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{place}, line {line}: the JSON is nested too deeply, or a number is too long."
        ) from None


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _coco(place: Source, document: dict[str, Any], notes: list[str]) -> list[dict[str, Any]]:
    """An image's caption is its first, and its labels are the categories of its annotations."""
    categories = {each["id"]: each["name"] for each in document.get("categories") or ()}
    captions, labels = defaultdict(list), defaultdict(list)
    for annotation in document["annotations"]:
        if "caption" in annotation:
            captions[annotation["image_id"]].append(annotation["caption"])
        elif "category_id" in annotation:
            labels[annotation["image_id"]].append(categories[annotation["category_id"]])
    if several := sum(len(each) > 1 for each in captions.values()):
        notes.append(f"{several:,} images have several captions in {place}. The first of each is used.")
    return [
        {"file_name": image["file_name"]}
        | ({"caption": next(iter(captions.get(image["id"], ())), "")} if captions else {})
        | ({"concepts": labels.get(image["id"], [])} if labels else {})
        for image in document["images"]
    ]


def _record_rows(place: Source, wanted: Wanted, records: Iterable[Record], notes: list[str]) -> Rows:
    records = without_chats(place, wanted.columns, records, notes)
    rest = chain.from_iterable(_by_image(line, record) for line, record in records)
    head = list(islice(rest, _RECORDS_FOR_HEADER))
    names = list(dict.fromkeys(name for _, record in head for name in record))[:MAX_COLUMNS]
    if not (at := wanted.match(place, 1, names)):
        raise wanted.refusal(place, names)
    used = {names[position]: role for role, each in at.items() for position in each}
    lists = {name for name in used if any(isinstance(record.get(name), list) for _, record in head)}

    def text(line: int, name: str, value: Any) -> str:
        if value is None and name in lists and used[name] == "concepts":
            return MISSING
        try:
            if isinstance(value, list) and used.get(name) == "captions":
                raise TypeError("a list stands where one caption should")
            return cell_text(value).encode().decode()
        except (TypeError, UnicodeError, RecursionError) as error:
            if name in used:
                raise InputError(f"{place}, record {line}: in '{name}', {error}.") from None
            return "?"

    def rows() -> Iterator[Row]:
        met = set(names)
        for line, record in chain(head, rest):
            if len(met) < MAX_COLUMNS and (late := [name for name in record if name not in met]):
                met.update(late)
                notes.append(
                    f"{place}, record {line} is the first to have {sample(late)}, which is not read. "
                    "To have it read, give it to the first record too, if only as null."
                )
            yield line, [text(line, name, record.get(name)) for name in names]

    return Rows(names, names, at, rows(), notes)


def _by_image(line: int, record: dict[str, Any]) -> list[Record]:
    """A record that lists several images is a study, and gives a row for each."""
    for name in ("image_path", "image_paths", "images", "file_names"):
        if isinstance(paths := record.get(name), list) and paths:
            shared = {key: value for key, value in record.items() if key not in (name, "id")}
            study = record.get("id", paths[0])
            return [(line, {"study": study, "image_path": path} | shared) for path in paths]
    return [(line, record)]
