"""Labels that come in other files than the challenge's tables, as public data sets have them."""

import io
import json

import pytest
from openpyxl import Workbook

from raycap.corpus.checks.describe import check
from raycap.corpus.corpus import content_of
from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.tables.columns import Columns
from raycap.errors import InputError
from tests.corpus.saving import SIZES, captions, pictures, png, rows_of, saved, table, zipped


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def workbook(*sheets):
    book, content = Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


def hugging_face(split, rows):
    records = (json.dumps({"file_name": f"{key}.png", "text": text}) for key, _, text, _ in rows)
    return pictures(split, f"{split}/") | {f"{split}/metadata.jsonl": lines(records)}


def coco(split, rows):
    images = [{"id": 7 * number, "file_name": f"{row[0]}.png"} for number, row in enumerate(rows)]
    notes = [{"image_id": 7 * number, "caption": row[2]} for number, row in enumerate(rows)][::-1]
    document = json.dumps({"images": images, "annotations": notes})
    return pictures(split, f"{split}/") | {f"annotations/captions_{split}.json": document}


def coco_2017(split, rows):
    name = {"valid": "val"}.get(split, split) + "2017"
    return {
        path.replace(f"{split}/", f"{name}/").replace(f"{split}.json", f"{name}.json"): held
        for path, held in coco(split, rows).items()
    }


def texts_beside(split, rows):
    return pictures(split, f"{split}/") | {
        f"{split}/{key}.txt": f"\ufeff{text}\r\n" for key, _, text, _ in rows
    }


def excel(split, rows):
    sheet = [["Exported from the PACS"], [], ["ID", "Caption"], *([key, text] for key, _, text, _ in rows)]
    return pictures(split, f"{split}/") | {f"{split}_captions.xlsx": workbook([["Read me"]], sheet)}


def first_roco(split, rows):
    files = {"non-radiology/images/ROCO_9.png": png(9), "non-radiology/captions.txt": "ROCO_9\t A cell.\n"}
    files["radiology/captions.txt"] = lines(
        f"ROCO_{SIZES[split]}{n}\t {row[2]}" for n, row in enumerate(rows)
    )
    files |= {f"radiology/images/ROCO_{SIZES[split]}{n}.png": row[1] for n, row in enumerate(rows)}
    return {f"data/{split}/{path}": held for path, held in files.items()}


def own_folder_in_paths(split, rows):
    listed = [(f"CheXpert-v1.0/{split}/{key}/view1.png", text) for key, _, text, _ in rows]
    files = {f"{split}/{key}/view1.png": image for key, image, _, _ in rows}
    return files | {f"{split}.csv": table(["Path", "Report"], listed)}


@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.parametrize(
    "layout", [hugging_face, coco, coco_2017, texts_beside, excel, first_roco, own_folder_in_paths]
)
def test_every_image_gets_its_own_caption(tmp_path, layout, is_zip):
    files = {path: held for split in SIZES for path, held in layout(split, rows_of(split)).items()}
    corpus = open_corpus(
        saved(tmp_path, {"all.zip": zipped(files)}) / "all.zip" if is_zip else saved(tmp_path, files)
    )
    held = {
        name: {content_of(corpus.fs, split.files[key]): split.captions[key] for key in split.ids}
        for name, split in corpus.splits.items()
    }
    assert held == {split: {image: text for _, image, text, _ in rows_of(split)} for split in SIZES}
    assert not [note for note in corpus.notes if "not read" in note]


def test_cocos_categories_are_labels_beside_its_captions(tmp_path):
    images = [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "b.png"}]
    boxes = {
        "categories": [{"id": 5, "name": "Rib fracture"}],
        "annotations": [{"image_id": 1, "category_id": 5}] * 2,
    }
    said = {
        "annotations": [
            {"image_id": key, "caption": text} for key, text in ((1, "One."), (1, "Two."), (2, "No."))
        ]
    }
    files = {"train/a.png": png(1), "train/b.png": png(2)}
    files |= {
        f"annotations/{name}_train.json": json.dumps({"images": images} | each)
        for name, each in (("instances", boxes), ("captions", said))
    }
    corpus = open_corpus(saved(tmp_path, files))
    assert corpus.labels("train", "concepts") == {"a": ["Rib fracture"], "b": []}
    assert corpus.labels("train", "captions") == {"a": "One.", "b": "No."}
    assert any("several captions" in note for note in corpus.notes)


def test_a_workbooks_numbers_are_the_ids_that_it_shows(tmp_path):
    book, content = Workbook(), io.BytesIO()
    for row in (["ID", "Edema", "Mass"], [7, 1, None], [12.0, 0, True]):
        book.active.append(row)
    book.active["A2"].number_format = "000"
    book.save(content)
    files = {
        "train/007.png": png(1),
        "train/12.png": png(2),
        "train.xlsx": content.getvalue(),
        "~$train.xlsx": "lock",
    }
    split = open_corpus(saved(tmp_path, files)).split("train")
    assert split.concepts == {"007": ["Edema"], "12": ["Mass"]} and len(split.files) == 2


def test_folders_named_for_labels_are_read_on_request(tmp_path):
    saved(tmp_path, {f"train/{('Normal', 'Mass')[n % 2]}/{n}.png": png(n) for n in range(8)})
    assert "set `columns.concepts` to folder" in " ".join(open_corpus(tmp_path).notes)
    labels = open_corpus(tmp_path, Columns(concepts="folder")).labels("train", "concepts")
    assert labels == {str(n): [("Normal", "Mass")[n % 2]] for n in range(8)}


@pytest.mark.parametrize(
    ("files", "note"),
    [
        ({"train_captions.xlsx": "PK"}, "train_captions.xlsx is not a whole Excel workbook"),
        ({"train_labels.xls": "old"}, "may hold labels, and are not read: train_labels.xls"),
        ({"reports/1.xml": "<a/>"}, "may hold labels, and are not read: reports/1.xml"),
        ({"train/metadata.jsonl": '{"file_name": "a.png", "text": "x"}\n{'}, "line 2: this is not JSON"),
        ({"train/metadata.jsonl": '{"file_name": "a.png", "notes": "x"}'}, "It has: file_name, notes"),
        ({"train_captions.csv": captions("train"), "findings.ods": "x"}, "are not read: findings.ods"),
        ({"train_captions.csv": captions("train"), "reports/1.txt": "x"}, "are not read: reports"),
        ({"train.csv": "ID,Caption,Accession\nim_train_0,x,7\n"}, "set `columns.study` to Accession"),
        ({"train.csv": "ID,Caption,Edema\nim_train_0,x,1\n"}, "look like labels, and are not read: Edema"),
        ({"train.csv": "ID,Edema,Mass\nim_train_0,1,1\nb,0,?\n"}, "line 3: the column 'Mass' holds '?'"),
        ({"train.csv": "ID,CUIs,Report\nim_train_0,C1,x\n"}, "look like reports, and are not read: Report"),
    ],
)
def test_what_looks_like_labels_and_is_not_read_gets_a_note(tmp_path, files, note):
    assert note in " ".join(open_corpus(saved(tmp_path, pictures("train", "train/") | files)).notes)


def test_a_warning_about_files_gives_their_paths(tmp_path):
    files = {f"{patient}/IM0001.png": png(n) for n, patient in enumerate("abc")}
    report = check(open_corpus(saved(tmp_path, files | {"t.csv": "ID,Caption\na/IM0001,x\n"})))
    assert f"{tmp_path}/b/IM0001.png, {tmp_path}/c/IM0001.png" in " ".join(report["warnings"])


def test_a_wrong_column_name_lists_the_right_ones(tmp_path):
    saved(tmp_path, {"a.png": png(1), "t.csv": "File,Befund,Alter\na.png,x,61\n"})
    with pytest.raises(InputError, match="It has: File, Befund, Alter"):
        open_corpus(tmp_path, Columns(captions="Befunde"))
