"""`raycap.export`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from raycap.api.pinning import pin, require_same_models
from raycap.api.predict import job_of, outline_of, record_of
from raycap.api.unrolled import Unrolled
from raycap.errors import InputError
from raycap.exporting.cards import Cards
from raycap.exporting.loadable import Loadable
from raycap.exporting.models import write_model
from raycap.files import Place, is_local, locate
from raycap.job import outputs
from raycap.job.graph import Graph, build_graph
from raycap.progress import Progress
from raycap.steps.core.contract import Node
from raycap.store.folder import Folder

_TRAINED = ("tagger", "sequence_tagger", "captioner", "rewriter")


def export(
    run: Place,
    *,
    out: Place,
    adapter: bool = False,
    with_training_data: bool = False,
    models_only: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Write each trained step to `out/STEP`, and beside them all that `raycap.load` needs.

    With `adapter`, a captioner is written as a PEFT adapter, and not merged into its base model. A job that
    predicts from training images, as retrieval does, needs `with_training_data`, or else `models_only`, which
    leaves out what `raycap.load` needs.
    """
    finished, shown = Folder(run), Progress(progress)
    record = record_of(finished)
    if record.get("exported"):
        raise InputError(f"{finished.address} is an export already.")
    graph = build_graph(job_of(finished, record, "cpu", _wanted(outline_of(record))), checked=False)
    if not (wanted := _wanted(graph)):
        raise InputError(f"The job of {finished.address} trains nothing and predicts nothing.")
    if models_only and not any(node.step.yields in _TRAINED for node in wanted):
        raise InputError(f"The job of {finished.address} trains no model that can stand alone.")
    needed = {each for node in wanted for each in node.lineage()}
    nodes = [node for node in graph.nodes.values() if node in needed]
    pin(finished, record, nodes)
    require_same_models(finished, record, nodes)
    unrolled = Unrolled(record["job"]["steps"], nodes)
    metrics = finished.read_record(outputs.METRICS) if finished.exists(outputs.METRICS) else {}
    with _staged(out) as (folder, final):
        cards, loadable = Cards(record, graph, metrics), Loadable(record, graph, unrolled, folder)
        models = {}
        for node in (each for each in nodes if each.step.yields in _TRAINED):
            shown.say(f"{node.name}: exporting")
            name = unrolled.names[node]
            models[name] = about = write_model(node, graph, record.get("names", {}), folder / name, adapter)
            shown.warn(f"{node.name}: {note}" for note in about["notes"])
            loadable.use(node, about["kind"])
        outcome: dict[str, Any] = {
            "models": {name: about["kind"] for name, about in models.items()},
            **({"carries": [], "needs": []} if models_only else loadable.write(with_training_data)),
        }
        for node, name in unrolled.names.items():
            if name in models:
                cards.write_model(node, models[name], folder / name, outcome["carries"])
        cards.write_overview(outcome, folder, models_only)
    shown.warn(
        f"The export holds {each}. Share it only as you would the corpus." for each in outcome["carries"]
    )
    return {"out": str(final), **outcome}


def _wanted(graph: Graph) -> list[Node]:
    trained = [node for node in graph.nodes.values() if node.step.yields in _TRAINED]
    return [*graph.submitted.values(), *trained]


@contextmanager
def _staged(out: Place) -> Iterator[tuple[Path, Path]]:
    """The folder to write to, and the one that it becomes once it is whole."""
    fs, path = locate(out)
    if not is_local(fs):
        raise InputError(
            f"An export is written to this machine, and {out} is elsewhere. Copy it there afterwards."
        )
    final = Path(path).resolve()
    if final.is_file() or (final.is_dir() and any(final.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another --out.")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f".{final.name}-", dir=final.parent) as scratch:
            (folder := Path(scratch, "export")).mkdir()
            yield folder, final
            os.replace(folder, final)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error}") from error
