"""`raycap demo`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import raycap
from raycap.cli.shared.options_and_output import Json, Set, reported
from raycap.cli.shared.run_tables import run_and_show
from raycap.errors import InputError

IMAGES = {"train": 1200, "valid": 160, "test": 160}


def demo(
    out: Annotated[Path, typer.Option(help="The run folder, on this machine.")] = Path("runs/demo"),
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Run the whole main job on synthetic phantoms, with tiny models. Nothing is downloaded."""
    from raycap.corpus.phantoms import NOTICE, write_phantoms
    from raycap.job.spec.bundled import BUNDLED

    corpus = out / "phantoms"
    print(
        "The demo's images are synthetic phantoms. Its scores say nothing about real radiology.",
        file=sys.stderr,
    )
    with reported(as_json):
        try:
            if not (corpus / NOTICE).exists():
                write_phantoms(corpus, IMAGES)
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}.") from error
    run_and_show(raycap.run, BUNDLED / "demo.yaml", assignments, as_json, data=corpus, out=out)
