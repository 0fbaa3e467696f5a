"""`train_joint`: trains InstructBLIP to caption, and its queries to tell an image's concepts and words.

With `losses.caption: 0`, the step warms up a new Q-Former without running the language model. A second step
can then continue from it with all the losses.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

from pydantic import Field, model_validator

from raycap.corpus.columnar.unknown import partly_known, unknown_in
from raycap.corpus.corpus import Corpus
from raycap.errors import InputError
from raycap.metrics.rouge import words_of
from raycap.settings import Settings
from raycap.steps.captions.train_captioner import Example, TrainCaptioner
from raycap.steps.captions.vision_tokens import is_vlm
from raycap.steps.core.contract import Context, Facts, Node
from raycap.steps.core.training import Encode, train

if TYPE_CHECKING:
    from raycap.models.devices import Device
    from raycap.training.objective import Objective

Key = tuple[str, str]
"""A loss's name, and a word or a concept's name."""


class JointLosses(Settings):
    caption: float = Field(1.0, ge=0)
    """The weight of the caption's cross-entropy. At 0 the language model is not run, which is quick."""
    concepts: float = Field(0.0, ge=0)
    """The weight of the queries' loss on the image's concepts."""
    words: float = Field(1.0, ge=0)
    """The weight of the queries' loss on which words the caption has."""

    @model_validator(mode="after")
    def _teaches_the_queries(self) -> Self:
        if not (self.concepts or self.words):
            raise ValueError("`concepts` or `words` must be above 0. Without both, use train_captioner")
        return self


class TrainJoint(TrainCaptioner):
    kind = "train_joint"

    losses: JointLosses = JointLosses()
    """The weight of each loss."""
    terms: int = Field(256, ge=1, le=10_000)
    """How many of the commonest words and concepts the queries learn."""

    def check(self, node: Node) -> None:
        super().check(node)
        if is_vlm(node.input("features")):
            raise InputError("a vlm has no queries. Use train_captioner")
        if not self.losses.caption and self.recipe != "bridge":
            raise InputError("with no caption loss the language model learns nothing. Set `recipe: bridge`")

    def also_reads(self, corpus: Corpus) -> Any:
        names = self._concept_names(corpus)
        unknown = {key: sorted(unknown_in(row)) for key, row in names.items() if unknown_in(row)}
        return [super().also_reads(corpus), names, *[unknown] * bool(unknown)]

    def _concept_names(self, corpus: Corpus) -> dict[str, list[str]]:
        def named(cuis: Iterable[str]) -> list[str]:
            return [corpus.names.get(cui, cui) for cui in cuis]

        return {
            key: partly_known(named(cuis), named(unknown_in(cuis)))
            for split in (self.fit_splits() if self.losses.concepts else ())
            for key, cuis in corpus.labels(split, "concepts").items()
        }

    def fit(self, context: Context) -> Facts:
        data, names = self.examples(context), self._concept_names(context.corpus)
        found = {
            key: {("concepts", name) for name in names.get(key, ())}
            | {("words", word) for word in words_of(example.caption) if self.losses.words}
            for part in data
            for key, example in part.labels.items()
        }
        counts = Counter(term for key in data[0].labels for term in found[key])
        if not counts:
            raise InputError(f"{context.node.name}: no training image has a concept or a word to learn.")
        commonest = sorted(counts, key=lambda term: (-counts[term], term))[: self.terms]
        shares = {term: counts[term] / (len(data[0].labels) + 1) for term in commonest}
        places = {term: place for place, term in enumerate(commonest)}
        held = {key: sorted(places[term] for term in own & places.keys()) for key, own in found.items()}
        concepts = {name: place for (loss, name), place in places.items() if loss == "concepts"}
        for key in held:
            unknown = unknown_in(names[key]) & concepts.keys() if key in names else concepts.keys()
            held[key] = partly_known(held[key], map(concepts.__getitem__, unknown))
        return train(context, self, partial(self._joint, context.node, shares, held), data)

    def _joint(
        self, node: Node, shares: Mapping[Key, float], held: Mapping[str, list[int]], device: "Device"
    ) -> tuple["Objective", Encode]:
        from raycap.captions.captioner import Captioner
        from raycap.captions.instructblip.joint import JointObjective, Term, Termed

        model = cast(Captioner, self._model(node, node.input("features"), device))
        terms = [Term(text, share, getattr(self.losses, loss)) for (loss, text), share in shares.items()]

        def encode(examples: list[Example]) -> list[Termed]:
            rows = model.text.targets([example.caption for example in examples], self.max_tokens)
            return [Termed(row, each.prompt, held[each.id]) for row, each in zip(rows, examples, strict=True)]

        return JointObjective(model, terms, self.losses.caption, self.qformer_rate), encode
