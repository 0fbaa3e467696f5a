"""`raycap check` on a flat export from a PACS, whose files are joined to a sheet by their DICOM headers.

`ratio` is the CPU time for a file among 10,000 over that among 100,000, so 1 is linear. Imports are left out.
"""

import json
import resource
import sys
import time
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
from pydicom import Dataset, uid

from benchmarks.common.timing import apart

SIZES = (10_000, 100_000)
VIEWS, SIDE = 4, 112
_MARK = "77777777"


def _template() -> bytes:
    """A radiograph whose accession, patient and study all hold the mark."""
    data, content = Dataset(), BytesIO()
    data.SOPClassUID, data.Modality = uid.ComputedRadiographyImageStorage, "CR"
    data.AccessionNumber, data.PatientID, data.StudyInstanceUID = f"A{_MARK}", f"P{_MARK}", f"2.25.1{_MARK}"
    data.set_pixel_data(np.zeros((SIDE, SIDE), np.uint8), "MONOCHROME2", 8)
    data.save_as(content, enforce_file_format=True)
    return content.getvalue()[: -(SIDE**2)]


def _export(folder: Path, files: int) -> None:
    header, random, studies = _template(), np.random.default_rng(0), files // VIEWS
    for number in range(files):
        own = header.replace(_MARK.encode(), f"{number % studies:08}".encode())
        (folder / f"IM{number:06}").write_bytes(own + random.bytes(SIDE**2))
    rows = (f"A{study:08},Report {study}.\n" for study in range(studies))
    (folder / "ris.csv").write_text("Accession Number,Report\n" + "".join(rows))


def _checked(folder: str, files: int) -> dict[str, Any]:
    from raycap.corpus.checks.describe import check
    from raycap.corpus.layouts.discover import open_corpus

    process = psutil.Process()
    memory, read = process.memory_info().rss, process.io_counters().read_chars
    began, clock = time.process_time(), time.perf_counter()
    corpus = open_corpus(folder)
    joined, read = time.process_time(), process.io_counters().read_chars - read
    report = check(corpus)
    assert sum(split["images"] for split in report["splits"].values()) == files and not report["findings"]
    return {
        "cpu_seconds_to_join": round(joined - began, 2),
        "bytes_read_a_file_to_join": read // files,
        "cpu_seconds": round(time.process_time() - began, 2),
        "wall_seconds": round(time.perf_counter() - clock, 1),
        "peak_megabytes_added": round(
            (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1e6
        ),
    }


def measure() -> dict[str, Any]:
    rows = {}
    for files in SIZES:
        with TemporaryDirectory() as scratch:
            _export(Path(scratch), files)
            rows[files] = apart("commands.flat_export", [scratch, files])
    few, many = (row["cpu_seconds"] / files for files, row in rows.items())
    return {
        "ratio": round(few / many, 2),
        "by_files": rows,
        "inputs": f"generated radiographs of {len(_template()) + SIDE**2:,} bytes, {VIEWS} in a study",
    }


if __name__ == "__main__":
    print(json.dumps(_checked(*json.loads(sys.argv[1]))))
