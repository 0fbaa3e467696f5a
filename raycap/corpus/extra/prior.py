"""Finds each study's prior: the last report of the same patient from before it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import takewhile
from typing import NamedTuple

from raycap.corpus.corpus import Corpus
from raycap.corpus.extra.dates import Dates, Moment
from raycap.corpus.extra.lookup import column_names, column_of, columns_of
from raycap.corpus.extra.tables import plain
from raycap.corpus.patients.identifiers import digests_of
from raycap.corpus.tables.columns import Columns, study_column
from raycap.corpus.tables.concept_cells import is_blank
from raycap.corpus.tables.sections import Sections
from raycap.errors import InputError

_IN_ORDER = ("train", "valid", "dev", "test")
"""A split reads its own reports and those of the splits before it, so no held-out report reaches training."""
_DATES = ("studydatetime", "studydate", "examdatetime", "examdate", "examinationdate", "datetime", "date")
_ONE_VISIT = timedelta(hours=12)
"""The images of one study may have different times. Within so long, the same report is the same study's."""


class _Row(NamedTuple):
    id: str | None
    """None for a row as its table has it, whose images need not be there."""
    patient: str
    """Its digests, with spaces between them."""
    report: str
    date: str
    clock: str
    study: str


class _Names(NamedTuple):
    """The columns, or the DICOM keywords, of a `_Row`'s last three fields."""

    date: str
    clock: str | None
    study: str | None


def priors_of(corpus: Corpus, split: str) -> dict[str, str]:
    """A study with no date or no patient has no prior, and is no other's."""
    if not corpus.split(split).patients:
        raise InputError(f"{corpus.address} names no patients. Name their column in `columns.group`.")
    earlier = [name for name in takewhile(split.__ne__, _IN_ORDER) if name in corpus.splits]
    columns = columns_of(corpus)
    names = _names(column_names(corpus, split), columns)
    own = list(_rows(corpus, split, names, columns))
    rows = own + [row for name in earlier for row in _rows(corpus, name, names, columns)]
    rows += _rows_of_tables(corpus, split, names, columns) if len(corpus.splits) == 1 else []
    own, rows = ([row for row in each if not is_blank(row.date)] for each in (own, rows))
    dates = Dates(names.date, (row.date for row in rows))
    moments = {row: dates.moment(row.date, row.clock) for row in rows}
    of_patient = defaultdict(list)
    for row in rows:
        for digest in row.patient.split() if row.report else ():
            of_patient[digest].append(row)
    found = {}
    for row in own:
        history = {other for digest in row.patient.split() for other in of_patient[digest]}
        if row.id is not None and (report := _last_before(row, history, moments)):
            found[row.id] = report
    return found


def _last_before(row: _Row, history: set[_Row], moments: Mapping[_Row, Moment]) -> str:
    now = moments[row]
    pictured = {moments[each] for each in history if each.id is not None}

    def is_earlier(other: _Row) -> bool:
        if other.id is None and moments[other] in pictured:
            return False
        is_copy = other.report == row.report and now.start - moments[other].start < _ONE_VISIT
        return moments[other].is_before(now) and not is_copy and not (row.study and other.study == row.study)

    return max(
        ((moments[each].start, each.report) for each in history if is_earlier(each)), default=(now, "")
    )[1]


def _names(header: Sequence[str], columns: Columns) -> _Names:
    spelled, study = {plain(name): name for name in header}, columns.study or study_column(header)
    date = columns.date or next((spelled[name] for name in _DATES if name in spelled), None)
    if date is None:
        return _Names("StudyDate", "StudyTime", study or "StudyInstanceUID")
    clock = plain(date).replace("date", "time")
    return _Names(date, spelled.get(clock) if clock != plain(date) else None, study)


def _rows(corpus: Corpus, split: str, names: _Names, columns: Columns) -> Iterator[_Row]:
    own, header = corpus.split(split), column_names(corpus, split)
    try:
        dates = column_of(corpus, split, names.date)
    except InputError as error:
        raise InputError(f"{error} Name the column of the studies' dates in `columns.date`.") from None
    clocks, studies = (_if_there(corpus, split, name) for name in names[1:])
    parts = _report_columns(header, columns)
    reports: Mapping[str, str] = own.captions or {}
    if not reports and parts:
        cells = [column_of(corpus, split, name) for name in parts]
        reports = {key: _report([each.get(key, "") for each in cells], parts, columns) for key in dates}
    elif not reports and len(corpus.splits) == 1:
        raise InputError(
            f"{corpus.address} has no reports. Add a column of the earlier ones, or a column `prior`."
        )
    for key, patient in (own.patients or {}).items():
        if key in dates:
            report = " ".join(reports.get(key, "").split())
            # A study whose images differ has all their values.
            date, clock = (each.get(key, "").partition("; ")[0] for each in (dates, clocks))
            yield _Row(key, patient, report, date, clock, studies.get(key, ""))


def _rows_of_tables(corpus: Corpus, split: str, names: _Names, columns: Columns) -> Iterator[_Row]:
    """New images come with a table, in which the earlier studies' rows need have no images."""
    parts = _report_columns(header := column_names(corpus, split), columns)
    if not parts or (at := columns.among(header, ["patient"]).get("patient")) is None:
        return
    for tables in corpus.tables:
        for row in tables.rows(split, corpus.split(split), [header[at], *parts, *filter(None, names)]):
            date, clock, study = (row.get(name or "", "") for name in names)
            if date and header[at] in row:
                report = _report([row.get(name, "") for name in parts], parts, columns)
                yield _Row(None, digests_of([("column", row[header[at]])]), report, date, clock, study)


def _report_columns(header: Sequence[str], columns: Columns) -> list[str]:
    return [header[at] for at in columns.located(header, ["captions"]).get("captions", ())]


def _if_there(corpus: Corpus, split: str, name: str | None) -> dict[str, str]:
    try:
        return column_of(corpus, split, name) if name else {}
    except InputError:
        return {}


def _report(cells: Sequence[str], parts: Sequence[str], columns: Columns) -> str:
    """As a corpus makes a caption of these columns."""
    whole = " ".join(cells)
    is_cut = columns.sections and not columns.are_sections(parts)
    return " ".join((Sections(columns.sections or ()).of(whole) if is_cut else whole).split())
