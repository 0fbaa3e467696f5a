"""Runs jobs whose corpus and results are in a bucket on loopback."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from unittest import mock

import fsspec

from raycap.store.folder import Folder

_TAGGER = {"backbone": "test_resnet", "pretrained": False, "size": 32, "train": {"epochs": 2}}
_TRAINING = {
    "pixels": {"use": "decode", "size": 32},
    "tagger": {"use": "train_tagger", "images": "pixels", "resources": {"workers": 1}, **_TAGGER},
    "scores": {"use": "tag", "model": "tagger", "images": "pixels", "compile": False},
    "concepts": {"use": "threshold", "scores": "scores"},
}


@contextmanager
def using(server):
    """Clients that are made meanwhile talk to this server, here and in the processes that this one starts."""
    with mock.patch.dict(os.environ, server.env), mock.patch.dict(fsspec.config.conf, server.options):
        client = fsspec.get_filesystem_class(server.bucket.partition(":")[0])
        client.clear_instance_cache()
        yield
        client.clear_instance_cache()


def copied(folder, address):
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        Folder(address).write(str(file.relative_to(folder)), file.read_bytes())
    return address


def trained(data, out):
    """By the command, on a Ray of its own, whose workers then know the server too."""
    with NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump({"format": 1, "device": "cpu", "steps": _TRAINING}, file)
        file.flush()
        command = [sys.executable, "-m", "raycap", "run", file.name, "--data", data, "--out", out]
        done = subprocess.run([*command, "--address", "local"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Folder(out).exists("report.html")
    return [Folder(out).read(name) for name in ("concepts/submission.csv", "metrics.json", "rejects.csv")]


def trains_as_on_disk(server, job, on_disk):
    assert trained(copied(job["data"], f"{server.bucket}/corpus"), f"{server.bucket}/trained") == on_disk
