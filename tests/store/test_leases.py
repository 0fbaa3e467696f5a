"""Two jobs on one store."""

import json
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import pytest

from raycap.job.execution import making
from raycap.store import lease_holders
from raycap.store.folder import Folder
from raycap.store.leases import TERM, Lease, Lost, Watch, leased
from raycap.store.results import Result, holding
from tests.store import kinds
from tests.store.conftest import answers, run, stamps

HOLD = """
import sys
from raycap.store.results import Result, holding
result = Result(sys.argv[1])
with holding([result]):
    print("held", flush=True)
    input()
    result.write("weights", b"late")
"""
ELSEWHERE = {"token": "theirs", "host": "elsewhere", "machine": "", "pid": 1, "started": "", "seconds": 0.3}


@pytest.fixture
def holder(tmp_path):
    """Another process that holds the lease on `result`, and writes once it is sent a line."""
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, tmp_path / "result"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout.readline() == "held\n"
        yield process
        process.kill()


def never(other):
    raise AssertionError(f"waited for {other}")


def winners(store, contenders=6):
    """How many of several who try at the same moment get a lease."""
    leases, start = [Lease(Watch(store), ["a", "b"]) for _ in range(contenders)], Barrier(contenders)

    def take(lease):
        start.wait()
        return lease.take() is None

    with ThreadPoolExecutor(contenders) as pool:
        won = sum(pool.map(take, leases))
    for lease in leases:
        lease.release()
    return won


def test_one_of_many_gets_a_lease_whether_it_is_free_or_its_holder_is_dead(tmp_path):
    store = Folder(tmp_path)
    dead = json.dumps(lease_holders.this_process() | {"token": "released long ago"}).encode()
    for attempt in range(10):
        if attempt % 2:
            store.write("leases/b.3.json", dead)
        assert (winners(store), (store / "leases").files()) == (1, {})


def test_a_live_holder_is_waited_for_and_a_killed_one_is_not(holder, tmp_path):
    lease = Lease(Watch(Folder(tmp_path)), ["other", "result"])
    assert str(lease.take()).startswith(f"process {holder.pid} on ")
    assert set(Folder(tmp_path / "leases").files()) == {"result.0.json"}
    holder.kill()
    holder.stdout.read()
    with leased(Folder(tmp_path), ["result"]) as tickets:
        assert set(Folder(tmp_path / "leases").files()) == {tickets["result"].file} == {"result.1.json"}


def test_a_process_that_only_has_the_dead_holders_id_does_not_hold_its_lease(holder, tmp_path):
    record = json.loads((tmp_path / "leases/result.0.json").read_text())
    assert not lease_holders.has_died(record)
    assert lease_holders.has_died(record | {"started": "1"})
    assert not lease_holders.has_died(record | {"started": "1", "machine": "another container"})


def test_a_lease_from_another_machine_stands_for_as_long_as_it_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setenv(TERM, "0.3")
    store, looks = Folder(tmp_path), []
    store.write("leases/result.0.json", json.dumps(ELSEWHERE).encode())

    def renew(other):
        looks.append(other.silent)
        if len(looks) <= 12:
            store.write("leases/result.0.json", json.dumps(ELSEWHERE | {"renewal": len(looks)}).encode())

    with leased(store, ["result"], renew) as tickets:
        assert (looks[:13], looks[-1] > 0, tickets["result"].generation) == ([0] * 13, True, 1)


def test_a_takeover_that_comes_too_late_leaves_the_new_holder_alone(tmp_path, monkeypatch):
    store, create = Folder(tmp_path), Folder.create
    store.write(
        "leases/result.3.json", json.dumps(lease_holders.this_process() | {"token": "released"}).encode()
    )
    newcomer = Lease(Watch(store), ["result"])

    def slowly(self, name, content):
        monkeypatch.undo()
        with leased(store, ["result"], never):
            pass
        assert newcomer.take() is None
        return create(self, name, content)

    monkeypatch.setattr(Folder, "create", slowly)
    assert Lease(Watch(store), ["result"]).take().holder == newcomer.holder | {"renewal": 0}
    assert newcomer.tickets["result"].stands()
    newcomer.release()


def test_a_holder_renews_its_lease(tmp_path, monkeypatch):
    monkeypatch.setenv(TERM, "0.3")
    with leased(Folder(tmp_path), ["result"]):
        watch = Watch(Folder(tmp_path))
        while not watch.look()["result"].renewed:
            Event().wait(0.02)
    assert watch.look() == {}


def test_a_holder_that_stalled_cannot_write_over_its_successor(tmp_path, monkeypatch, request):
    monkeypatch.setenv(TERM, "0.5")
    holder, result = request.getfixturevalue("holder"), Result(tmp_path / "result")
    holder.send_signal(signal.SIGSTOP)
    with holding([result]):
        result.write("weights", b"ours")
        holder.send_signal(signal.SIGCONT)
        assert "Lost: Another job has taken over result" in holder.communicate("\n")[1]
        result.commit({}, {}, 0)
    assert (result.read("weights"), result.is_stored) == (b"ours", True)


def test_a_worker_cannot_write_once_its_drivers_lease_is_gone(tmp_path):
    result = Result(tmp_path / "result")
    with holding([result]):
        on_worker = pickle.loads(pickle.dumps(result))
        on_worker.write("file", b"in time")
    with holding([result], never):
        for late in (lambda: on_worker.write("file", b"late"), lambda: on_worker.remove("file")):
            with pytest.raises(Lost):
                late()
    assert result.read("file") == b"in time"


def two_jobs(job, store, outs, monkeypatch):
    """The first to begin the fit stays in it until the other waits for its lease."""
    waited, waiting_for = Event(), making.waiting_for

    def noting(name, *others):
        return lambda other: (name == "scores" and waited.set(), waiting_for(name, *others)(other))

    monkeypatch.setattr(making, "waiting_for", noting)
    kinds.hooks.append(lambda kind, ids: kind == "fit" and waited.wait(60))
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(lambda out: run(job, out, store=store), outs))
    assert waited.is_set()
    return outcomes


def test_two_jobs_on_one_store_do_each_piece_of_work_once(direct, job, unbroken, tmp_path, seen, monkeypatch):
    first, second = two_jobs(job, tmp_path / "store", [tmp_path / "a", tmp_path / "b"], monkeypatch)
    assert (set(seen.values()), len(seen)) == ({1}, 1 + 2 * 31)
    assert answers(tmp_path / "a") == answers(tmp_path / "b") == answers(unbroken)
    assert {*first["computed"], *second["computed"]} >= job["steps"].keys()
    assert not list(tmp_path.glob("store/leases/*")) and not list(tmp_path.glob("*/steps"))


def test_a_job_that_loses_its_lease_takes_the_other_jobs_result(direct, job, unbroken, tmp_path):
    store, theirs = tmp_path / "store", {}

    def stall(kind, ids):
        if kind == "fit":
            kinds.hooks.clear()
            for lease in store.glob("leases/bands-fit-*"):
                lease.unlink()
            run(job, tmp_path / "other", store=store)
            theirs.update(stamps(next(store.glob("bands-fit-*"))))

    kinds.hooks.append(stall)
    assert run(job, tmp_path / "slow", store=store)["computed"] == ["pixels"]
    assert stamps(next(store.glob("bands-fit-*"))) == theirs
    assert answers(tmp_path / "slow") == answers(unbroken)
