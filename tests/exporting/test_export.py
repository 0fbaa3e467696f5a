"""An export against the run's submission: through its cards' own code, and through `raycap.load`."""

import contextlib
import io
import json
import re
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import raycap
from tests.cli.test_commands import as_json
from tests.predicting.trained import TAGGER, TAGGING, submission, submitted_rows
from tests.steps.captions.test_vlm_jobs import corpus as corpus
from tests.steps.captions.test_vlm_jobs import job_of
from tests.tiny_vlms import tiny_vlm


def example_of(folder):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    return code


def printed_by_card(folder, image):
    """raycap cannot be imported meanwhile."""
    hidden = dict.fromkeys(name for name in sys.modules if name.partition(".")[0] == "raycap")
    saved = {name: sys.modules[name] for name in hidden}
    sys.modules.update(hidden)
    try:
        with contextlib.chdir(folder), contextlib.redirect_stdout(printed := io.StringIO()):
            exec(example_of(folder).replace("image.png", str(image)), {})
    finally:
        sys.modules.update(saved)
    return printed.getvalue().removesuffix("\n")


def rows_of(run, step):
    return dict(zip(*raycap.read_rows(run, step).select([0, 1]).to_pydict().values(), strict=True))


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    """It is moved, and the run is gone."""
    folder = tmp_path_factory.mktemp("exported")
    outcome = as_json(
        "export",
        shutil.copytree(trained[0], folder / "run"),
        "--out",
        folder / "first",
        "--with-training-data",
    )
    shutil.rmtree(folder / "run")
    return (folder / "first").rename(folder / "moved"), outcome


def test_it_stands_alone_with_its_ensemble_retrieval_and_guidance(
    exported, trained, new_files, tmp_path, direct
):
    (folder, outcome), expected = exported, submitted_rows(trained[0])
    assert (outcome["models"], outcome["needs"]) == ({"tagger": "timm", "captioner": "merged"}, [])
    records = raycap.load(folder).predict(new_files)
    assert {each.id: (each.caption, ";".join(each.concepts)) for each in records} == expected
    raycap.predict(folder, new_files[:2], out=tmp_path)
    assert submitted_rows(tmp_path) == {file.stem: expected[file.stem] for file in new_files[:2]}


def test_onnx_runtime_gives_the_taggers_concepts_and_timm_its_backbone(exported, trained, new_files):
    import timm

    folder, expected = exported[0] / "tagger", rows_of(trained[0], "tags")
    for file in new_files[:8]:
        assert printed_by_card(folder, file) == ";".join(expected[file.stem])
    (weights,) = map(load_file, trained[0].glob("steps/train_tagger-*/weights.safetensors"))
    for name, each in timm.create_model(f"local-dir:{folder}", pretrained=True).state_dict().items():
        assert torch.equal(each, weights[f"backbone.{name}"])


def test_the_cards_tell_of_data_scores_and_what_is_carried(exported, trained):
    (folder, outcome), score = exported, trained[1]["metrics"]["test"]["rouge1"]
    blind = trained[1]["metrics"]["blind"]["captions"]["scores"]["test"]["rouge1"]
    assert {"captions of training images (`similar`)", "embeddings of training images (`near`)"} <= set(
        outcome["carries"]
    )
    for card in (folder / "README.md", folder / "captioner/README.md"):
        text = card.read_text()
        assert "not a medical device" in text and f"| test | `rouge1` | {score:.4g} | {blind:.4g} |" in text
        assert "captions of training images" in text
    assert "| Training images | 101 |" in text
    assert "also gave it `dmmcs.tags`, `neighbours`" in text


@pytest.mark.parametrize(
    ("base", "adapter"),
    [("t5", False), ("llama", False), ("idefics3", False), ("idefics3", True), ("blip", False)],
)
def test_transformers_gives_the_runs_captions(
    base, adapter, corpus, tiny, tmp_path, tmp_path_factory, direct
):
    job = job_of(corpus, tiny[base].name if base in tiny else tiny_vlm(base, tmp_path_factory))
    steps = job["steps"]
    steps["base"] |= {"use": "instructblip"} if base in tiny else {}
    steps["pixels"] |= {"shape": "pad", **({"size": 32} if base in tiny else {})}
    steps["captioner"] |= {"prompt": "Describe this image."}
    steps["captions"] |= {"min_tokens": 4} | (
        {} if adapter else {"repetition_penalty": 1.5, "no_repeat_ngram": 2}
    )
    raycap.run(job, out=tmp_path / "run")
    outcome = raycap.export(tmp_path / "run", out=tmp_path / "out", adapter=adapter)
    assert outcome["carries"] == [] and (tmp_path / "out/captioner/adapter_config.json").exists() == adapter
    files, expected = sorted((corpus / "test").iterdir())[:2], rows_of(tmp_path / "run", "captions")
    for file, record in zip(files, raycap.load(tmp_path / "out").predict(files), strict=True):
        assert [printed_by_card(tmp_path / "out/captioner", file)] == record.candidates == expected[file.stem]


def test_qwen_sees_oblong_images_in_their_own_shapes_in_the_run_and_by_the_card(
    corpus, tmp_path, tmp_path_factory, direct
):
    data = shutil.copytree(corpus, tmp_path / "data")
    for number, file in enumerate(sorted(data.glob("*/*.*g"))):
        Image.open(file).point(lambda level: max(level, 20)).resize([(64, 32), (48, 64)][number % 2]).save(
            file
        )
    job = job_of(data, tiny_vlm("qwen3_vl", tmp_path_factory))
    job["steps"] |= {"embeddings": {"use": "embed_tokens", "features": "vision"}}
    job["steps"] |= {"similar": {"use": "neighbours", "embeddings": "embeddings", "count": 1}}
    changes = {
        "pixels.shape": "pad",
        "base.own_shape": True,
        "captions.min_tokens": 4,
        "keep_rows": ["embeddings"],
    }
    raycap.run(job, out=(run := tmp_path / "run"), overrides=changes)
    raycap.export(run, out=tmp_path / "out")
    tokens, embeddings, captions = (rows_of(run, step) for step in ("vision", "embeddings", "captions"))
    for file, count in zip(sorted((data / "test").iterdir()), (8, 12), strict=False):
        own = np.reshape(tokens[file.stem], (-1, len(embeddings[file.stem])))[:-1]
        assert own.any(1).sum() == count
        assert embeddings[file.stem] == pytest.approx(own[:count].mean(0), abs=1e-5)
        assert [printed_by_card(tmp_path / "out/captioner", file)] == captions[file.stem]


def test_each_member_of_an_ensemble_gets_a_folder(corpus, tmp_path, direct):
    steps = TAGGING | {
        "pixels": {"use": "decode", "size": 32, "shape": "shrink"},
        "tagger": TAGGER | {"repeat": 2, "train": {"epochs": 1}},
        "tags": {"use": "threshold", "scores": "scores"},
        "vote": {"use": "vote", "of": ["tags"], "weights": {"tags[2]": 2}, "level": 2},
    }
    raycap.run({"device": "cpu", "steps": steps}, data=corpus, out=tmp_path / "run")
    assert list(raycap.export(tmp_path / "run", out=tmp_path / "out")["models"]) == ["tagger-1", "tagger-2"]
    file = next((corpus / "test").iterdir())
    (record,) = raycap.load(tmp_path / "out").predict([file])
    assert ";".join(record.concepts) == submission(tmp_path / "run", "concepts")[file.stem]
    theirs = rows_of(tmp_path / "run", "tags[2]")[file.stem]
    assert printed_by_card(tmp_path / "out/tagger-2", file) == ";".join(theirs)


def test_a_refused_or_failed_export_leaves_nothing_and_overwrites_nothing(exported, trained, tmp_path):
    (tmp_path / "notes.json").write_text("{}")
    for run, options, message in [
        (trained[0], {"out": tmp_path}, "not an empty folder"),
        (trained[0], {"out": "memory://export"}, "written to this machine"),
        (exported[0], {"out": tmp_path / "again"}, "an export already"),
        (trained[0], {"out": tmp_path / "adapter", "adapter": True}, "can only be saved merged"),
    ]:
        with pytest.raises(raycap.InputError, match=message):
            raycap.export(run, **options)
    full = mock.patch("raycap.exporting.export.write_model", side_effect=OSError("No space left"))
    with full, pytest.raises(raycap.InputError, match="No space left"):
        raycap.export(trained[0], out=tmp_path / "full")
    assert [(file.name, json.loads(file.read_text())) for file in tmp_path.iterdir()] == [("notes.json", {})]


def test_the_models_alone_hold_no_training_image(trained, tmp_path):
    outcome = as_json("export", trained[0], "--out", tmp_path, "--models-only")
    assert not outcome["carries"]
    assert {each.name for each in tmp_path.iterdir()} == {"README.md", "tagger", "captioner"}
    assert not any(b"phantom_train" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
