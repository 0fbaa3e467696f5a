"""Prints what a run, a dry run or a sweep gave."""

from collections.abc import Callable
from typing import Any

import typer

from raycap.cli.shared.options_and_output import print_json, print_table, reported
from raycap.errors import sample


def run_and_show(
    command: Callable[..., dict[str, Any]],
    job: object,
    assignments: list[str] | None,
    as_json: bool,
    **options: Any,
) -> None:
    from raycap.job.spec.files import parse_assignments

    with reported(as_json):
        outcome = command(job, overrides=parse_assignments(assignments or ()), **options)
    show(outcome, as_json)


def show(outcome: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(outcome)
    elif "runnable" in outcome:
        _show_plan(outcome)
    else:
        if "sweep" in outcome:
            _show_sweep(outcome["sweep"])
        if "metrics" in outcome:
            _show_metrics(outcome["metrics"])
        for task, path in outcome["submissions"].items():
            print(f"{task.capitalize()}: {path}")
        if outcome["rejects"]:
            print(f"Unreadable images: {outcome['rejects']:,}, listed in {outcome['out']}/rejects.csv")
        if "report" in outcome:
            print(f"Report: {outcome['report']}")
        print(f"Results are in {outcome['out']}")
    if not outcome.get("runnable", True):
        raise typer.Exit(2)


def _show_plan(plan: dict[str, Any]) -> None:
    columns = ("name", "use", "stored", "fits", "on")
    print_table(("step", *columns[1:]), ([step[column] for column in columns] for step in plan["steps"]))
    problems = {step["name"]: step["problem"] for step in plan["steps"] if step["problem"]}
    waiting = [name for name, problem in problems.items() if problem.startswith("waits for ")]
    for name, problem in problems.items():
        if name not in waiting:
            print(f"{name}: {problem}")
    if waiting:
        print(f"Held up by that: {sample(waiting)}.")
    if search := plan.get("sweep"):
        aim = f"{search['maximize']} on {search['split']}"
        print(f"Sweep: {search['trials']:,} configurations ({search['search']}) for {aim}.")
    print(f"The cluster has {plan['cluster']}. The job {'can' if plan['runnable'] else 'cannot'} run.")


def _show_metrics(metrics: dict[str, Any]) -> None:
    """All scores of the submitted steps, and the first of each other step."""
    steps, submitted = metrics["steps"], metrics["submitted"].values()
    splits = [
        split for split in ("valid", "dev", "test") if any(split in scores for scores in steps.values())
    ]
    rows = []
    for step, scores in steps.items():
        names = list(dict.fromkeys(name for values in scores.values() for name in values))
        for name in names if step in submitted else names[:1]:
            rows.append([step, name, *(scores.get(split, {}).get(name) for split in splits)])
    if rows:
        print_table(("step", "metric", *splits), rows)
    if ceilings := [step for step in metrics.get("uses_gold", ()) if step in steps]:
        print(f"Built on gold labels, and so only a ceiling: {', '.join(ceilings)}")


def _show_sweep(search: dict[str, Any]) -> None:
    best = search["best"]
    rows = ([*(_value(value) for value in each["values"].values()), each["score"]] for each in best)
    print_table((*best[0]["values"], f"{search['maximize']} on {search['split']}"), rows)
    print(f"Trials: {', '.join(f'{count:,} {status}' for status, count in search['statuses'].items())}")
    print(f"All results: {search['results']}\nThe winning job: {search['job']}")


def _value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
