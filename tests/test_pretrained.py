"""What each loader says of a model that it cannot get. The hub is a function in this process."""

import shutil
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
import timm
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http

import raycap
from raycap.captions.captioner import Captioner
from raycap.captions.instructblip.assemble import assemble
from raycap.captions.instructblip.tower import Tower
from raycap.chat.loading import load_generator
from raycap.concepts.taggers.cnn import load_backbone
from raycap.errors import InputError
from raycap.job.spec.schema import validate
from raycap.job.workspace import job_document
from raycap.matching.clip import open_clip_model
from raycap.matching.models import load_matcher
from raycap.metrics.panel import PanelRecipe
from raycap.models.devices import Device
from raycap.pretrained import Source, loading, require_access, resolve
from raycap.refiners.rewriter import Rewriter
from raycap.retrieval.encoders import load_encoder
from raycap.retrieval.texts import embed_texts
from tests.metrics.checkpoints import deberta
from tests.tiny_models import save_t5

NAME = "someone/radiology"
CPU = Device.choose(gpu=False)
TEXTS = ["A chest radiograph shows a mass.", "Axial CT of the head."]


def scorer(key):
    return lambda source: PanelRecipe([key], {key: source})(CPU)


def open_clip(source):
    with loading(source.name):
        open_clip_model(source)


LOADERS = {
    "pin": lambda source: resolve(source.name),
    "timm": load_backbone,
    "encoder": load_encoder,
    "open_clip": open_clip,
    "texts": lambda source: embed_texts(source, ["mass"]),
    "tower": lambda source: Tower.load(source, torch.float32),
    "captioner": lambda source: Captioner.load(source, torch.float32),
    "assemble": lambda source: assemble(source, source, None, 32, None),
    "chat": lambda source: load_generator(source, CPU),
    "rewriter": lambda source: Rewriter(source, 10),
    "clip": load_matcher,
    "medclip": lambda source: load_matcher(source, "medclip"),
    "medimageinsight": lambda source: load_matcher(source, "medimageinsight"),
    **{key: scorer(key) for key in ("bertscore", "bleurt", "alignscore", "nli_consistency")},
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = SimpleNamespace(fault="down", asked=[])

    def answer(request):
        hub.asked.append(request.url.path)
        if hub.fault == "down":
            raise httpx2.ConnectError("Name or service not known")
        if hub.fault.isdigit():
            return httpx2.Response(int(hub.fault))
        status = 403 if hub.fault == "GatedRepo" else 404
        return httpx2.Response(status, headers={"X-Error-Code": hub.fault})

    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda seconds: None}))
    hooks = {"request": [_http.hf_request_event_hook]}
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=httpx2.MockTransport(answer), event_hooks=hooks)
    )
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("GatedRepo", f"it is gated.*Ask for access at .*/{NAME}.*hf auth login"),
        ("RepoNotFound", "neither on the hub nor a folder.*Check the name"),
        ("down", f"cannot be reached.*hf download {NAME} --local-dir"),
        ("offline", f"HF_HUB_OFFLINE is set.*hf download {NAME} --local-dir"),
    ],
    ids=["gated", "missing", "down", "offline"],
)
def test_each_loader_names_the_model_and_what_to_do(hub, monkeypatch, loader, fault, advice):
    hub.fault = fault
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    with pytest.raises(InputError, match=f"(?s)^Cannot load the model {NAME}: .*{advice}"):
        LOADERS[loader](Source(NAME, "a" * 40))
    assert bool(hub.asked) == (fault != "offline")


@pytest.mark.parametrize("loader", ["pin", "chat", "access"])
@pytest.mark.parametrize(("status", "advice"), [("403", "fine-grained token"), ("503", "busy or down")])
def test_a_refusal_by_the_hub_is_not_called_a_missing_network(hub, loader, status, advice):
    hub.fault = status
    with pytest.raises(InputError, match=advice):
        (LOADERS | {"access": require_access})[loader](Source(NAME, "a" * 40))


@pytest.mark.parametrize("name", ["./gone", "models/hub/bert", "bert/", "weights.ckpt"])
def test_a_path_that_is_not_there_is_not_asked_of_the_hub(hub, monkeypatch, tmp_path, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"{name} does not exist. A relative path starts at {tmp_path}"):
        resolve(name)
    assert not hub.asked


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("models")
    deberta(root / "encoder", TEXTS)
    save_t5(root / "t5", TEXTS)
    timm.models.save_for_hf(timm.create_model("test_resnet"), root / "cnn", safe_serialization=True)
    shutil.copytree(tiny["t5"].name, root / "instructblip")
    return root


@pytest.mark.parametrize(
    ("loader", "folder", "lost"),
    [
        *(
            (loader, "encoder", lost)
            for loader in ("texts", "nli_consistency")
            for lost in ("tok*", "*.safet*")
        ),
        *((loader, "t5", lost) for loader in ("chat", "rewriter") for lost in ("tok*", "*.safet*")),
        ("captioner", "instructblip", "tok*"),
        ("captioner", "instructblip", "*.safet*"),
        ("timm", "cnn", "*.safet*"),
    ],
)
def test_a_folder_that_was_copied_in_part_is_refused(hub, folders, tmp_path, loader, folder, lost):
    copy = shutil.copytree(folders / folder, tmp_path / "copy", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(InputError, match=f"(?s)Cannot load the model {copy}: .*git lfs pull"):
        LOADERS[loader](resolve(str(copy)))
    if lost != "tok*":
        (copy / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
        with pytest.raises(InputError, match=f"(?s)Cannot load the model {copy}: .*git lfs pull"):
            LOADERS[loader](resolve(str(copy)))
    assert not hub.asked


def test_a_job_on_relative_folders_asks_nothing_and_predicts_from_elsewhere(
    hub, direct, folders, phantoms, tmp_path, monkeypatch
):
    monkeypatch.chdir(folders.parent)
    steps = {
        "pixels": {"use": "decode", "size": 32},
        "embedded": {"use": "embed", "images": "pixels", "model": f"{folders.name}/cnn"},
        "scores": {"use": "knn", "embeddings": "embedded"},
        "concepts": {"use": "threshold", "scores": "scores"},
        "base": {"use": "instructblip", "model": f"{folders.name}/instructblip"},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels"},
        "captions": {"use": "caption", "model": "base", "features": "vision", "max_tokens": 3},
    }
    scoring = {"metrics": ["bertscore_open"], "metric_models": {"bertscore_open": f"{folders.name}/encoder"}}
    outcome = raycap.run(
        {"steps": steps, "score_on": ["test"], **scoring}, data=phantoms, out=tmp_path / "run"
    )
    assert "bertscore_open" in outcome["metrics"]["test"]

    monkeypatch.chdir(tmp_path)
    raycap.predict("run", phantoms / "test", out="new")
    for task in ("concepts", "captions"):
        assert (tmp_path / f"new/{task}/submission.csv").read_text() == (
            tmp_path / f"run/{task}/submission.csv"
        ).read_text()
    assert not hub.asked


def test_an_official_metrics_relative_copy_stays_valid_in_another_folder(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(folders.parent)
    models = {"bertscore": f"{folders.name}/encoder", "nli_consistency": "owner/model"}
    steps = {"all": {"use": "consensus", "of": ["all"], "metric_models": models}}
    stored = job_document({"steps": steps, "metrics": "bertscore", "metric_models": models}, None, None)
    monkeypatch.chdir(tmp_path)
    job = validate(stored)
    for each in (job.metric_models, job.steps["all"].metric_models):
        assert (each.bertscore, each.nli_consistency) == (f"./{folders.name}/encoder", "owner/model")
