"""A result is a folder named by its fingerprint. It counts as stored once its record is written."""

import hashlib
import json
from functools import cached_property
from typing import Any

from raycap.store.folder import Folder

RECORD = "result.json"


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


class Result(Folder):
    @property
    def is_stored(self) -> bool:
        return self.exists(RECORD)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What the step said of its result."""
        return dict(self.read_record(RECORD)["facts"])

    def commit(self, identity: dict[str, Any], facts: dict[str, Any], seconds: float) -> None:
        self.write_record(RECORD, {"identity": identity, "seconds": round(seconds, 2), "facts": facts})
        for name in self.names():
            if name.endswith(".partial"):
                self.remove(name)


def result_for(store: Folder, label: str, identity: dict[str, Any]) -> Result:
    return Result(f"{store.address}/{label}-{fingerprint(identity)}")
