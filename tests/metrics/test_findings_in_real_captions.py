"""How often `findings_f1` reads a sentence of ROCO's captions right.

The sentences are from valid and test, and the rules were written from train. `random` is 100 drawn from the
210 that name a finding, and `cued` is all the others of those that have a word of denial or doubt.
real_findings.csv is model-labelled, without sight of the metric's output. `named` has the findings that a
sentence calls by a label's name, each with the more general labels that count as right after a `|`.
`paraphrased` has those that it says in other words, which the metric does not claim to find.
"""

import csv
import re
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from raycap.corpus.tables.labels import read_captions, read_names
from raycap.metrics.findings.labels import findings_among
from raycap.metrics.findings.reader import FindingReader

CERTAINTIES = {None: "present", "no": "absent", "maybe": "uncertain"}


def readings(cell):
    """Each set of statements that counts as right, the most specific first."""

    def choices(label):
        how, side, names = re.fullmatch(r"(?:(no|maybe) )?(?:(left|right|both) )?(.+)", label).groups()
        sides = ("left", "right") if side == "both" else (side,)
        return [{(name, CERTAINTIES[how], each) for each in sides} for name in names.split("|")]

    return [set().union(*chosen) for chosen in product(*map(choices, filter(None, cell.split(";"))))]


@pytest.mark.slow
def test_nine_in_ten_sentences_are_read_right(shared):
    sample, right = shared / "data/roco-sample", Counter()
    read = FindingReader(findings_among(read_names(sample / "cui_mapping.csv")))
    captions = {split: read_captions(sample / f"{split}_captions.csv") for split in ("valid", "test")}
    for row in csv.DictReader(Path(__file__).with_name("real_findings.csv").read_text().splitlines()):
        sentences = re.split(r"(?<=[.])\s+(?=[A-Z])", captions[row["split"]][row["ID"]].strip())
        found = read(sentences[int(row["sentence"])])
        right[row["draw"]] += found in readings(row["named"])
        right[f"{row['draw']}, with paraphrases"] += (
            found == readings(f"{row['named']};{row['paraphrased']}")[0]
        )
    print(dict(right))
    assert right["random"] >= 90
