"""What the user should know of a job before it trains, and of its scores and submission afterwards."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from raycap.corpus.checks.findings import of_shared_patients, shared_ids
from raycap.corpus.corpus import Corpus
from raycap.corpus.extra.study_text import PRIOR
from raycap.corpus.extra.tables import plain
from raycap.corpus.submissions import FALLBACK_CAPTION, is_formula
from raycap.errors import sample
from raycap.job.controls import SWEEP
from raycap.job.evidence.patients import units_of
from raycap.job.fingerprints import Fingerprints
from raycap.job.graph import Graph
from raycap.job.label_cautions import of_labels
from raycap.job.rejects import rejects_of
from raycap.job.spec.schema import Job
from raycap.steps.core.training import TrainingStep, cut_warnings


def of_scores(job: Job, graph: Graph, prints: Fingerprints, metrics: Mapping[str, Any]) -> list[str]:
    """Every reason to doubt a finished run's scores. None quotes an ID, so they may be shown to anyone."""
    return [
        *of_splits(prints.corpus, job),
        *_of_copies(job, graph, prints),
        *of_job(graph, job.train_on == "all"),
        *of_training(graph),
        *of_labels(graph, prints.corpus),
        *of_rows(graph),
        *of_metrics(metrics),
    ]


def _pairs(corpus: Corpus, job: Job) -> Iterator[tuple[str, str]]:
    """Each scored split, after each one that it should share nothing with."""
    for first, second in combinations(filter(corpus.splits.get, ("train", "valid", "dev", "test")), 2):
        is_within_train, scored = job.train_on == "all" and first != "train", corpus.splits[second]
        if second in job.score_on and (scored.concepts or scored.captions) and not is_within_train:
            yield first, second


def _of_copies(job: Job, graph: Graph, prints: Fingerprints) -> Iterator[str]:
    rejects = rejects_of(graph.nodes.values())
    for first, second in _pairs(prints.corpus, job):
        if copies := sum((second, key) not in rejects for key in prints.copies(second, first)):
            own = prints.corpus.splits[second]
            yield (
                f"{copies:,} of {len(own.ids):,} {second} {units_of(prints.corpus)} are copies of files in "
                f"{first}, so the {second} scores may be too high. `raycap check` lists them."
            )


def of_splits(corpus: Corpus, job: Job) -> Iterator[str]:
    for first, second in _pairs(corpus, job):
        one, other = corpus.splits[first], corpus.splits[second]
        if shared := of_shared_patients(one, other):
            unit = units_of(corpus)
            yield (
                f"{len(shared):,} of {len(other.ids):,} {second} {unit} are of a patient or article that is "
                f"in {first} too, so the {second} scores may be too high. `raycap check` lists them."
            )
        if shared := shared_ids(one, other):
            yield (
                f"{len(shared):,} IDs are in both {first} and {second}. If they name the same images, the "
                f"{second} scores are too high."
            )
    if corpus.is_made and not any(split.patients for split in corpus.splits.values()):
        yield (
            "Nothing names the patients, so one may be in several splits, and the scores may be too high. "
            "If a column does, give it as `columns.group`."
        )


def of_rows(graph: Graph) -> Iterator[str]:
    scored = {split for scorer in graph.scorers.values() for split in scorer.rows}
    if unread := sum(split in scored for split, _ in rejects_of(graph.nodes.values())):
        yield f"{unread:,} scored images could not be read, and count as if nothing was found in them."
    for node in graph.nodes.values():
        if failed := sum(rows.facts.get("failed", 0) for rows in node.rows.values()):
            yield f"{node.name} failed on {failed:,} rows, which hold only a stand-in."
    for node in graph.submitted.values():
        if fields := sorted({name for each in node.lineage() for name in each.step.text_fields(each)}):
            yield (
                f"{node.name} is given {', '.join(f'{{{name}}}' for name in fields)} beside each image, so "
                "its scores and its image gain may owe little to the images."
                + " A prior is a gold report, which may be that of another scored study."
                * (PRIOR in map(plain, fields))
            )


def of_metrics(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Those that metrics.json alone shows."""
    for name in metrics.get("uses_gold", ()):
        yield (
            f"{name} reads the gold labels of the images that it predicts. Its score is a ceiling, which no "
            "real use reaches."
        )
    chosen = metrics.get("chosen_on", {}).values()
    for split in sorted({split for marks in chosen for split, by in marks.items() if SWEEP in by}):
        yield f"A sweep chose this job's settings on {split}, so its {split} scores are optimistic."
    for task, name in metrics.get("submitted", {}).items():
        if scored := [
            split for split in ("test", "dev", "valid") if metrics["steps"].get(name, {}).get(split)
        ]:
            yield from _of_headline(metrics, task, name, scored[0])


def _of_headline(metrics: Mapping[str, Any], task: str, name: str, split: str) -> Iterator[str]:
    def of(part: str) -> Any:
        return metrics.get(part, {}).get(name, {}).get(split, {})

    if (margin := of("controls").get("intervals", {}).get("over_blind")) and margin[0] <= 0:
        yield (
            f"{name} {'scores below' if margin[1] < 0 else 'is within the noise of'} the blind baseline, "
            f"which gives every image the same {'concepts' if task == 'concepts' else 'words'}."
        )
    for metric, interval in of("intervals").items():
        if (
            interval
            and (shuffled := of("steps").get(f"{metric}_shuffled")) is not None
            and shuffled >= interval[0]
        ):
            yield (
                f"The interval of {name} reaches its score on shuffled images, so its {task} may owe little "
                "to the images."
            )
    if split != "test":
        yield (
            f"There are no test scores for {task}. Whatever was chosen on {split} makes its scores "
            "optimistic."
        )


def of_job(graph: Graph, trains_on_all: bool = False) -> Iterator[str]:
    for name, node in {node.step_name: node for node in graph.nodes.values()}.items():
        takes_all = any(getattr(each.step, "valid", 1) == 0 for each in node.inputs.get("split", ()))
        if isinstance(node.step, TrainingStep) and (takes_all or trains_on_all):
            train = node.step.train
            judging = {
                "early stopping": train.patience is not None,
                f"`keep: {train.keep}`": train.keep != "last",
                "the `plateau` schedule": train.schedule == "plateau",
            }
            if used := [what for what, is_used in judging.items() if is_used]:
                yield (
                    f"{name}: it validates on images that it trains on, which misleads "
                    f"{' and '.join(used)}. `raycap refit` trains on all images with the choices of a "
                    "finished run."
                )


def of_training(graph: Graph) -> Iterator[str]:
    for node in graph.nodes.values():
        if isinstance(node.step, TrainingStep) and node.fitted:
            yield from cut_warnings(node, node.fit.facts)


def of_unfamiliar(flagged: Sequence[str], images: int, chance: float, units: str) -> Iterator[str]:
    """Ordinary images are expected to have a few, so only clearly more than that is a warning."""
    expected = chance * images
    if len(flagged) > expected + 3 * expected**0.5:
        yield (
            f"{len(flagged):,} of {images:,} {units} are unlike the training images, so their predictions "
            f"may mean nothing: {sample(flagged)}. About {100 * chance:g}% of ordinary ones are flagged too."
        )


def of_submission(ids: Sequence[str], uncaptioned: Sequence[str], cut: Sequence[str]) -> Iterator[str]:
    if uncaptioned:
        yield (
            f"The model wrote nothing for {len(uncaptioned):,} of {len(ids):,} images, which are submitted "
            f"as '{FALLBACK_CAPTION}': {sample(uncaptioned)}"
        )
    if cut:
        yield f"{len(cut):,} of {len(ids):,} captions reached `max_tokens`, and were cut off: {sample(cut)}"
    if formulas := list(filter(is_formula, ids)):
        yield (
            f"A spreadsheet would run {len(formulas):,} of the IDs as formulas: {sample(formulas)}. A "
            "submission must hold them as they are, so import its ID column as text."
        )
