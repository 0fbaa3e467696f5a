"""Finds the images of another corpus that a run has seen: the same file, or the same patient."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from raycap.corpus import submissions
from raycap.job.evidence.other_corpus import TEST
from raycap.job.finished_run import recorded_patients
from raycap.job.graph import Graph
from raycap.job.workspace import Workspace, store_of
from raycap.store.digests import Digests
from raycap.store.folder import Folder
from raycap.store.image_digests import ImageDigests
from raycap.store.results import Result

OVERLAP = "overlap.csv"

Seen = dict[str, str]
"""By ID, the split of the run in which it was found."""


def write_overlap(
    run: Folder, record: Mapping[str, Any], graph: Graph, workspace: Workspace
) -> dict[str, Any]:
    """Lists them in overlap.csv, and counts them by the run's split. None stands for what cannot be told."""
    learners = (node.step for node in graph.nodes.values() if node.fitted and node.step.learns)
    used = {split for step in learners for split in step.fit_splits()} | set(record["job"].get("swept", ()))
    splits = [split for split in ("dev", "valid", "train") if split in used]
    # An export knows nothing of the images that its models were trained on.
    found = {
        kind: None if record.get("exported") else find(run, record, splits, workspace)
        for kind, find in (("pictures", _pictures), ("patients", _patients))
    }
    reasons: dict[str, list[str]] = {}
    for kind, seen in found.items():
        for key, split in (seen or {}).items():
            reasons.setdefault(key, []).append(
                f"the same {kind.removesuffix('s')} is in the run's {split} split"
            )
    rows = ((key, " and ".join(reasons[key])) for key in workspace.corpus.splits[TEST].ids if key in reasons)
    workspace.out.write(OVERLAP, submissions.rejects_table(rows))
    return {kind: None if seen is None else dict(Counter(seen.values())) for kind, seen in found.items()}


def warnings_of(overlap: Mapping[str, Any], total: int, units: str) -> Iterator[str]:
    for kind, what, more in (
        ("pictures", "are the same files as", ""),
        ("patients", "have the patient identifier of", " Two sites may also number their patients alike."),
    ):
        if counts := overlap[kind]:
            where = ", ".join(f"{count:,} in {split}" for split, count in counts.items())
            yield (
                f"{sum(counts.values()):,} of the {total:,} {units} {what} {units} that the run was "
                f"trained or tuned on ({where}), so the scores may be too high. {OVERLAP} lists them.{more}"
            )


def _pictures(run: Folder, record: Mapping[str, Any], splits: list[str], workspace: Workspace) -> Seen | None:
    """By the digests of their bytes, which both stores have. A study's digest is of all its files."""
    store, ids, seen = store_of(run, record["job"]), workspace.corpus.splits[TEST].ids, Seen()
    own = _contents(workspace.store, workspace.prints.images(TEST))
    for split in splits:
        names = (step["rows"][split] for step in record["steps"].values() if split in step["rows"])
        records = filter(None, (Result(f"{store.address}/{name}").record() for name in names))
        token = next((each["identity"]["images"] for each in records if "images" in each["identity"]), None)
        if own is None or token is None or (known := _contents(store, token)) is None:
            return None
        seen |= {ids[row]: split for row in np.flatnonzero(np.isin(own, known) & (own != b"")).tolist()}
    return seen


def _contents(store: Folder, token: str) -> np.ndarray | None:
    """Empty for a file that could not be read."""
    manifest = ImageDigests(Digests(store, remember=False), None).manifest(token)
    if manifest is None or not manifest.known.any():
        return None
    return np.ascontiguousarray(manifest.contents).view("S32").ravel()


def _patients(run: Folder, record: Mapping[str, Any], splits: list[str], workspace: Workspace) -> Seen | None:
    if not splits:
        return {}
    if not (own := workspace.corpus.splits[TEST].patients) or not (
        known := recorded_patients(run, record, splits)
    ):
        return None
    homes = {
        digest: split for split in splits for each in known.get(split, {}).values() for digest in each.split()
    }
    found = (
        (key, [homes[each] for each in digests.split() if each in homes]) for key, digests in own.items()
    )
    return {key: max(places, key=splits.index) for key, places in found if places}
