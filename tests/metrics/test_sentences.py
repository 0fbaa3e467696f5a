"""Each of AlignScore's names has one way to split sentences, whatever is installed."""

import nltk
import pytest

import raycap
from raycap.steps.kinds import KINDS
from raycap.steps.scoring.score import Score
from tests.metrics.conftest import panel_of
from tests.metrics.test_jobs import Drafts

TEXT = ["A mass, see fig. 2 and approx. ten more. It is new."]


def test_only_the_official_name_reads_nltks_tables_and_it_needs_them(models, as_official, monkeypatch):
    def score(name):
        return panel_of([name], models.named)(TEXT, ["A mass."])[name][0]

    official, custom = score("alignscore"), score("alignscore_custom")
    assert official != custom
    monkeypatch.setattr(nltk.data, "path", [])
    assert score("alignscore_custom") == custom
    with pytest.raises(raycap.InputError, match="punkt_tab"):
        score("alignscore")


def test_a_job_is_refused_before_any_work_and_an_earlier_score_is_not_kept(
    models, as_official, phantoms, tmp_path, direct, monkeypatch
):
    monkeypatch.setitem(KINDS, "drafts", Drafts)
    job = {"steps": {"drafts": {"use": "drafts", "texts": TEXT}}, "score_on": ["test"], "device": "cpu"}
    job |= {"data": str(phantoms), "metrics": ["alignscore"], "metric_models": models.named}
    with monkeypatch.context() as earlier:
        earlier.setattr(Score, "corrections", ())
        raycap.run(job, out=tmp_path / "run")
    assert raycap.run(job, out=tmp_path / "run")["computed"] == ["drafts:score"]
    monkeypatch.setattr(nltk.data, "path", [])
    with pytest.raises(raycap.InputError, match="punkt_tab"):
        raycap.run(job, out=tmp_path / "other")
    assert not list(tmp_path.glob("other/steps/drafts-*"))
