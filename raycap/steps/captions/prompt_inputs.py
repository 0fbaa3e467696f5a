"""What a captioner's prompt holds beside its instruction: the study's text, similar captions and concepts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from raycap.captions.settings import Quoting
from raycap.corpus.corpus import Corpus
from raycap.errors import InputError
from raycap.prompt_templates import as_values, fields_of, fill
from raycap.retrieval.neighbours import neighbours_in
from raycap.steps.core.contract import Input, Node, Step

Prompter = Callable[..., str]
"""Takes an image's rows of `prompt_inputs`, by their fields' names, and its own `text`."""


class Prompting(Step):
    neighbours: Annotated[str | None, Input("neighbours")] = None
    """A retrieval step, whose captions are quoted in each prompt."""
    concepts: Annotated[str | None, Input("concepts")] = None
    """A step whose concepts are named in each prompt."""

    def instruction(self, node: Node) -> str:
        raise NotImplementedError

    def text_fields(self, node: Node) -> tuple[str, ...]:
        return tuple(sorted(fields_of(self.instruction(node))))

    def prompt_inputs(self, node: Node) -> dict[str, Node]:
        return {name: node.input(name) for name in ("neighbours", "concepts") if name in node.inputs}

    def require_as_trained(self, node: Node, model: Node) -> None:
        """A model that learnt to lean on its prompt writes far worse captions without it."""
        learnt = self.prompt_inputs(model)
        if lacking := [name for name in learnt if name not in node.inputs]:
            fields = ", ".join(f"`{name}: {learnt[name].step_name}`" for name in lacking)
            raise InputError(
                f"'{model.step_name}' was trained with {' and '.join(lacking)} in its prompts, and this step "
                f"gives it none. Add {fields}"
            )

    def named_in_prompts(self, corpus: Corpus) -> Mapping[str, str]:
        if self.concepts and not corpus.names:
            raise InputError(f"{corpus.address} has no cui_mapping.csv, so its concepts have no names.")
        return corpus.names if self.concepts else {}

    def also_reads(self, corpus: Corpus) -> Any:
        more = super().also_reads(corpus)
        return [more, self.named_in_prompts(corpus)] if self.concepts else more


def prompter(prompt: str, quoting: Quoting, names: Mapping[str, str]) -> Prompter:
    def filled(
        neighbours: Sequence[str] = (), concepts: Sequence[str] = (), text: Mapping[str, str] | None = None
    ) -> str:
        references = [each.caption for each in neighbours_in(neighbours)]
        return quoting.added_to(
            fill(prompt, **as_values(text or {})),
            references,
            [names[cui] for cui in concepts if cui in names],
        )

    return filled
