"""The charts: medians as lines, and the range of the rounds as bands."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from bench.model import METRICS, Chart, Samples, at, values
from bench.report import number

# Told apart by marker too, for print and for colour-blind readers.  The last is ours.
STYLES = [("#d55e00", "s"), ("#e69f00", "^"), ("#777777", "D"), ("#0072b2", "o")]


def draw(chart: Chart, samples: Samples, directory: Path) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    figure.suptitle(chart.title)
    panels = figure.subplots(1, len(chart.metrics), squeeze=False)[0]
    for axes, metric in zip(panels, chart.metrics, strict=True):
        for contender, (colour, marker) in zip(chart.contenders, STYLES, strict=True):
            points = [values(samples, at(contender, x), metric) for x in chart.xs]
            low, middle, high = ([pick(point) for point in points] for pick in (min, median, max))
            axes.plot(chart.xs, middle, color=colour, marker=marker, label=contender, linewidth=2)
            axes.fill_between(chart.xs, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.set(xscale="log", xlabel=chart.x_label, ylabel=METRICS[metric])
        if chart.logarithmic:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        else:
            axes.set_ylim(bottom=0)
        axes.set_xticks(chart.xs)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda x, _: number(x)))
            axis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(directory / chart.filename, dpi=110, metadata={"Software": None})
