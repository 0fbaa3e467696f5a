"""The images that a page lets its reader search and open, and which of them fit into it.

The page's script draws them from JSON. An image is a row with its texts and scores, and some rows have a
picture too. Both are handed out in one order, which begins with what a reader looks at first.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import Corpus
from raycap.report.render.glossary import label_of
from raycap.report.render.modalities import modalities
from raycap.report.render.pictures import Picture, pictures_of

_USUAL_PICTURES = 400
_SIDE = 512
_BYTES_A_PICTURE = 27_000
_ROW_BYTES = 8_000_000
_LINK_BYTES = 6
_CHARACTERS = 2_000
_VIEWS = 8
_LEADS = 25

Key = tuple[str, str]
"""A split and an ID."""
Row = dict[str, Any]


class Judged(NamedTuple):
    """One task on one split. A run has one side, and a comparison two."""

    task: str
    split: str
    metric: str | None
    gold: Mapping[str, Any] | None
    predicted: Sequence[Mapping[str, Any]]
    scores: Sequence[Mapping[str, float]]

    def rankings(self) -> list[list[str]]:
        """The lowest first, and the highest first: by the score, or by the second side's lead."""
        if not self.scores:
            return [list(self.predicted[0])]
        first, *second = self.scores
        values = {key: second[0][key] - score if second else score for key, score in first.items()}
        ranked = sorted(
            (key for key, value in values.items() if math.isfinite(value)), key=values.__getitem__
        )
        return [ranked, ranked[::-1]]


@dataclass
class Gallery:
    total: int
    """How many images have predictions."""
    tasks: dict[str, str | None]
    """Each with the metric that its scores are of."""
    sides: Sequence[str]
    rows: dict[Key, Row] = field(default_factory=dict)
    pictures: list[Picture] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    other_splits: list[str] = field(default_factory=list)
    """The corpus's splits that have no image here."""

    def __post_init__(self) -> None:
        self._places: dict[Key, int] = {}

    @property
    def pictured(self) -> list[Key]:
        return [key for key, row in self.rows.items() if "pictures" in row]

    def distinct(self, part: str) -> list[str]:
        return [value for value, _ in Counter(row[part] for row in self.rows.values()).most_common()]

    def add(self, key: Key, row: Row) -> None:
        self._places[key], self.rows[key] = len(self.rows), row

    def places(self, split: str, ids: Iterable[str]) -> str:
        """Those of these images that the page holds, as the script finds them."""
        return " ".join(str(self._places[split, key]) for key in ids if (split, key) in self._places)

    def embed(self, picture: Picture) -> int:
        self.pictures.append(picture)
        return len(self.pictures) - 1

    def json(self) -> Markup:
        labels = {task: metric and label_of(metric) for task, metric in self.tasks.items()}
        parts = {"tasks": labels, "sides": self.sides, "names": self.names, "pictures": self.pictures}
        return _json(parts | {"rows": list(self.rows.values())})


def _json(value: Any) -> Markup:
    return htmlsafe_json_dumps(value, separators=(",", ":"), allow_nan=False)


def clipped(text: str, length: int = _CHARACTERS) -> str:
    return text if len(text) <= length else f"{text[: length - 1].rstrip()}…"


def gallery_of(
    corpus: Corpus,
    judged: Sequence[Judged],
    sides: Sequence[str],
    leads: Sequence[Sequence[Sequence[Key]]] = (),
    rejects: Mapping[Key, str] | None = None,
    pinned: Iterable[str] = (),
    pictures: int = _USUAL_PICTURES,
) -> Gallery:
    """`leads` has, for each table of mistakes, the images of each of its entries. `pinned` IDs go first."""
    rejects, wanted = rejects or {}, set(pinned)
    keys = list(dict.fromkeys((each.split, key) for each in judged for key in each.predicted[0]))
    rankings = [
        [(each.split, key) for key in ranking if (each.split, key) not in rejects]
        for each in judged
        for ranking in each.rankings()
    ]
    first = [key for key in keys if key[1] in wanted]
    turns = _in_turns([*rankings, *(_in_turns(table[:_LEADS]) for table in leads)])
    links = Counter(key for table in leads for entry in table for key in entry)
    tasks = {each.task: None for each in judged} | {each.task: each.metric for each in judged if each.metric}
    gallery, room, row_of = Gallery(len(keys), tasks, sides), _ROW_BYTES, _row_maker(corpus, judged, rejects)
    for key in dict.fromkeys(chain(first, turns, keys)):
        row = row_of(key)
        if (room := room - len(_json(row)) - _LINK_BYTES * links[key]) < 0:
            break
        gallery.add(key, row)
    gallery.other_splits = [name for name in corpus.splits if all(each.split != name for each in judged)]
    used = {
        label
        for row in gallery.rows.values()
        if (result := row.get("concepts"))
        for label in chain(result["gold"] or (), *result["predicted"])
    }
    gallery.names = {label: clipped(corpus.names[label], 120) for label in sorted(used & corpus.names.keys())}
    if any(split.files for split in corpus.splits.values()):
        _add_pictures(gallery, corpus, max(pictures, len(first)))
    return gallery


def _in_turns(lists: Iterable[Iterable[Key]]) -> Iterator[Key]:
    return filter(None, chain.from_iterable(zip_longest(*lists)))


def _row_maker(corpus: Corpus, judged: Sequence[Judged], rejects: Mapping[Key, str]) -> Callable[[Key], Row]:
    def shown(value: Any) -> Any:
        return clipped(value) if isinstance(value, str) else value

    def row_of(key: Key) -> Row:
        split, name = key
        row: Row = {"id": clipped(name, 300), "split": split}
        row["modality"] = modalities(corpus.splits[split], [name])[0]
        if key in rejects:
            row["rejected"] = clipped(rejects[key], 200)
        for each in judged:
            if each.split == split and name in each.predicted[0]:
                scores = (side.get(name, math.nan) for side in each.scores)
                row[each.task] = {
                    "gold": shown((each.gold or {}).get(name)),
                    "predicted": [shown(side[name]) for side in each.predicted],
                    "scores": [round(score, 4) if math.isfinite(score) else None for score in scores],
                }
        return row

    return row_of


def _files_of(corpus: Corpus, key: Key) -> Sequence[ImageFile | None]:
    split = corpus.splits[key[0]]
    return (split.views or {}).get(key[1], ())[:_VIEWS] or [split.files.get(key[1])]


def _add_pictures(gallery: Gallery, corpus: Corpus, most: int) -> None:
    """Only the files of the first rows are read. A study has all of its pictures or none."""
    files, count = {}, 0
    for key in islice(gallery.rows, most):
        if count < most:
            files[key] = _files_of(corpus, key)
            count += len(files[key])
    drawn = pictures_of(corpus.fs, chain(*files.values()), _SIDE)
    room = _BYTES_A_PICTURE * max(most, _USUAL_PICTURES)
    for key, own in files.items():
        if (room := room - sum(len(drawn[file].source) for file in own)) < 0:
            break
        gallery.rows[key]["pictures"] = [gallery.embed(drawn[file]) for file in own]
