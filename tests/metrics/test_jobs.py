"""Metrics, consensus and comparisons in whole jobs."""

import json
import shutil
import zlib
from typing import Annotated
from unittest import mock

import numpy as np
import pytest

import raycap
from raycap.corpus.images.decode import decode
from raycap.corpus.submissions import FALLBACK_CAPTION
from raycap.corpus.tables.labels import read_captions, read_names
from raycap.engine.cluster.runtime import Runtime
from raycap.errors import InputError
from raycap.job.graph import build_graph
from raycap.job.spec.schema import validate
from raycap.metrics.registry import reported
from raycap.metrics.rouge import rouge1, rouge_l
from raycap.retrieval.neighbours import Neighbour, stored
from raycap.steps.core.contract import Input, Step
from raycap.steps.kinds import KINDS
from raycap.store.shards import Rows, parquet_columns
from tests.cli.test_commands import as_json, invoke
from tests.metrics.conftest import panel_of


def drawn(key, texts, count):
    return np.random.default_rng(zlib.crc32(key.encode())).choice(texts, count).tolist()


class Drafts(Step):
    """Draws each image's candidates from a list, on the driver."""

    kind = "drafts"
    yields = "captions"

    texts: list[str]
    count: int = 1
    tags: Annotated[str | None, Input("concepts")] = None

    def row(self, key):
        return drawn(key, self.texts, self.count)

    def apply(self, context, splits):
        for split in splits:
            for shard in context.node.shards(split):
                ids = context.shard_ids(split, shard.number)
                shard.write(Rows(ids, [self.row(key) for key in ids]))
        return {split: {} for split in splits}


class Near(Drafts):
    """Finds nothing for an image whose ID ends in 0."""

    kind = "near"
    yields = "neighbours"

    def row(self, key):
        return stored(Neighbour("other", 1, text) for text in super().row(key) if not key.endswith("0"))


@pytest.fixture(autouse=True)
def kinds(monkeypatch):
    for step in (Drafts, Near):
        monkeypatch.setitem(KINDS, step.kind, step)


@pytest.fixture
def job(phantoms, texts):
    steps = {"plain": {"use": "drafts", "texts": ["an image"]}, "drafts": {"use": "drafts", "texts": texts}}
    return {"data": str(phantoms), "shard_size": 16, "steps": steps}


def run(job, out):
    return raycap.run(job, out=out, progress=False)


def result_of(out, step, split="test"):
    return out / "steps" / json.loads((out / "run.json").read_text())["steps"][step]["rows"][split]


def per_image(out, step, split="test"):
    return parquet_columns((result_of(out, f"{step}:score", split) / "per_image.parquet").read_bytes())


def rows_of(out, step):
    shards = [parquet_columns(file.read_bytes()) for file in result_of(out, step).glob("*.parquet")]
    return {key: row for shard in shards for key, row in zip(shard["ID"], shard["values"], strict=True)}


def test_metrics_without_models_need_no_ray_and_the_default_keeps_its_fingerprint(job, phantoms, tmp_path):
    with mock.patch.object(Runtime, "cluster", property(lambda _: pytest.fail("Ray was asked for"))):
        run(job, tmp_path)
        identity = json.loads((result_of(tmp_path, "drafts:score") / "result.json").read_text())["identity"]
        assert identity.keys() == {
            "kind",
            "version",
            "settings",
            "models",
            "fits",
            "rows",
            "labels",
            "manual",
        }
        assert (identity["version"], identity["settings"], identity["models"]) == (1, {}, {})
        assert run(job | {"metrics": ["rouge1", "f1"]}, tmp_path)["computed"] == []
        outcome = run(job | {"metrics": ["rouge_l", "name_f1"]}, tmp_path)
        assert run(job | {"metrics": ["name_f1", "rouge_l"]}, tmp_path)["computed"] == []
    assert outcome["computed"] == ["plain:score", "drafts:score"]
    gold = read_captions(phantoms / "test_captions.csv")
    predicted = read_captions(tmp_path / "captions/submission.csv")
    expected = rouge_l([predicted[key] for key in gold], list(gold.values())).mean()
    assert outcome["metrics"]["test"]["rouge_l"] == pytest.approx(expected)
    assert 0 < outcome["metrics"]["test"]["name_f1"] < 1


def test_the_official_metrics_of_a_job_and_of_its_submission(job, models, as_official, direct, tmp_path):
    data, out = shutil.copytree(job["data"], tmp_path / "data"), tmp_path / "run"
    (data / "valid/phantom_valid_2.png").write_bytes(b"damaged")
    header, *lines = (data / "valid_captions.csv").read_text().splitlines()
    (data / "valid_captions.csv").write_text("\n".join([header, *lines[:0:-1]]))
    del job["steps"]["plain"]
    job |= {"data": str(data), "metrics": ["official"], "metric_models": models.named}
    metrics, names = run(job, out)["metrics"], reported(["official"])

    gold, scores = read_captions(data / "valid_captions.csv"), per_image(out, "drafts", "valid")
    assert (scores["ID"], list(scores)[1:]) == (list(gold), names)
    assert scores["similarity"][scores["ID"].index("phantom_valid_2")] == 0
    keys = [key for key in gold if key != "phantom_valid_2"]
    expected = panel_of(names, models.named, list(gold.values()))(
        [drawn(key, job["steps"]["drafts"]["texts"], 1)[0] for key in keys],
        [gold[key] for key in keys],
        np.stack([decode((data / f"valid/{key}.png").read_bytes(), 64) for key in keys]),
    )
    for name in names:
        found = [scores[name][scores["ID"].index(key)] for key in keys]
        np.testing.assert_allclose(found, expected[name], atol=1e-5, err_msg=name)

    options = [f"--model={field}={name}" for field, name in models.named.items()]
    options += ["--gold", data / "test_captions.csv", "--pred", out / "captions/submission.csv"]
    printed = as_json("score", *options, "--metrics", "official", "--images", data / "test", "--intervals")
    assert printed.pop("intervals").keys() == metrics["intervals"]["drafts"]["test"].keys() == set(names)
    assert printed == pytest.approx({name: metrics["test"][name] for name in names}, abs=1e-5)
    low, high = metrics["intervals"]["drafts"]["test"]["overall"]
    assert low < printed["overall"] < high


def test_runs_are_compared_only_by_the_same_models(job, models, direct, tmp_path):
    job |= {"metrics": "open", "metric_models": models.named}
    first = run(job, tmp_path / "a")["metrics"]["test"]
    assert not {"bertscore", "alignscore", "umls_f1", "overall"} & first.keys()
    run(job | {"metric_models": models.named | {"bertscore_open_layer": 1}}, tmp_path / "b")
    outcome = raycap.compare(tmp_path / "a", tmp_path / "b")
    assert list(outcome["metrics"]) == ["rouge1", "name_f1", "nli_consistency"]
    assert outcome["left_out"] == reported(["bertscore_open"])
    with pytest.raises(InputError, match="not both scored by the same 'bertscore_open'"):
        raycap.compare(tmp_path / "a", tmp_path / "b", metrics=["open"])


def test_steps_runs_and_files_compare_alike(job, phantoms, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    plain, drafts = (
        run(job | {"submit": {"captions": step}}, out) for step, out in (("plain", a), ("drafts", b))
    )
    test = as_json("compare", a, b)["metrics"]["rouge1"]
    gain = drafts["metrics"]["test"]["rouge1"] - plain["metrics"]["test"]["rouge1"]
    assert (test["difference"], test["images"]) == (pytest.approx(gain), 24)
    assert 0 < test["interval"][0] < gain < test["interval"][1]
    assert test["p_value"] < 0.01
    assert as_json("compare", b, "--step-a", "plain")["metrics"]["rouge1"] == test
    files = (a / "captions/submission.csv", b / "captions/submission.csv")
    by_file = as_json("compare", *files, "--gold", phantoms / "test_captions.csv")["metrics"]["rouge1"]
    assert by_file["difference"] == pytest.approx(gain)
    assert by_file["interval"] == pytest.approx(test["interval"])
    on_valid = as_json("compare", a, b, "--split", "valid")["metrics"]["rouge1"]
    assert on_valid["a"] == pytest.approx(plain["metrics"]["valid"]["rouge1"])
    assert f"{gain:.4f}" in invoke("compare", a, b).stdout

    other = shutil.copytree(phantoms, tmp_path / "other")
    (other / "test_captions.csv").write_text(
        (phantoms / "test_captions.csv").read_text().replace(" the ", " a ")
    )
    run(job | {"data": str(other)}, tmp_path / "c")
    for arguments, message in (
        ([a], "Name a second run"),
        ([a, "--step-b", "draft"], "Did you mean 'drafts'"),
        ([a, b, "--split", "dev"], "test, valid"),
        ([a, tmp_path], "not a finished run"),
        ([a, tmp_path / "c"], "different images or captions"),
        (files, "give --gold"),
    ):
        assert message in as_json("compare", *arguments, status=2)["error"]


def test_consensus_of_neighbours_and_of_drafts_against_them(job, texts, direct, tmp_path):
    job["steps"] = {
        "near": {"use": "near", "texts": texts[:50], "count": 6},
        "drafts": {"use": "drafts", "texts": texts[50:], "count": 4},
        "guided": {"use": "consensus", "of": ["drafts"], "against": ["near"], "most": 2},
        "untrained": {"use": "consensus", "of": ["near"]},
    }
    run(job, tmp_path)
    guided, untrained = rows_of(tmp_path, "guided"), rows_of(tmp_path, "untrained")
    assert len(guided) == len(untrained) == 24
    for key in guided:
        near, drafts = drawn(key, texts[:50], 6), drawn(key, texts[50:], 4)
        if key.endswith("0"):
            assert (untrained[key], guided[key]) == ([FALLBACK_CAPTION], drafts[:2])
        else:
            agreement = {text: -rouge1([text] * 6, near).sum().round(8) for text in (*near, *drafts)}
            assert untrained[key] == sorted(near, key=agreement.get)
            assert guided[key] == sorted(drafts, key=agreement.get)[:2]


def test_spliced_consensus_finds_a_caption_that_no_draft_is(job, direct, tmp_path):
    drafts = [f"Chest radiograph. {noise}. Left effusion." for noise in ("A b c d", "E f g h", "I j k l")]
    job["steps"] = {
        "near": {"use": "near", "texts": ["Chest radiograph with left effusion"] * 3, "count": 2},
        "drafts": {"use": "drafts", "texts": drafts, "count": 3},
        "best": {"use": "consensus", "of": ["drafts"], "against": ["near"], "splice": True, "most": 1},
    }
    run(job, tmp_path)
    for key, (chosen,) in rows_of(tmp_path, "best").items():
        assert chosen == (
            drawn(key, drafts, 3)[0] if key.endswith("0") else "Chest radiograph. Left effusion."
        )
    del job["steps"]["best"]["against"]
    with pytest.raises(InputError, match="needs `against`"):
        build_graph(validate(job))


@pytest.mark.parametrize("metric", ["bertscore_open", "name_f1"])
def test_consensus_keeps_what_its_metric_took_from_the_corpus(job, models, texts, direct, tmp_path, metric):
    job["steps"] = {
        "drafts": {"use": "drafts", "texts": texts, "count": 5},
        "best": {"use": "consensus", "of": ["drafts"], "metric": metric, "metric_models": models.named},
    }
    run(job, tmp_path / "run")
    assert "train" not in json.loads((tmp_path / "run/run.json").read_text())["steps"]["drafts"]["rows"]
    raycap.predict(tmp_path / "run", f"{job['data']}/test", out=tmp_path / "new", progress=False)
    chosen = read_captions(tmp_path / "new/captions/submission.csv")
    assert chosen == read_captions(tmp_path / "run/captions/submission.csv")
    names = read_names(f"{job['data']}/cui_mapping.csv").values()
    panel = panel_of([metric], models.named, texts, list(names))
    for key, caption in chosen.items():
        drafts = drawn(key, texts, 5)
        sums = [
            panel([text] * 4, drafts[:at] + drafts[at + 1 :])[metric].sum() for at, text in enumerate(drafts)
        ]
        assert sums[drafts.index(caption)] == pytest.approx(max(sums), abs=1e-5)


def test_gold_labels_are_neither_scored_nor_submitted_by_default(job):
    job["steps"] |= {
        "gold": {"use": "gold_concepts"},
        "ceiling": {"use": "drafts", "texts": [], "tags": "gold"},
    }
    graph = build_graph(validate(job))
    assert list(graph.scorers) == ["plain", "drafts", "ceiling"]
    assert {task: node.name for task, node in graph.submitted.items()} == {"captions": "drafts"}
    assert (
        build_graph(validate(job | {"submit": {"captions": "ceiling"}})).submitted["captions"].name
        == "ceiling"
    )
    with pytest.raises(InputError, match="reads the gold labels"):
        build_graph(validate(job | {"submit": {"concepts": "gold"}}))


@pytest.mark.parametrize(
    ("fields", "step", "message"),
    [
        ({"metrics": ["bertscor"]}, {}, "metrics: There is no metric 'bertscor'. Did you mean 'bertscore'"),
        ({"metrics": ["official"]}, {}, "metrics: umls_f1 needs your MedCAT pack"),
        ({"metrics": ["bertscore"], "metric_models": {"bertscore": "owner/small"}}, {}, "bertscore_open"),
        ({"metric_models": {"blert": "x"}}, {}, "Did you mean 'bleurt'"),
        ({"score_on": ["train"]}, {}, "score_on"),
        (
            {"sweep": {"space": {"best.most": [1]}, "maximize": "best.bleurt"}},
            {},
            "Add it to the job's `metrics`",
        ),
        ({}, {"metric": "relevance"}, "steps.best: relevance needs the image"),
        ({}, {"metric": "f1"}, "steps.best: There is no caption metric 'f1'"),
    ],
)
def test_mistakes_are_refused_before_any_work(job, fields, step, message):
    job["steps"]["best"] = {"use": "consensus", "of": ["drafts"], **step}
    with pytest.raises(InputError, match=message):
        build_graph(validate(job | fields))


def test_a_sweeps_trial_scores_the_metric_that_it_maximises(job, models, direct, tmp_path):
    from raycap.job.spec.schema import Sweep
    from raycap.job.workspace import corpus_of, open_workspace
    from raycap.progress import Progress
    from raycap.sweeping.experiment import experiment_of
    from raycap.sweeping.trials import run_job

    job |= {"metrics": ["bertscore_open"], "metric_models": models.named}
    aim, quiet = Sweep(space={"drafts.count": [2]}, maximize="drafts.bertscore_open_recall"), Progress(False)
    with open_workspace(tmp_path, corpus_of(validate(job), quiet), None, quiet) as workspace:
        experiment = experiment_of(job, aim, workspace.prints, workspace.store)
        (score,) = run_job(experiment, [(0, {"drafts.count": 2})], print)
    assert score == pytest.approx(run(job, tmp_path)["metrics"]["valid"]["bertscore_open_recall"])
