"""A private PostgreSQL installation with the extension built and installed in it.

PostgreSQL refuses to run as root, and whoever runs it instead may not be able to read
the checkout, so all that a server reads lives in one temporary directory.  Only the
object files outlive a run, under build/, to make the next build incremental.

The environment says which PostgreSQL to use (see scripts/setup/common.sh):

PG_CONFIG         an installation to copy; by default the pg_config on PATH
SC_IN_PLACE       if set, install into that installation itself instead of a copy
SC_CONDA_VERSION  if set, this major version from conda-forge
SC_INSTRUMENT     sanitize, valgrind or coverage; see instruments.py
SC_SMALL_MEMORY   if set, servers start with the least work_mem and maintenance_work_mem
"""

import fcntl
import hashlib
import os
import pwd
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import instruments

ROOT = Path(__file__).resolve().parents[2]

_SOURCES = ("Makefile", "*.c", "*.h", "*.control", "src/**/*")
_BUILD_PRODUCTS = (".o", ".bc", ".so", ".gcda", ".gcno")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class HarnessError(Exception):
    """A server could not be set up, or a program failed; the message says why."""


def run(
    *command: str | Path, check: bool = True, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Run a program and capture its output, which becomes the error if it fails."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("stdout", subprocess.PIPE)
    options.setdefault("stderr", subprocess.PIPE)
    try:
        result = subprocess.run(command, check=False, encoding="utf-8", **options)
    except FileNotFoundError as error:
        raise HarnessError(f"{error.filename} is needed and was not found") from None
    if check and result.returncode != 0:
        raise HarnessError(
            f"{' '.join(map(str, command))} exited with status {result.returncode}\n"
            f"{result.stdout or ''}{result.stderr or ''}"
        )
    return result


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and its kin, so that a second one cannot cut a clean-up short."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _ask(pg_config: Path, option: str) -> str:
    return run(pg_config, f"--{option}").stdout.strip()


@dataclass(frozen=True)
class Installation:
    scratch: Path  # removed with the installation; clusters live here
    pg_config: Path  # the one the extension was built against
    version: int
    bindir: Path
    sharedir: Path
    environment: Mapping[str, str]  # for this installation's programs
    server_user: Mapping[str, Any]  # subprocess's options for running as the server's owner
    make_options: tuple[str, ...]  # make's arguments for building against and installing here
    output: Path  # for logs and results, under build/
    objects: Path  # where the checkout is compiled
    settings: Mapping[str, str]  # for every cluster that does not ask for other values

    @property
    def headers(self) -> Path:
        return Path(_ask(self.pg_config, "includedir-server"))

    def install_extension(self) -> None:
        """Build the checkout as it stands, and install it here."""
        print(f"Building sharded_counter for PostgreSQL {self.version}", file=sys.stderr)
        _make_install(self.objects, list(self.make_options), self.environment)

    def has_extension(self, name: str) -> bool:
        return (self.sharedir / "extension" / f"{name}.control").exists()

    def test_driver(self, name: str) -> Path:
        """Find one of the programs shipped with PGXS, such as regress/pg_regress."""
        return Path(_ask(self.pg_config, "pgxs")).parents[1] / "test" / name

    def private_directory(self, prefix: str) -> Path:
        """Make a directory in scratch that the server's owner, and nobody else, can use."""
        path = Path(tempfile.mkdtemp(prefix=prefix, dir=self.scratch))
        if self.server_user:
            os.chown(path, self.server_user["user"], self.server_user["group"])
        return path


@contextmanager
def temporary_installation() -> Iterator[Installation]:
    """Build and install the extension; on exit, remove all but the object files."""
    with bare_installation() as installation:
        installation.install_extension()
        yield installation


@contextmanager
def bare_installation() -> Iterator[Installation]:
    """A private PostgreSQL without the extension, which is removed on exit.

    This also prepares the process: termination signals unwind it as Ctrl-C does, and
    libpq's variables are dropped so that no client can stray to another server.
    """
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    for name in [name for name in os.environ if re.match(r"PG[A-Z]|PSQL", name)]:
        del os.environ[name]
    os.umask(0o022)

    # /var/tmp is on disk where /tmp may not be, and root's TMPDIR may be closed to others.
    parent = "/var/tmp" if os.geteuid() == 0 else os.environ.get("TMPDIR", "/var/tmp")
    scratch = Path(tempfile.mkdtemp(prefix="sharded_counter.", dir=parent))
    try:
        scratch.chmod(0o711)
        installation = _install(scratch)
        instruments.attach(installation)
        yield installation
        instruments.finish(installation)
    finally:
        with uninterrupted():
            shutil.rmtree(scratch)


def _install(scratch: Path) -> Installation:
    prefix = scratch / "install"
    environment = dict(os.environ)
    make_options = []
    conda_version = os.environ.get("SC_CONDA_VERSION")

    if conda_version:
        pg_config = _create_conda_environment(prefix, int(conda_version))
        origin = "conda-forge"
        if int(conda_version) < 18:
            make_options.append("CC=gcc")
    else:
        name = os.environ.get("PG_CONFIG", "pg_config")
        pg_config = Path(shutil.which(name) or name).absolute()
        origin = str(pg_config)

    release = _ask(pg_config, "version")
    version = int(re.findall(r"\d+", release)[0])
    bindir = Path(_ask(pg_config, "bindir"))
    if version < 15:
        raise HarnessError(f"{pg_config} is {release}; version 15 or later is needed")
    for needed in (bindir / "postgres", Path(_ask(pg_config, "includedir-server"), "postgres.h")):
        if not needed.exists():
            raise HarnessError(f"{needed} is missing; install PostgreSQL's server and its headers")

    if not conda_version and not os.environ.get("SC_IN_PLACE"):
        bindir = _copy_installation(pg_config, prefix, environment)
        make_options.append(f"DESTDIR={prefix}")
    environment["PATH"] = f"{bindir}{os.pathsep}{environment['PATH']}"

    settings = {}
    variant = [f"pg{version}", instruments.chosen()]
    if os.environ.get("SC_SMALL_MEMORY"):
        settings = {"work_mem": "64kB", "maintenance_work_mem": "64kB" if version >= 17 else "1MB"}
        variant.append("small-memory")

    output = ROOT / "build" / "-".join(filter(None, variant))
    output.mkdir(parents=True, exist_ok=True)
    environment["COPT"] = f"{environment.get('COPT', '')} {instruments.compiler_flags()}"
    flags = [environment.get(name) for name in ("COPT", "PG_CFLAGS", "PG_LDFLAGS")]
    digest = hashlib.sha256(repr((origin, release, flags)).encode()).hexdigest()[:8]

    server_user: dict[str, Any] = {}
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        server_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    sharedir = Path(_ask(bindir / "pg_config", "sharedir"))
    return Installation(
        scratch=scratch,
        pg_config=pg_config,
        version=version,
        bindir=bindir,
        sharedir=sharedir,
        environment=environment,
        server_user=server_user,
        make_options=(f"PG_CONFIG={pg_config}", *make_options),
        output=output,
        objects=output / f"objects-{digest}",
        settings=settings,
    )


def _create_conda_environment(prefix: Path, version: int) -> Path:
    """conda-forge's builds cannot be moved, but micromamba links one in a few seconds."""
    packages = [f"postgresql={version}"]
    if version >= 18:  # its flags need the compiler that built it
        packages += ["gcc_linux-64", "sysroot_linux-64=2.17"]
    print(f"Fetching from conda-forge: {' '.join(packages)}", file=sys.stderr, flush=True)
    run("micromamba", "create", "--quiet", "--yes", "-p", prefix, "-c", "conda-forge", *packages)
    return prefix / "bin" / "pg_config"


def _copy_installation(pg_config: Path, prefix: Path, environment: dict[str, str]) -> Path:
    """Copy an installation to where DESTDIR=prefix would put it; return the new bindir."""

    def moved(option: str) -> Path:
        return Path(f"{prefix}{_ask(pg_config, option)}")

    unused = shutil.ignore_patterns("bitcode", "man", "pgxs", "*.a", "*sharded_counter*")
    for option in ("pkglibdir", "sharedir"):
        shutil.copytree(
            _ask(pg_config, option),
            moved(option),
            ignore=unused,
            ignore_dangling_symlinks=True,
            dirs_exist_ok=True,
        )

    # These two may be shared with the rest of the system, as /usr/bin is.
    for option, patterns in (
        ("bindir", ("postgres", "initdb", "psql", "pgbench", "vacuumdb", "pg_*")),
        ("libdir", ("libpq.so.*",)),
    ):
        directory = moved(option)
        directory.mkdir(parents=True, exist_ok=True)
        for pattern in patterns:
            for path in Path(_ask(pg_config, option)).glob(pattern):
                shutil.copy(path, directory)
    search_path = [str(moved("libdir")), environment.get("LD_LIBRARY_PATH")]
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search_path))

    copy = moved("bindir") / "pg_config"
    if any(Path(_ask(copy, option)) != moved(option) for option in ("pkglibdir", "sharedir")):
        raise HarnessError(
            f"the installation of {pg_config} does not work from a copy;"
            " pass --in-place to install the extension into it"
        )
    return copy.parent


def _make_install(objects: Path, options: list[str], environment: Mapping[str, str]) -> None:
    objects.mkdir(parents=True, exist_ok=True)
    with (objects / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _mirror_sources(objects)
        jobs = f"-j{os.cpu_count() or 1}"
        made = run("make", "-s", jobs, "install", *options, cwd=objects, env=environment)
    print(made.stderr, end="", file=sys.stderr, flush=True)


def _mirror_sources(mirror: Path) -> None:
    """Make mirror's sources equal the checkout's, touching only those that differ."""

    def sources(top: Path) -> dict[Path, bytes]:
        return {
            path.relative_to(top): path.read_bytes()
            for pattern in _SOURCES
            for path in top.glob(pattern)
            if path.is_file() and path.suffix not in _BUILD_PRODUCTS
        }

    wanted, present = sources(ROOT), sources(mirror)
    makefile = Path("Makefile")
    if present.keys() - wanted.keys() or present.get(makefile) != wanted[makefile]:
        # make notices neither a file that went nor a flag that changed.
        for path in mirror.rglob("*"):
            if path.is_file() and path.name != "lock":
                path.unlink()
        present = {}
    for name, content in wanted.items():
        if present.get(name) != content:
            (mirror / name).parent.mkdir(parents=True, exist_ok=True)
            (mirror / name).write_bytes(content)
