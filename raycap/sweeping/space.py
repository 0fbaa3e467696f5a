"""The configurations that a sweep tries."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from raycap.errors import InputError
from raycap.job.spec.schema import MAX_CONFIGURATIONS, Dimension, Sweep

Values = dict[str, Any]

MAX_SETTINGS = 200
MAX_CHOICES = 10_000
MAX_CELLS = 20_000_000
"""Configurations times settings, which the driver holds."""


def search_of(sweep: Sweep, cheap: bool) -> str:
    """`auto` is the whole grid if there is one. Otherwise it is Optuna, or random draws for cheap trials."""
    if sweep.search != "auto":
        return sweep.search
    if all(_points(dimension) for dimension in sweep.space.values()):
        return "grid"
    return "random" if cheap else "optuna"


def require_within_limits(sweep: Sweep) -> None:
    """From the block alone, so before any corpus is read."""
    if len(sweep.space) > MAX_SETTINGS:
        raise InputError(f"sweep.space has {len(sweep.space):,} settings, over {MAX_SETTINGS}.")
    if (listed := sum(len(each.choice or ()) for each in sweep.space.values())) > MAX_CHOICES:
        raise InputError(f"sweep.space lists {listed:,} values, over {MAX_CHOICES:,}. Give ranges instead.")
    size = sweep.trials
    if search_of(sweep, cheap=False) == "grid":
        if endless := next((path for path, each in sweep.space.items() if not _points(each)), None):
            raise InputError(f"sweep.space.{endless}: a grid needs `choice` or `integer`.")
        if (size := math.prod(len(_points(each)) for each in sweep.space.values())) > MAX_CONFIGURATIONS:
            raise InputError(
                f"The grid has {size:,} configurations, over {MAX_CONFIGURATIONS:,}. Use `search: random`."
            )
    if size * len(sweep.space) > MAX_CELLS:
        raise InputError(
            f"{size:,} configurations of {len(sweep.space)} settings make over {MAX_CELLS:,} values."
        )


def configurations(sweep: Sweep, search: str) -> list[Values]:
    """For `grid` and `random`. The same sweep always gives the same list."""
    require_within_limits(sweep)
    axes = {path: _points(dimension) for path, dimension in sweep.space.items()}
    if search == "random":
        rng = np.random.default_rng(sweep.seed)
        if not all(axes.values()):
            return [
                {path: _draw(each, rng) for path, each in sweep.space.items()} for _ in range(sweep.trials)
            ]
        # One call draws what `_draw` would, one value after another.
        places = rng.integers([len(points) for points in axes.values()], size=(sweep.trials, len(axes)))
        columns = (
            map(points.__getitem__, own) for points, own in zip(axes.values(), places.T.tolist(), strict=True)
        )
        return [dict(zip(axes, point, strict=True)) for point in zip(*columns, strict=True)]
    return [dict(zip(axes, point, strict=True)) for point in product(*axes.values())]


def extremes(dimension: Dimension) -> Iterator[Any]:
    """Values which, if the setting takes them, show that it takes the whole dimension."""
    yield from dimension.choice or dimension.integer or ()
    if bounds := dimension.uniform or dimension.log_uniform:
        yield from (*bounds, bounds[0] + (bounds[1] - bounds[0]) / math.pi)


def _points(dimension: Dimension) -> Sequence[Any]:
    if dimension.integer:
        return range(dimension.integer[0], dimension.integer[1] + 1)
    return dimension.choice or ()


def _draw(dimension: Dimension, rng: np.random.Generator) -> Any:
    if dimension.uniform:
        return float(rng.uniform(*dimension.uniform))
    if dimension.log_uniform:
        return float(np.exp(rng.uniform(*np.log(dimension.log_uniform))))
    points = _points(dimension)
    return points[int(rng.integers(len(points)))]


class Optimiser:
    """Optuna's TPE over a sweep's space. It is rebuilt from the finished trials when a sweep resumes."""

    def __init__(self, sweep: Sweep, finished: Sequence[tuple[Values, float | None]]) -> None:
        import optuna
        from optuna import distributions

        self.space = sweep.space
        self.open: dict[int, Any] = {}
        self.distributions: dict[str, Any] = {}
        for path, each in sweep.space.items():
            if each.choice:
                # By place in the list, because a choice may itself be a list or a mapping.
                self.distributions[path] = distributions.CategoricalDistribution(range(len(each.choice)))
            elif each.integer:
                self.distributions[path] = distributions.IntDistribution(*each.integer)
            else:
                bounds = each.uniform or each.log_uniform or ()
                self.distributions[path] = distributions.FloatDistribution(*bounds, log=not each.uniform)
        sampler = optuna.samplers.TPESampler(seed=(sweep.seed + len(finished)) % 2**32, constant_liar=True)
        self.study = optuna.create_study(direction="maximize", sampler=sampler)
        for values, score in finished:
            params = {
                path: each.choice.index(values[path]) if each.choice else values[path]
                for path, each in self.space.items()
            }
            self.study.add_trial(
                optuna.create_trial(
                    params=params, distributions=self.distributions, value=score, state=_state(score)
                )
            )

    def ask(self, number: int) -> Values:
        self.open[number] = trial = self.study.ask(self.distributions)
        return {
            path: each.choice[trial.params[path]] if each.choice else trial.params[path]
            for path, each in self.space.items()
        }

    def tell(self, number: int, score: float | None) -> None:
        self.study.tell(self.open.pop(number), score, _state(score))


def _state(score: float | None) -> Any:
    """A trial with no score counts as pruned, which TPE ranks below every finished one."""
    from optuna.trial import TrialState

    return TrialState.PRUNED if score is None else TrialState.COMPLETE
