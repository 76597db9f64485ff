"""A run's results as the charts that the docs show."""

import re
import textwrap

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from benches.report import TIMES, duration, grouped, number

_OURS, _PEER = "#1f77b4", "#b4b9bf"
_WIDTH = 8.5


def draw(results, folder):
    """Write a PNG for each table of races and each chart of series, and return their paths."""
    races = grouped([race for race in results.races if race.speedups], "table")
    charts = {f"{table}: speed": _speed(races) for table, races in races.items()}
    charts |= {title: _lines(lines) for title, lines in grouped(results.series, "chart").items()}
    paths = []
    for title, figure in charts.items():
        folder.mkdir(parents=True, exist_ok=True)
        paths.append(folder / ("-".join(re.findall(r"\w+", title.lower())) + ".png"))
        figure.suptitle(title, fontweight="bold")
        figure.savefig(paths[-1], dpi=110)
    return paths


def _speed(races):
    """A panel for each workload, with bars of work done per second."""
    heights = [len(race.seconds) + 0.2 for race in races]
    figure = Figure((_WIDTH, 0.6 + 0.26 * sum(heights) + 0.35 * len(races)), layout="constrained")
    panels = figure.subplots(len(races), squeeze=False, height_ratios=heights)[:, 0]
    for panel, race in zip(panels, races, strict=True):
        rates = [1 / seconds for seconds in race.seconds.values()]
        bars = panel.barh(list(race.seconds), rates, color=[_OURS] + [_PEER] * len(race.speedups))
        labels = [f"{duration(seconds)} per {race.unit}" for seconds in race.seconds.values()]
        for position, speedup in enumerate(race.speedups.values(), 1):
            labels[position] += f" ({number(speedup)}{TIMES} carpool's time)"
        panel.bar_label(bars, labels, padding=4, fontsize=9)
        panel.set_title(textwrap.fill(race.workload, 80), loc="left", fontsize=10)
        panel.set(xlim=(0, 1.75 * max(rates)), xticks=[])
        panel.invert_yaxis()
        panel.tick_params(length=0, labelsize=9)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Longer bars are faster.", fontsize=9)
    return figure


def _lines(series):
    """A panel for each pair of axes, over one x axis."""
    groups = grouped(series, "axes")
    figure = Figure((_WIDTH, 0.8 + 2.3 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, sharex=True)[:, 0]
    for panel, ((x_label, y_label), lines) in zip(panels, groups.items(), strict=True):
        is_rate = x_label.endswith("a second")
        scale, drawn = ("log", "default") if is_rate else ("linear", "steps-post")
        for line in lines:
            style = {"ls": "", "marker": "x", "ms": 4, "color": "tab:red"} if line.dots else {}
            panel.plot(line.x, line.y, label=line.label, lw=1.2, drawstyle=drawn, **style)
        panel.set(xlabel=x_label, ylabel=y_label, xscale=scale, yscale="log")
        for axis in panel.xaxis, panel.yaxis:
            axis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, fontsize=9, frameon=False)
        panel.label_outer()
    return figure
