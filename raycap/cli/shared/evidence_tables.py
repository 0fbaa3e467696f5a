"""Prints an evaluation beside the run's own scores, and the scores of subgroups."""

from typing import Any

from raycap.cli.shared.metric_options import span
from raycap.cli.shared.options_and_output import print_table

_HEADLINES = ("f1", "macro_auroc", "rouge1")


def show_evidence(metrics: dict[str, Any]) -> None:
    if (run := metrics.get("run")) and run["split"]:
        here = {
            name: each
            for step in metrics["intervals"].values()
            for name, each in step.get("test", {}).items()
            if name != "f1_masked"
        }
        rows = (
            (
                name,
                run["scores"].get(name),
                span(run["intervals"].get(name)),
                metrics["test"][name],
                span(each),
            )
            for name, each in here.items()
        )
        print_table(("metric", f"the run's own {run['split']}", "95% interval", "here", "95% interval"), rows)
    for column, groups in metrics.get("subgroups", {}).items():
        units = "studies" if metrics["sizes"][metrics["subgroups_of"]]["unit"] == "study" else "images"
        names = [name for name in _HEADLINES if any(name in group for group in groups.values())]
        header = (column, units, "patients", *(title for name in names for title in (name, "95% interval")))
        print_table(
            list(map(_printable, header)), (_row(value, group, names) for value, group in groups.items())
        )


def _row(value: str, group: dict[str, Any], names: list[str]) -> list[object]:
    row = [_printable(value), group["images"], group["patients"]]
    for name in names:
        row += [group.get(name), "too small" if group["too_small"] else span(group["intervals"].get(name))]
    return row


def _printable(text: str) -> str:
    """A table's text must not steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text[:80])
