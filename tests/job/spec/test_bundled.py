import json

import pytest
from jsonschema import Draft202012Validator

from raycap.errors import InputError
from raycap.job.spec.bundled import BUNDLED, bundled_jobs
from raycap.job.spec.files import overridden, read_job
from raycap.job.spec.json_schema import SCHEMA_FILE
from raycap.job.spec.parsing import Tally, parse
from raycap.job.spec.schema import validate
from tests.cli.test_commands import as_json, invoke

SCHEMA = json.loads((BUNDLED / SCHEMA_FILE).read_text())
EDITOR = Draft202012Validator(SCHEMA)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_job_is_listed_with_one_sentence():
    listed = as_json("jobs")["jobs"]
    assert len(listed) == len([*BUNDLED.rglob("*.yaml")]) - len([*BUNDLED.rglob("parts/*.yaml")])
    assert listed["aueb/646-mixer-dmmcs"] == "AUEB's run 646: Mixer with DMMCS."
    assert all(20 < len(text) < 125 and text.endswith(".") for text in listed.values())
    assert invoke("jobs", "quick").stdout == (BUNDLED / "quick.yaml").read_text()


@pytest.mark.parametrize("name", ["quick", "aueb/646-mixer-dmmcs", "ds4dh/llm-refinement"])
def test_a_copy_is_the_same_job_and_points_to_its_schema(name, tmp_path):
    copied = as_json("jobs", name, "--copy", "mine")
    assert read_job(copied["job"]) == read_job(name) == read_job(BUNDLED / f"{name}.yaml")
    for file in (tmp_path / each for each in copied["files"][:-1] if "/parts/" not in each):
        schema = file.read_text().partition("\n")[0].partition("$schema=")[2]
        assert json.loads((file.parent / schema).read_text())["title"] == "A raycap job"


def test_a_copy_never_replaces_an_edited_file(tmp_path):
    assert as_json("jobs", "quick", "--copy", ".") == as_json("jobs", "quick", "--copy", ".")
    (tmp_path / "quick.yaml").write_text("mine")
    assert (
        "quick.yaml exists and differs"
        in as_json("jobs", "compare-captions", "--copy", ".", status=2)["error"]
    )
    assert (tmp_path / "quick.yaml").read_text() == "mine"
    assert not (tmp_path / "compare-captions.yaml").exists()
    assert "Cannot write" in as_json("jobs", "demo", "--copy", "quick.yaml", status=2)["error"]


def test_a_name_is_run_and_extended_unless_the_user_has_such_a_file(direct, phantoms, tmp_path):
    (tmp_path / "demo").mkdir()
    plan = as_json("sweep", "demo", "--data", phantoms, "--dry-run")
    assert (plan["out"], plan["runnable"]) == (f"{tmp_path}/runs/demo", True)
    (tmp_path / "job.yaml").write_text("extends: quick\nshard_size: 4")
    assert read_job("job.yaml") == read_job(BUNDLED / "quick.yaml") | {"shard_size": 4}
    (tmp_path / "quick").write_text("device: cuda")
    assert read_job("job.yaml") == {"device": "cuda", "shard_size": 4}


def test_a_dry_run_shows_a_missing_model_once(direct, phantoms):
    changes = ("--set", "tagger.backbone=./gone", "--set", "tagger.pretrained=true")
    shown = invoke("run", "demo", "--data", phantoms, *changes, "--dry-run")
    cause, held, _ = shown.stdout.splitlines()[-3:]
    assert (shown.exit_code, cause.partition(" does not exist")[0]) == (2, "tagger: The model folder ./gone")
    assert held.startswith("Held up by that: scores, concepts")


@pytest.mark.parametrize("command", [("run", "jobs/quick.yaml"), ("submit", "quik"), ("jobs", "quik")])
def test_a_wrong_name_points_to_the_right_one(command):
    assert "'quick'?" in as_json(*command, status=2)["error"]


def test_the_published_schema_is_current():
    Draft202012Validator.check_schema(SCHEMA)
    assert json.loads(invoke("schema").stdout) == SCHEMA, "Run `make schema`."


def test_the_schema_accepts_every_bundled_job_as_written_and_as_merged():
    for file in bundled_jobs().values():
        EDITOR.validate(parse(file.read_text(), file.name, Tally()))
        EDITOR.validate(read_job(file))
    EDITOR.validate(read_job("demo") | {"metrics": "open"})


@pytest.mark.parametrize(
    "mistake",
    [
        {"captions.beems": 3},
        {"captions.beams": "three"},
        {"captions.beams": 0},
        {"captions.use": "captoin"},
        {"tagger.train.epoch": 2},
        {"captioner.precision": "fp16"},
        {"steps.more": {"use": "tag", "images": "pixels"}},
        {"steps.more": {"size": 3}},
        {"steps.more": None},
        {"steps.more": "decode"},
        {"device": "gpu"},
        {"format": 2},
        {"sweep.space.captions.beams": 3},
    ],
    ids=str,
)
def test_the_schema_refuses_what_raycap_refuses(mistake):
    job = overridden(read_job("demo"), mistake)
    assert not EDITOR.is_valid(job)
    with pytest.raises(InputError):
        validate(job)


def test_the_schema_finds_a_typo_in_a_step_that_is_only_changed():
    assert EDITOR.is_valid({"extends": "quick", "steps": {"captions": {"beams": 3}, "tagger": None}})
    assert not EDITOR.is_valid({"extends": "quick", "steps": {"captions": {"beems": 3}}})
    assert not EDITOR.is_valid({"extends": "quick", "step": {}})


def test_every_setting_has_a_description():
    schema = json.loads((BUNDLED / "job.schema.json").read_text())
    settings = {
        f"{block}.{name}": setting
        for block, described in {"job": schema, **schema["$defs"]}.items()
        for name, setting in described.get("properties", {}).items()
    }
    assert len(settings) > 542
    assert [name for name, each in settings.items() if len(each.get("description", "").split()) < 3] == []
