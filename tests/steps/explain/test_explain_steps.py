import csv
import json
import shutil
from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import raycap
from raycap.api.explain import explain_run
from raycap.api.explanation_files import file_stem
from raycap.captions.settings import Quoting
from raycap.cli.main import app
from raycap.corpus.phantoms import write_phantoms
from raycap.errors import InputError, RaycapError
from raycap.explain.regions import regions_in
from raycap.job.graph import build_graph
from raycap.job.spec.schema import validate
from raycap.store.folder import Folder
from raycap.store.shards import Shard
from tests.chat.server import serving
from tests.direct import without_ray
from tests.explain.pointing import check_pointing, lesions_in

NODULE = "C0028259"
TAGGING = {
    "pixels": {"use": "decode", "size": 64, "shape": "pad"},
    "tagger": {
        "use": "train_tagger",
        "images": "pixels",
        "backbone": "test_resnet",
        "pretrained": False,
        "train": {"epochs": 5, "batch_size": 32, "learning_rate": 5e-3, "schedule": "cosine"},
    },
    "scores": {"use": "tag", "model": "tagger", "images": "pixels"},
    "concepts": {"use": "threshold", "scores": "scores", "search": "grid"},
}
EXPLAIN = {"use": "explain", "images": "pixels", "concepts": "concepts", "tagger": "tagger"}
CAPTIONING = {
    "pixels": {"use": "decode", "size": 32},
    "base": {"use": "tiny_instructblip", "width": 16, "size": 32},
    "vision": {"use": "vision_tokens", "model": "base", "images": "pixels", "store": False},
    "captioner": {
        "use": "train_captioner",
        "features": "vision",
        "recipe": "full",
        "train": {"epochs": 12, "batch_size": 32, "learning_rate": 2e-2, "patience": None},
    },
    "captions": {"use": "caption", "model": "captioner", "features": "vision", "beams": 1, "max_tokens": 16},
}


def run(steps, data, out, **job):
    return raycap.run({"device": "cpu", "steps": steps, **job}, data=data, out=out, progress=False)


def rows_of(out, step):
    result = Folder(out) / "steps" / json.loads((out / "run.json").read_text())["steps"][step]["rows"]["test"]
    return dict(zip(*Shard(result, 0, True).read(), strict=True)), result


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explained")
    write_phantoms(folder / "data", {"train": 800, "valid": 32, "test": 64})
    with without_ray():
        run(TAGGING | {"explain": EXPLAIN}, folder / "data", folder / "run")
    return folder


def test_peaks_fall_in_lesions_and_a_random_taggers_do_not(finished):
    check_pointing(finished / "run")
    assert list(json.loads((finished / "run/run.json").read_text())["steps"]["explain"]["rows"]) == ["test"]


def test_the_command_draws_stored_explanations_without_computing(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("raycap.api.explain.open_workspace", None)
    command = ["explain", str(finished / "run"), "--out", str(tmp_path), "--json"]
    result = CliRunner().invoke(
        app, [*command, "--ids", "phantom_test_7,phantom_test_3,phantom_test_5", "--limit", "2"]
    )
    assert json.loads(result.stdout) == {"out": str(tmp_path), "step": "explain", "images": 2, "rejects": 0}
    expected = {f"phantom_test_{number}{end}" for number in (3, 7) for end in (".png", ".heat.png", ".json")}
    assert {file.name for file in tmp_path.iterdir()} == expected | {"rejects.csv"}
    record = json.loads((tmp_path / "phantom_test_3.json").read_text())
    regions = regions_in(rows_of(finished / "run", "explain")[0]["phantom_test_3"])
    assert (record["format"], record["width"], record["regions"][0]["pixels"]) == (1, 128, [0, 0, 128, 128])
    assert [(each["term"], tuple(each["box"])) for each in record["regions"]] == [
        each[:2] for each in regions
    ]
    for mistake in (
        ["--ids", "nobody"],
        ["--step", "scores"],
        ["--out", str(finished / "data/test")],
        ["--out", str(finished / "run")],
    ):
        assert CliRunner().invoke(app, command + mistake).exit_code == 2


def test_new_images_need_no_corpus_and_their_boxes_allow_for_padding(finished, tmp_path, direct):
    images, moved = tmp_path / "images", shutil.copytree(finished / "run", tmp_path / "run")
    record = json.loads((moved / "run.json").read_text())
    record["job"]["data"] = str(tmp_path / "gone")
    (moved / "run.json").write_text(json.dumps(record))
    stored, _ = rows_of(moved, "explain")
    peaks = {key: each.peak for key, row in stored.items() for each in regions_in(row) if each.cui == NODULE}
    # Its margins are black, so that padding restores the image that was cropped.
    with (finished / "data/test_captions.csv").open() as file:
        key = next(key for key, text in csv.reader(file) if "CT scan of the abdomen" in text and key in peaks)
    images.mkdir()
    Image.open(finished / f"data/test/{key}.png").crop((0, 16, 128, 112)).save(images / "run.png")
    (images / "broken.png").write_bytes(b"no image")

    outcome = explain_run(moved, images, out=tmp_path / "out", progress=False)
    assert (outcome["images"], outcome["rejects"]) == (1, 1)
    assert "broken" in (tmp_path / "out/rejects.csv").read_text()
    found = json.loads((tmp_path / "out/%72un.json").read_text())
    (nodule,) = (each for each in found["regions"] if each["term"] == "Nodule")
    assert (found["id"], found["height"]) == ("run", 96)
    assert (nodule["peak"][0], (16 + 96 * nodule["peak"][1]) / 128) == pytest.approx(peaks[key], abs=0.02)
    assert Image.open(tmp_path / "out/%72un.png").size == (768, 576)
    with pytest.raises(InputError, match="among the images"):
        explain_run(moved, images, out=images / "inside")
    with pytest.raises(InputError, match="Give a folder of images"):
        explain_run(moved, out=tmp_path / "out")


def test_every_id_has_a_file_of_its_own_inside_the_folder():
    ids = [
        "../up",
        "/etc/x",
        "a\\b",
        "..",
        "a",
        "a.heat",
        "a%2Eheat",
        "run",
        "%72un",
        "é*?",
        "x" * 300,
        "x" * 301,
    ]
    names = [f"{file_stem(key)}{end}" for key in ids for end in (".png", ".heat.png", ".json")]
    assert len(set(names)) == len(names) and "run.json" not in names
    assert all(len(name) < 200 and name[0] != "." and not set(name) & set("/\\*?:") for name in names)


def test_a_run_without_the_step_is_explained_by_its_captioner(phantoms, tmp_path, direct):
    run(CAPTIONING, phantoms, tmp_path / "run")
    captions, before = rows_of(tmp_path / "run", "captions")[0], sorted((tmp_path / "run").rglob("*"))
    key = next(key for key, (text,) in captions.items() if "chest" in text or "abdomen" in text)
    assert explain_run(tmp_path / "run", out=tmp_path / "out", ids=[key], progress=False)["images"] == 1
    found = json.loads((tmp_path / f"out/{key}.json").read_text())
    assert found["caption"] == captions[key][0]
    assert found["regions"][0]["modality"] and found["regions"][1]["method"] == "qformer"
    assert all(each["term"] in found["caption"] for each in found["regions"])
    assert sorted((tmp_path / "run").rglob("*")) == before


def test_a_vlm_gives_boxes_and_its_bad_replies_are_counted(phantoms, tmp_path, direct):
    data = shutil.copytree(phantoms, tmp_path / "data")
    for file in (data / "test").iterdir():
        Image.open(file).resize((128, 64)).save(file)
    cysts = [key for key, (cui, _) in lesions_in(data).items() if cui != NODULE]

    def answer(call):
        terms = json.loads(call.prompt.split("list: ")[1].partition("\n")[0])
        boxes = [{"term": term, "box": [0, 250, 500, 750], "uncertain": term == "Nodule"} for term in terms]
        return "It is there." if "Cyst" in terms else json.dumps(boxes)

    with serving() as server:
        server.answer = answer
        step = {
            "use": "explain_vlm",
            "images": "pixels",
            "concepts": "gold",
            "endpoint": {"url": server.url, "model": "m"},
        }
        steps = {"pixels": TAGGING["pixels"], "gold": {"use": "gold_concepts"}}
        with pytest.raises(RaycapError, match=r"max_failures.*not JSON"):
            run(steps | {"boxes": step}, data, tmp_path / "run")
        run(steps | {"boxes": step | {"max_failures": 0.6}}, data, tmp_path / "run")
    rows, result = rows_of(tmp_path / "run", "boxes")
    assert result.read_record("result.json")["facts"]["failed"] == len(cysts) > 2
    assert Image.open(BytesIO(b64decode(server.calls[0].images[0].partition(",")[2]))).size == (64, 32)
    for key, row in rows.items():
        modality, *boxes = regions_in(row)
        assert modality.modality and bool(boxes) == (key not in cysts)
        assert all(
            each.box == (0, 0.25, 0.5, 0.75) and each.uncertain == (each.cui == NODULE) for each in boxes
        )
    assert explain_run(tmp_path / "run", out=tmp_path / "out", limit=1)["images"] == 1
    assert np.asarray(Image.open(tmp_path / "out/phantom_test_0.png")).shape == (384, 768, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"concepts": None}, "hold the terms"),
        ({"tagger": None}, "give `tagger`"),
        ({"captioner": "captioner", "captions": "captions"}, "goes with `features`"),
        ({"captioner": "other", "features": "vision", "captions": "captions"}, "comes from 'other'"),
        ({"tagger": "probe"}, "not a CNN tagger"),
    ],
)
def test_inputs_that_cannot_explain_are_refused(change, message):
    more = {
        "other": CAPTIONING["base"],
        "vectors": {"use": "embed", "images": "pixels", "model": "some/model"},
        "probe": {"use": "train_probe", "embeddings": "vectors"},
    }
    with pytest.raises(InputError, match=message):
        build_graph(validate({"steps": TAGGING | CAPTIONING | more | {"explain": EXPLAIN | change}}))


def test_a_captioner_explains_with_the_prompts_that_it_wrote_with(tmp_path, direct, monkeypatch):
    write_phantoms(tmp_path / "data", {"train": 8, "valid": 2, "test": 3})
    given, prompts = {"neighbours": "similar", "concepts": "gold"}, []
    steps = CAPTIONING | {
        "greys": {"use": "tests.corpus.greys:Greys", "images": "pixels"},
        "similar": {"use": "neighbours", "embeddings": "greys"},
        "gold": {"use": "gold_concepts"},
        "captioner": CAPTIONING["captioner"] | given | {"train": {"epochs": 1}},
        "captions": CAPTIONING["captions"] | given | {"prompt": "Say it.", "min_tokens": 4, "max_tokens": 4},
    }
    explain = {"use": "explain", "images": "pixels", "captioner": "captioner", "features": "vision"}
    others = {"blind": {"use": "blind_caption"}, "explain": explain | {"captions": "blind"}}
    with pytest.raises(InputError, match="only captions that come from it"):
        build_graph(validate({"steps": steps | others}))

    def noted(*given):
        prompts.append(added_to(*given))
        return prompts[-1]

    added_to, asked = Quoting.added_to, []
    monkeypatch.setattr(Quoting, "added_to", noted)
    monkeypatch.setattr(
        "raycap.explain.explainer.WordExplainer.__call__",
        lambda self, view, own, *more: asked.extend(own) or [{} for _ in own],
    )
    run(steps, tmp_path / "data", tmp_path / "run", score_on=["test"], submit={"captions": "captions"})
    written = [each for each in prompts if "Say it." in each]
    assert len(set(written)) == 3
    explain_run(tmp_path / "run", out=tmp_path / "out", progress=False)
    run(steps | {"explain": explain | {"captions": "captions"}}, tmp_path / "data", tmp_path / "run")
    assert asked == written * 2
