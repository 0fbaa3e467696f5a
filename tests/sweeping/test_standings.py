"""What a sweep shows before its end."""

import pytest

import raycap
from raycap.progress import pace
from tests.sweeping.test_in_memory import ensemble
from tests.sweeping.test_sweep import table


def test_a_stopped_sweep_leaves_the_trials_that_were_watched_and_then_goes_on(direct, tmp_path):
    sweep = {"space": {"cut_a.value": {"uniform": [0.1, 0.9]}}, "maximize": "cut_a.f1_masked", "trials": 4}
    job, out, seen = ensemble(tmp_path, 5) | {"sweep": sweep}, tmp_path / "run", []

    def stop_after_two(standings):
        seen.append(standings)
        if standings["finished"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        raycap.sweep(job, out=out, watch=stop_after_two)
    assert [each["score"] for each in seen[-1]["best"]] == [row["score"] for row in table(out)]
    assert (len(table(out)), (out / "sweep/best.yaml").exists()) == (2, False)

    outcome = raycap.sweep(job, out=out, watch=(later := []).append)["sweep"]
    assert [each["finished"] for each in later] == [2, 3, 4]
    assert (outcome["searched"], outcome["best"]) == (2, later[-1]["best"])


def test_a_slow_rate_is_shown_as_the_time_for_one():
    assert list(map(pace, (1200, 0.04, 1 / 600))) == ["1,200.0/s", "25.0 s each", "10:00 each"]
