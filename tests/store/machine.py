"""A user who changes images, is interrupted, damages files, moves folders and frees the store.

After each command that ends, the outputs must be those of the same command on an empty store. The steps are
`RowStep`s and k-NN, which need no torch, and the commands are public calls.
"""

import hashlib
import io
import json
import os
import random
import shutil
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import ClassVar
from unittest import mock

import numpy as np
from fsspec.core import url_to_fs
from PIL import Image
from pyarrow import parquet

import raycap
from raycap.errors import RaycapError
from raycap.steps.core import Pixels, RowStep
from raycap.steps.kinds import KINDS
from raycap.store import image_digests
from raycap.store.folder import Folder
from tests.direct import without_ray

computed = Counter()
"""How often the command that is under way has embedded each image."""
JOB = {
    "device": "cpu",
    "shard_size": 4,
    "max_rejects": 1,
    "steps": {
        "pixels": {"use": "decode", "size": 16},
        "vectors": {"use": "first_row", "images": "pixels"},
        "scores": {"use": "knn", "embeddings": "vectors", "neighbours": 3},
        "concepts": {"use": "threshold", "scores": "scores", "value": 0.3},
        "captions": {"use": "signature", "images": "pixels"},
    },
}
SIZES = {"a": 3, "b": 7, "c": 4, "train": 11, "test": 5}
WRITES = ("", "result.json", "-rows-", "digests")
"""An interruption counts the writes whose address holds one of these."""


class FirstRow(RowStep):
    kind: ClassVar = "first_row"
    yields: ClassVar = "embeddings"

    images: Pixels

    def compute(self, batch):
        computed.update(batch.ids)
        return batch["images"][:, 0, :, 0] - 127.5


class Signature(RowStep):
    kind: ClassVar = "signature"
    yields: ClassVar = "captions"

    images: Pixels

    def compute(self, batch):
        return [signature(image[..., 0]) for image in batch["images"]]


def signature(grey):
    return hashlib.sha256(grey.tobytes()).hexdigest()[:16]


class Killed(RaycapError):
    pass


@contextmanager
def in_this_process():
    with ExitStack() as stack:
        stack.enter_context(without_ray())
        stack.enter_context(mock.patch.dict(KINDS, first_row=FirstRow, signature=Signature))
        stack.enter_context(mock.patch("raycap.api.run.write_report", lambda *given, **options: None))
        # A fifth of the time would go into parsing the same addresses.
        stack.enter_context(mock.patch("raycap.files.url_to_fs", cache(url_to_fs)))
        yield


@contextmanager
def at_write(pattern, number, action):
    """Calls `action` before that write. If it raises, only leases are changed any more, as in a kill."""
    lock, seen, dead, earlier = threading.RLock(), Counter(), [], set(threading.enumerate())

    def guarded(method):
        def change(folder, name, *content):
            with lock:
                if "/leases" not in (address := f"{folder.address}/{name}"):
                    if dead:
                        raise Killed
                    seen[pattern] += bool(content) and pattern in address
                    if seen[pattern] == number and not seen["struck"]:
                        seen["struck"] = 1
                        try:
                            action()
                        except Killed:
                            dead.append(True)
                            raise
            return method(folder, name, *content)

        return change

    with mock.patch.multiple(Folder, write=guarded(Folder.write), unlink=guarded(Folder.unlink)):
        try:
            yield
        finally:
            for thread in set(threading.enumerate()) - earlier:
                thread.join(5)


def kill():
    raise Killed


class Machine:
    """With `model`, a finished run, its command is `predict` on some folders. Without, it is `run`."""

    def __init__(self, root, seed=0, model=None, few=4096, overrides=None):
        self.root, self.model, self.few, self.overrides = root, model, few, overrides or {}
        self.rng, self.data, self.out = random.Random(seed), root / "data", root / "out"
        self.store = root / "store" if seed % 4 == 3 and not model else None
        self.folders = ("a", "b", "c") if model else ("train", "test")
        self.chosen, self.images, self.ever, self.done = self.folders, {}, [], None
        self.is_hurt, self.log, self.expected, self.names = False, [], {}, iter(range(10**6))
        self.is_flipped = False
        for folder in self.folders:
            (self.data / folder).mkdir(parents=True)
            for _ in range(SIZES[folder]):
                self.add(folder)

    def add(self, folder=None, is_sound=True):
        # IDs sort anywhere, and none holds another.
        key = f"scan{self.rng.randrange(100, 1000)}x{next(self.names)}x"
        self.put(folder or self.rng.choice(self.folders), key, is_sound)
        return key

    def put(self, folder, key, is_sound=True):
        grey, file = np.frombuffer(self.rng.randbytes(256), np.uint8).reshape(16, 16), io.BytesIO()
        Image.fromarray(grey).save(file, "PNG")
        self.images[folder, key] = content = file.getvalue() if is_sound else grey.tobytes()
        self.ever.append((key, content, grey))
        (self.data / folder / f"{key}.png").write_bytes(content)

    def change(self):
        self.put(*self.rng.choice(sorted(self.images)))

    def remove(self, key=None):
        folder, key = self.rng.choice([each for each in sorted(self.images) if key in (None, each[1])])
        if sum(each == folder and b"PNG" in content for (each, _), content in self.images.items()) > 2:
            del self.images[folder, key]
            (self.data / folder / f"{key}.png").unlink()

    def undo(self):
        """Removes the newest image, which often gives a split that the store has seen."""
        self.remove(list(self.images)[-1][1])

    def move_images(self):
        self.data = shutil.copytree(self.data, self.root / f"data{next(self.names)}")

    def move_run(self):
        if self.out.exists():
            self.out = self.out.rename(self.root / f"out{next(self.names)}")

    @property
    def results(self):
        return self.store or self.out / "steps"

    def damage(self, pattern="*-*-*/*", how=None):
        if not (files := sorted(self.results.glob(pattern))):
            return
        file, how = self.rng.choice(files), how or self.rng.choice(["folder", "file", "cut", "flip"])
        self.is_hurt, content = True, file.read_bytes()
        if how == "folder":
            shutil.rmtree(file.parent)
        elif how == "file":
            file.unlink()
        elif how == "cut" or file.suffix == ".json" or not content:
            file.write_bytes(content[: len(content) // 2])
        else:
            before, self.is_flipped = file.stat(), True
            file.write_bytes(content[:-9] + bytes([content[-9] ^ 4]) + content[-8:])
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    def command(self, out, store=None):
        computed.clear()
        options = {"out": out, "progress": False}
        with mock.patch.object(image_digests, "FEW_IMAGES", self.few):
            if self.model:
                return raycap.predict(self.model, [self.data / each for each in self.chosen], **options)
            keys = [key for folder, key in self.images if folder == "train"]
            lines = [f"{key},C000{int(key[4:7]) % 3}\n" for key in keys]
            (self.data / "train_concepts.csv").write_text("".join(["ID,CUIs\n", *lines]))
            return raycap.run(JOB, data=self.data, store=store, overrides=self.overrides, **options)

    def _state(self):
        return frozenset((key, each) for (folder, key), each in self.images.items() if folder in self.chosen)

    def _answers(self, out):
        rows = [parquet.read_table(out / "predictions.parquet").to_pylist()]
        rows += [(out / name).read_text() for name in ("rejects.csv", "concepts/submission.csv")]
        return rows

    def complete(self, chosen=None):
        self.chosen = chosen or self.chosen
        self.command(self.out, self.store)
        self._check()

    def _has_scores_without_vectors(self):
        """Beside a running job, --free keeps lenders without their inputs.

        New images are then embedded once to add to those scores, and once more with all the others.
        """
        records = (json.loads(file.read_text()) for file in self.results.glob("knn-rows-*/result.json"))
        inputs = (name for each in records for name in each["identity"]["rows"]["embeddings"])
        return not all((self.results / name).exists() for name in inputs)

    def _check(self):
        is_once = max(computed.values(), default=1) == 1
        assert is_once or self.is_hurt or self._has_scores_without_vectors(), "an image was computed twice"
        if (state := self._state()) not in self.expected:
            with mock.patch.dict(computed):
                self.command(fresh := self.root / "fresh")
            self.expected[state] = self._answers(fresh)
            shutil.rmtree(fresh)
        assert self._answers(self.out) == self.expected[state]
        self.done = state

    def interrupt(self, chosen=None, pattern="", number=1):
        self.chosen, self.done = chosen or self.chosen, None
        with suppress(Killed):
            with at_write(pattern, number, kill):
                self.command(self.out, self.store)
            self._check()

    def complete_beside_free(self, chosen=None, pattern="", number=1):
        def free():
            if (self.results / "digests").exists():
                raycap.manage_store(self.results, free=True, unfinished=True)

        self.chosen = chosen or self.chosen
        with at_write(pattern, number, free):
            self.command(self.out, self.store)
        self._check()

    def free(self, stopped_at=0):
        if not (self.results / "digests").exists():
            return
        with suppress(Killed):
            with at_write("", stopped_at or -1, kill):
                raycap.manage_store(self.results, free=True)
            if self.done:
                self.require_no_trace()

    def require_no_trace(self):
        """Of the images that the last command did not have."""
        files = [file for file in self.results.rglob("*") if file.is_file()]
        if self.store and len(raycap.manage_store(self.store)["runs"]) > 1:
            return  # It was moved while it was interrupted, and so counts as two runs.
        stored = b"".join(map(opened, files))
        for key, content, grey in self.ever:
            if (key, content) not in self.done:
                digest = hashlib.sha256(content)
                traces = {
                    "pixels": np.repeat(grey, 3).tobytes(),
                    "embedding": (grey[0] - np.float32(127.5)).tobytes(),
                    "caption": signature(grey).encode(),
                    "digest": digest.digest(),
                    "noted digest": digest.hexdigest().encode(),
                } | ({} if key in dict(self.done) else {"ID": key.encode()})
                assert not [name for name, trace in traces.items() if trace in stored], key

    def verify(self):
        if (self.results / "digests").exists():
            found = [
                row for row in raycap.manage_store(self.results, verify=True)["results"] if row["damaged"]
            ]
            assert self.is_hurt or not found

    def use(self):
        """The finished run predicts its test images. It may name a flipped bit, and its advice must work."""
        predict = lambda: raycap.predict(self.out, self.data / "test", out=new, progress=False)  # noqa: E731
        new = self.root / f"new{next(self.names)}"
        try:
            predict()
        except RaycapError:
            assert self.is_flipped
            self.verify()
            self.complete()
            predict()
        assert self._answers(new)[0] == self.expected[self.done][0]

    def detour(self):
        """An opening that chance alone seldom takes: it comes back to a split that the store has seen."""
        rng = self.rng
        if self.model:
            self._do("complete", "a")
            self._do("interrupt", "abc", "-rows-", rng.randint(1, 6))
            self._do("complete", rng.choice(["ab", "ac"]))
            self._do("interrupt", "abc", "result.json", rng.randint(6, 12))
            self._do("complete")
            return
        self._do("complete")
        first = json.loads((self.out / "run.json").read_text())["steps"]["vectors"]["rows"]["train"]
        for step in (("add", "train"), ("complete",), ("undo",), ("complete",), ("damage", f"{first}/*")):
            self._do(*step)
        self._do("complete")
        self._do("use")

    def wander(self, turns):
        """Each turn is some changes, and then a command."""
        rng, choices = self.rng, ("a", "ab", "ab", "abc", "abc", "abc", "bc")
        self._do("complete", "a" if self.model else None)
        for _ in range(turns):
            for _ in range(rng.choice([0, 0, 1] if self.model else [1, 1, 2])):
                self._do(*rng.choice(_CHANGES))
            is_retry = self.done is None and rng.random() < 0.5
            chosen = rng.choice(choices) if self.model and not is_retry else None
            pattern = rng.choice(WRITES)
            moment = (
                pattern,
                rng.randint(1, 5 if pattern == "digests" else 10 if pattern == "result.json" else 30),
            )
            command = rng.choice(["complete", "interrupt", "interrupt", "complete_beside_free"])
            self._do(command, chosen, *(() if command == "complete" else moment))
            if rng.random() < 0.5:
                self._do(*rng.choice(_MISHAPS))
        self._do("complete")
        if not self.model:
            self._do("use")
        self._do("free")
        self._do("verify")

    def _do(self, name, *given):
        self.log.append((name, *given))
        try:
            getattr(self, name)(*given)
        except Exception as error:
            error.add_note("\n".join(map(str, self.log)))
            raise


_CHANGES = [("add",), ("add", None, False), ("change",), ("remove",), ("undo",), ("undo",), ("move_images",)]
_MISHAPS = [
    *[("damage",), ("damage", "first_row-*/*"), ("damage", "digests/**/*.*", "cut")],
    *[("free",), ("free", 2), ("verify",), ("move_run",)],
]


def opened(file):
    with suppress(Exception):
        if file.suffix == ".parquet":
            return str(parquet.read_table(file).to_pylist()).encode()
    return file.read_bytes()
