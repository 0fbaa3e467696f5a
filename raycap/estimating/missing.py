"""Finds every model and file that a job names and cannot get."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from raycap.errors import InputError
from raycap.job.fingerprints import Fingerprints
from raycap.metrics.settings import MetricModels
from raycap.pretrained import Source, Unavailable, require_weights
from raycap.steps.core.contract import Node
from raycap.steps.scoring.metric_settings import MODEL_PREFIX


@dataclass
class Missing:
    name: str
    problem: str
    command: str | None = None
    """It puts the model in the Hugging Face cache, where the job finds it unchanged."""
    steps: list[str] = field(default_factory=list)


@dataclass
class Supplies:
    """Each is looked for once, and apart from the plan, which stops at a step's first problem."""

    models: dict[Node, dict[str, Source]] = field(default_factory=dict)
    """Those that are there, by their settings' names."""
    missing: dict[str, Missing] = field(default_factory=dict)
    lacks: dict[Node, list[InputError]] = field(default_factory=dict)

    def note(self, node: Node, name: str, error: InputError, what: str = "") -> None:
        command = error.command if isinstance(error, Unavailable) else None
        said = error.summary if isinstance(error, Unavailable) else f"{error} {what}".strip()
        # Two spellings of one model have one command.
        steps = self.missing.setdefault(command or name, Missing(name, said, command)).steps
        steps += [node.step_name] * (node.step_name not in steps)
        self.lacks.setdefault(node, []).append(error)


def supplies_of(nodes: Iterable[Node], prints: Fingerprints, stored: Container[Node]) -> Supplies:
    supplies, refused = Supplies(), dict[str, InputError]()
    for node in nodes:
        supplies.models[node] = found = {}
        for setting, name in node.step.model_names().items():
            try:
                if name in refused:
                    raise refused[name]
                source = prints.source(name)
                if node not in stored and not setting.endswith("_tokenizer"):
                    require_weights(source)
                found[setting] = source
            except InputError as error:
                refused[name] = error
                supplies.note(node, name, error, _what(setting))
        for name in node.step.file_names():
            try:
                prints.of_file(name)
            except InputError as error:
                supplies.note(node, name, error)
    return supplies


def _what(setting: str) -> str:
    """A metric's setting says which files it takes, and under what licence."""
    about = MetricModels.model_fields.get(setting.removeprefix(MODEL_PREFIX))
    return f"`{setting}`: {about.description}" if about and setting.startswith(MODEL_PREFIX) else ""
