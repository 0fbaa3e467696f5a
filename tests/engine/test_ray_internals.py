"""These fail when a new Ray drops a private name that raycap uses."""

import re
from pathlib import Path

import pytest

import raycap
from raycap.engine import ray_internals


@pytest.mark.parametrize("name", ray_internals.NAMES)
def test_ray_has_the_name(name):
    assert ray_internals.find(name) is not None


def test_rays_exceptions_hold_their_causes_where_raycap_looks():
    from ray.exceptions import RayTaskError
    from ray.train import ControllerError
    from ray.train.v2._internal.exceptions import UserExceptionWithTraceback

    cause = KeyError("inner")
    wrappers = RayTaskError("task", "", cause), UserExceptionWithTraceback(cause, ""), ControllerError(cause)
    found = [getattr(each, name) for each, name in zip(wrappers, ray_internals.ERROR_CAUSES, strict=True)]
    assert found == [cause] * 3


def test_the_api_server_is_not_silently_left_on_when_its_starter_is_renamed(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with (
        pytest.raises(raycap.RaycapError, match=r"no ray\._private\.node:Node\.start_api_server"),
        ray_internals.without_api_server(),
    ):
        pass


def test_ray_data_polls_less_often_only_while_asked_to():
    own = ray_internals.find("data's poll")
    with ray_internals.slower_data_polls() as poll_every:
        poll_every(0)
        assert ray_internals.find("data's poll") == own
        poll_every(5 * own)
        assert ray_internals.find("data's poll") == 5 * own
    assert ray_internals.find("data's poll") == own


def test_no_other_file_reaches_into_ray_or_deepspeed():
    private = re.compile(r"\b(ray|deepspeed)(\.\w+)*\._|internal_kv|ray\.train\.v2|unittest|\._hp_")
    files = [file for file in Path(raycap.__file__).parent.rglob("*.py") if "_internals" not in file.name]
    found = {file.name: private.search(file.read_text().replace("ray.__version__", "")) for file in files}
    assert [name for name, match in found.items() if match] == []
