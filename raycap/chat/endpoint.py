"""Chat through an OpenAI-compatible server."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

from raycap.chat.control_tokens import plain_for_any
from raycap.chat.messages import EMPTY, THINKING, Failure, GuideFor, Reply, Request, reply_of
from raycap.chat.pictures import data_url, picture
from raycap.chat.settings import Endpoint
from raycap.decoding.settings import Decoding
from raycap.errors import InputError
from raycap.extras import needing
from raycap.records import Candidate
from raycap.thoughts import answer_in, only_thoughts

_MALFORMED = Failure("the reply is not a chat completion")
# A shorter key is a stand-in such as EMPTY, which an honest caption might hold.
_SHORTEST_SECRET = 8
_TELLING = 4
_OLD_LIMIT, _NEW_LIMIT = "max_tokens", "max_completion_tokens"
# For each of these that a request leaves out, vLLM takes the value in the model's generation_config.json.
_TURNED_OFF = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
_REFUSED = "status 4(00|22)"


class Replies(Protocol):
    """Files that every worker sees. A write is all or nothing."""

    def exists(self, name: str) -> bool: ...
    def read(self, name: str) -> bytes: ...
    def write(self, name: str, content: bytes) -> None: ...


class EndpointChat:
    """Stores each good reply under a digest of its request, and never asks for that one again.

    Without `replies`, it keeps nothing.
    """

    tokenizer = None

    def __init__(
        self, endpoint: Endpoint, replies: Replies | None, concurrency: int, image_size: int | None = None
    ) -> None:
        with needing("endpoint", "An endpoint"):
            import openai
        self.endpoint, self.replies = endpoint, replies
        self.concurrency, self.image_size = concurrency, image_size
        self._key, self._needs_new_limit = _key_of(endpoint), False
        self._turned_off = {name: each for name, each in _TURNED_OFF.items() if name not in endpoint.extra}
        self._takes_those: bool | None = None
        self._client = openai.OpenAI(
            base_url=endpoint.url,
            # Given no key, the client would send OPENAI_API_KEY to whichever server the job names.
            api_key=self._key or "none",
            default_headers={"OpenAI-Organization": openai.Omit(), "OpenAI-Project": openai.Omit()},
            timeout=endpoint.timeout,
            max_retries=endpoint.retries,
            # A redirect would take the images to a place that the job does not name.
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    def ask(
        self,
        requests: Sequence[Request],
        settings: Decoding,
        keys: Sequence[int],
        guide: GuideFor | None = None,
    ) -> list[Reply]:
        """Many servers ignore `n`, so each sampled candidate is a request of its own."""
        bodies: dict[str, dict[str, Any]] = {}
        rows = []
        for request, key in zip(requests, keys, strict=True):
            messages = [{"role": "user", "content": self._content(request)}]
            row = {}
            for candidate in range(settings.candidates if settings.sample else 1):
                body = self._body(messages, settings, key, candidate)
                digest = _digest([self.endpoint.url, body, candidate])
                row[f"{digest[:2]}/{digest}.json"] = body
            bodies |= row
            rows.append(list(row))
        with ThreadPoolExecutor(self.concurrency) as pool:
            answers = dict(zip(bodies, pool.map(self._answer, bodies, bodies.values()), strict=True))
        return [_together([answers[name] for name in row]) for row in rows]

    def _content(self, request: Request) -> Any:
        text = plain_for_any(request.prompt)
        urls = [data_url(picture(pixels, self.image_size)) for pixels in request.images]
        images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return [*images, {"type": "text", "text": text}] if images else text

    def _body(self, messages: Any, settings: Decoding, key: int, candidate: int) -> dict[str, Any]:
        fields: dict[str, Any] = {_OLD_LIMIT: settings.max_tokens, "temperature": 0}
        if settings.sample:
            seed = int(_digest([key, settings.seed, candidate]), 16) % 2**31
            fields |= {"temperature": settings.temperature, "top_p": settings.top_p, "seed": seed}
        fields = {name: value for name, value in (fields | self.endpoint.extra).items() if value is not None}
        return {"model": self.endpoint.model, "messages": messages, "extra_body": fields}

    def _answer(self, name: str, body: dict[str, Any]) -> str | Failure:
        if self.replies and self.replies.exists(name):
            with suppress(ValueError, KeyError, TypeError):
                if answer_in((stored := json.loads(self.replies.read(name)))["text"]):
                    return Candidate(stored["text"], is_cut="is_cut" in stored)
        answer = self._post_with_either_limit(body)
        if self.replies and isinstance(answer, str):
            mark = {"is_cut": True} if getattr(answer, "is_cut", False) else {}
            self.replies.write(name, json.dumps({"text": answer} | mark).encode())
        return answer

    def _post_with_either_limit(self, body: dict[str, Any]) -> str | Failure:
        """Newer OpenAI models refuse `max_tokens`, and older servers ignore the field that replaces it.

        A reply is stored under the request with `max_tokens`, whichever was sent.
        """
        fields = dict(body["extra_body"])
        if _OLD_LIMIT not in fields:
            return self._post_with_no_defaults(body)
        if not self._needs_new_limit:
            answer = self._post_with_no_defaults(body)
            if not _is_refusal(answer, _NEW_LIMIT):
                return answer
        limit = fields.pop(_OLD_LIMIT)
        answer = self._post_with_no_defaults(body | {"extra_body": {_NEW_LIMIT: limit} | fields})
        # A server may name both fields in refusing something else, such as a prompt that is too long.
        self._needs_new_limit |= isinstance(answer, str)
        return answer

    def _post_with_no_defaults(self, body: dict[str, Any]) -> str | Failure:
        """The protocol lacks the fields that turn a model's own settings off, so some servers refuse them."""
        if self._turned_off and self._takes_those is not False:
            answer = self._post(body | {"extra_body": self._turned_off | body["extra_body"]})
            if isinstance(answer, str):
                self._takes_those = True
            is_of_the_limit = _is_refusal(answer, _NEW_LIMIT) and not _is_refusal(answer, *_TURNED_OFF)
            if self._takes_those or is_of_the_limit or not _is_refusal(answer):
                return answer
        if isinstance(answer := self._post(body), str) and self._takes_those is None:
            self._takes_those = False
        return answer

    def _post(self, body: dict[str, Any]) -> str | Failure:
        """The client's exceptions hold the request and its key, so none of them leaves here."""
        import openai

        try:
            return self._text_of(self._client.chat.completions.with_raw_response.create(**body).content)
        except openai.APITimeoutError:
            return Failure(f"no reply in {self.endpoint.timeout:g} s")
        except openai.APIStatusError as error:
            status, said = error.status_code, self._without_key(error.response.text)
        except openai.OpenAIError:
            return Failure(f"no connection to {self.endpoint.url}")
        if status in (401, 403):
            advice = f"Check ${name}" if (name := self.endpoint.key_variable) else "Set endpoint.key_variable"
            raise InputError(f"{self.endpoint.url} refused access, with status {status}. {advice}.")
        if status in (404, 405) or status < 400:
            raise InputError(
                f"{self.endpoint.url} answered with status {status}. Check endpoint.url, which often ends "
                f"in /v1, and endpoint.model. {said}"
            )
        return Failure(f"status {status} {said}".strip())

    def _text_of(self, content: bytes) -> str | Failure:
        try:
            whole = (message := (choice := json.loads(content)["choices"][0])["message"])["content"]
            text = answer_in("" if whole is None else whole)
            text.encode()  # JSON can hold half of a surrogate pair, which no table can.
        except (ValueError, LookupError, TypeError):
            return _MALFORMED
        if len(self._key) >= _SHORTEST_SECRET and self._key in text:
            return Failure("the reply holds the key")
        if text:
            return Candidate(text, is_cut=choice.get("finish_reason") == "length")
        has_thought = (
            only_thoughts(whole or "") or message.get("reasoning") or message.get("reasoning_content")
        )
        return THINKING if has_thought else EMPTY

    def _without_key(self, said: str) -> str:
        """Servers quote a key whole, escaped or partly masked, so any word with a piece of it goes."""
        size = min(_TELLING, len(self._key))
        pieces = {self._key[start : start + size] for start in range(len(self._key) - size + 1)} - {""}
        words = ("[hidden]" if any(piece in word for piece in pieces) else word for word in said.split()[:60])
        return "".join(filter(str.isprintable, " ".join(words)))[:300]


def _is_refusal(answer: str | Failure, *fields: str) -> bool:
    """With `fields`, it must name one of them."""
    return isinstance(answer, Failure) and bool(re.match(f"{_REFUSED}.*({'|'.join(fields)})", answer.reason))


def _key_of(endpoint: Endpoint) -> str:
    if endpoint.key_variable is None:
        return ""
    key = os.environ.get(endpoint.key_variable, "").strip()
    if not re.fullmatch(r"[!-~]+", key):
        fault = "holds characters that no key has" if key else "is not set where the workers run"
        raise InputError(f"The environment variable {endpoint.key_variable} {fault}.")
    return key


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _together(answers: Sequence[str | Failure]) -> Reply:
    failures = [answer for answer in answers if isinstance(answer, Failure)]
    return failures[0] if failures else reply_of([each for each in answers if isinstance(each, str)])
