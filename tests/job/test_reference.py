"""The generated reference of steps and settings."""

import re
from pathlib import Path

from raycap.job.spec.json_schema import job_schema
from raycap.job.spec.reference import reference_text
from raycap.steps.kinds import KINDS
from tests.cli.test_commands import invoke

PAGE = Path(__file__).parents[2] / "docs/reference.md"


def sections():
    return dict(re.findall(r"^##+ (.*)\n((?:(?!##).*\n)*)", reference_text(), re.MULTILINE))


def test_the_page_is_current():
    assert invoke("schema", "--markdown").stdout == PAGE.read_text("utf-8"), "Run `make schema`."


def test_every_step_names_each_of_its_settings_and_every_description_of_the_schema_is_there():
    found, text = sections(), reference_text().replace("\\|", "|")
    for kind, step in KINDS.items():
        assert [name for name in step.model_fields if f"`{name}`" not in found[f"`{kind}`"]] == ["use"], kind
    for block in job_schema()["$defs"].values():
        for name, field in block["properties"].items() if "properties" in block else ():
            assert name == "use" or " ".join(field["description"].split()) in text, name


def test_a_row_gives_the_type_the_bounds_and_the_step_s_own_default():
    found = sections()
    assert "| `size` | whole number ≥ 16 and ≤ 2,048 | `224` |" in found["`decode`"]
    assert "| `scores` | step that yields scores |  |" in found["`threshold`"]
    assert "[block](#the-train-block) | `{epochs: 100, learning_rate: 0.001" in found["`train_tagger`"]
    assert "| `epochs` | whole number ≥ 1" in found["The `train` block"]
