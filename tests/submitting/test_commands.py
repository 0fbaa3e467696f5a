"""`submit`, `status`, `logs` and `stop` against a stand-in for the Jobs API."""

import json
import os
import socket
from pathlib import Path

import pytest
from cryptography.exceptions import InvalidTag

import raycap
from raycap.engine.cluster import job_secrets
from raycap.submitting import follow
from raycap.submitting.package import PACKAGE, Order, packed
from tests.submitting.conftest import as_json, invoke
from tests.submitting.server import TOKEN, event, serving_jobs

JOB = ("submit", "job.yaml", "--data", "s3://bucket/corpus", "--out", "s3://bucket/run")
ACCEPTED = ("RUNNING", None, event("accepted", True))
OUTCOME = {"out": "s3://bucket/run", "submissions": {"concepts": "s3://bucket/run/c.csv"}, "rejects": 0}


@pytest.fixture
def server(laptop, monkeypatch):
    monkeypatch.setattr(follow, "FIRST_POLL_SECONDS", 0)
    (laptop / "base.yaml").write_text("steps: {pixels: {use: decode, size: 32}}\nshard_size: 8")
    (laptop / "job.yaml").write_text("extends: base.yaml\nsweep: {space: {pixels.size: [8]}, maximize: a.f1}")
    with serving_jobs() as server:
        monkeypatch.setenv("RAY_API_SERVER_ADDRESS", server.url)
        monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
        yield server


def refusal(*arguments):
    return as_json(*arguments, status=2)["error"]


def test_it_ships_the_merged_job_and_the_package_and_nothing_else(server, laptop):
    (laptop / "corpus").mkdir()
    (laptop / "corpus/scan.png").write_bytes(os.urandom(2**20))
    with open(laptop / "weights.bin", "wb") as large:
        large.truncate(150 * 2**20)
    job = invoke(
        "submit", "job.yaml", "--data", "corpus", "--set", "pixels.size=48", "--sweep"
    ).stdout.strip()

    assert list(server.submitted) == [job]
    source = {file for file in PACKAGE.rglob("*") if file.is_file() and file.suffix != ".pyc"}
    assert set(server.files()) == {
        "order.json",
        *(file.relative_to(PACKAGE.parent).as_posix() for file in source),
    }
    order = server.order()
    assert (order["command"], order["job"]["shard_size"]) == ("sweep", 8)
    assert order["job"]["steps"] == {"pixels": {"use": "decode", "size": 48}}
    assert (order["job"]["data"], order["options"]["out"]) == (f"{laptop}/corpus", f"{laptop}/runs/job")
    assert order["paths"] == {f"{laptop}/corpus": "--data", str(laptop): "--out"}


def test_data_that_lies_in_the_package_stays_behind(tmp_path):
    for name in ("code/__init__.py", "code/notes.csv", "code/report.html", "code/runs/script.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    package = packed(Order("run", "job", {}), [tmp_path / "code"])
    assert b"code/__init__.py" in package
    assert not any(name in package for name in (b"notes", b"report", b"script"))


def test_the_files_of_steps_and_of_a_sweep_are_listed_for_the_cluster_to_look_for(server, laptop):
    (laptop / "more").mkdir()
    for name in ("scores.csv", "more/other.csv"):
        (laptop / name).touch()
    job = {
        "steps": {"scores": {"use": "import_scores", "files": ["scores.csv", "/only/on/the/cluster.csv"]}},
        "sweep": {"space": {"scores.files": [["more/other.csv"]]}, "maximize": "scores.f1"},
    }
    raycap.submit(job, data="s3://bucket/corpus", out="s3://bucket/run", command="sweep")
    assert server.order()["paths"] == {
        "scores.csv": "steps.scores",
        "more/other.csv": "sweep.space.scores.files",
    }
    assert server.order()["folder"] == str(laptop)


def test_a_bench_is_sent_with_the_arguments_that_it_takes(server, laptop):
    invoke("submit", "job.yaml", "--data", "s3://bucket/corpus", "--bench")
    order = server.order()
    assert (order["command"], order["options"]) == ("bench", {"out": str(laptop / "runs/job-bench")})


def test_a_prediction_is_sent_with_its_run_and_images(server):
    invoke("submit", "s3://bucket/run", "--predict", "s3://bucket/new", "--out", "s3://bucket/out")
    order = server.order()
    assert (order["command"], order["options"]) == ("predict", {"out": "s3://bucket/out", "overrides": {}})
    assert order["job"] == {"run": "s3://bucket/run", "images": ["s3://bucket/new"]}


def test_a_benchmark_takes_its_package_along(server):
    server.course = [ACCEPTED, ("SUCCEEDED", 0, event("outcome", {"benchmark": "thresholds", "ratio": 3.5}))]
    assert "ratio: 3.5" in invoke("submit", "thresholds", "--benchmark", "--set", "cpus=2", "--wait").stdout
    assert "benchmarks/tagging/thresholds.py" in server.files()
    assert server.order()["job"] == {"workers": 1, "cpus": 2, "gpus": 0}


def test_secrets_travel_only_sealed_to_the_drivers_key(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_very_secret")
    key, public = job_secrets.new_key()
    server.course = [("RUNNING", None, event("key", public)), ACCEPTED]
    shown = invoke(*JOB, "--secret", "HF_TOKEN", "--json").output

    parcel = server.packages[job_secrets.parcel_name(public)]
    assert job_secrets.unseal(parcel, key) == {"HF_TOKEN": "hf_very_secret"}
    with pytest.raises(InvalidTag):
        job_secrets.unseal(parcel, job_secrets.new_key()[0])
    sent = [
        shown.encode(),
        *server.files().values(),
        *(path.encode() + body for _, path, _, body in server.requests),
    ]
    assert not any(secret in each for each in sent for secret in (b"hf_very_secret", TOKEN.encode()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*JOB, "--secret", "HF_TOKEN=hunter2"), "give only its name"),
        ((*JOB, "--secret", "hunter2"), "give only its name"),
        ((*JOB, "--out", "s3://key:hunter2/more@bucket/run"), "--out: Ray stores the job"),
        ((*JOB, "--data", "https://127.0.0.1/corpus?signature=hunter2"), "--data: Ray stores the job"),
        ((*JOB, "--address", "http://me:hunter2@127.0.0.1:1"), "no password"),
        ((*JOB, "--address", "ray://127.0.0.1:10001"), "the address of Ray's dashboard"),
        ((*JOB, "--address", "auto"), "the address of Ray's dashboard"),
        ((*JOB, "--address", "127.0.0.1:port"), "the address of Ray's dashboard"),
        ((*JOB, "--set", "pixels.sise=3"), "Did you mean 'size'"),
        ((*JOB, "--sweep", "--set", "sweep=null"), "no `sweep` block"),
        ((*JOB, "--sweep", "--benchmark"), "not both"),
        (("submit", "run", "--predict", "new"), "A prediction needs --out"),
        (JOB[:2], "names no corpus"),
        (("submit", "treshold", "--benchmark"), "Did you mean 'thresholds'"),
        (("submit", "thresholds", "--benchmark", "--set", "gpus=4"), "takes cpus=N"),
        (("status", "--wait"), "needs a job's ID"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(server, arguments, message):
    error = refusal(*arguments)
    assert message in error
    assert "hunter2" not in error
    assert server.requests == []


def test_a_wrong_address_is_told(server, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "Cannot reach" in refusal(*JOB, "--address", f"127.0.0.1:{unused.getsockname()[1]}")
    for answer in (
        (200, "a web page", {}),
        (404, {}, {}),
        (302, "", {"Location": f"{server.url}/on"}),
    ):
        server.instead = answer
        assert "is not Ray's Jobs API" in refusal(*JOB)
    assert [request[:3] for request in server.requests] == [("GET", "/api/version", None)] * 3
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS")
    assert "Give --address" in refusal("status")


def test_a_wrong_token_is_told_and_never_shown(server, laptop, monkeypatch):
    for token, message in (
        ("hunter2", "refuses the token from RAY_AUTH_TOKEN"),
        ("hunter2\n2", "odd characters"),
    ):
        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
        assert message in (error := refusal(*JOB))
        assert "hunter2" not in error
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    assert "needs a token" in refusal("status")

    (laptop / ".ray").mkdir()
    (laptop / ".ray/auth_token").write_text(f"{TOKEN}\n")
    assert as_json("status")["jobs"] == []
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", "hunter2")
    assert refusal("status") == "RAY_AUTH_TOKEN_PATH names no file."
    Path("hunter2").write_text("another")
    assert "refuses the token from the file" in refusal("status")
    assert server.packages == {}


def test_a_cluster_that_asks_for_no_token_gets_none_and_a_warning(server):
    server.token = None
    assert "asks for no token" in invoke(*JOB).stderr
    assert {request[2] for request in server.requests} == {None}


@pytest.mark.parametrize("version", ["2.40.0", "3.1.0", "nightly"])
def test_a_ray_that_raycap_cannot_use_is_told(server, version):
    server.version = version
    assert f"it has ray {version}, and raycap needs ray" in refusal(*JOB)
    assert server.packages == {}


def test_wait_streams_each_line_once_through_an_outage(server):
    last = event("outcome", OUTCOME)
    server.course = [
        ("PENDING", None, ""),
        ACCEPTED,
        ("RUNNING", None, "pixels: 8/16\npixels: do"),
        None,
        None,
        ("RUNNING", None, f"ne\n{last[:8]}"),
        ("RUNNING", None, last[8:30]),
        ("SUCCEEDED", 0, last[30:]),
    ]
    result = invoke(*JOB, "--wait", "--json")
    assert result.stderr == "pixels: 8/16\npixels: done\n"
    assert json.loads(result.stdout).items() >= (OUTCOME | {"status": "SUCCEEDED", "exit_status": 0}).items()


@pytest.mark.parametrize(
    ("course", "options", "status", "message"),
    [
        ([("FAILED", 2, event("error", "The job does not fit."))], [], 2, "does not fit"),
        ([("FAILED", 127, "python: not found\n")], [], 1, "Exit code 127\n"),
        ([ACCEPTED, ("FAILED", 2, event("error", "Too many rejects."))], ["--wait"], 2, "Too many rejects"),
        ([ACCEPTED, ("FAILED", 1, event("error", "The loss is NaN."))], ["--wait"], 1, "NaN"),
        ([ACCEPTED, ("FAILED", -9, "")], ["--wait"], 1, "Exit code -9"),
        ([ACCEPTED, ("STOPPED", None, "")], ["--wait"], 1, "was stopped"),
    ],
)
def test_a_jobs_failure_is_the_commands(server, course, options, status, message):
    server.course = list(course)
    error = as_json(*JOB, *options, status=status)["error"]
    assert message in error
    assert next(iter(server.submitted)) in error


def test_a_dry_run_that_cannot_run_shows_its_plan(server):
    plan = {"cluster": "2 CPUs", "runnable": False, "steps": []}
    server.course = [ACCEPTED, ("FAILED", 2, event("outcome", plan))]
    assert "cannot run" in invoke(*JOB, "--dry-run", status=2).stdout


def test_a_lost_connection_leaves_the_job_running(server, monkeypatch):
    monkeypatch.setattr(follow, "PATIENCE_SECONDS", 0)
    server.course = [ACCEPTED, None]
    assert "The job is not stopped" in as_json(*JOB, "--wait", status=1)["error"]


@pytest.mark.parametrize(("course", "stopped"), [([("PENDING", None, "")], True), ([ACCEPTED], False)])
def test_ctrl_c_stops_a_job_only_before_it_is_accepted(server, monkeypatch, course, stopped):
    def interrupt(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(follow, "sleep", interrupt)
    server.course = list(course)
    assert "Interrupted" in as_json(*JOB, "--wait", status=1)["error"]
    assert any(path.endswith("/stop") for _, path, _, _ in server.requests) == stopped


def test_status_logs_and_stop(server):
    server.course = [ACCEPTED, ("RUNNING", None, "pixels: 8/16\n")]
    job = as_json(*JOB)["id"]
    assert invoke("logs", job).stdout == as_json("logs", job)["log"] == "pixels: 8/16\n"
    (listed,) = as_json("status")["jobs"]
    assert (listed["id"], listed["status"], listed["out"]) == (job, "RUNNING", "s3://bucket/run")
    assert job in invoke("status").stdout
    assert "status: RUNNING" in invoke("status", job).stdout

    assert as_json("stop", job).items() >= {"stopped": True, "status": "STOPPED"}.items()
    assert "had ended already" in invoke("stop", job).stdout
    assert "was stopped" in as_json("status", job, "--wait", status=1)["error"]
    for command in ("status", "logs", "stop"):
        assert "has no job a/b" in refusal(command, "a/b")


def test_following_a_log_ends_with_the_jobs_error(server):
    server.course = [ACCEPTED, ("RUNNING", None, "one\n"), ("FAILED", 1, "two\n" + event("error", "NaN."))]
    job = as_json(*JOB)["id"]
    assert invoke("logs", job, "--follow").stdout == "one\ntwo\nError: NaN.\n"
    assert as_json("status", job)["error"] == "NaN."


def test_waiting_leaves_out_rays_own_lines_and_the_log_keeps_them(server):
    rays = (
        "2027-01-03 02:00:01,123\tINFO job_manager.py:587 -- Runtime env is setting up.\n"
        "\x1b[36m(Trial pid=7)\x1b[0m Loading weights\n"
    )
    server.course = [ACCEPTED, ("RUNNING", None, f"pixels: done\n{rays}sweep: 1/2\n"), ("SUCCEEDED", 0, "")]
    assert invoke(*JOB, "--wait", "--json").stderr.endswith("pixels: done\nsweep: 1/2\n")
    assert rays in as_json("logs", *server.submitted)["log"]


def test_status_shows_a_running_sweeps_latest_standings(server):
    about = {"maximize": "a.f1", "split": "valid", "trials": 9}
    first, later = (
        about | {"finished": count, "best": [{"values": {"pixels.size": size}, "score": size / 100}]}
        for count, size in ((1, 16), (2, 48))
    )
    server.course = [ACCEPTED, ("RUNNING", None, event("sweep", first) + event("sweep", later))]
    job = invoke(*JOB, "--sweep").stdout.strip()
    shown = invoke("status", job).stdout
    assert ("2 of 9 finished" in shown, "0.48" in shown, "0.16" in shown) == (True, True, False)
    assert as_json("status", job)["sweep"] == later
