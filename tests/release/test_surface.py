"""A program that was written against a release still works. Additions are free, and a break is listed."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from raycap.job.graph import build_graph
from raycap.job.spec.bundled import bundled_jobs
from raycap.job.spec.files import read_job
from raycap.job.spec.schema import validate
from tests.cli.test_commands import invoke
from tests.release import breaks, surface
from tests.release.conftest import RELEASES

LIMITS = (
    "type",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minLength",
    "minItems",
    "pattern",
)
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def pinned(release, part):
    rows = map(json.loads, (release / "surface.jsonl").read_text().splitlines())
    return {name: described for own, name, described in rows if own == part}


def broken_calls(then, now):
    """The arguments by which a call that worked would now fail, or do something else."""
    gone = [each for each in then if each not in now]
    moved = [old for old, new in zip(then, now, strict=False) if old["kind"] in POSITIONAL and old != new]
    demanded = [
        each for each in now if each not in then and "default" not in each and "VAR" not in each["kind"]
    ]
    return [each["name"] for each in (*gone, *moved, *demanded)]


def test_every_public_name_is_at_its_import_path_with_its_arguments(release):
    broken = {}
    for path, then in pinned(release, "api").items():
        if path in breaks.REMOVED_NAMES:
            continue
        now = surface.described(breaks.todays(path))
        broken[path] = broken_calls(then.get("arguments", []), now.get("arguments", []))
        broken[path] += [
            each for part in ("bases", "fields") for each in then.get(part, ()) if each not in now[part]
        ]
        for name, arguments in then.get("methods", {}).items():
            if name not in removed_methods(breaks.todays(path)):
                broken[f"{path}.{name}"] = broken_calls(arguments, now["methods"].get(name, []))
    assert {path: names for path, names in broken.items() if names} == {}


def removed_methods(path):
    bases = surface.named(path).__mro__
    return {
        name for kind, own in breaks.REMOVED_METHODS.items() if surface.named(kind) in bases for name in own
    }


def test_each_listed_break_is_one():
    then = {path: each for release in RELEASES for path, each in pinned(release, "api").items()}
    assert not any(map(find_spec, breaks.MOVED_MODULES))
    for path in breaks.REMOVED_NAMES:
        assert path in then
        with pytest.raises(AttributeError):
            surface.named(breaks.todays(path))
    for path, names in breaks.REMOVED_METHODS.items():
        assert names <= then[path]["methods"].keys() - surface.described(path)["methods"].keys()


def test_the_changelog_names_each_break():
    paths = {path for release in RELEASES for path in pinned(release, "api") if breaks.todays(path) != path}
    names = {path.partition(":")[2] for path in paths | breaks.REMOVED_NAMES}
    names = names.union(*breaks.MOVED_MODULES.items(), *breaks.REMOVED_METHODS.values())
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    assert {name for name in names if f"`{name}`" not in changelog} == set()


def test_every_command_takes_its_flags_and_demands_no_new_one(release):
    commands = surface.commands()
    for command, then in pinned(release, "commands").items():
        now = commands[command]
        for old in then:
            (new,) = (each for each in now if set(old["names"]) <= set(each["names"]))
            assert new | {"names": old["names"]} == old, command
        assert sum(each["required"] for each in now) == sum(each["required"] for each in then), command
        arguments = [[each["names"] for each in side if each["kind"] == "argument"] for side in (then, now)]
        assert arguments[1][: len(arguments[0])] == arguments[0], command


def test_every_bundled_job_keeps_its_name_and_its_file_of_that_time_still_is_a_job(stored):
    files = [file for file in Path("jobs").rglob("*.yaml") if "parts" not in file.parts]
    assert {str(file.relative_to("jobs").with_suffix("")) for file in files} <= bundled_jobs().keys()
    for file in files:
        assert build_graph(validate(read_job(file))).nodes, file


def narrowed(then, now, blocks, place):
    """Where a schema has lost a setting or a value, has changed a default, or demands more."""
    then, now = (
        side[each["$ref"].rpartition("/")[2]] | each if "$ref" in each else each
        for each, side in zip((then, now), blocks, strict=True)
    )
    is_listed = place.rpartition(".")[2] in breaks.CHANGED_DEFAULTS
    if not is_listed and not is_within(then.get("default"), now.get("default")):
        yield f"{place}: default"
    for old in then.get("anyOf", [then]):
        options = now.get("anyOf", [now])
        if "anyOf" in then or "anyOf" in now:
            old = {key: value for key, value in old.items() if key != "default"}
            if all(any(narrowed(old, new | {"default": None}, blocks, place)) for new in options):
                yield f"{place}: {old}"
            continue
        for name, setting in old.get("properties", {}).items():
            if name not in now.get("properties", {}):
                yield f"{place}.{name}: gone"
            else:
                yield from narrowed(setting, now["properties"][name], blocks, f"{place}.{name}")
        values = old.get("enum", [old.get("const", object())])
        if "enum" in now and not all(each in now["enum"] for each in values):
            yield f"{place}: values"
        yield from (f"{place}: {key}" for key in LIMITS if key in now and now[key] != old.get(key))


def is_within(then, now):
    if isinstance(then, dict) and isinstance(now, dict):
        names = then.keys() - breaks.CHANGED_DEFAULTS
        return all(name in now and is_within(then[name], now[name]) for name in names)
    return then == now


def test_every_setting_keeps_its_default_and_its_values(stored):
    """A fingerprint leaves defaults out, so a new default would also pass old results off as new ones."""
    then, now = json.loads(Path("jobs/job.schema.json").read_text()), json.loads(invoke("schema").stdout)
    blocks = then["$defs"], now["$defs"]
    broken = list(narrowed(then, now, blocks, "job"))
    for kind, old in steps_of(then).items():
        new = steps_of(now)[kind]
        broken += narrowed(old["settings"], new["settings"], blocks, kind)
        broken += [f"{kind}.{name}: required" for name in set(new["required"]) - set(old["required"])]
    assert broken == []


def steps_of(schema):
    rules = zip(schema["$defs"]["step"]["then"]["allOf"], schema["$defs"]["whole_step"]["allOf"], strict=True)
    return {
        rule["if"]["properties"]["use"]["const"]: {"settings": rule["then"], **whole["then"]}
        for rule, whole in rules
    }
