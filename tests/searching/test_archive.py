"""`embed`, `search` and `duplicates` as they are typed, against transformers and NumPy."""

import shutil

import numpy as np
import pytest
import torch
from pyarrow import parquet

import raycap
from raycap.corpus.images.decode import decode
from tests.cli.test_commands import as_json, invoke

TEXT = "a ct scan"


@pytest.fixture(scope="module")
def expected(embedded):
    """The IDs, their unit vectors, and the text's."""
    pixels = torch.from_numpy(np.stack([decode(file.read_bytes(), 32) for file in embedded.files]))
    with torch.no_grad():
        images, text = embedded.vectors(pixels, TEXT)
    return [file.stem for file in embedded.files], images.numpy(), text[0].numpy()


def unit(vector):
    return np.divide(vector, np.linalg.norm(vector))


def test_the_table_has_each_readable_images_vector(embedded, expected):
    rows = {
        row["ID"]: row["embedding"] for row in parquet.read_table(embedded.outcome["embeddings"]).to_pylist()
    }
    ids, vectors, _ = expected
    assert (rows.keys(), embedded.outcome["rejects"]) == (set(ids), 1)
    assert np.array([unit(rows[key]) for key in ids]) == pytest.approx(vectors, abs=1e-4)


def test_load_and_predict_embed_new_images(direct, embedded, expected, tmp_path):
    (record,) = raycap.load(embedded.run).predict([embedded.files[3]])
    table = raycap.predict(embedded.run, embedded.files[3], out=tmp_path)["embeddings"]
    for vector in (record.embedding, parquet.read_table(table)["embedding"][0].as_py()):
        assert unit(vector) == pytest.approx(expected[1][3], abs=1e-4)


@pytest.mark.parametrize("by", ["image", "text"])
def test_search_gives_the_nearest_first(embedded, expected, by):
    ids, vectors, text = expected
    asked, query = (TEXT, text) if by == "text" else (embedded.files[3], vectors[3])
    matches = as_json("search", embedded.run, f"--{by}", asked, "--count", 99)["matches"]
    similarities = {each["id"]: each["similarity"] for each in matches}
    assert similarities == pytest.approx(dict(zip(ids, vectors @ query, strict=True)), abs=1e-4)
    assert list(similarities.values()) == sorted(similarities.values(), reverse=True)


def test_a_page_holds_the_pictures_and_shows_text_as_text(embedded, tmp_path):
    page = tmp_path / "page.html"
    invoke("search", embedded.run, "--text", "<script>", "--count", 3, "--page", page)
    assert (page.read_text().count("data:image/jpeg"), "<script>" in page.read_text()) == (3, False)
    moved = shutil.copytree(embedded.images, tmp_path / "moved")
    groups = as_json("duplicates", embedded.run, "--page", page, "--data", moved)["groups"]
    assert {embedded.files[0].stem, "twin&<b>"} in map(set, groups)
    assert page.read_text().count("data:image/jpeg") == sum(map(len, groups))
    assert "twin&amp;&lt;b&gt;" in page.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["search"], "Give one query"),
        (["search", "--text", "a", "--image", "b.png"], "Give one query"),
        (["search", "--text", " "], "is empty"),
        (["search", "--text", "a", "--count", "0"], "count must be"),
        (["search", "--image", "gone.png"], "gone.png cannot be read"),
        (["search", "--text", "a", "--page", "scan.png"], "must end in .html"),
        (["duplicates", "--similarity", "95"], "similarity must be"),
    ],
)
def test_a_faulty_request_is_refused(embedded, arguments, message):
    assert message in as_json(arguments[0], embedded.run, *arguments[1:], status=2)["error"]


def test_a_folder_of_images_is_not_taken_for_a_run(embedded):
    assert "raycap embed IMAGES" in as_json("duplicates", embedded.images, status=2)["error"]
