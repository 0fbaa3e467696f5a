import os
import sys

from raycap.engine.cluster.logs import diverted, hiding


def test_the_log_keeps_no_secret_however_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wJalrXUtnFEMI")
    monkeypatch.setenv("SHORT_KEY", "is")
    log = tmp_path / "ray.log"
    with hiding({"MINE": "hunter2"}), diverted(log):
        print("hunter2 is refused", file=sys.stderr)
        assert log.read_text() == "$MINE is refused\n"
        os.write(2, b"\xff wJalrXUtnFEMI\n")
        print("hun", "ter2", sep="", end="")
    assert log.read_bytes() == b"$MINE is refused\n\xff $AWS_SECRET_ACCESS_KEY\n$MINE"
