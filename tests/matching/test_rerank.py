import json

import numpy as np
import torch
from torch.nn.functional import cosine_similarity

import raycap
from raycap.corpus.images.decode import decode
from raycap.matching.matcher import Matcher
from raycap.matching.rerank import reranked
from raycap.store.folder import Folder
from raycap.store.shards import Shard
from tests.matching import checkpoints


class Plane(Matcher):
    """An image points along its first two colours, and a text along its counts of x and y."""

    def __init__(self):
        super().__init__()
        self.unused, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def image_features(self, pixels):
        self.seen.append(len(pixels))
        return pixels[:, 0, 0, :2].float()

    def text_features(self, texts):
        return torch.tensor([[text.count("x") - text.count("-"), text.count("y")] for text in texts])


def test_ties_keep_their_order_empty_goes_last_and_each_image_is_encoded_at_most_once():
    pixels = np.array([[9, 0, 0], [0, 9, 0], [9, 9, 0], [9, 9, 0]], np.uint8).reshape(4, 1, 1, 3)
    matcher, rows = Plane(), [["", "-", "y", "xx", "x"], ["x", "xy", "y"], ["x", "x"], []]
    assert reranked(matcher, pixels, rows) == [["xx", "x", "y", "-", ""], ["y", "xy", "x"], ["x", "x"], []]
    assert matcher.seen == [2]


@torch.no_grad()
def test_a_job_submits_the_candidate_nearest_to_its_image(phantoms, tmp_path, direct):
    torch.manual_seed(0)
    oracle, out = checkpoints.clip(tmp_path / "clip"), tmp_path / "run"
    sampling = {"sample": True, "candidates": 3, "min_tokens": 2, "max_tokens": 4}
    steps = {
        "pixels": {"use": "decode", "size": 32},
        "base": {"use": "tiny_instructblip", "width": 16, "size": 32},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels"},
        "drafts": {"use": "caption", "model": "base", "features": "vision", **sampling},
        "best": {"use": "rerank", "captions": "drafts", "images": "pixels", "model": str(tmp_path / "clip")},
    }
    raycap.run({"device": "cpu", "steps": steps}, data=phantoms, out=out, progress=False)
    stored = json.loads((out / "run.json").read_text())["steps"]
    drafts, best = (
        Shard(Folder(out / "steps" / stored[name]["rows"]["test"]), 0, True).read()
        for name in ("drafts", "best")
    )
    assert drafts.ids == best.ids and drafts.values != best.values
    for key, before, after in zip(*drafts, best.values, strict=True):
        pixels = torch.tensor(decode((phantoms / f"test/{key}.png").read_bytes(), 32))[None]
        cosines = [cosine_similarity(*oracle(pixels, text)).item() for text in after if text]
        assert sorted(after) == sorted(before) and (np.diff(cosines) < 1e-5).all()
