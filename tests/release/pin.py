"""Records a release for the tests beside this file. Run it in a checkout of that release:

    python -m tests.release.pin tests/release/COMMIT

That folder must hold `job.yaml`, which writes every kind of stored file, and `api.txt`, the public names.
"""

import json
import os
import shutil
import sys
import tarfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
import yaml

import raycap
from raycap.corpus.phantoms import write_phantoms
from raycap.corpus.tables.labels import read_captions
from raycap.training.loop import Loop
from tests.chat.server import Raw, serving
from tests.direct import without_ray
from tests.metrics.checkpoints import encoder
from tests.release import surface
from tests.tiny_models import save_t5

ROOT = Path("/tmp/raycap-release")
"""Runs record their places in full. The tests put their own folder in place of this one."""


def write_inputs():
    write_phantoms(ROOT / "corpus", {"train": 24, "valid": 8, "test": 6})
    write_phantoms(ROOT / "new", {"images": 5}, seed=1)
    (ROOT / "corpus/train/phantom_train_3.png").write_bytes(b"")
    texts = list(read_captions(ROOT / "corpus/train_captions.csv").values())
    torch.manual_seed(0)
    save_t5(ROOT / "t5", texts)
    encoder("roberta", ROOT / "text", texts)


def write_runs(job):
    with serving() as server, mock.patch.dict("raycap.tracking.trackers.TRACKERS", mlflow=lambda *_: "run-1"):
        server.answer = lambda call: Raw(400) if call.body["model"] == "refusing" else "A lung nodule."
        for step in job["steps"].values():
            if "endpoint" in step:
                step["endpoint"]["url"] = server.url
        (ROOT / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
        raycap.run("job.yaml", data="corpus", out="run")
        raycap.sweep("job.yaml", data="corpus", out="sweep", store="run/steps")
    raycap.predict("run", "new/images", out="predicted")

    save = Loop.save

    def save_and_stop(loop, *arguments, **options):
        save(loop, *arguments, **options)
        loop.checkpoints.wait()
        raise raycap.RaycapError("Stopped after the first epoch.")

    with mock.patch.object(Loop, "save", save_and_stop), suppress(raycap.RaycapError):
        raycap.run(
            "job.yaml", data="corpus", out="stopped", store="run/steps", overrides={"probe.dropout": 0}
        )


def main(pinned):
    names = (pinned / "api.txt").read_text().split()
    public = {"api": {name: surface.described(name) for name in names}, "commands": surface.commands()}
    lines = (f"{json.dumps([part, name, each])}\n" for part in public for name, each in public[part].items())
    (pinned / "surface.jsonl").write_text("".join(lines))
    shutil.rmtree(ROOT, ignore_errors=True)
    shutil.copytree(Path(raycap.__file__).parent.parent / "jobs", ROOT / "jobs")
    os.chdir(ROOT)
    write_inputs()
    with without_ray():
        write_runs(yaml.safe_load((pinned / "job.yaml").read_text()))
    with tarfile.open(pinned / "stored.tar.xz", "w:xz") as archive:
        archive.add(ROOT, ".")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
