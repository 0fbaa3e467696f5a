"""Which files count as a user's code, and which text is run."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from raycap.errors import InputError
from raycap.plugins import source
from raycap.plugins.loading import code_of, load, read_anew, with_code
from raycap.plugins.source import read_code

PROJECT = {
    "team/__init__.py": "",
    "team/scores/main.py": (
        "import json, numpy\nfrom .. import units\ndef f():\n  import shared\n  return units.K + shared.K"
    ),
    "team/units.py": "K = 1",
    "team/unused.py": "K = 0",
    "shared.py": "K = 20",
    "json.py": "raise SystemExit",
}


def write(files):
    for path, text in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)


def test_a_modules_code_is_all_of_the_users_that_it_imports_wherever_it_lies(lab, monkeypatch):
    write(PROJECT)
    code = read_code("team.scores.main")
    assert code.files.keys() == PROJECT.keys() - {"team/unused.py", "json.py"}
    monkeypatch.chdir(shutil.move(lab, lab.with_name("moved")))
    write({"team/unused.py": "K = 5"})
    assert read_code("team.scores.main").digest == code.digest
    write({"shared.py": "K = 30"})
    assert read_code("team.scores.main").digest != code.digest


def test_a_command_keeps_the_text_that_it_read_and_the_next_one_sees_an_edit():
    write(PROJECT)
    code_of("team.scores.main:f")
    write({"team/units.py": "K = 2", "shared.py": "K = 30"})
    assert load("team.scores.main:f")() == 21
    read_anew()
    assert load("team.scores.main:f")() == 32


def test_work_carries_its_code_to_a_process_that_has_no_copy():
    write(PROJECT)
    sent = pickle.dumps(with_code(load("team.scores.main:f")))
    shutil.rmtree("team")
    for file in ("shared.py", "json.py"):
        Path(file).unlink()
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
    assert subprocess.check_output([sys.executable, "-c", script], input=sent) == b"21\n"


def test_an_installed_module_is_imported_as_it_is_and_counts_with_its_version():
    import numpy

    assert load("numpy:mean") is numpy.mean
    assert code_of("numpy:mean").installed == numpy.__version__


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("nowhere:f", "", "no module 'nowhere' in"),
        ("mine.inner:f", "", "no module 'mine.inner' in"),
        ("mine:f", "f = 3", "has no class or function 'f'"),
        ("mine:f", "\ndef f(:", r"mine\.py, line 2"),
        ("mine:f", "\n\nimport not_installed", r"mine\.py, line 3, with ModuleNotFoundError"),
        ("mine:f", "#" * 1001, "over 500 files or 1,000 characters"),
        ("__main__:f", "", "module of its own"),
    ],
)
def test_a_wrong_name_or_module_is_told(name, text, message, monkeypatch):
    monkeypatch.setattr(source, "MAX_CHARACTERS", 1000)
    write({"mine.py": text})
    with pytest.raises(InputError, match=message):
        load(name)
