"""A real S3 server for the tests: SeaweedFS, on loopback only."""

import fcntl
import json
import os
import random
import shutil
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import ClassVar
from unittest import mock
from urllib.parse import unquote

import pytest

from tests.buckets import Loopback

HOST = "127.0.0.1"
_HOME = Path(__file__).parent.parent / "build" / "seaweedfs"
_KEY, _SECRET = "raycap-test", "raycap-test-secret"
_START_SECONDS = 90


def find_weed():
    """`weed` from PATH, or else conda-forge's, which is installed once under build/."""
    if found := shutil.which("weed"):
        return found
    weed = _HOME / "bin" / "weed"
    _HOME.parent.mkdir(exist_ok=True)
    with open(_HOME.parent / "seaweedfs.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not weed.exists():
            if not shutil.which("micromamba"):
                pytest.skip("SeaweedFS's `weed` is not on PATH, and there is no micromamba to install it")
            command = ["micromamba", "create", "-qy", "-p", _HOME, "--override-channels", "-c", "conda-forge"]
            done = subprocess.run([*command, "seaweedfs"], capture_output=True, text=True, timeout=600)
            if not weed.exists():
                pytest.skip(f"micromamba could not install SeaweedFS: {done.stderr.strip()[-200:]}")
    return str(weed)


def _free_ports(count):
    """Below the range that the system hands to clients, so that they stay free while the server is down."""
    ports = []
    for port in random.SystemRandom().sample(range(20000, 32000), 1000):
        with suppress(OSError), socket.socket() as probe:
            probe.bind((HOST, port))
            ports.append(port)
        if len(ports) == count:
            break
    return ports


class Server:
    bucket = "s3://raycap"

    def __init__(self, folder):
        self.weed, self.folder, self.process = find_weed(), Path(folder), None
        names = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        self.ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.env = {
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.ports['s3.port']}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        user = {
            "name": "test",
            "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}],
            "actions": ["Admin"],
        }
        (self.folder / "users.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        """Returns once a file can be stored. It keeps its ports and its files from an earlier start."""
        flags = self.ports | {
            "ip": HOST,
            "ip.bind": HOST,
            "dir": "data",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "s3": "true",
            "s3.config": "users.json",
            "s3.iam": "false",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        # One volume at a time, where it would make seven.
        env = {"HOME": str(self.folder), "GOMAXPROCS": "2", "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with open(self.folder / "weed.log", "ab") as log:
            self.process = subprocess.Popen(
                [self.weed, "-logtostderr", "server", *(f"-{name}={value}" for name, value in flags.items())],
                cwd=self.folder,
                env=env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._await_writes()

    def _await_writes(self):
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session

        with mock.patch.dict(os.environ, self.env):
            patience = Config(retries={"total_max_attempts": 1}, read_timeout=5)
            client, name = Session().create_client("s3", config=patience), self.bucket.removeprefix("s3://")
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(BotoCoreError, ClientError):
                with suppress(ClientError):
                    client.create_bucket(Bucket=name)
                # After its very first write, SeaweedFS takes no other until it has been up for 15 seconds.
                for _ in range(2):
                    client.put_object(Bucket=name, Key=".ready", Body=bytes(4096))
                client.get_object(Bucket=name, Key=".ready")["Body"].read()
                client.close()
                return
            time.sleep(0.2)
        self.stop()
        raise RuntimeError(f"SeaweedFS did not start:\n{(self.folder / 'weed.log').read_text()[-2000:]}")

    def stop(self):
        """As a crash does, without warning to its clients."""
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None
            for port in self.ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    leftover.unlink()


@contextmanager
def serving_s3(folder):
    """Yields a running `Server`. Clients need its `env`."""
    pytest.importorskip("s3fs")
    server = Server(folder)
    try:
        server.start()
        yield server
    finally:
        server.stop()


class OnePrefix(Loopback):
    """Stands before a `Server`, and denies what AWS denies to a role whose rights are on `BUCKET/team/*`."""

    prefix = "team"
    bucket = f"{Server.bucket}/{prefix}"
    options: ClassVar = {}

    def __init__(self, server):
        super().__init__()
        self.server, self.env = server, server.env | {"AWS_ENDPOINT_URL": self.url}
        self.denied = []

    def answer(self, request):
        key = unquote(request.route).removeprefix("/raycap").removeprefix("/")
        listed = request.query.get("prefix", "") if "list-type" in request.query else ""
        if not (key or listed).startswith(f"{self.prefix}/"):
            self.denied.append((request.command, key or listed))
            return 403, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>", {}
        with closing(HTTPConnection(HOST, self.server.ports["s3.port"])) as inner:
            inner.request(request.command, request.path, request.body, dict(request.headers))
            reply = inner.getresponse()
            headers = {name: value for name, value in reply.getheaders() if name != "Transfer-Encoding"}
            return reply.status, reply.read(), headers
