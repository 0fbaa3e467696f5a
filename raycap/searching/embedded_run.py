"""A folder that `raycap embed` wrote, and its stored rows."""

from raycap.api.predict import outline_of
from raycap.errors import InputError
from raycap.files import Place
from raycap.job.run_record import RUN, read_run
from raycap.job.workspace import store_of
from raycap.steps.core.contract import Node
from raycap.store.folder import Folder
from raycap.store.results import Result
from raycap.store.shards import Shard, shards_among

SPLIT = "test"


class EmbeddedRun:
    def __init__(self, run: Place) -> None:
        self.folder = Folder(run)
        advice = "Make one with `raycap embed IMAGES --out DIR`, and name that DIR here."
        if not self.folder.exists(RUN):
            raise InputError(f"{self.folder.address} is not a finished run: it has no {RUN}. {advice}")
        self.record = read_run(self.folder)
        self.graph = outline_of(self.record)
        if not (self.record["job"].get("unlabelled") and self.graph.embedded):
            raise InputError(f"{self.folder.address} is not a run of the job `embed`. {advice}")
        self.embeddings: Node = self.graph.embedded

    def result(self, node: Node) -> Result:
        name = self.record["steps"][node.name]["rows"][SPLIT]
        result = Result(f"{store_of(self.folder, self.record['job']).address}/{name}")
        if not result.has_rows:
            raise InputError(f"{result.address} is gone. Run `raycap embed` again, which computes it.")
        return result


def shards_of(result: Result) -> list[Shard]:
    """By its record, which unlike a listing still names a shard that has gone missing."""
    return sorted(shards_among(result, (result.record() or {})["files"]), key=lambda shard: shard.number)
