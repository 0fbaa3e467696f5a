"""One report for several images, in the layouts of IU X-ray, MIMIC-CXR and a hospital's export."""

import json

import pytest

from raycap.corpus.checks.describe import table_warnings
from raycap.corpus.corpus import content_of
from raycap.corpus.layouts.discover import NEW, Studies, open_corpus, open_images
from raycap.corpus.splits import Holdout, Resplit, resplit
from raycap.corpus.tables.columns import Columns
from raycap.errors import InputError
from tests.corpus.saving import parquet, png, saved, table, zipped

VIEWS = {f"5{study:02}": [png(10 * study + view) for view in range(1 + study % 3)] for study in range(24)}
IMAGES = [(study, view, image) for study, images in VIEWS.items() for view, image in enumerate(images)]
REPORTS = {study: f"Mass {study}. Abnormal." for study in VIEWS}


def patient(study):
    return f"10{int(study) // 2}"


def report(study):
    return f"INDICATION: Cough.\n\nFINDINGS:\nMass {study}.\n\nIMPRESSION: Abnormal.\n"


def iu_xray():
    reports = [(study, "Chest, two views", f"Mass {study}.", "Abnormal.") for study in VIEWS]
    return {f"images/{study}_IM-{view}.dcm.png": image for study, view, image in IMAGES} | {
        "projections.csv": table(
            ["uid", "filename"], ((s, f"{s}_IM-{view}.dcm.png") for s, view, _ in IMAGES)
        ),
        "reports.csv": table(["uid", "image", "findings", "impression"], reports),
    }, {}


def r2gen():
    records = [
        {
            "id": study,
            "report": REPORTS[study],
            "image_path": [f"{study}/{view}.png" for view in range(len(own))],
        }
        for study, own in VIEWS.items()
    ]
    files = {f"images/{study}/{view}.png": image for study, view, image in IMAGES}
    return files | {"annotation.json": json.dumps({"train": records[:20], "val": records[20:]})}, {}


def mimic():
    rows = [(f"d{study}-{view}", study, patient(study)) for study, view, _ in IMAGES]
    files = {f"files/p{patient(s)}/s{s}/d{s}-{view}.jpg": image for s, view, image in IMAGES}
    files |= {f"files/p{patient(study)}/s{study}.txt": report(study) for study in VIEWS}
    flags = [(patient(study), study, "1.0", "") for study in VIEWS]
    return files | {
        "metadata.csv": table(["dicom_id", "study_id", "subject_id"], rows),
        "chexpert.csv": table(["subject_id", "study_id", "Mass", "Edema"], flags),
    }, {"sections": ["Findings", "Impression"]}


def folders_by_accession():
    rows = [(study, patient(study), REPORTS[study]) for study in VIEWS]
    files = {f"{patient(s)}/{s}/series{view}/IM0001.png": image for s, view, image in IMAGES}
    return files | {"reports.csv": table(["Accession Number", "MRN", "Report"], rows)}, {}


def own_column_names():
    rows = [(study, report(study)) for study in VIEWS]
    files = {f"{study}/{view}.png": image for study, view, image in IMAGES}
    columns = {"study": "Auftrag", "captions": "Befund", "sections": "Findings, Impression"}
    return files | {"ris.csv": table(["Auftrag", "Befund"], rows, ";")}, columns


def ids_that_are_folders():
    files = {f"{study}/{view}.png": image for study, view, image in IMAGES}
    return files | {"captions.csv": table(["ID", "Caption"], REPORTS.items())}, {}


def repeated_reports():
    rows = [(f"{study}_{view}.png", study, REPORTS[study]) for study, view, _ in IMAGES]
    files = {f"{study}_{view}.png": image for study, view, image in IMAGES}
    return files | {"all.csv": table(["file", "accession", "Caption"], rows)}, {"study": "accession"}


def texts_in_folders():
    files = {f"{study}/{view}.png": image for study, view, image in IMAGES}
    return files | {f"{study}/report.txt": REPORTS[study] for study in VIEWS}, {}


def in_parquet():
    studies, _, images = map(list, zip(*IMAGES, strict=True))
    columns = {"image": images, "study_id": studies, "report": [REPORTS[study] for study in studies]}
    return {"train-0.parquet": parquet(columns)}, {}


LAYOUTS = [iu_xray, r2gen, mimic, folders_by_accession, own_column_names, ids_that_are_folders]
LAYOUTS += [repeated_reports, texts_in_folders, in_parquet]


def opened(tmp_path, layout, changes=()):
    files, columns = layout()
    files = {name: held for name, held in (files | dict(changes)).items() if held is not None}
    return open_corpus(saved(tmp_path, files), Columns(**columns), Holdout(valid=0.3, test=0.2))


def studies_in(corpus):
    found = [
        (key, [content_of(corpus.fs, file) for file in split.images_of(key)])
        for split in corpus.splits.values()
        for key in split.ids
    ]
    assert len(dict(found)) == len(found)
    return dict(found)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_study_has_its_images_and_its_report_in_one_split(tmp_path, layout):
    corpus = opened(tmp_path, layout)
    for each in (corpus, resplit(corpus, Resplit(valid=0.3, dev=0.3))):
        assert studies_in(each) == VIEWS and len(each.splits) > 1
        assert {
            key: text for split in each.splits.values() for key, text in split.captions.items()
        } == REPORTS
        if layout in (mimic, folders_by_accession):
            homes = {(patient(key), name) for name, split in each.splits.items() for key in split.ids}
            assert len(homes) == len(VIEWS) // 2
    assert "The study is the unit: 24 studies have 48 images." in corpus.notes and not table_warnings(corpus)


def test_studies_in_a_zip(tmp_path):
    assert studies_in(open_corpus(saved(tmp_path, {"a.zip": zipped(mimic()[0])}) / "a.zip")) == VIEWS


def test_a_study_has_the_labels_of_all_its_images(tmp_path):
    files = {f"train/{name}.png": png(1) for name in "abc"}
    files["train.csv"] = "ID,study,Labels\na,s1,Mass\nb,s1,Edema|Mass\nc,s2,\n"
    assert open_corpus(saved(tmp_path, files)).labels("train", "concepts").keys() == {"a", "b", "c"}
    labels = open_corpus(tmp_path, Columns(study="study")).labels("train", "concepts")
    assert labels == {"s1": ["Mass", "Edema"], "s2": []}


def test_keys_as_pandas_writes_them(tmp_path):
    files = {f"train/{name}.png": png(1) for name in "abcd"}
    files["train.csv"] = "ID,study,Labels\na,7.0,Mass\nb,7,Edema\nc,N/A,Mass\nd,N/A,\n"
    labels = open_corpus(saved(tmp_path, files), Columns(study="study")).labels("train", "concepts")
    assert labels == {"7": ["Mass", "Edema"], "c": ["Mass"], "d": []}


def test_a_lost_image_is_noted_and_a_study_with_none_is_missing(tmp_path):
    corpus = opened(tmp_path, iu_xray, {"images/500_IM-0.dcm.png": None, "images/501_IM-0.dcm.png": None})
    assert studies_in(corpus) == VIEWS | {"500": [], "501": VIEWS["501"][1:]}
    assert "their studies go without them: 501_IM-0" in " ".join(corpus.notes)
    assert "1 IDs with no image file: 500" in " ".join(table_warnings(corpus))


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        (
            repeated_reports,
            {"all.csv": "file,accession,Caption\n501_0,s,One.\n501_1,s,Two.\n"},
            "different reports",
        ),
        (
            repeated_reports,
            {"all.csv": "file,accession,Caption,split\n501_0,s,x,train\n501_1,s,x,test\n"},
            "different splits",
        ),
        (folders_by_accession, {"999/500/1/IM0001.png": png(1)}, "has the study 500 twice"),
        (
            own_column_names,
            {"ris.csv": "Auftrag;Befund\n500;FINDINGS: x\n500;FINDINGS: y\n"},
            "line 3: the ID 500 is on line 2",
        ),
    ],
)
def test_an_ambiguous_study_is_refused(tmp_path, layout, changes, message):
    with pytest.raises(InputError, match=message):
        opened(tmp_path, layout, changes)


@pytest.mark.parametrize(
    ("layout", "labels"), [(iu_xray, "reports.csv"), (folders_by_accession, "reports.csv")]
)
def test_new_images_are_grouped_as_the_corpus_was(tmp_path, layout, labels):
    depth = opened(tmp_path, layout).study_depth
    (tmp_path / labels).unlink()
    corpus = open_images(tmp_path, studies=Studies(Columns(), depth))
    assert list(corpus.splits) == [NEW] and studies_in(corpus) == VIEWS


def test_images_with_labels_of_their_own_take_their_studys_patient_and_split(tmp_path):
    files = {f"images/{study}-{view}.png": image for study, view, image in IMAGES}
    rows = ((f"{study}-{view}.png", study, f"Finding {view}") for study, view, _ in IMAGES)
    files["images.csv"] = table(["filename", "accession", "Labels"], rows)
    homes = {study: ("train", "valid", "test")[int(study) // 2 % 3] for study in VIEWS}
    files["studies.csv"] = table(["accession", "MRN", "split"], ((s, patient(s), homes[s]) for s in VIEWS))
    splits = open_corpus(saved(tmp_path, files)).splits
    found = {key: (name, split.groups[key]) for name, split in splits.items() for key in split.ids}
    assert found == {f"{study}-{view}": (homes[study], patient(study)) for study, view, _ in IMAGES}


@pytest.mark.parametrize("has_table", [True, False])
def test_a_flat_test_split_without_labels_is_grouped_by_the_table_and_never_by_its_folder(
    tmp_path, has_table
):
    tested = list(VIEWS)[20:]
    files = {
        f"test/{s}-{view}.png" if s in tested else f"train/{s}/{s}-{view}.png": image
        for s, view, image in IMAGES
    }
    files["reports.csv"] = table(["uid", "report"], ((s, REPORTS[s]) for s in VIEWS if s not in tested))
    if has_table:
        files["views.csv"] = table(["uid", "filename"], ((s, f"{s}-{view}.png") for s, view, _ in IMAGES))
    test = open_corpus(saved(tmp_path, files)).splits["test"]
    singles = {f"{study}-{view}": 1 for study, view, _ in IMAGES if study in tested}
    expected = {study: len(VIEWS[study]) for study in tested} if has_table else singles
    assert {key: len(test.images_of(key)) for key in test.ids} == expected
