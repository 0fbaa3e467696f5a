import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from raycap.corpus.tables.labels import read_captions
from raycap.metrics.panel import PanelRecipe
from raycap.metrics.registry import models_for
from raycap.metrics.settings import MetricModels
from raycap.pretrained import resolve

PACK = "umls_self_train_model_pt2ch_3760d588371755d0"
CONCEPTS = {"chest": ("C1", "T029"), "thorax": ("C1", "T029"), "mass": ("C2", "T033"), "the": ("C3", "T999")}


def panel_of(names, models, references=(), concept_names=(), findings=()):
    typed = MetricModels(**models)
    sources = {field: resolve(name) for field, name in models_for(names, typed).items()}
    return PanelRecipe(names, sources, typed.bertscore_open_layer, references, concept_names, findings)()


@pytest.fixture(scope="session")
def texts(phantoms):
    return list(read_captions(phantoms / "train_captions.csv").values())


@pytest.fixture(scope="session")
def models(tmp_path_factory, texts):
    """`named` holds a tiny model for every field of `metric_models`, and the rest are their oracles."""
    import torch

    from tests.matching import checkpoints as matchers
    from tests.metrics import checkpoints, clinical_checkpoints

    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("models")
    encoder = checkpoints.deberta(root / "encoder", texts)
    (root / PACK).mkdir()
    (root / PACK / "model_card.json").write_text(json.dumps(CONCEPTS))
    named = {"bleurt": "bleurt", "alignscore": "align", "similarity": "matcher", "umls_f1": PACK}
    named |= {"chexbert_f1": "chexbert", "radgraph_f1": "radgraph"}
    bert = clinical_checkpoints.bert(root / "bert")
    clinical_checkpoints.chexbert(root / "chexbert", bert)
    clinical_checkpoints.radgraph(root / "radgraph", bert)
    named = {field + end: str(root / name) for field, name in named.items() for end in ("", "_custom")}
    return SimpleNamespace(
        named=named
        | dict.fromkeys(("bertscore", "bertscore_open", "nli_consistency"), encoder)
        | {"alignscore_tokenizer": named["alignscore"], "chexbert_tokenizer": bert},
        bleurt=checkpoints.bleurt(root / "bleurt", texts),
        support=checkpoints.alignscore(root / "align", texts),
        vectors=matchers.medimageinsight(root / "matcher"),
    )


class _Cat:
    """The part of MedCAT 2 that raycap uses. Its pack is a table of words."""

    def __init__(self, words):
        self.words = words
        self.cdb = SimpleNamespace(cui2info={cui: {"type_ids": {kind}} for cui, kind in words.values()})
        self.filters = SimpleNamespace(cuis=set())
        self.config = SimpleNamespace(components=SimpleNamespace(linking=self))

    @classmethod
    def load_model_pack(cls, folder):
        return cls(json.loads(Path(folder, "model_card.json").read_text()))

    def get_entities(self, text):
        cuis = [self.words[word][0] for word in text.lower().replace(".", "").split() if word in self.words]
        kept = [{"cui": cui} for cui in cuis if cui in self.filters.cuis or not self.filters.cuis]
        return {"entities": dict(enumerate(kept))} if text else {}


@pytest.fixture
def medcat(monkeypatch):
    monkeypatch.setitem(sys.modules, "medcat.cat", SimpleNamespace(CAT=_Cat))


@pytest.fixture
def as_official(monkeypatch, medcat, tmp_path):
    """The tiny models pass for the official ones, and two abbreviations for NLTK's tables."""
    import nltk

    from raycap.metrics.model_based import loaders

    (tables := tmp_path / "nltk/tokenizers/punkt_tab/english").mkdir(parents=True)
    (tables / "abbrev_types.txt").write_text("fig\napprox")
    for name in ("collocations.tab", "sent_starters.txt", "ortho_context.tab"):
        (tables / name).touch()
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path / "nltk")])
    monkeypatch.setattr(loaders, "BERTSCORE_LAYER", 2)
    monkeypatch.setattr(loaders, "OFFICIAL", dict.fromkeys(loaders.OFFICIAL, ("", {})))
