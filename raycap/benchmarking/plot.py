"""The plot of `raycap bench`: each trial's rate, and where its workers' time went."""

from collections.abc import Mapping
from io import BytesIO
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from raycap.benchmarking.figures import SHARES

_COLOURS = ("#e69f00", "#cc79a7", "#0072b2", "#009e73", "#bbbbbb")


def plot(steps: Mapping[str, Mapping[str, Any]]) -> bytes:
    """A PNG with a row for each step."""
    done = {name: [each for each in step["trials"] if "error" not in each] for name, step in steps.items()}
    heights = [1 + 0.35 * len(trials) for trials in done.values()]
    figure = Figure((11, 0.6 + sum(heights)), layout="constrained")
    rows = figure.subplots(len(done), 2, squeeze=False, sharey="row", height_ratios=heights)
    for (rates, shares), (name, trials) in zip(rows, done.items(), strict=True):
        places, before = range(len(trials)), [0.0] * len(trials)
        steady = rates.barh(places, [each["images_per_second"] for each in trials], 0.7, color="#9ecae1")
        whole = rates.barh(places, [each["with_start_up"] for each in trials], 0.3, color="#333333")
        rates.bar_label(steady, fmt="{:,.1f}", padding=3)
        rates.set_yticks(places, [_label(each) for each in trials])
        rates.set(title=f"{name}: images/s", xmargin=0.15, ylim=(len(trials) - 0.5, -0.5))
        legend = {"steady state": steady, "with start-up": whole}
        for phase, colour in zip(SHARES, _COLOURS, strict=True):
            widths = [each["shares"][phase] for each in trials]
            legend[phase] = shares.barh(places, widths, 0.7, before, color=colour)
            before = [start + width for start, width in zip(before, widths, strict=True)]
        shares.set(title="A worker's time", xlim=(0, 1))
        shares.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False
    )
    figure.savefig(file := BytesIO(), format="png", dpi=110)
    return file.getvalue()


def _label(trial: Mapping[str, Any]) -> str:
    batch = trial["batch_size"] and f"batch {trial['batch_size']}"
    return ", ".join(filter(None, (trial["on"], batch, trial["precision"])))
