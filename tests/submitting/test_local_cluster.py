"""Real submissions to a head and worker nodes on loopback."""

import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import psutil
import pytest
import yaml

import raycap
from raycap.engine.cluster.jobs_api import JobsApi
from raycap.engine.cluster.local_cluster import local_cluster
from raycap.engine.cluster.local_node import require_known_ray
from raycap.errors import RaycapError
from raycap.job.spec.bundled import BUNDLED
from tests.direct import without_ray
from tests.engine.cluster.test_runtime import connections, on_loopback
from tests.s3 import serving_s3
from tests.submitting import guarded
from tests.submitting.conftest import as_json, invoke

SUBMISSIONS = ("concepts/submission.csv", "captions/submission.csv")


def processes_of(*pids):
    return [each for pid in pids for each in (psutil.Process(pid), *psutil.Process(pid).children(True))]


def running_commands(processes):
    """A finished job's workers may end at any moment."""
    commands = []
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            if each.is_running() and each.status() != psutil.STATUS_ZOMBIE:
                commands.append(each.cmdline())
    return commands


def holding(secret, *folders):
    files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
    return [file for file in files if secret.encode() in file.read_bytes()]


@pytest.mark.timeout(300)
def test_a_job_runs_with_a_secret_that_nothing_keeps(light_job, phantoms, tmp_path, monkeypatch):
    job = light_job | {"steps": light_job["steps"] | {"pixels": {"use": "decode", "size": 16}}}
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    (home := tmp_path / "home").mkdir()
    key, out = secrets.token_hex(16), tmp_path / "run"
    env = {"HOME": str(home), "PYTHONPATH": str(guarded.install(tmp_path / "site"))}

    with local_cluster(workers=1, env=env) as cluster:
        token = cluster.env["RAY_AUTH_TOKEN"]
        monkeypatch.setenv("RAY_API_SERVER_ADDRESS", cluster.url)
        monkeypatch.setenv("RAY_AUTH_TOKEN", "another")
        assert "refuses the token" in as_json("status", status=2)["error"]
        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
        # The nodes have started without it, and the worker that decodes cannot read an image without it.
        monkeypatch.setenv(guarded.VARIABLE, key)
        options = ("--data", f"guarded://{phantoms}", "--out", out, "--secret", guarded.VARIABLE)
        result = invoke("submit", file, *options, "--wait", "--json")
        outcome = json.loads(result.stdout)
        assert "pixels: decode on 1 x 1 CPU" in result.stderr
        assert (outcome["exit_status"], outcome["rejects"]) == (0, 0)
        assert as_json("status", outcome["id"])["outcome"]["metrics"] == outcome["metrics"]

        api, processes = JobsApi(), processes_of(cluster.head.pid, cluster.workers[0].pid)
        commands = running_commands(processes)
        assert any("raylet" in " ".join(command) for command in commands)
        shown = json.dumps([result.output, api.jobs(), api.log(outcome["id"]), commands])
        for secret in (key, token):
            assert secret not in shown
            assert holding(secret, cluster.folder, out) == []
        sockets = [each for process in processes for each in connections(process)]
        assert len(sockets) > 10
        assert all(on_loopback(end) for each in sockets for end in (each.laddr, each.raddr) if end)
        loaded = (cluster.folder / "session_latest/logs/dashboard.log").read_text()
        assert "Loaded 0 dashboard head modules" in loaded, "the usage module is one of these"

    assert (running_commands(processes), cluster.folder.exists(), list(home.iterdir())) == ([], False, [])
    with without_ray():
        raycap.run(light_job, out=tmp_path / "local", progress=False)
    assert (out / SUBMISSIONS[0]).read_bytes() == (tmp_path / "local" / SUBMISSIONS[0]).read_bytes()


def test_it_refuses_a_ray_that_might_call_out(tmp_path):
    import ray
    from ray._private import services

    with mock.patch.object(services, "get_node_ip_address", return_value="127.0.0.1"):
        require_known_ray()
        with (
            mock.patch.object(services, "start_api_server", holding),
            pytest.raises(RaycapError, match="starts through start_ray_process"),
        ):
            require_known_ray()
        (tmp_path / "dashboard").mkdir()
        (tmp_path / "dashboard/new_head.py").write_text("get_cloud_from_metadata_requests()")
        with (
            mock.patch.object(ray, "__file__", str(tmp_path / "__init__.py")),
            pytest.raises(
                RaycapError, match=r"modules can be chosen; only the usage module calls out; a file"
            ),
        ):
            require_known_ray()


@pytest.mark.slow
def test_the_cluster_command_serves_refusals_sweeps_benchmarks_and_stops(light_job, laptop, monkeypatch):
    sweep = {"space": {"concepts.value": [0.4, 0.7]}, "maximize": "concepts.f1"}
    (laptop / "job.yaml").write_text(yaml.safe_dump(light_job | {"sweep": sweep}))
    command = [sys.executable, "-m", "raycap", "cluster", "--workers", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        try:
            started = json.loads(owner.stdout.readline())
            monkeypatch.setenv("RAY_API_SERVER_ADDRESS", started["url"])
            monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", started["token_file"])

            tagger = "steps.tagger={use: train_tagger, images: pixels, resources: {workers: 4, gpus: 1}}"
            too_large = ("--set", "steps.pixels={use: decode}", "--set", tagger)
            assert "needs 4 x 1 CPU + 1 GPU" in as_json("submit", "job.yaml", *too_large, status=2)["error"]

            monkeypatch.setenv("A_SECRET", "which the trials' workers fetch too")
            swept = as_json("submit", "job.yaml", "--sweep", "--secret", "A_SECRET", "--wait")
            assert swept["sweep"]["statuses"] == {"done": 2}

            job = invoke("submit", "job.yaml", "--set", "steps.pixels={use: decode}").stdout.strip()
            assert as_json("stop", job)["stopped"]
            assert "interrupted" in as_json("logs", job)["log"]

            assert as_json("submit", "thresholds", "--benchmark", "--wait")["ratio"] > 0
            nodes = processes_of(owner.pid)[1:]
        finally:
            owner.send_signal(signal.SIGKILL)
    psutil.wait_procs(nodes, timeout=30)
    assert (running_commands(nodes), os.path.exists(started["token_file"])) == ([], False)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_demo_submitted_with_everything_on_s3_gives_the_local_runs_predictions(tmp_path, monkeypatch):
    """RAYCAP_DEMO_RUN may name a run of `raycap demo` on one CPU, which saves making it here."""
    from fsspec.core import url_to_fs

    local = os.environ.get("RAYCAP_DEMO_RUN") or tmp_path / "local"
    if not os.path.exists(local):
        # The sums of floats, and so the weights, depend on the number of threads.
        steps = yaml.safe_load((BUNDLED / "demo.yaml").read_text())["steps"]
        one_cpu = [f"--set={name}.resources.cpus=1" for name, step in steps.items() if "resources" in step]
        subprocess.run([sys.executable, "-m", "raycap", "demo", "--out", local, *one_cpu], check=True)

    keys = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    with serving_s3(tmp_path / "s3") as s3:
        public = {name: value for name, value in s3.env.items() if name not in keys}
        with local_cluster(workers=2, env=public) as cluster:
            for name, value in (s3.env | {"RAY_AUTH_TOKEN": cluster.env["RAY_AUTH_TOKEN"]}).items():
                monkeypatch.setenv(name, value)
            fs, bucket = url_to_fs(s3.bucket, skip_instance_cache=True)
            fs.put(f"{local}/phantoms", f"{bucket}/phantoms", recursive=True)
            command = [
                sys.executable,
                "-m",
                "raycap",
                "submit",
                BUNDLED / "demo.yaml",
                "--address",
                cluster.url,
            ]
            command += ["--data", f"{s3.bucket}/phantoms", "--out", f"{s3.bucket}/run", "--wait", "--json"]
            done = subprocess.run([*command, *(f"--secret={name}" for name in keys)], stdout=subprocess.PIPE)
            assert done.returncode == 0, done.stdout
            assert holding(s3.env["AWS_SECRET_ACCESS_KEY"], cluster.folder) == []

        for name in SUBMISSIONS:
            with open(f"{local}/{name}", "rb") as expected:
                assert fs.cat_file(f"{bucket}/run/{name}") == expected.read()
        with open(f"{local}/metrics.json") as expected:
            assert json.loads(done.stdout)["metrics"]["test"] == json.load(expected)["test"]
        assert fs.size(f"{bucket}/run/report.html") > 0
