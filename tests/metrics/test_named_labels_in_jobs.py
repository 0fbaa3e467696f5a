"""Labels with names, from a table like CheXpert's to the submission, the scores and the report."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

import raycap
from raycap.errors import InputError
from tests.cli.test_commands import as_json, invoke
from tests.corpus.reading import read_concepts
from tests.corpus.saving import png, saved, table
from tests.corpus.test_jobs import TAGGER

LABELS = ["Pleural Effusion", "Fracture, rib", "=Ödem <b>"]
IDS = [f"im{number}" for number in range(72)]
SPLITS = np.resize(["train", "valid", "test"], len(IDS))
TRUE = np.random.default_rng(0).random((len(IDS), 3)) < [0.5, 0.3, 0.3]
SCORES = (0.3 * TRUE + 0.7 * np.random.default_rng(1).random(TRUE.shape)).round(2)
TEST = SPLITS == "test"


@pytest.fixture
def job(tmp_path, direct):
    rows = [[key, split, *true.astype(float)] for key, split, true in zip(IDS, SPLITS, TRUE, strict=True)]
    files = {f"data/{key}.png": png(seed) for seed, key in enumerate(IDS)}
    files["data/labels.csv"] = table(["Path", "split", *LABELS], rows)
    files["gold.csv"] = table(["Path", "split", *LABELS], [row for row in rows if row[1] == "test"])
    header = ["ID", "pleural_effusion", *LABELS[1:]]
    files["scores.csv"] = table(header, ([key, *own] for key, own in zip(IDS, SCORES, strict=True)))
    steps = {
        "scores": {"use": "import_scores", "files": [str(saved(tmp_path, files) / "scores.csv")]},
        "concepts": {"use": "threshold", "scores": "scores", "value": 0.495},
    }
    return {"data": str(tmp_path / "data"), "device": "cpu", "steps": steps}


def test_a_run_its_report_and_the_command_give_scikit_learns_scores(job, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    printed = invoke("run", tmp_path / "job.yaml", "--out", out := tmp_path / "run").stdout
    metrics, true, scores = json.loads((out / "metrics.json").read_text()), TRUE[TEST], SCORES[TEST]
    of_sets = {f"{how}_f1": f1_score(true, scores > 0.495, average=how) for how in ("macro", "micro")}
    ranked = {
        "macro_auroc": roc_auc_score(true, scores),
        "macro_average_precision": average_precision_score(true, scores),
    }
    assert {name: metrics["test"][name] for name in of_sets | ranked} == pytest.approx(of_sets | ranked)
    areas = roc_auc_score(true, scores, average=None)
    assert [metrics["labels"]["test"][label]["auroc"] for label in LABELS] == pytest.approx(areas)
    blind = metrics["blind"]["concepts"]["scores"]["test"]
    assert (blind["macro_auroc"], blind["macro_average_precision"]) == pytest.approx((0.5, true.mean()))
    assert "Pleural Effusion" in printed and f"{areas[0]:.4f}" in printed
    page = (out / "report.html").read_text()
    assert f"{areas[2]:.3f}" in page and "=Ödem &lt;b&gt;" in page and "Ödem <b>" not in page

    submission = out / "concepts/submission.csv"
    chosen = {
        key: set(np.array(LABELS)[row > 0.495]) for key, row in zip(np.array(IDS)[TEST], scores, strict=True)
    }
    assert {key: set(own) for key, own in read_concepts(submission).items()} == chosen
    assert not any(cell.startswith("=") for _, cell in csv.reader(submission.read_text().splitlines()))
    submission.write_text(submission.read_text().lower())
    files = ("--gold", tmp_path / "gold.csv", "--pred", submission)
    assert as_json("score", *files) == pytest.approx(of_sets | {"f1": metrics["test"]["f1"]})
    assert "needs each label's score" in invoke("score", *files, "--metrics", "macro_auroc").stderr


def test_an_unreadable_image_ranks_last_and_names_reach_predictions(job, tmp_path):
    lost = np.flatnonzero(TEST & TRUE[:, 0])[0]
    (tmp_path / f"data/{IDS[lost]}.png").write_bytes(b"")
    outcome = raycap.run(job | {"steps": TAGGER}, out=tmp_path / "run", progress=False)
    model = raycap.load(tmp_path / "run")
    records = model.predict([tmp_path / f"data/{key}.png" for key in np.array(IDS)[TEST]], keep_going=True)
    assert {each.name for each in records[-1].concepts} == set(LABELS)
    given = [
        {str(each): each.probability for each in record.concepts}.get(LABELS[0], -1) for record in records
    ]
    area = outcome["metrics"]["labels"]["test"][LABELS[0]]["auroc"]
    assert given.count(-1) == 1 and area == pytest.approx(roc_auc_score(TRUE[TEST, 0], given), abs=0.02)


def test_a_sweep_maximises_macro_f1(job, tmp_path):
    values = [0.105, 0.495, 0.905]
    job["sweep"] = {"space": {"concepts.value": {"choice": values}}, "maximize": "concepts.macro_f1"}
    best = raycap.sweep(job, out=tmp_path / "run", progress=False)["metrics"]["valid"]["macro_f1"]
    valid = SPLITS == "valid"
    scores = [f1_score(TRUE[valid], SCORES[valid] > value, average="macro") for value in values]
    assert best == pytest.approx(max(scores))


def test_each_label_gets_the_threshold_of_its_own_best_f1(job, tmp_path):
    job["steps"]["concepts"] = {"use": "threshold", "scores": "scores", "search": "macro_f1"}
    found = raycap.run(job, out=tmp_path / "run", progress=False)["thresholds"]["concepts"]
    valid = SPLITS == "valid"
    for label, threshold in zip(sorted(LABELS), found, strict=True):
        true, scores = TRUE[valid, LABELS.index(label)], SCORES[valid, LABELS.index(label)]
        assert f1_score(true, scores >= threshold) == max(f1_score(true, scores >= each) for each in scores)


def test_cuis_are_scored_by_label_on_request(job, tmp_path):
    for name in ("data/labels.csv", "scores.csv"):
        rows = list(csv.reader((tmp_path / name).read_text().splitlines()))
        saved(tmp_path, {name: table([*rows[0][:-3], "C1", "C2", "C3"], rows[1:])})
    assert "macro_f1" not in raycap.run(job, out=tmp_path / "run", progress=False)["metrics"]["test"]
    metrics = raycap.run(job | {"metrics": "macro_auroc"}, out=tmp_path / "run", progress=False)["metrics"]
    assert metrics["test"]["macro_auroc"] == pytest.approx(roc_auc_score(TRUE[TEST], SCORES[TEST]))


def test_a_name_that_the_corpus_lacks_is_refused(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("slip.py").write_text(
        "from raycap.steps.core import RowStep, Scores\n"
        "class Slip(RowStep):\n  yields = 'concepts'\n  scores: Scores\n  name: str\n"
        "  def compute(self, batch): return [[self.name]] * len(batch.ids)"
    )
    job["steps"]["concepts"] = {"use": "slip:Slip", "scores": "scores", "name": LABELS[0]}
    assert raycap.run(job, out="run", progress=False)["metrics"]["labels"]["test"][LABELS[0]]["recall"] == 1
    with pytest.raises(raycap.RaycapError, match="Did you mean 'Pleural Effusion'"):
        raycap.run(job, out="run", progress=False, overrides={"concepts.name": "Plural Effusion"})
    Path("scores.csv").write_text(Path("scores.csv").read_text().replace("pleural_effusion", "Age"))
    with pytest.raises(InputError, match=r"not among the corpus's labels \(.*Pleural Effusion\): Age"):
        raycap.run(job, out="run", progress=False)
