"""An export's model cards."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

import raycap
from raycap.exporting.models import About
from raycap.job import cautions
from raycap.job.graph import Graph
from raycap.steps.core.contract import Node

_TEMPLATES = Environment(
    loader=PackageLoader("raycap.exporting"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
# A name of the user's stays inside its code span.
_TEMPLATES.filters["code"] = lambda text: f"`{' '.join(str(text).replace('`', ' ').split())}`"
_TEMPLATES.filters["text"] = lambda text: re.sub(r"[\\<\[*]", r"\\\g<0>", " ".join(text.split()))


class Cards:
    def __init__(self, record: Mapping[str, Any], graph: Graph, metrics: Mapping[str, Any]) -> None:
        self.graph, self.metrics = graph, metrics
        self.common = {
            "version": raycap.__version__,
            "corpus": PurePosixPath(record["job"].get("data") or "").name,
            "warnings": record.get("warnings") or list(cautions.of_metrics(metrics)),
        }

    def write_model(self, node: Node, about: About, folder: Path, carries: Sequence[str]) -> None:
        built_on_it = [each for each in self.graph.nodes.values() if node in each.lineage()]
        # A folder's path tells of this machine, and nothing of the model.
        bases = [
            source.with_revision if source.revision else Path(source.name).name
            for each in node.lineage()
            for named in each.models.values()
            for source in named.parts
        ]
        self._write(
            f"{node.step.yields.removeprefix('sequence_')}.md",
            folder,
            name=folder.name,
            step=node.step,
            facts=node.fit.facts,
            about=about,
            bases=list(dict.fromkeys(bases)),
            scores=self._scores(built_on_it),
            carries=carries,
        )

    def write_overview(self, outcome: Mapping[str, Any], folder: Path, models_only: bool) -> None:
        submitted = list(self.graph.submitted.values())
        self._write(
            "overview.md",
            folder,
            scores=self._scores(submitted),
            loadable=submitted and not models_only,
            **outcome,
        )

    def _scores(self, nodes: Sequence[Node]) -> list[tuple[str, str, str, float, float | None]]:
        """Step, split, metric, score, and the best score that needs no image."""
        rows = []
        for node in nodes:
            blind = self.metrics.get("blind", {}).get(node.step.yields, {}).get("scores", {})
            controls = self.metrics.get("controls", {}).get(node.name, {})
            for split, values in self.metrics.get("steps", {}).get(node.name, {}).items():
                gain = {name: each for name, each in controls.get(split, {}).items() if name == "image_gain"}
                is_chosen = split in self.metrics.get("chosen_on", {}).get(node.name, ())
                rows += [
                    (
                        node.name,
                        split + " (chosen on)" * is_chosen,
                        metric,
                        value,
                        blind.get(split, {}).get(metric),
                    )
                    for metric, value in (values | gain).items()
                ]
        return rows

    def _write(self, template: str, folder: Path, **values: Any) -> None:
        text = _TEMPLATES.get_template(template).render(self.common | values)
        (folder / "README.md").write_text(text, encoding="utf-8")
