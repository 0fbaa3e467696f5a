"""The best configurations so far, for whoever watches a sweep."""

from collections.abc import Callable, Iterable, Mapping
from heapq import nsmallest
from typing import Any

from raycap.sweeping.ledger import Outcome, rank_of

SHOWN = 10
Watch = Callable[[dict[str, Any]], object]


class Standings:
    def __init__(self, summary: Mapping[str, Any], watch: Watch | None) -> None:
        self.summary, self.watch = summary, watch
        self.finished, self.best = 0, list[Outcome]()

    def add(self, outcomes: Iterable[Outcome]) -> str:
        """Returns a note for the progress bar."""
        asked = [each for each in outcomes if each.trial < self.summary["trials"]]
        self.finished += len(asked)
        self.best = nsmallest(
            SHOWN, (each for each in (*self.best, *asked) if each.score is not None), rank_of
        )
        if self.watch:
            self.watch({**self.summary, "finished": self.finished, "best": best_of(self.best)})
        return f"best {self.best[0].score:.4f}" if self.best else ""


def best_of(ranked: list[Outcome]) -> list[dict[str, Any]]:
    return [{"values": outcome.values, "score": outcome.score} for outcome in ranked[:SHOWN]]
