"""Phantoms whose caption ends in a word that only the indication holds."""

import asyncio
import csv
import json
import shutil
import socket

import numpy as np
import pytest
import requests

import raycap
from raycap.captions.instructblip.text import Text
from raycap.corpus.phantoms import draw_phantom
from raycap.errors import InputError
from raycap.serving.app import web_app
from raycap.serving.limits import Limits
from raycap.serving.serve import answering, served
from tests.direct import without_ray
from tests.predicting.trained import submission

WORDS = ("trauma", "fever", "cough")
PROMPT = "Indication: {Clinical indication}"
LIMITS = Limits(replicas=1, batch_size=8, queue=64, max_upload_mb=4)
STEPS = {
    "pixels": {"use": "decode", "size": 32},
    "base": {"use": "tiny_instructblip", "width": 32, "size": 32},
    "vision": {"use": "vision_tokens", "model": "base", "images": "pixels", "dtype": "float32"},
    "captioner": {
        "use": "train_captioner",
        "features": "vision",
        "recipe": "full",
        "prompt": PROMPT,
        "train": {"epochs": 12, "learning_rate": 5e-3, "batch_size": 16},
    },
    "captions": {"use": "caption", "model": "captioner", "features": "vision", "max_tokens": 8, "beams": 1},
}
JOB = {"device": "cpu", "shard_size": 16, "score_on": ["test"], "steps": STEPS}


def write_table(file, rows):
    with open(file, "w", newline="") as opened:
        writer = csv.DictWriter(opened, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    """The folder with `data` and `run`, and the rows of the test split."""
    folder, rng, rows = tmp_path_factory.mktemp("indications"), np.random.default_rng(0), []
    (folder / "data").mkdir()
    for number, split in enumerate(["train"] * 96 + ["valid"] * 8 + ["test"] * 20):
        draw_phantom(rng).image.save(folder / f"data/s{number}.png")
        word = rng.choice(WORDS)
        indication = f"{rng.choice(['recent', 'severe'])} {word}"
        rows.append(
            {
                "ID": f"s{number}",
                "Split": split,
                "Clinical indication": indication,
                "Caption": f"A scan made for {word}.",
            }
        )
    write_table(folder / "data/studies.csv", rows)
    with without_ray():
        raycap.run(JOB, data=folder / "data", out=folder / "run", progress=False)
    return folder, rows


def held_out(learnt):
    folder, rows = learnt
    return [(folder / f"data/{row['ID']}.png", row) for row in rows if row["Split"] == "test"]


def answers(url, learnt):
    files = [("images", (file.name, file.read_bytes())) for file, _ in held_out(learnt)]
    text = {"Clinical indication": [row["Clinical indication"] for _, row in held_out(learnt)]}
    answer = requests.post(f"{url}/predict", files=files, data=text, timeout=120).json()
    return {each["id"]: each["caption"] for each in answer["predictions"]}


def test_the_captioner_learns_the_word_and_the_server_gives_the_submission(learnt):
    submitted, model = submission(learnt[0] / "run", "captions"), raycap.load(learnt[0] / "run")
    assert submitted == {row["ID"]: row["Caption"] for _, row in held_out(learnt)}
    app = web_app(
        lambda given: asyncio.to_thread(model.records_of, given),
        lambda: 1,
        LIMITS,
        "",
        None,
        model.placeholders,
    )
    with socket.create_server(("127.0.0.1", 0)) as listener, answering(app, listener):
        assert answers(f"http://127.0.0.1:{listener.getsockname()[1]}", learnt) == submitted


@pytest.mark.slow
def test_a_server_on_ray_gives_the_submission(learnt):
    with served(learnt[0] / "run", LIMITS, device="cpu") as url:
        assert answers(url, learnt) == submission(learnt[0] / "run", "captions")


@pytest.mark.parametrize("source", ["run", "export"])
def test_a_loaded_run_follows_the_text_of_each_image(learnt, source, direct):
    if source == "export":
        raycap.export(learnt[0] / "run", out=learnt[0] / "export", progress=False)
        card = (learnt[0] / "export/captioner/README.md").read_text()
        assert "Replace `{Clinical indication}` in its prompt" in card
    model, file = raycap.load(learnt[0] / source), held_out(learnt)[0][0]
    records = model.predict([file] * 3, text=[{"clinical_indication": f"severe {word}"} for word in WORDS])
    assert [each.caption for each in records] == [f"A scan made for {word}." for word in WORDS]
    batch = {"path": [file] * 3, "clinical_indication": [f"severe {word}" for word in WORDS]}
    captions = raycap.BatchPredictor(learnt[0] / source)(batch)["caption"]
    assert captions.to_pylist() == [each.caption for each in records]
    for text, message in (
        (None, "comes with no Clinical indication"),
        ([{"Clinical indication": "", "Age": "5"}], "no placeholder 'Age'"),
        ([{}, {}], "one dict for each image"),
    ):
        with pytest.raises(InputError, match=message):
            model.predict([file], text=text)


def test_predict_reads_the_table_beside_the_images_and_sees_when_it_changes(learnt, direct, tmp_path):
    (images := tmp_path / "images").mkdir()
    keys = [shutil.copy(file, images) and row["ID"] for file, row in held_out(learnt)[:3]]
    with pytest.raises(InputError, match="no column 'Clinical indication'"):
        raycap.predict(learnt[0] / "run", images, out=tmp_path / "out", progress=False)
    for words in (WORDS, WORDS[::-1]):
        given = dict(zip(keys, words, strict=True))
        write_table(
            images / "orders.csv",
            [{"ID": key, "Clinical indication": f"recent {word}"} for key, word in given.items()],
        )
        raycap.predict(learnt[0] / "run", images, out=tmp_path / "out", progress=False)
        assert submission(tmp_path / "out", "captions") == {
            key: f"A scan made for {word}." for key, word in given.items()
        }


def test_evaluate_reads_the_other_corpus_own_text(learnt, direct, tmp_path):
    outcome = raycap.evaluate(learnt[0] / "run", data=learnt[0] / "data", split="test", out=tmp_path)
    assert submission(tmp_path, "captions") == submission(learnt[0] / "run", "captions")
    for each in (outcome, json.loads((learnt[0] / "run/run.json").read_text())):
        assert "captions is given {Clinical indication} beside each image" in str(each["warnings"])


def test_scores_that_rest_on_earlier_gold_reports_say_so(learnt, direct, tmp_path):
    rows = [row | {"MRN": at // 4, "Date": f"2020-01-0{1 + at % 4}"} for at, row in enumerate(learnt[1])]
    write_table(shutil.copytree(learnt[0], tmp_path / "copy") / "data/studies.csv", rows)
    prompt = {"captions.prompt": "Before: {prior}"}
    outcome = raycap.run(JOB, data=tmp_path / "copy/data", out=tmp_path / "copy/run", overrides=prompt)
    assert "A prior is a gold report" in str(outcome["warnings"])


def test_a_changed_cell_redoes_only_what_reads_it_and_stays_text(learnt, direct, monkeypatch, tmp_path):
    folder, seen, tokenize = shutil.copytree(learnt[0], tmp_path / "copy"), [], Text.prompts
    monkeypatch.setattr(
        Text, "prompts", lambda self, prompts: seen.extend(prompts) or tokenize(self, prompts)
    )
    rows = [dict(row) for row in learnt[1]]
    rows[-1]["Clinical indication"], rows[-2]["Clinical indication"] = "{prior} {{x}}\n\\1 </s>", " "
    write_table(folder / "data/studies.csv", rows)
    outcome = raycap.run(JOB, data=folder / "data", out=folder / "run", progress=False)
    assert outcome["computed"] == ["captions", "captions:score"]
    assert {"Indication: {prior} {{x}} \\1 </s>", "Indication: none"} <= set(seen)
    rows[0]["Clinical indication"] = "other"
    write_table(folder / "data/studies.csv", rows)
    plan = raycap.run(JOB, data=folder / "data", out=folder / "run", dry_run=True, progress=False)
    assert [each["name"] for each in plan["steps"] if each["stored"]] == ["pixels", "base", "vision"]


@pytest.mark.parametrize(
    ("prompt", "message"), [("{Reason}", "no column 'Reason'"), ("{caption}", "holds the captions")]
)
def test_a_wrong_placeholder_is_refused_before_any_work(learnt, prompt, message, tmp_path):
    with pytest.raises(InputError, match=f"steps.captioner: .*{message}"):
        raycap.run(
            JOB, data=learnt[0] / "data", out=tmp_path, overrides={"captioner.prompt": prompt}, progress=False
        )


def test_a_run_from_before_placeholders_keeps_its_braces(learnt, monkeypatch, tmp_path):
    run, seen, tokenize = shutil.copytree(learnt[0] / "run", tmp_path / "run"), [], Text.prompts
    record = json.loads((run / "run.json").read_text())
    del record["placeholders"]
    (run / "run.json").write_text(json.dumps(record))
    monkeypatch.setattr(
        Text, "prompts", lambda self, prompts: seen.extend(prompts) or tokenize(self, prompts)
    )
    raycap.load(run).predict([held_out(learnt)[0][0]])
    assert seen == [PROMPT]


def test_chosen_images_are_explained_with_their_own_text(learnt, direct, monkeypatch, tmp_path):
    seen, tokenize, row = [], Text.prompts, held_out(learnt)[3][1]
    monkeypatch.setattr(
        Text, "prompts", lambda self, prompts: seen.extend(prompts) or tokenize(self, prompts)
    )
    raycap.explain_run(learnt[0] / "run", ids=[row["ID"]], out=tmp_path, progress=False)
    assert set(seen) == {f"Indication: {row['Clinical indication']}"}
