"""`scripts/test fuzz`: libFuzzer on the readers of sc_stats, inside a single-user server."""

import argparse
import shutil
import struct
import sys
from pathlib import Path

from harness import ROOT, Cluster, HarnessError
from harness.installation import Installation, bare_installation, run

SOURCES = ("test/fuzz/stats.c", "src/typed/stats_io.c", "src/typed/stats.c")
SEEDS = ("3.25", "-1e-9", "NaN", "(2,3,5,1,2)", " (3,Infinity,Infinity,-0.5,Infinity) ")
BINARY_SEED = struct.pack("!Bq", 1, 1) + 4 * struct.pack("!i5h", 10, 1, 0, 0, 0, 1)  # the number 1
KEPT = ROOT / "build" / "fuzz"


def build(installation: Installation) -> Path:
    library = installation.scratch / "fuzz_stats.so"
    headers = installation.headers
    runtimes = Path(run("clang", "--print-runtime-dir").stdout.strip())
    engine = next(runtimes.glob("libclang_rt.fuzzer_no_main*.a"))
    run(
        *("clang", "-shared", "-fPIC", "-g", "-O1", "-fno-strict-aliasing", "-D_GNU_SOURCE"),
        *("-fsanitize=fuzzer-no-link,address,undefined", "-fno-sanitize-recover=all"),
        *("-Isrc", f"-I{headers}", "-o", library, *SOURCES, engine, "-lstdc++", "-lubsan"),
        "-Wl,-Bsymbolic",  # or gcc's libasan would take libFuzzer's coverage callbacks
        cwd=ROOT,
    )
    return library


def fuzz(cluster: Cluster, seconds: int) -> int:
    library = build(cluster.installation)
    corpus = cluster.installation.private_directory("corpus.")
    (KEPT / "corpus").mkdir(parents=True, exist_ok=True)
    for path in (KEPT / "corpus").iterdir():
        shutil.copyfile(path, corpus / path.name)
    for number, seed in enumerate(SEEDS):
        (corpus / f"seed{number}").write_text(seed)
    (corpus / "seed").write_bytes(BINARY_SEED)

    # Each line is a statement.  libFuzzer ends the process itself.
    script = (
        "SET exit_on_error = on\n"
        f"CREATE FUNCTION fuzz(cstring, cstring) RETURNS void AS '{library}' LANGUAGE c\n"
        f"SELECT fuzz('-max_total_time={seconds}', '{corpus}')\n"
    )
    result = cluster.run_as_owner(
        *("postgres", "--single", "-D", cluster.datadir, "postgres"),
        input=script,
        stderr=None,
        check=False,
    )
    shutil.copytree(corpus, KEPT / "corpus", dirs_exist_ok=True)
    for kind in ("crash", "timeout", "oom"):
        for path in cluster.datadir.glob(f"{kind}-*"):
            print(f"The input is in {shutil.copy(path, KEPT)}")
    return result.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/test fuzz")
    parser.add_argument("seconds", type=int, nargs="?", default=60)
    arguments = parser.parse_args()
    try:
        with bare_installation() as installation, Cluster(installation) as cluster:
            status = fuzz(cluster, arguments.seconds)
    except HarnessError as error:
        sys.exit(f"error: {error}")
    sys.exit(status)
