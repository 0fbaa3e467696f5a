"""Tracking, against stand-ins for the two libraries, and against the real ones where they are installed."""

import json
import os
import sys
from dataclasses import asdict
from types import SimpleNamespace
from unittest import mock

import pytest
from pyarrow import parquet

import raycap
from raycap.errors import InputError
from raycap.job import outputs
from raycap.job.spec.schema import Mlflow, Wandb
from raycap.store.folder import Folder
from raycap.store.results import Result, fingerprint
from raycap.sweeping.ledger import Outcome, results_table
from raycap.tracking import track, trackers
from raycap.tracking.trackers import Summary

BOTH = {"mlflow": {"uri": "sqlite:///mlflow.db"}, "wandb": {"project": "radiology", "offline": "wandb"}}
SUMMARY = Summary(
    "xl",
    {"tagger.train.epochs": 2, "tagger.backbone": "resnet18", **{f"more.{n}": [n] for n in range(150)}},
    {"concepts[2]/valid/f1": 0.5},
    {"tagger[2]/train/loss": [(step, 1 / step) for step in range(1, 1201)]},
    [
        {"trial": 1, "a.b": [1], "score": 0.5, "status": "done"},
        {"trial": 0, "a.b": 2, "score": None, "status": "failed"},
    ],
)


@pytest.fixture
def sent(direct, monkeypatch):
    loggers = {name: mock.Mock(return_value=f"{name}-run") for name in trackers.TRACKERS}
    for name, logger in loggers.items():
        monkeypatch.setitem(trackers.TRACKERS, name, logger)
    return SimpleNamespace(**loggers)


def test_it_is_off_by_default_changes_no_result_and_logs_a_run_once(sent, light_job, tmp_path):
    metrics = raycap.run(light_job, out=tmp_path)["metrics"]
    assert not (sent.mlflow.called or sent.wandb.called or (tmp_path / track.TRACKED).exists())
    for _ in range(2):
        assert raycap.run(light_job | {"tracking": BOTH}, out=tmp_path)["computed"] == []
    assert (sent.mlflow.call_count, sent.wandb.call_count) == (1, 1)
    summary = sent.mlflow.call_args.args[1]
    assert (summary.name, summary.settings["concepts.value"]) == (tmp_path.name, 0.6)
    assert summary.scores["concepts/test/f1"] == metrics["test"]["f1"]
    raycap.run(light_job | {"tracking": BOTH}, out=tmp_path, overrides={"concepts.value": 0.7})
    assert sent.mlflow.call_count == 2


def test_a_tracker_that_fails_loses_neither_the_run_nor_the_other(sent, light_job, tmp_path, capsys):
    sent.mlflow.side_effect = [
        ConnectionError("http://me:hunter2@host/api?key=hunter2 is down"),
        "mlflow-run",
    ]
    job = light_job | {"tracking": BOTH}
    assert os.path.exists(raycap.run(job, out=tmp_path)["report"])
    assert "nothing is logged to mlflow: http://host/api is down" in capsys.readouterr().err
    raycap.run(job, out=tmp_path)
    assert (sent.mlflow.call_count, sent.wandb.call_count) == (2, 1)
    assert json.loads((tmp_path / track.TRACKED).read_text())["mlflow"]["run"] == "mlflow-run"


def test_a_missing_library_is_a_warning(direct, light_job, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    raycap.run(light_job | {"tracking": {"mlflow": BOTH["mlflow"]}}, out=tmp_path)
    assert "Install raycap[mlflow]" in capsys.readouterr().err


def test_an_address_with_a_password_is_refused(light_job, tmp_path):
    with pytest.raises(InputError, match="no password") as refusal:
        raycap.run(
            light_job | {"tracking": {"mlflow": {"uri": "https://me:hunter2@127.0.0.1"}}}, out=tmp_path
        )
    assert "hunter2" not in str(refusal.value)


def test_a_summary_has_curves_and_the_sweep_and_no_text_or_key(tmp_path):
    out, fit = Folder(tmp_path), Result(tmp_path / "fit")
    history = {"steps_per_epoch": 1001, "losses": [4.0, 2.0] * 1001, "valid_losses": [-0.2, -0.3]}
    fit.write("history.json", json.dumps(history | {"figures": {"reward": [0.5] * 2002}}).encode())
    fit.commit({}, {"valid_quality": 0.3}, 1)
    graph = SimpleNamespace(nodes={"scst": SimpleNamespace(name="scst", fitted=fit)})
    endpoint = {"url": "http://127.0.0.1/v1", "extra": {"api_key": "hunter2"}}
    document = {
        "data": "s3://me:hunter2@bucket/corpus",
        "steps": {
            "refined": {"prompt": "Like this: a mass in the left lung", "endpoint": endpoint, "shots": 3}
        },
    }
    tried = [
        Outcome(1, {"refined.prompt": "a mass", "refined.endpoint": endpoint}, 0.4),
        Outcome(0, {"refined.prompt": "x", "refined.endpoint": None}, None, "failed", "quotes a mass"),
    ]
    out.write(outputs.SWEEP_RESULTS, results_table(tried))
    search = {"maximize": "refined.rouge1", "split": "valid", "search": "grid", "trials": 2}
    out.write_record(outputs.SWEEP_SUMMARY, search | {"winner": fingerprint(document)})

    summary = track.summary_of(out, document, graph, {"steps": {}}, "xl")
    assert not any(word in json.dumps(asdict(summary)) for word in ("mass", "hunter2"))
    assert (summary.settings["refined.shots"], summary.settings["data"]) == (3, "s3://bucket/corpus")
    assert summary.curves["scst/valid/quality"] == [(1001, 0.2), (2002, 0.3)]
    loss = summary.curves["scst/train/loss"]
    assert (len(loss), loss[0], loss[-1]) == (668, (3, 10 / 3), (2002, 2.0))
    assert summary.curves["scst/train/reward"][0] == (3, 0.5)
    assert [trial["score"] for trial in summary.trials] == [0.4, None]
    assert len(summary.trials) == parquet.read_metadata(tmp_path / outputs.SWEEP_RESULTS).num_rows
    assert track.summary_of(out, document | {"device": "cpu"}, graph, {"steps": {}}, "xl").trials == []


def test_mlflow_gets_batches_and_names_that_it_takes(monkeypatch):
    client = mock.Mock(**{"get_experiment_by_name.return_value": None})

    def connect(uri):
        assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
        return client

    entities = SimpleNamespace(Metric=lambda *fields: fields, Param=lambda *fields: fields)
    monkeypatch.setitem(sys.modules, "mlflow", SimpleNamespace(MlflowClient=connect))
    monkeypatch.setitem(sys.modules, "mlflow.entities", entities)
    trackers.to_mlflow(Mlflow(**BOTH["mlflow"]), SUMMARY)
    batches = [batch for call in client.log_batch.call_args_list for batch in call.kwargs.values()]
    assert list(map(len, batches)) == [100, 52, 1000, 202]
    assert {metric[0] for metric in batches[-1]} == {
        "tagger.2/train/loss",
        "concepts.2/valid/f1",
        "sweep/score",
    }
    client.log_batch.side_effect = OSError
    with pytest.raises(OSError):
        trackers.to_mlflow(Mlflow(**BOTH["mlflow"]), SUMMARY)
    assert client.set_terminated.call_args.args[1] == "FAILED"


def test_wandb_collects_nothing_by_itself(laptop, monkeypatch):
    wandb = mock.MagicMock(Settings=dict)
    wandb.teardown.side_effect = lambda: wandb.reporting(os.environ["WANDB_ERROR_REPORTING"])
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    trackers.to_wandb(Wandb(**BOTH["wandb"]), SUMMARY)
    given, run = wandb.init.call_args.kwargs, wandb.init.return_value.__enter__.return_value
    assert (given["mode"], given["dir"], given["settings"]["console"]) == (
        "offline",
        f"{laptop}/wandb",
        "off",
    )
    wandb.reporting.assert_called_once_with("false")
    run.log.assert_any_call({"tagger[2]/step": 4, "tagger[2]/train/loss": 0.25})
    run.summary.update.assert_called_once_with(SUMMARY.scores)


@pytest.fixture
def installed(laptop, monkeypatch):
    for name, value in trackers._SILENT.items():
        monkeypatch.setenv(name, value)
    return pytest.importorskip


def test_the_real_mlflow_holds_what_was_logged(installed, laptop, monkeypatch):
    mlflow, uri = installed("mlflow"), (laptop / "mlruns").as_uri()
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    run, client = trackers.to_mlflow(Mlflow(uri=uri), SUMMARY), mlflow.MlflowClient(uri)
    found = client.get_run(run)
    assert (found.info.status, found.info.run_name, len(found.data.params)) == ("FINISHED", "xl", 152)
    assert found.data.metrics["concepts.2/valid/f1"] == 0.5
    assert len(client.get_metric_history(run, "tagger.2/train/loss")) == 1200
    assert json.loads(next(laptop.rglob("sweep.json")).read_text())["trials"] == SUMMARY.trials
    assert set(found.data.tags) == {"mlflow.runName"}


def test_the_real_wandb_logs_offline(installed, laptop):
    installed("wandb")
    run = trackers.to_wandb(Wandb(**BOTH["wandb"]), SUMMARY)
    (log,) = (laptop / "wandb").glob(f"wandb/offline-run-*/run-{run}.wandb")
    assert all(name.encode() in log.read_bytes() for name in (*SUMMARY.scores, *SUMMARY.curves, "resnet18"))
    (table,) = (file for file in (log.parent / "files").rglob("*") if file.is_file())
    assert json.loads(table.read_text())["data"] == [[1, "[1]", 0.5, "done"], [0, 2, None, "failed"]]
