"""What raycap says of one image."""

from dataclasses import dataclass, field
from typing import Any, Self


class Concept(str):
    """A CUI, which also knows its name and its probability."""

    name: str | None
    probability: float | None

    def __new__(cls, cui: str, name: str | None = None, probability: float | None = None) -> Self:
        concept = super().__new__(cls, cui)
        concept.name, concept.probability = name, probability
        return concept

    @property
    def cui(self) -> str:
        return str(self)


class Candidate(str):
    """A caption, which also knows the score by which its decoder ranked it."""

    score: float | None
    is_cut: bool
    """Whether it reached `max_tokens` before the model had ended it."""

    def __new__(cls, text: str, score: float | None = None, is_cut: bool = False) -> Self:
        candidate = super().__new__(cls, text)
        candidate.score, candidate.is_cut = score, is_cut
        return candidate

    @property
    def text(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Record:
    id: str
    caption: str | None = None
    """As in the submission. None if the job writes no captions."""
    candidates: list[Candidate] = field(default_factory=list)
    """The n-best captions, best first."""
    concepts: list[Concept] = field(default_factory=list)
    """As in the submission, best first."""
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    """Why the image could not be read. The record then holds nothing else."""
    probabilities: dict[str, float] = field(default_factory=dict)
    """Every label's, whether it was chosen or not. For a model of over 100 labels, only on request."""
    embedding: list[float] | None = None
    """The image's vector, if the run is one of embeddings, such as `raycap embed` makes."""
    unfamiliar: bool | None = None
    """Whether it is unlike the training images. None if the run cannot tell."""

    def as_dict(self) -> dict[str, Any]:
        """In plain values, which JSON can hold."""
        return {
            "id": self.id,
            "caption": self.caption,
            "candidates": [{"text": each.text, "score": each.score} for each in self.candidates],
            "concepts": [
                {"cui": each.cui, "name": each.name, "probability": each.probability}
                for each in self.concepts
            ],
            "probabilities": self.probabilities,
            "unfamiliar": self.unfamiliar,
            "warnings": self.warnings,
            "error": self.error,
            **({} if self.embedding is None else {"embedding": self.embedding}),
        }
