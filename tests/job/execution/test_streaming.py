"""Rows that pass from step to step give what stored rows give."""

import shutil
import subprocess
import sys

import pytest
from pyarrow import parquet

import raycap
from raycap.engine.cluster.runtime import Runtime
from raycap.errors import InputError, RaycapError
from raycap.store.shards import Shard
from tests.job.execution.conftest import ENSEMBLE


def table(folder):
    return parquet.read_table(folder / "predictions.parquet").to_pylist()


def shards(folder, kind):
    return sorted(folder.glob(f"steps/{kind}-rows-*/0*.safetensors"))


@pytest.mark.parametrize("in_process", [False, True])
def test_members_share_one_decode_and_predict_stores_no_pixels_and_no_scores(
    ensemble, phantoms, decoded, tmp_path, request, monkeypatch, in_process
):
    monkeypatch.setattr("raycap.job.predictions.FEW_LABELS", 0)
    if in_process:
        # The tests' shared Ray may be up in this process, and would otherwise be given the work.
        monkeypatch.setattr(Runtime, "is_own_machine", True)
        monkeypatch.setattr(Runtime, "is_alone", True)
    else:
        request.getfixturevalue("direct")
    raycap.predict(ensemble, phantoms / "test", out=tmp_path / "new", device="cpu")
    assert sorted(decoded) == sorted(each.name for each in (phantoms / "test").iterdir())
    assert shards(tmp_path / "new", "*") == shards(tmp_path / "new", "textures")
    with pytest.raises(InputError, match=r"Predict again with --set 'keep_rows=\[pixels\]'"):
        raycap.read_rows(tmp_path / "new", "pixels")
    assert table(tmp_path / "new") == [
        {name: each for name, each in row.items() if name != "all_probabilities"} for row in table(ensemble)
    ]
    raycap.predict(ensemble, phantoms / "test", out=tmp_path / "new", device="cpu")
    assert len(decoded) == 24


def test_pixels_are_stored_for_training_and_on_request(ensemble, phantoms, direct):
    assert len(shards(ensemble, "decode")) == 13 + 3
    with pytest.raises(InputError, match=r"keep_rows: \[pixels\]"):
        raycap.read_rows(ensemble, "pixels")
    outcome = raycap.run(ENSEMBLE | {"keep_rows": ["pixels"]}, data=phantoms, out=ensemble)
    assert outcome["computed"] == ["pixels"]
    assert len(raycap.read_rows(ensemble, "pixels")) == 24
    assert raycap.run(ENSEMBLE, data=phantoms, out=ensemble)["computed"] == []
    with pytest.raises(InputError, match="Did you mean 'pixels'"):
        raycap.run(ENSEMBLE | {"keep_rows": ["pixel"]}, data=phantoms, out=ensemble)


def test_a_stream_that_fails_loses_only_its_shard_and_keeps_its_rejects(
    ensemble, phantoms, decoded, tmp_path, direct, monkeypatch
):
    images, write = shutil.copytree(phantoms / "test", tmp_path / "images"), Shard.write
    (images / "phantom_test_3.png").write_bytes(b"no image")

    def failing(self, rows):
        if self.number == 2:
            raise RaycapError("the power is out")
        write(self, rows)

    with monkeypatch.context() as patch, pytest.raises(RaycapError, match="power"):
        patch.setattr(Shard, "write", failing)
        raycap.predict(ensemble, images, out=tmp_path / "new")
    decoded.clear()
    assert raycap.predict(ensemble, images, out=tmp_path / "new")["rejects"] == 1
    assert decoded == [f"phantom_test_{number}.png" for number in range(16, 24)]
    assert table(tmp_path / "new")[:-1] == [row for row in table(ensemble) if row["ID"] != "phantom_test_3"]


def test_a_damaged_shard_is_made_again_from_the_images(ensemble, phantoms, tmp_path, direct):
    raycap.predict(ensemble, phantoms / "test", out=tmp_path / "new")
    for shard in (tmp_path / "new").glob("steps/*/000001.parquet"):
        shard.unlink()
    raycap.predict(ensemble, phantoms / "test", out=tmp_path / "new")
    assert table(tmp_path / "new") == table(ensemble)


def test_a_small_prediction_imports_neither_ray_nor_torch(ensemble, phantoms, tmp_path):
    code = (
        "import sys, raycap; raycap.predict(*sys.argv[1:3], out=sys.argv[3], device='cpu');"
        "print(sorted({'ray', 'torch'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", code, ensemble, phantoms / "test", tmp_path / "new"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"
    assert table(tmp_path / "new") == table(ensemble)
