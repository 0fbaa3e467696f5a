"""Tables as public data sets lay them out, with invented content."""

import gzip
import json

import pytest

from raycap.corpus.checks.describe import table_warnings
from raycap.corpus.columnar.unknown import unknown_in
from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.phantoms import write_phantoms
from raycap.corpus.tables.columns import Columns
from raycap.errors import InputError
from tests.corpus.images.test_volumes import nifti
from tests.corpus.reading import read_concepts
from tests.corpus.saving import (
    SIZES,
    captions,
    concepts,
    held_by,
    parquet,
    pictures,
    png,
    rows_of,
    saved,
    table,
)

IMAGE = png(0)


def opened(tmp_path, files, **columns):
    return open_corpus(saved(tmp_path, files), Columns(**columns))


def all_of(corpus, task):
    return {key: each for split in corpus.splits.values() for key, each in (split.labels(task) or {}).items()}


def images(names):
    return {f"images/{name}.png": IMAGE for name in names}


@pytest.mark.parametrize("top", ["", "dataset/"])
def test_ct_rate(tmp_path, top):
    files, volume = {}, gzip.compress(nifti())
    for split, long in (("train", "train"), ("valid", "validation")):
        names = [f"{split}_{n}_a_1.nii.gz" for n in range(3)]
        files |= {f"{split}/{name[:7]}/{name[:9]}/{name}": volume for name in names}
        files[f"radiology_text_reports/{long}_reports.csv"] = table(
            ["VolumeName", "Technique_EN", "Findings_EN", "Impressions_EN"],
            [(name, "Plain.", f"Slice {name[6]}.", "No mass.") for name in names],
        )
        flags = [(name, n % 2, 1) for n, name in enumerate(names)]
        files[f"multi_abnormality_labels/{split}_labels.csv"] = table(
            ["VolumeName", "Nodule", "Edema"], flags
        )
        files[f"metadata/{long}_metadata.csv"] = table(["VolumeName", "Tilt", "RescaleSlope"], flags)
    corpus = opened(tmp_path, {top + name: content for name, content in files.items()})
    for name in ("train", "valid"):
        assert corpus.labels(name, "captions") == {
            f"{name}_{n}_a_1": f"Slice {n}. No mass." for n in range(3)
        }
        assert list(corpus.labels(name, "concepts").values()) == [["Edema"], ["Nodule", "Edema"], ["Edema"]]
    notes = " ".join(corpus.notes)
    assert "can use: Technique_EN" in notes and "RescaleSlope" not in notes and not table_warnings(corpus)


@pytest.mark.parametrize("folder", ["tables", "meta/v2"])
def test_a_splits_tables_may_lie_in_any_folder(tmp_path, folder):
    files = {}
    for split in SIZES:
        files |= pictures(split, f"{split}/") | {f"{folder}/{split}_captions.csv": captions(split)}
        files |= {f"{folder}/{split}_concepts{kind}.csv": concepts(split) for kind in ("", "_manual")}
    corpus = opened(tmp_path, files)
    assert held_by(corpus) == {split: rows_of(split) for split in SIZES}
    assert all(split.manual == split.concepts for split in corpus.splits.values())


@pytest.mark.parametrize("name", ["site{}/labels.csv", "tables/202{}.csv"])
def test_tables_of_sites_or_years_are_read_together_unless_they_overlap(tmp_path, name):
    files = {name.format(1): "ID,Report\na,One.\nb,Two.\n", name.format(2): "ID,Report\nc,Three.\n"}
    corpus = opened(tmp_path, images("abc") | files)
    assert all_of(corpus, "captions") == {"a": "One.", "b": "Two.", "c": "Three."}
    with pytest.raises(InputError, match="has captions in both"):
        opened(tmp_path, {name.format(2): "ID,Report\nb,Another.\n"})


def test_nih_has_boxes_and_lists_of_splits_beside_its_labels(tmp_path):
    files = {"Data_Entry_2017.csv": "Image Index,Finding Labels\na.png,Mass|Edema\nb.png,No Finding\n"}
    files |= {"BBox_List_2017.csv": "Image Index,Finding Label,Bbox [x,y\na.png,Mass,5,7\n"}
    corpus = opened(tmp_path, images("ab") | files | {"test_list.txt": "b.png\n"})
    assert all_of(corpus, "concepts") == {"a": ["Mass", "Edema"], "b": ["No Finding"]}
    assert "may list splits, and are not read: test_list.txt" in " ".join(corpus.notes)


def test_a_key_that_only_late_records_have_is_named(tmp_path):
    records = [{"id": f"i{n}", "Edema": n % 2} | ({"Mass": 1} if n > 1100 else {}) for n in range(1200)]
    corpus = opened(tmp_path, images(["i0"]) | {"t.jsonl": "\n".join(map(json.dumps, records))})
    assert "record 1102 is the first to have Mass" in " ".join(corpus.notes)


def test_rsna_has_a_row_for_each_box_and_calls_its_files_patients(tmp_path):
    rows = [("a-1", 5, 9, 1), ("b-2", "", "", 0), ("a-1", 40, 9, 1), ("c-3", 1, 1, 1)]
    corpus = opened(
        tmp_path, images(["a-1", "b-2", "c-3"]) | {"t.csv": table(["patientId", "x", "y", "Target"], rows)}
    )
    assert all_of(corpus, "concepts") == {"a-1": ["Target"], "b-2": [], "c-3": ["Target"]}
    assert "The column patientId names the images." in corpus.notes


def test_a_count_is_never_taken_for_the_images_names(tmp_path):
    with pytest.raises(InputError, match="It has: Age, Edema"):
        opened(tmp_path, images("123") | {"t.csv": "Age,Edema\n3,1\n1,0\n2,1\n"})


BOXES = "image_id,class_name,rad_id,x_min\na,Mass,R1,5\na,Edema,R2,7\na,Mass,R2,6\nb,No finding,R1,\n"
READERS = "image_id,rad_id,Mass,Edema\na,R1,1,1\na,R2,1,0\na,R3,0,0\nb,R1,1,0\nb,R2,0,0\n"


def test_vindr_has_the_labels_of_all_boxes_or_else_of_most_readers(tmp_path):
    labels = all_of(opened(tmp_path, images("ab") | {"annotations.csv": BOXES}), "concepts")
    assert labels == {"a": ["Mass", "Edema"], "b": ["No finding"]}
    corpus = opened(tmp_path, {"image_labels.csv": READERS})
    labels = all_of(corpus, "concepts")
    assert labels == {"a": ["Mass"], "b": []} and unknown_in(labels["b"]) == {"Mass"}
    assert "and not those of annotations.csv" in " ".join(corpus.notes)


def test_rows_that_agree_are_merged_and_others_refused(tmp_path):
    content = "ID,Report,Edema,Series\na,No mass.,1,1\nb,Clear.,0,1\na,No  mass.,1.0,2\n"
    corpus = opened(tmp_path, images("ab") | {"t.csv": content})
    assert all_of(corpus, "captions") == {"a": "No mass.", "b": "Clear."}
    with pytest.raises(InputError, match="line 4: the ID a is on line 2"):
        read_concepts(tmp_path / "t.csv")
    with pytest.raises(InputError, match="line 5: the ID b is on line 3"):
        opened(tmp_path, {"t.csv": content + "b,Clear.,,2\n"})


def test_chexpert_plus_has_json_lines_in_files_that_end_in_json(tmp_path):
    paths = [f"train/patient{n}/view1.jpg" for n in range(3)]
    records = "".join(
        json.dumps({"path_to_image": path, "Edema": n % 2.0}) + "\n" for n, path in enumerate(paths)
    )
    files = {f"PNG/{path[:-3]}png": IMAGE for path in paths} | {"impression_fixed.json": records}
    files["df.csv"] = table(["path_to_image", "report"], [(path, "Clear.") for path in paths])
    labels = all_of(opened(tmp_path, files), "concepts")
    assert [labels[path[:-4]] for path in paths] == [[], ["Edema"], []]
    corpus = opened(tmp_path, {"findings_fixed.json": records})
    assert len(all_of(corpus, "captions")) == 3 and not all_of(corpus, "concepts")
    assert "both findings_fixed.json and impression_fixed.json, so neither is read" in " ".join(corpus.notes)


def test_a_second_set_of_labels_and_every_other_unread_column_is_named(tmp_path):
    header = ["Image Index", "Finding Labels", "Patient ID", "Age", "Fracture", "Set Id"]
    rows = [("a.png", "Mass", 1, 61, "YES", "val"), ("b.png", "Edema", 2, 47, "NO", "test")]
    notes = " ".join(opened(tmp_path, images("ab") | {"t.csv": table(header, rows)}).notes)
    for told in (
        "labels, and are not read: Fracture.",
        "splits, and are not read: Set Id.",
        "can use: Age.",
    ):
        assert told in notes


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "ImageID,Labels\na,['Mass']\nb,[]\nc,\n"),
        ("t.csv", "ImageID,Labels\na,Mass\nb,\nc,N/A\n"),
        ("t.json", json.dumps([{"id": "a", "labels": ["Mass"]}, {"id": "b", "labels": []}, {"id": "c"}])),
        ("t.parquet", parquet({"ID": [*"abc"], "labels": [["Mass"], [], None]})),
    ],
    ids=["brackets", "N/A", "JSON", "Parquet"],
)
def test_a_row_whose_labels_are_missing_is_unlabelled(tmp_path, name, content):
    corpus = opened(tmp_path, images("abc") | {name: content})
    assert all_of(corpus, "concepts") == {"a": ["Mass"], "b": []}
    assert sum(len(split.ids) for split in corpus.splits.values()) == 3


@pytest.mark.parametrize("chosen", [None, "Mass"])
@pytest.mark.parametrize(("odd", "row"), [("?", 3), ("11", 3), ("see report", 1100)])
def test_one_odd_cell_is_named_and_its_column_kept(tmp_path, odd, row, chosen):
    rows = [(f"i{n}", n % 3, 1 - n % 2, odd if n == row else n % 2) for n in range(row + 20)]
    files = images(["i0"]) | {"t.csv": table(["ID", "Grade", "Edema", "Mass"], rows)}
    corpus = opened(tmp_path, files, concepts=chosen)
    labels = all_of(corpus, "concepts")
    assert labels["i1"] == ["Mass"] and f"line {row + 2}: the column 'Mass' holds '{odd}'" in " ".join(
        corpus.notes
    )
    assert f"i{row}" not in labels if chosen else unknown_in(labels[f"i{row}"]) == {"Mass"}


def test_a_faulty_row_is_an_error_in_any_format_and_leaves_no_corpus_unlabelled(tmp_path):
    records = [{"id": "a", "report": "Clear.", "split": "train"}, {"id": "b", "report": "", "split": "later"}]
    with pytest.raises(InputError, match="row 2: the split of b is 'later'"):
        opened(tmp_path, images("ab") | {"about.json": "{}", "t.json": json.dumps(records)})


def test_a_sheet_of_studies_with_no_rows_is_refused(tmp_path):
    with pytest.raises(InputError, match="no rows below its header"):
        opened(tmp_path, images("ab") | {"t.csv": "Accession,Report,split\n"})


def test_open_i_has_an_xml_file_for_each_study(tmp_path):
    files = images(["CXR1_1", "CXR1_2", "CXR2_1"])
    for study, views in enumerate(["12", "1", ""], 1):
        files[f"ecgen-radiology/{study}.xml"] = (
            f'<?xml version="1.0" encoding="utf-8"?><eCitation><uId id="CXR{study}"/><Abstract>'
            '<AbstractText Label="COMPARISON"/>'
            f'<AbstractText Label="FINDINGS">Mass &lt;{study} cm.</AbstractText>'
            '<AbstractText Label="IMPRESSION">Stable.</AbstractText></Abstract>'
            "<MeSH><major>Mass/lung/left</major><major>Aorta, Thoracic</major></MeSH>"
            + "".join(f'<parentImage id="CXR{study}_{view}"/>' for view in views)
            + "</eCitation>"
        )
    corpus = opened(tmp_path, files)
    assert all_of(corpus, "captions") == {f"CXR{study}": f"Mass <{study} cm. Stable." for study in (1, 2)}
    assert "2 studies have 3 images" in " ".join(corpus.notes)
    assert all_of(opened(tmp_path, {}, concepts="MeSH"), "concepts")["CXR1"] == ["Mass", "Aorta, Thoracic"]
    assert "2.xml is not whole XML" in " ".join(
        opened(tmp_path, {"ecgen-radiology/2.xml": "<eCitation>"}).notes
    )


@pytest.mark.parametrize("names", [("site1/labels.csv", "site2/labels.csv"), ("train.csv", "test.csv")])
@pytest.mark.parametrize(
    ("second", "unknown"),
    [
        ("ID,edema\nc,1\nd,0\n", {"Mass"}),
        ("ID,Edema,Mass\nc,1,\nd,0,\n", {"Mass"}),
        ("ID,Edema,Mass\nc,1,0\nd,0,0\n", set()),
        ("ID,Edema,Mass\nc,1,\nd,,\n", set()),
    ],
    ids=["no column", "blank", "zeros", "ticks"],
)
def test_a_label_that_one_table_says_nothing_of_is_unknown_for_its_rows(tmp_path, names, second, unknown):
    corpus = opened(tmp_path, images("abcd") | {names[0]: "ID,Edema,Mass\na,1,0\nb,0,1\n", names[1]: second})
    labels = all_of(corpus, "concepts")
    assert labels == {"a": ["Edema"], "b": ["Mass"], "c": ["Edema"], "d": []}
    assert [unknown_in(labels[key]) for key in "abcd"] == [set(), set(), unknown, unknown]
    assert ("no column of 1 and 0 for Mass" in " ".join(corpus.notes)) == bool(unknown)


@pytest.mark.parametrize(
    ("kind", "cells", "expected"),
    [
        ("rad_id", "0 -1 -1", "unknown"),
        ("rad_id", "1 -1 0 0", "absent"),
        ("rad_id", "? 0", "unknown"),
        ("rad_id", "1 1 ?", "present"),
        ("x_min", "? 0", "unknown"),
        ("x_min", "? 1", "present"),
    ],
)
def test_merging_an_images_rows_keeps_their_doubts(tmp_path, kind, cells, expected):
    rows = [("a", 5 + n, cell, 1) for n, cell in enumerate(cells.split())] + [
        (key, 5, 1, 0) for key in "bcde"
    ]
    corpus = opened(tmp_path, images("abcde") | {"t.csv": table(["ID", kind, "Mass", "Edema"], rows)})
    own = all_of(corpus, "concepts")["a"]
    assert ("present" if "Mass" in own else "unknown" if unknown_in(own) else "absent") == expected


def test_lists_of_labels_in_other_forms_and_cells_that_name_none(tmp_path):
    cells = ["Mass|Edema", "('Mass', 'Edema')", "{'Mass'}", "?", "#N/A", "Edema | Mass"]
    corpus = opened(
        tmp_path, images("abcde") | {"t.csv": table(["ID", "Labels"], zip("abcdea", cells, strict=True))}
    )
    assert all_of(corpus, "concepts") == {"a": ["Mass", "Edema"], "b": ["Mass", "Edema"], "c": ["Mass"]}
    assert "line 6: the column 'Labels' holds '#N/A'" in " ".join(corpus.notes)
    with pytest.raises(InputError, match=r"line 2: '\[1, 0, 0\]' does not name its labels"):
        opened(tmp_path, {"t.csv": table(["ID", "Labels"], [("a", [1, 0, 0])])})


def test_a_missing_section_is_no_word_of_the_caption(tmp_path):
    corpus = opened(tmp_path, images("ab") | {"t.csv": "ID,Findings,Impression\na,nan,None.\nb,NULL,N/A\n"})
    assert all_of(corpus, "captions") == {"a": "None.", "b": ""}


@pytest.mark.parametrize("labelled", [True, False])
def test_kaggles_sample_submission_holds_no_labels(tmp_path, labelled):
    files = {"train/a.png": IMAGE, "test/x.png": IMAGE, "sample_submission.csv": "id,label\nx,Mass\n"}
    corpus = opened(tmp_path, files | ({"train_labels.csv": "id,label\na,Edema\n"} if labelled else {}))
    assert all_of(corpus, "concepts") == ({"a": ["Edema"]} if labelled else {})


def test_an_unread_table_of_any_name_is_named_if_the_corpus_lacks_a_task(tmp_path):
    files = {"train/a.png": IMAGE, "train.csv": "ID,Caption\na,Clear.\n", "chexbert.csv": "ID,Edema\na,1\n"}
    assert "may hold labels, and are not read: chexbert.csv" in " ".join(opened(tmp_path, files).notes)


def test_a_table_for_each_split_of_a_tiny_corpus_is_no_file_for_each_image(tmp_path):
    write_phantoms(tmp_path, dict.fromkeys(SIZES, 2))
    assert not open_corpus(tmp_path).notes
