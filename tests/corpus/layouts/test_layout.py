import csv
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from raycap.corpus.checks.describe import check
from raycap.corpus.layouts.discover import open_corpus, open_images
from raycap.errors import InputError


def test_check_reports_missing_extra_and_unreadable_images(phantoms, tmp_path):
    shutil.copytree(phantoms, tmp_path, dirs_exist_ok=True)
    (tmp_path / "train/phantom_train_3.png").rename(tmp_path / "train/stray.PNG")
    (tmp_path / "valid/phantom_valid_1.png").write_bytes(b"")
    (tmp_path / "valid/._phantom_valid_2.png").write_bytes(b"resource fork")
    report = check(open_corpus(tmp_path))
    assert report["rejects"] == [
        {"split": "train", "ID": "phantom_train_3", "reason": "no image file"},
        {"split": "valid", "ID": "phantom_valid_1", "reason": "empty file"},
    ]
    assert [warning.rpartition(": ")[2] for warning in report["warnings"]] == [
        "phantom_train_3",
        f"{tmp_path}/train/stray.PNG",
    ]
    assert report["splits"]["train"]["images"] == 101


def test_an_unlabelled_split_is_ordered_by_number(phantoms, tmp_path):
    shutil.copytree(phantoms / "test", tmp_path / "Test")
    split = open_corpus(tmp_path).splits["test"]
    assert split.captions is None
    assert split.submission_order("captions") == [f"phantom_test_{number}" for number in range(24)]


def test_two_files_with_one_id_are_refused(tmp_path):
    for name in ("a.png", "a.jpg"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="Two images have the ID a"):
        open_images(tmp_path)


def test_a_folder_that_is_no_corpus_says_what_was_expected(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match=r"train_captions\.csv.*notes\.txt"):
        open_corpus(tmp_path)


def test_a_phantoms_lesion_is_in_its_box_and_on_its_side(phantoms):
    split = open_corpus(phantoms).splits["train"]
    boxes = list(csv.DictReader((phantoms / "train_boxes.csv").read_text().splitlines()))
    assert {row["ID"] for row in boxes} == {key for key, cuis in split.concepts.items() if len(cuis) == 3}
    for row in boxes:
        left, top, right, bottom = (int(row[edge]) for edge in ("left", "top", "right", "bottom"))
        inside = np.asarray(Image.open(split.files[row["ID"]].path))[
            top + 4 : bottom - 4, left + 4 : right - 4
        ]
        caption = split.captions[row["ID"]]
        assert inside.mean() > 220 if "bright" in caption else inside.mean() < 35
        assert ("right" in caption.split()[-1]) == (right < 64)


def test_links_are_followed_and_a_changed_target_is_noticed(tmp_path):
    for folder in ("real", "links"):
        (tmp_path / folder).mkdir()
    (tmp_path / "real/a.png").write_bytes(b"one")
    for name, target in (
        ("b.png", "real/a.png"),
        ("more", "real"),
        ("loop", "links"),
        ("broken.png", "nothing"),
    ):
        (tmp_path / "links" / name).symlink_to(tmp_path / target)
    before = open_images(tmp_path / "links").splits["new"].files
    assert set(before) == {"a", "b", "broken"}
    os.utime(tmp_path / "real/a.png", (0, 0))
    assert open_images(tmp_path / "links").splits["new"].files["b"] != before["b"]
