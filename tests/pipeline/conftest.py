from functools import partial

import pytest

from tests.pipeline.kinds import Summing


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "log")


@pytest.fixture
def summing(log):
    return partial(Summing, use="summing", log=log)


@pytest.fixture
def images(phantoms):
    return phantoms / "test"
