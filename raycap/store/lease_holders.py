"""Names the process that holds a lease, so that another on its machine can tell when it has died."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any


def this_process() -> dict[str, Any]:
    pid = os.getpid()
    return {"host": socket.gethostname(), "machine": _machine(), "pid": pid, "started": _state(pid)[1]}


def is_here(holder: Mapping[str, Any]) -> bool:
    """Whether its process ID means the same in this process."""
    return (holder.get("host"), holder.get("machine")) == (socket.gethostname(), _machine())


def has_died(holder: Mapping[str, Any]) -> bool:
    """False where that cannot be known."""
    if not is_here(holder):
        return False
    try:
        os.kill(holder["pid"], 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    state, started = _state(holder["pid"])
    return state == "Z" or started not in ("", holder["started"])


def _machine() -> str:
    """Containers can share a host name and a kernel, and still count their processes apart."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return ""


def _state(pid: int) -> tuple[str, str]:
    """The process's state, and its start in ticks since boot, which tells it from a later one with its ID."""
    with suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields[0], fields[19]
    return "", ""
