"""The `metric_models` block of a job: the model behind each metric."""

from typing import Annotated

from pydantic import Field

from raycap.settings import Settings, Unhashed

# A model's commit or content enters a fingerprint, and its place does not.
_Named = Annotated[str, Field(min_length=1), Unhashed()]
_Optional = Annotated[str | None, Field(min_length=1), Unhashed()]


class MetricModels(Settings):
    """An official metric takes only its own model, or a local copy of it. The others take any."""

    bertscore: _Named = "microsoft/deberta-xlarge-mnli"
    """The official BERTScore model, or the path of a copy."""
    bleurt: _Named = "lucadiliello/BLEURT-20-D12"
    """The official BLEURT model, or the path of a copy."""
    similarity: _Named = "lion-ai/MedImageInsights"
    """The official image-caption similarity model, or the path of a copy."""
    alignscore: _Named = "yzha/AlignScore"
    """The official AlignScore checkpoint, or the path of a copy."""
    alignscore_tokenizer: _Named = "FacebookAI/roberta-base"
    """The tokenizer of the AlignScore checkpoint."""
    umls_f1: _Optional = None
    """The path of the official MedCAT pack, which needs a UMLS licence."""
    chexbert_f1: _Named = "StanfordAIMI/RRG_scorers"
    """The repository that holds CheXbert's `chexbert.pth`, or the path of that file."""
    chexbert_tokenizer: _Named = "google-bert/bert-base-uncased"
    """The BERT that gives the CheXbert checkpoint its tokenizer and its shape."""
    radgraph_f1: _Named = "StanfordAIMI/RRG_scorers"
    """The repository that holds `radgraph-xl.tar.gz`, or a folder that it was unpacked into."""

    bertscore_open: _Named = "sentence-transformers/all-MiniLM-L6-v2"
    """Any text encoder, for BERTScore under the name `bertscore_open`."""
    bertscore_open_layer: int | None = Field(None, ge=1)
    """The layer of that encoder whose states are compared. By default, the last."""
    nli_consistency: _Named = "cross-encoder/nli-deberta-v3-xsmall"
    """A natural language inference model, which judges whether the gold caption supports the predicted
    one."""

    bleurt_custom: _Optional = None
    """Any BLEURT checkpoint, for the metric `bleurt_custom`."""
    similarity_custom: _Optional = None
    """Any image-text model, for the metric `similarity_custom`."""
    alignscore_custom: _Optional = None
    """Any AlignScore checkpoint, for the metric `alignscore_custom`."""
    umls_f1_custom: _Optional = None
    """Any MedCAT pack, for the metric `umls_f1_custom`."""
    chexbert_f1_custom: _Optional = None
    """Any checkpoint in CheXbert's form, for the metric `chexbert_f1_custom`."""
    radgraph_f1_custom: _Optional = None
    """Any folder in RadGraph-XL's form, for the metric `radgraph_f1_custom`."""
