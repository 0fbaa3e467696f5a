"""How closely the training captions express each tag."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load, save

from raycap.captions.dmmcs.words import words_of
from raycap.errors import InputError

UNSEEN = 0.5

WordVectors = Callable[[Sequence[str]], Mapping[str, np.ndarray]]
"""Gives a vector for each of these words that it knows."""


@dataclass(frozen=True)
class Statistics:
    words: list[str]
    word_vectors: np.ndarray
    tags: list[str]
    tag_vectors: np.ndarray
    """Each is the centroid of its name's words. All vectors have unit length."""
    medians: np.ndarray
    """MMCS: for each tag, the median over its captions of their highest cosine with it."""

    def to_bytes(self) -> bytes:
        arrays = {"word_vectors": self.word_vectors, "tag_vectors": self.tag_vectors, "medians": self.medians}
        return save(arrays | {"names": np.frombuffer(json.dumps([self.words, self.tags]).encode(), np.uint8)})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Statistics":
        arrays = load(content)
        words, tags = json.loads(arrays.pop("names").tobytes())
        return cls(words=words, tags=tags, **arrays)


def learn(
    examples: Iterable[tuple[str, Sequence[str]]], names: Mapping[str, str], vectors_of: WordVectors
) -> Statistics:
    """From pairs of a caption and its tags. A tag whose name has no known word cannot guide."""
    captions = [(words_of(caption), tags) for caption, tags in examples]
    spelt = {tag: words_of(name) for tag, name in names.items()}
    wanted = {word for words in (*spelt.values(), *(words for words, _ in captions)) for word in words}
    known = {word: vector for word, vector in vectors_of(sorted(wanted)).items() if vector.any()}
    centroids = {
        tag: np.mean(found, 0)
        for tag, words in sorted(spelt.items())
        if (found := [known[word] for word in words if word in known])
    }
    if not centroids:
        raise InputError("The word vectors hold no word of any concept's name.")
    word_vectors, tag_vectors = _units(known.values()), _units(centroids.values())
    word_rows, tag_rows = ({name: row for row, name in enumerate(each)} for each in (known, centroids))

    highest = defaultdict(list)
    for words, tags in captions:
        own = word_vectors[[word_rows[word] for word in words if word in word_rows]]
        rows = sorted({tag_rows[tag] for tag in tags if tag in tag_rows})
        for row, cosine in zip(rows, (tag_vectors[rows] @ own.T).max(1, initial=0), strict=True):
            highest[row].append(cosine)
    medians = np.array([np.median(highest.get(row, UNSEEN)) for row in range(len(centroids))], np.float32)
    return Statistics(list(known), word_vectors, list(centroids), tag_vectors, medians)


def _units(vectors: Iterable[np.ndarray]) -> np.ndarray:
    matrix = np.array(list(vectors), np.float32)
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True).clip(1e-12)
