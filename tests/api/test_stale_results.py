"""Ways in which a command could end well and leave a wrong result."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import raycap
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import decode, decode_plainly
from raycap.corpus.phantoms import write_phantoms
from raycap.job.executor import Executor
from raycap.models.devices import Device
from raycap.store.folder import Folder
from raycap.store.shards import Shard
from tests.cli.test_commands import as_json, invoke

PIXELS = {"pixels": {"use": "decode", "size": 16}}
KNN = PIXELS | {
    "features": {"use": "embed", "images": "pixels", "model": "./encoder"},
    "scores": {"use": "knn", "embeddings": "features", "neighbours": 3},
    "concepts": {"use": "threshold", "scores": "scores", "value": 0.5},
}
SUBMISSION = "concepts/submission.csv"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, direct):
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    monkeypatch.chdir(tmp_path)
    write_phantoms(Path("data"), {"train": 12, "valid": 4, "test": 6})
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    torch.manual_seed(0)
    ViTModel(ViTConfig(image_size=16, patch_size=8, initializer_range=0.5, **shape)).save_pretrained(
        "encoder"
    )
    ViTImageProcessor(size=16).save_pretrained("encoder")


def run(steps=KNN, out="run", **overrides):
    return raycap.run({"steps": steps, "shard_size": 4}, data="data", out=out, overrides=overrides)


def result_of(step, split="test"):
    return Path("run/steps", json.loads(Path("run/run.json").read_text())["steps"][step]["rows"][split])


def change_record(file, change):
    change(record := json.loads(Path(file).read_text()))
    record.pop("checksum", None)
    Path(file).write_text(json.dumps(record))


@pytest.mark.parametrize("released", [False, True])
def test_predict_refuses_a_model_that_has_changed_or_is_gone(released):
    run()
    if released:
        change_record("run/run.json", lambda record: record["steps"]["features"].pop("contents"))
    shutil.copytree("encoder", "kept")
    weights = load_file(file := "encoder/model.safetensors")
    save_file({name: -each for name, each in weights.items()}, file)
    predict = ("predict", "run", "data/test", "--out", "new")
    assert f"model {Path('encoder').absolute()} has changed" in as_json(*predict, status=2)["error"]
    shutil.rmtree("encoder")
    assert "encoder is gone, and 'features' needs it" in as_json(*predict, status=2)["error"]
    shutil.copytree("kept", "encoder")
    as_json(*predict)
    assert Path("new", SUBMISSION).read_text() == Path("run", SUBMISSION).read_text()


def test_predict_refuses_a_file_that_has_changed():
    shutil.copy("data/test_captions.csv", "theirs.csv")
    run({"theirs": {"use": "import_captions", "files": ["theirs.csv"]}}, score_on=["test"])
    Path("theirs.csv").write_text(Path("theirs.csv").read_text().replace("the", "a"))
    with pytest.raises(raycap.InputError, match=r"file theirs\.csv has changed"):
        raycap.predict("run", "data/test", out="new")


def stored_pixels(key):
    rows = [Shard(Folder(result_of("pixels")), number, False).read() for number in range(2)]
    return next(each.take([key]).values[0] for each in rows if key in each.ids)


@pytest.mark.parametrize("zipped", [False, True])
def test_an_image_that_is_replaced_during_the_run_is_not_stored(zipped):
    own = Path("data/test/phantom_test_1.png").read_bytes()

    def place(content):
        Path("data/test/phantom_test_1.png").write_bytes(content)

    if zipped:
        shutil.move("data/test", "loose")

        def place(content):
            Path("loose/phantom_test_1.png").write_bytes(content)
            shutil.make_archive("data/test", "zip", "loose")

    place(own)
    execute, other = Executor.run, Path("data/train/phantom_train_0.png").read_bytes()
    with (
        mock.patch.object(Executor, "run", lambda self: (place(other), execute(self))),
        pytest.raises(raycap.RaycapError, match="has changed since the job began"),
    ):
        run(PIXELS)
    place(own)
    assert run(PIXELS)["rejects"] == 0
    assert np.array_equal(stored_pixels("phantom_test_1"), decode(own, 16))


def test_files_of_one_size_and_time_that_swap_places_are_read_again(monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    # A disk with a coarse clock gives two files that are written together the same times.
    info = LocalFileSystem.info
    monkeypatch.setattr(LocalFileSystem, "info", lambda *given: info(*given) | {"created": 0, "mtime": 0})
    links = [Path(f"data/test/phantom_test_{number}.png") for number in (0, 1)]
    for link, level in zip(links, (10, 200), strict=True):
        Image.new("L", (16, 16), level).save(f"{level}.png", "BMP")
        link.unlink()
        link.symlink_to(Path(f"{level}.png").absolute())
    run(PIXELS)
    for source, target in ((links[0], "aside"), (links[1], links[0]), ("aside", links[1])):
        os.rename(source, target)
    run(PIXELS)
    assert [stored_pixels(link.stem).max() for link in links] == [200, 10]


def test_a_result_says_its_precision_and_a_mixed_one_is_announced(capsys):
    run()
    facts = json.loads((result := result_of("features")).joinpath("result.json").read_text())["facts"]
    assert facts["precision"] == ["fp32"]
    assert "partly in bf16" not in capsys.readouterr().err
    (result / "000001.safetensors").unlink()
    with mock.patch.object(Device, "choose", return_value=Device(torch.device("cpu"), torch.bfloat16)):
        run()
    assert "partly in bf16 and partly in fp32" in capsys.readouterr().err
    assert json.loads((result / "result.json").read_text())["facts"]["precision"] == ["bf16", "fp32"]


def test_a_failed_command_leaves_no_submission_that_looks_current_and_loses_none():
    run()
    raycap.predict("run", "data/test", out="new")
    first = Path("run", SUBMISSION).read_text()
    with pytest.raises(raycap.InputError):
        run(**{"features.model": "./nowhere"})
    with pytest.raises(raycap.InputError):
        raycap.predict("run", "data/nowhere", out="new")
    for out in ("run", "new"):
        assert list(Path(out, "concepts").iterdir()) == []
        assert Path(out, "previous", SUBMISSION).read_text() == first

    assert run()["computed"] == []
    execute = Executor.run
    with mock.patch.object(Executor, "run", lambda self: Path("run", SUBMISSION).exists() or execute(self)):
        run(**{"concepts.value": 0.9})
    assert Path("run/previous", SUBMISSION).read_text() == first != Path("run", SUBMISSION).read_text()


def test_another_job_is_refused_while_one_writes_to_the_folder():
    execute = Executor.run

    def meanwhile(executor):
        with pytest.raises(raycap.InputError, match=r"Another job .* is writing to"):
            run(**{"concepts.value": 0.9})
        return execute(executor)

    with mock.patch.object(Executor, "run", meanwhile):
        run()
    assert Path("run", SUBMISSION).exists()
    assert not Path("run/leases").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda record: record.pop("job"),
        lambda record: record.pop("steps"),
        lambda record: record["job"].pop("steps"),
        lambda record: record["steps"]["scores"].pop("fit"),
    ],
)
def test_a_run_json_that_lacks_a_key_is_told(change):
    run()
    change_record("run/run.json", change)
    for command in ("predict run data/test --out new", "report run", "compare run run", "store run"):
        assert "run.json is damaged" in as_json(*command.split(), status=2)["error"]
    run()
    as_json("report", "run")


def test_a_result_json_that_lacks_a_key_is_written_again_or_told():
    run()
    record = result_of("scores") / "result.json"
    for key in ("facts", "identity", "seconds"):
        change_record(record, lambda stored, key=key: stored.pop(key))
        assert run()["computed"] == ["scores"]
    change_record(record, lambda stored: stored["facts"].pop("vocabulary"))
    with pytest.raises(raycap.InputError, match="lacks the fact 'vocabulary'"):
        run(**{"concepts.value": 0.9})


@pytest.mark.parametrize("name", [b"caf\xe9.png", b"caf\xe9.txt", b"caf\xe9/fine.png", b"caf\xe9"])
def test_a_file_name_that_is_not_utf8_gives_no_traceback(name):
    run()
    (path := Path("data/test", os.fsdecode(name))).parent.mkdir(exist_ok=True)
    shutil.copy("data/test/phantom_test_0.png", path)
    Path("job.yaml").write_text(json.dumps({"steps": KNN}))
    for command in ("check data", "run job.yaml --data data --out run", "predict run data/test --out new"):
        for flags in ((), ("--json",)):
            result = invoke(*command.split(), *flags)
            assert result.exit_code == 0 or (result.exit_code == 2 and "caf" in result.output)


def test_an_id_of_5000_digits_is_an_id_like_any_other():
    for table in ("concepts", "captions"):
        with open(f"data/test_{table}.csv", "a") as file:
            file.write(f"{'7' * 5000},C1\n")
    assert run(max_rejects=0.5)["rejects"] == 1


def test_an_image_that_an_earlier_stream_could_read_is_not_dropped_by_a_later_one():
    run()
    real = decode_plainly

    def failing(content, *settings):
        if content == Path("data/test/phantom_test_1.png").read_bytes():
            raise Unreadable("no permission")
        return real(content, *settings)

    refused = pytest.raises(raycap.RaycapError, match="phantom_test_1 was read earlier, and now cannot be")
    with mock.patch("raycap.steps.images.decode.decode_plainly", failing), refused:
        run(**{"features.pooling": "both"})
    assert run(**{"features.pooling": "both"})["rejects"] == 0


def test_a_misspelt_setting_also_outdates_the_submission():
    run()
    with pytest.raises(raycap.InputError):
        run(**{"concepts.valu": 0.9})
    assert not Path("run", SUBMISSION).exists()
    assert run()["computed"] == [] and Path("run", SUBMISSION).exists()
