"""`raycap evaluate` on 100,000 images, with no model: the time that its scoring and its report take.

The corpus repeats the real sample's images and captions, with 14 drawn labels, three images for a patient,
and subgroups by three columns. The run imports its scores and captions. The command runs twice, and the
second time it finds its predictions stored. There is no peer, and `ratio` is a minute over that time.
"""

import csv
import json
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.special import expit

import raycap
from benchmarks.common.inputs import SOURCE, Inputs
from benchmarks.common.timing import python
from benchmarks.common.usage import counting

IMAGES, FIRST_SITE = 100_000, 300
AIM_SECONDS = 60
LABELS = [f"Finding {letter}" for letter in "ABCDEFGHIJKLMN"]
BY = ("Site", "Sex", "Age")


def _table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_sites(folder: Path, images: int) -> dict[str, Any]:
    """Writes the corpora `first` and `second`. Returns a job that has predictions for both."""
    rng, examples = np.random.default_rng(0), Inputs(folder).first(total := FIRST_SITE + images)
    ids = [f"image_{number}" for number in range(total)]
    true = rng.random((total, len(LABELS))) < np.geomspace(0.3, 0.01, len(LABELS))
    rows = [
        (key, f"P{at // 3}", each.caption, "ABCDE"[at // 3 % 5], "FM"[at // 3 % 2], 18 + at // 3 % 73, *flags)
        for at, (key, each, flags) in enumerate(zip(ids, examples, true.astype(int).tolist(), strict=True))
    ]
    for name, part in (("first", slice(FIRST_SITE)), ("second", slice(FIRST_SITE, None))):
        (site := folder / name).mkdir()
        _table(site / "labels.csv", ["ID", "MRN", "Report", *BY, *LABELS], rows[part])
        for key, each in zip(ids[part], examples[part], strict=True):
            os.link(each.file, site / f"{key}.jpg")
    scores = expit(rng.normal(size=true.shape) + 2 * true - 2).astype(np.float32)
    np.savez(folder / "scores.npz", ids=ids, cuis=LABELS, scores=scores)
    # Half of an image's own caption, and half of another's.
    words = [each.caption.split() for each in examples]
    halves = (
        " ".join(own[: len(own) // 2] + words[other][len(words[other]) // 2 :])
        for own, other in zip(words, rng.permutation(total), strict=True)
    )
    _table(folder / "captions.csv", ["ID", "Caption"], zip(ids, halves, strict=True))
    steps = {
        "scores": {"use": "import_scores", "files": [str(folder / "scores.npz")]},
        "concepts": {"use": "threshold", "scores": "scores"},
        "captions": {"use": "import_captions", "files": [str(folder / "captions.csv")]},
    }
    return {"columns": {"concepts": LABELS, "captions": "Report"}, "subgroups": list(BY), "steps": steps}


def _evaluate(scratch: Path) -> dict[str, float]:
    with counting() as usage:
        python(
            "-m",
            "raycap",
            "evaluate",
            scratch / "run",
            "--data",
            scratch / "second",
            "--out",
            scratch / "out",
        )
    return {
        "seconds": round(usage.wall, 1),
        "cpu_seconds": round(usage.cpu, 1),
        "cores_of_other_work": round(usage.others / usage.wall, 2),
    }


def measure(images: int = IMAGES) -> dict[str, Any]:
    with TemporaryDirectory() as name:
        scratch, out = Path(name), Path(name, "out")
        raycap.run(write_sites(scratch, images), data=scratch / "first", out=scratch / "run", progress=False)
        whole = _evaluate(scratch)
        for scores in out.glob("steps/score-rows-*"):
            shutil.rmtree(scores)
        scoring, metrics = _evaluate(scratch), json.loads((out / "metrics.json").read_text())
        return {
            "ratio": round(AIM_SECONDS / scoring["seconds"], 2),
            "scoring_and_report": scoring,
            "whole_command": whole,
            "size": metrics["sizes"]["test"],
            "groups": sum(map(len, metrics["subgroups"].values())),
            "report_megabytes": round((out / "report.html").stat().st_size / 1e6, 1),
            "inputs": SOURCE,
        }
