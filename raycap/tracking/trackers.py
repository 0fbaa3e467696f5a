"""Hands a run's summary to MLflow or W&B, with all that they would collect by themselves turned off."""

import json
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from raycap.environment import variables
from raycap.job.spec.schema import Mlflow, Wandb

Curve = list[tuple[int, float]]

_SILENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}
# MLflow's own defaults would hold a finished run up for minutes where its server is down.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
_MLFLOW_PARAMS, _MLFLOW_METRICS, _MLFLOW_TEXT = 100, 1000, 6000
_WANDB_SECONDS = 60


@dataclass(frozen=True)
class Summary:
    """All that a tracker gets."""

    name: str
    settings: dict[str, Any]
    scores: dict[str, float]
    curves: dict[str, Curve]
    trials: list[dict[str, Any]]
    """A sweep's, best first."""


def to_mlflow(settings: Mlflow, summary: Summary) -> str:
    with variables(_IMPATIENT | dict(os.environ) | _SILENT):
        mlflow, entities = import_module("mlflow"), import_module("mlflow.entities")
        client, now = mlflow.MlflowClient(settings.uri), int(time.time() * 1000)
        found = client.get_experiment_by_name(settings.experiment)
        experiment = found.experiment_id if found else client.create_experiment(settings.experiment)
        run = str(client.create_run(experiment, run_name=summary.name).info.run_id)
        params = [
            entities.Param(
                _mlflow_name(name), (value if isinstance(value, str) else json.dumps(value))[:_MLFLOW_TEXT]
            )
            for name, value in summary.settings.items()
        ]
        curves = summary.curves | {name: [(0, value)] for name, value in summary.scores.items()}
        curves["sweep/score"] = sorted(
            (each["trial"], each["score"]) for each in summary.trials if each["score"] is not None
        )
        metrics = [
            entities.Metric(_mlflow_name(name), value, now, step)
            for name, curve in curves.items()
            for step, value in curve
        ]
        try:
            for start in range(0, len(params), _MLFLOW_PARAMS):
                client.log_batch(run, params=params[start : start + _MLFLOW_PARAMS])
            for start in range(0, len(metrics), _MLFLOW_METRICS):
                client.log_batch(run, metrics=metrics[start : start + _MLFLOW_METRICS])
            if summary.trials:
                client.log_dict(run, {"trials": summary.trials}, "sweep.json")
        except Exception:
            with suppress(Exception):
                client.set_terminated(run, "FAILED")
            raise
        client.set_terminated(run)
        return run


def _mlflow_name(name: str) -> str:
    """MLflow takes no brackets, so the member `tagger[2]` is `tagger.2`."""
    return re.sub(r"[^\w./ -]", "_", re.sub(r"\[(\d+)\]", r".\1", name))


def to_wandb(settings: Wandb, summary: Summary) -> str:
    with TemporaryDirectory() as scratch:
        folder = Path(settings.offline or scratch).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        own = {f"WANDB_{kind}_DIR": str(folder) for kind in ("CACHE", "DATA")}
        with variables(_SILENT | own):
            wandb = import_module("wandb")
            try:
                return _log_wandb(wandb, settings, summary, folder)
            finally:
                wandb.teardown()


def _log_wandb(wandb: Any, settings: Wandb, summary: Summary, folder: Path) -> str:
    quiet = wandb.Settings(
        **({"base_url": settings.url} if settings.url else {}),
        console="off",
        silent=True,
        host="raycap",
        disable_git=True,
        disable_code=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
        login_timeout=_WANDB_SECONDS,
        init_timeout=_WANDB_SECONDS,
        finish_timeout=_WANDB_SECONDS,
        finish_timeout_raises=True,
    )
    with wandb.init(
        project=settings.project,
        entity=settings.entity,
        name=summary.name,
        config=summary.settings,
        dir=str(folder),
        mode="offline" if settings.offline else "online",
        settings=quiet,
    ) as run:
        for name, curve in summary.curves.items():
            # Each step that trains counts its own optimizer steps.
            axis = f"{name.partition('/')[0]}/step"
            run.define_metric(name, step_metric=axis)
            for step, value in curve:
                run.log({axis: step, name: value})
        if summary.trials:
            rows = [
                [json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in trial.values()]
                for trial in summary.trials
            ]
            run.log({"sweep/trials": wandb.Table(list(summary.trials[0]), rows, allow_mixed_types=True)})
        run.summary.update(summary.scores)
        return str(run.id)


TRACKERS: dict[str, Callable[[Any, Summary], str]] = {"mlflow": to_mlflow, "wandb": to_wandb}
"""By the field of `tracking` that turns each on."""
