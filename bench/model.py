"""What a case is made of: trials that give samples, and figures drawn from the samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from bench.server import TUNED, Server
from harness import Settings

Sample = dict[str, float]  # by metric
Trial = Callable[[Server], Sample]
Samples = Mapping[str, Sequence[Sample]]  # by trial, one for each round

METRICS = {
    "rate": "transactions a second",
    "write_rate": "increments a second",
    "read_rate": "reads a second",
    "p99": "p99 latency, ms",
    "wal": "WAL bytes a transaction",
    "xids": "XIDs a transaction",
    "failed": "failed, %",
    "seconds": "seconds",
    "memory": "backend memory, MB",
    "rows": "rows stored",
    "rows_a_key": "rows a key",
    "events": "increments",
    "first_rate": "rate in the first seconds",
    "last_rate": "rate in the last seconds",
    "rate_kept": "last rate / first rate",
    "first_keys": "unsettled keys at first",
    "last_keys": "unsettled keys at last",
    "growth": "last / first",
    "wal_written": "WAL, kB",
    "storage": "table and index, kB",
    "read": "one read, ms",
    "plain_read": "of a plain column, ms",
    "over_plain": "read / plain column",
    "buffers": "buffers",
    "pages_before": "heap pages before",
    "pages_after": "heap pages after",
    "written": "rows written",
    "lag": "lag, ms",
    "reader_wait": "longest read, ms",
    "writer_wait": "longest write, ms",
    "catch_up": "catching up, ms",
    "locks": "row and bucket locks kept",
}


def _heading(metric: str) -> str:
    return METRICS[metric][0].upper() + METRICS[metric][1:]


def values(samples: Samples, trial: str, metric: str) -> list[float]:
    return [sample[metric] for sample in samples[trial]]


def at(contender: str, setting: str | int) -> str:
    """The name of a trial, in a case that runs each contender in several settings."""
    return f"{contender}, {setting:,}" if isinstance(setting, int) else f"{contender}, {setting}"


@dataclass(frozen=True)
class Ratio:
    """One trial over another, round by round; the median is held against the bounds."""

    over: str
    under: str
    metric: str = "rate"
    at_least: Sequence[float] = ()
    at_most: Sequence[float] = ()

    @property
    def label(self) -> str:
        kind = {"rate": "Rate", "seconds": "Time"}.get(self.metric) or _heading(self.metric)
        over, under = (f"({name})" if ", " in name else name for name in (self.over, self.under))
        return f"{kind}: {over} / {under}"

    def rounds(self, samples: Samples) -> list[float]:
        over, under = (values(samples, trial, self.metric) for trial in (self.over, self.under))
        return [a / b for a, b in zip(over, under, strict=True)]

    def is_in(self, samples: Samples) -> bool:
        return self.over in samples and self.under in samples

    def judged(self, samples: Samples) -> float:
        return median(self.rounds(samples))


@dataclass(frozen=True)
class Limit:
    """One metric of one trial; its worst round is held against the bounds."""

    trial: str
    metric: str
    at_least: Sequence[float] = ()
    at_most: Sequence[float] = ()

    @property
    def label(self) -> str:
        return f"{_heading(self.metric)}: {self.trial}"

    def rounds(self, samples: Samples) -> list[float]:
        return values(samples, self.trial, self.metric)

    def is_in(self, samples: Samples) -> bool:
        return self.trial in samples

    def judged(self, samples: Samples) -> float:
        return (max if self.at_most else min)(self.rounds(samples))


Figure = Ratio | Limit


@dataclass(frozen=True)
class Chart:
    """A panel for each metric, with a line for each contender through at(contender, x)."""

    name: str
    title: str
    metrics: Sequence[str]
    contenders: Sequence[str]
    x_label: str
    xs: Sequence[int]
    logarithmic: bool = True

    @property
    def filename(self) -> str:
        return f"performance-{self.name}.png"


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    about: str
    trials: Mapping[str, Trial]
    figures: Sequence[Figure] = ()  # those with a bound are guards; targets are in targets.py
    columns: Sequence[str] = ("rate",)  # the metrics shown for each trial
    charts: Sequence[Chart] = ()
    rounds: int = 3
    seconds: int = 1  # of each timed load
    settings: Settings = field(default_factory=lambda: TUNED)
    needs: str | None = None  # an extension, without which the case is skipped
