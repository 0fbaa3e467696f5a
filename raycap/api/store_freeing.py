"""What `raycap store --free` removes: unused results, and all that a store knows of removed images.

Copying borrowed rows out of their lenders needs room. Without it, the rest is freed and the command fails.
While a job runs on the store, its lenders and all digests and replies stay.
"""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from raycap.api.store_claims import User, users_of
from raycap.files import is_local
from raycap.steps.refiners.chat_backend import REPLIES
from raycap.storage_retries import StorageError, hurried
from raycap.store.digests import Digests
from raycap.store.folder import Folder
from raycap.store.image_digests import ImageDigests
from raycap.store.leases import Lease, Watch
from raycap.store.lending import take_over
from raycap.store.results import RECORD, Result
from raycap.store.usage import IMAGES, JOB_LEASE, RUNS

_DIGEST = re.compile(r"listed-[0-9a-f]{20}|[0-9a-f]{64}")
_REPLY = re.compile(r"[0-9a-f]{2}/\.?[0-9a-f]{64}\.json(\.[0-9a-f]{32}\.partial)?")


@dataclass
class Freeing:
    store: Folder
    watch: Watch
    users: list[User]
    forgotten: list[User]
    unfinished: bool
    noted: object
    """The listing of the notes from which `users` were read."""
    copied_bytes: int = 0
    is_postponed: bool = False
    """Whether a running job has kept it from removing digests and replies."""
    failures: list[str] = field(default_factory=list)

    def needed(self, busy: bool = False) -> set[str]:
        """By all runs, or by the `busy` ones. It asks again whenever a job has left a note since."""
        if self.noted != (noted := (self.store / RUNS).files()):
            self.noted, self.users = noted, self.users + users_of(self.store, self.watch.look())
        dropped = {user.notes.key for user in self.forgotten}
        return {
            name
            for user in self.users
            if user.state == "running" or not (busy or user.notes.key in dropped)
            for name in user.needs(self.unfinished)
        }

    def would_free(self, spare: Sequence[Result]) -> set[str]:
        return {result.name for result in spare} - self.needed() - self._lenders(self.needed(busy=True))

    def free(self, spare: Sequence[Result]) -> set[str]:
        """Removes those that no run needs, and returns their names. Lenders go last, which needs room."""
        freed = self._remove(spare)
        needed = self.needed()
        for name in sorted(needed - self.needed(busy=True)):
            if leaving := set((borrower := self._result(name)).lenders) - needed:
                self._take_over(borrower, leaving, needed)
                freed |= self._remove([each for each in spare if each.name in leaving])
        return freed

    def _result(self, name: str) -> Result:
        return Result(f"{self.store.address}/{name}")

    def _lenders(self, names: set[str]) -> set[str]:
        return {lender for name in names for lender in self._result(name).lenders}

    def _remove(self, spare: Sequence[Result]) -> set[str]:
        freed, needed = set(), self.needed()
        lenders = self._lenders(needed)
        for result in spare:
            if result.name in needed or result.name in lenders:
                continue
            with if_idle(result.name, self.watch) as idle:
                if needed != (needed := self.needed()):
                    lenders = self._lenders(needed)
                if idle and result.name not in needed and result.name not in lenders:
                    # The record goes first, so that half a result never passes for a whole one.
                    for name in (RECORD, *result.own_files()):
                        result.unlink(name)
                    result.prune()
                    freed.add(result.name)
        return freed

    def _take_over(self, borrower: Result, leaving: set[str], staying: set[str]) -> None:
        size = sum(entry.size for name in leaving for entry in self._result(name).files().values())
        if is_local(self.store.fs) and size > shutil.disk_usage(self.store.path).free:
            self.failures.append(
                f"There is no room to copy the rows that {borrower.name} has borrowed, up to {size:,} bytes, "
                "so its lenders stay, with any removed image's rows. Make room, and give --free again."
            )
            return
        with if_idle(borrower.name, self.watch) as idle:
            if idle:
                self.copied_bytes += take_over(borrower, staying)

    def forget_images(self, left: Sequence[Result]) -> None:
        """Removes the digests of the splits that no run and none of these results is of.

        An endpoint's replies do not say which images they tell of, so all go if an image has been removed.
        """
        leases = self.watch.look()
        if any(name.startswith(JOB_LEASE) and not seen.is_over for name, seen in leases.items()):
            self.is_postponed = True
            return
        needed = self.needed()
        identities = [(each.record() or {}).get("identity") for each in left]
        identities += [(self._result(name).record() or {}).get("identity") for name in needed]
        used = {*_DIGEST.findall(json.dumps(identities)), *(name.removeprefix(IMAGES) for name in needed)}
        ImageDigests(Digests(self.store), None).forget(
            used.__contains__, partial(_clear, self.store / REPLIES)
        )

    def tidy(self, users: list[User]) -> None:
        """Removes the notes and leases that no longer stand for anything."""
        now = {user.notes.key: user for user in users_of(self.store, self.watch.look())}
        for user in users:
            current = now.get(user.notes.key, user)
            is_void = user in self.forgotten or (current.state == "gone" and not current.finished)
            for name in user.files if current.state != "running" else ():
                if is_void or (self.unfinished and name.count(".") > 1):
                    (self.store / RUNS).unlink(name)
        for name, seen in self.watch.seen.items():
            if name.startswith(JOB_LEASE) and seen.is_over:
                self.watch.folder.unlink(f"{name}.{seen.generation}.json")


def _clear(replies: Folder) -> None:
    for name in filter(_REPLY.fullmatch, replies.files()):
        replies.unlink(name)
    replies.prune()


@contextmanager
def if_idle(name: str, watch: Watch) -> Iterator[bool]:
    """Holds a lease, unless a job does. A store that is too full for a lease must still be freed."""
    own = Watch(watch.folder.parent)
    own.seen = dict(watch.seen)
    lease = Lease(own, [name])
    try:
        try:
            with hurried():
                idle = lease.take() is None
        except StorageError:
            idle = all(seen.is_over for seen in own.look([name]).values())
        yield idle
    finally:
        lease.release()
