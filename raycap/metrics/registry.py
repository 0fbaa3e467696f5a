"""Every metric, by its name. Nothing here imports torch, or any of the user's code."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from raycap.errors import InputError, suggest
from raycap.metrics import by_label, concept_f1
from raycap.metrics.concept_names import NameFinder
from raycap.metrics.metric import Computed, Figure, Gain, Mean, Metric, OfLabels, Pooled, Supplies
from raycap.metrics.ngrams.bleu import SentenceBleu, bleu4_shares
from raycap.metrics.ngrams.cider import Cider
from raycap.metrics.overlap import Overlap
from raycap.metrics.own_function import OwnFunction
from raycap.metrics.rouge import Rouge1, RougeL, rouge1
from raycap.metrics.scorer import Scorer
from raycap.metrics.settings import MetricModels
from raycap.plugins.names import reference_of

IMAGE_GAIN = "image_gain"
"""That of ROUGE-1. Any other metric's is `image_gain/METRIC`."""


def _loader(function: str) -> Callable[[Computed, Supplies], Scorer]:
    def load(metric: Computed, supplies: Supplies) -> Scorer:
        scorer: Scorer = getattr(import_module("raycap.metrics.model_based.loaders"), function)(
            metric, supplies
        )
        return scorer

    return load


def _findings_f1(metric: Computed, supplies: Supplies) -> Scorer:
    from raycap.metrics.findings.f1 import FindingsF1

    return FindingsF1(supplies.findings)


def _stand_in(official: Computed) -> Computed:
    """The same method, with whichever model the user names."""
    name = str(official.stand_in)
    return replace(official, name=name, models=(name, *official.models[1:]), stand_in=None)


def _with_precision_and_recall(metric: Computed) -> Iterator[Metric]:
    yield metric
    yield Figure(name=f"{metric.name}_precision", of=metric, row=1)
    yield Figure(name=f"{metric.name}_recall", of=metric, row=2)


_BERTSCORE = Computed(
    name="bertscore",
    load=_loader("bertscore"),
    models=("bertscore",),
    stand_in="bertscore_open",
    needs_references=True,
)
_OTHER_OFFICIAL = (
    Computed(name="bleurt", load=_loader("bleurt"), models=("bleurt",), stand_in="bleurt_custom"),
    Computed(
        name="similarity",
        load=_loader("similarity"),
        models=("similarity",),
        stand_in="similarity_custom",
        needs_images=True,
    ),
    Computed(
        name="alignscore",
        load=_loader("alignscore"),
        models=("alignscore", "alignscore_tokenizer"),
        stand_in="alignscore_custom",
    ),
    Computed(
        name="umls_f1",
        load=_loader("umls_f1"),
        models=("umls_f1",),
        stand_in="umls_f1_custom",
        model_hint="your MedCAT pack, which needs a UMLS licence",
    ),
)
_CLINICAL = (
    Computed(
        name="chexbert_f1",
        load=_loader("chexbert_f1"),
        models=("chexbert_f1", "chexbert_tokenizer"),
        stand_in="chexbert_f1_custom",
    ),
    Computed(
        name="radgraph_f1",
        load=_loader("radgraph_f1"),
        models=("radgraph_f1",),
        stand_in="radgraph_f1_custom",
    ),
)

METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        Metric(name="f1", task="concepts", per_image=concept_f1.f1),
        Metric(name="f1_secondary", task="concepts", per_image=concept_f1.f1_secondary, manual=True),
        Metric(name="f1_masked", task="concepts", per_image=concept_f1.f1_masked, official=False),
        OfLabels(name="macro_f1", shares=by_label.macro_f1),
        OfLabels(name="micro_f1", shares=by_label.micro_f1),
        OfLabels(name="macro_auroc", shares=by_label.macro_auroc, ranks=True),
        OfLabels(name="macro_average_precision", shares=by_label.macro_average_precision, ranks=True),
        Computed(name="rouge1", load=lambda *_: Rouge1(), per_image=rouge1),
        Computed(name="rouge_l", load=lambda *_: RougeL()),
        Computed(name="cider", load=lambda *_: Cider(), needs_references=True),
        Pooled(name="bleu4", shares=bleu4_shares, for_one="bleu4_sentence"),
        Computed(name="bleu4_sentence", load=lambda *_: SentenceBleu()),
        Computed(
            name="name_f1",
            load=lambda _, supplies: Overlap(NameFinder(supplies.concept_names)),
            needs_concept_names=True,
        ),
        *_with_precision_and_recall(_BERTSCORE),
        *_OTHER_OFFICIAL,
        *_with_precision_and_recall(_stand_in(_BERTSCORE)),
        *map(_stand_in, _OTHER_OFFICIAL),
        Computed(name="nli_consistency", load=_loader("nli_consistency"), models=("nli_consistency",)),
        Computed(name="findings_f1", load=_findings_f1, needs_findings=True),
        *_CLINICAL,
        *map(_stand_in, _CLINICAL),
        Mean(name="relevance", parts=("bertscore", "rouge1", "bleurt", "similarity")),
        Mean(name="factuality", parts=("umls_f1", "alignscore")),
        Mean(name="overall", parts=("relevance", "factuality")),
        Gain(name=IMAGE_GAIN, of="rouge1"),
    )
}
"""In the order in which they are reported, which a score's fingerprint covers."""

PROFILES = {"official": ("overall",), "open": ("rouge1", "bertscore_open", "nli_consistency", "name_f1")}


def find_metric(name: str) -> Metric | None:
    """One of raycap's, a `module:Name`, or one that an installed package has registered."""
    if name.startswith(f"{IMAGE_GAIN}/"):
        of = find_metric(name.partition("/")[2])
        return Gain(name=name, of=of.name) if isinstance(of, Computed | Figure | Mean) else None
    if name not in METRICS and (code := reference_of("metrics", name)):
        return Computed(name=name, load=lambda *_: OwnFunction(name, code), code=code)
    return METRICS.get(name)


def metric_named(name: str) -> Metric:
    if (metric := find_metric(name)) is None:
        raise InputError(f"There is no metric '{name}'. {suggest(name, {*METRICS, *PROFILES})}")
    return metric


def is_always_scored(name: str) -> bool:
    return name in METRICS and METRICS[name].per_image is not None


def measures_of(names: Iterable[str]) -> list[str]:
    """The metrics that are computed directly: a mean stands for its parts, and a gain for its metric."""

    def measures(name: str) -> list[str]:
        if isinstance(metric := find_metric(name), Gain):
            return measures(metric.of)
        return measures_of(metric.parts) if isinstance(metric, Mean) else [name]

    return list(dict.fromkeys(each for name in names for each in measures(name)))


def gains_in(names: Iterable[str]) -> list[Gain]:
    return [each for each in map(find_metric, names) if isinstance(each, Gain)]


def pooled_in(names: Iterable[str]) -> list[Pooled]:
    return [each for each in map(find_metric, names) if isinstance(each, Pooled)]


def of_labels_in(names: Iterable[str]) -> list[OfLabels]:
    return [each for each in map(METRICS.get, names) if isinstance(each, OfLabels)]


def is_built_on_words(name: str) -> bool:
    """Whether it is one of raycap's caption metrics that take no model, and so next to no time."""
    return isinstance(METRICS.get(name), Computed | Pooled) and not needs_models([name])


def computed_for(names: Iterable[str]) -> list[Computed]:
    """The caption metrics whose scorers must run, to give these."""
    found = (each.of if isinstance(each, Figure) else each for each in map(find_metric, measures_of(names)))
    return list({each.name: each for each in found if isinstance(each, Computed)}.values())


def reported(names: Iterable[str]) -> list[str]:
    """All that these names and profiles give: BERTScore's three figures, and each mean whose parts ran."""
    asked = [name for one in names for name in PROFILES.get(one, [one])]
    running = [each.name for each in (*computed_for(asked), *pooled_in(asked))]
    measures = [
        name
        for name, each in METRICS.items()
        if name in running or (isinstance(each, Figure) and each.of.name in running)
    ]
    means = [name for name, each in METRICS.items() if isinstance(each, Mean)]
    own = [name for name in running if name not in METRICS]
    gains = sorted({each.name for each in gains_in(asked)})
    return measures + own + [name for name in means if set(measures_of([name])) <= set(measures)] + gains


def needs_images(names: Iterable[str]) -> bool:
    return any(each.needs_images for each in computed_for(names))


def needs_models(names: Iterable[str]) -> bool:
    return any(each.models for each in computed_for(names))


def needs_references(names: Sequence[str]) -> bool:
    return bool(gains_in(names)) or any(each.needs_references for each in computed_for(names))


def needs_concept_names(names: Iterable[str]) -> bool:
    return any(each.needs_concept_names for each in computed_for(names))


def needs_findings(names: Iterable[str]) -> bool:
    return any(each.needs_findings for each in computed_for(names))


def model_fields_of(names: Iterable[str]) -> list[str]:
    """The fields of `MetricModels` that name these metrics' models."""
    return list(dict.fromkeys(field for each in computed_for(names) for field in each.models))


def models_for(names: Iterable[str], models: MetricModels) -> dict[str, str]:
    return {field: name for field in model_fields_of(names) if (name := getattr(models, field))}


def code_for(names: Iterable[str]) -> dict[str, str]:
    """The `module:Name` of each of these that is the user's own."""
    return {each.name: each.code for each in computed_for(names) if each.code}


def require_caption_metrics(names: Sequence[str], models: MetricModels) -> None:
    for name in names:
        if (metric := find_metric(name)) is None or metric.task != "captions":
            known = [each.name for each in METRICS.values() if each.task == "captions"]
            raise InputError(f"There is no caption metric '{name}'. {suggest(name, known)}")
    for each in computed_for(names):
        if each.models and (given := getattr(models, each.models[0])) is None:
            raise InputError(
                f"{each.name} needs {each.model_hint}. Name it in `metric_models: {{{each.name}: ...}}`, or "
                f"for `raycap score` with --model {each.name}=..."
            )
        if each.stand_in and not _may_be_official(each.name, given):
            raise InputError(
                f"{given} is neither the model of {each.name} nor the path of a copy. For another model, "
                f"give it as that of {each.stand_in}, and ask for that metric."
            )


def _may_be_official(metric: str, name: str) -> bool:
    """A local copy has its shape checked as it loads."""
    is_local = name.startswith((".", "/", "~")) or Path(name).exists()
    return (
        is_local
        or name.removeprefix("hf-hub:").partition("@")[0] == MetricModels.model_fields[metric].default
    )
