"""A gated model under `run --address`. The hub is a mock on loopback, and the cluster has no token."""

import json
import os
import subprocess
import sys
from hashlib import sha256
from pathlib import Path
from unittest import mock

import pytest

from raycap.corpus.phantoms import write_phantoms
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.job.execution.preflight import require_reachable_models
from raycap.pretrained import Source
from tests.buckets import Loopback
from tests.tiny_vlms import SIDE, tiny_vlm

TOKEN, COMMIT = "hf_only_the_driver_has_it", "a" * 40


class Hub(Loopback):
    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def answer(self, request):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, b"{}", {"X-Error-Code": "GatedRepo"}
        name, known = request.route.rpartition("/")[2], {"X-Repo-Commit": COMMIT}
        if request.route.startswith("/api/") and name != "additional_chat_templates":
            about = [] if "/tree/" in request.route else {"id": "someone/gated", "sha": COMMIT}
            return 200, json.dumps(about).encode(), {}
        if not (file := self.folder / name).is_file():
            return 404, b"{}", known | {"X-Error-Code": "EntryNotFound"}
        content = file.read_bytes()
        return 200, content, known | {"ETag": sha256(content).hexdigest()}


_ON_A_CLUSTER = """
import os, subprocess, sys
from raycap.engine.cluster.runtime import embedded_ray

command, own = sys.argv[3:], {"HF_TOKEN": sys.argv[1], "HF_HUB_CACHE": sys.argv[2]}
with embedded_ray(cpus=2):
    import ray

    address = ray.get_runtime_context().gcs_address
    sys.exit(subprocess.run([*command, "--address", address], env=os.environ | own).returncode)
"""


@pytest.mark.slow
def test_the_workers_get_the_drivers_token(tmp_path, tmp_path_factory):
    write_phantoms(tmp_path / "data", {"train": 2, "valid": 2, "test": 2})
    steps = {
        "pixels": {"use": "decode", "size": SIDE},
        "captions": {"use": "describe", "images": "pixels", "model": "someone/gated", "max_tokens": 4},
    }
    (tmp_path / "job.yaml").write_text(json.dumps({"format": 1, "device": "cpu", "steps": steps}))
    command = [sys.executable, "-m", "raycap", "run", "job.yaml", "--data", "data", "--out", "run"]
    with Hub(tiny_vlm("qwen3_vl", tmp_path_factory)).serving() as hub:
        nodes = {
            "HF_HOME": str(tmp_path / "node"),
            "HF_ENDPOINT": hub.url,
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }
        done = subprocess.run(
            [sys.executable, "-c", _ON_A_CLUSTER, TOKEN, tmp_path / "driver", *command],
            env=os.environ | nodes,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    assert list((tmp_path / "node").rglob("model.safetensors"))
    files = filter(Path.is_file, (tmp_path / "run").rglob("*"))
    assert not any(TOKEN.encode() in file.read_bytes() for file in files)


@pytest.mark.slow
def test_a_model_that_a_worker_cannot_get_stops_the_job_before_any_work(cluster, tmp_path):
    gone = mock.Mock(models={"model": Source(str(tmp_path / "gone"))}, parents=[])
    with pytest.raises(InputError, match=r"On the node .*gone is not there"):
        require_reachable_models({gone: Placement(1, 1, 0)})
