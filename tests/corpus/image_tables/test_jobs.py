import json
import math
import shutil
from pathlib import Path
from unittest import mock

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raycap
from raycap.corpus import corpus
from raycap.corpus.image_tables import stretches
from raycap.errors import InputError
from raycap.report.write import rebuild_report
from raycap.store import image_digests
from tests.corpus.image_tables.forms import FORMS, as_csv, records, without
from tests.corpus.saving import hub_file, rows_of, saved, tarred
from tests.direct import without_ray
from tests.predicting.trained import TAGGER, TAGGING, submission

JOB = {
    "device": "cpu",
    "shard_size": 8,
    "steps": TAGGING | {"tagger": TAGGER | {"train": {"epochs": 1}}},
    "report": {"images": 1},
}


def run(data, out, **options):
    with without_ray():
        return raycap.run(JOB, data=data, out=out, progress=False, **options)


def predicted(run, images, out):
    with without_ray():
        outcome = raycap.predict(run, images, out=out, progress=False)
    return pq.read_table(outcome["predictions"]).to_pylist()


@pytest.fixture(scope="module")
def first(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    assert run(source, out)["computed"]
    return out


@pytest.fixture
def store(first, tmp_path):
    return shutil.copytree(first / "steps", tmp_path / "store")


@pytest.mark.parametrize("form", ["csv", "shards", "save_to_disk", "pandas", "hugging face for each split"])
def test_a_job_on_another_form_reuses_the_folders_results(form, source, first, store, tmp_path, monkeypatch):
    # As for a corpus that is too large for the driver to read just in case.
    monkeypatch.setattr(image_digests, "FEW_IMAGES", 0)
    outcome = run(FORMS[form](source, tmp_path / "data"), tmp_path / "out", store=store)
    assert outcome["computed"] == []
    assert submission(tmp_path / "out", "concepts") == submission(first, "concepts")


def test_a_large_corpus_in_parquet_reuses_them_too(store, tmp_path, monkeypatch):
    monkeypatch.setattr(image_digests, "FEW_IMAGES", 0)
    files = {f"{split}.parquet": hub_file(rows_of(split)) for split in ("train", "valid", "test")}
    assert run(saved(tmp_path / "data", files), tmp_path / "out", store=store)["computed"] == []


def test_a_run_keeps_one_copy_of_its_table_and_a_dry_run_none(source, store, tmp_path):
    rows, out = records(source), tmp_path / "out"
    run(pd.DataFrame(rows), out, store=store, dry_run=True)
    assert not out.exists()
    run(pd.DataFrame(rows), out, store=store)
    earlier = set((out / "table").iterdir())
    run(pd.DataFrame(rows[::-1]), out, store=store)
    later = set((out / "table").iterdir())
    assert len(earlier) == len(later) == 2 and not earlier & later
    assert Path(rebuild_report(out, progress=False)["report"]).exists()


def test_predict_gives_the_same_rows_for_each_form(source, first, tmp_path):
    rows = without(records(source, "path"), "caption", "cuis", "split")
    fs, bucket = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for row in rows:
        fs.put_file(row["image"], f"{bucket}/{row['ID']}.png")
    addresses = [{"image": f"{bucket}/{row['ID']}.png"} for row in rows]
    forms = (
        pa.Table.from_pylist(records(source)),
        pd.DataFrame(addresses),
        saved(tmp_path, {"list.csv": as_csv(addresses, "url")}) / "list.csv",
        sorted(FORMS["shards"](source, tmp_path / "shards").iterdir()),
    )
    expected = predicted(first, source, tmp_path / "folder")
    for number, images in enumerate(forms):
        assert predicted(first, images, tmp_path / str(number)) == expected
        assert not (tmp_path / str(number) / "table").exists()
    fs.rm(bucket, recursive=True)


def test_evaluate_scores_a_table_as_the_run_scored_its_own_test_split(source, first, tmp_path):
    table = pd.DataFrame([row for row in records(source) if row["split"] == "test"])
    with without_ray():
        outcome = raycap.evaluate(first, data=table, out=tmp_path, progress=False)
    assert outcome["metrics"]["test"]["f1"] == json.loads((first / "metrics.json").read_text())["test"]["f1"]
    assert submission(tmp_path, "concepts") == submission(first, "concepts")


def test_a_worker_fetches_the_neighbours_in_a_tar_file_with_one_request(source, first, tmp_path):
    images = {f"{row['ID']}.png": row["image"] for row in records(source) if row["split"] == "train"}
    folder = saved(tmp_path / "data", {"0.tar": tarred(dict(reversed(images.items())))})
    with mock.patch.object(stretches, "content_of", side_effect=stretches.content_of) as fetched:
        assert len(predicted(first, folder, tmp_path / "out")) == len(images)
    assert fetched.call_count == math.ceil(len(images) / JOB["shard_size"])


def test_data_that_is_no_table_is_refused_and_not_passed_over(source, tmp_path):
    with pytest.raises(InputError, match="`data` must be a path or an address, not a list"):
        raycap.run(JOB | {"data": str(source)}, data=[1], out=tmp_path)


def test_a_ray_data_table_is_copied_by_workers_and_reuses_the_results(
    cluster, source, store, tmp_path, monkeypatch
):
    import ray.data

    from raycap.corpus.image_tables import copies

    def refuse(*given):
        raise AssertionError("An image reached the driver.")

    labels = {row["ID"]: row for row in records(source, "path")}

    def labelled(row):
        own = labels[Path(row["path"]).stem]
        return row | {name: own[name] for name in ("caption", "cuis", "split")}

    data = ray.data.read_binary_files([row["image"] for row in labels.values()], include_paths=True)
    monkeypatch.setattr(copies, "file_content", refuse)
    monkeypatch.setattr(corpus, "fetch", refuse)
    job, options = (
        JOB | {"report": {"images": 0}},
        {"out": tmp_path / "out", "store": store, "progress": False},
    )
    assert raycap.run(job, data=data.map(labelled), **options)["computed"] == []
    assert not data.context.execution_options.preserve_order
    with pytest.raises(InputError, match=r"^No column of the table holds images.* It has: id\."):
        raycap.run(job, data=ray.data.range(3), **options)
