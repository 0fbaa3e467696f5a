"""Everything that a command has open while it works on one run folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from raycap.corpus.checks.describe import table_warnings
from raycap.corpus.corpus import Corpus
from raycap.corpus.layouts.discover import NEW, open_corpus
from raycap.corpus.splits import pooled, resplit
from raycap.engine.cluster.runtime import Runtime
from raycap.errors import InputError, RaycapError
from raycap.files import Place, address, is_local
from raycap.job import cautions
from raycap.job.evidence.subgroups import require_subgroups
from raycap.job.fingerprints import Fingerprints
from raycap.job.flagging import with_textures
from raycap.job.graph import Graph, build_graph
from raycap.job.new_images import new_images
from raycap.job.plan import Plan, make_plan, whole_job
from raycap.job.run_record import BY_PATIENT, read_run
from raycap.job.shard_size import shard_size_for
from raycap.job.spec.files import extended, overridden, read_job, with_marked_paths
from raycap.job.spec.schema import JOB_FORMAT, Job, validate
from raycap.plugins.loading import read_anew
from raycap.progress import Progress
from raycap.storage_retries import StorageError, hurried
from raycap.store.digests import Digests
from raycap.store.folder import Folder, Garbled
from raycap.store.usage import Usage, using

JobSource = Place | Mapping[str, Any]

STORE = "steps"
LOG = "ray.log"


@dataclass(frozen=True)
class Workspace:
    out: Folder
    prints: Fingerprints
    runtime: Runtime
    progress: Progress
    usage: Usage

    @property
    def store(self) -> Folder:
        return self.usage.notes.store

    @property
    def corpus(self) -> Corpus:
        return self.prints.corpus

    def sharded(self, job: Job) -> dict[str, int]:
        """What to change in the job so that it finds the store's results for these images."""
        if (size := shard_size_for(job, self.prints, self.store)) == job.shard_size:
            return {}
        self.progress.say(
            f"Note: the store has these images in shards of {size:,}, and keeps them so. "
            f"shard_size {job.shard_size:,} applies to other images, and to a new store."
        )
        return {"shard_size": size}

    def tell_if_regrouped(self, job: Job) -> None:
        """Says why the models of the folder's earlier run are not used, if that run parted patients."""
        with suppress(FileNotFoundError, Garbled):
            now = self.corpus.splits
            if not any(split.patients for split in now.values()) or BY_PATIENT in read_run(self.out):
                return
            then = corpus_of(job, Progress(False), by_patient=False).splits
            draws = any(step.yields == "split" for step in job.steps.values())
            if now.keys() != then.keys() or any(
                split.ids != then[name].ids or (draws and split.groups != then[name].groups)
                for name, split in now.items()
            ):
                self.progress.say(
                    "The models are trained again, because the splits of this folder's run were not made by "
                    "patient. It could be scored on patients that it had trained on."
                )

    def planned(self, document: Mapping[str, Any], flags: bool = False) -> tuple[Graph, Plan]:
        """The whole job. With `flags`, it includes what flagging unfamiliar images needs."""
        graph = build_graph(job := validate(document))
        targets = whole_job(graph, self.corpus, job.score_on)
        if flags and job.false_flags:
            targets = with_textures(graph, targets, self.corpus, self.progress)
        passing = ("pixels", "tokens") if job.unlabelled else ("pixels",)
        return graph, make_plan(job, graph, targets, self.prints, self.store).let_pass(targets, passing)


def store_of(run: Folder, job: Mapping[str, Any]) -> Folder:
    """Where a run's results are. `job` is the one in its run.json."""
    return Folder(job["store"]) if job.get("store") else run / STORE


def job_document(
    job: JobSource, data: Place | None, overrides: Mapping[str, Any] | None, store: Place | None = None
) -> dict[str, Any]:
    """The job as it will run: with the overrides, its format version, and its places' full addresses."""
    read_anew()
    document = overridden(
        {"format": JOB_FORMAT, **(extended(job) if isinstance(job, Mapping) else read_job(job))},
        overrides or {},
    )
    for field, given in (("data", data), ("store", store)):
        if isinstance(place := document.get(field) if given is None else given, str | PathLike):
            document[field] = address(place) if place or field == "data" else place
        elif given is not None:
            tables = " `run` and `sweep` also take an Arrow, pandas, Hugging Face or Ray Data table."
            raise InputError(
                f"`{field}` must be a path or an address, not a {type(given).__name__}."
                + tables * (field == "data")
            )
    return with_marked_paths(document)


def default_out(job: JobSource) -> str:
    return f"runs/{'job' if isinstance(job, Mapping) else PurePosixPath(str(job)).stem}"


def corpus_of(job: Job, progress: Progress, by_patient: bool = True) -> Corpus:
    if job.data is None:
        raise InputError("The job names no corpus. Give --data, or set `data` in the job file.")
    if job.unlabelled:
        images = new_images(job.data, progress)
        return replace(images, splits={"test": images.splits[NEW]})
    corpus = open_corpus(job.data, job.columns, job.holdout, say=progress.say, by_patient=by_patient)
    for note in corpus.notes:
        progress.say(f"Note: {note}")
    progress.warn(table_warnings(corpus))
    progress.warn(cautions.of_splits(corpus := as_trained_on(corpus, job), job))
    require_subgroups(job, corpus)
    return corpus


def as_trained_on(corpus: Corpus, job: Job) -> Corpus:
    drawn = corpus if job.resplit is None else resplit(corpus, job.resplit)
    if job.train_on == "train":
        return drawn
    # valid stays, since training reports its loss there. With `resplit`, dev came from the pool.
    kept = {name: split for name, split in drawn.splits.items() if name != "dev"}
    return replace(drawn, splits=kept | {"train": pooled(corpus)})


@contextmanager
def open_workspace(
    place: Place,
    corpus: Corpus,
    ray_address: str | None,
    progress: Progress,
    read_only: bool = False,
    shared: str | None = None,
) -> Iterator[Workspace]:
    """`shared` is a store to use in place of the folder's own."""
    out = Folder(place)
    store = store_of(out, {"store": shared})
    out.require_no_file()
    store.require_no_file()
    if shared and (store.address == out.address or store.exists("run.json")):
        raise InputError(f"{shared} is a run's folder, not a store. That run's store is {shared}/{STORE}.")
    prints = Fingerprints(corpus, Digests(store, remember=not read_only), progress)
    with TemporaryDirectory() as scratch:
        in_place = is_local(out.fs) and not read_only
        log = Path(out.path if in_place else scratch, LOG)
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the folder {place}: {error.strerror}.") from error
        try:
            with using(store, out, read_only) as usage, Runtime(ray_address, log) as runtime:
                yield Workspace(out, prints, runtime, progress, usage)
        except RaycapError as error:
            if type(error) is RaycapError and log.exists() and not read_only:
                error.add_note(f"Ray's log is {out.address}/{LOG}")
            raise
        finally:
            if log.exists() and not in_place and not read_only:
                # The log is not worth a second wait for storage that is down, nor hiding the first error.
                with hurried(), suppress(StorageError):
                    out.write(LOG, log.read_bytes())
