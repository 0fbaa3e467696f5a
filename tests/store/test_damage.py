"""Damaged files are noticed, and computed again."""

import json
import os

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from safetensors.numpy import load, save

import raycap
from raycap.errors import RaycapError
from raycap.store import checksums
from raycap.store.checksums import Damaged
from raycap.store.folder import Folder
from raycap.store.results import Result
from raycap.store.shards import RowReader, Rows, Shard
from tests.cli.test_commands import as_json
from tests.store.conftest import answers, run, stamps, stored

VALUES = np.arange(12, dtype=np.float16).reshape(3, 2, 2)
IDS = ["a", "b", "c"]


def flip(path, at=-20):
    """As a failing disk does, which leaves the size and the time."""
    content, before = bytearray(path.read_bytes()), path.stat()
    content[at] ^= 4
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def rewritten(before, folder):
    return {
        f"{path.parent.name.partition('-')[0]}/{path.name}"
        for path, stamp in stamps(folder).items()
        if before.get(path) != stamp and path.parent.name != "runs"
    }


@pytest.mark.parametrize("is_text", [False, True])
def test_no_flipped_bit_or_cut_gives_wrong_rows(is_text, tmp_path):
    shard = Shard(Folder(f"memory://{tmp_path.name}"), 0, is_text)
    values = [["x"], [], ["y", "z"]] if is_text else VALUES
    shard.write(Rows(IDS, values))
    whole = shard.folder.read(shard.name)
    spoilt = [whole[:cut] for cut in range(0, len(whole), 7)]
    spoilt += [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole))]
    readers = [shard.read] if is_text else [shard.read, lambda: Rows(IDS, RowReader([shard]).read(IDS))]
    for read in readers:
        noticed = 0
        for content in spoilt:
            shard.folder.write(shard.name, content)
            try:
                rows = read()
            except Damaged:
                noticed += 1
            else:
                assert rows.ids == IDS
                assert rows.values == values if is_text else np.array_equal(rows.values, values)
        assert noticed > len(spoilt) * (0.95 if read == shard.read else 0.6)


def test_shards_without_checksums_open_and_sealed_ones_open_anywhere(tmp_path):
    folder = Folder(tmp_path)
    folder.write("000000.safetensors", save({"values": VALUES}, {"ids": json.dumps(IDS)}))
    parquet.write_table(pa.table({"ID": ["a"], "values": [["x"]]}), tmp_path / "000000.parquet")
    assert np.array_equal(Shard(folder, 0, False).read().values, VALUES)
    assert np.array_equal(RowReader([Shard(folder, 0, False)]).read(["c"]), VALUES[2:])
    assert Shard(folder, 0, True).read() == Rows(["a"], [["x"]])
    for is_text in (False, True):
        truncate(tmp_path / Shard(folder, 0, is_text).name)
        with pytest.raises(Damaged):
            Shard(folder, 0, is_text).read()
    assert np.array_equal(load(checksums.sealed_tensors(save({"w": VALUES})))["w"], VALUES)


@pytest.mark.parametrize(
    "harm", [truncate, os.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])]
)
def test_a_run_with_nothing_to_do_mends_what_a_listing_shows(direct, job, unbroken, copy, harm):
    shard = stored(copy, "pixels", "test") / "000001.safetensors"
    harm(shard)
    before = stamps(copy / "steps")
    assert run(job, copy)["computed"] == ["pixels"]
    assert rewritten(before, copy / "steps") == {
        f"decode/{name}" for name in ("000001.safetensors", "000001.rejects.json", "result.json")
    }
    assert shard.read_bytes() == (unbroken / shard.relative_to(copy)).read_bytes()
    assert (answers(copy), run(job, copy)["computed"]) == (answers(unbroken), [])


def test_flips_are_mended_when_ranged_and_whole_reads_meet_them(direct, job, unbroken, copy, tmp_path):
    flip(stored(copy, "pixels", "train") / "000002.safetensors")
    flip(stored(copy, "pixels", "test") / "000000.safetensors")
    before, overrides = stamps(copy / "steps"), {"scores.gain": 2}
    assert run(job, copy, overrides=overrides)["computed"] == [
        "pixels",
        "scores",
        "concepts",
        "concepts:score",
    ]
    assert {name for name in rewritten(before, copy / "steps") if name.startswith("decode/")} == {
        f"decode/{name}" for name in ("000002.safetensors", "000000.safetensors", "result.json")
    }
    run(job, tmp_path / "clean", overrides=overrides)
    assert answers(copy) == answers(tmp_path / "clean")


def test_damage_behind_damage_is_mended_back_to_the_images(direct, job, unbroken, copy, seen):
    flip(stored(copy, "concepts", "test") / "000002.parquet", at=10)
    flip(stored(copy, "scores", "test") / "000002.safetensors")
    flip(stored(copy, "scores", "fit") / "weights.safetensors")
    flip(stored(copy, "pixels", "test") / "000002.safetensors")
    assert run(job, copy)["computed"] == ["pixels", "scores", "concepts"]
    assert seen == {("fit", None): 1} | {("bands", f"phantom_test_{number}"): 1 for number in range(16, 20)}
    assert answers(copy) == answers(unbroken)


def test_mending_does_not_retry_the_failed_rows_of_sound_shards(direct, job, unbroken, copy, seen):
    (stored(copy, "captions", "test") / "000002.parquet").unlink()
    run(job, copy)
    assert set(seen) == {("brightness", f"phantom_test_{number}") for number in range(16, 20)}
    assert answers(copy) == answers(unbroken)


def test_a_record_cut_short_counts_as_not_written(direct, job, unbroken, copy, seen):
    truncate(stored(copy, "scores", "test") / "result.json")
    for memo in (*copy.glob("steps/digests/*.json"), *copy.glob("steps/digests/images/*")):
        truncate(memo)
    assert (run(job, copy)["computed"], seen, answers(copy)) == (["scores"], {}, answers(unbroken))


def test_so_does_one_with_a_changed_digit(direct, job, copy, tmp_path):
    record = stored(copy, "scores", "fit") / "result.json"
    flip(record, at=record.read_bytes().index(b'"C0') + 2)
    with pytest.raises(RaycapError, match="Run the job again"):
        raycap.predict(copy, f"{job['data']}/test", out=tmp_path / "new", progress=False)
    assert run(job, copy)["computed"] == ["scores"]
    assert b'"C4' not in record.read_bytes()


def test_a_result_from_before_records_named_their_files_is_mended_too(direct, job, unbroken, copy):
    record = (result := stored(copy, "concepts", "test")) / "result.json"
    old = {key: json.loads(record.read_text())[key] for key in ("format", "identity", "seconds", "facts")}
    record.write_text(json.dumps(old))
    assert run(job, copy)["computed"] == []
    (result / "000001.parquet").unlink()
    assert (run(job, copy)["computed"], answers(copy)) == (["concepts"], answers(unbroken))


def test_a_copy_that_changed_the_times_is_read_once_and_not_recomputed(direct, job, copy):
    result = stored(copy, "pixels", "train")
    os.utime(result / "result.json", (1, 1))
    assert len(Result(result).suspects()) == 3
    assert (run(job, copy)["computed"], Result(result).suspects()) == ([], [])


def test_storage_that_damages_every_write_is_not_tried_for_ever(direct, job, tmp_path, monkeypatch):
    write = Folder.write
    monkeypatch.setattr(
        Folder,
        "write",
        lambda self, name, content: write(self, name, content[:-1] if name.endswith("tensors") else content),
    )
    with pytest.raises(RaycapError, match="damaged or missing each time"):
        run(job, tmp_path)


def test_predict_names_damaged_weights_and_its_advice_works(direct, job, unbroken, copy, tmp_path):
    flip(stored(copy, "scores", "fit") / "weights.safetensors")
    images = f"{job['data']}/test"
    with pytest.raises(Damaged, match=f"weights.safetensors is damaged.*raycap store {copy}/steps --verify"):
        raycap.predict(copy, images, out=tmp_path / "new", progress=False)
    for flags in (["--dry-run"], []):
        assert run(job, copy)["computed"] == []
        results = as_json("store", copy / "steps", "--verify", *flags, status=1)["results"]
        assert [(row["kind"], row["damaged"]) for row in results if row["damaged"]] == [
            ("bands-fit", ["weights.safetensors"])
        ]
    assert run(job, copy)["computed"] == ["scores"]
    outcome = raycap.predict(copy, images, out=tmp_path / "new", progress=False)
    assert Folder(outcome["out"]).read("concepts/submission.csv") == answers(unbroken)[0][0]


@pytest.mark.parametrize("name", ["model/config.json", "labels.json"])
def test_files_that_carry_no_checksum_have_one_in_the_record(tmp_path, name):
    result = Result(tmp_path / "kind-fit-0")
    for each in ("model/config.json", "labels.json"):
        result.write(each, b'{"layers": 2}')
    result.commit({}, {}, 0)
    assert result.damaged() == []
    flip(tmp_path / result.name / name, at=-2)
    assert result.damaged() == [name]
    with pytest.raises(Damaged, match=name), (result / "model").on_disk():
        result.read("labels.json")


def test_a_worker_on_ray_reports_damage_and_the_job_mends_it(cluster, job, unbroken, copy):
    flip(stored(copy, "scores", "test") / "000001.safetensors")
    (stored(copy, "concepts", "test") / "000001.parquet").unlink()
    assert (run(job, copy)["computed"], answers(copy)) == (["scores", "concepts"], answers(unbroken))
