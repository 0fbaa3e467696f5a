"""Any column of a corpus, or any DICOM header, can be asked for by its name."""

import json
import pickle

import pytest
from pydicom import uid

from raycap.corpus.extra.lookup import column_names, column_of
from raycap.corpus.layouts.discover import NEW, open_corpus
from raycap.corpus.splits import Resplit, resplit
from raycap.errors import InputError
from raycap.job.new_images import new_images
from raycap.progress import Progress
from tests.corpus.images.test_misread import bare
from tests.corpus.saving import parquet, png, saved, table, zipped
from tests.corpus.test_patients import labels, scan

ROWS = range(24)
IMAGES = {f"i{n}.png": png(n) for n in ROWS}
STUDIES = {f"A{n}/v{n}{view}.png": png(n) for n in ROWS for view in "ab"}


def site(n):
    return ("North", "South, annex", "")[n // 2 % 3]


def with_header(n):
    fields = {"InstitutionName": site(n), "LongCodeValue": "x" * 9000 * (n % 5 == 0)}
    syntax = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian)
    return scan(n, syntax=syntax[n % 4], **fields) if n % 4 < 3 else bare(scan(n, syntax=syntax[1], **fields))


def by_image(*columns):
    return labels((f"i{n}" for n in ROWS), *columns)


def reports():
    return table(("Accession", "Report"), ((f"A{n}", f"Report {n}") for n in ROWS))


LAYOUTS = {
    "beside the labels": lambda: IMAGES | {"all.csv": by_image(("Institution Name", site))},
    "in a table of its own, by path": lambda: (
        {f"x/{name}": each for name, each in IMAGES.items()}
        | {
            "all.csv": by_image(),
            "more.jsonl": "\n".join(
                json.dumps({"path": f"x/i{n}.png", "InstitutionName": site(n)}) for n in ROWS
            ),
        }
    ),
    "in a table of patients": lambda: (
        IMAGES
        | {
            "all.csv": by_image(("PatientID", lambda n: f"{n // 2:04}")),
            "people.csv": table(("MRN", "institution_name"), ((n // 2, site(n)) for n in ROWS[::2])),
        }
    ),
    "in a table of the images' studies": lambda: (
        IMAGES
        | {
            "all.csv": by_image(("StudyID", lambda n: f"S{n // 2}")),
            "visits.csv": table(
                ("Accession", "InstitutionName"), ((f"S{n // 2}", site(n)) for n in ROWS[::2])
            ),
        }
    ),
    "for studies": lambda: (
        STUDIES
        | {
            "r.csv": table(
                ("Accession", "Report", "InstitutionName"), ((f"A{n}", "Fine", site(n)) for n in ROWS)
            )
        }
    ),
    "for the images of studies": lambda: (
        STUDIES
        | {
            "r.csv": reports(),
            "views.csv": table(
                ("ID", "InstitutionName"), ((f"v{n}{v}", site(n)) for n in ROWS for v in "ab")
            ),
        }
    ),
    "in Parquet": lambda: {
        "all.parquet": parquet(
            {
                "image": [{"bytes": png(n), "path": f"i{n}.png"} for n in ROWS],
                "caption": ["Fine"] * len(ROWS),
                "institution_name": [site(n) or None for n in ROWS],
            }
        )
    },
    "in headers": lambda: {f"i{n}.dcm": with_header(n) for n in ROWS} | {"all.csv": by_image()},
    "in the headers beside exports": lambda: (
        IMAGES | {f"i{n}.dcm": with_header(n) for n in ROWS} | {"all.csv": by_image()}
    ),
}


def whole(corpus, name):
    return {key: value for split in corpus.splits for key, value in column_of(corpus, split, name).items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_column_is_found_wherever_it_is_kept(layout, tmp_path):
    corpus = open_corpus(saved(tmp_path, LAYOUTS[layout]()))
    found = whole(pickle.loads(pickle.dumps(corpus)), "InstitutionName")
    assert {int(key[1:]): value for key, value in found.items()} == {n: site(n) for n in ROWS if site(n)}


def test_a_study_has_all_the_values_of_its_images(tmp_path):
    rows = ((f"v{n}{view}", f"A{n}", name) for n in ROWS for view, name in (("a", "PA"), ("b", "LL")))
    files = STUDIES | {"r.csv": reports(), "views.csv": table(("ID", "Accession", "View"), rows)}
    (tmp_path / "all.zip").write_bytes(zipped(files))
    assert whole(open_corpus(tmp_path / "all.zip"), "view") == {f"A{n}": "LL; PA" for n in ROWS}


def test_a_split_has_only_its_own_tables_and_keeps_them_when_it_is_drawn_anew(tmp_path):
    files = {}
    for split, rows in {"train": ROWS[:18], "valid": ROWS[18:], "test": ROWS[:4]}.items():
        files |= {f"{split}/i{n}.png": png(n) for n in rows}
        more = [("Site", lambda _, split=split: split)] * (split != "test")
        files[f"{split}_captions.csv"] = labels((f"i{n}" for n in rows), *more)
    corpus = resplit(open_corpus(saved(tmp_path, files)), Resplit(valid=0.3, dev=0.3))
    for split in ("train", "valid", "dev"):
        ids = corpus.splits[split].ids
        assert column_of(corpus, split, "site") == {k: "train" if int(k[1:]) < 18 else "valid" for k in ids}
    with pytest.raises(InputError, match=r"no column 'Site' for the split 'test'.*: ID, Caption, CUIs\.$"):
        column_of(corpus, "test", "Site")
    with pytest.raises(InputError, match="No image has that DICOM header"):
        column_of(corpus, "test", "Manufacturer")


def test_new_images_have_the_columns_of_the_tables_beside_them(tmp_path):
    for n in (1, 2):
        rows = table(("filename", "Indication"), [(f"i{n}.dcm", f"Cough {n}")])
        saved(tmp_path / str(n), {f"i{n}.dcm": scan(n, PatientSex="MF"[n - 1]), "requests.csv": rows})
    corpus = new_images([tmp_path / "1", tmp_path / "2"], Progress(False))
    assert column_names(corpus, NEW) == ["filename", "Indication"]
    assert column_of(corpus, NEW, "Indication") == {"i1": "Cough 1", "i2": "Cough 2"}
    assert column_of(corpus, NEW, "Sex") == {"i1": "M", "i2": "F"}
