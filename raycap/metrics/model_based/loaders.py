"""Loads each metric's model. Under an official name, it refuses any model of another shape."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raycap.errors import InputError
from raycap.metrics.metric import Computed, Supplies
from raycap.metrics.model_based.labelled_overlap import LabelledOverlap
from raycap.metrics.scorer import Scorer
from raycap.models.configs import transformers_config
from raycap.models.devices import Device
from raycap.pretrained import Source

OFFICIAL: dict[str, tuple[str, dict[str, Any]]] = {
    "bertscore": (
        "deberta-xlarge-mnli",
        {"model_type": "deberta", "num_hidden_layers": 48, "hidden_size": 1024, "num_labels": 3},
    ),
    "bleurt": ("BLEURT-20-D12", {"num_hidden_layers": 12}),
    "alignscore": ("AlignScore-base", {"num_hidden_layers": 12, "hidden_size": 768}),
    "similarity": ("MedImageInsight", {"kind": "MedImageInsight", "size": 480}),
    "umls_f1": ("the evaluator's pack", {"name": "umls_self_train_model_pt2ch_3760d588371755d0"}),
    "chexbert_f1": ("CheXbert", {"num_hidden_layers": 12, "hidden_size": 768}),
    "radgraph_f1": ("RadGraph-XL", {"num_hidden_layers": 12, "hidden_size": 768}),
}
BERTSCORE_LAYER = 40


def _require_official(metric: Computed, supplies: Supplies, found: Mapping[str, Any]) -> None:
    title, shape = OFFICIAL[metric.name] if metric.stand_in else ("", {})
    for name, wanted in shape.items():
        if found.get(name) != wanted:
            raise InputError(
                f"{_source(metric, supplies).name} is not {title}, whose {name} is {wanted}, so its score "
                f"cannot be called {metric.name}. Give it as the model of {metric.stand_in}, and ask for "
                "that metric."
            )


def _source(metric: Computed, supplies: Supplies) -> Source:
    return supplies.sources[metric.models[0]]


def _device(supplies: Supplies) -> Device:
    return supplies.device or Device.choose(gpu=False)


def bertscore(metric: Computed, supplies: Supplies) -> Scorer:
    from raycap.metrics.model_based.bertscore import BertScore

    source = _source(metric, supplies)
    config = transformers_config(source)
    _require_official(metric, supplies, config.to_dict() | {"num_labels": config.num_labels})
    return BertScore(source, BERTSCORE_LAYER if metric.stand_in else supplies.open_layer, _device(supplies))


def bleurt(metric: Computed, supplies: Supplies) -> Scorer:
    from raycap.metrics.model_based.bleurt import Bleurt, config_of

    _require_official(metric, supplies, config_of(source := _source(metric, supplies)))
    return Bleurt(source, _device(supplies))


def alignscore(metric: Computed, supplies: Supplies) -> Scorer:
    from raycap.metrics.model_based.alignscore import alignscore, load_aligner
    from raycap.metrics.model_based.sentences import evaluators_splitter, plain_splitter

    model = load_aligner(_source(metric, supplies))
    _require_official(metric, supplies, model.base_model.config.to_dict())
    split = evaluators_splitter() if metric.stand_in else plain_splitter()
    return alignscore(model, supplies.sources[metric.models[1]], split, _device(supplies))


def nli_consistency(metric: Computed, supplies: Supplies) -> Scorer:
    from raycap.metrics.model_based.entailment import load_nli

    return load_nli(_source(metric, supplies), _device(supplies))


def similarity(metric: Computed, supplies: Supplies) -> Scorer:
    from raycap.matching.models import load_matcher
    from raycap.metrics.model_based.similarity import Similarity

    matcher = load_matcher(_source(metric, supplies))
    _require_official(metric, supplies, {"kind": type(matcher).__name__, "size": matcher.size})
    return Similarity(matcher, _device(supplies))


def umls_f1(metric: Computed, supplies: Supplies) -> Scorer:
    from raycap.metrics.model_based.umls import ConceptLinker
    from raycap.metrics.overlap import Overlap

    pack = Path(_source(metric, supplies).name)
    _require_official(metric, supplies, {"name": pack.name.removesuffix(".zip")})
    return Overlap(ConceptLinker(pack))


def chexbert_f1(metric: Computed, supplies: Supplies) -> Scorer:
    from raycap.metrics.model_based.chexbert import Chexbert

    model = Chexbert(_source(metric, supplies), supplies.sources[metric.models[1]], _device(supplies))
    _require_official(metric, supplies, model.config.to_dict())
    return LabelledOverlap(model, if_both_have_none=1.0)


def radgraph_f1(metric: Computed, supplies: Supplies) -> Scorer:
    from raycap.metrics.model_based.radgraph import load_radgraph

    model = load_radgraph(_source(metric, supplies), _device(supplies))
    _require_official(metric, supplies, model.encoder.config.to_dict())
    return LabelledOverlap(model, if_both_have_none=0.0)
