"""The page's arithmetic, against plain references."""

import re
from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from raycap.concepts.matrices import Gold
from raycap.corpus.corpus import ImageFile, Split
from raycap.files import locate
from raycap.metrics.intervals import bootstrap_interval
from raycap.report.render.charts import Axis, Chart, Series, chart, scale_of
from raycap.report.render.curves import f1_curve, training_charts
from raycap.report.render.examples import choose, words
from raycap.report.render.modalities import modalities
from raycap.report.render.pictures import picture_of
from raycap.report.render.scores import Entry, estimate, leaderboard
from raycap.report.render.sweep import search_of


def points(mark):
    return np.array(re.findall(r"[ML]([-\d.]+) ([-\d.]+)", mark.path), float)


@given(st.lists(st.floats(-(2**40), 2**40, width=32) | st.just(float("nan")), max_size=5), st.booleans())
def test_a_scale_holds_its_values_and_its_ticks(values, log):
    scale = scale_of(values, log)
    shares = scale.share([value for value in (*values, *scale.ticks) if value == value])
    assert 1 <= len(scale.ticks) <= 8
    assert ((shares > -1e-6) & (shares < 1 + 1e-6)).all()


@pytest.mark.parametrize("log", [False, True])
def test_a_point_is_drawn_at_the_ticks_that_name_it(log):
    drawn = chart("", [Series("", [1, 100, 300], [0.0, 0.4, 1.0])], Axis("", log=log), Axis(""), rule=100)
    across, up = ({label: place for place, label in ticks} for ticks in (drawn.x_ticks, drawn.y_ticks))
    assert points(drawn.marks[0])[1].tolist() == [across["100"], up["0.4"]]
    assert (drawn.rule, up["0"]) == (across["100"], Chart.bottom)


@pytest.mark.parametrize("spread", [1, 12])
def test_the_f1_curve_equals_a_plain_loop(spread):
    rng = np.random.default_rng(0)
    present = rng.random((30, 7)) < 0.2
    scores = ((0.3 * present + 0.7 * rng.random(present.shape)).round(2) * spread - spread // 2).astype(
        np.float32
    )
    sizes = present.sum(axis=1) + rng.integers(0, 2, 30)
    for threshold, f1 in zip(*f1_curve(scores, Gold(present, sizes)), strict=True):
        each = [
            2 * (chosen & true).sum() / (chosen.sum() + size) if chosen.sum() + size else 1
            for chosen, true, size in zip(scores >= threshold, present, sizes, strict=True)
        ]
        assert f1 == pytest.approx(np.mean(each))


def test_quality_is_drawn_the_right_way_up_and_figures_get_plots():
    history = {
        "steps_per_epoch": 50_000,
        "losses": [float("nan"), *np.linspace(2, 1, 99_999)],
        "valid_losses": [-0.1, -0.3],
        "figures": {"reward": np.linspace(0, 1, 100_000).tolist(), "unused": []},
    }
    quality, loss, reward = training_charts("fuser", history, 2, by_quality=True)
    first, second = points(quality.marks[0])
    assert (second[1] < first[1], second[0]) == (True, quality.rule)
    assert not any(label.startswith("-") for _, label in quality.y_ticks)
    assert (reward.title, len(loss.marks)) == ("fuser: reward", 1)
    assert 50 < len(points(loss.marks[0])) <= 60


def test_the_normal_interval_agrees_with_the_bootstrap():
    scores = np.random.default_rng(0).beta(2, 5, 300)
    assert estimate(np.append(scores, np.nan)).interval == pytest.approx(
        bootstrap_interval(scores), abs=0.003
    )
    assert estimate(scores[:3]).interval is None


def test_a_leaderboard_ranks_sixty_steps_by_whatever_metric_has_a_control():
    def entry(number):
        means = {
            "length": 9,
            "odd <metric>": None if number == 7 else number / 100,
            "odd <metric>_shuffled": 0,
        }
        return Entry(f"step{number}", "kind", number == 3, False, {"valid": means}, {})

    board = leaderboard("captions", [*map(entry, range(60))], lambda split: ["CT"], lambda *place: None)
    assert (board.split, board.metric, board.metrics) == ("valid", "odd <metric>", ["length", "odd <metric>"])
    assert [row.entry.name for row in board.rows] == [
        f"step{n}" for n in (*range(59, 7, -1), *range(6, -1, -1), 7)
    ]
    assert board.own.entry.name == "step3"


def test_a_large_sweep_has_plots_of_bounded_size():
    rng, count = np.random.default_rng(0), 100_000
    table = {
        "trial": rng.permutation(count).tolist(),
        "rate": (10 ** rng.uniform(-6, -2, count)).tolist(),
        "level": rng.integers(1, 40, count).tolist(),
        "of": [f"[{number % 50}]" for number in range(count)],
        "score": [*np.sort(rng.random(count - 1))[::-1].tolist(), None],
        "status": ["done"] * (count - 1) + ["failed"],
        "error": [None] * (count - 1) + ["no memory"],
    }
    search = search_of(table, "a.f1 on valid", "random")
    assert [each.x_label for each in search.charts] == ["configuration", "value, log scale", "value"]
    assert max(len(mark.path) for each in search.charts for mark in each.marks) < 80_000
    assert (search.errors, search.best[0][1]) == ([("no memory", 1)], table["score"][0])
    value, score = search.choices[0].values[1]
    assert (value, score.interval) == ("[1]", (min(table["score"][1::50]), table["score"][1]))


@given(st.lists(st.sampled_from([0.0, 0.5, 1.0, float("nan")]), max_size=14))
def test_no_example_comes_twice_and_none_of_the_best_is_below_the_worst(scores):
    groups = choose({str(row): "gold" for row in range(len(scores))}, np.array(scores))
    chosen = [key for group in groups.values() for key in group]
    assert len(set(chosen)) == len(chosen) == min(10, np.isfinite(scores).sum())
    values = [sorted((scores[int(key)] for key in group), reverse=True) for group in groups.values()]
    assert (flat := [value for group in values for value in group]) == sorted(flat, reverse=True)


def test_shared_words_are_marked_as_phrases_and_no_text_is_lost():
    pieces = words("Chest X-ray, showing a mass.", "a chest x ray with MASS")
    assert "".join(piece.text for piece in pieces) == "Chest X-ray, showing a mass."
    assert [piece.text for piece in pieces if piece.shared] == ["Chest X-ray", "a mass"]


def test_a_modality_comes_from_manual_concepts_then_concepts_then_the_caption():
    split = Split(
        [],
        {},
        manual={"a": ["C0024485"]},
        concepts={"a": ["C0040405"], "b": ["C0040405", "C0032743"], "c": ["C0817096"]},
        captions={"c": "Chest radiograph.", "d": "Effect of an octopus.", "e": "Coronary angiogram"},
    )
    assert modalities(split, "abcde") == ["MRI", "Several", "X-ray", "Not stated", "Angiography"]


def test_a_picture_is_upright_small_and_free_of_metadata(tmp_path):
    exif = Image.Exif()
    exif[274], exif[315] = 6, "A patient's name"
    Image.new("L", (800, 400)).save(tmp_path / "a.jpg", exif=exif)
    fs, path = locate(tmp_path / "a.jpg")
    picture = picture_of(fs, ImageFile(path, 1, ""), 100)
    content = b64decode(picture.source.partition(",")[2])
    assert Image.open(BytesIO(content)).size == (picture.width, picture.height) == (50, 100)
    assert b"patient" not in content
    assert picture_of(fs, ImageFile(str(tmp_path), 1, ""), 100).fault == "Is a directory"
