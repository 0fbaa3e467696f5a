import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import AgglomerativeClustering

from raycap.retrieval.index import Index
from raycap.retrieval.topics import TopicIndex, cluster


def cosine(one, other):
    return one @ other / np.linalg.norm(one) / np.linalg.norm(other)


def test_topics_are_wards_clusters():
    points = np.random.default_rng(0).normal(size=(60, 4))
    ours = np.array(list(cluster({f"C{row}": point for row, point in enumerate(points)}, 3.0).values()))
    theirs = AgglomerativeClustering(None, distance_threshold=3.0).fit_predict(points)
    assert 3 < len(set(ours)) < 30
    assert ((ours[:, None] == ours) == (theirs[:, None] == theirs)).all()


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 5), st.booleans())
def test_fusion_equals_a_plain_loop(seed, count, weighted):
    rng, topics = np.random.default_rng(seed), {"a": 1, "b": 1, "c": 2, "d": 3}
    vectors = {cui: rng.normal(size=3) for cui in topics}
    ids, images = [f"i{row}" for row in range(30)], rng.normal(size=(30, 5)).astype(np.float32)
    concepts = [rng.choice([*topics, "unknown"], rng.integers(4), replace=False).tolist() for _ in ids]
    index = TopicIndex(topics, vectors, lambda: Index(5))
    for part in (slice(11), slice(11, None)):
        index.add(ids[part], images[part], concepts[part])
    member = [{topics[cui] for cui in own if cui in topics} for own in concepts]

    def by_concepts(query, row):
        sides = [[vectors[cui] for cui in concepts[each] if cui in vectors] for each in (query, row)]
        return cosine(*(np.mean(side, 0) for side in sides)) if all(sides) else None

    for query, matches in enumerate(index.search(ids, images, concepts, count, weighted)):
        nearest = sorted(set(range(30)) - {query}, key=lambda row: -cosine(images[query], images[row]))
        lists = [[row for row in nearest if topic in member[row]][:count] for topic in member[query]]
        lists.append([row for row in nearest if not member[row]][:count])
        fused = {row: sum(1 / (60 + own.index(row)) for own in lists if row in own) for row in nearest}
        found = [row for row in nearest if fused[row]]
        for row in found if weighted else ():
            fused[row] *= max(0, cosine(images[query], images[row]))
            fused[row] *= 1 if by_concepts(query, row) is None else max(0, by_concepts(query, row))
        expected = (sorted(found, key=lambda row: -round(fused[row], 12)) if member[query] else nearest)[
            :count
        ]
        assert [match.id for match in matches] == [ids[row] for row in expected]
        for match, row in zip(matches, expected, strict=True):
            assert match[1:] == pytest.approx(
                (cosine(images[query], images[row]), by_concepts(query, row)), abs=1e-5
            )
