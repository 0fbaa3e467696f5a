"""Ties a finished run's steps to what they learnt, and to the models and files that they had then."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from raycap.corpus.corpus import Corpus
from raycap.errors import InputError
from raycap.job.fingerprints import Fingerprints
from raycap.job.run_record import damaged_run
from raycap.job.workspace import store_of
from raycap.pretrained import Source
from raycap.steps.core.contract import Node
from raycap.store.digests import Digests
from raycap.store.folder import Folder
from raycap.store.results import Result


def pin(run: Folder, record: Mapping[str, Any], nodes: Iterable[Node]) -> None:
    """Give the nodes the run's models and fits, so that they are applied as they are."""
    for node in nodes:
        pinned = record["steps"].get(node.name)
        if pinned is None or pinned["models"].keys() != node.step.model_names().keys():
            raise damaged_run(run, f"it does not describe the step '{node.name}'")
        node.models = {field: Source.of_record(source) for field, source in pinned["models"].items()}
        if pinned["fit"]:
            node.fitted = Result(f"{store_of(run, record['job']).address}/{pinned['fit']}")
            if not node.fitted.is_stored:
                raise InputError(
                    f"{node.fitted.address} is gone, and '{node.name}' needs it. Run the job again."
                )


def require_same_models(run: Folder, record: Mapping[str, Any], nodes: Iterable[Node]) -> None:
    """Call it on pinned nodes. A hub's model is pinned by its commit, and a local one only by its path."""
    store = store_of(run, record["job"])
    prints = Fingerprints(Corpus("", None, {}), Digests(store, remember=False))
    for node in nodes:
        then = _contents_then(store, record["steps"][node.name])
        for field, source in node.models.items():
            if source.revision is not None or not node.step.still_reads(field):
                continue
            if not os.path.exists(source.name):
                raise InputError(f"The model {source.name} is gone, and '{node.name}' needs it. Put it back.")
            if then and then["models"][field] != prints.of_model(source):
                raise _changed(node, f"model {source.name}")
        for name, digest in zip(node.step.file_names(), then.get("files", ()), strict=False):
            if node.step.still_reads(name) and prints.of_file(name) != digest:
                raise _changed(node, f"file {name}")


def _contents_then(store: Folder, pinned: Mapping[str, Any]) -> Mapping[str, Any]:
    """An earlier run.json leaves them to the results, and they are unknown if those have been deleted."""
    if "contents" in pinned:
        return dict(pinned["contents"])
    records = (
        Result(f"{store.address}/{name}").record()
        for name in (pinned["fit"], *pinned["rows"].values())
        if name
    )
    return next((each["identity"] for each in records if each and "models" in each["identity"]), {})


def _changed(node: Node, what: str) -> InputError:
    return InputError(
        f"The {what} has changed since the run, and what '{node.name}' and the later steps learnt belongs "
        "to it as it was. Put it back, or run the job again."
    )
