"""A client of Ray's Jobs API. It speaks plain HTTP, so this machine's Ray need not match the cluster's."""

import ipaddress
import json
import os
import re
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

from raycap.errors import InputError, RaycapError
from raycap.files import reading

ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
MAX_PACKAGE_BYTES = 100 * 2**20
_GREET_SECONDS, _CALL_SECONDS = 10, 120
_EXAMPLE = "the address of Ray's dashboard, such as http://127.0.0.1:8265"


class Unreachable(RaycapError):
    """No answer, or a server's error. Another try may go through."""


class _NoRedirects(HTTPRedirectHandler):
    """A redirect would take the token along."""

    def redirect_request(self, *_: Any) -> None:
        return None


class JobsApi:
    """Refuses a wrong address or token as it is made."""

    def __init__(self, address: str | None = None) -> None:
        self.url = _url(address)
        parts = urlsplit(self.url)
        on_loopback = _is_loopback(parts.hostname or "")
        self.is_exposed = parts.scheme == "http" and not on_loopback
        self._opener = build_opener(_NoRedirects, ProxyHandler({} if on_loopback else None))
        self._headers: dict[str, str] = {}
        self._token_from: str | None = None
        self.ray_version = self._greet()

    @property
    def has_token(self) -> bool:
        return bool(self._headers)

    def upload(self, name: str, content: bytes) -> str:
        """Returns the package's address in the cluster."""
        if len(content) > MAX_PACKAGE_BYTES:
            raise InputError(f"The package has {len(content) / 2**20:.0f} MiB, and Ray takes 100 at most.")
        self._call("PUT", f"/api/packages/gcs/{name}", content)
        return f"gcs://{name}"

    def hold(self, name: str) -> None:
        """Ray keeps a package for some minutes after it is asked for, and then while a job uses it."""
        self._send("GET", f"/api/packages/gcs/{name}")

    def submit(
        self, job: str, entrypoint: str, runtime_env: dict[str, Any], metadata: dict[str, str]
    ) -> None:
        body = {
            "submission_id": job,
            "entrypoint": entrypoint,
            "runtime_env": runtime_env,
            "metadata": metadata,
        }
        self._call("POST", "/api/jobs/", json.dumps(body).encode())

    def jobs(self) -> list[dict[str, Any]]:
        return list(self._json("GET", "/api/jobs/"))

    def job(self, job: str) -> dict[str, Any]:
        return dict(self._json("GET", job=job))

    def log(self, job: str) -> str:
        return str(self._json("GET", "/logs", job)["logs"])

    def stop(self, job: str) -> bool:
        """False if it had ended already."""
        return bool(self._json("POST", "/stop", job)["stopped"])

    def _greet(self) -> str:
        """The token goes only to a server that asks for one."""
        try:
            status, body = self._send("GET", "/api/version", seconds=_GREET_SECONDS)
            if status == 401:
                token, self._token_from = _token(self.url)
                self._headers = {"Authorization": f"Bearer {token}"}
                status, body = self._send("GET", "/api/version", seconds=_GREET_SECONDS)
        except Unreachable as error:
            raise InputError(f"{error} --address takes {_EXAMPLE}. Is the tunnel to it open?") from error
        self._require_access(status)
        try:
            return str(json.loads(body)["ray_version"])
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.url} is not Ray's Jobs API (HTTP {status}). --address takes {_EXAMPLE}."
            ) from None

    def _require_access(self, status: int) -> None:
        if status in (401, 403) and self._token_from:
            raise InputError(f"The cluster at {self.url} refuses the token from {self._token_from}.")
        if status in (401, 403):
            raise InputError(f"{self.url} refuses access (HTTP {status}).")

    def _json(self, method: str, path: str = "", job: str | None = None) -> Any:
        if job is not None:
            if not job.strip("."):
                raise InputError(f"'{job}' is not a job's ID. `raycap status` lists the jobs.")
            path = f"/api/jobs/{quote(job, safe='')}{path}"
        try:
            return json.loads(self._call(method, path, job=job))
        except ValueError:
            raise Unreachable(f"{self.url} answers with something other than JSON.") from None

    def _call(self, method: str, path: str, body: bytes | None = None, job: str | None = None) -> bytes:
        status, answer = self._send(method, path, body)
        self._require_access(status)
        if status == 404 and job:
            raise InputError(f"The cluster at {self.url} has no job {job}. `raycap status` lists its jobs.")
        if status != 200:
            # Ray answers with a whole traceback.
            why = answer.decode(errors="replace").strip().rpartition("\n")[2][:300]
            raise (Unreachable if status >= 500 else RaycapError)(f"{self.url} answers HTTP {status}: {why}")
        return answer

    def _send(
        self, method: str, path: str, body: bytes | None = None, seconds: int = _CALL_SECONDS
    ) -> tuple[int, bytes]:
        kind = {"Content-Type": "application/json" if method == "POST" else "application/octet-stream"}
        request = Request(self.url + path, body, self._headers | (kind if body else {}), method=method)
        try:
            try:
                with self._opener.open(request, timeout=seconds) as answer:
                    return answer.status, answer.read()
            except HTTPError as error:
                with error:
                    return error.code, error.read()
        except (OSError, UnicodeError) as error:
            raise Unreachable(f"Cannot reach {self.url}: {getattr(error, 'reason', error)}.") from error
        except HTTPException as error:
            raise Unreachable(f"{self.url} does not answer in HTTP.") from error


def _url(address: str | None) -> str:
    inherited = os.environ.get("RAY_ADDRESS", "")
    address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or (inherited if "://" in inherited else "")
    if not address:
        raise InputError(f"Give --address, or set RAY_API_SERVER_ADDRESS, to {_EXAMPLE}.")
    if re.search(r"[@?#]", address):
        raise InputError("--address takes no password or query. Put the token in RAY_AUTH_TOKEN.")
    url = address if "://" in address else f"http://{address}"
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and (parts.port or "://" in address)
    except ValueError:
        sound = False
    if not sound or re.search(r"\s", url):
        raise InputError(f"--address takes {_EXAMPLE}, not {address}.")
    return url.rstrip("/")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _token(url: str) -> tuple[str, str]:
    """The token and where it is from, looked for in Ray's own order."""
    token, source = os.environ.get("RAY_AUTH_TOKEN", "").strip(), "RAY_AUTH_TOKEN"
    if not token:
        named = os.environ.get("RAY_AUTH_TOKEN_PATH")
        file = Path(named or "~/.ray/auth_token").expanduser()
        source = "the file that RAY_AUTH_TOKEN_PATH names" if named else "~/.ray/auth_token"
        if not named and not file.exists():
            raise InputError(
                f"The cluster at {url} needs a token. Set RAY_AUTH_TOKEN to it, or RAY_AUTH_TOKEN_PATH to "
                "a file that holds it."
            )
        # The variable's value stays out of the message: it may be the token itself.
        if not os.path.isfile(file):
            raise InputError("RAY_AUTH_TOKEN_PATH names no file.")
        with reading(file):
            token = file.read_text("utf-8").strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise InputError(f"The token from {source} is empty, or has spaces or other odd characters.")
    return token, source
