"""A dry run tells each model of the wrong kind, and all that is missing at once."""

import shlex

import pytest
import typer
from huggingface_hub import constants

from raycap.cli.shared.run_tables import show
from raycap.errors import InputError
from raycap.pretrained import Source, resolve

COMMIT = "a" * 40
BEFORE = {
    "pixels": {"use": "decode"},
    "tiny": {"use": "tiny_instructblip"},
    "vision": {"use": "vision_tokens", "model": "tiny", "images": "pixels"},
    "drafts": {"use": "caption", "model": "tiny", "features": "vision"},
}
PIXELS = {"images": "pixels"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def hold(repository, *files):
        folder = tmp_path / "cache" / f"models--{repository.replace('/', '--')}"
        for name, text in {
            "refs/main": COMMIT,
            **{f"snapshots/{COMMIT}/{file}": text for file, text in files},
        }.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    return hold


@pytest.mark.parametrize(
    ("step", "setting", "right", "wrong", "said"),
    [
        ({"use": "train_tagger", **PIXELS}, "backbone", "resnet", "bert", "needs a timm model or"),
        ({"use": "train_tagger", **PIXELS}, "backbone", "vit", "t5", "needs a timm model or"),
        ({"use": "instructblip"}, "model", "xl", "t5", "needs InstructBLIP"),
        ({"use": "assemble_instructblip", "language": "gpt2"}, "vision", "vit", "resnet", "is for timm"),
        ({"use": "assemble_instructblip", "vision": "vit"}, "language", "gpt2", "vit", "a language model"),
        ({"use": "embed", **PIXELS}, "model", "vit", "bert", "needs a vision encoder"),
        ({"use": "rerank", "captions": "drafts", **PIXELS}, "model", "clip", "vit", "an image-text model"),
        ({"use": "describe", **PIXELS}, "model", "llama", "xl", "a model that chats"),
        ({"use": "train_aligner", "drafts": "drafts"}, "model", "t5", "llama", "an encoder-decoder"),
        ({"use": "dmmcs_statistics"}, "model", "bert", "vit", "needs a text encoder"),
    ],
)
def test_a_model_of_the_wrong_kind_is_refused(dry_run, models, step, setting, right, wrong, said):
    step = {name: models.get(value, value) for name, value in step.items()}
    good, bad = (
        dry_run({"steps": BEFORE | {"it": step | {setting: models[model]}}, "submit": {"captions": "drafts"}})
        for model in (right, wrong)
    )
    assert good["runnable"]
    assert not any("no estimate" in note for each in good["steps"] for note in each["notes"])
    assert (bad["runnable"], said in bad["by_name"]["it"]["problem"]) == (False, True)


def test_an_architecture_that_timm_lacks_holds_up_the_steps_after_it(dry_run):
    steps = dry_run("demo", **{"tagger.backbone": "resnet19"})["by_name"]
    assert steps["tagger"]["problem"] == "timm has no architecture named 'resnet19'."
    assert steps["scores"]["problem"] == "waits for tagger"


def test_all_that_is_missing_is_told_once_even_behind_a_step_that_waits(dry_run, capsys):
    plan = dry_run("aueb/1960-mixer")
    commands = {each["name"]: each["command"] for each in plan["missing"]}
    (pack,) = (each for each in plan["missing"] if not each["command"])
    assert len(commands) == len(plan["missing"]) == 7
    assert commands["yzha/AlignScore"] == "hf download yzha/AlignScore"
    assert "needs a UMLS licence" in pack["problem"]
    with pytest.raises(typer.Exit):
        show(plan, as_json=False)
    shown = capsys.readouterr().out
    for said in (
        "load the model Salesforce/instructblip-flan-t5-xl",
        "hf download Salesforce/",
        pack["name"],
    ):
        assert shown.count(said) == 1


def test_the_command_names_the_repository_that_the_job_then_finds(dry_run, cache):
    names = ["resnet18", "resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k", "timm/resnet18.a1_in1k"]
    steps = {f"e{number}": {"use": "embed", "model": name, **PIXELS} for number, name in enumerate(names)}
    job = {"steps": {"pixels": BEFORE["pixels"], **steps}}
    (missing,) = dry_run(job)["missing"]
    assert (missing["command"], missing["steps"]) == ("hf download timm/resnet18.a1_in1k", list(steps))
    repository = shlex.split(missing["command"])[2]
    cache(repository, ("config.json", '{"architecture": "resnet18"}'))
    assert [each["command"] for each in dry_run(job)["missing"]] == [
        f"{missing['command']} --revision {COMMIT}"
    ]
    cache(repository, ("model.safetensors", ""))
    assert dry_run(job)["runnable"]
    (pinned,) = dry_run(job, **{"e0.model": "someone/model@v2"})["missing"]
    assert pinned["command"] == "hf download someone/model --revision v2"


def test_a_hub_name_with_its_prefix_is_the_same_model(cache):
    cache("someone/model", ("config.json", "{}"))
    assert resolve("hf-hub:someone/model") == resolve("someone/model") == Source("someone/model", COMMIT)
    assert resolve(f"hf-hub:someone/model@{COMMIT}").revision == COMMIT
    for name in ("hf-hub:", "hf-hub:model", "hf-hub:./model", "hf-hub:a/b/c"):
        with pytest.raises(InputError, match="Write it as hf-hub:owner/model"):
            resolve(name)
