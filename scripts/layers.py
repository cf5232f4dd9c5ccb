"""`scripts/lint layers`: the folders of src/, and the files in each, depend on each other one way.

A file depends on the headers that it includes, and on the files whose functions it names.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "src"

CORE = ("support", "table", "write", "read", "remove", "dml", "ddl", "monitor", "worker")
TOP = "transaction"

# In each, a folder may use only those before it.
ORDERS = (
    tuple(
        f"track/{room}" for room in ("query", "catalog", "capture", "trust", "life", "inserts_only")
    ),
    ("track", "join"),
    tuple(f"join/{room}" for room in ("query", "build", "keep", "life")),
)

# The files of these folders still call each other in circles. Take names away, and add none.
TANGLED = {"read", "table", "write"}

# For each user, what it uses, and one header or function that shows it
Graph = dict[Path, dict[Path, str]]


def read_uses() -> Graph:
    """Paths are relative to src/."""
    texts = {
        path.relative_to(SOURCE): re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
        for path in sorted(SOURCE.glob("*/**/*.[ch]"))
    }
    definitions = {
        name: path
        for path, text in texts.items()
        for name in re.findall(r"^(?!static)\w.*[^;\n]\n([a-z]\w+)\(", text, re.MULTILINE)
    }
    uses: Graph = {}
    for path, text in texts.items():
        headers = re.findall(r'^#include "(.*)"', text, re.MULTILINE)
        uses[path] = {Path(header): "#include" for header in headers if Path(header) in texts}
        if path.suffix == ".c":
            code = re.sub(r'"(\\.|[^"\\\n])*"|(\.|->)\w+', "", text)
            own = set(re.findall(r"^(\w+)\(", code, re.MULTILINE))
            # An SQL name may also be a variable's, so one without an underscore must be called.
            named = set(re.findall(r"\b[a-z]+_\w+|\w+(?=\()", code))
            for name in sorted((named & definitions.keys()) - own):
                uses[path][definitions[name]] = f"{name}()"
    return uses


def layer(path: Path) -> int:
    """Every folder that is not listed is a feature."""
    folder = path.parts[0]
    return CORE.index(folder) if folder in CORE else len(CORE) + (folder == TOP)


def points_up(user: Path, used: Path) -> bool:
    return layer(used) > layer(user) or any(
        user.is_relative_to(lower) and used.is_relative_to(higher)
        for order in ORDERS
        for position, lower in enumerate(order)
        for higher in order[position + 1 :]
    )


def circles(uses: Graph) -> Iterator[str]:
    """Among the files of one folder, and among the folders of one folder"""
    graph: Graph = defaultdict(dict)
    for user, used_files in uses.items():
        for used, how in used_files.items():
            if user.parent == used.parent:
                if str(user.parent) not in TANGLED:
                    graph[user][used] = how
            elif user.parent not in used.parents and used.parent not in user.parents:
                depth = 1 if user.parts[0] != used.parts[0] else 2
                folder, used_folder = Path(*user.parts[:depth]), Path(*used.parts[:depth])
                graph[folder][used_folder] = f"{user} uses {used}"
    while True:
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            circle = error.args[1][::-1]
        else:
            return
        steps = [f"{b} ({graph[a][b]})" for a, b in pairwise(circle)]
        yield f"circle: {circle[0]} -> {' -> '.join(steps)}"
        del graph[circle[0]]


def faults() -> Iterator[str]:
    uses = read_uses()
    for user, used_files in uses.items():
        for used, how in used_files.items():
            if points_up(user, used):
                yield f"{user} uses {used}, which is above it: {how}"
    yield from circles(uses)
    for path in SOURCE.rglob("*.c"):
        if path.name != "callbacks.c" and re.search("Register(Sub)?XactCallback", path.read_text()):
            yield f"{path.relative_to(SOURCE)} has transaction callbacks of its own"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)
