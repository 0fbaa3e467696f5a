"""After images come, change or go, only they are computed, and the rows are a fresh run's."""

import random
import shutil

import pytest

import raycap
from raycap.api.manage_store import manage_store
from raycap.store import image_digests
from tests.job.execution.conftest import ENSEMBLE
from tests.job.execution.test_streaming import table

pytestmark = pytest.mark.usefixtures("direct")


@pytest.mark.parametrize("few", [4096, 2], ids=["digests on the driver", "digests on the workers"])
def test_predict_computes_only_what_differs(ensemble, phantoms, decoded, tmp_path, monkeypatch, few):
    monkeypatch.setattr(image_digests, "FEW_IMAGES", few)
    rng, pool = random.Random(few), [each.read_bytes() for each in sorted((phantoms / "train").iterdir())]
    (images := tmp_path / "images").mkdir()
    files = {f"{number}.png": pool.pop() for number in range(0, 90, 3)} | {"6.png": b"no image"}
    changed = set(files)
    for turn in range(4):
        for name in changed:
            (images / name).write_bytes(files[name])
        decoded.clear()
        raycap.predict(ensemble, images, out=tmp_path / "new", overrides={"max_rejects": 1})
        assert sorted(decoded) == sorted(changed)
        raycap.predict(
            ensemble, images, out=(fresh := tmp_path / f"fresh{turn}"), overrides={"max_rejects": 1}
        )
        assert table(tmp_path / "new") == table(fresh)
        for name in ("rejects.csv", "concepts/submission.csv"):
            assert (tmp_path / "new" / name).read_bytes() == (fresh / name).read_bytes()
        for name in rng.sample(sorted(files), 2):
            (images / name).unlink()
            del files[name]
        # One turn only removes.
        changed = {f"{rng.randrange(90)}.png" for _ in range(0 if turn == 1 else 5)}
        files |= {name: pool.pop() if rng.random() < 0.8 else name.encode() for name in sorted(changed)}


def test_images_that_the_workers_digested_may_be_moved(ensemble, phantoms, decoded, tmp_path, monkeypatch):
    monkeypatch.setattr(image_digests, "FEW_IMAGES", 0)
    with monkeypatch.context() as patch:
        patch.setattr(image_digests, "file_digest", lambda *given: pytest.fail("the driver read an image"))
        raycap.predict(ensemble, phantoms / "test", out=tmp_path / "new")
    results = sorted((tmp_path / "new/steps").glob("*-rows-*"))
    raycap.predict(ensemble, shutil.copytree(phantoms / "test", tmp_path / "moved"), out=tmp_path / "new")
    assert len(decoded) == 24
    assert sorted((tmp_path / "new/steps").glob("*-rows-*")) == results


def test_a_run_trains_on_borrowed_pixels_as_on_fresh_ones(ensemble, phantoms, decoded, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    shutil.copy(data / "test/phantom_test_0.png", data / "train/phantom_train_40.png")
    job = ENSEMBLE | {"score_on": ["valid"]}
    job["steps"] = job["steps"] | {"tagger": job["steps"]["tagger"] | {"repeat": 1}}
    raycap.run(job, data=data, out=ensemble)
    assert [name for name in decoded if "train" in name] == ["phantom_train_40.png"]
    raycap.run(job, data=data, out=tmp_path / "fresh")
    assert table(ensemble) == table(tmp_path / "fresh")

    # Freeing copies what is lent. If it is lost after that, the pixels are decoded again.
    assert manage_store(ensemble, free=True)["freed_bytes"]
    expected = raycap.read_rows(tmp_path / "fresh", "pixels", "train")
    assert raycap.read_rows(ensemble, "pixels", "train") == expected
    lender = max(
        ensemble.glob("steps/decode-rows-*/000012.safetensors"), key=lambda each: each.stat().st_size
    )
    shutil.rmtree(lender.parent)
    raycap.run(job, data=data, out=ensemble, overrides={"tagger.train.epochs": 1})
    assert raycap.read_rows(ensemble, "pixels", "train") == expected


def test_a_new_test_image_costs_one_row_in_every_step(ensemble, phantoms, decoded, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    shutil.copy(data / "test/phantom_test_0.png", data / "test/phantom_test_9.png")
    assert "tagger[1]" not in raycap.run(ENSEMBLE, data=data, out=ensemble)["computed"]
    assert decoded == ["phantom_test_9.png"]
    rows = {row.pop("ID"): row for row in raycap.read_rows(ensemble, "mean").to_pylist()}
    assert len(rows) == 24
    assert rows["phantom_test_9"] == rows["phantom_test_0"] != rows["phantom_test_1"]
