"""The command line of bench/run."""

import argparse
import sys
import time
from pathlib import Path

import psycopg

from bench import charts, report, results
from bench.cases import CASES
from bench.model import Case
from bench.server import WrongResultError
from harness import ROOT, HarnessError, temporary_installation

SCRATCH = ROOT / "build" / "bench"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run")
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--seconds", type=int)
    parser.add_argument("--scale", type=float, default=1.0)
    for flag in ("--list", "--publish", "--redraw"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_intermixed_args()

    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}; try --list")
    if any(x is not None and not x > 0 for x in (options.rounds, options.seconds, options.scale)):
        parser.error("--rounds, --seconds and --scale must be above zero")
    if options.publish and options.scale != 1:
        parser.error("only results at full scale can be published")
    return options


def run_cases(cases: list[Case], options: argparse.Namespace, kept: Path) -> list[str]:
    """Keep each result as it comes, and return the names of the cases that gave none."""
    measured, failed = [], []
    began = time.monotonic()
    with temporary_installation() as installation:
        for index, case in enumerate(cases, 1):
            print(f"\n[{index}/{len(cases)}] {case.name}: {case.title}", flush=True)
            if case.needs and not installation.has_extension(case.needs):
                print(f"Skipped: {case.needs} is not installed.")
                continue
            start = time.monotonic()
            try:
                result = results.measure(
                    case, installation, options.rounds, options.seconds, options.scale
                )
            except (WrongResultError, HarnessError, psycopg.Error) as error:
                print(f"\nFAILED: {error}")
                failed.append(case.name)
            else:
                results.save(case, result, kept)
                measured.append((case, result))
                print(f"\n{report.tables(case, result)}\n")
            now = time.monotonic()
            print(f"{case.name} took {now - start:.0f} s; {now - began:.0f} s so far", flush=True)
    print(f"\n{report.summary(measured)}")
    return failed


def write_page(kept: Path, pictures: Path) -> None:
    measured = [(case, result) for case in CASES.values() if (result := results.load(case, kept))]
    if not measured:
        return
    for case, result in measured:
        for chart in case.charts:
            charts.draw(chart, result.samples, pictures)
    page = kept.with_name("figures.md")
    page.write_text(report.page(measured))
    print(f"\nWrote {page.relative_to(ROOT)}")


def main() -> int | str:
    options = parse_arguments()
    cases = [CASES[name] for name in options.cases or CASES]
    if options.list:
        print("\n".join(f"{case.name:16}{case.title}" for case in cases))
        return 0

    pictures = ROOT / "docs" if options.publish else SCRATCH
    kept = (ROOT / "bench" if options.publish else SCRATCH) / "results"
    try:
        failed = [] if options.redraw else run_cases(cases, options, kept)
    except HarnessError as error:
        return f"error: {error}"
    except KeyboardInterrupt:
        return 130
    finally:
        write_page(kept, pictures)
    return f"These cases failed: {' '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
