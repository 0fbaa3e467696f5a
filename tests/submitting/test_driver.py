"""What the driver checks on the cluster, without one."""

import json
import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import fsspec
import pytest

import raycap
from raycap.engine.cluster import remote_calls
from raycap.engine.resources import Cluster, Limits, Machine, NodeType
from raycap.errors import InputError
from raycap.submitting import driver, preflight
from raycap.submitting.package import Order, requirements, split_log
from raycap.submitting.submit import job_order, prediction_order
from tests.predicting.trained import submitted_rows

PIXELS = {"use": "decode", "size": 16, "resources": {"workers": 1}}
TAGGER = {
    "use": "train_tagger",
    "images": "pixels",
    "pretrained": False,
    "resources": {"workers": 4, "gpus": 1},
}


@pytest.fixture
def head(laptop, monkeypatch):
    """One machine with one CPU."""
    nodes = mock.Mock(return_value=Cluster((Machine(1, 0),)))
    monkeypatch.setattr(preflight, "joined_cluster", nodes)
    monkeypatch.setattr(remote_calls, "other_hosts", dict)
    return nodes


order_of = partial(job_order, "run")


@pytest.mark.parametrize(
    ("gone", "setting"), [("corpus", "--data"), ("results", "--out"), ("own.csv", "steps.scores")]
)
def test_a_path_that_only_the_laptop_has_is_told(head, laptop, light_job, gone, setting):
    (laptop / "corpus").symlink_to(light_job["data"])
    (laptop / "results").mkdir()
    (laptop / "own.csv").touch()
    order = order_of(light_job, data="corpus", out="results/new/run", overrides={"scores.files": ["own.csv"]})
    preflight.require_runnable(order)
    assert list((laptop / "results/new/run").iterdir()) == []
    (laptop / gone).rename(laptop / "elsewhere")
    with pytest.raises(InputError, match=f"{setting}: {laptop / gone} is on the submitting machine, and not"):
        preflight.require_runnable(order)


def test_a_folder_that_the_nodes_do_not_share_is_told(head, laptop, light_job, monkeypatch):
    def on_a_node_with_its_own_disk(ask):
        (laptop / "run").rename(laptop / "the heads")
        (laptop / "run").mkdir()
        answer = ask()
        shutil.copytree(laptop / "the heads", laptop / "run", dirs_exist_ok=True)
        return {"192.0.2.7": answer}

    monkeypatch.setattr(remote_calls, "on_other_hosts", on_a_node_with_its_own_disk)
    with pytest.raises(
        InputError, match=f"--out: the node 192.0.2.7 does not share {laptop}/run with the head"
    ):
        preflight.require_runnable(order_of(light_job, out="run"))


@pytest.mark.parametrize(
    ("refused", "setting"), [("pipe_file", "--out"), ("cat_file", "--out"), ("ls", "--data")]
)
def test_remote_storage_that_only_the_head_may_use_is_told(head, light_job, monkeypatch, refused, setting):
    memory = fsspec.filesystem("memory")
    places = {"--data": f"memory://{refused}/corpus", "--out": f"memory://{refused}/run"}
    memory.pipe_file(f"{places['--data']}/train_captions.csv", b"ID,Caption")
    # A file system that is not asynchronous is written through `open`.
    method = "_open" if refused == "pipe_file" else refused
    allowed = getattr(type(memory), method)

    def without_a_role(self, path, *arguments, **options):
        if places[setting].rpartition("/")[2] in path:
            raise PermissionError("Access Denied")
        return allowed(self, path, *arguments, **options)

    def on_a_worker(ask):
        with mock.patch.object(type(memory), method, without_a_role):
            return {"192.0.2.7": ask()}

    order = order_of(light_job, data=places["--data"], out=places["--out"])
    monkeypatch.setattr(remote_calls, "on_other_hosts", lambda ask: {"192.0.2.7": ask()})
    preflight.require_runnable(order)
    monkeypatch.setattr(remote_calls, "on_other_hosts", on_a_worker)
    with pytest.raises(InputError, match=f"{setting}: the node 192.0.2.7 cannot use .*Access Denied.*a role"):
        preflight.require_runnable(order)
    assert memory.find(places["--out"]) == []


def test_other_machines_answer_and_a_dead_one_is_left_out(cluster, monkeypatch):
    import ray

    assert remote_calls.other_hosts() == {}
    nodes = {"here": ray.get_runtime_context().get_node_id(), "gone": ray.NodeID.from_random().hex()}
    monkeypatch.setattr(remote_calls, "other_hosts", lambda: nodes)
    assert remote_calls.on_other_hosts(lambda: 7) == {"here": 7}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "/nowhere/at/all"}, "--data: the cluster finds nothing at /nowhere/at/all"),
        ({"data": "unheard://of"}, "--data, on the cluster: Cannot open unheard://of"),
        ({"store": "/dev/null/store"}, "--store: the cluster cannot use /dev/null/store"),
        ({"out": "/dev/null/run"}, "--out: the cluster cannot use /dev/null/run"),
    ],
)
def test_a_place_that_the_cluster_cannot_use_is_told(head, light_job, options, message):
    with pytest.raises(InputError, match=message):
        preflight.require_runnable(order_of(light_job, **options))


def test_only_gpus_that_can_never_come_are_refused(head, light_job):
    order = order_of(light_job | {"steps": {"pixels": PIXELS, "tagger": TAGGER}})
    head.return_value = Cluster.of([Machine(0, 0)], Limits(Machine(0, 0), (NodeType(Machine(8, 1), 4),)))
    preflight.require_runnable(order)
    head.return_value = Cluster.of([Machine(0, 0)], Limits(Machine(0, 0), (NodeType(Machine(8, 1), 3),)))
    with pytest.raises(
        InputError, match=r"tagger: needs 4 x 4 CPU \+ 1 GPU, and the cluster has 24 CPUs and 3 GPUs"
    ):
        preflight.require_runnable(order)


def test_a_stored_step_needs_no_room(head, light_job, direct):
    job = light_job | {"steps": {"pixels": PIXELS}}
    raycap.run(job, out="run", progress=False)
    head.return_value = Cluster((Machine(0, 0),))
    preflight.require_runnable(order_of(job, out="run"))
    with pytest.raises(InputError, match="pixels: needs 1 x 1 CPU"):
        preflight.require_runnable(order_of(job, out="run", overrides={"pixels.size": 24}))


def test_each_package_that_is_missing_or_too_old_is_named(monkeypatch):
    order = Order("run", "job", {}, requires=requirements())
    driver.require_versions(order)
    wanting = ["numpy>=99", "not-installed-here>=1", "neither-is-this; sys_platform == 'plan9'"]
    with pytest.raises(InputError) as refusal:
        driver.require_versions(replace(order, requires=wanting))
    numpy, missing = str(refusal.value).splitlines()[1:-1]
    assert numpy.endswith("and raycap needs numpy>=99")
    assert "it has no not-installed-here" in missing
    monkeypatch.setattr(driver, "OLDEST_PYTHON", (4, 0))
    with pytest.raises(InputError, match=f"it has Python 3.{sys.version_info.minor}, and raycap needs 4.0"):
        driver.require_versions(order)


@pytest.mark.parametrize(("kind", "status"), [(InputError, 2), (raycap.RaycapError, 1), (KeyError, 1)])
def test_a_failure_keeps_its_status_and_loses_the_secret_that_it_quotes(monkeypatch, capfd, kind, status):
    @contextmanager
    def joined(order, secrets):
        secrets["KEY"] = "hunter2"
        yield

    monkeypatch.setattr(driver, "_joined", joined)
    monkeypatch.setattr(driver, "read_order", lambda: Order("run", "job", {}))
    monkeypatch.setitem(
        driver.COMMANDS, "run", lambda order: mock.Mock(side_effect=kind("hunter2 is refused"))
    )
    assert driver.main() == status
    shown = capfd.readouterr()
    assert "$KEY is refused" in split_log(shown.out)[1]["error"]
    assert "hunter2" not in json.dumps(list(shown))


def test_a_prediction_is_checked_and_made_on_the_cluster(
    head, laptop, trained, new_files, monkeypatch, direct
):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    shutil.copy(new_files[0], laptop)
    order = prediction_order(str(trained[0]), [new_files[0].name], "new", {"device": "cpu"})
    work = driver.COMMANDS["predict"](Order(**json.loads(json.dumps(vars(order)))))
    assert work()["images"] == 1
    assert submitted_rows(laptop / "new").items() <= submitted_rows(trained[0]).items()
    (laptop / new_files[0].name).unlink()
    with pytest.raises(InputError, match=r"--predict: .* is on the submitting machine, and not"):
        preflight.require_predictable(order)
