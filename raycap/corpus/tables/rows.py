"""The rows of a text table as people really save it, within limits that a gzip bomb cannot pass."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO, TextIOWrapper
from itertools import chain, islice
from typing import IO, NamedTuple

import fsspec
from fsspec.compression import compr
from fsspec.utils import infer_compression

from raycap.corpus.tables.columns import Columns, Role
from raycap.errors import InputError
from raycap.files import Place, locate, reading

HEADER_LINES = 20
DELIMITERS = ",\t;"
MAX_FIELD = 2**17
MAX_ROW = 2**20
MAX_CHARACTERS = 2**31
MAX_LINES = 20_000_000
_BARE_ID = re.compile(r"\w[\w.-]*")
# ImageCLEF 2023 has no header in its submissions, nor in its table of names.
_PIPED = re.compile(r"[\w.-]+\|")
_ONLY_CUIS = re.compile(r"(?:C[0-9]+|[;,\s])*+", re.IGNORECASE)
_NAMED_CUI = re.compile(r"\s*C[0-9]+ *([,\t;])", re.IGNORECASE)

Row = tuple[int, dict[Role, str]]


@dataclass(frozen=True)
class Held:
    """A table that is no file of its own, such as a zip's member."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


Source = Place | Held


class Rows(NamedTuple):
    header: list[str]
    roles: list[Role]
    rows: Iterator[Row]
    """Each row's first line, and its value for each role."""


class NoHeader(InputError):
    """The file is no table of the kind that was asked for."""


class Lines:
    """A file's lines. Whoever reads rows from them sets `in_row` to 0 after each."""

    def __init__(self, place: Source, file: IO[str]) -> None:
        self.place, self.file, self.in_row = place, file, 0

    def __iter__(self) -> Iterator[str]:
        total = 0
        for number, line in enumerate(iter(lambda: self.file.readline(MAX_ROW + 1), ""), 1):
            total += len(line)
            self.in_row += len(line)
            if self.in_row > MAX_ROW:
                raise InputError(f"{self.place}, line {number}: a row has more than {MAX_ROW:,} characters.")
            if total > MAX_CHARACTERS or number > MAX_LINES:
                raise InputError(
                    f"{self.place} is past a table's limit of {MAX_LINES:,} lines "
                    f"and {MAX_CHARACTERS:,} characters."
                )
            yield line


@contextmanager
def open_text(place: Source, encoding: str = "utf-8-sig") -> Iterator[IO[str]]:
    if isinstance(place, Held):
        unpacked = compr[infer_compression(place.name)](BytesIO(place.content), mode="rb")
        yield TextIOWrapper(unpacked, encoding, newline="")
        return
    fs, path = locate(place)
    with fsspec.core.OpenFile(fs, path, "rt", compression="infer", encoding=encoding, newline="") as file:
        yield file


@contextmanager
def text_rows(
    place: Source, columns: Columns, key: Role, values: Sequence[Role], extras: Sequence[Role] = ()
) -> Iterator[Rows]:
    """The header is the first line with the `key` and one of the `values`."""
    with reading(str(place)), open_text(place) as file:
        lines = Lines(place, file)
        rest, head = iter(lines), []
        for line in islice(rest, HEADER_LINES):
            head.append(line)
            lines.in_row = 0
        first = next((line for line in head if line.strip()), "")
        if header := _find_header(place, head, columns, key, values, extras):
            yield Rows(header.names, list(header.at), _rows(lines, chain(head[header.line :], rest), header))
        elif values == ("name",) and (named := _NAMED_CUI.match(first)):
            header = _Header(0, named[1], ["CUI", "Name"], {key: 0, "name": 1})
            yield Rows([], list(header.at), _rows(lines, chain(head, rest), header))
        elif _PIPED.match(first) and (roles := [role for role in _piped_roles(head) if role in values]):
            yield Rows([], [key, *roles], _piped_rows(lines, chain(head, rest), roles))
        elif "\0" in first:
            raise InputError(f"{place} is not UTF-8 text. Save it as UTF-8 and try again.")
        else:
            wanted = "' or '".join(map(columns.name_of, values))
            raise NoHeader(
                f"{place} has no header with the columns '{columns.name_of(key)}' and '{wanted}' in its "
                f"first {HEADER_LINES} lines. Columns may be separated by commas, tabs or semicolons. "
                "Give other names with `columns` in the job, or with --column."
            )


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    at: dict[Role, int]


def _find_header(
    place: Source,
    head: list[str],
    columns: Columns,
    key: Role,
    values: Sequence[Role],
    extras: Sequence[Role],
) -> _Header | None:
    for number, line in enumerate(head, 1):
        for delimiter in f"{DELIMITERS}|":
            try:
                fields = next(csv.reader([line], delimiter=delimiter), [])
            except csv.Error:
                continue
            names = [name.strip().strip('"').strip() for name in fields]
            at = columns.among(names, [key, *values, *extras])
            if key in at and at.keys() & set(values):
                lowered = [name.lower() for name in names]
                if twice := [lowered[each] for each in at.values() if lowered.count(lowered[each]) > 1]:
                    raise InputError(f"{place}, line {number}: two columns are named '{twice[0]}'.")
                return _Header(number, delimiter, names, at)
    return None


def _rows(lines: Lines, body: Iterator[str], header: _Header) -> Iterator[Row]:
    width = max(index for index, name in enumerate(header.names) if name) + 1
    # CUIs in the last column may run on into further fields.
    spills = header.at.get("concepts") == width - 1
    reader = csv.reader(body, delimiter=header.delimiter, strict=True)
    place, line = lines.place, header.line + 1
    try:
        for fields in reader:
            first, line, lines.in_row = line, header.line + reader.line_num + 1, 0
            if not "".join(fields).strip():
                continue
            # A bare ID is a row with an empty value. Any other lone field is a note, or badly separated.
            if len(fields) == 1 and not _BARE_ID.fullmatch(fields[0].strip()):
                raise InputError(f"{place}, line {first}: this row lacks the header's separator.")
            fields += [""] * (width - len(fields))
            if spills:
                fields[width - 1 :] = [";".join(fields[width - 1 :])]
            elif "".join(fields[width:]).strip():
                raise InputError(
                    f"{place}, line {first}: {len(fields)} fields where the header has {width}. "
                    f"Put quotes around text that contains {header.delimiter!r}."
                )
            yield first, {role: fields[at] for role, at in header.at.items()}
    except csv.Error as error:
        cause = f"a field has more than {MAX_FIELD:,} characters" if "limit" in str(error) else error
        raise InputError(f"{place}, line {line}: {cause}. Is a quote left open, or not doubled?") from error


def _piped_roles(head: list[str]) -> list[Role]:
    values = " ".join(line.partition("|")[2] for line in head).strip()
    if not values:
        return ["concepts", "captions"]
    return ["concepts" if _ONLY_CUIS.fullmatch(values) else "captions"]


def _piped_rows(lines: Lines, body: Iterator[str], roles: list[Role]) -> Iterator[Row]:
    """Nothing is quoted, and a caption may hold further bars."""
    for number, line in enumerate(body, 1):
        lines.in_row = 0
        if line.strip():
            key, bar, value = line.rstrip("\r\n").partition("|")
            if not bar:
                raise InputError(f"{lines.place}, line {number}: this row lacks the | that the first has.")
            yield number, {"id": key, **dict.fromkeys(roles, value)}
