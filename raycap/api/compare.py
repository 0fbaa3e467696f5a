"""A paired test of two runs, two steps or two submission files."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from raycap.corpus.tables.columns import Columns
from raycap.errors import InputError, suggest
from raycap.files import Place, address
from raycap.job.evidence.patients import SIZES
from raycap.job.finished_run import recorded_patients
from raycap.job.outputs import METRICS
from raycap.job.run_record import RUN, is_scored, read_scored
from raycap.job.workspace import store_of
from raycap.metrics.by_label import ranked_in
from raycap.metrics.intervals import patient_numbers
from raycap.metrics.paired import paired_test
from raycap.metrics.registry import (
    PROFILES,
    model_fields_of,
    needs_concept_names,
    needs_findings,
    of_labels_in,
    reported,
)
from raycap.metrics.submission_files import Marking
from raycap.progress import Progress
from raycap.steps.core.scoring import PER_IMAGE, per_image_scores
from raycap.steps.scoring.metric_settings import MODEL_PREFIX
from raycap.store.folder import Folder
from raycap.store.results import RECORD, Result


def compare(
    a: Place,
    b: Place | None = None,
    *,
    step_a: str | None = None,
    step_b: str | None = None,
    split: str | None = None,
    metrics: Sequence[str] | None = None,
    gold: Place | None = None,
    manual: Place | None = None,
    images: Place | None = None,
    names: Place | None = None,
    models: Mapping[str, Any] | None = None,
    device: str = "auto",
    page: Place | None = None,
    data: Place | None = None,
    columns: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Return what `raycap compare --json` prints. Each difference is B's score less A's.

    With `gold`, `a` and `b` are submission files. Without, they are run folders, and `b` defaults to `a`.
    `columns` names the gold table's, as in a job.
    `page` is an HTML file to write, with the images on which they differ most. For runs it needs their
    corpus, which is at `data` if it has moved.
    """
    if data and (gold or not page):
        raise InputError("--data is the corpus for the --page of two runs. For files, give --images.")
    if page and not str(page).lower().endswith((".html", ".htm")):
        raise InputError(f"--page names the file to write, such as compare.html, and not '{page}'.")
    if gold is None:
        if manual or images or names or models or columns:
            raise InputError("A run's stored scores are compared as they are. To score files, give --gold.")
        if b is None and not (step_a or step_b):
            raise InputError("Name a second run, or a step of this one with --step-a or --step-b.")
        outcome = _compare_runs(_Run.at(a), _Run.at(a if b is None else b), (step_a, step_b), split, metrics)
        if page:
            from raycap.report.gather.comparison import page_of_runs

            outcome["page"] = _write(page, page_of_runs(outcome, data, Progress(progress)))
        return outcome
    if b is None or step_a or step_b or split:
        raise InputError("With --gold, name two submission files, and no step or split.")
    marking = Marking(gold, manual, metrics, images, names, models or {}, device, _columns(columns or {}))
    first, second = marking.score([a, b], Progress(progress))
    patients = marking.patients(a)
    outcome = {
        "a": str(a),
        "b": str(b),
        "metrics": {name: paired_test(first[name], second[name], patients) for name in first},
    }
    if page:
        from raycap.report.gather.comparison import page_of_files

        outcome["page"] = _write(page, page_of_files(outcome, marking, [first, second]))
    return outcome


def _columns(given: Mapping[str, Any]) -> Columns:
    try:
        return Columns.model_validate(dict(given))
    except ValidationError as error:
        raise InputError(f"columns.{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None


def _write(page: Place, content: bytes) -> str:
    folder, _, name = (place := address(page)).rpartition("/")
    Folder(f"{folder}/").write(name, content)
    return place


class _Scored(NamedTuple):
    identity: dict[str, Any]
    ids: list[str]
    """Sorted."""
    scores: dict[str, np.ndarray]
    ranked: list[str]
    """The labels that its AUROC is averaged over."""

    def measure(self, name: str) -> Any:
        """Whatever sets a metric's scale."""
        fields = model_fields_of([name])
        return (
            [self.identity["models"].get(MODEL_PREFIX + field) for field in fields],
            "bertscore_open" in fields and self.identity["settings"].get("metric_models", {}),
            self.identity.get("code", {}).get(name),
            (needs_concept_names([name]) or needs_findings([name])) and self.identity.get("corpus"),
            name == "f1_secondary" and self.identity["manual"],
            any(each.ranks for each in of_labels_in([name])) and self.ranked,
        )


class _Run(NamedTuple):
    folder: Folder
    store: Folder
    record: dict[str, Any]
    metrics: dict[str, Any]

    @classmethod
    def at(cls, place: Place) -> "_Run":
        folder = Folder(place)
        if folder.is_file:
            raise InputError(f"{place} is a file. To compare submission files, give --gold.")
        if not (is_scored(folder) and folder.exists(METRICS)):
            raise InputError(f"{place} is not a finished run: it has no {RUN} or no {METRICS}.")
        record = read_scored(folder)
        return cls(folder, store_of(folder, record["job"]), record, folder.read_record(METRICS))

    def splits(self, step: str) -> dict[str, Any]:
        if step not in (scored := self.metrics["steps"]):
            raise InputError(f"{self.folder.address} has no scores of '{step}'. {suggest(step, scored)}")
        return dict(scored[step])

    def task(self, step: str) -> str:
        return "concepts" if any("f1" in scores for scores in self.splits(step).values()) else "captions"

    def scored(self, step: str, split: str) -> _Scored:
        result = Result(f"{self.store.address}/{self.record['steps'][f'{step}:score']['rows'][split]}")
        if not (result.record() and result.exists(PER_IMAGE)):
            raise InputError(f"{result.address} is gone, and held the scores of '{step}'. Run the job again.")
        ids, columns = per_image_scores(result)
        order = sorted(range(len(ids)), key=ids.__getitem__)
        return _Scored(
            result.read_record(RECORD)["identity"],
            sorted(ids),
            {name: scores[order] for name, scores in columns.items()},
            ranked_in(result.facts.get("labels", {})),
        )


def _compare_runs(
    a: _Run, b: _Run, chosen: tuple[str | None, str | None], split: str | None, wanted: Sequence[str] | None
) -> dict[str, Any]:
    pairs = _pairs(a, b, chosen)
    shared = [
        name
        for name in ("test", "dev", "valid")
        if all(name in a.splits(first) and name in b.splits(second) for first, second in pairs.values())
    ]
    if not shared or (split and split not in shared):
        raise InputError(f"The splits on which both sides were scored are: {', '.join(shared) or 'none'}.")
    split = split or shared[0]
    tests, left_out = {}, []
    # A run that has recorded its patients goes first, which saves opening the corpus.
    sides = sorted((a, b), key=lambda run: SIZES not in run.metrics)
    recorded = (recorded_patients(run.folder, run.record, [split]) for run in sides)
    known = next((each.get(split, {}) for each in recorded if each is not None), None)
    for task, (step_a, step_b) in pairs.items():
        first, second = a.scored(step_a, split), b.scored(step_b, split)
        if first.identity["labels"] != second.identity["labels"]:
            raise InputError(f"The runs were scored on different images or {task} in the {split} split.")
        patients = patient_numbers(map((known or {}).get, first.ids))
        for name in dict.fromkeys([*first.scores, *second.scores]):
            if name in first.scores and name in second.scores and first.measure(name) == second.measure(name):
                tests[name] = first.scores[name], second.scores[name], patients
            else:
                left_out.append(name)
    names = [
        name for given in wanted or tests for name in (reported([given]) if given in PROFILES else [given])
    ]
    if lacking := [name for name in names if name not in tests]:
        raise InputError(
            f"The sides were not both scored by the same '{lacking[0]}'. {suggest(lacking[0], tests)}"
        )
    return {
        "a": a.folder.address,
        "b": b.folder.address,
        "steps": {task: list(pair) for task, pair in pairs.items()},
        "split": split,
        "unit": "study" if "study_depth" in a.record else "image",
        "patients_lost": known is None,
        "metrics": {name: paired_test(*tests[name]) for name in names},
        "left_out": [] if wanted else left_out,
        "chosen_on_split": [
            step
            for pair in pairs.values()
            for run, step in zip((a, b), pair, strict=True)
            if split in run.metrics.get("chosen_on", {}).get(step, ())
        ],
        "uses_gold": [
            step
            for pair in pairs.values()
            for run, step in zip((a, b), pair, strict=True)
            if step in run.metrics.get("uses_gold", ())
        ],
    }


def _pairs(a: _Run, b: _Run, chosen: tuple[str | None, str | None]) -> dict[str, tuple[str, str]]:
    """By task, the step of each side: the one that is named, or else the submitted one."""
    first, second = (
        {run.task(step): step} if step else run.metrics["submitted"]
        for run, step in zip((a, b), chosen, strict=True)
    )
    if not (pairs := {task: (first[task], second[task]) for task in first if task in second}):
        held = (" and ".join(side) or "no predictions" for side in (first, second))
        raise InputError("There is nothing to compare: A has {}, and B has {}.".format(*held))
    return pairs
