import pytest

from tests.corpus.saving import SIZES, captions, concepts, pictures, saved


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """A corpus as a folder."""
    files = {}
    for split in SIZES:
        files |= {f"{split}_captions.csv": captions(split), f"{split}_concepts.csv": concepts(split)}
        files |= pictures(split, f"{split}/")
    return saved(tmp_path_factory.mktemp("source"), files)
