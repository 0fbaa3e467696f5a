"""Typed settings of the chat backends."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator

from raycap.decoding.settings import Decoding
from raycap.settings import SPEED_ONLY, Settings

_NOT_IN_THE_PROTOCOL = ("min_tokens", "length_penalty", "repetition_penalty", "no_repeat_ngram", "top_k")
_RESERVED = ("model", "messages", "stream", "n")


class Endpoint(Settings):
    """An OpenAI-compatible server."""

    # No message here repeats a value, which may be a misplaced key.

    url: str
    """The server's base address, such as http://127.0.0.1:8000/v1."""
    model: str = Field(min_length=1)
    """The model's name on that server."""
    extra: dict[str, JsonValue] = Field(default_factory=dict)
    """More fields for each request's body. A null removes one of raycap's own."""
    key_variable: Annotated[str | None, SPEED_ONLY] = None
    """The name of the environment variable that holds the key."""
    concurrency: Annotated[int, SPEED_ONLY] = Field(8, ge=1, le=1000)
    """Requests in flight, over all of the step's workers."""
    timeout: Annotated[float, SPEED_ONLY] = Field(120.0, gt=0)
    """The seconds of silence after which an attempt fails."""
    retries: Annotated[int, SPEED_ONLY] = Field(3, ge=0, le=20)
    """How often a request is repeated after a 429, a 5xx, a timeout or a lost connection."""

    @field_validator("url")
    @classmethod
    def _plain_address(cls, url: str) -> str:
        try:
            parts = urlsplit(url)
            sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            sound = False
        if not sound or re.search(r"\s", url):
            raise ValueError("needs an http or https address, such as http://127.0.0.1:8000/v1")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("a job is stored, so its url takes no password or query. Use key_variable")
        return url.rstrip("/")

    @field_validator("key_variable")
    @classmethod
    def _a_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("needs the name of an environment variable, in capitals, and not the key itself")
        return name

    @field_validator("extra")
    @classmethod
    def _not_reserved(cls, extra: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := [name for name in _RESERVED if name in extra]:
            raise ValueError(f"raycap sets '{taken[0]}' itself")
        return extra


def beyond_endpoints(settings: Decoding) -> list[str]:
    """The settings in use that the chat completions protocol has no field for."""
    plain = Decoding()
    beams = ["beams"] if settings.beams > 1 and not settings.sample else []
    return beams + [name for name in _NOT_IN_THE_PROTOCOL if getattr(settings, name) != getattr(plain, name)]
