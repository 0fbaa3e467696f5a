"""Runs one comparison, prints it with the hardware and versions, and records it in `results/`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

from benchmarks.common.machine import machine
from benchmarks.common.timing import TURNS

HERE = Path(__file__).parent
ON_GPUS = ("decode", "finetune", "greedy", "grpo", "job", "scst", "tag", "train-tagger", "vlm-finetune")
# Found in the text, because importing them all takes many seconds.
MODULES = {
    file.stem.replace("_", "-"): f"benchmarks.{file.parent.name}.{file.stem}"
    for file in HERE.glob("*/*.py")
    if "\ndef measure(" in file.read_text()
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="`ratio` is raycap's speed over the peer's."
    )
    parser.add_argument("name", choices=sorted(MODULES))
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda"),
        default="cpu",
        help=f"cuda runs {', '.join(ON_GPUS)} at full size, with random weights",
    )
    parser.add_argument(
        "--repeats",
        type=int,
        help=f"turns for each side; {TURNS} unless given, and with fewer nothing is recorded",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    with redirect_stdout(sys.stderr):  # DeepSpeed logs to the stream that it finds on import.
        measure = import_module(MODULES[arguments.name]).measure
    options: dict[str, Any] = {}
    if arguments.repeats is not None:
        if arguments.repeats < 1 or "repeats" not in signature(measure).parameters:
            parser.error("--repeats takes a positive number, and a benchmark whose sides take turns")
        options["repeats"] = arguments.repeats
    if arguments.device == "cuda":
        import torch

        from raycap.models.devices import Device

        if arguments.name not in ON_GPUS:
            parser.error(f"--device cuda is for {', '.join(ON_GPUS)}")
        if not torch.cuda.is_available():
            parser.error("--device cuda needs a GPU, and PyTorch sees none")
        options["device"] = Device.choose(gpu=True)
    if "repeats" in signature(measure).parameters:
        options.setdefault("repeats", TURNS)
    with redirect_stdout(sys.stderr):
        measured = measure(**options)
    result = {"benchmark": arguments.name, **measured, "machine": machine("device" in options)}
    if arguments.device == "cpu" and options.get("repeats", TURNS) >= TURNS:
        (HERE / "results").mkdir(exist_ok=True)  # A cluster is sent only the code.
        (HERE / "results" / f"{arguments.name}.json").write_text(json.dumps(result, indent=1) + "\n")
    print(
        json.dumps(result, indent=1)
        if arguments.json
        else "\n".join(f"{key}: {value}" for key, value in result.items())
    )


main()
