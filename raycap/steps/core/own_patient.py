"""What a step that looks among labelled images keeps of their patients, so that no image finds its own."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping

from raycap.corpus.corpus import Corpus, Split
from raycap.steps.core.contract import Context, Facts, Node, Step
from raycap.store.results import Result

PATIENTS_FILE = "patients.json"
WHY = "an image could find others of its own patient"

Pool = Mapping[str, list[str]]
"""By each patient's digests, the IDs of their images."""


def pool_patients(step: Step, corpus: Corpus) -> Pool:
    pool = defaultdict(list)
    for split in step.fit_splits() if step.avoids_own_patient else ():
        for key, digests in (corpus.split(split).patients or {}).items():
            pool[digests].append(key)
    return pool


def keep_patients(context: Context) -> Facts:
    if not (pool := pool_patients(context.node.step, context.corpus)):
        return {}
    context.node.fit.write(PATIENTS_FILE, json.dumps(pool).encode())
    return {"patients": len(pool)}


def knows_patients(node: Node) -> bool:
    """Of a node whose fit is stored."""
    return node.step.avoids_own_patient and bool(node.fit.facts.get("patients"))


def kept_patients(fit: Result) -> Pool:
    return json.loads(fit.read(PATIENTS_FILE)) if fit.facts.get("patients") else {}


def met_again(pool: Pool, split: Split) -> dict[str, str]:
    """The images whose patient the pool has. No other row depends on whose image it is."""
    known = {each for digests in pool for each in digests.split()}
    own = (split.patients or {}).items() if known else ()
    return {key: digests for key, digests in own if not known.isdisjoint(digests.split())}


def own_images(fit: Result) -> Callable[[str], set[str]]:
    """From an image's digests to the IDs in the pool that it may not find."""
    images = {each: ids for digests, ids in kept_patients(fit).items() for each in digests.split()}
    return lambda digests: {key for each in digests.split() for key in images.get(each, ())}
