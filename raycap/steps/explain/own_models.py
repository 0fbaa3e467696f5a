"""`explain`: boxes and heat maps from the job's own tagger and captioner.

It needs `captions` or `concepts`, and a `tagger` or a `captioner` with its `features`. scispaCy needs its
model `en_core_sci_sm`. Studies and volumes are refused.
"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, cast

from pydantic import Field

from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.explain.regions import Region, stored
from raycap.explain.terms import Term
from raycap.prompt_templates import fields_of
from raycap.steps.captions.caption import Caption
from raycap.steps.captions.prompt_inputs import Prompter, Prompting, prompter
from raycap.steps.captions.stored_thoughts import thinking_template
from raycap.steps.captions.train_captioner import merged_adapters, require_same_base, served, taught
from raycap.steps.captions.vision_tokens import captioner_input, is_vlm
from raycap.steps.concepts.train_tagger import CnnTraining
from raycap.steps.core.contract import Input, Node
from raycap.steps.core.corrections import Correction, Stored
from raycap.steps.core.inference import worker_device
from raycap.steps.core.stage import Compute, Site, Stage
from raycap.steps.explain.terms_and_frames import Explaining, frames_of

if TYPE_CHECKING:
    from raycap.explain.explainer import ConceptExplainer, WordExplainer
    from raycap.models.devices import Device

# Smaller than for inference: activation maps keep every layer's output for the backward passes.
_BATCH = 16
_IN_PROMPT = "prompt."


def _writer_of(node: Node) -> Node | None:
    """The nearest step behind the captions that wrote with the captioner which explains them."""
    behind = node.input("captions").lineage() if "captioner" in node.inputs else []
    writers = (each for each in reversed(behind) if isinstance(each.step, Caption))
    return next((each for each in writers if each.input("model") is node.input("captioner")), None)


def _prompt_inputs(node: Node | None) -> dict[str, Node]:
    return node.step.prompt_inputs(node) if node and isinstance(node.step, Prompting) else {}


def _had_another_prompt(stored: Stored) -> bool:
    if (writer := _writer_of(stored.node)) is None:
        return False
    own = stored.node.step.prompt or cast(Caption, writer.step).prompt
    return bool(_prompt_inputs(writer)) or own != stored.node.step.prompt


_BARE_PROMPT = Correction(
    "bare-prompt",
    "rows",
    "an earlier raycap did not give the captioner the prompt that it wrote the captions with",
    _had_another_prompt,
)


class Explain(Explaining):
    kind = "explain"
    corrections = (merged_adapters("captioner"), _BARE_PROMPT, thinking_template("rows"))

    tagger: Annotated[str | None, Input("tagger")] = None
    """The step that trained a CNN tagger, whose activation maps place the concepts."""
    captioner: Annotated[str | None, Input("captioner", "instructblip", "vlm")] = None
    """The step that gives the captioner, whose Q-Former places the caption's words."""
    features: Annotated[str | None, Input("tokens")] = None
    """The step that gives that captioner's vision tokens."""
    prompt: str | None = Field(None, min_length=1)
    """The captioner's instruction. By default, the one that it wrote the captions with."""
    words: int = Field(2, ge=0, le=100)
    """How many of the caption's other words to add: those that rest most on one part of the image."""
    sure_from: float = Field(0.5, ge=0, le=1)
    """A box with a lower confidence than this is marked as uncertain."""

    def check(self, node: Node) -> None:
        super().check(node)
        if self.tagger is None and self.captioner is None:
            raise InputError("give `tagger`, `captioner` or both. To ask a VLM instead, use explain_vlm")
        if self.tagger and not isinstance(node.input("tagger").step, CnnTraining):
            raise InputError(f"'{self.tagger}' is not a CNN tagger, so it has no activation maps")
        if (self.captioner is None) != (self.features is None) or (self.captioner and not self.captions):
            raise InputError("`captioner` goes with `features` and `captions`")
        if self.captioner:
            require_same_base(node, "captioner")
            if is_vlm(node.input("features")):
                raise InputError(
                    "it cannot place a vlm's words, because it reads them off InstructBLIP's Q-Former. "
                    "Leave out `captioner` and `features`, or use explain_vlm to ask the model itself"
                )
            if (learnt := _prompt_inputs(node.input("captioner"))) and not _writer_of(node):
                raise InputError(
                    f"'{self.captioner}' was trained with {' and '.join(learnt)} in its prompts, so it can "
                    f"explain only captions that come from it, and '{self.captions}' do not"
                )

    def stage(self, site: Site) -> Stage:
        node, frames = site.node, {}
        inputs = self.text_inputs(node)
        if self.tagger:
            inputs["images"] = node.input("images")
            frames["images"] = node.input("images")
        if self.captioner:
            inputs["features"] = captioner_input(node.input("features"))
            inputs |= {_IN_PROMPT + name: each for name, each in _prompt_inputs(_writer_of(node)).items()}
            frames["features"] = node.input("features").input("images")
        load = partial(self._load, node, list(inputs), frames, site.placement)
        batch = self.batch(site.placement, _BATCH, _BATCH)
        return Stage(list(inputs.values()), load, batch, reads_files=True, reads_text=self.text_fields(node))

    def text_fields(self, node: Node) -> tuple[str, ...]:
        if not self.captioner:
            return ()
        if self.prompt:
            return tuple(sorted(fields_of(self.prompt)))
        writer = _writer_of(node) or node.input("captioner")
        return writer.step.text_fields(writer)

    def _concept_explainer(self, node: Node, device: "Device") -> "ConceptExplainer":
        from raycap.explain.explainer import ConceptExplainer

        tagger = node.input("tagger")
        model = device.serve(cast(CnnTraining, tagger.step).trained(tagger))
        return ConceptExplainer(model, tagger.fit.facts["vocabulary"], self.sure_from)

    def _word_explainer(self, node: Node, device: "Device") -> "WordExplainer":
        from raycap.explain.explainer import WordExplainer

        source, tokens = node.input("captioner"), node.input("features")
        return WordExplainer(cast(Any, served(source, tokens, device)), self.words, self.sure_from)

    def _prompter(self, node: Node) -> Prompter:
        if writer := _writer_of(node):
            return cast(Caption, writer.step).prompter_of(writer, self.prompt)
        prompt, quoting = taught(node.input("captioner"))
        return prompter(self.prompt or prompt, quoting, {})

    def _load(
        self, node: Node, fields: list[str], frames: Mapping[str, Node], placement: Placement
    ) -> Compute:
        from raycap.explain.explainer import View

        device, read = worker_device(placement, self.precision), self.term_reader(node)
        by_tagger = self._concept_explainer(node, device) if self.tagger else None
        by_captioner = self._word_explainer(node, device) if self.captioner else None
        prompt = self._prompter(node) if self.captioner else None
        quoted = list(_prompt_inputs(_writer_of(node)))

        def compute(ids: list[str], *values: Any) -> list[list[str]]:
            batch = dict(zip([*fields, "files", "text"], values, strict=False))
            text = batch.get("text") or [{}] * len(ids)
            views = {
                name: View(device.put(batch[name]), frames_of(each, ids, batch["files"]))
                for name, each in frames.items()
            }
            captions, terms = read(batch)
            placed = [{term: term.framed() for term in row if term.is_modality} for row in terms]
            if by_tagger:
                found = by_tagger(views["images"], [[t for t in row if not t.is_modality] for row in terms])
                placed = _merged(placed, found)
            if by_captioner and prompt:
                prompts = [
                    prompt(**{name: batch[_IN_PROMPT + name][row] for name in quoted}, text=text[row])
                    for row in range(len(ids))
                ]
                placed = _merged(placed, by_captioner(views["features"], prompts, captions, terms, placed))
            return [stored(row.values()) for row in placed]

        return compute


def _merged(first: list[dict[Term, Region]], second: list[dict[Term, Region]]) -> list[dict[Term, Region]]:
    return [one | other for one, other in zip(first, second, strict=True)]
