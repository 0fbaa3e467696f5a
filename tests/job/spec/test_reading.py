"""Job files as people save them, and past the limits."""

import json
import tracemalloc
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import raycap
from raycap.errors import InputError
from raycap.job.graph import build_graph
from raycap.job.spec.bundled import BUNDLED
from raycap.job.spec.files import job_text, overridden, parse_assignments, read_job
from raycap.job.spec.parsing import Tally, parse
from raycap.job.spec.schema import Job, validate
from raycap.steps.kinds import KINDS
from raycap.sweeping.space import require_within_limits

TEXT = "# Röntgen\n" + (BUNDLED / "demo.yaml").read_text()
DEMO = read_job("demo")


def read(folder, content):
    (folder / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_job(folder / "job.yaml")


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "  \n").rstrip(),
        f"---\n{TEXT}...\n",
        json.dumps(DEMO, indent=2),
    ],
    ids=["bom", "crlf", "cr", "spaces", "markers", "json"],
)
def test_a_file_as_people_save_it_is_the_same_job(tmp_path, content):
    assert read(tmp_path, content) == DEMO


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        ("steps: {}".encode("utf-16-le"), r"line 1: U\+0000 is not text.*UTF-8"),
        ("steps:\n\ta: {use: decode}\n", "line 2: YAML takes no tab here"),
        ("steps:\r\n  a:\t{use: decode}\r\n", "line 2: YAML takes no tab here"),
        ("steps: {a: {size: 1, 'size': 2}}", "'size' is given twice"),
        ("steps: {}\n---\nsteps: {}", "line 2: expected a single document"),
        ('data: "C:\\Users\\me"', "line 1: .*escape"),
        ('data: "\\Uffffffff"', "single quotes"),
        ('data: "\\ud800"', "cannot be read"),
        ("prompt: {{draft}}", "in quotes"),
        ("a: !!bool maybe", "'maybe' cannot be read as !!bool"),
        ("a: !!set {b}", "takes no !!set"),
        ("a: 1" + ":1" * 100_000, "over 100 digits"),
        ("", "not a job file"),
        ("# " + "é" * 2**19, "over 1,048,576 bytes"),
        ('extends: "a\\0b"', "takes a job file"),
    ],
    ids=range(17),
)
def test_any_other_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_a_date_is_text_and_a_merged_block_may_be_merged_again(tmp_path):
    text = "a: {b: &b {x: 1}, c: &c {<<: *b, x: 2}}\nd: {<<: *c, name: 2025-06-01}"
    assert read(tmp_path, text)["d"] == {"x": 2, "name": "2025-06-01"}


def chain(first, link):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {link(f'*a{n}')}\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (chain("{x: 1}", lambda last: f"{{<<: [{', '.join([last] * 9)}]}}"), "100,000 values"),
        (chain("x" * 50_000, lambda last: f"[{', '.join([last] * 9)}]"), "16,777,216 characters"),
        (chain("[]", lambda last: f"[{last}]"), "20 levels"),
        ("a: &a {<<: *a}", "20 levels"),
        ("a: " + "{b: " * 100_000, "20 levels"),
    ],
    ids=["merges", "text", "depth", "itself", "open"],
)
def test_a_bomb_is_refused_in_bounded_memory_in_a_file_and_in_set(tmp_path, text, message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read(tmp_path, text)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    with pytest.raises(InputError, match=message):
        parse_assignments([f"tagger={text}"])


def test_files_that_extend_each_other_share_the_limits(tmp_path):
    for level in range(7):
        (tmp_path / f"{level}.yaml").write_text(f"extends: [{f'{level - 1}.yaml,' * 5 * bool(level)}]")
    assert read_job(tmp_path / "2.yaml") == {}
    with pytest.raises(InputError, match="more than 100 files"):
        read_job(tmp_path / "3.yaml")
    with pytest.raises(InputError, match="more than 5 deep"):
        read_job(tmp_path / "6.yaml")
    (tmp_path / "0.yaml").write_text(f"a: &a [{'1,' * 200}]\nb: [{'*a,' * 200}]")
    assert len(read_job(tmp_path / "0.yaml")["b"]) == 200
    with pytest.raises(InputError, match="100,000 values"):
        read_job(tmp_path / "1.yaml")


def test_set_and_repeat_have_limits():
    with pytest.raises(InputError, match="20 levels"):
        overridden(DEMO, {"tagger" + ".a" * 5000: 1})
    with pytest.raises(InputError, match=r"tagger\.repeat: .* 100"):
        validate(overridden(DEMO, {"tagger.repeat": 10**9}))
    for many in (
        {f"steps.s{number}": {"use": "split", "repeat": 100} for number in range(60)},
        {"tagger.repeat": 100, "steps.all": {"use": "blend", "of": ["scores"] * 600}},
    ):
        with pytest.raises(InputError, match="over 5,000 steps or 50,000 inputs"):
            build_graph(validate(overridden(DEMO, many)))


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"space": {f"a.b{n}": [1] for n in range(201)}}, "201 settings"),
        ({"space": {"a.b": list(range(10_001))}}, "10,001 values"),
        ({"space": {f"a.b{n}": {"integer": [0, 2**53]} for n in range(200)}}, "over 1,000,000"),
        ({"space": {"a.b": {"integer": [0, 10**30]}}}, "less than or equal"),
        ({"space": {"a.b": [1]}, "trials": 10**7}, "less than or equal"),
        ({"space": {f"a.b{n}": {"uniform": [0, 1]} for n in range(21)}, "trials": 10**6}, "20,000,000"),
    ],
    ids=range(6),
)
def test_a_sweep_past_a_limit_is_refused_before_the_corpus_is_opened(tmp_path, sweep, message):
    with pytest.raises(InputError, match=message):
        raycap.sweep(DEMO | {"sweep": sweep | {"maximize": "a.f1"}}, data=tmp_path / "none", out=tmp_path)


NAMES = sorted({name for model in (Job, *KINDS.values()) for name in model.model_fields})
WORDS = st.sampled_from([*NAMES, *KINDS, *DEMO["steps"], "tagger[1]", "["])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.integers(0, 2), inner, max_size=3),
    max_leaves=6,
)
PIECES = st.sampled_from(
    [
        *"{}[]:,-?&*!|>'\"#%@`\t\n\r \\=~\0\ufeff\u2028é",
        "&a ",
        "*a",
        "<<: ",
        "!!int ",
        "!!map ",
        "0x",
        "\\u",
        ": ",
    ]
)


def check(document):
    job = validate(document)
    build_graph(job)
    if job.sweep:
        require_within_limits(job.sweep)
    json.dumps(document, allow_nan=False)


@given(VALUES)
def test_whatever_is_written_is_read_as_pyyaml_reads_it(value):
    text = job_text({"a": value, "b": value}).decode()
    assert parse(text, "job", Tally()) == yaml.safe_load(text) == {"a": value, "b": value}


@given(st.lists(st.tuples(st.integers(0, len(TEXT)), st.integers(0, 12), PIECES), min_size=1, max_size=3))
def test_a_mistyped_file_is_a_job_or_an_input_error(tmp_path_factory, edits):
    text = TEXT
    for place, lost, piece in edits:
        text = text[:place] + piece + text[place + lost :]
    with suppress(InputError):
        check(read(tmp_path_factory.getbasetemp(), text))


@given(st.lists(PIECES, max_size=8))
def test_any_set_value_is_plain_or_an_input_error(pieces):
    with suppress(InputError):
        json.dumps(parse_assignments(["a=" + "".join(pieces)]))


def test_every_setting_takes_or_refuses_every_kind_of_value():
    odd = [None, True, -1, 10**30, 0.5, float("nan"), "", "x[", "\0", [], [[]], [1], {}, {1: 2}, {"x": None}]
    accepted = 0
    for name in ("demo", "compare-concepts", "compare-captions", "compare-refiners", "aueb/1724-reranker"):
        job = read_job(name)
        typed = validate(job)
        for step in {step.kind: name for name, step in typed.steps.items()}.values():
            for field in type(typed.steps[step]).model_fields:
                for value in odd:
                    with suppress(InputError):
                        validate({"steps": {step: job["steps"][step] | {field: value}}})
                        accepted += 1
    assert accepted > 100


@given(
    st.lists(
        st.tuples(st.sampled_from([*DEMO["steps"], *Job.model_fields]), st.lists(WORDS, max_size=2), VALUES),
        max_size=3,
    )
)
def test_any_override_gives_a_job_or_an_input_error(changes):
    with suppress(InputError):
        check(overridden(DEMO, {".".join([first, *rest]): value for first, rest, value in changes}))
