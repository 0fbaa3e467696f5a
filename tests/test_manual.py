"""The manual names only commands, flags, jobs, settings and pages that exist."""

import re
import shlex
from contextlib import suppress
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name

import pytest
from typer.main import get_command

import raycap
from raycap.cli.main import app
from raycap.errors import InputError
from raycap.extras import EXTRAS
from raycap.job.graph import build_graph
from raycap.job.spec.bundled import bundled_jobs
from raycap.job.spec.files import extended, overridden, parse_assignments, read_job
from raycap.job.spec.parsing import Tally, parse
from raycap.job.spec.schema import Job, validate
from raycap.steps import core
from tests.release import breaks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "cluster/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
COMMANDS = get_command(app).commands
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


each_page = each_of(PAGES)
# A guide's jobs build on files that its reader makes, so `tests/guides` checks them by following it.
each_page_but_the_guides = each_of([page for page in PAGES if page.parent.name != "guides"])


def blocks(page, *languages):
    return [text for language, text in FENCE.findall(page.read_text()) if language in languages]


def prose(page):
    return FENCE.sub("", page.read_text())


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def command_lines(page):
    for line in "".join(blocks(page, "sh", "")).replace("\\\n", " ").splitlines():
        for part in line.split("&&"):
            if part.strip().startswith("raycap "):
                yield part.strip()


def takes(job, assignments):
    with suppress(InputError):
        return bool(build_graph(validate(overridden(read_job(job), parse_assignments(assignments)))))
    return False


@each_page
def test_every_command_and_flag_exists(page):
    for line in (*command_lines(page), *(span for span in spans(page) if span.startswith("raycap "))):
        name = line.split()[1]
        flags = {flag for each in COMMANDS[name].params for flag in (*each.opts, *each.secondary_opts)}
        assert set(re.findall(r"--[a-z-]+", line.partition(" #")[0])) <= flags, line


@each_page_but_the_guides
def test_every_example_parses_and_its_job_takes_its_settings(page):
    for line in command_lines(page):
        if "[-" in line:  # A synopsis
            continue
        _, name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
        given = COMMANDS[name].make_context(name, arguments).params
        job = given.get("job") or (name == "jobs" and given["name"])
        if job and not job.isupper() and not given.get("benchmark"):
            # A checkout's file and a copy are the bundled job too.
            job = re.sub(r"^(jobs|mine)/|\.yaml$", "", job)
            assert job in bundled_jobs(), line
            assert takes(job, given.get("assignments") or ()), line


@each_page
def test_every_setting_and_file_that_the_text_names_exists(page):
    for span in spans(page):
        for assignment in re.findall(r"--set ([a-z_]+\.[a-z_.]+=\S+)", span):
            assert any(takes(job, [assignment]) for job in bundled_jobs()), span
        for path in re.findall(r"(?<![\w/.-])(?:jobs|cluster|tests|raycap|benchmarks)/[\w/.-]*", span):
            assert (ROOT / path).exists(), span
        if re.fullmatch(r"(aueb|ds4dh)[/-][\w-]+", span):
            assert span in bundled_jobs()


@each_page
def test_every_link_leads_to_a_page_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@each_page_but_the_guides
def test_every_yaml_example_is_valid(page):
    for text in blocks(page, "yaml"):
        example = parse(text, page.name, Tally())
        if {"steps", "extends"} & example.keys():
            build_graph(validate(extended(example)))
        elif example.keys() <= Job.model_fields.keys():
            validate({"steps": {"pixels": {"use": "decode"}}} | example)
        else:
            validate({"steps": example})


def test_nothing_is_left_out_of_the_manual():
    assert EXTRAS.keys() <= set(spans(ROOT / "README.md"))
    papers = {name for name in bundled_jobs() if name.startswith(("aueb", "ds4dh"))}
    assert papers <= set(spans(ROOT / "docs/results.md"))
    assert [
        page.name for page in PAGES[2:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()
    ] == []


def test_the_python_page_gives_each_function_s_arguments():
    rows = re.findall(r"^\| \[`raycap\.(\w+)`.*? \| `([^`]*)`", prose(ROOT / "docs/python.md"), re.MULTILINE)
    assert rows
    for name, listed in rows:
        arguments = signature(getattr(raycap, name)).parameters.values()
        named = [each.name for each in arguments if each.kind is not each.VAR_KEYWORD]
        assert listed.replace("*, ", "").split(", ") == named, name


def test_the_python_page_lists_every_public_name_and_each_exists():
    listed = set(spans(ROOT / "docs/python.md"))
    released = {
        breaks.todays(name).replace(":", ".").removeprefix("raycap.steps.core.")
        for file in ROOT.glob("tests/release/*/api.txt")
        for name in set(file.read_text().split()) - breaks.REMOVED_NAMES
    }
    assert released | {f"raycap.{name}" for name in raycap.__all__} | set(core.__all__) <= listed
    for name in (name for name in listed if name.startswith("raycap.")):
        assert resolve_name(name) is not None
