"""The names of the caption metrics, and the models behind them. Nothing here imports torch."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from raycap.errors import InputError, suggest
from raycap.settings import Settings, Unhashed

# A model's commit or content enters a fingerprint, and its place does not.
_Named = Annotated[str, Field(min_length=1), Unhashed()]
_Optional = Annotated[str | None, Field(min_length=1), Unhashed()]


class MetricModels(Settings):
    """An official metric takes only its own model, or a local copy of it. The others take any."""

    bertscore: _Named = "microsoft/deberta-xlarge-mnli"
    bleurt: _Named = "lucadiliello/BLEURT-20-D12"
    similarity: _Named = "lion-ai/MedImageInsights"
    alignscore: _Named = "yzha/AlignScore"
    alignscore_tokenizer: _Named = "FacebookAI/roberta-base"
    umls_f1: _Optional = None

    bertscore_open: _Named = "sentence-transformers/all-MiniLM-L6-v2"
    bertscore_open_layer: int | None = Field(None, ge=1)
    """By default, the last."""
    nli_consistency: _Named = "cross-encoder/nli-deberta-v3-xsmall"

    bleurt_custom: _Optional = None
    similarity_custom: _Optional = None
    alignscore_custom: _Optional = None
    umls_f1_custom: _Optional = None


LIGHT = ("rouge1", "rouge_l", "name_f1")
STAND_INS = {
    "bertscore": "bertscore_open",
    **{name: f"{name}_custom" for name in ("bleurt", "similarity", "alignscore", "umls_f1")},
}
"""For each official metric with a model, the name under which any other model scores."""

_SCORERS = (*LIGHT, *STAND_INS, *STAND_INS.values(), "nli_consistency")
MEASURES: dict[str, tuple[str, int]] = {
    scorer + figure: (scorer, row)
    for scorer in _SCORERS
    for row, figure in enumerate(("", "_precision", "_recall") if "bertscore" in scorer else ("",))
}
"""Each metric's scorer, and its row of that scorer's output."""

MEANS = {
    "relevance": ("bertscore", "rouge1", "bleurt", "similarity"),
    "factuality": ("umls_f1", "alignscore"),
    "overall": ("relevance", "factuality"),
}
PROFILES = {"official": ("overall",), "open": ("rouge1", "bertscore_open", "nli_consistency", "name_f1")}
NAMES = (*MEASURES, *MEANS)


def measures_of(names: Iterable[str]) -> list[str]:
    """The metrics that are computed directly: a mean stands for its parts."""
    nested = (measures_of(MEANS[name]) if name in MEANS else [name] for name in names)
    return list(dict.fromkeys(name for group in nested for name in group))


def scorers_of(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(MEASURES[name][0] for name in measures_of(names) if name in MEASURES))


def reported(names: Iterable[str]) -> list[str]:
    """All that these names and profiles give: BERTScore's three figures, and each mean whose parts ran."""
    scorers = scorers_of(name for given in names for name in PROFILES.get(given, [given]))
    measures = [name for name, (scorer, _) in MEASURES.items() if scorer in scorers]
    return measures + [name for name in MEANS if set(measures_of([name])) <= set(measures)]


def needs_images(names: Iterable[str]) -> bool:
    return any(scorer.startswith("similarity") for scorer in scorers_of(names))


def needs_models(names: Iterable[str]) -> bool:
    return any(scorer not in LIGHT for scorer in scorers_of(names))


def needs_references(names: Iterable[str]) -> bool:
    """Whether a body of captions must weigh the words."""
    return any(scorer.startswith("bertscore") for scorer in scorers_of(names))


def needs_concept_names(names: Iterable[str]) -> bool:
    return "name_f1" in scorers_of(names)


def model_fields_of(names: Iterable[str]) -> list[str]:
    """The fields of `MetricModels` that name these metrics' models."""
    fields = [scorer for scorer in scorers_of(names) if scorer not in LIGHT]
    return [*fields, "alignscore_tokenizer"] if any("alignscore" in field for field in fields) else fields


def models_for(names: Iterable[str], models: MetricModels) -> dict[str, str]:
    return {field: name for field in model_fields_of(names) if (name := getattr(models, field))}


def require_caption_metrics(names: Sequence[str], models: MetricModels) -> None:
    for name in names:
        if name not in NAMES:
            raise InputError(f"There is no caption metric '{name}'. {suggest(name, NAMES)}")
    for scorer in scorers_of(names):
        if scorer not in LIGHT and getattr(models, scorer) is None:
            wanted = "your MedCAT pack, which needs a UMLS licence" if "umls" in scorer else "a model"
            raise InputError(
                f"{scorer} needs {wanted}. Name it in `metric_models: {{{scorer}: ...}}`, or for "
                f"`raycap score` with --model {scorer}=..."
            )
        if scorer in STAND_INS and not _may_be_official(scorer, given := getattr(models, scorer)):
            raise InputError(
                f"{given} is neither the model of {scorer} nor the path of a copy. For another model, "
                f"give it as that of {STAND_INS[scorer]}, and ask for that metric."
            )


def _may_be_official(metric: str, name: str) -> bool:
    """A local copy has its shape checked as it loads."""
    is_local = name.startswith((".", "/", "~")) or Path(name).exists()
    return is_local or name.partition("@")[0] == MetricModels.model_fields[metric].default
