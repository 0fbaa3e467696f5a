"""Reads when studies were made, as tables and DICOM headers write it."""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

from raycap.corpus.tables.concept_cells import is_blank
from raycap.errors import InputError

_YEAR_FIRST = re.compile(r"([12]\d{3})(?:[-/.](\d\d?)[-/.](\d\d?)|(\d\d)(\d\d)(?:\.0)?)(?:[T ]?(.+))?")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})(?:,? (.+))?")
_COUNT = re.compile(r"(-?\d{1,5})(?:\.0)?")
_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::(\d\d)(?:\.\d*)?)? ?([AP]M)?", re.IGNORECASE)
_DIGITS = re.compile(r"(\d{1,6})(\.\d*)?")
_ADVICE = "Write dates as 2024-01-31, or as 2024-01-31 14:05."


class Moment(NamedTuple):
    day: date
    clock: time | None

    def is_before(self, other: "Moment") -> bool:
        """Within one day, only if both have a time."""
        if self.day != other.day:
            return self.day < other.day
        return self.clock is not None and other.clock is not None and self.clock < other.clock

    @property
    def start(self) -> datetime:
        return datetime.combine(self.day, self.clock or time())


class Dates:
    """Reads the cells of one column. Whether 1/2/2024 is in January follows from all of them."""

    def __init__(self, column: str, cells: Iterable[str]) -> None:
        self.column = column
        found = [match for cell in set(cells) if (match := _YEAR_LAST.fullmatch(cell))]
        self.day_first = any(int(each[1]) > 12 or each[2] == "." for each in found)
        month_first = any(int(each[3]) > 12 for each in found)
        if found and self.day_first == month_first:
            example = min(each[0] for each in found)
            raise InputError(
                f"In the column {column}, '{example}' may have the day or the month first. {_ADVICE}"
            )

    def moment(self, cell: str, clock: str = "") -> Moment:
        """`clock` is from a column of times. A whole number counts days or visits."""
        try:
            if match := _COUNT.fullmatch(cell):
                return Moment(date(2000, 1, 1) + timedelta(int(match[1])), _clock(clock))
            if re.search(r":\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)$", cell):
                moment = datetime.fromisoformat(cell).astimezone(UTC)
                return Moment(moment.date(), moment.time())
            if match := _YEAR_FIRST.fullmatch(cell):
                year, month, day = (int(part) for part in match.groups()[:5] if part)
                return Moment(date(year, month, day), _clock(clock or match[6] or ""))
            if match := _YEAR_LAST.fullmatch(cell):
                day, month = map(int, match.group(1, 3) if self.day_first else match.group(3, 1))
                return Moment(date(int(match[4]), month, day), _clock(clock or match[5] or ""))
        except ValueError:
            pass
        raise InputError(
            f"The column {self.column} has '{f'{cell} {clock}'.strip()}', which is no date. {_ADVICE}"
        )


def _clock(text: str) -> time | None:
    """Midnight is what programs write for a date that has no time."""
    if is_blank(text):
        return None
    if match := _CLOCK.fullmatch(text):
        hour, minute, second = (int(part or 0) for part in match.groups()[:3])
        hour = hour % 12 + 12 * (match[4].upper() == "PM") if match[4] else hour
    elif match := _DIGITS.fullmatch(text):
        # A table that took HHMMSS for a number has lost its first zeros. 1405 may be that, or HHMM.
        if len(match[1]) < 5 and not match[2]:
            return None
        hour, minute, second = (int(match[1].zfill(6)[at : at + 2]) for at in (0, 2, 4))
    else:
        raise ValueError(text)
    return time(hour, minute, second) if hour or minute or second else None
