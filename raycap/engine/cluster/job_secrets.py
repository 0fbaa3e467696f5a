"""Takes secrets from `raycap submit` to a job's processes without Ray's records seeing them.

Ray stores and shows a job's environment, metadata, command and packages. So the driver makes a key pair
that it keeps in memory, and the submitter uploads the secrets sealed to it. Each worker gets them from the
driver in the same way. The head's key-value store carries public keys and sealed parcels, and nothing else.
"""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import sha256
from threading import Event, Thread
from typing import Any

from raycap.errors import RaycapError

WORKER_SETUP = {"worker_process_setup_hook": f"{__name__}.fetch"}
"""For the `runtime_env` of a driver that will call `shared`."""

_KEY_BYTES = 32
# Each key seals one message, so the nonce may be fixed.
_NONCE = bytes(12)
_POLL_SECONDS, _WAIT_SECONDS = 0.1, 120


def parcel_name(public_key: str) -> str:
    return f"_ray_pkg_{sha256(public_key.encode()).hexdigest()[:32]}.zip"


def new_key() -> tuple[Any, str]:
    """A private key, and its public half as text."""
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    key = X25519PrivateKey.generate()
    return key, key.public_key().public_bytes_raw().hex()


def _cipher(own: Any, theirs: bytes, both: bytes) -> Any:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
    from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    agreed = own.exchange(X25519PublicKey.from_public_bytes(theirs))
    return ChaCha20Poly1305(HKDF(SHA256(), _KEY_BYTES, salt=None, info=both).derive(agreed))


def seal(secrets: Mapping[str, str], public_key: str) -> bytes:
    key, public = new_key()
    sender, receiver = bytes.fromhex(public), bytes.fromhex(public_key)
    cipher = _cipher(key, receiver, sender + receiver)
    return sender + bytes(cipher.encrypt(_NONCE, json.dumps(dict(secrets)).encode(), None))


def unseal(parcel: bytes, key: Any) -> dict[str, str]:
    sender = parcel[:_KEY_BYTES]
    cipher = _cipher(key, sender, sender + key.public_key().public_bytes_raw())
    return dict(json.loads(cipher.decrypt(_NONCE, parcel[_KEY_BYTES:], None)))


def _place(public_key: str) -> str:
    return f"gcs://{parcel_name(public_key)}"


def receive(announce: Callable[[str], object]) -> dict[str, str]:
    """Announces a new public key, and waits for what is sealed to it."""
    from ray.experimental import internal_kv

    key, public = new_key()
    announce(public)
    deadline = time.monotonic() + _WAIT_SECONDS
    while (parcel := internal_kv._internal_kv_get(_place(public))) is None:
        if time.monotonic() > deadline:
            raise RaycapError("The job's secrets did not arrive. Submit it again.")
        time.sleep(_POLL_SECONDS)
    internal_kv._internal_kv_del(_place(public))
    return unseal(parcel, key)


@contextmanager
def shared(secrets: Mapping[str, str]) -> Iterator[None]:
    """Sets the variables here, and in each worker that the job starts from now on."""
    from ray.exceptions import RpcError
    from ray.experimental import internal_kv

    desk, over = _desk(), Event()

    def serve() -> None:
        while not over.wait(_POLL_SECONDS):
            with suppress(RpcError):
                for request in internal_kv._internal_kv_list(f"{desk}/"):
                    public = request.decode().rpartition("/")[2]
                    internal_kv._internal_kv_put(_place(public), seal(secrets, public))
                    internal_kv._internal_kv_del(request)

    os.environ.update(secrets)
    internal_kv._internal_kv_put(desk, "open")
    (server := Thread(target=serve, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        server.join()
        internal_kv._internal_kv_del(desk, del_by_prefix=True)


def fetch() -> None:
    """Ray calls this in each new worker of the job. A worker cannot call an actor this early."""
    from ray.experimental import internal_kv

    # Ray's own long-lived actors may restart after the job that first made them has ended.
    if internal_kv._internal_kv_exists(desk := _desk()):
        with suppress(RaycapError):
            os.environ.update(
                receive(lambda public: internal_kv._internal_kv_put(f"{desk}/{public}", "asks"))
            )


def _desk() -> str:
    import ray

    return f"raycap-secrets-{ray.get_runtime_context().get_job_id()}"
