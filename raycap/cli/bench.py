"""`raycap bench`."""

from typing import Annotated, Any

import typer

import raycap
from raycap.benchmarking.figures import IMAGES, SHARES
from raycap.cli.shared.options_and_output import (
    Address,
    Data,
    JobFile,
    Json,
    Set,
    print_json,
    print_table,
    reported,
)
from raycap.errors import InputError
from raycap.progress import duration

_HEADER = ("step", "on", "batch", "precision", "images/s", "with start-up", *SHARES, "memory", "scaling")


def bench(
    job: JobFile,
    data: Data = None,
    out: Annotated[
        str | None, typer.Option(help="By default, runs/ and the job file's name with -bench.")
    ] = None,
    assignments: Set = None,
    address: Address = None,
    steps: Annotated[
        list[str] | None, typer.Option("--step", metavar="NAME", help="Time only this step. May be repeated.")
    ] = None,
    images: Annotated[int, typer.Option(help="Images for each worker of a trial.")] = IMAGES,
    workers: Annotated[str, typer.Option(metavar="N,N", help="Numbers of actors or workers to try.")] = "",
    batch_sizes: Annotated[str, typer.Option(metavar="N,N", help="Batch sizes of inference to try.")] = "",
    precisions: Annotated[
        str, typer.Option(metavar="P,P", help="Of fp32, bf16, fp8 and int8, those to try.")
    ] = "",
    project: Annotated[
        str, typer.Option(metavar="N,N", help="Numbers of GPUs for which to project hours and GPU-hours.")
    ] = "",
    as_json: Json = False,
) -> None:
    """Time a job's heavy steps on a sample of its corpus, and project the time for the whole."""
    from raycap.job.spec.files import parse_assignments

    with reported(as_json):
        outcome = raycap.bench(
            job,
            data=data,
            out=out,
            overrides=parse_assignments(assignments or ()),
            address=address,
            steps=steps or (),
            images=images,
            workers=_numbers("--workers", workers),
            batch_sizes=_numbers("--batch-sizes", batch_sizes),
            precisions=precisions.lower().replace(",", " ").split(),
            project=_numbers("--project", project),
        )
    (print_json if as_json else show_bench)(outcome)


def _numbers(flag: str, text: str) -> list[int]:
    try:
        return list(dict.fromkeys(int(part) for part in text.replace(",", " ").split()))
    except ValueError:
        raise InputError(f"{flag} takes whole numbers with commas between them, not '{text}'.") from None


def show_bench(outcome: dict[str, Any]) -> None:
    steps = outcome["steps"]
    trials = [(name, trial) for name, step in steps.items() for trial in step["trials"]]
    print_table(_HEADER, [[name, *_cells(trial)] for name, trial in trials if "error" not in trial])
    for name, trial in trials:
        if "error" in trial:
            print(f"{name} failed on {trial['on']} with {_settings(name, trial)}: {trial['error']}")
        elif advice := _advice(name, trial, steps[name]):
            print(advice)
    print_table(
        ("step", "images", "projected", "bottleneck", "best settings"),
        [
            (
                name,
                f"{step['images']:,}" + (f" x {step['copies']}" if step["copies"] > 1 else ""),
                duration(step["projected_seconds"]),
                step["bottleneck"],
                _settings(name, step["best"]),
            )
            for name, step in steps.items()
        ],
    )
    print(
        f"Projected for the whole corpus, on {outcome['cluster']}: {duration(outcome['projected_seconds'])}. "
        f"The longest step is {outcome['bottleneck']}."
    )
    if projections := outcome.get("projections"):
        print(
            "A projection, from the timed steps and an assumed network. No cluster of these sizes has run it."
        )
        print_table(
            ("GPUs", "hours", "GPU-hours", *steps),
            [
                (
                    each["gpus"],
                    *(f"{each[key]:,.2f}" for key in ("hours", "gpu_hours")),
                    *(f"{duration(own['seconds'])} on {own['workers']}" for own in each["steps"].values()),
                )
                for each in projections
            ],
        )
    print(f"Figures: {outcome['record']}\nPlot: {outcome['plot']}")


def _advice(name: str, trial: dict[str, Any], step: dict[str, Any]) -> str | None:
    """Of the first trial in a precision that is not the job's own."""
    precision = trial["precision"]
    if trial is not next(each for each in step["trials"] if each["precision"] == precision):
        return None
    if "changed" in trial:
        effect = f"changes {trial['changed']:.0%} of its rows"
        effect += f", and their ROUGE-1 by {trial['rouge1']:+.3f}" if "rouge1" in trial else ""
    elif "moved" in trial:
        effect = f"moves its numbers by {trial['moved']:.0%} of their spread between images"
    else:
        return None
    is_best = step["best"]["precision"] == precision
    verdict = (
        "It is the fastest: see what it costs with `raycap compare`." if is_best else "It is not advised."
    )
    return f"{name} in {precision} {effect}. {verdict}"


def _cells(trial: dict[str, Any]) -> list[object]:
    memory, scaling = f"{trial['peak_memory'] / 2**30:.1f} GB", trial["scaling_efficiency"]
    return [
        *(trial[key] for key in ("on", "batch_size", "precision")),
        *(f"{trial[key]:,.1f}" for key in ("images_per_second", "with_start_up")),
        *(f"{trial['shares'][name]:.0%}" for name in SHARES),
        memory + (f", GPU {trial['peak_gpu_memory'] / 2**30:.1f}" if trial["peak_gpu_memory"] else ""),
        scaling and f"{scaling:.0%}",
    ]


def _settings(name: str, trial: dict[str, Any]) -> str:
    values = {"resources.workers": trial["workers"]} | {
        key: trial[key] for key in ("batch_size", "precision")
    }
    return " ".join(f"--set {name}.{key}={value}" for key, value in values.items() if value)
