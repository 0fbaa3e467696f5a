import hashlib

from raycap.corpus.layouts.discover import open_corpus
from raycap.store import image_digests
from raycap.store.digests import Digests
from raycap.store.folder import Folder
from raycap.store.image_digests import ImageDigests
from raycap.store.results import Result


def token(data, store):
    corpus = open_corpus(data)
    return ImageDigests(Digests(Folder(store)), corpus.fs).token(corpus.splits["valid"])


def test_a_splits_token_is_the_digest_of_its_ids_and_contents(damaged, tmp_path):
    lines = []
    for key in sorted(f"phantom_valid_{number}" for number in range(24)):
        file = damaged / "valid" / f"{key}.png"
        lines.append(f"{key}\0{hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else ''}\0")
    assert token(damaged, tmp_path) == hashlib.sha256("".join(lines).encode()).hexdigest()


def test_a_large_split_is_read_at_once_only_for_a_store_with_older_results(phantoms, tmp_path, monkeypatch):
    by_content = token(phantoms, tmp_path / "small")
    monkeypatch.setattr(image_digests, "FEW_IMAGES", 3)
    assert token(phantoms, tmp_path / "new").startswith("listed-")
    Result(tmp_path / "old/decode-rows-0").commit({"images": by_content}, {}, 0)
    assert token(phantoms, tmp_path / "old") == by_content
