"""Matches another corpus's labels with a run's, and decides what becomes of those that only one has."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from raycap.corpus.corpus import Corpus
from raycap.corpus.corpus import named_labels as named_in
from raycap.corpus.tables.concept_cells import CUI, spelled_as
from raycap.errors import InputError, sample, suggest
from raycap.job.evidence.other_corpus import TEST

_NAMED = 20


def match_labels(
    corpus: Corpus,
    predicted: Collection[str],
    names: Mapping[str, str],
    given: Mapping[str, str],
    ignored: Collection[str],
) -> dict[str, Any]:
    """`predicted` are the labels that the run has learnt, and `names` those of its corpus.

    `given` maps labels of this corpus to the run's, and the `ignored` ones of either side are not scored.

    - `renamed`: the corpus's labels that go by another name in the run.
    - `only_in_corpus`, `only_in_run`: what the other side lacks.
    - `left_out`: the labels that are taken out of the gold.
    - `unknown`: the run's labels of which this corpus says nothing, so that no prediction of one is wrong.
    """
    test = corpus.splits[TEST]
    theirs = {label for labels in (test.concepts or {}).values() for label in labels} | {*corpus.named_labels}
    ours = {*predicted, *named_in(names)}
    # A column of zeros says that nobody has the label, and a missing or unread column says nothing.
    with_columns = [origin for origin in test.origins if "concepts" in origin.roles and origin.labels]
    absent = {name for origin in with_columns for name in origin.absent}
    renamed = _by_name(theirs | absent, corpus.names, ours | names.keys(), ours, names)
    for label, target in given.items():
        own = _one_of(label, theirs | absent, "--label", "The corpus")
        renamed[own] = _one_of(target, ours, "--label", "The run")
    renamed = {label: target for label, target in sorted(renamed.items()) if label != target}
    stated = {renamed.get(label, label) for label in theirs}
    stated |= {renamed.get(label, label) for label in absent} & ours
    dropped = {_one_of(each, theirs | ours, "--ignore-label", "Neither side") for each in ignored}
    dropped = {renamed.get(label, label) for label in dropped}
    only_theirs, only_ours = stated - ours - dropped, set(predicted or ours) - stated - dropped
    # CUIs are an open vocabulary. Where both sides have them, the challenge's rule holds: all count.
    is_open = all(any(map(CUI.fullmatch, side)) for side in (stated, ours or stated))
    left_out = {label for label in only_theirs if not (is_open and CUI.fullmatch(label))}
    unknown = {
        label for label in only_ours if with_columns or (CUI.fullmatch(label) and stated and not is_open)
    }
    if stated and stated <= left_out | dropped:
        raise InputError(
            f"{corpus.address} has none of the run's labels. It has: {sample(sorted(stated), _NAMED)}. "
            f"The run has: {sample(sorted(names.get(each, each) for each in ours), _NAMED)}. "
            "Say which are the same, as in --label 'Effusion=Pleural Effusion'."
        )
    return {
        "renamed": renamed,
        "only_in_corpus": sorted(only_theirs),
        "only_in_run": sorted(only_ours),
        "left_out": sorted(left_out | dropped),
        "unknown": sorted(unknown | (dropped & ours)),
    }


def notes_on(match: Mapping[str, Any], names: Mapping[str, str]) -> Iterator[str]:
    def listed(labels: Collection[str]) -> str:
        return sample(sorted(names.get(label, label) for label in labels), _NAMED)

    theirs, ours = set(match["only_in_corpus"]), set(match["only_in_run"])
    if pairs := [f"{label} as {names.get(target, target)}" for label, target in match["renamed"].items()]:
        yield f"These labels are scored under the run's names: {sample(pairs, _NAMED)}."
    if lost := theirs.intersection(match["left_out"]):
        yield (
            f"The run lacks these labels of the corpus, so they are not scored: {listed(lost)}. If one is "
            "the run's by another name, give --label THEIRS=OURS."
        )
    if missed := theirs.difference(match["left_out"]):
        yield f"The run has not learnt these concepts of the corpus, which count as missed: {listed(missed)}."
    if unknown := ours.intersection(match["unknown"]):
        yield f"The corpus lacks these labels of the run, so they are not scored: {listed(unknown)}."
    if absent := ours.difference(match["unknown"]):
        yield (
            f"No image of the corpus has these labels of the run, so each prediction of one is wrong: "
            f"{listed(absent)}. If nobody looked for one, give --ignore-label."
        )
    if ignored := set(match["left_out"]) - theirs:
        yield f"These labels are not scored, as was asked: {listed(ignored)}."


def _by_name(
    theirs: Collection[str],
    their_names: Mapping[str, str],
    known: Collection[str],
    ours: Collection[str],
    our_names: Mapping[str, str],
) -> dict[str, str]:
    """In any letter case, and between a CUI and its name. Two CUIs are never one."""
    targets = {our_names.get(label, label): label for label in sorted(ours)}
    labels = [label for label in theirs if label not in known]
    spelled = spelled_as(targets, (their_names.get(label, label) for label in labels))
    pairs = ((label, targets[name]) for label, name in zip(labels, spelled, strict=True) if name in targets)
    return {label: target for label, target in pairs if not (CUI.fullmatch(label) and CUI.fullmatch(target))}


def _one_of(name: str, labels: Collection[str], option: str, side: str) -> str:
    if (label := spelled_as(labels, [name])[0]) not in labels:
        lack = "has a label" if side.startswith("Neither") else "has no label"
        raise InputError(f"{option}: {side} {lack} '{name}'. {suggest(name, sorted(labels))}")
    return label
