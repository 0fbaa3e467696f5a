"""`caption` and `embed`: a published model on images that have no labels. Each runs a bundled job."""

from collections.abc import Callable, Mapping
from typing import Any

from raycap.api.given_tables import Table
from raycap.api.run import run
from raycap.decoding.settings import Decoding
from raycap.errors import InputError, suggest
from raycap.files import Place
from raycap.job.spec.bundled import bundled_job
from raycap.job.spec.files import overridden, read_job
from raycap.job.spec.schema import validate
from raycap.models.configs import transformers_config
from raycap.models.image_sizes import encoder_side, vlm_side
from raycap.pretrained import Source, resolve

_SMALLEST, _LARGEST = 16, 2048


def caption(
    images: Place | Table,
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
    settings = _settings("caption", "base", model, asked, overrides, _for_vlm)
    job = bundled_job("caption")
    return run(
        job,
        data=images,
        out=out,
        store=store,
        overrides=settings,
        address=address,
        dry_run=dry_run,
        progress=progress,
    )


def embed(
    images: Place | Table,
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
    settings = _settings("embed", "embeddings", model, {}, overrides, _for_encoder)
    job = bundled_job("embed")
    return run(
        job,
        data=images,
        out=out,
        store=store,
        overrides=settings,
        address=address,
        dry_run=dry_run,
        progress=progress,
    )


def _settings(
    job: str,
    step: str,
    model: Place | None,
    asked: Mapping[str, Any],
    overrides: Mapping[str, Any] | None,
    suited_to: Callable[[Source], dict[str, Any]],
) -> dict[str, Any]:
    """What to change in the job, whose `step` names the model. `overrides` have the last word."""
    given = {f"{step}.model": None if model is None else str(model), **asked}
    settings = {path: value for path, value in given.items() if value is not None} | dict(overrides or {})
    written = read_job(bundled_job(job))
    chosen = validate(overridden(written, settings)).steps[step].model_names().get("model")
    # The job file already suits its own model.
    if chosen is None or chosen == written["steps"][step]["model"]:
        return settings
    return suited_to(resolve(chosen)) | settings


def _for_vlm(source: Source) -> dict[str, Any]:
    """Qwen-VL takes an image in its own proportions. The others take a square."""
    if getattr(transformers_config(source), "model_type", "").startswith("qwen"):
        return {}
    return {"base.own_shape": False, "pixels.shape": "stretch", **_sized(vlm_side(source))}


def _for_encoder(source: Source) -> dict[str, Any]:
    return _sized(encoder_side(source))


def _sized(side: int | None) -> dict[str, Any]:
    return {"pixels.size": min(max(side, _SMALLEST), _LARGEST)} if side else {}
