import os
import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from raycap.engine.forks import map_on_forks

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


@pytest.mark.parametrize(("items", "count"), [(0, 2), (1, 3), (40, 3)])
def test_each_item_is_done_once_by_a_copy_and_no_copy_is_left(items, count):
    found = list(map_on_forks(lambda item: (item**2, os.getpid()), range(items), count))
    assert sorted((item, square) for item, (square, _) in found) == [(n, n * n) for n in range(items)]
    workers = {pid for _, (_, pid) in found}
    assert len(workers) == min(items, count)
    assert not any(map(psutil.pid_exists, workers))


def test_the_caller_does_what_killed_copies_leave():
    caller = os.getpid()

    def work(item):
        if item >= 3 and os.getpid() != caller:
            os.kill(os.getpid(), signal.SIGKILL)
        return -item

    assert sorted(map_on_forks(work, range(10), 2)) == [(n, -n) for n in range(10)]


def test_the_caller_does_all_where_it_may_not_fork(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert list(map_on_forks(abs, [-1, -2], 2)) == [(-1, 1), (-2, 2)]


def test_an_error_is_raised_in_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(map_on_forks(lambda item: 1 / item, [1, 0, 2], 2))


def test_closing_ends_a_copy_that_is_still_at_work():
    before = set(psutil.Process().children())
    with closing(map_on_forks(lambda waits: waits and signal.pause(), [False, True], 2)) as results:
        next(results)
        copies = set(psutil.Process().children()) - before
    assert len(copies) == 2
    assert not any(each.is_running() for each in copies)


def test_busy_copies_end_when_their_caller_is_killed():
    script = """
import os, signal
from raycap.engine.forks import map_on_forks
for _ in map_on_forks(lambda waits: waits and signal.pause(), [False, True, True], 3):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    # The copies hold the captured output open for as long as they live.
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120, check=False)
    assert (ended.returncode, ended.stderr) == (-signal.SIGKILL, b"")
