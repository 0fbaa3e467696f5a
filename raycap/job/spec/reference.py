"""The manual's reference of steps and settings, in Markdown, made from their own descriptions."""

import inspect
import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import to_jsonable_python

from raycap.job.spec.schema import Job
from raycap.settings import SPEED_ONLY, marks_of
from raycap.steps.core.contract import File, Input, Model, Step
from raycap.steps.kinds import KINDS

_OPENING = """# Reference of steps and settings

Every field of a job file, every kind of step and every setting, with its default. [Jobs](jobs.md) explains
the file, and [Concepts](concepts.md) and [Captions](captions.md) show the steps at work.

A setting with no default is required. Where a block's default lists values, they are that step's own
defaults, and the block's table gives the rest. Change any setting with `--set`, as in
`--set tagger.train.epochs=20`. The step is then computed again, unless the setting "keeps stored results".

`make schema` writes this page from the descriptions in the code, so edit those and not the page.
"""
_SHARED_BY = 5
_TYPES = {bool: "true or false", int: "whole number", float: "number", str: "text", dict: "mapping"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}

Block = type[BaseModel]


class _Row(NamedTuple):
    name: str
    takes: str
    default: str
    meaning: str


def reference_text() -> str:
    blocks = _blocks([Job, *KINDS.values()])
    rows = {kind: _rows(step, blocks) for kind, step in sorted(KINDS.items())}
    shared = _shared(rows)
    families = defaultdict(list)
    for kind in rows:
        families[KINDS[kind].__module__.split(".")[2]].append(kind)

    parts = [_OPENING, "| Family | Kinds of step |\n|---|---|"]
    for family, kinds in sorted(families.items()):
        parts[-1] += f"\n| {family.capitalize()} | {', '.join(f'[`{kind}`](#{kind})' for kind in kinds)} |"
    parts += ["## The job's fields", _table(_rows(Job, blocks))]
    for family, kinds in sorted(families.items()):
        parts.append(f"## Steps: {family}")
        for kind in kinds:
            parts += _step(kind, rows[kind], shared)
    parts += ["## Shared settings", "Each step names those of these that it takes.", _table(shared)]
    parts.append("## Blocks of settings")
    for block, title in sorted(blocks.items(), key=lambda each: each[1]):
        parts += f"### {title}", _one_line(block.__doc__), _table(_rows(block, blocks))
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def _step(kind: str, rows: list[_Row], shared: list[_Row]) -> list[str]:
    """A step is described by its class, or else by its module, whose description begins with its kinds."""
    step = KINDS[kind]
    described = step.__doc__ or re.sub(r"^`[^:]*: ", "", sys.modules[step.__module__].__doc__ or "")
    summary, *details = map(_one_line, described.split("\n\n"))
    common = ", ".join(f"`{row.name}`" for row in rows if row in shared)
    return [
        f"### `{kind}`",
        f"{summary[:1].upper()}{summary[1:]} Yields **{step.yields}**.",
        *details,
        _table(row for row in rows if row not in shared),
        common and f"It also takes the [shared settings](#shared-settings) {common}.",
    ]


def _shared(rows: dict[str, list[_Row]]) -> list[_Row]:
    """The optional settings that are the same in many steps, other than inputs. No name comes twice."""
    found: dict[str, _Row] = {}
    for row, count in Counter(row for own in rows.values() for row in own).most_common():
        if count >= _SHARED_BY and row.default and "yields" not in row.takes:
            found.setdefault(row.name, row)
    return sorted(found.values())


def _blocks(models: Iterable[Block]) -> dict[Block, str]:
    """Every block of settings inside these, with a heading made of the name that most fields give it."""
    names = defaultdict[Block, Counter[str]](Counter)

    def visit(model: Block) -> None:
        for name, info in model.model_fields.items():
            for block in _models_in(info.annotation):
                if block is not Step:
                    names[block][name] += 1
                    if names[block].total() == 1:
                        visit(block)

    for model in models:
        visit(model)
    titles: dict[Block, str] = {}
    for block, counts in names.items():
        title = f"The `{counts.most_common(1)[0][0]}` block"
        titles[block] = f"{title} ({block.__name__})" if title in titles.values() else title
    return titles


def _models_in(annotation: Any) -> Iterator[Block]:
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for part in get_args(annotation):
        yield from _models_in(part)


def _rows(model: Block, blocks: dict[Block, str]) -> list[_Row]:
    """Inputs come first."""
    rows = []
    for name, info in model.model_fields.items():
        if name != "use" and SkipJsonSchema not in map(type, marks_of(info)):
            default = (
                "" if info.is_required() else f"`{_written(info.get_default(call_default_factory=True))}`"
            )
            meaning = _one_line(info.description)
            meaning += " Keeps stored results." * any(mark is SPEED_ONLY for mark in marks_of(info))
            rows.append(_Row(info.alias or name, _takes(info, blocks), default, meaning))
    return sorted(rows, key=lambda row: "yields" not in row.takes)


def _takes(info: FieldInfo, blocks: dict[Block, str]) -> str:
    marks, kind = list(marks_of(info)), _type(info.annotation, blocks)
    for mark in marks:
        if isinstance(mark, Input):
            wanted = f"step that yields {' or '.join(mark.products)}"
            return f"list, each a {wanted}" if kind.startswith("list") else wanted
        if isinstance(mark, Model | File):
            kind = kind.replace("text", "model's name or folder" if isinstance(mark, Model) else "path")
    bounds = [
        f"{sign} {getattr(mark, field):,}"
        for field, sign in _BOUNDS.items()
        for mark in info.metadata
        if getattr(mark, field, None) is not None
    ]
    return f"{kind} {' and '.join(bounds)}".strip()


def _type(annotation: Any, blocks: dict[Block, str]) -> str:
    origin, parts = get_origin(annotation), [part for part in get_args(annotation) if part is not NoneType]
    if origin is Annotated:
        return _type(parts[0], blocks)
    if origin is Literal:
        return ", ".join(f"`{_written(part)}`" for part in parts)
    if origin in (Union, UnionType):
        return ", or ".join(dict.fromkeys(_type(part, blocks) for part in parts))
    if origin in (list, tuple, set, frozenset):
        return "list" if parts[0] is Any else f"list of {_type(parts[0], blocks)}"
    if origin is dict and (inner := next(_models_in(annotation), None)) in blocks:
        return f"mapping, each a {_type(inner, blocks)}"
    if annotation in blocks:
        return f"[block](#{re.sub(r'[^a-z0-9_ ]', '', blocks[annotation].lower()).replace(' ', '-')})"
    return _TYPES.get(origin or annotation, "any")


def _written(value: Any) -> str:
    """As in a job file. A block gives only the values that are not its class's defaults."""
    if isinstance(value, BaseModel):
        own = value.model_dump(exclude_defaults=True)
        return "{" + ", ".join(f"{name}: {_written(each)}" for name, each in own.items()) + "}"
    if isinstance(value, str) and re.fullmatch(r"[\w./-]+", value):
        return value
    return json.dumps(to_jsonable_python(value), ensure_ascii=False).replace("`", "'")


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def _table(rows: Iterable[_Row]) -> str:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in (f"`{name}`", *rest)) for name, *rest in rows]
    header = "| Setting | Takes | Default | Meaning |\n|---|---|---|---|\n"
    return header + "".join(f"| {line} |\n" for line in lines) if lines else ""
