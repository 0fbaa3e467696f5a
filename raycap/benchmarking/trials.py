"""Times one step of a job under several settings."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from raycap.benchmarking.figures import Figures, is_worthwhile, measured
from raycap.corpus.corpus import Corpus, Split
from raycap.engine.resources import Placement
from raycap.errors import InputError, RaycapError
from raycap.job.plan import Plan
from raycap.job.workspace import Workspace
from raycap.metrics.rouge import rouge1
from raycap.models.cpu import has_bf16, has_int8
from raycap.pipeline.applying import add_step, apply
from raycap.pipeline.runner import Runner
from raycap.pipeline.stages import Pipeline
from raycap.steps.core.contract import Context, Node
from raycap.steps.core.stage import StagedStep
from raycap.steps.core.training import TrainingStep
from raycap.stopwatch import Lap
from raycap.storage_retries import StorageError
from raycap.store.results import Result

_SCRATCH = "trial"


def narrowed(corpus: Corpus, kept: dict[str, list[str]]) -> Corpus:
    """With only these images of these splits."""

    def only(split: Split, ids: list[str]) -> Split:
        tables = {field: getattr(split, field) for field in ("files", "concepts", "manual", "captions")}
        cut: dict[str, Any] = {
            field: rows and {key: rows[key] for key in ids if key in rows} for field, rows in tables.items()
        }
        return replace(split, ids=ids, **cut)

    return replace(
        corpus, splits=corpus.splits | {name: only(corpus.splits[name], ids) for name, ids in kept.items()}
    )


def placements_of(node: Node, plan: Plan, workspace: Workspace, counts: Sequence[int]) -> list[Placement]:
    """Workers of one size, in each number that fits. By default: one, half of the job's own, and all."""
    cluster, asked, refusal = workspace.runtime.cluster, node.step.needs(), None
    if not counts or asked is None:
        own = plan.place(node, cluster)
        return [replace(own, workers=count) for count in sorted({1, -(-own.workers // 2), own.workers})]
    for most in sorted(counts, reverse=True):
        step = node.step.model_copy(update={"resources": asked[1].model_copy(update={"workers": most})})
        try:
            largest = plan.place(replace(node, step=step), cluster)
        except InputError as error:
            refusal = f"{node.name} {error}."
            workspace.progress.say(f"Warning: {refusal}")
        else:
            return [replace(largest, workers=count) for count in sorted(counts) if count <= most]
    raise InputError(f"{refusal} Give fewer --workers.")


def _fastest(trials: Sequence[Figures]) -> Figures:
    return max(trials, key=lambda trial: 0 if trial.get("declined") else trial.get("images_per_second", 0))


def _change(own: Node, other: Node, split: str, captions: Mapping[str, str] | None) -> Figures:
    """From the job's own rows, in the first shard.

    `changed` is the share of texts that differ, and `rouge1` what captions gain against the split's own.
    `moved` is how far numbers moved, as a share of how far they differ from image to image.
    """
    exact, rough = (node.shards(split)[0].read() for node in (own, other))
    if len(exact.ids) < 2 or exact.ids != rough.ids:
        return {}
    if own.has_text:
        changed = float(np.mean([a != b for a, b in zip(exact.values, rough.values, strict=True)]))
        gold = captions if own.step.yields == "captions" else None
        if not gold or not (rows := [row for row, key in enumerate(exact.ids) if key in gold]):
            return {"changed": changed}
        references = [gold[exact.ids[row]] for row in rows]
        before, after = (rouge1([each.values[row][0] for row in rows], references) for each in (exact, rough))
        return {"changed": changed, "rouge1": float(np.mean(after - before))}
    values = np.asarray(exact.values, np.float32)
    spread = max(float(np.linalg.norm(values - values.mean(0))), 1e-12)
    return {"moved": float(np.linalg.norm(rough.values - values) / spread)}


@dataclass
class Trials:
    """The node's inputs are stored for `split`. Each worker of a trial gets `images` of them."""

    node: Node
    plan: Plan
    workspace: Workspace
    split: str
    images: int

    def search(
        self, placements: Sequence[Placement], batch_sizes: Sequence[int], precisions: Sequence[str]
    ) -> list[Figures]:
        """One setting at a time: the batch size and the precision on the fewest workers, and then more."""
        fewest, fields = placements[0], type(self.node.step).model_fields
        trials: list[Figures] = []
        best: dict[str, Any] = {}

        def vary(field: str, values: Iterable[Any]) -> None:
            known, own = [trial[field] for trial in trials], _fastest(trials)
            for value in values if field in fields else ():
                if value not in known:
                    trials.append(trial := self._attempt(fewest, best | {field: value}))
                    if field == "precision" and not is_worthwhile(trial, own):
                        trial["declined"] = True
            if field in fields and (chosen := _fastest(trials)[field]):
                best[field] = chosen

        taken = get_args(fields["precision"].annotation) if "precision" in fields else ()
        usual = self._usual_precisions(fewest)
        precisions, usual = ([each for each in listed if each in taken] for listed in (precisions, usual))
        given = {"batch_size": batch_sizes, "precision": precisions}
        best |= {field: values[0] for field, values in given.items() if values and field in fields}
        if not (first := self.time(fewest, best)):
            return []
        trials.append(first)
        size = first["batch_size"]
        around = (
            [each for each in (size // 2, 2 * size) if 0 < each <= self.plan.job.shard_size] if size else []
        )
        vary("batch_size", batch_sizes or around)
        vary("precision", precisions or usual)
        return trials + [self._attempt(placement, best) for placement in placements[1:]]

    @staticmethod
    def _usual_precisions(placement: Placement) -> list[str]:
        """It takes the workers' CPUs to be like this one."""
        if placement.gpus:
            return ["bf16", "fp32"]
        return ["fp32", *["bf16"] * has_bf16(), *["int8"] * has_int8()]

    def _attempt(self, placement: Placement, changes: dict[str, Any]) -> Figures:
        """A setting that fails, as for want of memory, is a finding like any other."""
        try:
            return self.time(placement, changes)
        except StorageError:
            raise
        except RaycapError as error:
            return self._settings(placement, changes) | {"error": str(error)}

    def _settings(self, placement: Placement, changes: dict[str, Any]) -> Figures:
        precision = changes.get("precision", getattr(self.node.step, "precision", None))
        if precision in ("auto", "native"):
            precision = "bf16" if placement.gpus or (precision == "native" and has_bf16()) else "fp32"
        return {
            "workers": placement.workers,
            "on": str(placement),
            "batch_size": changes.get("batch_size"),
            "precision": precision,
        }

    def time(self, placement: Placement, changes: dict[str, Any]) -> Figures:
        """Nothing, for a step whose work is not counted in images."""
        workspace, split, shard_size = self.workspace, self.split, self.plan.job.shard_size
        shards = math.ceil(self.images / shard_size) * placement.workers
        ids = self.plan.corpus.splits[split].ids[: shards * shard_size]
        step, result = self.node.step.model_copy(update=changes), Result((workspace.out / _SCRATCH).address)
        trains = isinstance(step, TrainingStep)
        if not trains and not isinstance(step, StagedStep):
            return {}
        # As a tagger in int8 does, to learn its ranges.
        prepares = step.fits and not self.node.step.fits
        node = replace(self.node, step=step, fitted=result if trains or prepares else self.node.fitted)
        node.rows, node.shard_counts = {split: result}, {split: math.ceil(len(ids) / shard_size)}
        laps: list[Lap] = []
        context = Context(
            node,
            narrowed(self.plan.corpus, {split: ids}),
            shard_size,
            placement,
            workspace.store,
            workspace.runtime,
            workspace.progress,
            runner := Runner(workspace.runtime, "actors"),
            on_lap=laps.append,
        )
        said = "".join(f", {field} {value}" for field, value in changes.items())
        workspace.progress.say(f"{node.name}: timing {len(ids):,} images on {placement}{said}")
        workspace.out.remove(_SCRATCH)
        try:
            if prepares:
                step.fit(context)
            began = time.perf_counter()
            if trains:
                step.fit(context)
            else:
                add_step(pipeline := Pipeline(placement, kept={(node, split)}), context, [split])
                apply(pipeline, {node: [split]}, context, runner.run)
            seconds = time.perf_counter() - began
            is_other = (
                self._settings(placement, changes)["precision"] != self._settings(placement, {})["precision"]
            )
            is_compared = is_other and step.applies and not trains
            change = (
                _change(self.node, node, split, self.plan.corpus.splits[split].captions)
                if is_compared
                else {}
            )
        finally:
            runner.close()
            workspace.out.remove(_SCRATCH)
        if not any(lap.images for lap in laps):
            return {}
        figures = measured(laps, placement.workers, seconds)
        # In a timed pipeline, a batch keeps to its shard.
        figures["batch_size"] = figures["batch_size"] and min(figures["batch_size"], shard_size)
        return self._settings(placement, changes) | figures | change
