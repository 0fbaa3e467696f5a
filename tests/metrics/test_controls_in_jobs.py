"""What metrics.json sets beside the scores."""

import json

import pytest

import raycap
from raycap.corpus.tables.labels import read_captions
from raycap.errors import InputError
from raycap.job.graph import build_graph
from raycap.job.spec.schema import validate
from raycap.metrics.concept_f1 import f1
from raycap.metrics.rouge import rouge1
from tests.cli.test_commands import as_json, invoke
from tests.corpus.reading import read_concepts


def table(path, header, rows):
    path.write_text("\n".join([header, *(f'{key},"{value}"' for key, value in rows.items())]))
    return str(path)


@pytest.fixture
def job(phantoms, tmp_path):
    """Its captions are the first half of the true ones, and its scores are right for every other image."""
    splits = ("valid", "test")
    captions = {
        key: text
        for split in splits
        for key, text in read_captions(phantoms / f"{split}_captions.csv").items()
    }
    halves = {key: text[: len(text) // 2] for key, text in captions.items()}
    gold = {
        key: own for split in splits for key, own in read_concepts(phantoms / f"{split}_concepts.csv").items()
    }
    cuis = sorted(set().union(*gold.values()))
    lines = [
        ",".join([key, *(str(0.9 * (cui in gold[key]) * (row % 2)) for cui in cuis)])
        for row, key in enumerate(gold)
    ]
    (tmp_path / "scores.csv").write_text("\n".join([",".join(["ID", *cuis]), *lines]))
    steps = {
        "blind": {"use": "blind_caption", "form": "words"},
        "halves": {"use": "import_captions", "files": [table(tmp_path / "halves.csv", "ID,Caption", halves)]},
        "scores": {"use": "import_scores", "files": [str(tmp_path / "scores.csv")]},
        "fixed": {"use": "threshold", "scores": "scores", "value": 0.5},
        "tuned": {"use": "threshold", "scores": "scores"},
    }
    return {"data": str(phantoms), "metrics": ["image_gain", "bleu4", "image_gain/cider"], "steps": steps}


def test_every_score_stands_beside_the_blind_one(job, phantoms, direct, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    printed = invoke("run", tmp_path / "job.yaml", "--out", out := tmp_path / "run").stdout
    metrics = json.loads((out / "metrics.json").read_text())
    captions, concepts = metrics["blind"]["captions"], metrics["blind"]["concepts"]
    assert captions["scores"]["test"].keys() == {"rouge1", "cider", "bleu4"}
    gold = list(read_captions(phantoms / "test_captions.csv").values())
    blind = rouge1([captions["predictions"]["rouge1"]] * 24, gold).mean()
    assert captions["scores"]["test"]["rouge1"] == metrics["steps"]["blind"]["test"]["rouge1"] == blind
    sets = list(read_concepts(phantoms / "test_concepts.csv").values())
    assert concepts["scores"]["test"]["f1"] == f1([concepts["predictions"]["f1"]] * 24, sets).mean()

    same, halves = (metrics["controls"][step]["test"] for step in ("blind", "halves"))
    assert [same[name] for name in ("over_blind", "image_gain", "distinct_captions")] == pytest.approx(
        [0, 0, 1 / 24]
    )
    assert halves["over_blind"] == pytest.approx(metrics["test"]["rouge1"] - blind)
    assert 0 < halves["intervals"]["image_gain"][0] < halves["image_gain"] == metrics["test"]["image_gain"]
    assert metrics["chosen_on"] == {"tuned": {"valid": ["tuned"]}}
    assert "blind" in printed and "image_gain" in printed and "chosen on" in printed

    names = job["metrics"]
    files = ("--gold", phantoms / "test_captions.csv", "--pred", out / "captions/submission.csv")
    scored = as_json("score", *files, "--metrics", ",".join(names))
    assert [scored[name] for name in names] == pytest.approx([metrics["test"][name] for name in names])


def test_a_sweep_chooses_by_the_gain_and_marks_its_split(job, direct, tmp_path):
    job["steps"] = {"blind": job["steps"]["blind"], "halves": job["steps"]["halves"]}
    job["steps"]["best"] = {"use": "consensus", "of": ["blind"], "metric": "image_gain"}
    job["sweep"] = {"space": {"best.of": {"choice": [["blind"], ["halves"]]}}, "maximize": "best.image_gain"}
    outcome = raycap.sweep(job, out=tmp_path / "run", progress=False)
    assert [each["values"]["best.of"] for each in outcome["sweep"]["best"]] == [["halves"], ["blind"]]
    assert outcome["metrics"]["chosen_on"] == {"best": {"valid": ["the sweep"]}}


@pytest.mark.parametrize(
    ("metric", "message"), [("bleu4", "use bleu4_sentence"), ("image_gain/f1", "no caption metric")]
)
def test_a_metric_that_cannot_score_one_caption_is_refused_for_that(metric, message):
    steps = {
        "blind": {"use": "blind_caption"},
        "best": {"use": "consensus", "of": ["blind"], "metric": metric},
    }
    with pytest.raises(InputError, match=message):
        build_graph(validate({"data": "data", "steps": steps}))
