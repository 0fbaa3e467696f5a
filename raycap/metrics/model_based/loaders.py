"""Loads each metric's model. Under an official name, it refuses any model of another shape."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from raycap.errors import InputError
from raycap.metrics.catalogue import STAND_INS
from raycap.metrics.scorer import Scorer
from raycap.models.devices import Device
from raycap.models.pretrained import Source, loading

OFFICIAL: dict[str, tuple[str, dict[str, Any]]] = {
    "bertscore": (
        "deberta-xlarge-mnli",
        {"model_type": "deberta", "num_hidden_layers": 48, "hidden_size": 1024, "num_labels": 3},
    ),
    "bleurt": ("BLEURT-20-D12", {"num_hidden_layers": 12}),
    "alignscore": ("AlignScore-base", {"num_hidden_layers": 12, "hidden_size": 768}),
    "similarity": ("MedImageInsight", {"kind": "MedImageInsight", "size": 480}),
    "umls_f1": ("the evaluator's pack", {"name": "umls_self_train_model_pt2ch_3760d588371755d0"}),
}
BERTSCORE_LAYER = 40

Sources = Mapping[str, Source]


def load_scorer(key: str, sources: Sources, open_layer: int | None, device: Device) -> Scorer:
    if key.startswith("bertscore"):
        return _bertscore(key, sources[key], BERTSCORE_LAYER if key in OFFICIAL else open_layer, device)
    return _LOADERS[key.removesuffix("_custom")](key, sources, device)


def _require_official(key: str, source: Source, found: Mapping[str, Any]) -> None:
    title, shape = OFFICIAL.get(key, ("", {}))
    for name, wanted in shape.items():
        if found.get(name) != wanted:
            raise InputError(
                f"{source.name} is not {title}, whose {name} is {wanted}, so its score cannot be called "
                f"{key}. Give it as the model of {STAND_INS[key]}, and ask for that metric."
            )


def _bertscore(key: str, source: Source, layer: int | None, device: Device) -> Scorer:
    from transformers import AutoConfig

    from raycap.metrics.model_based.bertscore import BertScore

    with loading(source.name):
        config = AutoConfig.from_pretrained(source.name, revision=source.revision)
    _require_official(key, source, config.to_dict() | {"num_labels": config.num_labels})
    return BertScore(source, layer, device)


def _bleurt(key: str, sources: Sources, device: Device) -> Scorer:
    from raycap.metrics.model_based.bleurt import Bleurt, config_of

    _require_official(key, sources[key], config_of(sources[key]))
    return Bleurt(sources[key], device)


def _alignscore(key: str, sources: Sources, device: Device) -> Scorer:
    from raycap.metrics.model_based.alignscore import alignscore, load_aligner

    model = load_aligner(sources[key])
    _require_official(key, sources[key], model.base_model.config.to_dict())
    return alignscore(model, sources["alignscore_tokenizer"], device)


def _nli(key: str, sources: Sources, device: Device) -> Scorer:
    from raycap.metrics.model_based.entailment import load_nli

    return load_nli(sources[key], device)


def _similarity(key: str, sources: Sources, device: Device) -> Scorer:
    from raycap.metrics.model_based.similarity import Similarity
    from raycap.models.image_text.loading import load_matcher

    matcher = load_matcher(sources[key])
    _require_official(key, sources[key], {"kind": type(matcher).__name__, "size": matcher.size})
    return Similarity(matcher, device)


def _umls(key: str, sources: Sources, device: Device) -> Scorer:
    from raycap.metrics.model_based.umls import ConceptLinker
    from raycap.metrics.overlap import Overlap

    pack = Path(sources[key].name)
    _require_official(key, sources[key], {"name": pack.name.removesuffix(".zip")})
    return Overlap(ConceptLinker(pack))


_LOADERS: dict[str, Callable[[str, Sources, Device], Scorer]] = {
    "bleurt": _bleurt,
    "alignscore": _alignscore,
    "nli_consistency": _nli,
    "similarity": _similarity,
    "umls_f1": _umls,
}
