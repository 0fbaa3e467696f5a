"""`caption` and `embed`: a published model on images that have no labels. Each runs a bundled job."""

from collections.abc import Callable, Mapping
from typing import Any

from raycap.api.run import run
from raycap.decoding.settings import Decoding
from raycap.errors import InputError, suggest
from raycap.files import Place
from raycap.job.spec.bundled import bundled_job
from raycap.job.spec.files import overridden, read_job
from raycap.job.spec.schema import validate
from raycap.models.image_sizes import encoder_side, vlm_side
from raycap.pretrained import Source, resolve

_SMALLEST, _LARGEST = 16, 2048


def caption(
    images: Place,
    *,
    model: Place | None = None,
    prompt: str | None = None,
    out: Place | None = None,
    store: Place | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
    **decoding: Any,
) -> dict[str, Any]:
    """Caption images with a vision-language model as it is. Returns what `raycap caption --json` prints.

    `decoding` takes the decoding settings of the step `caption`, such as `beams=3` or `max_tokens=40`.
    """
    for name in decoding.keys() - Decoding.model_fields.keys():
        raise InputError(f"caption has no setting '{name}'. {suggest(name, Decoding.model_fields)}")
    asked = {f"captions.{name}": value for name, value in (decoding | {"prompt": prompt}).items()}
    settings = _settings("caption", "base", model, asked, overrides, vlm_side)
    options = {"out": out, "store": store, "address": address, "dry_run": dry_run, "progress": progress}
    return _run("caption", images, settings, options)


def embed(
    images: Place,
    *,
    model: Place | None = None,
    out: Place | None = None,
    store: Place | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Embed images with a vision encoder as it is. Returns what `raycap embed --json` prints."""
    settings = _settings("embed", "embeddings", model, {}, overrides, encoder_side)
    options = {"out": out, "store": store, "address": address, "dry_run": dry_run, "progress": progress}
    return _run("embed", images, settings, options)


def _run(job: str, images: Place, settings: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    return run(bundled_job(job), data=images, overrides=settings, **options)


def _settings(
    job: str,
    step: str,
    model: Place | None,
    asked: Mapping[str, Any],
    overrides: Mapping[str, Any] | None,
    side_of: Callable[[Source], int | None],
) -> dict[str, Any]:
    """What to change in the job. Unless they say otherwise, images get the size that the model takes."""
    given = {f"{step}.model": None if model is None else str(model), **asked}
    settings = {path: value for path, value in given.items() if value is not None}
    written = read_job(bundled_job(job))
    chosen = validate(overridden(overridden(written, settings), overrides or {})).steps[step].model_names()
    # The job file has the size for its own model, which need not be asked then.
    is_own = chosen.get("model") in (None, written["steps"][step]["model"])
    if side := None if is_own else side_of(resolve(chosen["model"])):
        settings["pixels.size"] = min(max(side, _SMALLEST), _LARGEST)
    return settings | dict(overrides or {})
