"""A page of pictures, for a search's matches or for groups of copies. It is one file, and loads nothing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from raycap.corpus.images.decode import upright
from raycap.errors import InputError
from raycap.files import Place, address
from raycap.job.own_code import recorded_job
from raycap.job.workspace import corpus_of, job_document
from raycap.predicting.given_images import Given, content_of
from raycap.progress import Progress
from raycap.report.render.pictures import pictures_of, shrunk
from raycap.searching.embedded_run import SPLIT, EmbeddedRun
from raycap.store.folder import Folder

MOST_PICTURES = 1000
_SIDE = 256


class Tile(NamedTuple):
    id: str
    similarity: float | None = None


def require_page(page: Place | None, data: Place | None) -> None:
    if page and not str(page).lower().endswith((".html", ".htm")):
        raise InputError(f"The page is an HTML file, so its name must end in .html, and {page} does not.")
    if data and not page:
        raise InputError("--data says where the page's images are, so it needs --page.")


def write_page(
    page: Place,
    run: EmbeddedRun,
    data: Place | None,
    title: str,
    sections: Mapping[str, Sequence[Tile]],
    query: Given | None = None,
) -> str:
    """Returns its address."""
    shown, room = {}, MOST_PICTURES
    for heading, tiles in sections.items():
        if room:
            shown[heading] = tiles[:room]
            room -= len(shown[heading])
    try:
        job = recorded_job(run.record, job_document(run.record["job"], data, None))
        corpus = corpus_of(job, Progress(False))
    except InputError as error:
        error.add_note("The page needs the run's images. If they have moved, give --data.")
        raise
    files = {tile.id: corpus.splits[SPLIT].files.get(tile.id) for tiles in shown.values() for tile in tiles}
    pictures = pictures_of(corpus.fs, files.values(), _SIDE)
    templates = Environment(
        loader=PackageLoader("raycap.searching"), autoescape=True, undefined=StrictUndefined
    )
    text = templates.get_template("pictures.html").render(
        title=title,
        query=None if query is None else shrunk(upright(content_of(query).files[0]), _SIDE),
        sections=shown,
        pictures={key: pictures[file] for key, file in files.items()},
        left_out=sum(map(len, sections.values())) - sum(map(len, shown.values())),
    )
    folder, _, name = address(page).rpartition("/")
    Folder(folder or "/").write(name, text.encode(errors="replace"))
    return address(page)
