"""How `raycap serve` ends."""

import signal

import pytest
from typer.testing import CliRunner

import raycap
from raycap.cli.main import app


@pytest.mark.parametrize(
    ("ending", "status"), [(KeyboardInterrupt(), 0), (SystemExit(signal.SIGTERM), 0), (SystemExit(1), 1)]
)
def test_being_told_to_stop_is_no_failure(monkeypatch, ending, status):
    """Once Ray is up, SIGTERM arrives as an exit with the signal's number."""

    def serve(*_, **__):
        raise ending

    monkeypatch.setattr(raycap, "serve", serve)
    result = CliRunner().invoke(app, ["serve", "some-run"])
    assert (result.exit_code, result.output) == (status, "")
