"""The JSON Schema of a job file, for editors."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from raycap.job.spec.files import MAX_EXTENDS
from raycap.job.spec.schema import JOB_FORMAT, Job
from raycap.plugins.names import REFERENCE
from raycap.steps.core.contract import Step
from raycap.steps.kinds import KINDS

SCHEMA_FILE = "job.schema.json"


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def job_schema() -> dict[str, Any]:
    """It describes one file as written. A file that extends another may leave out what that one gives."""
    kinds = dict(sorted(KINDS.items()))
    models: list[Any] = [Job, *kinds.values()]
    links, whole = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_Generator
    )
    blocks = whole["$defs"]
    job, settings, required, fields = blocks.pop("Job"), [], [], set()
    del blocks["Step"]
    for kind, step in kinds.items():
        link, is_kind = (
            links[step, "validation"],
            {"properties": {"use": {"const": kind}}, "required": ["use"]},
        )
        block = blocks[link["$ref"].rpartition("/")[2]]
        fields |= block["properties"].keys()
        settings.append({"if": is_kind, "then": link})
        required.append({"if": is_kind, "then": {"required": block.pop("required")}})
    use = {
        "description": Step.model_fields["use"].description,
        "anyOf": [{"enum": list(kinds)}, {"type": "string", "pattern": f"^{REFERENCE}$"}],
    }
    blocks["step"] = {
        "type": ["object", "null"],
        "properties": {"use": use},
        "if": {"type": "object", "required": ["use"]},
        "then": {"allOf": settings},
        "else": {"propertyNames": {"enum": sorted(fields)}},
    }
    blocks["whole_step"] = {"type": "object", "required": ["use"], "allOf": required}

    own = job["properties"]
    own["format"]["maximum"] = JOB_FORMAT
    own["steps"]["additionalProperties"] = {"$ref": "#/$defs/step"}
    own["extends"] = {
        "description": "A job file or a bundled job to build on, or a list of them.",
        "type": ["string", "array"],
        "items": {"type": "string"},
        "maxItems": MAX_EXTENDS,
    }
    alone = {
        "required": job.pop("required"),
        "properties": {"steps": {"additionalProperties": {"$ref": "#/$defs/whole_step"}}},
    }
    return {
        "$schema": _Generator.schema_dialect,
        **job,
        "title": "A raycap job",
        "if": {"not": {"required": ["extends"]}},
        "then": alone,
        "$defs": blocks,
    }


def schema_text() -> str:
    """Each block has one line, which keeps the file short and its changes readable."""
    schema = job_schema()

    def lines(values: dict[str, Any]) -> str:
        return ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in values.items())

    blocks = schema.pop("$defs")
    return f'{{\n{lines(schema)},\n"$defs": {{\n{lines(blocks)}\n}}\n}}\n'
