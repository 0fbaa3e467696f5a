from io import BytesIO
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import raycap
from raycap.engine.resources import Machine
from raycap.models.devices import Device
from raycap.pipeline import gpu_decoder
from raycap.pipeline.batching import Batcher
from raycap.predicting import batch_predictor, predictor
from tests.direct import without_ray
from tests.predicting.trained import TAGGING


@pytest.fixture(scope="module")
def run(phantoms, tmp_path_factory):
    out, job = tmp_path_factory.mktemp("batches"), {"device": "cpu", "shard_size": 5, "steps": TAGGING}
    with without_ray(), mock.patch("raycap.api.run.write_report"):
        raycap.run(job, data=phantoms, out=out, progress=False)
    return out


@pytest.fixture(scope="module")
def expected(run, phantoms, tmp_path_factory):
    """What the command writes, which reads and stores by another path."""
    with without_ray():
        outcome = raycap.predict(run, phantoms / "test", out=tmp_path_factory.mktemp("new"), progress=False)
    return pq.read_table(outcome["predictions"]).sort_by("ID")


@pytest.fixture(scope="module")
def model(run):
    return raycap.BatchPredictor(run)


def objects(values):
    array = np.empty(len(values), object)
    array[:] = values
    return array


def as_arrow(batch):
    return pa.table({name: batch[name] for name in ("ID", "concepts", "all_probabilities", "error")})


def scores(table):
    return np.array([list(row.values()) for row in table["all_probabilities"].to_pylist()])


def assert_same(table, expected, tolerance=1e-5):
    assert table["ID"].to_pylist() == expected["ID"].to_pylist()
    assert scores(expected).std(0).max() > 10 * tolerance
    assert scores(table) == pytest.approx(scores(expected), abs=tolerance)


BATCHES = {
    "bytes beside paths": lambda files: {
        "bytes": objects([file.read_bytes() for file in files]),
        "path": np.array(list(map(str, files))),
    },
    "pixels with ids": lambda files: {
        "image_id": objects([file.stem for file in files]),
        "image": np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files]),
    },
    "arrow paths": lambda files: pa.table({"url": [file.as_uri() for file in files]}),
    "hugging face's cells": lambda files: pa.table(
        {"image": [{"bytes": file.read_bytes(), "path": file.name} for file in files]}
    ),
    "pandas lists of one": lambda files: pd.DataFrame(
        {"images": [[file] for file in files]}, index=range(len(files), 0, -1)
    ),
}


@pytest.mark.parametrize("form", BATCHES)
def test_each_form_of_batch_gets_the_commands_columns(form, model, expected, new_files):
    given = BATCHES[form](new_files)
    found = model(given)
    names = [each.column_names if isinstance(each, pa.Table) else list(each) for each in (given, found)]
    assert type(found) is type(given) and names[1] == names[0] + expected.column_names
    assert_same(table := as_arrow(found), expected)
    assert table["concepts"].to_pylist() == expected["concepts"].to_pylist()


def test_a_bad_image_keeps_its_row_and_every_batch_has_one_schema(model, expected, new_files):
    cells = [None, new_files[1].read_bytes(), *[b"text"] * 8, new_files[0].read_bytes(), b""]
    batch = pa.table({"ID": range(12), "image": cells, "caption": list("abcdefghijkl")})
    found = model(batch)
    errors = [error and error[:10] for error in found["error"].to_pylist()]
    assert errors == ["the table'", None, *["not a JPEG"] * 8, None, "the table'"]
    assert scores(found.take([10, 1])) == pytest.approx(scores(expected[:2]), abs=1e-5)
    assert found["ID"] == batch["ID"] and found["given_caption"] == batch["caption"]
    assert all(model(batch[rows]).schema == found.schema for rows in (slice(0), slice(1), slice(1, 2)))


def test_a_cell_with_several_images_is_a_study(model, expected, new_files):
    found = model({"images": objects([objects(list(map(str, new_files[:2]))), [str(new_files[2])]])})
    assert scores(as_arrow(found)) == pytest.approx(
        np.stack([scores(expected)[:2].max(0), scores(expected)[2]]), abs=1e-5
    )


def test_the_images_column_is_named_where_it_is_not_found(run, model, new_files):
    batch = {"scan": [new_files[0].read_bytes()], "path": ["/elsewhere/a.png"]}
    assert raycap.BatchPredictor(run, images="scan")(batch)["error"].to_pylist() == [None]
    with pytest.raises(raycap.InputError, match=r"no column such as 'image'.* It has: scan\. .*`images`"):
        model({"scan": batch["scan"]})


def test_a_loaded_run_takes_a_column_as_it_comes(run, expected, new_files):
    contents, loaded = [file.read_bytes() for file in new_files[:3]], raycap.load(run)
    for column in (objects(contents), pa.array(contents), pa.array({"bytes": each} for each in contents)):
        assert [each.concepts for each in loaded.predict(column)] == expected["concepts"].to_pylist()[:3]


def test_a_run_of_embeddings_adds_each_images_vector(run, phantoms, new_files, tmp_path, direct):
    steps = {name: TAGGING[name] for name in ("pixels", "tagger")}
    steps["vectors"] = {"use": "embed_tagger", "model": "tagger", "images": "pixels"}
    job, store = {"device": "cpu", "shard_size": 5, "steps": steps}, run / "steps"
    with mock.patch("raycap.api.run.write_report"):
        stored = raycap.run(job, data=phantoms, out=tmp_path, store=store, progress=False)["embeddings"]
    vectors = {row["ID"]: row["embedding"] for row in pq.read_table(stored).to_pylist()}
    bad, good = raycap.BatchPredictor(tmp_path)({"path": [None, new_files[3]]})["embedding"].to_pylist()
    assert bad is None and good == pytest.approx(vectors[new_files[3].stem], abs=1e-4)


def test_on_a_gpu_jpegs_are_decoded_there_and_batches_span_the_shards(run, model, new_files, monkeypatch):
    files = [BytesIO() for _ in new_files]
    for source, file in zip(new_files, files, strict=True):
        Image.open(source).convert("L").save(file, "JPEG")
    batch = pa.table({"image": [file.getvalue() for file in files]})
    on_cpus, choose = model(batch), Device.choose
    monkeypatch.setattr(Device, "choose", lambda gpu, precision: choose(False, "fp32"))
    monkeypatch.setattr(gpu_decoder, "worker_gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(predictor, "_has_gpu", lambda: True)

    def watched(gpus):
        monkeypatch.setattr(batch_predictor, "assigned", lambda: Machine(1, gpus))
        with (
            mock.patch.object(gpu_decoder, "decoded", side_effect=gpu_decoder.decoded) as decoded,
            mock.patch.object(Batcher, "_output", autospec=True, side_effect=Batcher._output) as output,
        ):
            assert_same(raycap.BatchPredictor(run)(batch), on_cpus, 1e-3)
        calls = [call.args for call in output.call_args_list if call.args[0].node.name == "scores"]
        on_gpu = sum(len(call.args[0]) for call in decoded.call_args_list)
        return on_gpu, max(len(ids) for _, ids, _ in calls), calls[0][0].sizer.gpus

    assert watched(0.5) == (24, 24, 0.5)
    assert watched(0) == (0, 5, 0)


def test_in_ray_data_all_the_files_written_have_one_schema(cluster, run, expected, new_files, tmp_path):
    import ray.data

    (tmp_path / "zz.png").write_bytes(b"text")
    data = ray.data.read_binary_files(list(map(str, [*new_files, tmp_path / "zz.png"])), include_paths=True)
    options = {"fn_constructor_args": [run], "batch_size": 7, "compute": ray.data.ActorPoolStrategy(size=1)}
    data.map_batches(raycap.BatchPredictor, **options).write_parquet(out := tmp_path / "out")
    for file in out.iterdir():
        assert pq.read_table(file).select(expected.column_names).schema == expected.schema
    found = pq.read_table(out).sort_by("ID")
    assert_same(found[:-1], expected)
    assert found["error"][-1].as_py().startswith("not a JPEG")
