"""Sorts the slices of a study's files into stacks, and chooses among them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

# Slices that are closer than this many millimetres are at one place.
_SAME_PLACE = 0.01


class Position(NamedTuple):
    """Of one slice of a series."""

    series: tuple[str, int]
    """The series, and the patient's axis that its slices lie along."""
    height: float
    """Towards the patient's left, back or head."""
    turn: tuple[float, ...]
    """Orders the slices at one place: by their time, b-value, echo and number."""
    instance: tuple[str, int]
    """Its file's UID and its frame, by which a file that was exported twice is known."""


Layout = Sequence[Position] | int
"""Where each of a file's slices lies, or just how many it has if it does not say."""


class View(NamedTuple):
    file: int
    """Its place among the files."""
    slice: int = 0
    repeat: int = 0
    """How many stacks of its series come before its own."""


def stacked(layouts: Mapping[int, Layout]) -> list[list[View]]:
    """By the files' places. The slices of a file that does not say where they lie stay as they are stored."""
    series: dict[tuple[str, int], dict[Position, View]] = defaultdict(dict)
    groups: list[list[View] | tuple[str, int]] = []
    for file, layout in layouts.items():
        if isinstance(layout, int):
            groups.append([View(file, number) for number in range(layout)])
            continue
        for number, position in enumerate(layout):
            groups += [position.series] * (position.series not in series)
            series[position.series].setdefault(position, View(file, number))
    return [
        stack for each in groups for stack in ([each] if isinstance(each, list) else _repeats(series[each]))
    ]


def _repeats(views: Mapping[Position, View]) -> list[list[View]]:
    """A series that covers its places several times, as a diffusion series does, is a stack for each time.

    One that stays at a single place is a film, and one whose parts overlap a little is still one stack.
    """
    places = _places(views)
    times = sorted(map(len, places))[len(places) // 2]
    if times == 1 or len(places) == 1:
        return [[views[position] for place in places for position in place]]
    return [
        [views[place[time]]._replace(repeat=time) for place in places if time < len(place)]
        for time in range(times)
    ]


def _places(positions: Iterable[Position]) -> list[list[Position]]:
    """From the lowest, each with its slices in turn."""
    numbers: dict[Position, int] = {}
    number, last = 0, float("-inf")
    for position in sorted(positions, key=lambda each: (each.height, each.turn)):
        number += position.height - last >= _SAME_PLACE
        numbers[position], last = number, position.height
    return [sorted(place, key=lambda each: each.turn) for _, place in groupby(numbers, numbers.__getitem__)]


def chosen(stacks: Sequence[Sequence[View]], slots: int) -> list[View]:
    """Slots are dealt to the stacks in turn, longest first, for as long as each has slices left.

    A series' second stack waits for every other series' first, and so on. A stack with n slots is cut into n
    equal parts, and gives the middle slice of each.
    """
    order = sorted(range(len(stacks)), key=lambda number: (stacks[number][0].repeat, -len(stacks[number])))
    dealt = [number for turn in range(slots) for number in order if turn < len(stacks[number])][:slots]
    return [
        stack[place]
        for stack, parts in zip(stacks, map(dealt.count, range(len(stacks))), strict=True)
        for place in middles(len(stack), parts)
    ]


def slices_shown(layout: Layout, slots: int) -> list[int]:
    """Of a file that stands alone."""
    if isinstance(layout, int):
        return middles(layout, slots)
    return [view.slice for view in chosen(stacked({0: layout}), slots)]


def middles(length: int, most: int) -> list[int]:
    parts = min(length, most)
    return [(2 * part + 1) * length // (2 * parts) for part in range(parts)]
