import csv
import json
import shutil
from unittest import mock

import pytest
import torch
import transformers

import raycap
from raycap.corpus.tables.labels import read_captions
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import Cluster, Machine
from raycap.errors import InputError, RaycapError
from raycap.job.graph import build_graph
from raycap.job.spec.schema import validate
from raycap.pipeline.failures import STREAK
from raycap.refiners.prompts import caption_in, numbered
from raycap.retrieval.neighbours import neighbours_in
from tests.chat.server import Raw

REFERENCES = {"drafts": "drafts", "neighbours": "near"}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    transformers.ResNetModel(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def upstream(runs, server, shown, encoder):
    """Drafts that name their image, neighbours and tags. The model `editor` repeats its prompt."""

    def answer(call):
        if call.body["model"] == "drafter":
            return f'Caption: "{{tags}} {shown(call)[0]}"'
        return json.dumps([call.prompt, shown(call)])

    server.answer = answer
    return {
        "drafts": runs.describe("drafter"),
        "vectors": {"use": "embed", "images": "pixels", "model": encoder},
        "near": {"use": "neighbours", "embeddings": "vectors", "count": 3},
        "scores": {"use": "knn", "embeddings": "vectors", "neighbours": 3},
        "tags": {"use": "threshold", "scores": "scores"},
    }


def test_the_multisynthesizer_shows_each_image_its_own_evidence_also_in_predict(
    runs, upstream, gold, phantoms, tmp_path
):
    runs.data = shutil.copytree(phantoms, tmp_path / "data")
    step = {"use": "synthesize", **REFERENCES, "endpoint": runs.endpoint("editor"), "images": "pixels"}
    step |= {"tags": "tags", "neighbour_images": 2, "reference_words": 4}
    step |= {"prompt": "{draft}|{references}|{tags}"}
    runs.run({**upstream, "better": step})

    names = dict(csv.reader((phantoms / "cui_mapping.csv").read_text().splitlines()))
    near, tags, better = runs.rows("near"), runs.rows("tags"), runs.rows("better")
    assert len(better) == 24 and any(tags.values())
    for key, (reply,) in better.items():
        others = [each.id for each in neighbours_in(near[key])]
        lines = [f"{n}. {' '.join(gold[other].split()[:4])}" for n, other in enumerate(others, 1)]
        parts = [f"{{tags}} {key}", "\n".join(lines), "; ".join(names[cui] for cui in tags[key]) or "none"]
        assert len(others) == 3
        assert json.loads(reply) == ["|".join(parts), [key, *others[:2]]]
    assert "train" not in json.loads((runs.out / "run.json").read_text())["steps"]["drafts"]["rows"]

    shutil.rmtree(runs.data)
    raycap.predict(runs.out, phantoms / "test", out=tmp_path / "new", progress=False)
    assert read_captions(tmp_path / "new/captions/submission.csv") == {
        key: row[0] for key, row in better.items()
    }


def test_refine_keeps_the_draft_without_references_and_a_dead_server_still_fails_it(runs, server, upstream):
    runs.run(upstream)
    nearest = {key: neighbours_in(row)[0] for key, row in runs.rows("near").items()}
    floor = sorted(each.similarity for each in nearest.values())[-5] - 1e-6
    upstream["near"] |= {"floor": floor}
    step = {"use": "refine", **REFERENCES, "endpoint": runs.endpoint("editor"), "max_failures": 0.9}
    runs.run({**upstream, "better": step})
    near, drafts, better = runs.rows("near"), runs.rows("drafts"), runs.rows("better")
    alone = [key for key, row in near.items() if not row]
    assert 12 < len(alone) < 24
    assert [runs.facts("better", "test")[name] for name in ("failed", "skipped")] == [0, len(alone)]
    for key, row in better.items():
        if key in alone:
            assert row == drafts[key]
        else:
            prompt, images = json.loads(row[0])
            assert drafts[key][0] in prompt and f"1. {nearest[key].caption}" in prompt and not images

    server.answer = lambda call: Raw(500)
    with pytest.raises(RaycapError, match="status 500"):
        runs.run({**upstream, "better": step | {"max_tokens": 9}})


def test_a_failed_row_keeps_its_draft_and_a_lower_share_asks_for_it_again(runs, server, upstream):
    healthy, unlucky = server.answer, "phantom_test_3"
    server.answer = lambda call: Raw(200, b"oops") if f"{unlucky}\n" in call.prompt else healthy(call)
    step = {"use": "synthesize", **REFERENCES, "endpoint": runs.endpoint("editor")}
    runs.run({**upstream, "better": step})
    drafts = runs.rows("drafts")
    assert [key for key, row in runs.rows("better").items() if row == drafts[key]] == [unlucky]
    assert [runs.facts("better", split)["failed"] for split in ("valid", "test")] == [0, 1]

    server.answer, before = healthy, len(server.calls)
    runs.run({**upstream, "better": step | {"max_failures": 0}})
    assert len(server.calls) == before + 1
    assert runs.rows("better")[unlucky] != drafts[unlucky]


def test_many_failures_fail_the_step_and_a_rerun_asks_only_what_is_missing(
    runs, server, shown, monkeypatch, capfd
):
    monkeypatch.setenv("MY_KEY", key := "sk-Zq81xW7vPm3Kd0Rt")
    broken = {"phantom_valid_1", "phantom_valid_20"}
    server.answer = lambda call: Raw(503, f"no {key}".encode()) if shown(call)[0] in broken else "Chest CT."
    steps = {"words": runs.describe("m", endpoint=runs.endpoint("m", key_variable="MY_KEY"))}
    with pytest.raises(RaycapError, match=r"2 of 24 rows in 'valid' failed.*status 503 no \[hidden\]"):
        runs.run(steps)
    assert len(server.calls) == 24

    server.answer = lambda call: "Chest CT."
    runs.run(steps)
    assert {shown(call)[0] for call in server.calls[24:] if "valid" in shown(call)[0]} == broken
    assert len(server.calls) == 48 + 2
    assert list(runs.rows("words", "valid").values()) == [["Chest CT."]] * 24
    assert runs.facts("words", "valid")["failed"] == 0
    assert not any(key.encode() in file.read_bytes() for file in runs.out.rglob("*") if file.is_file())
    assert key not in "".join(capfd.readouterr())


def test_a_dead_server_is_given_up_on_long_before_the_share_is_used(runs, server):
    server.answer = lambda call: Raw(500)
    with pytest.raises(RaycapError, match="one after another"):
        runs.run({"words": runs.describe("m", max_failures=0.99, batch_size=1)})
    assert len(server.calls) == STREAK


def test_an_endpoint_reserves_no_gpu(runs, folders):
    steps = {
        "remote": runs.describe("m"),
        "local": {"use": "describe", "images": "pixels", "model": folders["idefics2"]},
    }
    with mock.patch.object(Runtime, "cluster", Cluster((Machine(16, 2),))):
        places = {each["name"]: each["on"] for each in runs.run(steps, dry_run=True)["steps"]}
    assert (places["remote"], places["local"]) == ("1 x 1 CPU", "2 x 1 CPU + 1 GPU")


def test_local_models_chain_and_dmmcs_steers_each_row_by_its_own_tags(
    runs, upstream, folders, gold, tmp_path
):
    words = sorted({word for text in gold.values() for word in text.lower().strip(".").split()})
    vectors = torch.randn(len(words), 8, generator=torch.Generator().manual_seed(0)).tolist()
    lines = [" ".join(map(str, [word, *vector])) for word, vector in zip(words, vectors, strict=True)]
    (tmp_path / "words.vec").write_text("\n".join([f"{len(words)} 8", *lines]))
    short = {"max_tokens": 4, "max_failures": 1, "batch_size": 16}
    plain = {"use": "refine", **REFERENCES, "model": folders["llama"], "beams": 2, "candidates": 2, **short}
    plain |= {"prompt": "{draft}"}
    guided = plain | {"dmmcs": {"statistics": "statistics", "tags": "tags", "alpha": 0.9}}
    runs.run(upstream)
    middle = sorted(neighbours_in(row)[0].similarity for row in runs.rows("near").values())[12]
    steps = upstream | {
        "near": upstream["near"] | {"floor": middle},
        "statistics": {"use": "dmmcs_statistics", "file": str(tmp_path / "words.vec")},
        "plain": plain,
        "guided": guided,
        # The seed changes no beam search, and keeps these from sharing one result.
        "singly": guided | {"batch_size": 1, "seed": 1},
        "seen": {"use": "synthesize", "drafts": "guided", "neighbours": "near", "images": "pixels", **short}
        | {"model": folders["idefics2"], "tags": "tags"},
    }
    runs.run(steps)
    assert {len(row) for row in runs.rows("plain").values()} == {1, 2}
    assert runs.rows("guided") == runs.rows("singly") != runs.rows("plain")
    assert runs.facts("seen", "test")["failed"] < 12
    assert runs.rows("seen") != runs.rows("guided")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt": "{draft} {tags}"}, "go together"),
        ({"prompt": "{draft}", "tags": "tags"}, "go together"),
        ({"neighbour_images": 1}, "give `images` too"),
        ({"neighbour_images": 1, "images": "pixels"}, r"splits: \[train, valid\]"),
    ],
)
def test_inputs_that_do_not_agree_are_refused(changes, message):
    steps = {
        "pixels": {"use": "decode"},
        "drafts": {"use": "describe", "images": "pixels", "model": "a/b"},
        "vectors": {"use": "embed", "images": "pixels", "model": "a/b"},
        "near": {"use": "neighbours", "embeddings": "vectors", "pool": ["train", "valid"]},
        "better": {"use": "synthesize", **REFERENCES, "model": "a/b", **changes},
    }
    with pytest.raises(InputError, match=message):
        build_graph(validate({"steps": steps}))


@pytest.mark.parametrize(
    ("reply", "caption"),
    [
        ('**Improved caption:**\n"Chest CT."', "Chest CT."),
        ('"Target" sign and "halo"', '"Target" sign and "halo"'),
        ("CT: a caption: none", "CT: a caption: none"),
        ("Caption:", ""),
    ],
)
def test_a_reply_loses_its_label_and_quotes_and_nothing_else(reply, caption):
    assert caption_in(reply) == caption


def test_a_reference_cannot_add_lines_to_the_list():
    assert numbered(["a\n2. b", "c"]) == "1. a 2. b\n2. c"


def test_a_chat_model_gets_each_images_own_column(runs, server, shown, phantoms, tmp_path):
    runs.data = shutil.copytree(phantoms, tmp_path / "data")
    keys = [file.stem for file in (phantoms / "test").iterdir()]
    (runs.data / "orders.csv").write_text("".join(["ID,Reason\n", *(f"{key},for {key}\n" for key in keys)]))
    server.answer = lambda call: f"{shown(call)[0]} {call.prompt}"
    runs.run({"drafts": runs.describe("m", prompt="made {Reason}")}, overrides={"score_on": ["test"]})
    assert runs.rows("drafts") == {key: [f"{key} made for {key}"] for key in keys}
    with pytest.raises(InputError, match=r"\{draft\} cannot be filled"):
        runs.run({"drafts": runs.describe("m", prompt="Improve {draft}")})
