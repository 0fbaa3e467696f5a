"""Keeps a corpus in the shards that its store has it in, so that another `shard_size` retrains nothing."""

from collections import defaultdict
from collections.abc import Collection

from raycap.job.execution.increments import LEAST_SHARE
from raycap.job.fingerprints import Fingerprints
from raycap.job.spec.schema import Job
from raycap.store.folder import Folder
from raycap.store.results import Result


def shard_size_for(job: Job, prints: Fingerprints, store: Folder) -> int:
    """The size in which the store has the most of these images, or else the job's own.

    Shards of one number line up from step to step, so the size is a part of every row's fingerprint.
    """
    tokens: dict[int, set[str]] = defaultdict(set, {job.shard_size: set()})
    kinds = tuple(f"{step.kind}-rows-" for step in job.steps.values() if not any(step.links()))
    for name in store.names():
        record = Result(f"{store.address}/{name}").record() if name.startswith(kinds) else None
        if record and "shard_size" in (identity := record["identity"]):
            tokens[identity["shard_size"]].add(identity["images"])
    if len(tokens) == 1:
        return job.shard_size
    return max(
        tokens, key=lambda size: sum(_known(split, tokens[size], prints) for split in prints.corpus.splits)
    )


def _known(split: str, tokens: Collection[str], prints: Fingerprints) -> int:
    """How many of the split's images are among those that these tokens stand for."""
    if prints.images(split) in tokens:
        return len(prints.corpus.splits[split].ids)
    found = (rows >= 0 for token, rows in prints.earlier_images(split) if token in tokens)
    return max((int(each.sum()) for each in found if each.mean() >= LEAST_SHARE), default=0)
