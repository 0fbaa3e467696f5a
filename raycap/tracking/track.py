"""Logs a finished run to the trackers that its job names: settings and numbers, and nothing of the corpus."""

import io
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from raycap.extras import how_to_install
from raycap.job import outputs
from raycap.job.graph import Graph
from raycap.job.spec.schema import Tracking
from raycap.progress import Progress
from raycap.store.folder import Folder
from raycap.store.results import fingerprint
from raycap.tracking.trackers import TRACKERS, Curve, Summary
from raycap.training.settings import HISTORY

TRACKED = "tracking.json"
MOST_POINTS = 1000
_CREDENTIALS = re.compile(r"(?<=://)\S*@|(?<=\S)\?\S*=\S*")


def track(
    out: Folder, document: Mapping[str, Any], graph: Graph, metrics: Mapping[str, Any], progress: Progress
) -> None:
    """A tracker's failure is a warning. What a tracker has been sent already is not sent again."""
    tracking = Tracking.model_validate(document.get("tracking") or {})
    for name, log in TRACKERS.items():
        if (settings := getattr(tracking, name)) is None:
            continue
        try:
            summary = summary_of(out, document, graph, metrics, tracking.name or out.name)
            digest = fingerprint([settings.model_dump(), asdict(summary)])
            sent = out.read_record(TRACKED) if out.exists(TRACKED) else {}
            if sent.get(name, {}).get("digest") != digest:
                with redirect_stdout(sys.stderr):
                    run = log(settings, summary)
                out.write_record(TRACKED, sent | {name: {"run": run, "digest": digest}})
                progress.say(f"Logged to {name} as run {run}.")
        except Exception as error:  # Whatever a tracker raises, the run stands.
            why = _CREDENTIALS.sub("", str(error).strip().partition("\n")[0])[:300].rstrip(".")
            if isinstance(error, ImportError):
                why += f". {how_to_install(name)}"
            progress.say(f"Warning: nothing is logged to {name}: {why}. Run the job again to try again.")


def summary_of(
    out: Folder, document: Mapping[str, Any], graph: Graph, metrics: Mapping[str, Any], name: str
) -> Summary:
    job = {field: value for field, value in document.items() if field not in ("steps", "tracking")}
    scores = {
        f"{step}/{split}/{metric}": value
        for step, splits in metrics["steps"].items()
        for split, values in splits.items()
        for metric, value in values.items()
        if value is not None
    }
    settings, trials = dict(_flat(job | document["steps"] | {"out": out.address})), []
    if out.exists(outputs.SWEEP_SUMMARY):
        search = out.read_record(outputs.SWEEP_SUMMARY)
        # Else the sweep is an earlier job's.
        if search["winner"] == fingerprint(document):
            settings |= {
                f"sweep.{field}": search[field] for field in ("maximize", "split", "search", "trials")
            }
            trials = _trials(out)
            scores["sweep/best"] = trials[0]["score"]
    return Summary(name, settings, scores, dict(_curves(graph)), trials)


def _flat(block: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in block.items():
        if isinstance(value, Mapping) and name != "extra":
            yield from _flat(value, f"{path}{name}.")
        else:
            yield f"{path}{name}", _plain(value, f"{path}{name}")


def _plain(value: Any, path: str) -> Any:
    """A prompt may quote captions, and an endpoint's `extra` may hold a key. Their digests still tell two
    runs apart."""
    if "extra" in path.split(".")[1:] or (isinstance(value, str) and re.search(r"\s", value)):
        return f"digest:{fingerprint(value)[:12]}"
    if isinstance(value, Mapping):
        return {name: _plain(each, f"{path}.{name}") for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, path) for each in value]
    return _CREDENTIALS.sub("", value) if isinstance(value, str) else value


def _trials(out: Folder) -> list[dict[str, Any]]:
    """The best ones. A trial's error stays out, because it may quote anything."""
    from pyarrow import parquet

    table = parquet.ParquetFile(io.BytesIO(out.read(outputs.SWEEP_RESULTS))).read().drop_columns("error")
    return [
        {path: _plain(_decoded(value), path) for path, value in row.items()}
        for row in table.slice(0, MOST_POINTS).to_pylist()
    ]


def _decoded(cell: Any) -> Any:
    """The table holds lists and mappings as JSON text."""
    try:
        return json.loads(cell) if isinstance(cell, str) and cell.startswith(("[", "{")) else cell
    except ValueError:
        return cell


def _curves(graph: Graph) -> Iterator[tuple[str, Curve]]:
    for node in graph.nodes.values():
        if node.fitted and node.fitted.exists(HISTORY):
            history = json.loads(node.fitted.read(HISTORY))
            for name, values in {"loss": history["losses"], **history.get("figures", {})}.items():
                yield f"{node.name}/train/{name}", _points(values, 1)
            name, sign = ("quality", -1) if "valid_quality" in node.fitted.facts else ("loss", 1)
            values = [sign * value for value in history["valid_losses"]]
            yield f"{node.name}/valid/{name}", _points(values, history["steps_per_epoch"])


def _points(values: Sequence[float], steps_each: int) -> Curve:
    """Each at its optimizer step. A long curve gives the means of equal stretches."""
    width = max(1, math.ceil(len(values) / MOST_POINTS))
    stretches = ((start, values[start : start + width]) for start in range(0, len(values), width))
    return [((start + len(part)) * steps_each, sum(part) / len(part)) for start, part in stretches]
