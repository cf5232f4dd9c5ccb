"""Servers that run under the sanitizers, under Valgrind, or with coverage counters.

The installation's `postgres` is replaced by a script that starts the real one under the
instrument, so servers that pg_ctl or pg_upgrade start are covered too.  Every process
writes what it finds to a file of its own in one directory.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.installation import Installation

_HERE = Path(__file__).parent

_COMPILER_FLAGS = {
    "sanitize": (
        "-g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
        " -fno-wrapv"  # PostgreSQL's own -fwrapv would hide signed overflow
        " -DAllocSetContextCreateInternal=create_watched_context"  # in start_asan.c
    ),
    "valgrind": "-g -O1",
    "coverage": "-O0 --coverage",
}


def chosen() -> str:
    return os.environ.get("SC_INSTRUMENT", "")


def compiler_flags() -> str:
    return _COMPILER_FLAGS.get(chosen(), "")


def attach(installation: Installation) -> None:
    if not chosen():
        return
    reports = installation.private_directory("reports.").rename(_reports(installation))
    launcher = {"sanitize": _sanitize, "valgrind": _valgrind, "coverage": _coverage}[chosen()]
    script = installation.bindir / "postgres"
    real = str(script.rename(script.with_suffix(".real")))
    script.write_text(
        "#!/bin/sh\n"
        # initdb's many runs have other first arguments, and never load the extension.
        f'[ "$1" = -D ] || [ "$1" = --single -a "$2" = -D ] || exec {shlex.quote(real)} "$@"\n'
        f'exec {shlex.join([*launcher(installation, reports), real])} "$@"\n'
    )
    script.chmod(0o755)


def new_reports(installation: Installation) -> str:
    """What the sanitizers or Valgrind have found since the last call."""
    found = []
    for path in sorted(_reports(installation).glob("error.*")):
        if path.stat().st_size:
            found.append(path.read_text(errors="replace").lstrip("\0"))
            os.truncate(path, 0)  # its process may have more to say
    return "\n".join(found)


def finish(installation: Installation) -> None:
    if reports := new_reports(installation):
        sys.exit(reports)
    if chosen() == "coverage":
        _report_coverage(installation)


def _reports(installation: Installation) -> Path:
    return installation.scratch / "reports"


def _sanitize(installation: Installation, reports: Path) -> list[str]:
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    starter = installation.scratch / "start_asan.so"
    link = ["gcc", "-shared", "-fPIC", "-Wl,-z,initfirst", "-o", str(starter)]
    source = [f"-I{installation.headers}", str(_HERE / "start_asan.c")]
    subprocess.run([*link, *source, runtime], check=True)
    common = f"log_path={reports}/error:abort_on_error=1"
    address = (
        "detect_leaks=0",  # a server frees little before it exits
        "quarantine_size_mb=4",  # more would look like a leak to the tests
        "max_free_fill_size=8192",  # so that the server's own code trips on freed memory
        "detect_stack_use_after_return=0",  # it defeats check_stack_depth()
    )
    return [
        "env",
        f"LD_PRELOAD={runtime}:{starter}",
        f"ASAN_OPTIONS={common}:{':'.join(address)}",
        # Only the summary follows log_path; the rest goes to the server's log.
        f"UBSAN_OPTIONS={common}:print_stacktrace=1:print_summary=1:report_error_type=1",
    ]


def _valgrind(installation: Installation, reports: Path) -> list[str]:
    suppressions = shutil.copy(_HERE / "valgrind.supp", installation.scratch)
    return [
        *("valgrind", "--quiet", "--leak-check=no", "--vgdb=no", "--num-callers=25"),
        *(f"--suppressions={suppressions}", f"--log-file={reports}/error.%p"),
    ]


def _coverage(installation: Installation, reports: Path) -> list[str]:
    """The server's owner may be unable to write beside the object files."""
    depth = len(installation.objects.parts) - 1
    return ["env", f"GCOV_PREFIX={reports}", f"GCOV_PREFIX_STRIP={depth}"]


def _report_coverage(installation: Installation) -> None:
    reports, objects = _reports(installation), installation.objects
    counters = list(reports.rglob("*.gcda"))
    if not counters:
        return
    for stale in objects.rglob("*.gcda"):
        stale.unlink()
    for path in counters:
        shutil.copy(path, objects / path.relative_to(reports))
    page = installation.output / "html" / "index.html"
    page.parent.mkdir(exist_ok=True)
    gcovr = [sys.executable, "-m", "gcovr", "--txt", "--print-summary", f"--html-details={page}"]
    subprocess.run(gcovr, cwd=objects, check=True)
    print(f"Line by line: {page}")
