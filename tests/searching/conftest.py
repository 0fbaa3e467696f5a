import shutil
from types import SimpleNamespace

import pytest

import raycap
from tests.direct import without_ray
from tests.matching.checkpoints import siglip


@pytest.fixture(scope="session")
def embedded(phantoms, tmp_path_factory):
    """A run of `embed` that has grown once. Tests do not change it."""
    folder = tmp_path_factory.mktemp("archive")
    images, model, run = folder / "images", folder / "siglip", folder / "run"
    model.mkdir()
    vectors = siglip(model)
    shutil.copytree(phantoms / "test", images)
    first, *_ = files = sorted(images.iterdir())
    options = {"model": model, "out": run, "overrides": {"shard_size": 8}, "progress": False}
    with without_ray():
        raycap.embed(images, **options)
        files.append(shutil.copy(first, images / f"twin&<b>{first.suffix}"))
        (images / "broken.png").write_bytes(b"not an image")
        outcome = raycap.embed(images, **options)
    return SimpleNamespace(run=run, images=images, files=files, vectors=vectors, outcome=outcome, model=model)
