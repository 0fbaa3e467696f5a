"""Prints what a run, a dry run or a sweep gave."""

from collections.abc import Callable
from typing import Any

import typer

from raycap.cli.shared.evidence_tables import show_evidence
from raycap.cli.shared.options_and_output import print_json, print_table, reported
from raycap.errors import sample

_SIZES = ("host_memory", "gpu_memory", "disk")
_MOST_LABELS = 30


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
            show_evidence(outcome["metrics"])
        for step, found in outcome.get("thresholds", {}).items():
            print(f"{step}: {_threshold(found)}")
        for task, path in outcome["submissions"].items():
            print(f"{task.capitalize()}: {path}")
        if outcome.get("predictions"):
            print(f"Predictions, as one table: {outcome['predictions']}")
        if outcome.get("embeddings"):
            print(f"Embeddings: {outcome['embeddings']}")
        if outcome.get("unfamiliar"):
            print(f"Unlike the training images: {outcome['unfamiliar']:,}, marked `unfamiliar` in that table")
        if outcome["rejects"]:
            print(f"Unreadable images: {outcome['rejects']:,}, listed in {outcome['out']}/rejects.csv")
        if "report" in outcome:
            print(f"Report: {outcome['report']}")
        print(f"Results are in {outcome['out']}")
    if not outcome.get("runnable", True):
        raise typer.Exit(2)


def _show_plan(plan: dict[str, Any]) -> None:
    steps = [{"estimate": None, "notes": [], "fix": []} | step for step in plan["steps"]]
    print_table(
        ("step", "use", "stored", "fits", "on", "memory", "GPU memory", "disk"), map(_plan_row, steps)
    )
    if any(step["estimate"] for step in steps):
        has_gpu = any(step["estimate"] and step["estimate"]["gpu_memory"] for step in steps)
        print(
            "Memory is estimated for each worker."
            + " The estimate of GPU memory is unmeasured: no GPU has checked it." * has_gpu
            + " It is not compared with the nodes, because some are not up." * (not plan["memory_checked"])
        )
    for step in steps:
        fix = f"It would fit with: --set {' --set '.join(step['fix'])}"
        passes = [f"Likely {step['passes']}."] if step.get("passes") and step["fits"] else []
        if said := [*step["notes"], *passes, *[fix] * bool(step["fix"])]:
            print(f"{step['name']}: {' '.join(said)}")
    _show_problems(steps, plan.get("missing", []))
    if search := plan.get("sweep"):
        aim = f"{search['maximize']} on {search['split']}"
        print(f"Sweep: {search['trials']:,} configurations ({search['search']}) for {aim}.")
    print(f"The cluster has {plan['cluster']}. The job {'can' if plan['runnable'] else 'cannot'} run.")


def _plan_row(step: dict[str, Any]) -> list[object]:
    counts = [(step["estimate"] or {}).get(name) for name in _SIZES]
    sizes = [f"{max(count / 2**30, 0.1):,.1f} GB" if count else None for count in counts]
    # Without its model, nothing is known of a step's size.
    is_unknown = step["fits"] and step["problem"] and not step["estimate"]
    fits = "?" if is_unknown else "maybe" if step["fits"] and step.get("doubtful") else step["fits"]
    return [step["name"], step["use"], step["stored"], fits, step["on"], *sizes]


def _show_problems(steps: list[dict[str, Any]], missing: list[dict[str, Any]]) -> None:
    """What is missing is told once, however many steps name it."""
    told = [each["problem"].partition("\n")[0] for each in missing]
    for each in missing:
        print(f"{', '.join(each['steps'])}: {each['problem']}")
    if commands := [each["command"] for each in missing if each["command"]]:
        print("To fetch them, run these where there is a network. Then copy the Hugging Face cache here.")
        print("\n".join(f"  {command}" for command in commands))
    problems = {step["name"]: step["problem"] for step in steps if step["problem"]}
    waiting = [name for name, problem in problems.items() if problem.startswith("waits for ")]
    for name, problem in problems.items():
        if name not in waiting and not any(line.startswith(problem.partition("\n")[0]) for line in told):
            print(f"{name}: {problem}")
    if waiting:
        print(f"Held up by that: {sample(waiting)}.")


def _show_metrics(metrics: dict[str, Any]) -> None:
    """All scores of the submitted steps, the first of each other step, and the blind baselines."""
    steps, submitted = metrics["steps"], metrics["submitted"].values()
    splits = [
        split for split in ("valid", "dev", "test") if any(split in scores for scores in steps.values())
    ]
    rows = []
    blind = {f"(blind {task})": each["scores"] for task, each in metrics.get("blind", {}).items()}
    for step, own in (steps | blind).items():
        controls = metrics.get("controls", {}).get(step, {})
        scores = {split: values | controls.get(split, {}) for split, values in own.items()}
        names = list(
            dict.fromkeys(name for values in scores.values() for name in values if name != "intervals")
        )
        for name in names:
            if step in submitted or step in blind or name in (names[0], "image_gain"):
                rows.append([step, name, *(scores.get(split, {}).get(name) for split in splits)])
    if rows:
        print_table(("step", "metric", *splits), rows)
    if labelled := [split for split in splits if split in metrics.get("labels", ())]:
        _show_labels(labelled[-1], metrics["labels"][labelled[-1]], metrics["operating_points"][labelled[-1]])
    for split in splits:
        if chosen := [step for step, marks in metrics.get("chosen_on", {}).items() if split in marks]:
            print(f"Settings were chosen on {split}, which flatters these scores there: {sample(chosen)}")
    if ceilings := [step for step in metrics.get("uses_gold", ()) if step in steps]:
        print(f"Built on gold labels, and so only a ceiling: {', '.join(ceilings)}")


def _show_labels(split: str, labels: dict[str, dict[str, Any]], points: dict[str, dict[str, Any]]) -> None:
    figures = ("support", "precision", "recall", "specificity", "npv", "f1", "auroc", "average_precision")
    labels = {label: points[label] | own for label, own in labels.items()}
    commonest = sorted(labels, key=lambda label: -labels[label]["support"])[:_MOST_LABELS]
    print_table(
        (f"label, on {split}", *figures), ([each, *map(labels[each].get, figures)] for each in commonest)
    )
    if len(labels) > _MOST_LABELS:
        print(f"These are the commonest labels. metrics.json has all {len(labels):,}.")


def _threshold(found: float | list[float]) -> str:
    if not isinstance(found, list):
        return f"threshold {found:.4f}"
    return f"a threshold for each of {len(found):,} concepts, from {min(found):.4f} to {max(found):.4f}"


def show_best(search: dict[str, Any]) -> None:
    if best := search["best"]:
        rows = ([*(_value(value) for value in each["values"].values()), each["score"]] for each in best)
        print_table((*best[0]["values"], f"{search['maximize']} on {search['split']}"), rows)


def _show_sweep(search: dict[str, Any]) -> None:
    show_best(search)
    print(f"Trials: {', '.join(f'{count:,} {status}' for status, count in search['statuses'].items())}")
    print(f"All results: {search['results']}\nThe winning job: {search['job']}")


def _value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
