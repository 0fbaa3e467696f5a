import base64
import json
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import raycap
from raycap.corpus.images.decode import decode
from raycap.corpus.tables.labels import read_captions
from raycap.store.folder import Folder
from raycap.store.shards import Shard
from tests import tiny_models as models
from tests.chat.server import serving

SPLITS = ("train", "valid", "test")
SIZE = 32


@pytest.fixture(scope="session")
def gold(phantoms):
    return {
        key: caption
        for split in SPLITS
        for key, caption in read_captions(phantoms / f"{split}_captions.csv").items()
    }


@pytest.fixture(scope="session")
def shown(phantoms):
    """The IDs of the images in a call to the server, found from their pixels."""
    files = [file for split in SPLITS for file in (phantoms / split).iterdir()]
    known = {decode(file.read_bytes(), SIZE, "stretch").tobytes(): file.stem for file in files}

    def shown(call):
        images = (Image.open(BytesIO(base64.b64decode(url.partition(",")[2]))) for url in call.images)
        return [known[np.array(image).tobytes()] for image in images]

    return shown


@pytest.fixture(scope="session")
def folders(tmp_path_factory, gold):
    return {
        kind: str(getattr(models, f"save_{kind}")(tmp_path_factory.mktemp(kind), list(gold.values())))
        for kind in ("idefics2", "llama", "t5", "bart")
    }


@pytest.fixture
def server():
    with serving() as server:
        yield server


class Runs:
    """Runs jobs on the phantoms in one folder, and reads what their steps stored."""

    def __init__(self, data, out, server):
        self.data, self.out, self.server = data, out, server

    def endpoint(self, model, **options):
        return {"url": self.server.url, "model": model, "retries": 0, **options}

    def describe(self, model, **options):
        return {"use": "describe", "images": "pixels", "endpoint": self.endpoint(model), **options}

    def run(self, steps, **options):
        job = {"shard_size": 16, "steps": {"pixels": {"use": "decode", "size": SIZE}, **steps}}
        return raycap.run(job, data=self.data, out=self.out, progress=False, **options)

    def result(self, step, split=None):
        record = json.loads((self.out / "run.json").read_text())["steps"][step]
        (folder,) = self.out.glob(f"*/{record['rows'][split] if split else record['fit']}")
        return Path(folder)

    def facts(self, step, split=None):
        return json.loads((self.result(step, split) / "result.json").read_text())["facts"]

    def rows(self, step, split="test"):
        folder = self.result(step, split)
        shards = (Shard(Folder(folder), int(file.stem), True) for file in sorted(folder.glob("0*.parquet")))
        return {key: row for shard in shards for key, row in zip(*shard.read(), strict=True)}


@pytest.fixture
def runs(direct, phantoms, tmp_path, server):
    return Runs(phantoms, tmp_path / "run", server)
