"""`raycap check --submission` gives the verdict of the challenge's 2026 checker."""

import pytest

from raycap.corpus import submissions
from tests.cli.test_commands import as_json, invoke
from tests.corpus.saving import saved, zipped
from tests.corpus.test_submissions import submission

GOLD = "ID,CUIs\nb,C1\na,C2\n"


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        ("\ufeffID,CUIs\nb,C1\na,\n", 1, "BOM"),
        ("id,cuis\nb,C1\na,\n", 1, "exactly ID,CUIs"),
        ("b|C1\na|C2\n", 1, "exactly ID,CUIs"),
        ("ID,CUIs\nb,C1\n\na,\n", 3, "blank"),
        ("ID,CUIs\nb,C1,C2\na,\n", 2, "3 fields"),
        ("ID,CUIs\nb,C1\na\n", 3, "1 fields"),
        ("ID,CUIs\nb ,C1\na,\n", 2, "whitespace around the ID"),
        ("ID,CUIs\nb, C1\na,\n", 2, "whitespace around the CUIs"),
        ("ID,CUIs\nb.jpg,C1\na,\n", 2, "file ending"),
        ("ID,CUIs\nb,c1\na,\n", 2, "'c1' is not a CUI"),
        ("ID,CUIs\nb,C1;\na,\n", 2, "empty entry"),
        ("ID,CUIs\nb,C1;C1\na,\n", 2, "repeated"),
        ("ID,CUIs\nb,C1\na,\nb,\n", 4, "on line 2 already"),
        ("ID,CUIs\nb,C1\na,\nc,\n", 4, "no ID 'c'"),
        ("ID,CUIs\nb,C1\n", None, "missing: a"),
        ("ID,CUIs\na,C1\nb,\n", 2, "order: b comes here"),
        ("ID,CUIs\nb,C1; C1\na,\n", 2, "repeated"),
        ('"ID,CUIs"\nb,C1\na,\n', 1, "exactly ID,CUIs"),
        ('\ufeff"ID","CUIs"\nb,C1\na,\n', 1, "BOM"),
        ("ID,Caption\nb,One, two\na,x\n", 2, "3 fields"),
        ('ID,Caption\nb,"One, two" \na,x\n', 2, "begin and end with a quote"),
        ('ID,Caption\nb,"One,\u2028two"\na,x\n', 2, "ends a line at U+2028"),
        ('ID,Caption\nb,x\na,"One,\x85two"\n', 3, "ends a line at U+0085"),
        ('ID,Caption\nb,"One,\ntwo"\na,x\n', 2, "ends a line at a line break"),
        ('ID,Caption\nb,"One\ftwo, three, four"\na,x\n', 2, "ends a line at U+000C"),
        ("ID,Caption\nb,One\f\na,x\n", 2, "U+000C, and then finds a blank one"),
        ('ID,Caption\nb,x\na,"Open, and\n', 3, "begin and end with a quote"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_what_the_official_checker_refuses_is_an_error(tmp_path, content, line, message):
    saved(tmp_path, {"gold.csv": GOLD, "submission.csv": content})
    report = as_json(
        "check", "--submission", tmp_path / "submission.csv", "--gold", tmp_path / "gold.csv", status=2
    )
    (finding,) = report["findings"]
    assert finding["line"] == line and message in finding["message"]


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        ('"ID","CUIs"\r\n"b","C1;C2"\r\n"a",""\r\n', None, None),
        ('"ID","Caption"\r"b"," One, ""two"""\r"a","x"', None, None),
        ("ID,CUIs\nb,C1; C2\na,\n", 2, "whitespace between"),
        ("ID,CUIs\nb,C1\na,C\u0663\n", 3, "other than 0 to 9"),
        (f"ID,CUIs\nb,{';'.join(f'C{n}' for n in range(101))}\na,\n", 2, "101 CUIs"),
        ("ID,Caption\nb,One\na, \n", 3, "caption is empty"),
        ('ID,Caption\nb,One\na,"Open\n', 3, "quote is left open"),
        ('ID,Caption\nb,One\u2028two\na,"x, y"\n', 2, "U+2028"),
        ('ID,Caption\nb,"One\ntwo"\na,x\n', 2, "a line break"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_what_it_accepts_is_at_most_a_warning(tmp_path, content, line, message):
    saved(tmp_path, {"gold.csv": GOLD, "submission.csv": content})
    command = ("check", "--submission", tmp_path / "submission.csv", "--gold", tmp_path / "gold.csv")
    report = as_json(*command)
    assert [(each["line"], message in each["message"]) for each in report["advice"]] == [(line, True)] * bool(
        line
    )
    assert (f"Warning: {tmp_path}/submission.csv, line {line}" in invoke(*command).stdout) == bool(line)


def test_a_quote_that_swallows_the_file_is_named(tmp_path):
    saved(tmp_path, {"submission.csv": 'ID,Caption\nb,"Open\n' + "a,Some words\n" * 20_000})
    (error,) = as_json("check", tmp_path / "submission.csv", status=2)["errors"]
    assert "line 2" in error and "quote left open" in error


def test_raycaps_own_submissions_pass_and_a_zip_holds_nothing_else(tmp_path):
    data = saved(tmp_path / "data", {"test_concepts.csv": GOLD})
    for task, row in (
        ("concepts", [f"C{n % 150}" for n in range(300)]),
        ("captions", ['=A, "b"\nc,\u2028d\x85\f']),
    ):
        content = submission(task, ["b", "a"], {"a": row})
        saved(tmp_path, {"submission.zip": submissions.zipped(content), "own.csv": content})
        assert (
            f"No faults found in 2 rows of {task}"
            in invoke("check", data, "--submission", tmp_path / "submission.zip").stdout
        )
        assert "not checked" in as_json("check", tmp_path / "own.csv")["notes"][0]
    saved(tmp_path, {"submission.zip": zipped({"submission.csv": content, "__MACOSX/._submission.csv": ""})})
    assert "only submission.csv" in as_json("check", tmp_path / "submission.zip", status=2)["errors"][0]
