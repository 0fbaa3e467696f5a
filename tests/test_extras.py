import re
import shlex
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest

from raycap.errors import InputError
from raycap.extras import EXTRAS
from raycap.files import locate
from raycap.pretrained import Source

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
DECLARED = {name: packages for name, packages in PROJECT["optional-dependencies"].items() if name != "dev"}


def endpoint():
    from raycap.chat.endpoint import EndpointChat
    from raycap.chat.settings import Endpoint

    EndpointChat(Endpoint(url="http://127.0.0.1:1/v1", model="m"), None, 1)


def nf4():
    from raycap.chat.loading import load_generator

    load_generator(Source("owner/model"), mock.Mock(), "nf4")


def open_clip():
    from raycap.matching.clip import open_clip_model

    open_clip_model(Source("owner/model"))


def _without_client(address):
    with mock.patch("raycap.files.url_to_fs", side_effect=ImportError("Install it")):
        locate(address)


def s3():
    _without_client("s3://bucket/corpus")


def gcs():
    _without_client("gs://bucket/corpus")


def azure():
    _without_client("abfss://container@account.dfs.core.windows.net/corpus")


def umls():
    from raycap.metrics.model_based.umls import ConceptLinker

    ConceptLinker(Path("pack"))


def word_vectors():
    from raycap.captions.dmmcs.vectors import read_vectors

    read_vectors(Path("words.vec"), "text", [])


def test_the_advice_knows_every_extra():
    assert EXTRAS == DECLARED


@pytest.mark.parametrize(
    ("use", "module"),
    [
        (endpoint, "openai"),
        (nf4, "bitsandbytes"),
        (open_clip, "open_clip"),
        (s3, "s3fs"),
        (gcs, "gcsfs"),
        (azure, "adlfs"),
        (umls, "medcat.cat"),
        (word_vectors, "gensim.models"),
    ],
)
def test_a_missing_extra_names_the_command_that_installs_it(use, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError) as refusal:
        use()
    command = re.search(r"`(pip .*)`", str(refusal.value))[1]
    assert shlex.split(command) == ["pip", "install", *DECLARED[use.__name__.replace("_", "-")]]
