"""The final fit, against jobs that are written by hand and corpora that are pooled by hand."""

import json
import shutil

import pytest
import yaml

import raycap
from raycap.api.refit import final_job
from raycap.job.spec.schema import validate
from raycap.training.history import History
from raycap.training.settings import Training
from tests.cli.test_commands import as_json, invoke
from tests.predicting.trained import TAGGER, TAGGING, submission


def fit_of(run, step):
    return run / "steps" / json.loads((run / "run.json").read_text())["steps"][step]["fit"]


def facts_of(run, step):
    return json.loads((fit_of(run, step) / "result.json").read_text())["facts"]


def test_it_trains_on_all_images_for_the_kept_epochs_and_keeps_each_concepts_threshold(
    phantoms, tmp_path, direct
):
    data, first = shutil.copytree(phantoms, tmp_path / "data"), tmp_path / "run"
    # A concept that only valid has becomes the first column, and moves all the others.
    (table := data / "valid_concepts.csv").write_text(table.read_text().replace(",C0", ",C0000001;C0", 3))
    steps = TAGGING | {
        "tagger": TAGGER | {"train": {"epochs": 3, "learning_rate": 0.05, "schedule": "constant"}},
        "features": {"use": "embed_tagger", "model": "tagger", "images": "pixels"},
        "unused": {"use": "knn", "embeddings": "features"},
    }
    found = raycap.run({"device": "cpu", "steps": steps}, data=data, out=first)["thresholds"]["tags"]
    outcome, final = as_json("refit", first), tmp_path / "run-final"
    warnings = [each for each in outcome["warnings"] if "blind baseline" not in each]
    assert (outcome["out"], warnings, list(outcome["metrics"]["steps"]["tags"])) == (
        str(final),
        [],
        ["test"],
    )
    before, after = facts_of(first, "tagger"), facts_of(final, "tagger")
    assert (before["images"], after["images"]) == (101, 125)
    assert after["epochs"] == after["kept_epoch"] == before["kept_epoch"]
    assert after["vocabulary"] == ["C0000001", *before["vocabulary"]]
    limits = dict(zip(before["vocabulary"], found, strict=True))
    assert len(set(found)) > 1
    written = submission(final, "concepts")
    for row in raycap.read_rows(final, "scores").to_pylist():
        assert {cui for cui in limits if row[cui] >= limits[cui]} == set(
            filter(None, written[row["ID"]].split(";"))
        ) - {"C0000001"}
    printed = yaml.safe_load(invoke("refit", first, "--print-job").stdout)
    assert list(printed["steps"]) == list(TAGGING)
    assert raycap.run(printed, out=final)["computed"] == []
    assert "is a final fit" in as_json("refit", final, status=2)["error"]
    assert "would overwrite" in as_json("refit", first, "--out", first, status=2)["error"]


def test_a_sweeps_winner_with_folds_and_a_dev_split_takes_every_image(phantoms, tmp_path, direct):
    steps = TAGGING | {
        "folds": {"use": "split", "repeat": 2},
        "tagger": TAGGER | {"split": "folds", "train": {"epochs": 1}},
        "tags": {"use": "threshold", "scores": "scores", "split": "folds"},
        "vote": {"use": "vote", "of": ["tags"], "level": 1},
    }
    sweep = {"space": {"vote.level": [2]}, "maximize": "vote.f1"}
    job = {"device": "cpu", "resplit": {}, "steps": steps, "sweep": sweep}
    found = raycap.sweep(job, data=phantoms, out=tmp_path / "run")["thresholds"]
    raycap.refit(tmp_path / "run", out=(final := tmp_path / "final"))
    steps = json.loads((final / "run.json").read_text())["job"]["steps"]
    assert (steps["vote"]["level"], steps["vote"]["of"]) == (2, ["tags-1", "tags-2"])
    assert [steps[f"tags-{number}"]["value"] for number in (1, 2)] == [found["tags[1]"], found["tags[2]"]]
    assert facts_of(final, "tagger-1")["images"] == facts_of(final, "tagger-2")["images"] == 125
    assert fit_of(final, "tagger-1") != fit_of(final, "tagger-2")


def test_retrieval_and_guidance_stay_in_the_final_job(trained):
    job = validate(final_job(trained[0]))
    assert job.submit.captions == "captions" and "plain" not in job.steps
    assert job.steps["captions"].dmmcs.tags == "concepts"
    assert not job.steps["captioner"].train.heeds_validation()


def test_drops_replay_the_plateau_schedule():
    history = History(2, valid_losses=[3, 2, 2.5, 1, 1, 1.5, 0.5])
    plateau = Training(schedule="plateau", learning_rate=1, plateau_factor=0.5)
    replayed = Training(learning_rate=1, plateau_factor=0.5, drops=history.drops(plateau))
    expected = [1, 1, 1, 0.5, 0.5, 0.25, 0.125]
    assert [history.rate(step, plateau) for step in range(1, 14, 2)] == expected
    assert [History(2).rate(step, replayed) for step in range(0, 14, 2)] == expected


@pytest.mark.parametrize(
    ("more", "place"), [({"steps": TAGGING}, "steps.tags"), ({"score_on": ["valid"]}, "score_on")]
)
def test_nothing_is_chosen_or_scored_on_training_images(more, place):
    job = {"train_on": "all", "score_on": ["test"], "steps": {"pixels": TAGGING["pixels"]}}
    with pytest.raises(raycap.InputError, match=f"{place}: it needs valid or dev images"):
        validate(job | more)


def test_a_threshold_after_training_on_all_images_is_sent_to_refit():
    steps = TAGGING | {"all": {"use": "split", "valid": 0}}
    steps |= {name: steps[name] | {"split": "all"} for name in ("tagger", "tags")}
    with pytest.raises(raycap.InputError, match=r"none is left to tune.*raycap refit"):
        raycap.run({"steps": steps})
