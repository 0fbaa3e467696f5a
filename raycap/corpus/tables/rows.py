"""The rows of a text table as people really save it, within limits that a gzip bomb cannot pass."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO, TextIOWrapper
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import fsspec
from fsspec.compression import compr
from fsspec.utils import infer_compression

from raycap.corpus.layouts.parquet_images import READ_AHEAD
from raycap.corpus.tables.columns import Columns, Located, Role, has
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
# Nor has the original ROCO, whose ID is followed by a tab.
_ROCO = re.compile(r"ROCO_[0-9]+\t")
_NAMED_CUI = re.compile(r"\s*C[0-9]+ *([,\t;])", re.IGNORECASE)

Row = tuple[int, list[str]]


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
    names: list[str]
    """Of the fields of each row, which may be fewer than the header's."""
    at: Located
    rows: Iterator[Row]
    """Each row's first line, and its fields."""
    notes: Sequence[str] = ()


class NoHeader(InputError):
    """The file is no table of the kind that was asked for."""


class RowFault(InputError):
    """The table is of the kind that was asked for, and one of its rows is wrong."""


class Wanted(NamedTuple):
    """A table with the `key` and one of the `values`. A study's column may stand in for the images'."""

    columns: Columns
    key: Role
    values: Sequence[Role]
    extras: Sequence[Role] = ()

    def located(self, names: Sequence[str]) -> Located:
        return self.columns.located(names, [self.key, *self.values, *self.extras])

    def guesses_flags(self, at: Located) -> bool:
        """Whether columns of 1, 0 and -1 are taken for labels, though nothing names them."""
        is_open = "concepts" in self.values and "concepts" not in at
        return is_open and self.columns.is_wide and not self.columns.concepts

    def match(self, place: Source, line: int, names: Sequence[str]) -> Located | None:
        """Where the roles are, if these names are such a table's header."""
        at = self.located(names)
        key = self.key if self.key in at else "study"
        has_more = (at.keys() - {key}) & set(self.values) or (
            self.guesses_flags(at) and sum(map(bool, names)) > 1
        )
        if key not in at or not has_more:
            return None
        lowered = [name.lower() for name in names]
        if twice := [lowered[each] for each in chain(*at.values()) if lowered.count(lowered[each]) > 1]:
            raise InputError(f"{place}, line {line}: two columns are named '{twice[0]}'.")
        return at

    def refusal(self, place: Source, header: Sequence[str], where: str = "") -> NoHeader:
        labels = [role for role in self.values if role in ("captions", "concepts")] or self.values
        values = "' or '".join(map(self.columns.name_of, labels))
        return NoHeader(
            f"{place} has no header with the columns '{self.columns.name_of(self.key)}' and '{values}'"
            f"{where}. {has(header)} Give other names with `columns` in the job, or with --column."
        )


class Lines:
    """A file's lines. Whoever reads rows from them sets `in_row` to 0 after each."""

    def __init__(self, place: Source, file: IO[str]) -> None:
        self.place, self.file, self.in_row = place, file, 0

    def __iter__(self) -> Iterator[str]:
        total = 0
        for number, line in enumerate(iter(partial(self.file.readline, MAX_ROW + 1), ""), 1):
            total += (length := len(line))
            self.in_row += length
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


def open_binary(place: Source) -> Any:
    if isinstance(place, Held):
        return BytesIO(place.content)
    fs, path = locate(place)
    return fs.open(path, "rb", block_size=READ_AHEAD)


def cell_text(value: Any) -> str:
    """A typed cell as a text table would have it."""
    if isinstance(value, list):
        # The last ; shows that a comma in a lone name separates nothing.
        return ";".join(map(cell_text, value)) + ";" * (len(value) == 1 and "," in str(value[0]))
    if isinstance(value, float):
        # pandas turns whole numbers into floats where one is missing.
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, dict):
        raise TypeError("a struct stands where text should")
    return value.decode() if isinstance(value, bytes) else "" if value is None else str(value)


@contextmanager
def text_rows(place: Source, wanted: Wanted) -> Iterator[Rows]:
    """The header is the first line that has what is wanted."""
    with reading(str(place)), open_text(place) as file:
        lines = Lines(place, file)
        rest, head = iter(lines), []
        for line in islice(rest, HEADER_LINES):
            head.append(line)
            lines.in_row = 0
        first = next((line for line in head if line.strip()), "")
        bar = "|" if _PIPED.match(first) else "\t" if _ROCO.match(first) else ""
        if header := _find_header(place, head, wanted):
            yield Rows(
                header.names, header.names, header.at, _rows(lines, chain(head[header.line :], rest), header)
            )
        elif wanted.values == ("name",) and (named := _NAMED_CUI.match(first)):
            header = _Header(0, named[1], ["CUI", "Name"], {wanted.key: [0], "name": [1]})
            yield Rows([], header.names, header.at, _rows(lines, chain(head, rest), header))
        elif bar and (roles := [role for role in _bare_roles(head, bar) if role in wanted.values]):
            at: Located = {wanted.key: [0], **{role: [1] for role in roles}}
            yield Rows([], ["ID", "CUIs"], at, _bare_rows(lines, chain(head, rest), bar))
        elif "\0" in first:
            raise InputError(f"{place} is not UTF-8 text. Save it as UTF-8 and try again.")
        else:
            likeliest = max((names for _, _, names in _candidates(head[:5])), key=len, default=[])
            where = f" in its first {HEADER_LINES} lines, separated by commas, tabs or semicolons"
            raise wanted.refusal(place, likeliest, where)


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    at: Located


def _candidates(head: list[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Each line with each delimiter, and the names that they would give."""
    for number, line in enumerate(head, 1):
        for delimiter in f"{DELIMITERS}|":
            with suppress(csv.Error):
                fields = next(csv.reader([line], delimiter=delimiter), [])
                yield number, delimiter, [name.strip().strip('"').strip() for name in fields]


def _find_header(place: Source, head: list[str], wanted: Wanted) -> _Header | None:
    for number, delimiter, names in _candidates(head):
        if at := wanted.match(place, number, names):
            return _Header(number, delimiter, names, at)
    return None


def _rows(lines: Lines, body: Iterator[str], header: _Header) -> Iterator[Row]:
    width = max(index for index, name in enumerate(header.names) if name) + 1
    # Concepts in the last column may run on into further fields.
    spills = header.at.get("concepts") == [width - 1]
    reader = csv.reader(body, delimiter=header.delimiter, strict=True)
    place, below_header = lines.place, header.line + 1
    line = below_header
    try:
        for fields in reader:
            first, line, lines.in_row = line, below_header + reader.line_num, 0
            if len(fields) == width and fields[0].strip():
                yield first, fields
                continue
            if not "".join(fields).strip():
                continue
            # A bare ID is a row with an empty value. Any other lone field is a note, or badly separated.
            if len(fields) == 1 and not _BARE_ID.fullmatch(fields[0].strip()):
                raise InputError(f"{place}, line {first}: this row lacks the header's separator.")
            fields += [""] * (width - len(fields))
            if spills:
                fields[width - 1 :] = [";".join(filter(str.strip, fields[width - 1 :]))]
            elif "".join(fields[width:]).strip():
                raise InputError(
                    f"{place}, line {first}: {len(fields)} fields where the header has {width}. "
                    f"Put quotes around text that contains {header.delimiter!r}."
                )
            yield first, fields
    except csv.Error as error:
        cause = f"a field has more than {MAX_FIELD:,} characters" if "limit" in str(error) else error
        raise InputError(f"{place}, line {line}: {cause}. Is a quote left open, or not doubled?") from error


def _bare_roles(head: list[str], bar: str) -> list[Role]:
    values = " ".join(line.partition(bar)[2] for line in head).strip()
    if not values:
        return ["concepts", "captions"]
    return ["concepts" if _ONLY_CUIS.fullmatch(values) else "captions"]


def _bare_rows(lines: Lines, body: Iterator[str], bar: str) -> Iterator[Row]:
    """With no header. Nothing is quoted, and a caption may hold further bars."""
    for number, line in enumerate(body, 1):
        lines.in_row = 0
        if line.strip():
            key, found, value = line.rstrip("\r\n").partition(bar)
            if not found:
                name = "|" if bar == "|" else "tab"
                raise InputError(
                    f"{lines.place}, line {number}: this row lacks the {name} that the first has."
                )
            yield number, [key, value if bar == "|" else value.strip()]
