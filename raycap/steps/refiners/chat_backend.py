"""Connects a step to its chat model: one that raycap loads, or one behind an endpoint."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from raycap.chat.messages import Chat
from raycap.chat.settings import Endpoint
from raycap.engine.kept_models import kept
from raycap.engine.resources import Placement, Resources, Work
from raycap.models import kinds
from raycap.pretrained import Source
from raycap.settings import Precision, Quantize
from raycap.steps.core.contract import Model
from raycap.steps.core.inference import InferenceStep, worker_device
from raycap.steps.core.stage import BatchSize, Site
from raycap.store.folder import Folder

REPLIES = "replies"
# Several rounds of requests in a batch, so that its slowest reply idles the others only briefly.
_ROUNDS = 4
_GPU_BATCH = 16


class Chatting(InferenceStep):
    model: Annotated[str | None, Model(kinds.CHAT)] = None
    """A chat model to load: a hub name or a folder. Give this or `endpoint`."""
    endpoint: Endpoint | None = None
    """An OpenAI-compatible server to ask. Give this or `model`."""
    precision: Literal[Precision, "fp8"] = "auto"  # type: ignore[assignment]
    """The model's number format. `auto` is bf16 on a GPU that has it, and fp32 elsewhere. `native` also
    takes bf16 on a CPU that has it. `fp8` is for Ada and Hopper GPUs and later ones, and is emulated
    elsewhere."""
    quantize: Quantize | None = None
    """`int8` holds the weights of the model's layers in 8 bits, and `nf4` in 4."""
    split_images: bool = False
    """Lets a model of the Idefics family, SmolVLM among them, read each image as several tiles."""
    image_size: int | None = Field(None, ge=16)
    """The longest side at which the model is shown an image."""

    @model_validator(mode="after")
    def _one_backend(self) -> Self:
        if (self.model is None) == (self.endpoint is None):
            raise ValueError("give either `model`, a hub name or a folder, or `endpoint: {url, model}`")
        if self.endpoint and (self.quantize or self.split_images):
            raise ValueError("quantize and split_images are for a model that raycap loads, not an endpoint")
        if self.endpoint and (self.resources.workers or 1) > self.endpoint.concurrency:
            raise ValueError("resources.workers is above endpoint.concurrency")
        return self

    def calls_endpoint(self) -> bool:
        return self.endpoint is not None

    def needs(self) -> tuple[Work, Resources] | None:
        if self.endpoint is None:
            return super().needs()
        return self.work, Resources(
            workers=self.resources.workers or 1, cpus=self.resources.cpus or 1, gpus=0
        )

    @property
    def streams(self) -> bool:
        return False  # Rows that failed are made again by the next run, and none may be built on them yet.

    def batch(self, placement: Placement, on_cpu: int, on_gpu: int = _GPU_BATCH) -> BatchSize:
        if self.endpoint:
            on_cpu = _ROUNDS * (self.endpoint.concurrency // placement.workers)
        return super().batch(placement, on_cpu, on_gpu)

    def chat(self, site: Site) -> Callable[[], Chat]:
        """Call the result on the worker. The key is read there, so it never travels with the work."""
        if self.endpoint is None:
            return partial(self._local, site.node.models["model"], site.placement)
        share = self.endpoint.concurrency // site.placement.workers
        return partial(self._remote, self.endpoint, site.store and site.store / REPLIES, share)

    def _local(self, source: Source, placement: Placement) -> Chat:
        from raycap.chat.loading import load_generator
        from raycap.chat.local import LocalChat

        device = worker_device(placement, self.precision)

        def load() -> Chat:
            model, processor = load_generator(source, device, self.quantize)
            return LocalChat(model, processor, device, self.split_images, self.image_size)

        return kept(("chat", source, device, self.quantize, self.split_images, self.image_size), load)

    def _remote(self, endpoint: Endpoint, replies: Folder | None, concurrency: int) -> Chat:
        from raycap.chat.endpoint import EndpointChat

        return EndpointChat(endpoint, replies, concurrency, self.image_size)
