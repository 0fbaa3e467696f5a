import pytest

from raycap.engine.resources import Cluster, Machine, Placement, Resources
from raycap.errors import InputError

LAPTOP = Cluster((Machine(2, 0),))
MIXED = Cluster((Machine(0, 0), Machine(32, 0), Machine(8, 2), Machine(8, 2)))


@pytest.mark.parametrize(
    ("cluster", "work", "asked", "device", "expected"),
    [
        (LAPTOP, "inference", {}, "auto", (2, 1, 0)),
        (LAPTOP, "training", {}, "auto", (1, 2, 0)),
        (LAPTOP, "training", {"workers": 2}, "auto", (2, 1, 0)),
        (MIXED, "tasks", {}, "cuda", (48, 1, 0)),
        (MIXED, "training", {}, "auto", (4, 2, 1)),
        (MIXED, "inference", {"gpus": 0.4}, "auto", (8, 1, 0.4)),
        (MIXED, "inference", {"gpus": 0}, "auto", (24, 2, 0)),
        (MIXED, "inference", {"gpus": 1, "workers": 1, "cpus": 4}, "cpu", (1, 4, 0)),
    ],
)
def test_open_settings_fill_the_cluster(cluster, work, asked, device, expected):
    assert cluster.place(work, Resources(**asked), device) == Placement(*expected)


@pytest.mark.parametrize(
    ("cluster", "work", "asked", "device"),
    [
        (LAPTOP, "training", {"workers": 3}, "auto"),
        (LAPTOP, "inference", {}, "cuda"),
        (LAPTOP, "inference", {"gpus": 0.5}, "auto"),
        (MIXED, "inference", {"cpus": 16}, "cuda"),
        (MIXED, "tasks", {"cpus": 40}, "auto"),
        (MIXED, "training", {"gpus": 0.5}, "auto"),
    ],
)
def test_what_could_never_be_scheduled_is_refused(cluster, work, asked, device):
    with pytest.raises(InputError):
        cluster.place(work, Resources(**asked), device)


def test_steps_share_a_cluster_while_it_has_room():
    assert MIXED.holds([Placement(32, 1, 0), Placement(3, 1, 1), Placement(2, 1, 0.5)])
    assert not MIXED.holds([Placement(4, 1, 1), Placement(1, 1, 0.5)])
