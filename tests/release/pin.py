"""Records a release for the tests beside this file. Run it in a checkout of that release:

    python -m tests.release.pin tests/release/COMMIT

That folder must hold `api.txt`, the public names, `job.yaml`, which writes every kind of stored file, and the
jobs `increment.yaml`, `studies.yaml` and `vlm.yaml`.
"""

import csv
import json
import os
import shutil
import sys
import tarfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml

import raycap
from raycap.corpus.phantoms import draw_phantom, write_phantoms
from raycap.corpus.tables.labels import read_captions
from raycap.training.loop import Loop
from tests.chat.server import Raw, serving
from tests.direct import without_ray
from tests.metrics.checkpoints import encoder
from tests.release import surface
from tests.tiny_models import save_t5
from tests.tiny_vlms import FAMILIES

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

    with (
        mock.patch.object(Loop, "save", save_and_stop),
        mock.patch("raycap.training.pieces.PIECE_VALUES", 500),
        suppress(raycap.RaycapError),
    ):
        raycap.run(
            "job.yaml", data="corpus", out="stopped", store="run/steps", overrides={"probe.dropout": 0}
        )


def write_increment():
    write_phantoms(ROOT / "growing", {"train": 12, "valid": 4})
    shutil.copytree("corpus/test", images := ROOT / "growing/test")
    raycap.run("increment.yaml", data="growing", out="increment")
    (images / "phantom_test_0.png").unlink()
    shutil.copy("new/images/phantom_images_0.png", images / "phantom_test_2.png")
    shutil.copy("new/images/phantom_images_1.png", images / "added.png")
    raycap.run("increment.yaml", data="growing", out="increment")


def write_study(folder, number):
    phantom = draw_phantom(np.random.default_rng(number))
    folder.mkdir(parents=True)
    for view in range(1 + number % 3):
        phantom.image.rotate(10 * view).resize((32, 32)).save(folder / f"{view}.png")
    return phantom.caption, ";".join(phantom.cuis)


def write_studies():
    rows = [("Accession Number", "MRN", "split", "Report", "CUIs")]
    for number, split in enumerate(["train"] * 16 + ["valid"] * 4 + ["test"] * 4):
        study, patient = f"A{number}", f"p{number // 2}"
        rows.append((study, patient, split, *write_study(ROOT / "hospital" / patient / study, number)))
    with (ROOT / "hospital/reports.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    for number in range(30, 34):
        write_study(ROOT / f"new/studies/p{number}/A{number}", number)
    raycap.run("studies.yaml", data="hospital", out="studies")
    raycap.predict("studies", "new/studies", out="predicted-studies")


def write_vlm():
    FAMILIES["gemma3"](ROOT / "gemma")
    raycap.run("vlm.yaml", data="corpus", out="vlm")
    raycap.predict("vlm", "new/images", out="predicted-vlm")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(pinned):
    names = (pinned / "api.txt").read_text().split()
    public = {"api": {name: surface.described(name) for name in names}, "commands": surface.commands()}
    lines = (f"{json.dumps([part, name, each])}\n" for part in public for name, each in public[part].items())
    (pinned / "surface.jsonl").write_text("".join(lines))
    shutil.rmtree(ROOT, ignore_errors=True)
    shutil.copytree(Path(raycap.__file__).parent.parent / "jobs", ROOT / "jobs")
    os.chdir(ROOT)
    write_inputs()
    for job in pinned.glob("*.yaml"):
        shutil.copy(job, ROOT)
    with without_ray():
        write_increment()
        write_studies()
        write_vlm()
        write_runs(yaml.safe_load((pinned / "job.yaml").read_text()))
    with tarfile.open(pinned / "stored.tar.xz", "w:xz") as archive:
        archive.add(ROOT, ".", filter=anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
