import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from raycap.corpus.phantoms import write_phantoms
from raycap.engine.cluster.runtime import embedded_ray
from raycap.pretrained import Source
from tests.direct import without_ray

pytest_plugins = ["tests.main_job", "tests.predicting.trained"]

# Every model in the tests is made on the spot.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("DS_ACCELERATOR", "cpu")
# Test processes share the cores, and a torch thread that spins while it waits takes a whole one.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Ray's workers must find the functions that tests hand them.
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


# These start first, so that no test process is left with a long group when the others have ended.
LONGEST_GROUPS = ("ray", "cli.test_commands", "training.test_loop", "faults.test_tagging")


def group_of(item):
    return "ray" if "cluster" in item.fixturenames else f"{item.path.parent.name}.{item.path.stem}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With several test processes, one has the only Ray, and a file's other tests stay together."""
    if hasattr(config, "workerinput"):
        places = {group: place for place, group in enumerate(LONGEST_GROUPS)}
        items.sort(key=lambda item: places.get(group_of(item), len(places)))
        for item in items:
            item.add_marker(pytest.mark.xdist_group(group_of(item)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """What a test and its fixtures draw must not depend on the tests that ran before in their process."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


pytest_runtest_call = pytest_runtest_setup


@pytest.fixture(scope="session", autouse=True)
def unsynced():
    """A small job would spend much of its time waiting for the disk, and no test cuts the power."""
    with mock.patch("os.fsync", lambda file: None):
        yield


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("RAYCAP_SHARED"):
        pytest.skip("RAYCAP_SHARED does not name the folder of real data")
    return Path(os.environ["RAYCAP_SHARED"])


@pytest.fixture(scope="session")
def cluster():
    """One Ray for all tests. Its GPU exists in name only, so jobs here say `device: cpu`."""
    with embedded_ray(cpus=2, gpus=1):
        yield


@pytest.fixture
def direct():
    with without_ray():
        yield


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """A small clean corpus. A test that changes it works on a copy."""
    folder = tmp_path_factory.mktemp("phantoms")
    write_phantoms(folder, {"train": 101, "valid": 24, "test": 24})
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, phantoms):
    """Folders of tiny InstructBLIP models, by language model."""
    import torch

    from raycap.captions.instructblip.tiny import save_tiny
    from raycap.corpus.tables.labels import read_captions

    texts = [
        "Describe this image, briefly or in full.",
        *read_captions(phantoms / "train_captions.csv").values(),
    ]
    sources = {}
    for language in ("t5", "llama"):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(language)
        save_tiny(texts, language, 32, 32, folder)
        sources[language] = Source(str(folder))
    return sources
