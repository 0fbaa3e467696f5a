"""Word vectors from a fastText or word2vec file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from raycap.errors import InputError
from raycap.extras import needing

Format = Literal["text", "word2vec", "fasttext"]


def read_vectors(path: Path, kind: Format, words: Sequence[str]) -> dict[str, np.ndarray]:
    """`words` are in lower case. In a file that has several cases of a word, the first counts."""
    with needing("word-vectors", "A file of word vectors"):
        from gensim.models import KeyedVectors, fasttext
    try:
        if kind == "fasttext":
            # A fastText model makes up an unknown word from its pieces.
            model = fasttext.load_facebook_vectors(str(path))
            return {word: model[word] for word in words if word in model}
        table = KeyedVectors.load_word2vec_format(str(path), binary=kind == "word2vec")
    except (ValueError, EOFError, NotImplementedError, AssertionError, MemoryError) as error:
        raise InputError(
            f"{path.name} is not a file of word vectors in the format '{kind}'. Set `format` to "
            "text (.vec or .txt, with a first line of two counts), word2vec (its binary .bin) "
            "or fasttext (a model's .bin)."
        ) from error
    lowered = {word.lower(): word for word in reversed(table.index_to_key)}
    return {word: table[lowered[word]] for word in words if word in lowered}
