"""Labels with names, and the sections of reports."""

import pytest

from raycap.corpus.tables.columns import Columns
from raycap.corpus.tables.labels import read_captions
from raycap.corpus.tables.sections import Sections
from raycap.errors import InputError
from tests.corpus.reading import read_concepts
from tests.corpus.saving import parquet, saved

WANTED = {"a": ["Pleural Effusion", "Mass"], "b": [], "c": ["Mass"]}
FLAGS = "Path,Sex,Age,Edema,Mass\na.png,F,61,1.0,-1.0\nb.png,M,1,,0.0\nc.png,M,0,-1.0,1.0\n"


def read(tmp_path, content, name="labels.csv", reader=read_concepts, **columns):
    return reader(saved(tmp_path, {name: content}) / name, Columns(**columns))


@pytest.mark.parametrize(
    "content",
    [
        "Image Index,Finding Labels,Age\na.png,Pleural Effusion|Mass,1\nb.png,,2\nc.png,Mass,3\n",
        "ID,Labels\na, Pleural  Effusion ; Mass;mass\nb,nan\nc,Mass\n",
        'ID,Labels\na,"Pleural Effusion, Mass"\nb\nc,Mass\n',
        "ID,Labels\na,Pleural Effusion,Mass\nb,,\nc,Mass,\n",
        "ImageID,Labels\na,\"['Pleural Effusion', ' Mass']\"\nb,[]\nc,['Mass']\n",
        "ID,Pleural Effusion,Mass\na,1,1\nb,0,\nc,0,1\n",
        "Exported 2026\n\nID;Pleural Effusion;Mass\r\na;1,0;1,0\r\n;;\r\nb;0,0;\r\nc;;1,0\r\n",
        "ID,Pleural Effusion,Mass\na,1.000e+00,+1\nb,0.000e+00,NaN\nc,-0.0,1\n",
        "ID\tPleural Effusion\tMass\na\tTRUE\tyes\nb\tFALSE\tno\nc\tfalse\tYes\n",
        parquet({"ID": [*WANTED], "labels": [*WANTED.values()]}),
        parquet({"ID": [*WANTED], "Pleural Effusion": [1.0, None, 0.0], "Mass": [True, False, True]}),
    ],
    ids=range(11),
)
def test_names_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content, "labels.csv" if isinstance(content, str) else "labels.parquet") == WANTED


@pytest.mark.parametrize(
    ("uncertain", "a", "c"),
    [
        (None, ["Edema"], ["Mass"]),
        ("positive", ["Edema", "Mass"], ["Edema", "Mass"]),
        ("separate", ["Edema", "Mass (uncertain)"], ["Edema (uncertain)", "Mass"]),
    ],
)
def test_uncertain_labels(tmp_path, uncertain, a, c):
    assert read(tmp_path, FLAGS, uncertain=uncertain) == {"a": a, "b": [], "c": c}


@pytest.mark.parametrize("chosen", [["mass"], "Mass"])
def test_a_job_chooses_its_label_columns(tmp_path, chosen):
    assert read(tmp_path, FLAGS, concepts=chosen) == {"b": [], "c": ["Mass"]}


def test_a_comma_stays_in_a_name_where_something_else_separates(tmp_path):
    labels = read(tmp_path, 'ID,Labels\na,"Fracture, rib|Mass"\nb,"Fracture, rib"\n')
    assert labels == {"a": ["Fracture, rib", "Mass"], "b": ["Fracture, rib"]}


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("ID,CUIs\na,Pleural Effusion\n", {}, "line 2: 'PLEURAL' is not a CUI.*called Labels"),
        ("ID,Labels\na,C0000001\nb,C0000002\nc,CC000003\n", {}, "line 4: 'CC000003' is not a CUI"),
        (FLAGS, {"concepts": ["Edema", "Age"]}, "line 2: the column 'Age' holds '61'"),
        (f"ID,Labels\na,{'x' * 201}\n", {}, "line 2: the label .* has over 200 characters"),
        ("Name,Age\nAnn,61\n", {}, "It has: Name, Age"),
    ],
)
def test_a_faulty_table_names_the_cause(tmp_path, content, columns, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, **columns)


@pytest.mark.parametrize(
    "report",
    [
        " INDICATION: Cough.\n\n FINDINGS:\n \n Lungs: clear.\n No mass.\n\n IMPRESSION: Normal.\n",
        "History: cough. Findings: Lungs: clear. No mass. Impressions: Normal. Signed by: Dr A",
        "Impression\r\nNormal.\r\nFindings\r\nLungs: clear.\r\nNo mass.\r\nComparison\r\nNone.",
        "COMPARISON: none FINDINGS: Lungs: clear. No mass. IMPRESSION: Normal.",
    ],
)
def test_sections_come_in_the_order_in_which_they_are_wanted(report):
    assert Sections(["findings", "Impression"]).of(report) == "Lungs: clear. No mass. Normal."


def test_a_word_in_a_sentence_is_no_heading_and_a_joint_section_comes_once():
    report = "FINDINGS AND IMPRESSION: These are the findings: a mass. It gives the impression of a cyst."
    assert Sections(["Findings", "Impression"]).of(report) == report.partition(": ")[2]


def test_sections_may_be_columns_and_a_wrong_one_lists_those_that_exist(tmp_path):
    content = "ID,findings,impression\na,No mass.,Normal.\n"
    assert read(tmp_path, content, reader=read_captions) == {"a": "No mass. Normal."}
    assert read(tmp_path, content, reader=read_captions, sections="Impression") == {"a": "Normal."}
    with pytest.raises(InputError, match=r"no section Plan\. Their headings are: FINDINGS, IMPRESSION"):
        read(tmp_path, "ID,report\na,FINDINGS: x. IMPRESSION: y.\n", reader=read_captions, sections="Plan")
