from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raycap.corpus.corpus import Split
from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.splits import Resplit, resplit, stratified
from raycap.corpus.tables.labels import read_captions
from raycap.errors import InputError
from tests.corpus.reading import read_concepts

SHARES = {"train": 0.75, "valid": 0.10, "dev": 0.15}


@given(st.lists(st.sets(st.sampled_from("abcdef")), min_size=11, max_size=60), st.integers(0, 9))
def test_parts_are_a_partition_of_the_right_sizes(labels, seed):
    concepts = {str(row): sorted(each) for row, each in enumerate(labels)}
    parts = stratified(Split(list(concepts), {}, concepts), SHARES, seed)
    assert sorted(key for ids in parts.values() for key in ids) == sorted(concepts)
    assert all(abs(len(parts[name]) - share * len(labels)) <= 1 for name, share in SHARES.items())


def test_real_concepts_and_lengths_are_spread_far_more_evenly_than_by_chance(shared):
    tables = shared / "data/rocov2-tables"
    concepts, captions = (
        read_concepts(tables / "valid_concepts.csv.gz"),
        read_captions(tables / "valid_captions.csv.gz"),
    )
    totals = Counter(cui for cuis in concepts.values() for cui in cuis)
    lengths = [len(caption.split()) for caption in captions.values()]

    def imbalance(ids):
        counts = Counter(cui for key in ids for cui in concepts[key])
        return np.mean([(counts[cui] - 0.15 * total) ** 2 for cui, total in totals.items()])

    pool = Split(list(concepts), {}, concepts, None, captions)
    dev, other = (stratified(pool, SHARES, seed)["dev"] for seed in (0, 1))
    assert imbalance(dev) < imbalance(np.random.default_rng(0).choice(pool.ids, len(dev), replace=False)) / 5
    quartiles = [
        np.percentile(each, [25, 50, 75]) for each in (lengths, [len(captions[key].split()) for key in dev])
    ]
    assert quartiles[1] == pytest.approx(quartiles[0], abs=1)
    assert len(set(dev) & set(other)) < len(dev) / 2


def test_a_resplit_leaves_the_test_split_alone(phantoms):
    corpus = open_corpus(phantoms)
    splits = resplit(corpus, Resplit()).splits
    assert {name: len(split.ids) for name, split in splits.items()} == {
        "train": 94,
        "valid": 12,
        "dev": 19,
        "test": 24,
    }
    assert splits["test"] is corpus.splits["test"]
    assert set(splits["dev"].files) == set(splits["dev"].captions) == set(splits["dev"].ids)
    with pytest.raises(InputError, match="too few to give 'valid' any"):
        resplit(corpus, Resplit(valid=0.001))
