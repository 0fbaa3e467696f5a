"""From workers' laps to rates, shares of time, and a projection."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from raycap.stopwatch import PHASES, Lap

IMAGES = 384
"""What each worker of a trial gets by default."""
WAIT = "wait"
SHARES = (*PHASES, WAIT)
"""A worker's time between shards."""
START_UP = "start-up"

LEAST_GAIN = 1.15
"""Another precision changes a step's results, so it has to be this many times as fast."""
MOST_MOVED = 0.5

Figures = dict[str, Any]


def measured(laps: Sequence[Lap], workers: int, seconds: float) -> Figures:
    """`seconds` is the whole trial. The steady state leaves out each worker's first lap, its warm-up."""
    own: dict[str, list[Lap]] = defaultdict(list)
    for lap in sorted((lap for lap in laps if lap.images), key=lambda lap: lap.ended):
        own[lap.worker].append(lap)
    later = [(lap, lap.ended - before.ended) for each in own.values() for before, lap in pairwise(each)]
    # With more processes than ran at once, as when one was replaced, a process's pauses mean nothing.
    if not later or len(own) > workers:
        counted = [lap for lap, _ in later] or [lap for each in own.values() for lap in each]
        later = [(lap, sum(lap.seconds.values())) for lap in counted]
    span, images = sum(period for _, period in later), sum(lap.images for lap in laps)
    rate = min(workers, len(own)) * sum(lap.images for lap, _ in later) / span
    spent: dict[str, float] = {name: sum(lap.seconds.get(name, 0) for lap, _ in later) for name in PHASES}
    # Readers and writers work beside the models, and count only as far as they hold those up.
    idle, beside = max(0.0, span - spent["compute"]), sum(spent.values()) - spent["compute"]
    spent |= {name: spent[name] * min(1, idle / (beside or 1)) for name in PHASES if name != "compute"}
    spent[WAIT] = max(0.0, idle - beside)
    return {
        "batch_size": min((lap.batch_size for lap in laps if lap.batch_size), default=None),
        "images": images,
        "images_per_second": rate,
        "with_start_up": images / seconds,
        "start_up_seconds": max(0.0, seconds - images / rate),
        "shares": {name: each / sum(spent.values()) for name, each in spent.items()},
        "peak_memory": max(lap.memory for lap in laps),
        "peak_gpu_memory": max(lap.gpu_memory for lap in laps),
    }


def is_worthwhile(trial: Figures, own: Figures) -> bool:
    """Whether a trial's precision should replace the one that gave `own`."""
    is_faster = trial.get("images_per_second", 0) >= LEAST_GAIN * own["images_per_second"]
    return bool(is_faster and trial.get("moved", 0) <= MOST_MOVED)


def concluded(trials: list[Figures], images: int, copies: int) -> Figures:
    """The setting that would finish `images` soonest, for each of a step's `copies`."""
    done = [trial for trial in trials if "error" not in trial]
    for trial in done:
        alike = [each for each in done if all(each[key] == trial[key] for key in ("batch_size", "precision"))]
        base = min(alike, key=lambda each: each["workers"])
        each_worker = [each["images_per_second"] / each["workers"] for each in (trial, base)]
        trial["scaling_efficiency"] = None if trial is base else each_worker[0] / each_worker[1]
        trial["projected_seconds"] = copies * (
            trial["start_up_seconds"] + images / trial["images_per_second"]
        )
    best = min(
        (trial for trial in done if not trial.get("declined")), key=lambda trial: trial["projected_seconds"]
    )
    working = images / best["images_per_second"]
    costs = {name: share * working for name, share in best["shares"].items()}
    costs[START_UP] = best["start_up_seconds"]
    return {
        "images": images,
        "copies": copies,
        "trials": trials,
        "best": {key: best[key] for key in ("workers", "batch_size", "precision", "images_per_second")},
        "bottleneck": max(costs, key=costs.__getitem__),
        "projected_seconds": best["projected_seconds"],
    }
