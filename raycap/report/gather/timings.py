"""Each step's time and throughput. Splits that were applied together share one time, and one row here."""

from collections.abc import Iterator

from raycap.job.execution.making import TIMED
from raycap.job.finished_run import Finished
from raycap.report.render.page import Timing
from raycap.steps.core.contract import Node
from raycap.store.results import RECORD

# A result without the fact `timed` was applied with those whose time is this close to its own.
_SAME_SECONDS = 0.1


def timings_of(run: Finished, with_fits: bool = True) -> list[Timing]:
    timings, first = [], dict[str, str]()
    for node in run.graph.nodes.values():
        for key, timing in (*(_fit(node) if with_fits else ()), *_applied(run, node)):
            if (earlier := first.setdefault(key, node.name)) != node.name:
                timing = timing._replace(note=f"the same result as {earlier}", counted=False)
            timings.append(timing)
    return timings


def _fit(node: Node) -> Iterator[tuple[str, Timing]]:
    if node.fitted:
        record = node.fitted.read_record(RECORD)
        facts, timed = record["facts"], record["facts"].get(TIMED, {})
        timing = Timing(node.name, node.step.kind, "fit", record["seconds"], None, timed.get("on", ""))
        if timed.get("resumed"):
            timing = timing._replace(note="since it resumed")
        elif {"images", "epochs"} <= facts.keys():
            timing = timing._replace(images=facts["images"] * facts["epochs"])
        yield node.fitted.name, timing


def _applied(run: Finished, node: Node) -> Iterator[tuple[str, Timing]]:
    records = {split: result.read_record(RECORD) for split, result in node.rows.items()}
    while records:
        first = next(iter(records.values()))
        timed = first["facts"].get(TIMED)
        together = {
            split: records.pop(split)["seconds"]
            for split, record in list(records.items())
            if record["facts"].get(TIMED) == timed
            and (timed or abs(record["seconds"] - first["seconds"]) <= _SAME_SECONDS)
        }
        timed = timed or {
            "results": together,
            "images": sum(len(run.corpus.splits[split].ids) for split in together),
        }
        notes = ["since it resumed"] if timed.get("resumed") else []
        notes += ["with splits that this job does not use"] if len(timed["results"]) > len(together) else []
        timing = Timing(
            node.name,
            node.step.kind,
            ", ".join(together),
            max(together.values()),
            timed["images"],
            timed.get("on", ""),
            ", ".join(notes),
        )
        yield node.rows[min(together)].name, timing
