import subprocess
import sys
from unittest import mock

import pytest
import yaml

from raycap.engine.cluster import autoscaling
from raycap.engine.cluster.autoscaling import limits_of
from raycap.engine.resources import Cluster, Limits, Machine, NodeType, Placement, Resources
from raycap.errors import InputError
from tests.submitting.test_cluster_files import CLUSTER, read

HEAD, CPU, GPU = Machine(0, 0), Machine(16, 0), Machine(16, 4)


def small(limits):
    return Cluster.of([HEAD], limits)


@pytest.mark.parametrize("file", ["raycluster.yaml", "aws.yaml"])
def test_a_lone_head_is_judged_by_what_it_may_grow_to(file):
    cluster = small(limits_of(read(file)))
    cpus = {"aws.yaml": 4, "raycluster.yaml": 2}[file]  # Half of a node's are left to other steps.
    assert cluster.place("training", Resources(workers=8)) == Placement(8, cpus, 1)
    assert cluster.place("inference", Resources(gpus=0.5)) == Placement(16, 1, 0.5)
    assert cluster.place("tasks", Resources()) == Placement(64, 1, 0), "and no GPU node is started to decode"
    assert cluster.place("tasks", Resources(workers=90)).workers == 90
    with pytest.raises(InputError, match="8 GPUs on 7 nodes once it has scaled up"):
        cluster.place("training", Resources(workers=9))


def test_the_limit_on_all_nodes_goes_to_those_that_suit_the_step():
    cluster = small(Limits(HEAD, (NodeType(Machine(64, 0), 5), NodeType(GPU, 5)), most=2))
    assert cluster.place("training", Resources()).workers == 8
    assert cluster.place("tasks", Resources(workers=128)).workers == 128
    for work, workers in (("training", 9), ("tasks", 129)):
        with pytest.raises(InputError):
            cluster.place(work, Resources(workers=workers))


def test_a_group_without_a_limit_takes_any_request_and_is_not_filled_unasked():
    resource = read("raycluster.yaml")
    del resource["spec"]["workerGroupSpecs"][1]["maxReplicas"]
    limits = limits_of(resource)
    assert small(limits).place("training", Resources()).workers == 4
    assert Cluster.of([HEAD, GPU, GPU, GPU], limits).place("training", Resources()).workers == 12
    beside = small(limits).without(Placement(4, 1, 1))
    assert beside.place("training", Resources(workers=5000), "cuda").workers == 5000
    with pytest.raises(InputError, match="more on demand"):
        small(limits).place("training", Resources(cpus=17))


def test_what_cannot_start_does_not_count():
    resource = read("raycluster.yaml")
    resource["spec"]["workerGroupSpecs"][1]["suspend"] = True
    assert limits_of(resource).types == (NodeType(CPU, 4),)
    resource["spec"]["enableInTreeAutoscaling"] = False
    assert limits_of(resource) is None


def test_nodes_that_were_joined_by_hand_count():
    cluster = Cluster.of([HEAD, GPU], Limits(HEAD, (NodeType(CPU, 4),)))
    assert cluster.place("training", Resources()) == Placement(4, 2, 1)


def test_the_launchers_file_is_that_of_this_clusters_autoscaler():
    flags = ["--gcs-address=127.0.0.1:1", f"--autoscaling-config={CLUSTER / 'aws.yaml'}"]
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True); input()", *flags], stdin=-1, stdout=-1
    ) as monitor:
        monitor.stdout.readline()
        assert autoscaling._of_launcher("127.0.0.1:1") == limits_of(read("aws.yaml"))
        assert autoscaling._of_launcher("127.0.0.1:2") is None
        monitor.communicate(b"\n")


def test_a_head_pod_reads_its_raycluster_and_another_pod_goes_without(tmp_path, monkeypatch):
    from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient
    from requests import HTTPError

    (tmp_path / "namespace").write_text("radiology")
    monkeypatch.setattr(autoscaling, "_NAMESPACE", tmp_path / "namespace")
    monkeypatch.setenv("RAY_CLUSTER_NAME", "raycap")
    answers = [read("raycluster.yaml"), HTTPError("403")]
    with mock.patch.object(KubernetesHttpApiClient, "get", side_effect=answers) as get:
        assert autoscaling._of_kuberay() == Limits(HEAD, (NodeType(CPU, 4), NodeType(GPU, 2)))
        assert autoscaling._of_kuberay() is None
    get.assert_called_with("rayclusters/raycap")


def test_a_platforms_report_is_read():
    from ray._private.state import state
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    groups = [{"resources": {"CPU": 16, "GPU": 4}, "max_count": count} for count in (-1, 0, 3)]
    with mock.patch.object(
        state, "get_cluster_config", return_value=ClusterConfig(node_group_configs=groups)
    ):
        assert autoscaling._reported().types == (NodeType(GPU, sys.maxsize), NodeType(GPU, 3))


@pytest.mark.parametrize("text", ["[", "a list", yaml.safe_dump({"head_node_type": "head"})])
def test_another_kind_of_file_is_told(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match="neither a RayCluster"):
        autoscaling._of_file(str(tmp_path / "config.yaml"))


def test_a_joined_driver_and_its_workers_see_the_limits(cluster, monkeypatch):
    import ray

    from raycap.engine.cluster.runtime import joined_cluster

    monkeypatch.setenv(autoscaling.CONFIG_VARIABLE, str(CLUSTER / "aws.yaml"))
    assert joined_cluster().limits is None, "an embedded Ray has no autoscaler"
    code = "import ray, sys\nfrom raycap.engine.cluster.runtime import joined_cluster, joined_ray\n"
    code += (
        "with joined_ray(sys.argv[1]): print(joined_cluster(), ray.get(ray.remote(joined_cluster).remote()))"
    )
    joined = subprocess.run(
        [sys.executable, "-c", code, ray.get_runtime_context().gcs_address], capture_output=True, text=True
    )
    assert joined.stdout.count("160 CPUs and 8 GPUs on 7 nodes") == 2, joined.stderr
