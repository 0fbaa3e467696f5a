"""Reads the challenge's two-column tables, as people really save them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Literal, NamedTuple

import fsspec

from raycap.errors import InputError
from raycap.files import Place, locate, reading

Task = Literal["concepts", "captions"]

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
HEADER_LINES = 20
DELIMITERS = ",\t;"
ID_HEADERS = ("id", "image_id")
_VALUE_HEADERS: dict[Task, tuple[str, ...]] = {
    "concepts": ("cuis", "cui"),
    "captions": ("caption", "captions"),
}
_BARE_ID = re.compile(r"\w[\w.-]*")
CUI = re.compile(r"C[0-9]+")


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    key: int
    value: int


def image_id(name: str) -> str:
    """An ID as given in a table or a file's name, without an image ending."""
    name = name.strip()
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_ENDINGS) else name


def read_captions(place: Place) -> dict[str, str]:
    return {key: value for _, key, value in _by_image(place, "captions")}


def read_concepts(place: Place) -> dict[str, list[str]]:
    """Each image's distinct CUIs in upper case, in the file's order."""
    table = {}
    for line, key, value in _by_image(place, "concepts"):
        cuis = [cui for cui in re.split(r"[;,\s]+", value.upper()) if cui]
        if wrong := next((cui for cui in cuis if not CUI.fullmatch(cui)), None):
            raise InputError(
                f"{place}, line {line}: '{wrong[:40]}' is not a CUI, which is C and then digits."
            )
        table[key] = list(dict.fromkeys(cuis))
    return table


def read_names(place: Place) -> dict[str, str]:
    """Each CUI's name."""
    rows = _rows(place, ("cui",), ("canonical name", "name"))
    return {cui.strip().upper(): name.strip() for _, cui, name in rows}


def tasks_in(place: Place) -> list[Task]:
    """The tasks that a table has a column for."""
    with reading(place), open_text(place) as file:
        head = list(islice(file, HEADER_LINES))
    header = _find_header(place, head, ID_HEADERS, [*chain(*_VALUE_HEADERS.values())])
    return [task for task, names in _VALUE_HEADERS.items() if set(names) & set(header.names)]


def open_text(place: Place) -> fsspec.core.OpenFile:
    fs, path = locate(place)
    return fsspec.core.OpenFile(fs, path, "rt", compression="infer", encoding="utf-8-sig", newline="")


def _by_image(place: Place, task: Task) -> Iterator[tuple[int, str, str]]:
    seen: dict[str, int] = {}
    for line, name, value in _rows(place, ID_HEADERS, _VALUE_HEADERS[task], spills=task == "concepts"):
        key = image_id(name)
        if not key:
            raise InputError(f"{place}, line {line}: the ID is empty.")
        if not key.isprintable():
            raise InputError(f"{place}, line {line}: the ID {key!r} holds an invisible character.")
        if seen.setdefault(key, line) != line:
            raise InputError(f"{place}, line {line}: the ID {key} is on line {seen[key]} already.")
        yield line, key, value


def _rows(
    place: Place, keys: Sequence[str], values: Sequence[str], spills: bool = False
) -> Iterator[tuple[int, str, str]]:
    """Yields (line, key, value). With `spills`, a last column may run on into further fields."""
    with reading(place), open_text(place) as file:
        head = list(islice(file, HEADER_LINES))
        header = _find_header(place, head, keys, values)
        width = max(index for index, name in enumerate(header.names) if name) + 1
        reader = csv.reader(chain(head[header.line :], file), delimiter=header.delimiter, strict=True)
        line = header.line + 1
        try:
            for fields in reader:
                first, line = line, header.line + reader.line_num + 1
                if not "".join(fields).strip():
                    continue
                # A bare ID is a row with an empty value. Any other lone field is a note, or badly separated.
                if len(fields) == 1 and not _BARE_ID.fullmatch(fields[0].strip()):
                    raise InputError(f"{place}, line {first}: this row lacks the header's separator.")
                fields += [""] * (width - len(fields))
                if spills and header.value == width - 1:
                    fields[header.value :] = [";".join(fields[header.value :])]
                elif "".join(fields[width:]).strip():
                    raise InputError(
                        f"{place}, line {first}: {len(fields)} fields where the header has {width}. "
                        f"Put quotes around text that contains {header.delimiter!r}."
                    )
                yield first, fields[header.key], fields[header.value]
        except csv.Error as error:
            raise InputError(
                f"{place}, line {line}: {error}. Is a quote left open, or not doubled?"
            ) from error


def _find_header(place: Place, head: list[str], keys: Sequence[str], values: Sequence[str]) -> _Header:
    for number, line in enumerate(head, 1):
        for delimiter in DELIMITERS:
            names = [name.strip().strip('"').strip().lower() for name in line.split(delimiter)]
            key, value = (
                [at for at, name in enumerate(names) if name in wanted] for wanted in (keys, values)
            )
            if key and value:
                if twice := next((names[at] for at in key + value if names.count(names[at]) > 1), None):
                    raise InputError(f"{place}, line {number}: two columns are named '{twice}'.")
                return _Header(number, delimiter, names, key[0], value[0])
    raise InputError(
        f"{place} has no header with the columns '{keys[0]}' and '{values[0]}' in its first {HEADER_LINES} "
        "lines. Columns may be separated by commas, tabs or semicolons."
    )
