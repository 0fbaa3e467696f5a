"""Takes secrets from `raycap submit` to a job's processes without Ray's records seeing them.

Ray stores and shows a job's environment, metadata, command and packages. So the driver makes a key pair
that it keeps in memory, and the submitter uploads the secrets encrypted to it by HPKE (RFC 9180). Each
worker gets them from the driver in the same way. The head's key-value store carries public keys and encrypted
parcels, and nothing else.

Ray Data's helper processes keep the secrets in memory after the job.
"""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import sha256
from threading import Event, Thread
from typing import Any

from raycap.engine.ray_internals import HeadNotes
from raycap.errors import RaycapError

WORKER_SETUP = {"worker_process_setup_hook": f"{__name__}.fetch"}
"""For the `runtime_env` of a driver that will call `shared`."""

_PURPOSE = b"raycap job secrets"
_POLL_SECONDS, _WAIT_SECONDS = 0.1, 120
_notes = HeadNotes()


def parcel_name(public_key: str) -> str:
    return f"_ray_pkg_{sha256(public_key.encode()).hexdigest()[:32]}.zip"


def new_key() -> tuple[Any, str]:
    """A private key, and its public half as text."""
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    key = X25519PrivateKey.generate()
    return key, key.public_key().public_bytes_raw().hex()


def _suite() -> Any:
    from cryptography.hazmat.primitives import hpke

    return hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)


def seal(secrets: Mapping[str, str], public_key: str) -> bytes:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

    receiver = X25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
    return bytes(_suite().encrypt(json.dumps(dict(secrets)).encode(), receiver, _PURPOSE))


def unseal(parcel: bytes, key: Any) -> dict[str, str]:
    return dict(json.loads(_suite().decrypt(parcel, key, _PURPOSE)))


def _place(public_key: str) -> str:
    return f"gcs://{parcel_name(public_key)}"


def receive(announce: Callable[[str], object]) -> dict[str, str]:
    """Announces a new public key, and waits for what is sealed to it."""
    key, public = new_key()
    announce(public)
    deadline = time.monotonic() + _WAIT_SECONDS
    while (parcel := _notes.get(_place(public))) is None:
        if time.monotonic() > deadline:
            raise RaycapError("The job's secrets did not arrive. Submit it again.")
        time.sleep(_POLL_SECONDS)
    _notes.delete(_place(public))
    return unseal(parcel, key)


@contextmanager
def shared(secrets: Mapping[str, str]) -> Iterator[None]:
    """Sets the variables here, and in each worker that the job starts from now on."""
    from ray.exceptions import RpcError

    desk, over = _desk(), Event()

    def serve() -> None:
        while not over.wait(_POLL_SECONDS):
            with suppress(RpcError):
                for request in _notes.keys(f"{desk}/"):
                    public = request.rpartition("/")[2]
                    _notes.put(_place(public), seal(secrets, public))
                    _notes.delete(request)

    os.environ.update(secrets)
    _notes.put(desk, "open")
    (server := Thread(target=serve, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        server.join()
        _notes.delete(desk, as_prefix=True)


def fetch() -> None:
    """Ray calls this in each new worker of the job. A worker cannot call an actor this early."""
    # Ray's own long-lived actors may restart after the job that first made them has ended.
    if _notes.has(desk := _desk()):
        with suppress(RaycapError):
            os.environ.update(receive(lambda public: _notes.put(f"{desk}/{public}", "asks")))


def _desk() -> str:
    import ray

    return f"raycap-secrets-{ray.get_runtime_context().get_job_id()}"
