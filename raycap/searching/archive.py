"""`raycap.search`, and `raycap.open_archive` for more than one query."""

from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from raycap.api.predict import pinned_job
from raycap.errors import InputError
from raycap.files import Place
from raycap.predicting.given_images import Given
from raycap.predicting.predictor import Predictor
from raycap.progress import Progress
from raycap.retrieval.index import units_of
from raycap.searching.embedded_run import EmbeddedRun
from raycap.searching.page import Tile, require_page, write_page
from raycap.searching.stored_index import index_for
from raycap.steps.images.embed import Embed

if TYPE_CHECKING:
    from raycap.matching.matcher import Matcher

MOST_MATCHES = 2048
"""FAISS finds no more on a GPU."""


def search(
    run: Place,
    *,
    image: Given | None = None,
    text: str | None = None,
    count: int = 10,
    page: Place | None = None,
    data: Place | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """The images of an `embed` run that are nearest to an image or a text, under `matches`.

    `page` is an HTML file to show them in. `data` is where the images are, if they have moved.
    """
    require_page(page, data)
    archive = Archive(run, progress)
    outcome: dict[str, Any] = {"matches": archive.search(image=image, text=text, count=count)}
    if page:
        tiles = [Tile(each["id"], each["similarity"]) for each in outcome["matches"]]
        title = "Similar images" if text is None else f"Images for: {text}"
        outcome["page"] = write_page(page, archive.run, data, title, {"Matches": tiles}, query=image)
    return outcome


def open_archive(run: Place, *, progress: bool = True) -> "Archive":
    """Keep an `embed` run's index and model in memory. Each is loaded by the first query that needs it."""
    return Archive(run, progress)


class Archive:
    def __init__(self, run: Place, progress: bool = True) -> None:
        self.run, self._progress = EmbeddedRun(run), Progress(progress)

    def search(
        self, *, image: Given | None = None, text: str | None = None, vector: Any = None, count: int = 10
    ) -> list[dict[str, Any]]:
        """The `id` and cosine `similarity` of the nearest images, best first. Give one kind of query."""
        if sum(each is not None for each in (image, text, vector)) != 1:
            raise InputError("Give one query: an image or a text.")
        if not 1 <= count <= MOST_MATCHES:
            raise InputError(f"count must be from 1 to {MOST_MATCHES:,}, not {count:,}.")
        if image is not None:
            vector = self._of_image(image)
        elif text is not None:
            vector = self._of_text(text)
        (index, ids), (query, usable) = self._index, units_of(np.asarray(vector, np.float32).reshape(1, -1))
        if query.shape[1] != index.d or not usable[0]:
            raise InputError(f"The query must be a vector of {index.d:,} finite numbers, not all of them 0.")
        similarities, places = index.search(query, count)
        return [
            {"id": ids[place], "similarity": round(min(1.0, similarity), 5)}
            for similarity, place in zip(similarities[0].tolist(), places[0].tolist(), strict=True)
            if place >= 0
        ]

    def _of_image(self, image: Given) -> Any:
        record = self._predictor.predict([image], keep_going=True)[0]
        if record.error:
            name = image if isinstance(image, str | PathLike) else "The image"
            raise InputError(f"{name} cannot be read: {record.error}.")
        return record.embedding

    def _of_text(self, text: str) -> Any:
        if not text.strip():
            raise InputError("The text to search for is empty.")
        return self._matcher.texts([text])[0].numpy()

    @cached_property
    def _index(self) -> tuple[Any, list[str]]:
        return index_for(self.run.result(self.run.embeddings), self._progress)

    @cached_property
    def _predictor(self) -> Predictor:
        _hush_transformers()
        return Predictor(self.run.folder.address)

    @cached_property
    def _matcher(self) -> "Matcher":
        from raycap.matching.models import load_matcher

        node = pinned_job(self.run.folder, self.run.record, "cpu")[1].nodes[self.run.embeddings.name]
        advice = "To search by text, embed with an image-text model, such as SigLIP, CLIP or BiomedCLIP"
        if not isinstance(node.step, Embed) or node.step.pooling != "model":
            raise InputError(
                f"These embeddings cannot be compared with a text's. {advice}, and no `pooling`."
            )
        _hush_transformers()
        try:
            return load_matcher(node.models["model"])
        except InputError as error:
            error.add_note(f"{advice}.")
            raise


def _hush_transformers() -> None:
    """A job sends what it prints while loading to ray.log, and a search has no log."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
