"""The page's arithmetic, against plain references."""

import re
from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support

from raycap.concepts.matrices import Gold
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import Corpus, Split
from raycap.files import locate
from raycap.metrics.intervals import bootstrap_interval
from raycap.metrics.registry import METRICS
from raycap.report.render.charts import Axis, Chart, Series, chart, scale_of
from raycap.report.render.curves import f1_curve, training_charts, training_summary
from raycap.report.render.examples import Judged, gallery_of
from raycap.report.render.glossary import meaning_of
from raycap.report.render.mistakes import Tally, concept_tallies, word_mistakes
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
    assert estimate(np.append(scores, np.nan), np.arange(301)).interval == pytest.approx(
        bootstrap_interval(scores), abs=0.003
    )
    assert estimate(scores, np.arange(300) % 3).interval is None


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


@settings(max_examples=30)
@given(st.lists(st.tuples(*[st.sets(st.sampled_from("abcd"))] * 2), min_size=1, max_size=8))
def test_each_concept_s_figures_are_scikit_learn_s(pairs):
    tallies = concept_tallies(*({str(row): pair[side] for row, pair in enumerate(pairs)} for side in (0, 1)))
    gold, predicted = ([[label in pair[side] for label in "abcd"] for pair in pairs] for side in (0, 1))
    expected = np.transpose(precision_recall_fscore_support(gold, predicted, zero_division=np.nan))
    for label, figures in zip("abcd", expected, strict=True):
        own = tallies.get(label, Tally([], [], []))
        np.testing.assert_allclose(np.array([own.precision, own.recall, own.f1, own.support], float), figures)


@pytest.mark.parametrize(
    ("gold", "predicted", "swapped"),
    [
        ("A cyst on the left.", "a cyst on the RIGHT", {"left right"}),
        ("Chest CT showing a mass", "Chest MRI showing a mass", {"ct mri"}),
        ("Left upper lobe mass", "Mass in the right lower lobe", {"left right", "upper lower"}),
        (
            "left lung clear, right kidney cyst",
            "right lung clear, left kidney cyst",
            {"left right", "right left"},
        ),
        ("left and right hips", "right hips", set()),
        ("view of the liver in a child", "fracture of the femur in a man", set()),
        ("", "mass", set()),
    ],
)
def test_a_swap_is_another_word_in_the_same_place_or_an_opposite(gold, predicted, swapped):
    assert {" ".join(pair) for pair, _ in word_mistakes({"a": gold}, {"a": predicted}).swapped} == swapped


def test_a_word_counts_once_for_a_caption_and_a_denial_counts():
    gold = {"a": "No mass, no effusion in the lung.", "b": "No mass.", "c": "Same."}
    found = word_mistakes(gold, {"a": "Lung mass and big, big effusion", "b": "mass", "c": "same"})
    assert (found.missed, found.added, found.differing) == ([(("no",), ["a", "b"])], [(("big",), ["a"])], 2)


def test_the_final_losses_are_those_of_the_last_and_the_kept_epoch():
    history = {"steps_per_epoch": 2, "losses": [9, 7, 5, 3, 2, 1], "valid_losses": [-0.1, -0.4, -0.3]}
    assert training_summary("fuser", history, 2, by_quality=True)[2:7] == (3, 2, 1.5, 0.4, 0.3)


def test_every_metric_has_a_meaning():
    assert [name for name in (*METRICS, "image_gain/cider") if not meaning_of(name)] == []
    assert meaning_of("my_lab:side_recall") is None


def test_a_study_shows_all_of_its_images_under_plain_labels(tmp_path):
    files = []
    for width in (10, 20, 30):
        Image.new("L", (width, 10)).save(path := tmp_path / f"{width}.png")
        files.append(ImageFile(str(path), 1, ""))
    views, labels = {"s1": files[:2], "s2": files[2:]}, {"s1": ["Pleural Effusion"], "s2": []}
    split = Split([*views], {key: own[0] for key, own in views.items()}, labels, views=views)
    judged = Judged("concepts", "test", None, labels, [labels], [])
    gallery = gallery_of(Corpus("", locate(tmp_path)[0], {"test": split}), [judged], ["Predicted"])
    widths = [[gallery.pictures[place].width for place in row["pictures"]] for row in gallery.rows.values()]
    assert widths == [[10, 20], [30]]
    assert gallery.rows["test", "s1"]["concepts"]["gold"] == ["Pleural Effusion"]


def test_long_reports_and_noisy_images_keep_within_the_budget_and_the_worst_stay(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (512, 512), np.uint8)).save(tmp_path / "a.png")
    texts = {f"id{number}": "<é> " * 1000 for number in range(10_000)}
    split = Split([*texts], dict.fromkeys(texts, ImageFile(str(tmp_path / "a.png"), 1, "")), captions=texts)
    scores = {key: number * 7919 % 10_000 for number, key in enumerate(texts)}
    judged = Judged("captions", "test", "rouge1", texts, [texts], [scores])
    corpus = Corpus("", locate(tmp_path)[0], {"test": split})
    gallery = gallery_of(corpus, [judged], ["Predicted"], pinned=["id5000"])
    assert len(gallery.json()) < 19_000_000
    assert len(gallery.pictured) < len(gallery.rows) < gallery.total == 10_000
    assert {"id5000", *sorted(scores, key=scores.get)[:20]} <= {key for _, key in gallery.pictured}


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
    Image.new("L", (800, 400)).save(tmp_path / "a.jpg", exif=exif, comment="The patient")
    fs, path = locate(tmp_path / "a.jpg")
    picture = picture_of(fs, ImageFile(path, 1, ""), 100)
    content = b64decode(picture.source.partition(",")[2])
    assert Image.open(BytesIO(content)).size == (picture.width, picture.height) == (50, 100)
    assert b"patient" not in content
    assert picture_of(fs, ImageFile(str(tmp_path), 1, ""), 100).fault == "Is a directory"
