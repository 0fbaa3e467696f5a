from types import SimpleNamespace

import pytest

from raycap.engine import crash_notes
from raycap.engine.crash_notes import TRIES, few_tries
from raycap.errors import RaycapError


@pytest.fixture(autouse=True)
def notes(monkeypatch):
    kept = {}
    monkeypatch.setattr(
        crash_notes,
        "_notes",
        SimpleNamespace(get=kept.get, put=kept.__setitem__, delete=lambda key: kept.pop(key, None)),
    )
    return kept


def test_work_that_ends_leaves_no_note(notes):
    with few_tries("parcel") as is_repeat:
        assert not is_repeat
    assert notes == {}


def test_work_stays_given_up_if_the_worker_that_gave_it_up_dies_too():
    # A worker that dies never leaves the block.
    tries = [few_tries("parcel") for _ in range(TRIES)]
    assert [each.__enter__() for each in tries] == [False] + [True] * (TRIES - 1)
    for _ in range(2):
        with pytest.raises(RaycapError, match="workers in turn died"), few_tries("parcel"):
            pass
    for each in tries:
        each.__exit__(None, None, None)
