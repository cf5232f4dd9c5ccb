"""Results as Markdown tables, for the terminal and for bench/figures.md."""

import textwrap
from collections.abc import Sequence
from statistics import median

from bench.model import METRICS, Case, Figure, Samples, values
from bench.results import Result

Measured = Sequence[tuple[Case, Result]]

HEADING = """# Figures and targets

`bench/run --publish` writes this page from `results/`. [Performance](../docs/performance.md) has
the method, and what the figures mean for a user. A table gives the median of the rounds, with the
lowest and highest in brackets. A ratio is taken within each round, and its median is held against
the target. For other targets the worst round counts."""


def number(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}"


def _spread(xs: Sequence[float]) -> str:
    low, middle, high = number(min(xs)), number(median(xs)), number(max(xs))
    return middle if low == high else f"{middle} ({low} to {high})"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _verdicts(figure: Figure, samples: Samples) -> list[tuple[str, bool]]:
    x = figure.judged(samples)
    return [(f"at least {number(goal)}", x >= goal) for goal in figure.at_least] + [
        (f"at most {number(goal)}", x <= goal) for goal in figure.at_most
    ]


def tables(case: Case, result: Result) -> str:
    """What each trial gave, and then the figures beside their targets."""
    samples = result.samples
    trials = [["", *(METRICS[metric] for metric in case.columns)]]
    for name in case.trials:
        cells = [
            _spread(values(samples, name, metric)) if metric in samples[name][0] else ""
            for metric in case.columns
        ]
        if any(cells):
            trials.append([name, *cells])

    figures = [["Figure", "Result", "Target"]]
    for figure in case.figures:
        verdicts = _verdicts(figure, samples)
        targets = "; ".join(f"{goal}: {'met' if met else '**missed**'}" for goal, met in verdicts)
        figures.append([figure.label, _spread(figure.rounds(samples)), targets])
    return "\n\n".join(_table(rows) for rows in (trials, figures) if len(rows) > 1)


def summary(measured: Measured) -> str:
    verdicts = [
        (met, f"- `{case.name}`. {figure.label} is {number(figure.judged(samples))}, not {goal}.")
        for case, samples in ((case, result.samples) for case, result in measured)
        for figure in case.figures
        for goal, met in _verdicts(figure, samples)
    ]
    missed = [line for met, line in verdicts if not met]
    count = f"{len(verdicts) - len(missed)} of {len(verdicts)} targets are met."
    return "\n".join([f"{count} Missed:\n", *missed]) if missed else count


def _section(case: Case, result: Result) -> str:
    rounds = f"{result.rounds} round{'s' if result.rounds > 1 else ''}"
    scale = f", at {result.scale:g} of these sizes" if result.scale != 1 else ""
    about = f"{' '.join(case.about.split())} (`bench/run {case.name}`: {rounds}{scale}.)"
    return "\n\n".join([f"## {case.title}", _wrap(about), tables(case, result)])


def _machines(measured: Measured) -> str:
    paragraphs = []
    for machine in dict.fromkeys(result.machine for _, result in measured):
        there = {case.name: result.date for case, result in measured if result.machine == machine}
        first, last = min(there.values()), max(there.values())
        when = f"on {first}" if first == last else f"from {first} to {last}"
        which = "" if len(there) == len(measured) else f": {', '.join(there)}"
        paragraphs.append(_wrap(f"{machine}. Measured {when}{which}."))
    return "\n\n".join(paragraphs)


def _wrap(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)


def page(measured: Measured) -> str:
    sections = [_section(*pair) for pair in measured]
    return "\n\n".join([HEADING, _machines(measured), summary(measured), *sections]) + "\n"
