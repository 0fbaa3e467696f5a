"""An unknown label has no part in a loss, a threshold or a score."""

import csv
import json

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.nn import functional

import raycap
from raycap.concepts.matrices import gold_of
from raycap.concepts.settings import Augment, SequenceLoss
from raycap.concepts.taggers.knn import neighbour_scores
from raycap.concepts.taggers.multilabel import MultiLabelObjective, start_from_frequencies
from raycap.concepts.taggers.probe import Probe
from raycap.concepts.taggers.sequence import PAD, SPECIAL, START
from raycap.concepts.taggers.sequence_loss import SequenceObjective
from raycap.corpus.columnar.unknown import PartlyKnown
from raycap.metrics import by_label
from raycap.metrics.concept_f1 import f1
from raycap.steps.concepts.threshold import Threshold
from raycap.steps.concepts.train_probe import TrainProbe
from tests.cli.test_commands import as_json
from tests.concepts.taggers.test_sequence import PIXELS, tagger
from tests.predicting.trained import TAGGER, TAGGING

NAMES = np.array(["Cyst", "Edema", "Mass"])


def case(seed, images=60):
    rng = np.random.default_rng(seed)
    true, known = rng.random((images, 3)) < 0.4, rng.random((images, 3)) < [1, 0.8, 0.5]
    return (0.3 * true + 0.7 * rng.random(true.shape)).round(2).astype(np.float32), true & known, known


def rows_of(true, known, names=NAMES):
    pairs = zip(true, known, strict=True)
    return [PartlyKnown(names[own].tolist(), names[~sure].tolist()) for own, sure in pairs]


def samples_f1(chosen, true, known):
    return metrics.f1_score(true, chosen & known, average="samples", zero_division=1)


@pytest.mark.parametrize("seed", range(3))
def test_the_scores_are_scikit_learns_on_the_known_cells(seed):
    scores, true, known = case(seed)
    gold, chosen, columns = rows_of(true, known), scores > 0.5, dict(zip(NAMES, scores.T, strict=True))
    predicted = [NAMES[row].tolist() for row in chosen]
    table = by_label.label_table(predicted, gold, columns)
    for name, oracle, given, macro in [
        ("f1", metrics.f1_score, chosen, by_label.macro_f1(predicted, gold)),
        ("auroc", metrics.roc_auc_score, scores, by_label.macro_auroc(columns, gold)),
        (
            "average_precision",
            metrics.average_precision_score,
            scores,
            by_label.macro_average_precision(columns, gold),
        ),
    ]:
        expected = [oracle(true[sure, at], given[sure, at]) for at, sure in enumerate(known.T)]
        assert [table[label][name] for label in NAMES] == pytest.approx(expected)
        assert macro.mean() == pytest.approx(np.mean(expected))
    assert [table[label]["unknown"] for label in NAMES] == (~known).sum(0).tolist()
    micro = metrics.f1_score(true[known], chosen[known])
    assert by_label.micro_f1(predicted, gold).mean() == pytest.approx(micro)
    assert f1(predicted, gold).mean() == pytest.approx(samples_f1(chosen, true, known))


@pytest.mark.parametrize("search", ["exact", "grid", "per_label", "shrunk", "macro_f1"])
def test_no_threshold_depends_on_an_unknown_cell(search):
    scores, true, known = case(0)
    step, gold = Threshold(use="threshold", scores="x", search=search), gold_of(rows_of(true, known), NAMES)
    found = step._choose(scores, gold)["threshold"]
    assert step._choose(np.where(known, scores, 1), gold)["threshold"] == found
    if search == "exact":
        best = max(samples_f1(scores >= each, true, known) for each in np.unique(scores))
        assert samples_f1(scores >= found, true, known) == pytest.approx(best)


@pytest.mark.parametrize("settings", [{}, {"loss": "asymmetric"}, {"loss": "focal", "positive_weight": 3}])
def test_a_taggers_loss_is_the_sum_over_the_known_cells(settings):
    inputs, true, known = case(0)
    targets, model = rows_of(true, known, np.arange(3)), Probe(3, 3, 0)
    loss = TrainProbe(use="train_probe", embeddings="x", **settings).loss_function(
        {"vocabulary": NAMES}, targets
    )
    objective = MultiLabelObjective(model, loss)
    ours = objective(**objective.collate(inputs, targets))
    theirs = objective.loss(
        model(torch.tensor(inputs)), torch.tensor(true).float(), torch.tensor(known).float()
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, model.head.weight) for each in (ours, theirs)))
    start_from_frequencies(model.head, targets)
    assert model.head.bias.sigmoid().tolist() == pytest.approx(true.sum(0) / known.sum(0), abs=0.02)


def test_the_sequence_tagger_chooses_among_the_known_concepts():
    objective = SequenceObjective(tagger(), SequenceLoss(smoothing=0.1), Augment()).eval()
    batch, expected = objective.collate(PIXELS[:2], [PartlyKnown([0, 1], [3]), [3]]), 0
    logits = objective.model(batch["pixels"], functional.pad(batch["labels"][:, :-1], (1, 0), value=START))
    for own, labels, tokens in zip(logits, batch["labels"], (SPECIAL + 3, SPECIAL + 4), strict=True):
        expected += functional.cross_entropy(
            own[:, :tokens], labels, reduction="sum", label_smoothing=0.1, ignore_index=PAD
        )
    torch.testing.assert_close(objective(**batch), expected)


def test_a_neighbour_has_no_vote_on_what_is_unknown_for_it():
    labels = [PartlyKnown([0], [1, 2]), PartlyKnown([1], [2]), PartlyKnown([], [2])]
    assert neighbour_scores([(np.arange(3), np.ones(3))], labels, 3)[0] == pytest.approx([1 / 3, 1 / 2, 0])


@pytest.fixture
def job(phantoms, tmp_path):
    """Imported scores, and a table whose last test row is blank."""
    scores, true, known = case(1, 48)
    files = [*sorted((phantoms / "valid").glob("*.png"))[:24], *sorted((phantoms / "test").glob("*.png"))]
    cells = np.where(known, true.astype(int).astype(str), [["-1"], [""]] * 24)
    cells[-1], known[-1] = "", False
    (data := tmp_path / "data").mkdir()
    with open(data / "labels.csv", "w", newline="") as table:
        csv.writer(table).writerow(["ID", "split", *NAMES])
        for file, row in zip(files, cells, strict=True):
            (data / file.name).write_bytes(file.read_bytes())
            csv.writer(table).writerow([file.stem, file.parent.name, *row])
    np.savez(tmp_path / "scores.npz", ids=[file.stem for file in files], cuis=NAMES, scores=scores)
    steps = {
        "scores": {"use": "import_scores", "files": [str(tmp_path / "scores.npz")]},
        "tags": {"use": "threshold", "scores": "scores"},
    }
    return {"data": str(data), "steps": steps}, (scores[24:-1], true[24:-1], known[24:-1])


def test_a_run_scores_the_known_cells_and_still_predicts_an_unlabelled_row(job, tmp_path, direct):
    job, (scores, true, known) = job
    outcome = raycap.run(job, out=tmp_path / "run", progress=False)
    expected = samples_f1(scores >= outcome["thresholds"]["tags"], true, known)
    assert outcome["metrics"]["test"]["f1"] == pytest.approx(expected)
    assert len((submission := tmp_path / "run/concepts/submission.csv").read_text().splitlines()) == 1 + 24
    lines = (tmp_path / "data/labels.csv").read_text().splitlines(keepends=True)
    (tmp_path / "gold.csv").write_text("".join(lines[:1] + lines[25:]))
    assert as_json("score", "--gold", tmp_path / "gold.csv", "--pred", submission)["f1"] == pytest.approx(
        expected
    )


def test_a_run_that_took_every_label_as_known_still_opens(job, tmp_path, direct):
    columns = {"uncertain": "negative", "blank": "negative"}
    raycap.run(job[0] | {"columns": columns}, out=tmp_path / "run", progress=False)
    record = json.loads((file := tmp_path / "run/run.json").read_text())
    del record["job"]["columns"]
    file.write_text(json.dumps(record))
    assert "not those that the run was scored on" in as_json("report", tmp_path / "run", status=2)["error"]
    del record["unknown_labels"]
    file.write_text(json.dumps(record))
    assert as_json("report", tmp_path / "run")["report"]


def test_an_export_is_evaluated_on_the_known_cells_too(job, tmp_path, direct):
    table = tmp_path / "data/labels.csv"
    table.write_text(table.read_text().replace(",valid,", ",train,", 14))
    steps = TAGGING | {"tagger": TAGGER | {"train": {"epochs": 1}}}
    own = raycap.run(job[0] | {"device": "cpu", "steps": steps}, out=tmp_path / "run")["metrics"]
    raycap.export(tmp_path / "run", out=tmp_path / "export")
    found = raycap.evaluate(tmp_path / "export", data=job[0]["data"], split="test", out=tmp_path / "site")
    assert found["metrics"]["labels"]["test"] == own["labels"]["test"]
    assert own["labels"]["test"]["Mass"]["unknown"]
