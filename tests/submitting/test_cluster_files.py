import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from typer.main import get_command

import raycap
from raycap.cli.main import app

ROOT = Path(__file__).parent.parent.parent
CLUSTER = ROOT / "cluster"


def read(name):
    return yaml.safe_load((CLUSTER / name).read_text())


def test_the_vm_file_meets_rays_schema_and_keeps_the_dashboard_on_loopback():
    config = read("aws.yaml")
    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(config, schema)
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    for line in (config["head_start_ray_commands"][-1], config["worker_start_ray_commands"][-1]):
        require_flags_of_ray_start(shlex.split(line)[2:])


def test_every_vm_has_a_role_and_the_workers_is_not_the_heads():
    config = read("aws.yaml")
    roles = {
        name: each["node_config"]["IamInstanceProfile"]
        for name, each in config["available_node_types"].items()
    }
    head = roles.pop(config["head_node_type"])
    assert roles
    assert all(role["Name"] and role != head for role in roles.values())


def test_every_vm_signs_in_to_the_images_own_registry_before_it_pulls():
    config = read("aws.yaml")
    (login,) = map(shlex.split, config["initialization_commands"])
    assert login[-2:] == ["--password-stdin", config["docker"]["image"].partition("/")[0]]
    assert login[login.index("--region") + 1] == config["provider"]["region"] == login[-1].split(".")[3]


def require_flags_of_ray_start(flags):
    from ray.scripts.scripts import start

    assert {flag.partition("=")[0] for flag in flags} <= {name for each in start.params for name in each.opts}


@pytest.mark.parametrize(
    "spec", [read("raycluster.yaml")["spec"], read("rayjob.yaml")["spec"]["rayClusterSpec"]]
)
def test_kuberays_clusters_scale_need_a_token_and_are_not_exposed(spec):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    config = _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "a", "namespace": "b"}, "spec": spec}
    )
    assert config["available_node_types"]["gpu"]["resources"]["GPU"] == 4
    assert (spec["authOptions"], spec["enableInTreeAutoscaling"]) == ({"mode": "token"}, True)
    assert spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert not spec["headGroupSpec"].get("enableIngress")
    assert f"ray=={spec['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        assert group["template"]["spec"]["containers"][0]["image"].endswith(f"raycap:{raycap.__version__}")


def test_the_rayjob_runs_a_job_that_the_image_holds():
    program, name, *arguments = shlex.split(read("rayjob.yaml")["spec"]["entrypoint"])
    job = get_command(app).commands[name].make_context(name, arguments).params["job"]
    assert program == "raycap"
    assert (ROOT / Path(job).relative_to("/opt/raycap")).is_file()


def test_the_image_has_the_cuda_that_torch_is_built_for():
    from importlib.metadata import requires

    if not (toolkit := next((line for line in requires("torch") if line.startswith("cuda-toolkit")), None)):
        pytest.skip("this torch is not built for CUDA")
    cuda = toolkit.partition("==")[2].rpartition(";")[0].rpartition(".")[0]
    assert f"FROM nvidia/cuda:{cuda}." in (CLUSTER / "Dockerfile").read_text()


@pytest.mark.skipif(not shutil.which("timeout"), reason="needs GNU coreutils")
def test_the_slurm_script_starts_each_node_once_and_ends_as_raycap_does(tmp_path):
    """Every program that it calls is a stand-in, and nothing starts."""
    programs = {
        "scontrol": "printf 'first\\nsecond\\nthird\\n'",
        "getent": "printf '127.0.1.1 STREAM\\n192.0.2.1 STREAM\\n192.0.2.1 DGRAM\\n'",
        "srun": 'echo "$RAY_AUTH_MODE $RAY_AUTH_TOKEN $*" >>started',
        "python": '[ "$1" = -c ] && echo a-token || until [ $(wc -l <started) -ge $4 ]; do :; done',
        "raycap": 'echo "$@"; exit 2',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "started").touch()
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "12345", "SLURM_CPUS_PER_TASK": "16"}
    done = subprocess.run(
        ["bash", CLUSTER / "slurm.sbatch", "run", "job.yaml"],
        cwd=tmp_path,
        env=env | {"SLURM_JOB_NODELIST": "all"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (2, "run job.yaml --address 192.0.2.1:22345\n")
    head, *workers = started = (tmp_path / "started").read_text().splitlines()
    assert all(part in head for part in ("--nodelist=first", "--head", "--dashboard-host=127.0.0.1"))
    assert [line.endswith("--address=192.0.2.1:22345") for line in workers] == [True, True]
    for line in started:
        assert line.startswith("token a-token ")
        assert line.count("a-token") == 1
        require_flags_of_ray_start(line.partition("ray start")[2].split())
