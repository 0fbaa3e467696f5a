"""Scores submission files against a gold table, in this process."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import ValidationError

from raycap.corpus.columnar.column import Column
from raycap.corpus.columnar.unknown import unknown_in
from raycap.corpus.corpus import Corpus, load_image
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.layouts.discover import NEW, open_images
from raycap.corpus.layouts.labels.table_set import Labels
from raycap.corpus.layouts.studies.grouping import lifted
from raycap.corpus.patients.identifiers import key_of, spelled
from raycap.corpus.tables.columns import USUAL, Columns
from raycap.corpus.tables.concept_cells import has_names, spell_alike
from raycap.corpus.tables.labels import (
    Task,
    image_id,
    read_names,
    read_table,
    require_columns,
    table_of,
    tasks_in,
)
from raycap.corpus.tables.rows import NoHeader
from raycap.errors import InputError, sample, suggest
from raycap.files import Place
from raycap.metrics import registry
from raycap.metrics.findings.labels import findings_among
from raycap.metrics.intervals import patient_numbers
from raycap.metrics.panel import Panel, PanelRecipe
from raycap.metrics.scoring import label_metrics, metrics_for, per_image, require_metrics, require_same_ids
from raycap.metrics.settings import MetricModels
from raycap.plugins.loading import read_anew
from raycap.pretrained import resolve
from raycap.progress import Progress

Scores = dict[str, np.ndarray]

_PAIRS_AT_ONCE = 256
_SUBMITTED = (["id", "cuis"], ["id", "labels"], ["id", "caption"])
# In a submission, an empty cell predicts nothing, whatever the other rows hold.
_PREDICTED = Columns(blank="negative")


@dataclass(frozen=True)
class Marking:
    """How submissions are scored."""

    gold: Place
    manual: Place | None = None
    metrics: Sequence[str] | None = None
    """Names and profiles. By default, the official metrics that need no model."""
    images: Place | None = None
    names: Place | None = None
    """The table of the concepts' names."""
    models: Mapping[str, Any] = field(default_factory=dict)
    device: str = "auto"
    columns: Columns = USUAL
    """Those of the gold table alone."""

    def score(self, submissions: Sequence[Place], progress: Progress) -> list[Scores]:
        """Each submission's scores for each image, in the gold table's order."""
        read_anew()
        task = self._task(submissions)
        names = self._names(task)
        gold = _read(self.gold, task, progress, self.columns)
        if not (truth := dict(gold.items())):
            raise InputError(f"{self.gold} has no rows" + " with a known label" * bool(gold.ids) + ".")
        unlabelled = set(gold.lacking())
        tables = [
            {key: row for key, row in read_labels(place, task, progress).items() if key not in unlabelled}
            for place in submissions
        ]
        for table in tables:
            require_same_ids(table, truth)
        if task == "concepts":
            manual = read_labels(self.manual, task, progress) if self.manual else None
            if has_names(truth.values()):
                unknown = [sorted(each) for each in map(unknown_in, truth.values()) if each]
                spell_alike([*truth.values(), *unknown, *(row for table in tables for row in table.values())])
                progress.warn(_of_unmatched(truth, tables))
                names += [] if self.metrics else label_metrics(has_scores=False)
            return [per_image(names, table, truth, manual) for table in tables]
        images = self._images(truth) if registry.needs_images(names) else None
        panel = self._panel(names, list(truth.values()))
        return [_score_captions(panel, table, truth, images, progress) for table in tables]

    def patients(self, submission: Place) -> np.ndarray | None:
        """A number for the patient of each of the `score`s, if a column of the gold names some twice."""
        try:
            table = read_table(self.gold, ("patient",), self.columns.widened(), ("study",))
        except NoHeader:
            return None
        found = dict(table.values["patient"].items())
        if studies := table.values.get("study"):
            found = dict(zip(map(image_id, studies.values()), found.values(), strict=True)) | found
        gold = read_labels(self.gold, self._task([submission]), Progress(False), self.columns)
        names = [(name := spelled(found.get(key, ""))) and key_of(name) for key in gold]
        # One name for all is an anonymiser's.
        return patient_numbers(names) if len(set(names)) > 1 else None

    def _task(self, submissions: Sequence[Place]) -> Task:
        require_columns(self.gold, self.columns)
        in_gold = tasks_in(self.gold, self.columns)
        shared = set(in_gold)
        for place in submissions:
            shared &= set(held := tasks_in(place))
            if len(shared) != 1:
                raise InputError(
                    f"{self.gold} holds {' and '.join(in_gold)}, and {place} holds {' and '.join(held)}. "
                    "They must have exactly one of the two in common."
                )
        if self.manual and shared != {"concepts"}:
            raise InputError("--manual is for concepts, and these are captions.")
        return shared.pop()

    def _names(self, task: Task) -> list[str]:
        official = [name for name in metrics_for(task, bool(self.manual)) if registry.METRICS[name].official]
        profiles = registry.PROFILES | ({"official": tuple(official)} if task == "concepts" else {})
        names = [name for given in self.metrics or official for name in profiles.get(given, [given])]
        require_metrics(names, task, bool(self.manual))
        if ranking := [each.name for each in registry.of_labels_in(names) if each.ranks]:
            raise InputError(
                f"{ranking[0]} needs each label's score, which a submission lacks. A run reports it, also "
                "for a table of your own scores that its step `import_scores` reads."
            )
        return names if task == "concepts" else registry.reported(names)

    def _images(self, truth: Mapping[str, str]) -> Corpus:
        if self.images is None:
            raise InputError("Similarity needs the images. Name their folder with --images.")
        images = open_images(self.images, truth)
        if missing := [key for key in truth if key not in images.splits[NEW].files]:
            raise InputError(f"{self.images} lacks {len(missing):,} images of the gold: {sample(missing)}.")
        return images

    def _panel(self, names: list[str], references: list[str]) -> Panel:
        try:
            models = MetricModels.model_validate(dict(self.models))
        except ValidationError as error:
            first = error.errors()[0]
            name = first["loc"][0] if first["loc"] else first["ctx"]["field"]
            raise InputError(f"--model {name}: {first['msg']}") from None
        registry.require_caption_metrics(names, models)
        if self.device not in (devices := ("auto", "cpu", "cuda")):
            raise InputError(f"There is no device '{self.device}'. {suggest(self.device, devices)}")
        named = read_names(self.names) if self.names else {}
        concepts = list(named.values())
        if registry.needs_concept_names(names) and not concepts:
            raise InputError("name_f1 needs the concepts' names. Give their table with --names.")
        recipe = PanelRecipe(
            names,
            {key: resolve(name) for key, name in registry.models_for(names, models).items()},
            models.bertscore_open_layer,
            references,
            concepts,
            self._findings(named) if registry.needs_findings(names) else (),
        )
        if not registry.needs_models(names):
            return recipe()
        import torch

        from raycap.models.devices import Device

        gpu = self.device != "cpu" and torch.cuda.is_available()
        if self.device == "cuda" and not gpu:
            raise InputError("PyTorch sees no GPU. Use --device cpu.")
        return recipe(Device.choose(gpu, "fp32"))

    def _findings(self, named: Mapping[str, str]) -> list[str]:
        """Among the labels that `names` has, or else among those of the gold table."""
        if not named and "concepts" in tasks_in(self.gold, self.columns):
            labels = read_labels(self.gold, "concepts", Progress(False), self.columns).values()
            named = {label: label for each in labels for label in each}
        if not (findings := findings_among(named)):
            raise InputError(
                "findings_f1 needs labels that are findings. Give them in a column Labels of the gold table, "
                "or give a table of concepts' names with --names."
            )
        return findings


def read_labels(
    place: Place, task: Task, progress: Progress, columns: Columns = _PREDICTED
) -> dict[str, Any]:
    return dict(_read(place, task, progress, columns).items())


def _read(place: Place, task: Task, progress: Progress, columns: Columns) -> Column[Any]:
    """Says what it read, unless that is a submission's two columns."""
    table = table_of(place, task, columns)
    is_by_study = table.is_by_study or bool(columns.study)
    keys = table.read["study" if is_by_study else "id"]
    if [name.lower() for name in table.origin.header] not in _SUBMITTED:
        progress.say(
            f"Note: {place} has its IDs in {keys[0]}, and its {task} in {sample(table.read[task], 40)}."
        )
    for note in table.notes:
        progress.say(f"Note: {note}")
    (labels := Labels()).add(table)
    return (lifted(labels) if is_by_study else labels).values[task]


def _of_unmatched(gold: Mapping[str, Any], tables: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    true = {label for labels in gold.values() for label in labels}
    predicted = {label for table in tables for labels in table.values() for label in labels}
    if missed := sorted(true - predicted):
        yield (
            f"These labels of the gold are never predicted, and count as missed: {sample(missed, 20)}. If "
            "one is a column that holds no finding, name the others with --column concepts=A,B."
        )


def _score_captions(
    panel: Panel,
    captions: Mapping[str, str],
    gold: Mapping[str, str],
    images: Corpus | None,
    progress: Progress,
) -> Scores:
    ids, parts, size = list(gold), [], panel.image_size
    with progress.meter("scoring", len(ids)) as meter:
        for start in range(0, len(ids), _PAIRS_AT_ONCE):
            keys = ids[start : start + _PAIRS_AT_ONCE]
            pixels = np.stack([_image(images, key, size) for key in keys]) if images and size else None
            parts.append(panel([captions[key] for key in keys], [gold[key] for key in keys], pixels))
            meter.update(start + len(keys))
    pooled = {
        each.name: each.shares([captions[key] for key in ids], [*gold.values()]) for each in panel.pooled
    }
    return {name: np.concatenate([part[name] for part in parts]) for name in panel.names} | pooled


def _image(images: Corpus, key: str, size: int) -> np.ndarray:
    file = images.splits[NEW].files[key]
    try:
        return load_image(images.fs, file, size)
    except Unreadable as reason:
        raise InputError(f"Cannot read {file.shown(images.fs)}: {reason}.") from None
