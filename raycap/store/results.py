"""A result is a folder named by its fingerprint. It counts as stored once its record is written."""

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from raycap.corpus.columnar.column import as_json
from raycap.storage_retries import patiently
from raycap.store import checksums
from raycap.store.checksums import Damaged
from raycap.store.folder import PARTIAL, Entry, Folder, Garbled
from raycap.store.leases import Seen, Ticket, leased
from raycap.store.shards import REJECTS, Shard, is_lent, shards_among

RECORD = "result.json"
PASSED = "passed"
"""The fact that marks a result whose rows went straight on to other steps, and were not stored."""
LENDERS = "lenders"
"""The fact that names the results in which some of its rows lie."""
# No other step reads these, so a result is whole without them.
_UNCHECKED = re.compile(
    r"(.*/)?\..*|(curves|scratch)/.*|(result|history)\.json|checkpoint\.safetensors|precision\.\w+"
    r"|graph-\w+-\w+\.onnx|search\.(faiss|fp16|json)"
)
_OWN = re.compile(
    r"[0-9]{6,}\.(safetensors|parquet|json|rejects\.json|notes\.json)|per_image\.parquet|precision\.\w+"
    r"|graph-\w+-\w+\.onnx|(checkpoint|index|statistics|weights)\.safetensors|search\.(faiss|fp16|json)"
    r"|checkpoint-[0-9]+-[0-9a-f]{8}-[-\w]+\.(safetensors|json)"
    r"|(captions|history|labels|names|parts|result|texts|topics)\.json"
    r"|curves/events\.out\.tfevents\.[0-9]+|scratch/.*|(.*/)?\..*\.[0-9a-f]{32}\.partial"
    r"|model/([a-z_]*config\.json|tokenizer\.json|model[-0-9of]*\.safetensors(\.index\.json)?)"
    r"|model/qformer_tokenizer/[a-z_]*\.json"
)
_READERS = 4
_EMPTY_NOTE = b"{}"
_PARTS: dict[str, Any] = {"identity": dict, "facts": dict, "seconds": int | float}


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=as_json).encode()).hexdigest()[:20]


class _Facts(dict[str, Any]):
    def __init__(self, facts: dict[str, Any], result: str) -> None:
        super().__init__(facts)
        self.result = result

    def __missing__(self, name: str) -> Any:
        raise Garbled(
            f"{self.result}/{RECORD} lacks the fact '{name}'. Delete that file, and run the job again."
        )


class Result(Folder):
    ticket: Ticket | None = None
    """While it is set, nothing is written unless the lease still stands, on whichever worker."""

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"ticket": self.ticket}

    def __truediv__(self, name: str) -> Folder:
        return _Part(f"{self.address}/{name}")

    def record(self) -> dict[str, Any] | None:
        """As it is now. One that is cut short, changed or lacks a part counts as not written."""
        try:
            record = self.read_record(RECORD)
        except (FileNotFoundError, Garbled):
            return None
        return record if all(isinstance(record.get(key), kind) for key, kind in _PARTS.items()) else None

    def write_record(self, name: str, record: dict[str, Any], indent: int | None = 1) -> None:
        super().write_record(name, record | checksums.BLANK if name == RECORD else record, indent)

    @property
    def is_stored(self) -> bool:
        record = self.record()
        return record is not None and "damaged" not in record

    @property
    def has_rows(self) -> bool:
        record = self.record()
        return record is not None and "damaged" not in record and PASSED not in record["facts"]

    @property
    def lenders(self) -> list[str]:
        return list((self.record() or {}).get("facts", {}).get(LENDERS, ()))

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What the step said of its result."""
        if (record := self.record()) is None:
            raise Damaged(self.address, RECORD)
        return _Facts(record["facts"], self.address)

    def noted_rejects(self) -> dict[str, str]:
        """Why each image that its shards lack could not be read."""
        names = (name for name, entry in self.files().items() if entry.size != len(_EMPTY_NOTE))
        with ThreadPoolExecutor(_READERS) as pool:
            notes = pool.map(self.read, sorted(name for name in names if name.endswith(REJECTS)))
            return {key: reason for note in notes for key, reason in json.loads(note).items()}

    def names(self) -> set[str]:
        # Asked for the names in an empty folder, s3fs lists the whole store.
        return {name.partition("/")[0] for name in self.files()} if self.fs.async_impl else super().names()

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """A whole file is checked."""
        if name == RECORD:
            if not checksums.is_intact(name, content := super().read(name, 0)):
                raise Garbled(f"{self.address}/{name} is damaged.")
            return content
        if start is not None or end is not None:
            return super().read(name, start, end)
        try:
            content = super().read(name)
        except FileNotFoundError:
            raise Damaged(self.address, name) from None
        if not self._is_intact(name, content):
            raise Damaged(self.address, name)
        return content

    def _is_intact(self, name: str, content: bytes) -> bool:
        if name.endswith(checksums.ENDINGS):
            return checksums.is_intact(name, content)
        record = self.record() or {}
        if "damaged" not in record and name in record.get("crc32", ()):
            return bool(record["crc32"][name] == zlib.crc32(content))
        return not name.endswith(".json") or _parses(content)

    def write(self, name: str, content: bytes) -> None:
        content = checksums.sealed_tensors(content) if name.endswith(".safetensors") else content
        self._require_lease()
        super().write(name, checksums.sealed_table(content) if name == RECORD else content)

    @contextmanager
    def writing(self, name: str, header: bytes) -> Iterator[IO[bytes]]:
        """For a safetensors file."""
        with super().writing(name, checksums.blank_header(header)) as file:
            yield file
            checksums.seal_file(file)
            self._require_lease()

    @contextmanager
    def local_file(self, name: str) -> Iterator[Path]:
        """A safetensors file, checked."""
        with ExitStack() as stack:
            try:
                path = stack.enter_context(super().local_file(name))
                with path.open("rb") as file:
                    is_intact = checksums.is_intact_file(file)
            except FileNotFoundError:
                is_intact = False
            if not is_intact:
                raise Damaged(self.address, name)
            yield path

    def remove(self, name: str) -> None:
        self._require_lease()
        super().remove(name)

    def _require_lease(self) -> None:
        if self.ticket is not None:
            self.ticket.require()

    def commit(self, identity: dict[str, Any], facts: dict[str, Any], seconds: float) -> None:
        """The record names every file with its size, and has the checksums of those that carry none."""
        files = self.files()
        sizes = {name: files[name].size for name in sorted(files) if not _UNCHECKED.fullmatch(name)}
        unsealed = [name for name in sizes if "/" in name or not name.endswith(checksums.ENDINGS)]
        # Nearly every shard of images that only passed has a note of no rejects, which need not be read.
        empty = {name for name in unsealed if name.endswith(REJECTS) and sizes[name] == len(_EMPTY_NOTE)}
        sums, unsealed = dict.fromkeys(sorted(empty), zlib.crc32(_EMPTY_NOTE)), sorted({*unsealed} - empty)
        with ThreadPoolExecutor(_READERS) as pool:
            sums.update(zip(unsealed, pool.map(self._crc32, unsealed), strict=True))
        record = {"identity": identity, "seconds": round(seconds, 2), "facts": facts}
        self.write_record(RECORD, record | {"files": sizes, "crc32": sums})
        vars(self).pop("facts", None)
        for name in files:
            if name.endswith(PARTIAL):
                self.unlink(name)

    def _crc32(self, name: str) -> int:
        def streamed() -> int:
            with self.fs.open(f"{self.path}/{name}", "rb") as file:
                return _crc32_of(file)

        return patiently(f"read {self.address}/{name}", streamed)

    def own_files(self) -> dict[str, Entry]:
        """Without whatever someone else has put in the folder."""
        named = (self.record() or {}).get("files", ())
        return {name: entry for name, entry in self.files().items() if name in named or _OWN.fullmatch(name)}

    def suspects(self) -> list[str]:
        """From listings: the files that are missing, have another size, or are newer than the record.

        If a lender has such files, any shard may have borrowed from them.
        """
        record = self.record() or {}
        if not (sizes := record.get("files")) or RECORD not in (files := self.files()):
            return []
        found, since = _changed(sizes, files, files[RECORD].modified), files[RECORD].modified
        for lender in (Result(f"{self.parent.address}/{name}") for name in record["facts"].get(LENDERS, ())):
            lent = (lender.record() or {}).get("files")
            if not lent or lender.name == self.name or _changed(lent, lender.files(), since):
                return sorted({*found, *(shard.name for shard in shards_among(self, sizes))})
        return found

    def damaged(self, names: Collection[str] | None = None, borrowed: bool = True) -> list[str]:
        """Reads these files, or all, and returns those that fail their check, or whose `borrowed` rows do."""
        record = self.record() or {}
        if names is None:
            names = {*record.get("files", ()), *self.own_files()}
            names = [
                name for name in names if name.endswith(checksums.ENDINGS) or not _UNCHECKED.fullmatch(name)
            ]

        def fails(name: str) -> bool:
            if "/" in name:
                expected = record.get("crc32", {}).get(name)
                return expected is not None and not (self.exists(name) and self._crc32(name) == expected)
            try:
                content = self.read(name)
                if borrowed and re.fullmatch(r"[0-9]+\.safetensors", name) and is_lent(content):
                    Shard(self, int(name.partition(".")[0]), False).read()
            except Damaged:
                return True
            return False

        with ThreadPoolExecutor(_READERS) as pool:
            return sorted(name for name, failed in zip(names, pool.map(fails, names), strict=True) if failed)

    def reopen(self, damaged: Sequence[str]) -> None:
        """Leave the result as an interrupted run would, with only its sound shards. It needs the lease.

        The record stays, marked, for the jobs that are reading the sound shards.
        """
        if record := self.record():
            self.write_record(RECORD, record | {"damaged": list(damaged)})
        # A shard and its notes are made together. So are all the files of a fit.
        stems = {name.partition(".")[0] for name in damaged}
        for name in self.own_files():
            if name != RECORD and ("-fit-" in self.name or name.partition(".")[0] in stems):
                self.unlink(name)

    def vouch(self) -> None:
        """Write the record anew after its suspects proved sound, as after a copy. It needs the lease."""
        if (record := self.record()) and "files" in record:
            sizes = {name: entry.size for name, entry in self.files().items() if name in record["files"]}
            self.write_record(RECORD, record | {"files": record["files"] | sizes})


def _changed(sizes: Mapping[str, int], files: Mapping[str, Entry], since: float) -> list[str]:
    return [
        name
        for name, size in sizes.items()
        if name not in files or files[name].size != size or files[name].modified > since
    ]


class _Part(Folder):
    """A folder inside a result, such as a model's."""

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        result = Result(self.parent.address)
        sums = (result.record() or {}).get("crc32", {})
        with super().on_disk() as folder:
            for name, expected in sums.items():
                part, _, inner = name.partition("/")
                if part == self.name and not _has_crc32(folder / inner, expected):
                    raise Damaged(result.address, name)
            yield folder


def _has_crc32(path: Path, expected: int) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _crc32_of(file) == expected


def _crc32_of(file: Any) -> int:
    value = 0
    while chunk := file.read(2**24):
        value = zlib.crc32(chunk, value)
    return value


def _parses(content: bytes) -> bool:
    try:
        json.loads(content)
    except ValueError:
        return False
    return True


def result_for(store: Folder, label: str, identity: dict[str, Any]) -> Result:
    return Result(f"{store.address}/{label}-{fingerprint(identity)}")


@contextmanager
def holding(
    results: Sequence[Result], waiting: Callable[[Seen], None] = lambda other: None
) -> Iterator[None]:
    """Take the leases on some results of one store. See `leased`."""
    with leased(results[0].parent, [result.name for result in results], waiting) as tickets:
        for result in results:
            result.ticket = tickets[result.name]
        try:
            yield
        finally:
            for result in results:
                result.ticket = None
