"""`dmmcs_statistics`: how closely the training captions express each concept.

A concept's vector is the centroid of its name's words, and a text's similarity to it is the highest cosine of
any of the text's words, from 0 up. This step stores each concept's median similarity over the training
captions that have it, or 0.5 if none has.

Beam search then ranks a candidate by (1 - alpha) * score / 20 - alpha * penalty / 1.5. The penalty is the
mean squared difference between the candidate's similarities and those medians. A `file` needs the extra
`word-vectors`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np

from raycap.captions.dmmcs.statistics import learn
from raycap.captions.dmmcs.vectors import Format, read_vectors
from raycap.corpus.corpus import Corpus
from raycap.errors import InputError
from raycap.files import is_local, locate
from raycap.models import kinds
from raycap.steps.core.contract import Context, Facts, File, Model, Node, Step

STATISTICS = "statistics.safetensors"


class DmmcsStatistics(Step):
    kind = "dmmcs_statistics"
    yields = "statistics"
    learns = "captions"

    model: Annotated[str, Model(kinds.TEXT)] = "sentence-transformers/all-MiniLM-L6-v2"
    """The text encoder that gives each word a vector: a hub name or a folder."""
    file: Annotated[str | None, File()] = None
    """fastText or word2vec vectors, which are then used in place of the model."""
    format: Format = "text"
    """The format of `file`: `text` for .vec, binary `word2vec`, or a `fasttext` model."""

    def model_names(self) -> dict[str, str]:
        return {} if self.file else super().model_names()

    def still_reads(self, name: str) -> bool:
        return False

    def fit_splits(self) -> tuple[str, ...]:
        return ("train",)

    def also_reads(self, corpus: Corpus) -> Any:
        if not corpus.names:
            raise InputError(f"{corpus.address} has no cui_mapping.csv, and DMMCS needs the concepts' names.")
        return [corpus.names, corpus.labels("train", "concepts")]

    def fit(self, context: Context) -> Facts:
        captions, tags = (context.corpus.labels("train", task) for task in ("captions", "concepts"))
        examples = [(caption, tags.get(key, ())) for key, caption in captions.items() if caption.strip()]
        statistics = learn(examples, context.corpus.names, partial(self._vectors, context.node))
        context.node.fit.write(STATISTICS, statistics.to_bytes())
        return {"words": len(statistics.words), "tags": len(statistics.tags)}

    def _vectors(self, node: Node, words: Sequence[str]) -> Mapping[str, np.ndarray]:
        if self.file is None:
            from raycap.retrieval.texts import embed_texts

            return dict(zip(words, embed_texts(node.models["model"], words, "mean"), strict=True))
        fs, path = locate(self.file)
        if is_local(fs):
            return read_vectors(Path(path), self.format, words)
        with TemporaryDirectory() as folder:
            fs.get_file(path, str(copy := Path(folder, Path(path).name)))
            return read_vectors(copy, self.format, words)
