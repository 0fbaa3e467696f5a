"""Records the user's own code in a run, so that the run can be read without importing any of it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Self

from raycap.errors import InputError
from raycap.job.run_record import UNKNOWN_LABELS
from raycap.job.spec.schema import Job, validate
from raycap.plugins.loading import code_in_use, code_of
from raycap.plugins.names import is_reference
from raycap.steps.core.contract import Input, Node, Step
from raycap.store.folder import Folder

OWN_CODE = "own_code"
"""The folder of a run that holds a copy of that code. raycap never imports from it."""


class _Outline(Step):
    """Stands for a step of the user's. It has that step's place in the graph, and does nothing."""

    inputs: dict[str, tuple[str | list[str], list[Any]]]
    """By field, the steps that it names and the products that it takes."""
    copies: int
    has_rows: bool
    learns_from: tuple[str, ...]

    @property
    def applies(self) -> bool:
        return self.has_rows

    def fit_splits(self) -> tuple[str, ...]:
        return self.learns_from

    def links(self) -> Iterator[tuple[str, Input, str | list[str]]]:
        return ((field, Input(*products), link) for field, (link, products) in self.inputs.items())

    def members(self) -> Sequence[Self]:
        return [self] * self.copies


@cache
def _outline_class(kind: str, yields: Any, reveals: Any) -> type[_Outline]:
    outline: Any = type("Outline", (_Outline,), {"__module__": __name__})
    outline.kind, outline.yields, outline.reveals = kind, yields, reveals
    return outline


def outlines_of(job: Job) -> dict[str, Any]:
    """For run.json."""
    return {
        name: {
            "class": [step.kind, step.yields, step.reveals],
            "use": step.use,
            "inputs": {field: [link, mark.products] for field, mark, link in step.links()},
            "copies": len(step.members()),
            "has_rows": step.applies,
            "learns_from": step.fit_splits(),
        }
        for name, step in job.steps.items()
        if is_reference(step.use)
    }


def recorded_job(
    record: Mapping[str, Any], document: Mapping[str, Any] | None = None, importing: Collection[str] = ()
) -> Job:
    """The job of a run.json, or `document`, a changed form of it.

    Of the user's own steps, only those that `importing` names are imported. The others are outlines.
    """
    document = record["job"] if document is None else document
    steps, imported = dict(document["steps"]), set()
    for name, outline in record.get("own_steps", {}).items():
        if name in importing:
            steps[name] = steps[name] | {"use": outline["use"]}
            imported.add(outline["use"])
        else:
            fields = {field: value for field, value in outline.items() if field != "class"}
            steps[name] = _outline_class(*outline["class"])(**fields)
    columns = {**document.get("columns", {}), "all_known": UNKNOWN_LABELS not in record}
    return validate({**document, "steps": steps, "columns": columns}, recorded=imported)


def digests_of(node: Node) -> dict[str, str]:
    """Of the code that applying this node runs."""
    return {reference: code_of(reference).digest for reference in node.step.own_code().values()}


def keep_source(out: Folder) -> None:
    for path, text in {path: text for code in code_in_use() for path, text in code.files.items()}.items():
        out.write(f"{OWN_CODE}/{path}", text.encode())


def require_same_code(run: Folder, record: Mapping[str, Any], nodes: Iterable[Node]) -> None:
    """What the run learnt belongs to the code that it had then."""
    for node in nodes:
        for reference, digest in record["steps"].get(node.name, {}).get("code", {}).items():
            if not isinstance(node.step, _Outline) and reference not in node.step.own_code().values():
                raise InputError(
                    f"'{node.name}' needs {reference}, by a short name that no installed package registers "
                    "now. Install that package."
                )
            try:
                if (code := code_of(reference)).digest != digest:
                    raise InputError(f"The module {code.module} in {code.root} has changed since the run.")
            except InputError as error:
                copy = f"{run.address}/{OWN_CODE}"
                kept = f" The run's own copy is in {copy}." if (run / OWN_CODE).names() else ""
                raise InputError(f"'{node.name}' needs {reference}. {error}{kept}") from error
