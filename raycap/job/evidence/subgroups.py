"""Divides a split by a column's values, and scores each group."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raycap.corpus.corpus import Corpus
from raycap.corpus.extra.lookup import column_of, require_column
from raycap.corpus.tables.concept_cells import BLANK
from raycap.errors import InputError
from raycap.job.evidence.scored import Scored
from raycap.job.spec.schema import Job
from raycap.metrics.by_label import label_table
from raycap.metrics.operating_points import CURVES, auroc_intervals, operating_points
from raycap.metrics.scoring import interval_of, means

NOT_GIVEN = "(not given)"
FEWEST_PATIENTS = 10
MOST_GROUPS = 100

_MOST_NUMBERS = 20
_NUMBER = re.compile(r"(?:[<>]=? ?)?(-?[0-9]{1,9}(?:\.[0-9]+)?)\+?|([0-9]{1,3}) ?([DWMY])")
_YEARS = {"D": 1 / 365.25, "W": 7 / 365.25, "M": 1 / 12, "Y": 1.0}

Groups = dict[str, list[str]]
"""By value, the IDs that have it."""


class Subgroups(NamedTuple):
    split: str
    columns: dict[str, Groups]


def _divided_split(job: Job, corpus: Corpus) -> str | None:
    """The one that a job's `subgroups` divide: test, if it is scored, or else dev, or else valid."""
    scored = (name for name in ("test", "dev", "valid") if name in job.score_on and name in corpus.splits)
    return next(
        (name for name in scored if corpus.splits[name].concepts or corpus.splits[name].captions), None
    )


def require_subgroups(job: Job, corpus: Corpus) -> None:
    """Refuses a misspelt column at once. It reads no image."""
    if job.subgroups and (split := _divided_split(job, corpus)):
        for name in job.subgroups:
            require_column(corpus, split, name)


def subgroups_of(job: Job, corpus: Corpus) -> Subgroups | None:
    if not job.subgroups or not (split := _divided_split(job, corpus)):
        return None
    own = corpus.splits[split]
    labelled = {*(own.concepts or ()), *(own.captions or ())}
    ids = [key for key in own.ids if key in labelled]
    return Subgroups(
        split, {name: groups_of(name, column_of(corpus, split, name), ids) for name in job.subgroups}
    )


def groups_of(column: str, values: Mapping[str, str], ids: Sequence[str]) -> Groups:
    """Letter case does not matter. Ages, and any column of many numbers, go by quartile."""
    given = {key: " ".join(text.split()) for key in ids if (text := values.get(key, "")).lower() not in BLANK}
    numbers = {text: _number(text) for text in set(given.values())}
    is_age = re.search(r"(?i)(?:^|[\W_]|patient)age(?![a-z])", column)
    if None not in numbers.values() and len(numbers) > (4 if is_age else _MOST_NUMBERS):
        groups = _quartiles({key: numbers[text] or 0.0 for key, text in given.items()})
    else:
        groups = _by_text(given)
    if len(groups) > MOST_GROUPS:
        raise InputError(
            f"The column '{column}' has {len(groups):,} different values, and subgroups can have at most "
            f"{MOST_GROUPS}. Add a column that joins them into fewer."
        )
    if rest := [key for key in ids if key not in given]:
        groups.setdefault(NOT_GIVEN, []).extend(rest)
    return groups


def scores_of(subgroups: Subgroups, corpus: Corpus, tasks: Iterable[Scored]) -> dict[str, dict[str, Any]]:
    """The key `subgroups` of metrics.json. `tasks` are the submitted steps, on the divided split."""
    split, found = corpus.splits[subgroups.split], dict[str, dict[str, Any]]()
    known = dict((split.patients or {}).items())
    for column, groups in subgroups.columns.items():
        found[column] = {}
        for value, ids in groups.items():
            count = len({known.get(key) or row for row, key in enumerate(ids)})
            size = {"images": len(ids), "patients": count if known else None}
            found[column][value] = size | {"too_small": count < FEWEST_PATIENTS, "intervals": {}}
    for scored in tasks:
        place = {key: row for row, key in enumerate(scored.ids)}
        for column, groups in subgroups.columns.items():
            for value, ids in groups.items():
                if rows := [place[key] for key in ids if key in place]:
                    _add(found[column][value], scored.part(rows))
    return found


def _add(group: dict[str, Any], part: Scored) -> None:
    """A group that is too small has scores, but no intervals, which could not be trusted."""
    patients = np.arange(len(part.ids)) if part.patients is None else part.patients
    is_enough = patients.max() + 1 >= FEWEST_PATIENTS
    group |= means(part.scores)
    group["intervals"] |= {
        name: interval_of(name, each, patients) if is_enough else None for name, each in part.scores.items()
    }
    if part.has_labels and len({label for labels in part.gold for label in labels}) <= CURVES:
        table = label_table(part.predicted, part.gold, part.columns)
        ranked = auroc_intervals(part.columns or {}, part.gold, patients)
        group["labels"] = operating_points(part.predicted, part.gold, None, patients)
        for label, own in group["labels"].items():
            own["auroc"], intervals = table[label]["auroc"], own["intervals"] | {"auroc": ranked.get(label)}
            own["intervals"] = intervals if is_enough else dict.fromkeys(intervals)


def _number(text: str) -> float | None:
    """DICOM writes an age as 045Y or 006M, and an anonymiser the oldest as >89 or 90+."""
    if not (found := _NUMBER.fullmatch(text)):
        return None
    return float(found[1]) if found[1] else round(int(found[2]) * _YEARS[found[3]], 2)


def _quartiles(numbers: Mapping[str, float]) -> Groups:
    values = np.array(list(numbers.values()))
    bands = np.searchsorted(np.quantile(values, [0.25, 0.5, 0.75]), values)
    ids, groups = np.array(list(numbers), object), Groups()
    for band in np.unique(bands):
        ends = dict.fromkeys(f"{end:.10g}" for end in np.quantile(values[bands == band], [0, 1]))
        groups[" to ".join(ends)] = ids[bands == band].tolist()
    return groups


def _by_text(given: Mapping[str, str]) -> Groups:
    """In the commonest spelling of each, with the largest group first."""
    counts, groups = Counter(given.values()), defaultdict(list)
    usual = {text.casefold(): text for text in sorted(counts, key=lambda text: (counts[text], text))}
    for key, text in given.items():
        groups[usual[text.casefold()]].append(key)
    return dict(sorted(groups.items(), key=lambda each: (-len(each[1]), each[0])))
