"""Running a case in interleaved rounds, and keeping what it gave."""

import json
import os
import platform
import re
import sys
import time
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path

from bench.model import Case, Sample
from bench.server import Server, running_server
from harness import Installation


@dataclass(frozen=True)
class Result:
    machine: str
    date: str
    seconds: int  # of each timed load
    scale: float
    samples: dict[str, list[Sample]]

    @property
    def rounds(self) -> int:
        return len(next(iter(self.samples.values())))


def measure(
    case: Case, installation: Installation, rounds: int | None, seconds: int | None, scale: float
) -> Result:
    rounds = rounds or case.rounds
    seconds = seconds or max(1, round(case.seconds * scale))
    samples: dict[str, list[Sample]] = {name: [] for name in case.trials}
    with running_server(installation, case.settings, seconds, scale) as server:
        for number in range(rounds):
            # Every other round runs backwards, so that drift favours nobody.
            for name in list(case.trials)[:: -1 if number % 2 else 1]:
                print(f"  round {number + 1}/{rounds}: {name}", end=" ", flush=True)
                start = time.monotonic()
                sample = case.trials[name](server)
                samples[name].append({metric: float(f"{x:.6g}") for metric, x in sample.items()})
                end = "\r\033[K" if sys.stdout.isatty() else "\n"
                print(f"({time.monotonic() - start:.1f} s)", end=end, flush=True)
        return Result(_describe_machine(server), str(date.today()), seconds, scale, samples)


def _describe_machine(server: Server) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    version = server.cluster.psql("SHOW server_version").split()[0]
    checked = server.cluster.psql("SHOW debug_assertions") == "on"
    return (
        f"{os.cpu_count()} cores ({models[0] if models else platform.machine()}),"
        f" {memory:.0f} GB of memory, {platform.freedesktop_os_release()['PRETTY_NAME']},"
        f" PostgreSQL {version}{' with assertions' if checked else ''}"
    )


def save(case: Case, result: Result, directory: Path) -> None:
    text = json.dumps(asdict(result), indent=1)
    a_sample_a_line = re.sub(r"\{[^{}]*\}", lambda match: " ".join(match[0].split()), text)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{case.name}.json").write_text(a_sample_a_line + "\n")


def load(case: Case, directory: Path) -> Result | None:
    """The kept result, which may lack the trials that the case has gained since."""
    path = directory / f"{case.name}.json"
    return Result(**json.loads(path.read_text())) if path.exists() else None
