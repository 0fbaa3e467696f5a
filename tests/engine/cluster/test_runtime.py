import ipaddress
import os
import socket
import subprocess
import sys
from tempfile import TemporaryDirectory

import psutil
import pytest

from raycap.engine.resources import Placement
from raycap.errors import InputError


def sockets_of_ray():
    return [each for process in psutil.Process().children(recursive=True) for each in connections(process)]


def connections(process):
    try:
        return process.net_connections("inet")
    except psutil.Error:
        return []


def on_loopback(address):
    host = ipaddress.ip_address(address.ip)
    return (getattr(host, "ipv4_mapped", None) or host).is_loopback


def test_embedded_ray_and_its_training_workers_stay_on_loopback(cluster, tmp_path):
    from raycap.engine.train import train_on_workers

    seen = []

    def work(post):
        import time

        while not (tmp_path / "seen").exists():
            post("ready")
            time.sleep(0.1)

    def watch(news):
        if news and not seen:
            seen.extend(sockets_of_ray())
            (tmp_path / "seen").touch()

    train_on_workers(work, Placement(2, 1, 0), str(tmp_path), 0, watch)
    assert len(seen) > 10
    assert [
        each for each in seen if not all(on_loopback(end) for end in (each.laddr, each.raddr) if end)
    ] == []


def test_the_server_that_asks_which_cloud_this_is_never_starts(cluster):
    commands = [" ".join(each.cmdline()) for each in psutil.Process().children() if each.status() != "zombie"]
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)


def test_another_process_joins_by_address(cluster):
    import ray

    code = "import sys\nfrom raycap.engine.cluster.runtime import Runtime\n"
    code += "with Runtime(sys.argv[1]) as runtime: print(runtime.cluster)"
    address = ray.get_runtime_context().gcs_address
    joined = subprocess.run(
        [sys.executable, "-c", code, address], env=os.environ, capture_output=True, text=True
    )
    assert "2 CPUs and 1 GPUs on 1 node" in joined.stdout


def test_a_dead_address_is_told_at_once():
    from raycap.engine.cluster.runtime import joined_ray

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with (
            pytest.raises(InputError, match="Cannot join"),
            joined_ray(f"127.0.0.1:{unused.getsockname()[1]}"),
        ):
            pass


def test_an_embedded_ray_leaves_nothing_in_the_temporary_folder():
    code = "import ray\nfrom raycap.engine.cluster.runtime import embedded_ray\n"
    code += "with embedded_ray(cpus=1): ray.get(ray.put(1))"
    # Not under pytest's own folder, whose path is too long for Ray's sockets.
    with TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"RAY_TMPDIR": folder}, check=True)
        assert os.listdir(f"{folder}/ray") == []
