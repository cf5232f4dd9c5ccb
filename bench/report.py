"""Results as Markdown tables, for the terminal and for bench/figures.md."""

import textwrap
from collections.abc import Sequence
from statistics import median

from bench.model import METRICS, Case, Figure, Samples, values
from bench.results import Result
from bench.targets import TARGETS

Measured = Sequence[tuple[Case, Result]]

HEADING = """# Figures and targets

`bench/run --publish` writes this page from `results/`. [Performance](../docs/performance.md) has
the method, and what the figures mean for a user. A table gives the median of the rounds, with the
lowest and highest in brackets. A ratio is taken within each round.

*Targets* are the figures to choose by: our rate as a multiple of another's, unless the line says
time. *Guards* watch for failures, and for time or space that grows faster than the job. A ratio
is judged by its median, and any other figure by its worst round."""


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


def _judgement(figure: Figure, samples: Samples) -> str:
    verdicts = _verdicts(figure, samples)
    return "; ".join(f"{goal}: {'met' if met else '**missed**'}" for goal, met in verdicts)


def tables(case: Case, result: Result) -> str:
    """What each trial gave, and then the figures beside their guards."""
    samples = result.samples
    trials = [["", *(METRICS[metric] for metric in case.columns)]]
    for name in filter(samples.__contains__, case.trials):
        cells = [
            _spread(values(samples, name, metric)) if metric in samples[name][0] else ""
            for metric in case.columns
        ]
        if any(cells):
            trials.append([name, *cells])

    figures = [["Figure", "Result", "Guard"]]
    figures += [
        [figure.label, _spread(figure.rounds(samples)), _judgement(figure, samples)]
        for figure in case.figures
        if figure.is_in(samples)
    ]
    if not any(row[-1] for row in figures[1:]):
        figures = [row[:-1] for row in figures]
    parts = [_table(rows) for rows in (trials, figures) if len(rows) > 1]
    if missing := [name for name in case.trials if name not in samples]:
        parts.append(_wrap(f"Not measured yet: {'; '.join(missing)}."))
    return "\n\n".join(parts)


def summary(measured: Measured) -> str:
    """The targets of the cases that were measured, and any guards that do not hold."""
    by_case = {case.name: result.samples for case, result in measured}
    targets = [["Work", "Against", "Result", "Target", "Case"]]
    for case_name, work, against, ratio in TARGETS:
        if (samples := by_case.get(case_name)) and ratio.is_in(samples):
            result = _spread(ratio.rounds(samples))
            targets.append([work, against, result, _judgement(ratio, samples), f"`{case_name}`"])

    guards = [
        (met, f"- `{case.name}`. {figure.label} is {number(figure.judged(samples))}, not {goal}.")
        for case, samples in ((case, result.samples) for case, result in measured)
        for figure in case.figures
        if figure.is_in(samples)
        for goal, met in _verdicts(figure, samples)
    ]
    broken = [line for met, line in guards if not met]
    count = f"{len(guards) - len(broken)} of {len(guards)} guards hold."
    parts = [_table(targets)] if len(targets) > 1 else []
    if guards:
        parts.append("\n".join([f"{count} These do not:\n", *broken]) if broken else count)
    return "\n\n".join(parts)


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
