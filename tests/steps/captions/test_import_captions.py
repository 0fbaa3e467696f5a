import pytest

import raycap
from raycap.corpus.tables.labels import read_captions


def job(*files):
    return {
        "score_on": ["test"],
        "steps": {"theirs": {"use": "import_captions", "files": list(map(str, files))}},
    }


def test_captions_from_several_files_in_any_order_are_scored_and_submitted(phantoms, tmp_path):
    gold = read_captions(phantoms / "test_captions.csv")
    rows = [f"{key}.png\t{text}" for key, text in reversed(gold.items())]
    (tmp_path / "a.tsv").write_text("\n".join(["id\tcaption", *rows[:9], "another\tA cyst."]))
    (tmp_path / "b.tsv").write_text("\n".join(["ID\tCaption", *rows[9:]]))
    both, options = job(tmp_path / "a.tsv", tmp_path / "b.tsv"), {"data": phantoms, "out": tmp_path / "run"}
    assert raycap.run(both, **options)["metrics"]["test"]["rouge1"] == 1
    assert read_captions(tmp_path / "run/captions/submission.csv") == gold

    (tmp_path / "b.tsv").write_text(
        "\n".join(["ID\tCaption", *(row.split("\t")[0] + "\tzzz" for row in rows[9:])])
    )
    assert raycap.run(both, **options)["metrics"]["test"]["rouge1"] == pytest.approx(9 / 24)
    with pytest.raises(raycap.InputError, match="no captions for 15 images of 'test'"):
        raycap.run(job(tmp_path / "a.tsv"), **options)
    with pytest.raises(raycap.InputError, match="phantom_test_23"):
        raycap.run(job(tmp_path / "a.tsv", phantoms / "test_captions.csv"), **options)
