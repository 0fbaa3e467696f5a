"""A folder with one table or none, and the splits that are made for it."""

import hashlib

import pytest

from raycap.corpus.corpus import content_of
from raycap.corpus.layouts.discover import open_corpus, open_images
from raycap.corpus.splits import Holdout, Resplit, resplit
from raycap.corpus.tables.columns import Columns
from raycap.errors import InputError
from tests.corpus.saving import hub_file, png, saved, table


def ward(folder, count, header=("ID", "Caption", "Patient ID")):
    rows = [(f"s{n}", f"Scan {n}", f"p{n // 3}") for n in range(count)]
    return saved(folder, {"labels.csv": table(header, rows)} | {f"scans/s{n}.PNG": "x" for n in range(count)})


def homes(corpus):
    return {key: name for name, split in corpus.splits.items() for key in split.ids}


def patients_stay_together(corpus):
    home = homes(corpus)
    return all(name == home[f"s{int(key[1:]) // 3 * 3}"] for key, name in home.items())


def test_made_splits_have_their_shares_keep_patients_together_and_stay_as_images_are_added(tmp_path):
    small, large = homes(open_corpus(ward(tmp_path, 200))), open_corpus(ward(tmp_path, 900))
    assert small.items() <= homes(large).items()
    assert patients_stay_together(large)
    assert [len(split.ids) for split in large.splits.values()] == pytest.approx([720, 90, 90], abs=40)
    assert "made by 300 groups" in large.notes[0]
    other = open_corpus(tmp_path, holdout=Holdout(valid=0.5, test=0, seed=1))
    assert [len(split.ids) for split in other.splits.values()] == pytest.approx([450, 450], abs=70)


def test_the_draw_is_the_documented_hash():
    share = int(hashlib.sha256(b"0:p3").hexdigest(), 16) / 2**256
    assert Holdout(valid=0, test=share + 1e-6).split_of("p3") == "test"
    assert Holdout(valid=0, test=share - 1e-6).split_of("p3") == "train"


def test_a_job_names_its_columns_and_a_resplit_keeps_the_groups(tmp_path):
    ward(tmp_path, 150, ("Accession", "Findings, short", "MRN"))
    with pytest.raises(InputError, match=r"labels\.csv has no header.*`columns`"):
        open_corpus(tmp_path)
    columns = Columns(id="accession", captions="findings, short", group="mrn")
    corpus = open_corpus(tmp_path, columns)
    assert corpus.splits[homes(corpus)["s7"]].captions["s7"] == "Scan 7"
    again = resplit(corpus, Resplit())
    assert len(again.splits) == 4 and patients_stay_together(again)
    with pytest.raises(InputError, match=r"columns\.group: .* no column 'nrm'.*MRN"):
        open_corpus(tmp_path, columns.model_copy(update={"group": "nrm"}))


def test_articles_may_come_from_a_second_table(tmp_path):
    ward(tmp_path, 90, ("ID", "Caption", "note"))
    assert not patients_stay_together(open_corpus(tmp_path))
    licences = table(("ID", "PMCID"), [(f"s{n}", f"PMC{n // 3}") for n in range(90)])
    assert patients_stay_together(open_corpus(saved(tmp_path, {"license_information.csv": licences})))


def test_a_corpus_with_splits_is_grouped_by_patient_and_on_request_by_article(tmp_path):
    files = {"train/a.png": "x", "train_captions.csv": "ID,Caption,patient\na,One,p1\n"}
    saved(tmp_path, files | {"license_information.csv": "ID,PMCID\na,PMC1\nb,PMC2\n"})
    assert open_corpus(tmp_path).splits["train"].groups == {"a": "p1"}
    saved(tmp_path, {"train_captions.csv": "ID,Caption\na,One\n"})
    assert open_corpus(tmp_path, Columns(group="PMCID")).splits["train"].groups == {"a": "pmc1"}


def test_parquet_that_is_all_train_is_divided(tmp_path):
    rows = [(f"s{n}", b"x", "Scan", []) for n in range(90)]
    hub = open_corpus(saved(tmp_path / "hub", {"data/train-00000-of-00001.parquet": hub_file(rows)}))
    assert homes(hub) == homes(open_corpus(ward(tmp_path / "ward", 90, ("ID", "Caption", "note"))))


def test_images_with_no_table_are_all_for_testing(tmp_path):
    corpus = open_corpus(saved(tmp_path, {"b10.JPEG": "x", "more/b9.tif": "x", "labels.xlsx": "x"}))
    assert homes(corpus) == {"b9": "test", "b10": "test"}
    assert "labels.xlsx" in corpus.notes[0]


def test_folders_that_repeat_a_name_give_paths_as_ids(tmp_path):
    saved(tmp_path, {"p1/1.png": png(1), "p2/1.png": png(2)})
    assert open_images(tmp_path).splits["new"].ids == ["p1/1", "p2/1"]
    with pytest.raises(InputError, match=r"Two images have the ID 1: .*paths as IDs"):
        open_corpus(saved(tmp_path, {"t.csv": "ID,Caption\n1,One\n"}))
    saved(tmp_path, {"t.csv": f"path,Caption\n.\\p1\\1.png,One\n{tmp_path}/p2/1.png,Two\n../p1/1,Out\n"})
    corpus = open_corpus(tmp_path, holdout=Holdout(valid=0, test=1))
    split = corpus.splits["test"]
    found = {split.captions[key]: content_of(corpus.fs, file) for key, file in split.files.items()}
    assert found == {"One": png(1), "Two": png(2)}


def test_an_export_wins_over_its_dicom_file(tmp_path):
    files = open_images(saved(tmp_path, {"a.dcm": "x", "a.png": "x"})).splits["new"].files
    assert files["a"].path.endswith("a.png")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"a.csv": "ID,Caption\na,x\n", "b.csv": "ID,Caption\na,y\n"}, "captions in both a.csv and b.csv"),
        ({"a.csv": "ID,Caption,split\nb,x,train\na,x,holdout\n"}, "line 3: the split of a is 'holdout'"),
        ({"a.csv": "ID,Caption\na,é\n".encode("cp1252")}, "not UTF-8"),
    ],
)
def test_an_ambiguous_folder_names_the_cause(tmp_path, tables, message):
    with pytest.raises(InputError, match=message):
        open_corpus(saved(tmp_path, {"a.png": "x"} | tables))


def test_runs_inside_the_folder_are_no_part_of_it(tmp_path):
    before = homes(open_corpus(ward(tmp_path, 30)))
    own = {
        "run.json": "{}",
        "captions/submission.csv": "ID,Caption\ns1,x\n",
        "why/s1.png": "x",
        "a.parquet": "x",
    }
    after = open_corpus(saved(tmp_path / "runs/first", own).parent.parent)
    assert homes(after) == before and not after.splits["train"].unlisted


def test_a_test_split_whose_cells_are_all_empty_has_no_labels(tmp_path):
    saved(
        tmp_path, {"a.png": "x", "b.png": "x", "t.csv": "ID,Caption,CUIs,split\na,One,C1,Train\nb,,,test\n"}
    )
    split = open_corpus(tmp_path).splits["test"]
    assert (split.ids, split.captions, split.concepts) == (["b"], None, None)


def test_a_table_that_is_a_broken_link_is_not_taken_for_none(tmp_path):
    (saved(tmp_path, {"train/a.png": "x"}) / "train_captions.csv").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=r"train_captions\.csv does not exist"):
        open_corpus(tmp_path)


def test_stray_tables_leave_a_corpus_with_tables_by_task_as_it_is(tmp_path):
    files = {
        "train/a.png": "x",
        "test/d.png": "x",
        "test/e.png": "x",
        "train_captions.csv": "ID,Caption\na,One\n",
    }
    clean = open_corpus(saved(tmp_path, files))
    strays = {
        "test.csv": "ID,Caption\nd,Caf\xe9\n".encode("latin-1"),
        "cui_names.csv": "code,term\nC1,Lung\n",
    }
    corpus = open_corpus(saved(tmp_path, strays))
    assert corpus.splits == clean.splits
    assert {name for name in strays for note in corpus.notes if name in note} == set(strays)


def test_a_blank_test_table_is_no_gold(tmp_path):
    files = {"train/a.png": "x", "test/d.png": "x", "train.csv": "ID,Caption\na,One\n"}
    test = open_corpus(saved(tmp_path, files | {"test.csv": "ID,Caption\nd,\n"})).splits["test"]
    assert (test.ids, test.captions) == (["d"], None)


def test_deeper_folders_and_a_split_column_keep_the_users_splits(tmp_path):
    wanted = {"a": "train", "b": "valid", "c": "test"}
    files = {f"images/{split}/{key}.png": "x" for key, split in wanted.items()}
    deep = saved(tmp_path / "deep", files | {"captions.csv": "ID,Caption\na,One\nb,Two\nc,Three\n"})
    assert homes(open_corpus(deep)) == wanted
    with pytest.raises(InputError, match=r"images outside them: .*d\.png"):
        open_corpus(saved(deep, {"images/d.png": "x"}))
    files = dict.fromkeys(["train/a.png", "train/b.png", "test/c.png"], "x")
    rows = "ID,Caption,split\na,One,train\nb,Two,valid\nc,Three,\n"
    assert homes(open_corpus(saved(tmp_path / "column", files | {"labels.csv": rows}))) == wanted


def test_row_numbers_are_not_taken_for_the_names_of_files(tmp_path):
    rows = "id,filename,caption\n1,0.png,First\n2,1.png,Second\n"
    saved(tmp_path, {"0.png": "x", "1.png": "x", "labels.csv": rows})
    with pytest.raises(InputError, match="--column id=filename"):
        open_corpus(tmp_path)
    none = Holdout(valid=0, test=0)
    assert open_corpus(tmp_path, Columns(id="filename"), none).splits["train"].captions["1"] == "Second"
    saved(tmp_path, {"labels.csv": "id,filename,caption\n0,0.png,First\n1,scans/1.png,Second\n"})
    assert open_corpus(tmp_path, holdout=none).splits["train"].captions["1"] == "Second"


def test_a_table_that_is_not_used_is_named(tmp_path):
    saved(tmp_path, {"images/a.png": "x", "test/b.png": "x", "captions.csv": "ID,Caption\na,One\n"})
    assert "captions.csv is not" in open_corpus(tmp_path).notes[0]
